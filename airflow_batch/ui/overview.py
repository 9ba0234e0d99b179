"""All that the page shows when it opens. No record is read for it."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.outcomes import latest_outcome
from airflow_batch.store import FORMAT_FILE, Store
from airflow_batch.ui.redrive import Redrive, redrive_of
from airflow_batch.ui.rest import DagRun
from airflow_batch.ui.stages import StageView, stage_views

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
    log: str | None = None
    """The task whose log goes with the notice or the error."""
    redrive: Redrive | None = None
    is_paused: bool = False
    watermark: str | None = None
    """How it has moved, or why it has stayed."""


def not_a_batch(dag_run: DagRun) -> Overview | None:
    if dag_run.start:
        return None
    return Overview(dag_run.state, "This DAG has no batch stages, so there is nothing to show here.")


def overview(store: Store, dag_run: DagRun) -> Overview:
    run = StoredRun.find(store, dag_run.dag_id, dag_run.run_id)
    view = _of_stored_run(run, dag_run) if run else _of_missing_run(store, dag_run)
    view.redrive, view.is_paused = redrive_of(run, dag_run, view.stages), dag_run.is_paused
    return view


def _of_stored_run(run: StoredRun, dag_run: DagRun) -> Overview:
    version = f"{run.manifest.started_at} {run.manifest.generation}"
    view = Overview(dag_run.state, version=version, stages=stage_views(run, dag_run))
    view.has_result = dag_run.result is not None and dag_run.result.state == "success"
    view.watermark = end.watermark if dag_run.has_ended and (end := run.end()) else None
    if task := next((each for each in (dag_run.start, dag_run.result) if each and each.state == "failed"), None):
        outcome = latest_outcome(run.store, run.result_folder) if task is dag_run.result else None
        errors = [stage.status.error for stage in view.stages if stage.status.state == "failed"]
        reason = task.error or (None if errors else outcome and outcome.error)
        # The last task mostly repeats the errors of stages. It has its own where it has refused a redrive.
        if not errors or (reason and not any(error and error in reason for error in errors)):
            view.error, view.log = reason or f"The log of the task {task.task_id!r} says why it failed.", task.task_id
    return view


def _of_missing_run(store: Store, dag_run: DagRun) -> Overview:
    start = dag_run.start
    assert start is not None
    if start.state == "success":
        # Cleaning leaves the store's stamp, so a store without one is not the one that the run used.
        return Overview(dag_run.state, CLEANED if store.get(FORMAT_FILE) else UNREACHABLE)
    if too_big := next(_integers_over_64_bits(dag_run.conf, "conf"), None):
        reason = (
            f"Airflow cannot start a task in this run, because {too_big} needs more than 64 bits. "
            "Trigger it again with that number as text, or in a file."
        )
        return Overview(dag_run.state, "This run cannot start", error=reason)
    if not dag_run.has_ended:
        return Overview(dag_run.state, "This run is about to start.")
    error = start.error or dag_run.problems or f"The log of the task {start.task_id!r} says why."
    return Overview(dag_run.state, "This run did not start", error=error, log=start.task_id)


def _integers_over_64_bits(value: Any, path: str) -> Iterator[str]:
    """Their paths. PostgreSQL gives `1e22` back as such an integer, which Airflow cannot send to a task."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _integers_over_64_bits(member, f"{path}.{key}")
    elif isinstance(value, list):
        for position, member in enumerate(value):
            yield from _integers_over_64_bits(member, f"{path}[{position}]")
    elif isinstance(value, int) and not -(2**63) <= value < 2**64:
        yield f"the number at {path}"
