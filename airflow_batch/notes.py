"""Puts the count of a run's failed records in its note, where Airflow's grid and lists of runs show it.

No task can write a note, so this listens in the scheduler for a run's end. It takes the count from an XCom, since the
scheduler must not wait for the work store, and need not even see it.
"""

import re
from typing import Any

from airflow.listeners import hookimpl

from airflow_batch import DAG_TAG

_OUR_NOTE = re.compile(r"[\d,]+ failed records?\. The Batch tab has the details\.")


@hookimpl
def on_dag_run_success(dag_run: Any) -> None:
    _renew_note(dag_run)


@hookimpl
def on_dag_run_failed(dag_run: Any) -> None:
    _renew_note(dag_run)


def _renew_note(dag_run: Any) -> None:
    if dag_run.dag is None or DAG_TAG not in dag_run.dag.tags:
        return
    from airflow_batch.errors import plural
    from airflow_batch.operators.compat import stored_xcoms
    from airflow_batch.operators.failures import FAILED_RECORDS_KEY

    if not dag_run.note or _OUR_NOTE.fullmatch(dag_run.note):
        if count := sum(each for each in stored_xcoms(dag_run, FAILED_RECORDS_KEY) if isinstance(each, int)):
            dag_run.note = f"{count:,} failed {plural('record', count)}. The Batch tab has the details."
        elif dag_run.note:
            dag_run.note = None
