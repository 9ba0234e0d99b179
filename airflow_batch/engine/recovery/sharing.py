"""Which ledger a loop shares its successes through, and what becomes of a ledger when a run ends or is dropped."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from airflow_batch.components.builtin.foreach import Remember
from airflow_batch.engine.loop.keys import content_digest
from airflow_batch.engine.recovery.ledger import Head, Ledger, open_ledger, read_head, sequence_of
from airflow_batch.engine.recovery.scopes import check_same_inputs, inherits_unscoped, owner_of
from airflow_batch.engine.recovery.tables import key_digest
from airflow_batch.engine.recovery.watermarks import (
    current_watermark,
    holds_watermark_back,
    key_of,
    moved_by_another_run,
    reads_watermark,
)
from airflow_batch.engine.run import Run, body_trees, family_trees, inputs_read_by, stages_read_by
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.plans import LoopPlan, latest_plan, plans_of
from airflow_batch.engine.state.watermarks import Watermark
from airflow_batch.errors import BatchError
from airflow_batch.expressions import Tree
from airflow_batch.pipeline import Stage
from airflow_batch.store import Store, key_part
from airflow_batch.values import to_text

log = logging.getLogger(__name__)

_UNSCOPED = "all"


def _memories(pipeline: str, stage_id: str) -> str:
    return f"memory/{key_part(pipeline)}/{key_part(stage_id)}"


def memory_folder(run: Run, stage: Stage, config: Remember) -> str:
    """Raises if the memory there is not fit for this run."""
    folder = _memories(run.manifest.pipeline, stage.id)
    head = read_head(run.store, first := f"{folder}/{_UNSCOPED}")
    if config.scope is None:
        what = f"the memory of {stage.id!r}"
        check_same_inputs(run, head.owner if head else None, body_trees(stage), what, "the loop's remember.scope")
        return first
    scope = to_text(config.scope)
    own = f"{folder}/{key_part(scope)}"
    inherits = (
        head and not read_head(run.store, own) and inherits_unscoped(run, head.owner, scope, stage.trees["remember"])
    )
    return first if inherits else own


@contextmanager
def open_memory(run: Run, stage: Stage, config: Remember, folder: str) -> Iterator[Ledger]:
    _check_not_renamed(run, stage)
    with open_ledger(run.store, folder) as memory:
        head, key = memory.head, "".join(stage.written("key").split())
        memory.absorb()
        if head.layers and head.key != key:
            raise BatchError(
                f"The loop remembers its records by the key {head.key}, so with another key all would run again. Give "
                "it that key back, or drop its memory: "
                f"airflow-batch forget {run.pipeline.path.name} --stage {stage.id}"
            )
        edition = run.definition_digest(stage)
        if head.layers and config.results and head.edition != edition:
            log.warning(
                "The stages of loop %r have been edited, and it goes on using the results that it has remembered. To "
                "get them anew: airflow-batch forget %s --stage %s",
                *(stage.id, run.pipeline.path.name, stage.id),
            )
        head.stage, head.edition = stage.id, edition
        head.key, head.keeps_results, head.lifetime = key, config.results, config.lifetime
        head.owner = owner_of(run, None if config.scope is None else to_text(config.scope))
        yield memory


def loops_with_memory(store: Store, pipeline: str) -> set[str]:
    root = f"memory/{key_part(pipeline)}"
    folders = (f"{root}/{loop}/{name}" for loop in store.names(root) for name in store.names(f"{root}/{loop}"))
    heads = (read_head(store, folder) for folder in folders if not folder.endswith(".lock"))
    return {head.stage for head in heads if head and head.stage}


def _check_not_renamed(run: Run, stage: Stage) -> None:
    known = loops_with_memory(run.store, run.manifest.pipeline)
    if stage.id not in known and (gone := sorted(known - run.pipeline.stages.keys())):
        raise BatchError(
            f"The loop has no memory yet, and {gone[0]!r} has one but is no longer in the file. If that was this "
            "loop's id, all its records would run again. Give it that id back, or drop the old memory: "
            f"airflow-batch forget {run.pipeline.path.name} --stage {gone[0]}"
        )


def takeover_folder(run: Run, stage: Stage) -> str | None:
    """The ledger of a loop whose items the next run selects again if the watermark is held back."""
    manifest, trees = run.manifest, body_trees(stage)
    if (
        manifest.watermark is None
        or manifest.schedule.is_backfill
        or not stage.waits
        or not run.pipeline.spec.watermark
    ):
        return None
    if not _derives_from_watermark(run, [stage.trees["items"]]) or _derives_from_watermark(run, trees):
        return None
    inputs = {name: manifest.input_digests.get(name) for name in inputs_read_by(trees, manifest.input_digests)}
    edition = None if stage.has_effects else run.body_fingerprint(stage)
    digest = content_digest([key_of(run), manifest.watermark.series, stage.id, inputs, edition])
    return f"takeovers/{key_part(manifest.pipeline)}/{digest}"


def _derives_from_watermark(run: Run, trees: list[Tree | None]) -> bool:
    derived: set[str] = set()
    for stage in run.pipeline.stages.values():
        if reads_watermark(own := family_trees(stage)) or derived & stages_read_by(own):
            derived.add(stage.id)
    return reads_watermark(trees) or bool(derived & stages_read_by(trees))


def check_can_take_over(run: Run, folder: str) -> None:
    """Refuses a loop's first plan once later runs have done its records, and have kept nothing to know them by."""
    current, pinned = moved_by_another_run(run), run.manifest.watermark
    if current is None or pinned is None or current.series == pinned.series or run.manifest.was_restarted:
        return
    if (head := read_head(run.store, folder)) is None or run.folder not in head.runs:
        raise BatchError(
            f"Run {current.moved_by!r} has moved the watermark since this run started, so this run's records have been "
            "done, and the loop would repeat their effects. To do them again all the same, start this run afresh."
        )


@contextmanager
def open_takeover(run: Run, folder: str) -> Iterator[Ledger]:
    assert run.manifest.watermark is not None
    with open_ledger(run.store, folder) as ledger:
        if ledger.head.is_closed and run.folder not in ledger.head.runs:
            ledger.delete()
        ledger.head.watermark = (key_of(run), run.manifest.watermark.series)
        yield ledger


def settle(run: Run) -> None:
    """The run has succeeded, so later runs skip what it remembers, and take over only what it holds back."""
    for plan, folder in _plans_with_ledgers(run):
        with open_ledger(run.store, folder) as ledger:
            head = ledger.head
            if head.key is not None:
                head.open_plans.pop(plan.folder, None)
                head.open_plans[plan.folder] = sequence_of(run)  # It goes last, over the run's earlier plans.
                ledger.absorb(settled=plan.folder)
            elif _is_still_needed(run, head, plan):
                if head.watermark and current_watermark(run).moved_by == run.manifest.run_id:
                    head.moved_at.setdefault(sequence_of(run), round(time.time() * 1000))
                    ledger.save()
            else:
                head.is_closed = True
                if head.runs in ([], [run.folder]):
                    ledger.delete()
                else:
                    ledger.save()


def has_work_ahead(run: Run) -> bool:
    """Whether other runs have done records that may lie beyond this one's next watermark."""
    heads = ((plan, read_head(run.store, folder)) for plan, folder in _plans_with_ledgers(run))
    return any(head and head.watermark and _has_work_ahead(run, head, plan) for plan, head in heads)


def _has_work_ahead(run: Run, head: Head, plan: LoopPlan) -> bool:
    return plan.is_subset or head.latest_sequence > sequence_of(run)


def _plans_with_ledgers(run: Run) -> Iterator[tuple[LoopPlan, str]]:
    for stage in run.pipeline.stages.values():
        if stage.loop_stages and (stage.remembers or run.pipeline.spec.watermark):
            plan = latest_plan(run.store, run.stage_folder(stage.id), LoopPlan)
            if plan and plan.ledger:
                yield plan, plan.ledger


def _is_still_needed(run: Run, head: Head, plan: LoopPlan) -> bool:
    """Whether the next run may select records that have succeeded, although this run has."""
    if not (run.pipeline.spec.watermark and (pinned := run.manifest.watermark)):
        return False
    current = current_watermark(run)
    has_moved_partway = current.series == pinned.series and current.revision != pinned.revision
    return holds_watermark_back(run) or has_moved_partway or _has_work_ahead(run, head, plan)


def release(run: StoredRun, *, forgets: bool = False) -> None:
    """Saves what the run's journals hold for other runs, before they are deleted. A restart `forgets` it instead."""
    store, stages = run.store, f"{run.folder}/stages"
    if not any(store.names(f"{kind}/{key_part(run.manifest.pipeline)}") for kind in ("memory", "takeovers")):
        return
    plans = (plan for name in store.names(stages) for plan in plans_of(store, f"{stages}/{name}", LoopPlan))
    for folder in {plan.ledger for plan in plans if plan.ledger}:
        with open_ledger(store, folder) as ledger:
            head = ledger.head
            head.runs = [each for each in head.runs if each != run.folder]
            if head.key is None and not head.runs and _is_obsolete(store, head):
                ledger.delete()
            elif forgets and head.key is not None:
                own = f"sequence = {sequence_of(run)}"
                ledger.rewrite(f"forgotten OR {own} AS forgotten", keep=f"done OR NOT {own}")
            else:
                ledger.absorb()
                ledger.save()


def _is_obsolete(store: Store, head: Head) -> bool:
    if head.is_closed or head.watermark is None:
        return True
    current = store.load(head.watermark[0], Watermark)
    return (current.series if current else "") != head.watermark[1]


def forget(store: Store, pipeline: str, stage_id: str, keys: list[object] | None, scope: str | None = None) -> int:
    """Drops these keys, or all, from a loop's memories. Returns how many records were remembered and now are not."""
    count, folder = 0, _memories(pipeline, stage_id)
    for name in (name for name in store.names(folder) if not name.endswith(".lock")):
        with open_ledger(store, f"{folder}/{name}") as memory:
            if scope is not None and (memory.head.owner is None or memory.head.owner.scope != scope):
                continue
            memory.absorb()
            wanted = "true" if keys is None else f"key IN ({', '.join(map(key_digest, keys))})"
            count += memory.tables.count(memory.successes(), f"change != 'removed' AND {wanted}")
            if keys is None:
                memory.delete()
            else:
                memory.rewrite(keep=f"NOT ({wanted})")
    return count
