"""A foreach outside any loop: its plan, and whether its ranges have done enough."""

import logging
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from typing import Any, ClassVar

from msgspec import structs

from airflow_batch.columns import Columns
from airflow_batch.components.builtin.foreach import ForEach
from airflow_batch.engine.calls.budgets import budget_error, spent_in
from airflow_batch.engine.loop.limits import FailureLimit
from airflow_batch.engine.recovery.crashes import supervised
from airflow_batch.engine.recovery.decisions import Decision, StoredWork, WantedWork, decide, keeps_successes
from airflow_batch.engine.recovery.history import check_results_were_kept, failures_are_final, latest_variables
from airflow_batch.engine.recovery.inheritance import inherit
from airflow_batch.engine.recovery.memories import Memory, settle
from airflow_batch.engine.run import Run, body_trees
from airflow_batch.engine.scope import Scope
from airflow_batch.engine.stages.base import Capacity, RangeResult, live_sources, time_of_reading
from airflow_batch.engine.stages.cutting import FEW_ITEMS, items_per_range
from airflow_batch.engine.stages.loop_range import LoopRange
from airflow_batch.engine.stages.ranged import RangedRunner
from airflow_batch.engine.stages.refresh import fresh_items, refreshed
from airflow_batch.engine.state.commits import StageCommits
from airflow_batch.engine.state.journal import RangeState, has_been_tried, read_range, read_ranges
from airflow_batch.engine.state.outcomes import Outcome
from airflow_batch.engine.state.plans import LoopPlan, Range, new_plan_folder, plans_of
from airflow_batch.errors import BatchError
from airflow_batch.expressions import literal, references, struct
from airflow_batch.lists.stored import StoredList
from airflow_batch.lists.writing import stored
from airflow_batch.pipeline import Stage
from airflow_batch.pipeline.data_flow import hands_on_state, queues_of
from airflow_batch.values import LazyList, blocks_of, encode_lines, to_text

log = logging.getLogger(__name__)

NOT_GIVEN: Any = object()
_LONGEST_LABEL = 200


class ForEachRunner(RangedRunner[LoopPlan]):
    noun: ClassVar[str] = "loop"
    plan_type = LoopPlan

    def __init__(self, run: Run, stage: Stage, given_items: Any = NOT_GIVEN) -> None:
        super().__init__(run, stage)
        self._given_items = given_items

    @classmethod
    def max_ranges_at_once(cls, stage: Stage) -> int | None:
        return 1 if cls.is_sequential(stage) else int(stage.written("max_parallel"))

    @classmethod
    def is_sequential(cls, stage: Stage) -> bool:
        return not stage.written("parallel")

    def is_unfinished(self, state: RangeState) -> bool:
        return not state.is_done or state.is_redriven_in(self.run.manifest.generation)

    @cached_property
    def config(self) -> ForEach:
        return self.run.stand_ins.config(self.stage, self._written_config)

    @cached_property
    def _written_config(self) -> ForEach:
        """All but the items, which only a new plan should pay for."""
        tree = struct({name: tree for name, tree in self.stage.argument.members.items() if name != "items"})
        return ForEach.parse({"items": [], **self.run.scope([tree]).evaluate(tree)})

    @cached_property
    def memory(self) -> Memory | None:
        return Memory.of(self.run, self.stage, self.config.memory)

    def make_plan(self, previous: LoopPlan | None, capacity: Capacity) -> LoopPlan:
        run, stage = self.run, self.stage
        previous = None if previous is None or previous.skipped else previous
        decision = decide(self._stored(previous) if previous else None, now := self._wanted(previous)).unless_refused()
        fingerprint, stage_ids = run.fingerprint(stage), [each.id for each in stage.loop_stages]
        if previous and decision.stands:
            self._reopen(previous)
            return structs.replace(previous, fingerprint=fingerprint, stage_ids=stage_ids)

        plan = LoopPlan(
            new_plan_folder(self.store, self.folder),
            fingerprint,
            time.time(),
            items_fingerprint=run.items_fingerprint(stage),
            items_were_given=self._given_items is not NOT_GIVEN or bool(previous and previous.items_were_given),
            has_effects=stage.has_effects,
            body_fingerprint=now.body,
            stage_ids=stage_ids,
            has_nested_loops=any(each.loop_stages for each in stage.loop_stages),
            key=stage.written("key"),
            has_messages=bool(queues_of(run.pipeline, stage.trees["items"])),
            notes=[decision.reason] if previous else [],
            age=run.age,
            read_at=time_of_reading(run, [stage.trees["items"]]),
        )
        items = stored(self._items_after(previous, plan, decision), self.store, f"{plan.folder}/items")
        plan.items = [structs.replace(segment, folds={}, lists={}) for segment in items.segments]
        plan.columns = None if items.columns is None else dict(items.columns)
        plan.ranges = self._cut(items, capacity)
        plans = (each for each in plans_of(self.store, self.folder, LoopPlan) if each.ranges)
        earlier = [(each, keeps_successes(_work_of(each), now)) for each in plans]
        # Where no success stays, the earlier plans have only each record's `record.key` to hand on.
        is_needed = any(keeps for _, keeps in earlier) or stage.has_effects or _reads(stage, ("record", "key"))
        inherit(run, stage, self.config, plan, earlier if is_needed else [], self.memory)
        for note in plan.notes:
            log.log(logging.INFO if note == decision.reason else logging.WARNING, "%s", note)
        if plan.removed:
            plan.ranges.append(Range(len(items), plan.count, "removals"))
        plan.total = plan.count
        return plan

    def decision(self, plan: LoopPlan) -> Decision:
        return super().decision(plan) if plan.skipped else decide(self._stored(plan), self._wanted(plan))

    def has_new_input(self) -> bool:
        """What a newer run has done changes the output of a loop that only finds changes for the stages after it."""
        plan = self.latest_plan() if self.stage.remembers and not self.stage.has_effects else None
        return bool(plan and plan.ledger and self.memory and self.memory.newer and self.memory.has_overtaken(plan))

    def process(self, plan: LoopPlan, number: int, capacity: Capacity) -> RangeResult:
        if plan.generation != self.run.manifest.generation:
            self._reopen(plan)
        loop_range = LoopRange(self.run, self.stage, self.config, plan, number, capacity)
        if capacity.can_fork and self._was_cut_off(plan, number):
            return supervised(loop_range.run, plan.ranges[number])
        return loop_range.run()

    def settle(self) -> None:
        if hands_on_state(self.run.pipeline) and (plan := self.latest_plan()):
            settle(self.run, self.stage, plan)

    def error_for(self, plan: LoopPlan, commits: StageCommits) -> BatchError | None:
        limit = FailureLimit.of(self.config, plan.count, plan.has_messages)
        error = limit.error_for(self.stage.id, commits.counts, plan.count, commits.errors)
        return error or budget_error(self.run, self.stage)

    def report(self, plan: LoopPlan, commits: StageCommits, outcome: Outcome) -> dict[str, Any]:
        if self.config.collect_results:
            check_results_were_kept(commits.ranges)
        outcome.partial_records, outcome.nested_errors = (
            sum(each.partial for each in commits.ranges),
            commits.nested_errors,
        )
        outcome.inner_failures = commits.inner_failures + plan.inner_failures + outcome.partial_records
        for group in outcome.nested_errors:
            log.getChild("summary").info("Within the records of %r: %s", self.stage.id, group)
        output = StoredList(self.store, commits.output.segments, output_columns(self.stage, plan))
        stats = commits.counts.stats(plan.count, commits.elapsed, remembers=self.stage.remembers)
        return {
            "output": output if self.config.collect_results else [],
            "stats": stats | spent_in(self.run, self.stage),
            "failures": commits.failures,
            "variables": self.config.variables | latest_variables(plan, commits.ranges)[1],
        }

    @cached_property
    def _items(self) -> list[Any] | LazyList:
        if (items := self._given_items) is NOT_GIVEN:
            items = self.run.scope([tree := self.stage.trees["items"]]).evaluate(tree)
        return _checked(self.run.stand_ins.items(self.stage, _checked(items), self._written_config))

    def _stored(self, plan: LoopPlan) -> StoredWork:
        run, memory, states = self.run, self.memory, read_ranges(self.store, plan)
        generation = run.manifest.generation
        # Once a range has begun in this generation, its failures are this redrive's own.
        is_untouched = plan.generation < generation and all(state.generation < generation for state in states)
        is_split = len(plan.ranges) > 1 and self.stage.written("ordered_by") is not None
        return replace(
            _work_of(plan),
            layout=None if is_split else (plan.key, plan.has_nested_loops, plan.ledger),
            is_unfinished=any(map(self.is_unfinished, states)),
            has_earlier_failures=is_untouched and any(state.counts.failed for state in states),
            is_overtaken=bool(memory and memory.has_overtaken(plan)),
        )

    def _wanted(self, previous: LoopPlan | None) -> WantedWork:
        run, stage, memory, key = self.run, self.stage, self.memory, self.stage.written("key")
        items, newer = [stage.trees["items"]], memory.newer if memory else None
        has_other_items = previous is not None and self._has_other_items(previous)
        can_read_afresh = bool(previous and key and live_sources(run, items) and self._has_same_source(previous))
        can_tell_newer = False
        if memory and newer:
            has_key = key is not None and all(
                each.key and each.key.split() == key.split() for each in memory.newer_plans
            )
            can_tell_newer = has_key or time_of_reading(run, items) > newer.at or not (previous or self._items)
        has_nested = any(each.loop_stages for each in stage.loop_stages)
        has_clock = any(node.kind == "now" for tree in filter(None, body_trees(stage)) for node in tree.walk())
        return WantedWork(
            self.name,
            run.fingerprint(stage),
            run.body_fingerprint(stage),
            # What a memory has settled depends on all of `remember`, so any edit to such a loop plans it anew.
            layout=() if stage.remembers else (key, has_nested, memory and memory.folder),
            has_effects=stage.has_effects,
            is_repeatable=not (stage.waits or has_clock or _reads(stage, ("context", stage.written("index_variable")))),
            sets_variables=stage.sets_variables,
            has_other_items=has_other_items,
            can_read_afresh=can_read_afresh and not (stage.sets_variables and failures_are_final(run, stage.id)),
            newer_run=newer.run_id if newer else None,
            can_tell_newer=can_tell_newer,
        )

    def _has_same_source(self, plan: LoopPlan) -> bool:
        return plan.items_fingerprint == self.run.items_fingerprint(self.stage)

    def _has_other_items(self, plan: LoopPlan) -> bool:
        if self._given_items is NOT_GIVEN and (plan.items_were_given or self._has_same_source(plan)):
            return False
        before, now = plan.own_items(self.store), self._items
        if isinstance(now, StoredList) and [each.key for each in now.segments] == [x.key for x in before.segments]:
            return False
        return len(before) != len(now) or _digest(before) != _digest(now)

    def _items_after(self, previous: LoopPlan | None, plan: LoopPlan, decision: Decision) -> Iterable[Any]:
        """The previous plan's items stand if they cannot be worked out again: they were given, or read afresh."""
        if previous is None or self._given_items is not NOT_GIVEN:
            return self._items
        if decision.reads_afresh and (key := self.config.formula("key")):
            fresh = _checked(fresh_items(self.run, self.stage, scratch := f"{plan.folder}/scratch"))
            items = refreshed(previous, stored(fresh, self.store, scratch), key, plan)
            self.store.delete(scratch)
            return items
        is_live = self._has_same_source(previous) and live_sources(self.run, [self.stage.trees["items"]])
        return previous.own_items(self.store) if previous.items_were_given or is_live else self._items

    def _reopen(self, plan: LoopPlan) -> None:
        """A plan that another run has overtaken stands only if it has nothing left to run."""
        if self.memory and not self.memory.has_overtaken(plan):
            with self.memory.opened([]) as ledger:
                ledger.register(self.run, plan)

    def _was_cut_off(self, plan: LoopPlan, number: int) -> bool:
        if not has_been_tried(self.store, plan, number):
            return False
        state = read_range(self.store, plan, number)
        return state.generation == self.run.manifest.generation and not state.is_done

    def _cut(self, items: StoredList, capacity: Capacity) -> list[Range]:
        total, folder = len(items), self.run.pipeline.folder
        called = (each for each in self.stage.family() if self.run.stand_ins.of(each).bind is None)
        has_hooks = total <= FEW_ITEMS and any(
            each.component.has_hooks(each.spec.config, each.folder or folder) for each in called
        )
        step = items_per_range(self.stage, self.config, items, capacity, has_hooks)
        if step == 1 and "label" in self.stage.trees:
            return [Range(index, index + 1, self._label(index, item)) for index, item in enumerate(items)]
        bounds = [(start, min(start + step, total)) for start in range(0, total, step)]
        return [Range(start, stop, f"{start}-{stop - 1}" if stop - start > 1 else f"{start}") for start, stop in bounds]

    def _label(self, index: int, item: Any) -> str:
        config, tree = self.config, self.stage.trees["label"]
        names = {**config.variables, config.item_variable: item, config.index_variable: index}
        scope = self._label_scope.with_context({name: literal(value) for name, value in names.items()})
        try:
            text = to_text(scope.with_roots(record=literal({"value": item, "errors": []})).evaluate(tree))
        except BatchError as error:  # An odd record should fail in its own task, if at all, and not fail the loop here.
            log.warning("Record %d has no label: %s", index, error)
            text = ""
        return "".join(filter(str.isprintable, text))[:_LONGEST_LABEL] or str(index)

    @cached_property
    def _label_scope(self) -> Scope:
        return self.run.scope([self.stage.trees["label"]])


def _work_of(plan: LoopPlan) -> StoredWork:
    return StoredWork(plan.fingerprint, plan.body_fingerprint, has_effects=plan.has_effects)


def _reads(loop: Stage, wanted: tuple[str, str]) -> bool:
    paths = (path for tree in filter(None, body_trees(loop)) for path in references(tree))
    return any(path[:2] in (wanted[:1], wanted) for path in paths)


def _checked(items: Any) -> list[Any] | LazyList:
    checked: list[Any] | LazyList = ForEach.parse({"items": items, "loop_stages": []}).items
    return checked


def output_columns(loop: Stage, plan: LoopPlan) -> Columns | None:
    """The items' columns, if every stage leaves the record as it is."""
    return plan.columns if all(each.leaves_value for each in loop.loop_stages) and not plan.removed else None


def _digest(items: list[Any] | LazyList) -> bytes:
    digest = sha256()
    for block in blocks_of(items):
        digest.update(encode_lines(block))
    return digest.digest()
