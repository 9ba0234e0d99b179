"""The updates of assets that a run's tasks announce.

Airflow updates the assets that are in a task's `outlets` when it succeeds. So a task sets them last, once it knows
what work was done.
"""

from collections.abc import Callable, Iterable
from typing import Any

from airflow.sdk import Asset, BaseOperator, Context

from airflow_batch.engine.run import Run
from airflow_batch.engine.state.outcomes import latest_outcome
from airflow_batch.pipeline import Pipeline, Stage


def as_assets(written: Any) -> list[Asset]:
    """One asset or a list of them, each a name, a URI or an object of `Asset` arguments."""
    several = written if isinstance(written, list) else [] if written is None else [written]
    return [Asset(**asset) if isinstance(asset, dict) else Asset(asset) for asset in several]


def run_outlets(pipeline: Pipeline) -> list[Asset]:
    """The assets that the whole run updates: those of `publish`, and then the `outlets` in `default_args`."""
    published = as_assets([each.asset for each in pipeline.spec.publish])
    return _distinct([*published, *as_assets((pipeline.spec.airflow.get("default_args") or {}).get("outlets"))])


def is_known_as(asset: Asset, text: str) -> bool:
    return text in (asset.name, asset.uri) or ("://" in text and Asset(text).uri == asset.uri)


def note_unannounced(task: BaseOperator, run: Run, stage: Stage) -> None:
    """Notes that this task is about to run another's stage. The note outlives a try that then fails."""
    if stage.spec.airflow.get("outlets"):
        run.store.save(_note_key(run, stage), _owner(task), durable=True)


def announce_own_stage(task: BaseOperator, run: Run, stage: Stage) -> None:
    """A stage's own task updates its outlets, unless the stage was skipped."""
    if not _has_done_work(run, stage):
        task.outlets = []
    elif run.manifest.generation and task.outlets:
        _on_success(task, lambda: run.store.delete(_note_key(run, stage)))


def announce_other_stages(task: BaseOperator, run: Run, *, whoever_ran_them: bool = False) -> None:
    """A task also updates the outlets of the stages that it has brought up to date in a redrive."""
    for stage in run.pipeline.stages.values() if run.manifest.generation else ():
        outlets, key = stage.spec.airflow.get("outlets"), _note_key(run, stage)
        runner = run.store.load(key, str) if outlets else None
        if runner and (whoever_ran_them or runner == _owner(task)) and _has_done_work(run, stage):
            task.outlets = _distinct([*task.outlets, *as_assets(outlets)])
            _on_success(task, lambda key=key: run.store.delete(key))  # type: ignore[misc]


def announce_run(task: BaseOperator, run: Run, context: Context) -> None:
    """The last task updates the run's assets, unless it has done so before and no stage has run since."""
    task.outlets, key = run_outlets(run.pipeline), f"{run.folder}/announced.json"
    if task.outlets:
        work = [outcome and outcome.ended for outcome in map(run.outcome, run.pipeline.stages)]
        if run.store.load(key, list[float | None]) == work:
            task.log.info("No stage has run since this run last updated its assets, so they are not updated again.")
            task.outlets = []
        else:
            result = latest_outcome(run.store, run.result_folder)
            extras = (result and result.member("extras", run.store)) or []
            for publication, extra in zip(run.pipeline.spec.publish, extras, strict=True):
                context["outlet_events"][as_assets(publication.asset)[0]].extra = extra
            _on_success(task, lambda: run.store.save(key, work))
    announce_other_stages(task, run, whoever_ran_them=True)


def _owner(task: BaseOperator) -> str:
    """A group's tasks count as one, whose last task makes the updates."""
    return str(getattr(task, "stage_id", task.task_id))


def _on_success(task: BaseOperator, action: Callable[[], None]) -> None:
    """Airflow calls it once it has the update. So a task that dies may repeat an update, and never loses one."""
    task.on_success_callback = [lambda context: action(), *task.on_success_callback]


def _has_done_work(run: Run, stage: Stage) -> bool:
    outcome = run.outcome(stage.id)
    return outcome is not None and not outcome.error and not outcome.skipped


def _note_key(run: Run, stage: Stage) -> str:
    return f"{run.stage_folder(stage.id)}/unannounced.json"


def _distinct(assets: Iterable[Asset]) -> list[Asset]:
    first: dict[tuple[str, str], Asset] = {}
    for asset in assets:
        first.setdefault((asset.name, asset.uri), asset)
    return list(first.values())
