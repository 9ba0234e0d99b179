"""Which watermark a run starts with, and whether it moves it."""

import logging
from collections.abc import Iterable

from airflow_batch.engine.recovery.scopes import check_same_inputs, inherits_unscoped, owner_of
from airflow_batch.engine.run import Run, family_trees, stages_read_by
from airflow_batch.engine.state.watermarks import Watermark, save_watermark, watermark_key
from airflow_batch.errors import BatchError
from airflow_batch.expressions import Tree, references, search
from airflow_batch.pipeline import Stage
from airflow_batch.values import decode, encode, preview, to_text

log = logging.getLogger(__name__)


def reads_watermark(trees: Iterable[Tree | None]) -> bool:
    paths = (path for tree in trees if tree is not None for path in references(tree))
    return any(path[:2] in (("run",), ("run", "watermark")) for path in paths)


def choose_watermark(run: Run) -> None:
    """Notes in the manifest which of the pipeline's watermarks the run uses."""
    manifest, tree = run.manifest, run.pipeline.watermark_scope
    manifest.watermark_key, manifest.watermark_scope = watermark_key(manifest.pipeline), None
    if tree is not None:
        scope = manifest.watermark_scope = to_text(run.scope([tree]).evaluate(tree))
        first, own = run.store.load(manifest.watermark_key, Watermark), watermark_key(manifest.pipeline, scope)
        if first is None or run.store.get(own) is not None or not inherits_unscoped(run, first.owner, scope, tree):
            manifest.watermark_key = own


def key_of(run: Run) -> str:
    return run.manifest.watermark_key or watermark_key(run.manifest.pipeline)


def current_watermark(run: Run) -> Watermark:
    assert run.pipeline.spec.watermark is not None
    return run.store.load(key_of(run), Watermark) or Watermark(run.pipeline.spec.watermark.initial, "")


def pin_watermark(run: Run) -> None:
    """Notes its value in the manifest, unless it belongs to runs with another input."""
    watermark = current_watermark(run)
    if run.manifest.watermark_scope is None:
        stages = map(family_trees, run.pipeline.stages.values())
        trees = [tree for trees in stages if reads_watermark(trees) for tree in trees]
        check_same_inputs(run, watermark.owner, trees, "the watermark", "watermark.scope")
    run.manifest.watermark = Watermark(watermark.value, watermark.revision, continues=watermark.continues)


def moved_by_another_run(run: Run) -> Watermark | None:
    """The current watermark, if another run has moved it since this one started."""
    manifest = run.manifest
    if manifest.watermark is None or manifest.schedule.is_backfill:
        return None
    current = current_watermark(run)
    has_moved = current.moved_by not in (None, manifest.run_id) and current.revision != manifest.watermark.revision
    return current if has_moved else None


def check_not_superseded(run: Run, stage: Stage) -> None:
    """Refuses an effect on rows that were read before a later run read them again and moved the watermark.

    It would put older data over newer, and no later run would select those rows to set them right. A loop needs no
    such check, since it takes over the later run's outcomes record by record.
    """
    spec = run.pipeline.spec.watermark
    if spec is None or spec.advance_on_failures or (current := moved_by_another_run(run)) is None:
        return
    for source in _watermark_readers_behind(run, stage):
        if (outcome := run.outcome(source.id)) and outcome.ended < current.read_at:
            raise BatchError(
                f"Run {current.moved_by!r} has moved the watermark since {source.id!r} read these rows, so this stage "
                "could write older data over newer. That run has done this one's work. To load the rows again all the "
                "same, start this run afresh, which reads them anew."
            )


def _watermark_readers_behind(run: Run, stage: Stage) -> list[Stage]:
    """The stages that select by the watermark, and whose rows reach this one without a loop that has effects."""
    readers, wanted = [], stages_read_by(family_trees(stage))
    for earlier in reversed(list(run.pipeline.stages.values())):
        if earlier.id in wanted and not (earlier.loop_stages and earlier.has_effects):
            wanted |= stages_read_by(trees := family_trees(earlier))
            readers += [earlier] if reads_watermark(trees) else []
    return readers


def holds_watermark_back(run: Run) -> bool:
    assert run.pipeline.spec.watermark is not None
    outcomes = filter(None, map(run.outcome, run.pipeline.stages))
    has_failures = any(each.failed_records or each.inner_failures for each in outcomes)
    return has_failures and not run.pipeline.spec.watermark.advance_on_failures


def move_watermark(run: Run, value: object, *, is_partway: bool) -> str:
    """Moves it to `value`, unless something speaks against that. Returns a sentence that says which.

    The move `is_partway` if another run has done records that may lie beyond `value`.
    """
    pinned, current, value = run.manifest.watermark, current_watermark(run), decode(encode(value))
    assert pinned is not None
    is_own = current.moved_by == run.manifest.run_id
    may_follow = (is_own or current.series == pinned.series) and _is_later(value, current.value)
    if value is None:
        reason = "its `next` is null"
        _warn_if_rows_were_read(run)
    elif run.manifest.schedule.is_backfill:
        reason = "this is a backfill"
    elif holds_watermark_back(run):
        reason = "records have failed"
    elif current.revision != pinned.revision and not may_follow:
        reason = "this run has moved it already" if is_own else "it has been moved since this run started"
    else:
        owner = owner_of(run, run.manifest.watermark_scope)
        continues = current.series if is_partway else None
        moved = Watermark(value, "", owner, run.manifest.run_id, _time_of_reading(run), continues)
        save_watermark(run.store, key_of(run), moved)
        return f"The watermark moves from {preview(current.value)} to {preview(value)}."
    return f"The watermark stays where it is, at {preview(current.value)}, as {reason}."


def _time_of_reading(run: Run) -> float:
    readers = (stage for stage in run.pipeline.stages.values() if reads_watermark(family_trees(stage)))
    return min((outcome.ended for stage in readers if (outcome := run.outcome(stage.id))), default=0)


def _warn_if_rows_were_read(run: Run) -> None:
    for stage_id in sorted(stages_read_by([run.pipeline.watermark_next])):
        if (outcome := run.outcome(stage_id)) and outcome.member("output", run.store):
            log.warning("watermark.next is null, although %r has an output. Is a field's name misspelt?", stage_id)


def _is_later(value: object, than: object) -> bool:
    try:
        return search("@[0] > @[1]", [value, than]) is True
    except BatchError:
        return False
