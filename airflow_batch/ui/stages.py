"""A run's stages, by the work store and by their tasks. Only Airflow knows that a task was killed, or cleared."""

from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct, structs

from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.status import StageStatus, stage_status, statuses_in_one_process
from airflow_batch.ui.rest import DagRun, Task

_NOT_BEGUN = (None, "scheduled", "queued", "skipped", "upstream_failed", "removed")
_ENDED = ("success", "failed", "skipped", "upstream_failed", "removed")
_READS_AT_ONCE = 8


class StageView(Struct):
    task_id: str
    component: str
    status: StageStatus
    log: str | None = None
    """The task whose log says most about it."""
    ranges_task: str | None = None
    """The mapped task whose instances have run its ranges."""


def stage_views(run: StoredRun, dag_run: DagRun) -> list[StageView]:
    def view(task_id: str, component: str) -> StageView:
        status, tasks = _status(run, dag_run, task_id), task_ids(dag_run, task_id)
        # A small source is read by its split, so only a loop's ranges are sure to have tasks.
        ranges = tasks[1] if len(tasks) > 1 and component == "foreach" else None
        return StageView(task_id, component, status, _task_with_log(dag_run, tasks), ranges)

    stages = run.manifest.stages if run.manifest.path else dict.fromkeys(_hand_written_loops(dag_run), "foreach")
    if dag_run.is_one_task and (task := dag_run.result):
        has_ended = dag_run.has_ended or task.state in _ENDED
        statuses = statuses_in_one_process(run, list(stages), has_ended=has_ended, since=_since(task))
        return [StageView(status.id, stages[status.id], status, task.task_id) for status in statuses]
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:  # An object store takes its time over each.
        return list(pool.map(view, stages, stages.values()))


def task_ids(dag_run: DagRun, task_id: str) -> list[str]:
    """A stage's tasks, in order. There are none if it has since left the file."""
    if task_id not in dag_run.tasks or dag_run.tasks[task_id].state == "removed":
        return []
    split = f"{task_id}.split"
    return [split, f"{task_id}.ranges", task_id] if split in dag_run.tasks else [task_id]


def _task_with_log(dag_run: DagRun, tasks: list[str]) -> str | None:
    """The first that has failed, or else the last that has begun."""
    begun = [task for name in tasks if (task := dag_run.tasks.get(name)) and task.state not in _NOT_BEGUN]
    return next((task.task_id for task in begun if task.state == "failed"), begun[-1].task_id if begun else None)


def _since(task: Task) -> float:
    return task.start_date.timestamp() if task.start_date else 0.0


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
    if first.state in _NOT_BEGUN:
        # What the store has is from before a clear. Its records stand until they have run again, and its output not.
        before = stage_status(run, stage_id, has_ended=True)
        return structs.replace(before, state="not_run" if has_ended else "waiting", error=None, has_output=False)

    status = stage_status(run, stage_id, has_ended=has_ended, since=_since(first))
    if "failed" in (first.state, last.state) and status.state != "failed":
        status.state, status.error = "failed", "Its task has failed. The task's log says why."
    return status
