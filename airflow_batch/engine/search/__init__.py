"""Finds a run's records and pages through them, for the Batch tab and for `airflow-batch show`.

It reads the work store alone, as far as that is committed, so it works while a run is going and runs no user's code.
"""
