"""Runs pipelines and loops without Airflow."""
