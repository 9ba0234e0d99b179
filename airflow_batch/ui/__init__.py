"""The Batch page, and the Batch tabs of a DAG and of a run: three static pages, and the routes that they read.

They know runs from the work store and Airflow's REST API alone, so they need no dags folder and run no user's code.
"""
