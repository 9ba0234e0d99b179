"""What a loop shares with other runs: which ledger, whether this run may use it, and whether a newer run has."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from airflow_batch.components.builtin.filter import Filter
from airflow_batch.components.builtin.foreach import Remember
from airflow_batch.engine.recovery.attempts import key_digest
from airflow_batch.engine.recovery.claims import IsRunning, claim
from airflow_batch.engine.recovery.decisions import Action, Decision, StoredState, WantedState, decide
from airflow_batch.engine.recovery.ledger import Head, Ledger, open_ledger, read_head
from airflow_batch.engine.recovery.owners import inherits_unscoped, owner_of_loop, scope_digest
from airflow_batch.engine.recovery.watermarks import current_watermark, has_moved_watermark, moved_by_newer_run
from airflow_batch.engine.run import Run
from airflow_batch.engine.state.ages import Use
from airflow_batch.engine.state.batches import LONGEST_RETENTION, read_batch, read_share
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.plans import LoopPlan, plans_of
from airflow_batch.engine.state.watermarks import Owner
from airflow_batch.pipeline import Stage
from airflow_batch.pipeline.data_flow import (
    acknowledges,
    derives_from_watermark,
    origin_of_items,
    reads_watermark,
    sources_of,
)
from airflow_batch.services.matching.digests import line_table
from airflow_batch.services.matching.matcher import HAS_SUCCEEDED
from airflow_batch.store import Store, key_part

UNSCOPED = "unscoped"
_SOURCES = "sources"


def memories_of(pipeline: str, loop_id: str) -> str:
    return f"memory/{key_part(pipeline)}/{key_part(loop_id)}"


def takeover_folder(pipeline_part: str, loop_part: str, watermark_key: str) -> str:
    """The ledger of a loop behind one watermark, from the `key_part` of the pipeline's name and of the loop's id."""
    return f"takeovers/{pipeline_part}/{loop_part}/{key_part(watermark_key)[-10:]}"


@dataclass(frozen=True)
class Memory:
    """The ledger that one loop of a run shares with other runs.

    Without `remember`, it lies behind a watermark or behind `sources`, and holds successes only while they may return.
    """

    run: Run
    loop: Stage
    remember: Remember | None
    sources: tuple[Stage, ...] = ()
    """The sources that acknowledge from which its items come."""

    @classmethod
    def of(cls, run: Run, loop: Stage, remember: Remember | None) -> "Memory | None":
        """None for a loop that hands nothing on."""
        if remember or (run.pipeline.spec.watermark and loop.waits and _selects_by_watermark(run, loop)):
            return cls(run, loop, remember)
        sources = _sources_of(run, loop) if loop.waits else ()
        return cls(run, loop, None, sources) if sources else None

    @cached_property
    def queue(self) -> Stage | None:
        """The source whose very messages are the items. Their ids tell a redelivery from another with the same body."""
        return origin_of_items(self.run.pipeline, self.loop.trees["items"]) if self.sources else None

    @property
    def series(self) -> str | None:
        """The ledger starts empty whenever this changes."""
        if self.sources:
            shares = filter(None, (read_share(self.run, each.id) for each in self.sources))
            return " ".join(each.folder if self.queue else each.series for each in shares)
        return None if self.remember or not self.run.manifest.watermark else self.run.manifest.watermark.series

    @cached_property
    def folder(self) -> str:
        store, manifest = self.run.store, self.run.manifest
        if self.remember is None:
            behind = _SOURCES if self.sources else manifest.watermark_key
            return takeover_folder(key_part(manifest.pipeline), key_part(self.loop.id), behind)
        first, scope = f"{memories_of(manifest.pipeline, self.loop.id)}/{UNSCOPED}", self._owner.scope
        own = f"{memories_of(manifest.pipeline, self.loop.id)}/{scope or UNSCOPED}"
        head = read_head(store, first) if scope and not read_head(store, own) else None
        return first if head and inherits_unscoped(head.owner, self._owner, self.loop.trees["remember"]) else own

    @cached_property
    def newer(self) -> Use | None:
        """The latest use by a run that is newer than this one, which makes this one old."""
        run, head = self.run, read_head(self.run.store, self.folder) or Head()
        if self.remember or self.sources:
            # What a source has just handed over is the newest there is, and would be let go of if it were skipped.
            use, sources = head.newer_than(run.age), _sources_of(run, self.loop)
            shares = filter(None, (read_share(run, each.id) for each in sources))
            return use if use and use.at >= max((each.at for each in shares), default=0) else None
        # Rows beyond the watermark as it stands now are nobody's yet, unless failures have held it back.
        pinned = run.manifest.watermark
        if pinned and pinned.revision == current_watermark(run).revision and not head.has_attempts:
            return None
        uses = filter(None, (head.newer_than(run.age), moved_by_newer_run(run)))
        return max(uses, key=lambda use: use.at, default=None)

    @cached_property
    def newer_plans(self) -> list[LoopPlan]:
        """This loop's plans in the newer runs that are still stored."""
        folders = (run.stage_folder(self.loop.id) for run in self.run.newer_runs())
        plans = (plan for folder in folders for plan in plans_of(self.run.store, folder, LoopPlan))
        return [plan for plan in plans if plan.ledger == self.folder and plan.count]

    def has_overtaken(self, plan: LoopPlan) -> bool:
        """Whether another run has used the ledger since the plan was made, and may have done its records."""
        head = read_head(self.run.store, self.folder)
        return head is None or head.last_plan != plan.folder

    def claim(self, is_running: IsRunning | None = None) -> None:
        """Takes the memory for this run, and refuses a run that it does not belong to."""
        if self.remember:
            claim(self.run, self.folder, "memory", is_running)
        with open_ledger(self.run.store, self.folder) as ledger:
            self._decide(ledger)

    @contextmanager
    def opened(self, notes: list[str]) -> Iterator[Ledger]:
        """The ledger, made this run's own. What that took is added to the `notes`."""
        run, remember = self.run, self.remember
        if remember:
            claim(run, self.folder, "memory")
        with open_ledger(run.store, self.folder) as ledger:
            head, decision, series = ledger.head, self._decide(ledger), self.series
            if not self.newer:
                if decision.action is Action.START_OVER or head.series != series:
                    ledger.replace(None)
                elif decision.action is Action.MATCH:
                    notes.append(decision.reason)
                    ledger.reopen(forgets=bool(remember and remember.skip == "seen"))
                head.owner, head.loop = self._owner, self.loop.id
            if not (self.newer and head.uses):
                head.series = series
            if remember:
                head.key, head.keeps_results = self.key, remember.results
                head.removals, head.lifetime = remember.removals, remember.lifetime
            if self.queue:  # One that has gone to a dead-letter queue never returns.
                head.lifetime = LONGEST_RETENTION
            yield ledger

    @property
    def key(self) -> str:
        return "".join((self.loop.written("key") or "").split())

    @cached_property
    def _owner(self) -> Owner:
        scope = scope_digest(self.remember.scope) if self.remember else self.run.manifest.watermark_scope
        return owner_of_loop(self.run, self.loop, scope)

    def _decide(self, ledger: Ledger) -> Decision:
        run, loop, remember, head = self.run, self.loop, self.remember, ledger.head
        stored, has_scope = StoredState(head.owner), self._owner.scope is not None
        if remember is None:
            # Such a loop has no `on_change`, and an edit is most often the fix for the failures that hold it back.
            on_edit: Literal["keep", "redo"] = "keep" if loop.has_effects else "redo"
            behind = "its source" if self.sources else "the watermark"
            now = WantedState(f"the successes of loop {loop.id!r} behind {behind}", self._owner, "watermark")
            now = replace(now, on_edit=on_edit, on_other_values="redo" if has_scope or self.sources else None)
        else:
            known = loops_with_memory(run.store, run.manifest.pipeline)
            gone = [] if loop.id in known else sorted(known - run.pipeline.stages.keys())
            stored = replace(stored, key=head.key, loop=gone[0] if gone else loop.id)
            is_kept = run.manifest.generation > 0 or remember.skip == "seen"
            now = WantedState(
                f"the memory of loop {loop.id!r}",
                self._owner,
                "remember",
                self.key,
                loop.id,
                run.pipeline.path.name,
                on_edit=remember.on_change or ("keep" if is_kept else None),
                on_other_values=remember.on_change or ("keep" if has_scope else None),
                newer_run=self.newer.run_id if self.newer else None,
            )
        decision = decide(stored, now)
        # Only a difference makes it worth reading the ledger to see whether there is anything to protect.
        if decision.action is not Action.KEEP and stored.loop in (None, loop.id) and not ledger.has_successes():
            decision = decide(replace(stored, is_empty=True, owes_removals=ledger.owes_removals()), now)
        return decision.unless_refused()


def _sources_of(run: Run, loop: Stage) -> tuple[Stage, ...]:
    return tuple(filter(acknowledges, sources_of(run.pipeline, [loop.trees["items"]])))


def _selects_by_watermark(run: Run, loop: Stage) -> bool:
    """Whether the next run selects the loop's records again if the watermark is held back, and only then."""
    gates = [each.trees.get("condition") for each in loop.loop_stages if issubclass(each.component, Filter)]
    conditions = [*gates, *(each.when for each in loop.loop_stages if each.waits)]
    return derives_from_watermark(run.pipeline, loop.trees["items"]) or reads_watermark(conditions)


def settle(run: Run, loop: Stage, plan: LoopPlan) -> None:
    """The run has succeeded. Later runs skip what it remembers, and take over nothing that it has moved past."""
    if plan.ledger is None:
        return
    with open_ledger(run.store, plan.ledger) as ledger:
        head = ledger.head
        if head.series is None:
            ledger.settle(plan)
        elif (memory := Memory.of(run, loop, None)) and memory.sources:
            _forget_acknowledged(memory, ledger, plan)
        elif has_moved_watermark(run) and head.has_attempts:
            is_alone = not head.layers and head.last_plan == plan.folder
            ledger.replace(
                None if is_alone else f"(FROM {ledger.attempts()} ANTI JOIN {ledger.keys(plan)} USING (key))"
            )


def _forget_acknowledged(memory: Memory, ledger: Ledger, plan: LoopPlan) -> None:
    """Keeps the successes whose input will be delivered again, as when a later stage has failed on it."""
    run, head = memory.run, ledger.head
    shares = filter(None, (read_share(run, each.id) for each in memory.sources))
    batches = [batch for each in shares if (batch := read_batch(run.store, each.folder)).run == run.folder]
    if not (head.has_attempts and any(batch.has_let_go for batch in batches)):
        return
    returned = {each.id for batch in batches for each in batch.held}
    kept, last_plan = None, head.last_plan
    if memory.queue and (returned or head.layers):
        flags = b"".join(b"%d\n" % (item["id"] in returned) for item in plan.own_items(run.store))
        done = f"(FROM {line_table(ledger.tables, [flags])} WHERE starts_with(decode(item), '0'))"
        keys = f"(FROM {ledger.keys(plan)} SEMI JOIN {done} USING (idx))"
        kept = f"(FROM {ledger.attempts()} ANTI JOIN {keys} USING (key))"
    ledger.replace(kept)
    head.last_plan = last_plan  # No other run has come between the plan and its redrive.
    ledger.save()


def release(run: StoredRun) -> None:
    """Saves what other runs need of this run's plans and journals, before they are deleted."""
    store, stages = run.store, f"{run.folder}/stages"
    if not any(store.names(f"{kind}/{key_part(run.manifest.pipeline)}") for kind in ("memory", "takeovers")):
        return
    for plan in (plan for name in store.names(stages) for plan in plans_of(store, f"{stages}/{name}", LoopPlan)):
        if plan.ledger and read_head(store, plan.ledger):
            with open_ledger(store, plan.ledger) as ledger:
                if ledger.head.last_plan == plan.folder:
                    ledger.absorb()
                if plan.key and plan.count and not ledger.head.removals:
                    ledger.note_seen(plan)


def loops_with_memory(store: Store, pipeline: str) -> set[str]:
    root = f"memory/{key_part(pipeline)}"
    heads = (read_head(store, folder) for loop in store.names(root) for folder in _ledgers_in(store, f"{root}/{loop}"))
    return {head.loop for head in heads if head and head.loop}


def forget(store: Store, pipeline: str, loop_id: str, keys: list[object] | None, scope: str | None = None) -> int:
    """Has these keys, or all, run again. Returns how many records were remembered and now are not."""
    count = 0
    for folder in _ledgers_in(store, memories_of(pipeline, loop_id)):
        with open_ledger(store, folder) as ledger:
            head = ledger.head
            if scope is not None and (head.owner is None or head.owner.scope != scope_digest(scope)):
                continue
            wanted = "true" if keys is None else f"key IN ({', '.join(map(key_digest, keys))})"
            count += ledger.tables.count(ledger.attempts(), f"{HAS_SUCCEEDED} AND {wanted}")
            head.loop = None if keys is None else head.loop
            if head.removals:
                ledger.reopen(wanted, forgets=True)
            else:
                ledger.replace(f"(FROM {ledger.attempts()} WHERE NOT ({wanted}))")
    return count


def _ledgers_in(store: Store, folder: str) -> list[str]:
    return [f"{folder}/{name}" for name in store.names(folder) if ".lock" not in name]
