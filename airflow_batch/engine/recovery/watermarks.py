"""Which watermark a run starts with, and whether it moves it."""

import logging
import time

from airflow_batch.engine.recovery.claims import newer_holders
from airflow_batch.engine.recovery.decisions import StoredState, WantedState, decide
from airflow_batch.engine.recovery.owners import inherits_unscoped, owner_of, scope_digest
from airflow_batch.engine.run import Run
from airflow_batch.engine.state.ages import Use, milliseconds
from airflow_batch.engine.state.plans import LoopPlan, latest_plan
from airflow_batch.engine.state.watermarks import Owner, Watermark, save_watermark, watermark_key
from airflow_batch.errors import BatchError
from airflow_batch.expressions import search
from airflow_batch.pipeline.data_flow import stages_read_by, watermark_readers
from airflow_batch.values import decode, encode, preview, to_text

log = logging.getLogger(__name__)


def choose_watermark(run: Run) -> None:
    """Notes in the manifest which of the pipeline's watermarks the run uses."""
    manifest, tree, key = run.manifest, run.pipeline.watermark_scope, watermark_key(run.manifest.pipeline)
    manifest.watermark_scope = None
    if tree is not None:
        manifest.watermark_scope = scope_digest(to_text(run.scope([tree]).evaluate(tree)))
        first, own = run.store.load(key, Watermark), watermark_key(manifest.pipeline, manifest.watermark_scope)
        if first is None or run.store.get(own) is not None or not inherits_unscoped(first.owner, _owner(run), tree):
            key = own
    manifest.watermark_key = key


def current_watermark(run: Run) -> Watermark:
    assert run.pipeline.spec.watermark is not None
    return run.store.load(run.manifest.watermark_key, Watermark) or Watermark(run.pipeline.spec.watermark.initial, "")


def pin_watermark(run: Run) -> None:
    """Notes its value in the manifest, unless it belongs to runs with another input or Variable."""
    watermark, has_scope = current_watermark(run), run.manifest.watermark_scope is not None
    now = WantedState("the watermark", _owner(run), "watermark", on_other_values="keep" if has_scope else None)
    decide(StoredState(watermark.owner), now).unless_refused()
    run.manifest.watermark = Watermark(watermark.value, watermark.revision, series=watermark.series)


def moved_by_newer_run(run: Run) -> Use | None:
    """The run that has moved the watermark since this one pinned it, if it is newer than this one."""
    if run.pipeline.spec.watermark is None or (pinned := run.manifest.watermark) is None:
        return None
    moved = (current := current_watermark(run)).moved
    return moved if moved and current.revision != pinned.revision and moved.age.is_newer_than(run.age) else None


def has_moved_watermark(run: Run) -> bool:
    moved = current_watermark(run).moved if run.pipeline.spec.watermark else None
    return moved is not None and moved.age == run.age


def move_watermark(run: Run, value: object) -> str:
    """Moves it to `value`, unless something speaks against that. Returns a sentence that says which."""
    spec, pinned, current = run.pipeline.spec.watermark, run.manifest.watermark, current_watermark(run)
    assert spec is not None and pinned is not None  # noqa: PT018
    value, outcomes = decode(encode(value)), filter(None, map(run.outcome, run.pipeline.stages))
    loops = (run.stage_folder(stage.id) for stage in run.pipeline.stages.values() if stage.loop_stages)
    plans = [plan for folder in loops if (plan := latest_plan(run.store, folder, LoopPlan))]
    if value is None:
        reason = "its `next` is null"
        _warn_if_rows_were_read(run)
    elif run.manifest.schedule.is_backfill:
        reason = "this is a backfill"
    elif not spec.advance_on_failures and any(each.failed_records or each.inner_failures for each in outcomes):
        reason = "records have failed"
    elif moved_by_newer_run(run) or any(plan.newer_run for plan in plans) or _is_pinned_by_newer_run(run, current):
        reason = "a newer run has used it"
    elif any(plan.edited for plan in plans):
        reason = "rows have been edited since they succeeded, and the next run must send them"
    elif current.series != pinned.series:
        reason = "it has been set since this run started"
    elif current.revision != pinned.revision and not _is_later(value, current.value):
        reason = "it has been moved that far already"
    else:
        moved = Use(run.manifest.run_id, run.age, milliseconds(time.time()))
        save_watermark(run.store, run.manifest.watermark_key, Watermark(value, "", _owner(run), moved, current.series))
        return f"The watermark moves from {preview(current.value)} to {preview(value)}."
    return f"The watermark stays where it is, at {preview(current.value)}, as {reason}."


def _is_pinned_by_newer_run(run: Run, current: Watermark) -> bool:
    """Such a run selects this one's rows again when it goes on, and needs the successes that a move would drop."""
    return any(
        other.manifest.watermark_key == run.manifest.watermark_key
        and (pinned := other.manifest.watermark) is not None
        and pinned.revision == current.revision
        and not ((end := other.end()) and end.succeeded)
        for other in newer_holders(run, run.manifest.watermark_key)
    )


def _owner(run: Run) -> Owner:
    return owner_of(run, watermark_readers(run.pipeline.stages.values()), run.manifest.watermark_scope)


def _warn_if_rows_were_read(run: Run) -> None:
    for stage_id in sorted(stages_read_by([run.pipeline.watermark_next])):
        if (outcome := run.outcome(stage_id)) and outcome.member("output", run.store):
            log.warning("watermark.next is null, although %r has an output. Is a field's name misspelt?", stage_id)


def _is_later(value: object, than: object) -> bool:
    try:
        return search("@[0] > @[1]", [value, than]) is True
    except BatchError:
        return False
