"""What "Retry failed records" clears. Any clear that leaves the run's first task alone is a redrive."""

from msgspec import Struct

from airflow_batch.engine.recovery.planner import why_final
from airflow_batch.engine.state.journal import read_range
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.plans import latest_plan
from airflow_batch.ui.rest import DagRun
from airflow_batch.ui.stages import StageView, task_ids

_WRONG_INPUT = "The input "


class Redrive(Struct):
    tasks: list[str] = []
    """They run again with all that follows them."""
    stages: list[str] = []
    """Where that begins, for people."""
    refusal: str | None = None


def redrive_of(run: StoredRun | None, dag_run: DagRun, stages: list[StageView]) -> Redrive | None:
    """None while the run is going, or if nothing in it is unsettled."""
    redrive = _wanted(run, dag_run, stages)
    if redrive and dag_run.problems:
        return Redrive(refusal=f"The pipeline's file must be mended first:\n{dag_run.problems}")
    return redrive


def _wanted(run: StoredRun | None, dag_run: DagRun, stages: list[StageView]) -> Redrive | None:
    if not dag_run.has_ended or (start := dag_run.start) is None:
        return None
    if start.state == "failed" and not (run and dag_run.is_one_task):
        if run is None and (start.error or "").startswith(_WRONG_INPUT):
            return Redrive(
                refusal="A run keeps its input, so trigger a new one. If the file was wrong, clear this one."
            )
        if run and any(task.state == "success" for task in dag_run.tasks.values()):
            # Cleared with all that follows, it would start the run afresh and repeat its effects.
            return Redrive(refusal=f"The task {start.task_id!r} has failed. Its log says why; then clear it alone.")
        return Redrive([start.task_id], [start.task_id])
    if run is None:
        return None

    unsettled = [stage for stage in stages if _is_unsettled(run, dag_run, stage)]
    final = [stage.task_id for stage in unsettled if _failures_are_final(run, stage)]
    again = [stage.task_id for stage in unsettled if stage.task_id not in final]
    if (result := dag_run.result) and result.state != "success" and not again:
        again = [result.task_id]
    if final and (dag_run.state == "success" or not again):
        return Redrive(refusal=f"{why_final(min(final))} Clear the whole run to start it afresh.")
    tasks = [task_id for stage in again for task_id in task_ids(dag_run, stage)]
    if dag_run.is_one_task:
        tasks = [start.task_id] if again else []
    not_run = {stage.task_id for stage in stages if stage.status.state == "not_run"}
    return Redrive(tasks, [stage for stage in again if stage not in not_run] or again) if tasks else None


def _is_unsettled(run: StoredRun, dag_run: DagRun, stage: StageView) -> bool:
    if not (dag_run.is_one_task or task_ids(dag_run, stage.task_id)):
        return False
    if stage.status.state == "not_run":
        # What kept a hand-written loop from running, such as a branch, is not ours to clear.
        return run.manifest.path is not None and dag_run.state == "failed"
    return stage.status.state == "failed" or stage.status.counts.failed > 0


def _failures_are_final(run: StoredRun, stage: StageView) -> bool:
    """Told from the commits, which hold variables only if the loop sets them: a hand-written loop has no file."""
    outcome = run.outcome(stage.status.id) if stage.status.state == "succeeded" else None
    if not (outcome and outcome.member("variables", run.store)):
        return False
    plan = latest_plan(run.store, run.stage_folder(stage.status.id))
    return plan is not None and any(commit.variables is not None for commit in read_range(run.store, plan, 0).commits)
