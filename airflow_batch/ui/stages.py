"""A run's stages, by the work store and by their tasks. Only Airflow knows that a task was killed, or cleared."""

from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct

from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.status import StageStatus, stage_status
from airflow_batch.ui.rest import DagRun, Task

_NOT_BEGUN = (None, "scheduled", "queued", "skipped", "upstream_failed", "removed")
_ENDED = ("success", "failed", "skipped", "upstream_failed", "removed")
_READS_AT_ONCE = 8


class StageView(Struct):
    task_id: str
    component: str
    status: StageStatus


def stage_views(run: StoredRun, dag_run: DagRun) -> list[StageView]:
    def view(task_id: str, component: str) -> StageView:
        return StageView(task_id, component, _status(run, dag_run, task_id))

    stages = run.manifest.stages if run.manifest.path else dict.fromkeys(_hand_written_loops(dag_run), "foreach")
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:  # An object store takes its time over each.
        return list(pool.map(view, stages, stages.values()))


def task_ids(dag_run: DagRun, task_id: str) -> list[str]:
    """A stage's tasks, in order. There are none if it has since left the file."""
    if task_id not in dag_run.tasks or dag_run.tasks[task_id].state == "removed":
        return []
    split = f"{task_id}.split"
    return [split, f"{task_id}.ranges", task_id] if split in dag_run.tasks else [task_id]


def start_task(dag_run: DagRun) -> Task | None:
    starts = (dag_run.tasks.get(name) for name in ("pipeline.start", "start", "batch_start"))
    return next((task for task in starts if task and task.operator == "StartOperator"), None)


def result_task(dag_run: DagRun) -> Task | None:
    return next((task for task in dag_run.tasks.values() if task.operator == "ResultOperator"), None)


def _hand_written_loops(dag_run: DagRun) -> list[str]:
    splits = [task for task in dag_run.tasks.values() if task.operator == "SplitOperator"]
    splits.sort(key=lambda task: (task.start_date is None, task.start_date, task.task_id))
    return [task.task_id.removesuffix(".split") for task in splits]


def _status(run: StoredRun, dag_run: DagRun, task_id: str) -> StageStatus:
    stage_id = task_id.replace(".", "__")
    if not (tasks := task_ids(dag_run, task_id)):
        return stage_status(run, stage_id, has_ended=True)
    first, last = dag_run.tasks[tasks[0]], dag_run.tasks[task_id]
    has_ended = dag_run.has_ended or last.state in _ENDED
    if first.state in _NOT_BEGUN:  # Whatever the store has is from before a clear.
        return StageStatus(stage_id, "not_run" if has_ended else "waiting")

    since = first.start_date.timestamp() if first.start_date else 0.0
    status = stage_status(run, stage_id, has_ended=has_ended, since=since)
    if last.state == "failed" and status.state != "failed":
        status.state, status.error = "failed", "Its task has failed. The task's log says why."
    return status
