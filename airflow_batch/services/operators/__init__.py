"""Runs Airflow's operators and hooks within another task, many at once. Call `import_airflow` before importing it.

checks.py      Which operators and arguments are refused, before any record runs.
arguments.py   JSON values as the types that a constructor takes.
stage.py       What one stage's records share: threads, hooks, and the stop on a signal.
execution.py   One record's operator, from `execute` through its waits to its result.
context.py     The context and the task instance that it is given.
dag_runs.py    What the task runner would do for `TriggerDagRunOperator`.
hooks.py       Connections and clients that outlive a record, and a hook's method as a handler.
errors.py      Which of the providers' errors are outages.
logs.py        Each record's own log.
compat.py      The names beyond Airflow's public interface.
"""
