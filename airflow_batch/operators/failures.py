"""Hands the count of a run's failed records to the scheduler, where `notes` writes it in the run's note."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from airflow.sdk import Context

from airflow_batch.engine.run import Run
from airflow_batch.errors import StoreError

FAILED_RECORDS_KEY = "batch_failed_records"


@contextmanager
def counting_failed_records(context: Context, run: Run) -> Iterator[None]:
    """Pushes the count as an XCom after the block, even if that has raised the run's failure."""
    try:
        yield
    finally:
        with suppress(StoreError):
            if count := sum(run.failed_records().values()):
                context["ti"].xcom_push(FAILED_RECORDS_KEY, count)
