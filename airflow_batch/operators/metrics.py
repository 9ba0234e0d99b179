"""Reports what becomes of records to Airflow's metrics."""

from msgspec import structs

from airflow_batch.engine.observer import Observer
from airflow_batch.engine.processes import call_in_parent
from airflow_batch.operators.compat import increment
from airflow_batch.pipeline import Stage
from airflow_batch.stats import Counts


class RecordMetrics(Observer):
    def __init__(self, dag_id: str) -> None:
        self._dag_id = dag_id

    def records_ended(self, stage: Stage, counts: Counts) -> None:
        call_in_parent(_count, self._dag_id, stage.id, counts)


def _count(dag_id: str, stage_id: str, counts: Counts) -> None:
    for outcome, count in by_outcome(counts).items():
        increment(f"batch.records.{outcome}", count, {"dag_id": dag_id, "stage": stage_id})


def by_outcome(counts: Counts) -> dict[str, int]:
    return {outcome: count for outcome, count in structs.asdict(counts).items() if count or outcome != "skipped"}
