"""All that the page shows when it opens. No record is read for it."""

from msgspec import Struct

from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.outcomes import latest_outcome
from airflow_batch.store import FORMAT_FILE, Store
from airflow_batch.ui.redrive import Redrive, redrive_of
from airflow_batch.ui.rest import DagRun
from airflow_batch.ui.stages import StageView, result_task, stage_views, start_task

CLEANED = "This run's records have been cleaned from the work store."
UNREACHABLE = (
    "The API server cannot reach the work store, so check that it sees the same [batch] work_store as the workers."
)


class Overview(Struct):
    state: str
    """The run's, in Airflow."""
    notice: str | None = None
    """Why there is nothing else to show."""
    version: str = ""
    """Changes with every clear, after which what the page has fetched may be stale."""
    stages: list[StageView] = []
    has_result: bool = False
    error: str | None = None
    """Why the run has failed, if no stage has."""
    redrive: Redrive | None = None


def not_a_batch(dag_run: DagRun) -> Overview | None:
    if start_task(dag_run):
        return None
    if any(task.operator == "InvalidPipelineOperator" for task in dag_run.tasks.values()):
        return Overview(dag_run.state, "This pipeline's file has problems, which the DAG's docs list.")
    return Overview(dag_run.state, "This DAG has no batch stages, so there is nothing to show here.")


def overview(store: Store, dag_run: DagRun) -> Overview:
    if (run := StoredRun.find(store, dag_run.dag_id, dag_run.run_id)) is None:
        return Overview(dag_run.state, _why_missing(store, dag_run), redrive=redrive_of(None, dag_run, []))
    stages = stage_views(run, dag_run)
    version = f"{run.manifest.started_at} {run.manifest.generation}"
    view = Overview(dag_run.state, version=version, stages=stages, redrive=redrive_of(run, dag_run, stages))
    if result := result_task(dag_run):
        view.has_result = result.state == "success"
        if result.state == "failed" and all(stage.status.state != "failed" for stage in stages):
            outcome = latest_outcome(store, run.result_folder)
            view.error = (outcome and outcome.error) or f"The log of the task {result.task_id!r} says why it failed."
    return view


def _why_missing(store: Store, dag_run: DagRun) -> str:
    start = start_task(dag_run)
    if start and start.state == "success":
        # Cleaning leaves the store's stamp, so a store without one is not the one that the run used.
        return CLEANED if store.get(FORMAT_FILE) else UNREACHABLE
    if dag_run.has_ended:
        return "This run did not start, and the log of its first task says why."
    return "This run is about to start."
