"""What "Retry failed records" clears. Any clear that leaves the run's first task alone is a redrive."""

from msgspec import Struct

from airflow_batch.engine.planner import RedrivePlan, plan_redrive
from airflow_batch.engine.state.manifest import StoredRun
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
        if (start.error or "").startswith(_WRONG_INPUT):
            return Redrive(
                refusal="A run keeps its input, so trigger a new one. If the file was wrong, clear this one."
            )
        if run and any(task.state == "success" for task in dag_run.tasks.values()):
            # Cleared with all that follows, it would start the run afresh and repeat its effects.
            return Redrive(refusal=f"The task {start.task_id!r} has failed. Its log says why; then clear it alone.")
        return Redrive([start.task_id], [start.task_id])
    if run is None:
        return None

    stages = [stage for stage in stages if dag_run.is_one_task or task_ids(dag_run, stage.task_id)]
    plan = plan_redrive(run, [stage.status.id for stage in stages], has_succeeded=dag_run.state == "success")
    if plan.refusal:
        return Redrive(refusal=plan.refusal)
    again = [stage.task_id for stage in stages if _is_cleared(run, dag_run, stage, plan)]
    if (result := dag_run.result) and result.state != "success" and not again:
        again = [result.task_id]
    tasks = [task_id for stage in again for task_id in task_ids(dag_run, stage)]
    if dag_run.is_one_task:
        tasks = [start.task_id] if again else []
    not_run = {stage.task_id for stage in stages if stage.status.state == "not_run"}
    return Redrive(tasks, [stage for stage in again if stage not in not_run] or again) if tasks else None


def _is_cleared(run: StoredRun, dag_run: DagRun, stage: StageView, plan: RedrivePlan) -> bool:
    """The planner knows what the stages have done, and only Airflow knows what became of their tasks."""
    if stage.status.state == "not_run":
        # What kept a hand-written loop from running, such as a branch, is not ours to clear.
        return run.manifest.path is not None and dag_run.state == "failed"
    return stage.status.id in plan.stages or stage.status.state == "failed"
