"""A foreach outside any loop: its plan, and whether its ranges have done enough."""

import logging
import time
from collections.abc import Iterable
from functools import cached_property
from hashlib import sha256
from typing import Any, ClassVar

from msgspec import structs

from airflow_batch.columns import Columns
from airflow_batch.components.builtin.foreach import ForEach
from airflow_batch.engine.calls.budgets import budget_error, spent_in
from airflow_batch.engine.loop.limits import FailureLimit
from airflow_batch.engine.recovery.crashes import supervised
from airflow_batch.engine.recovery.history import check_results_were_kept, latest_variables
from airflow_batch.engine.recovery.inheritance import has_been_overtaken, inherit, uses_memory
from airflow_batch.engine.recovery.ledger import open_ledger
from airflow_batch.engine.recovery.matching import Earlier
from airflow_batch.engine.recovery.planner import failures_are_final
from airflow_batch.engine.recovery.refresh import fresh_items, refreshed, stages_to_read_again
from airflow_batch.engine.run import Run
from airflow_batch.engine.scope import Scope
from airflow_batch.engine.stages.base import Capacity, RangeResult
from airflow_batch.engine.stages.cutting import FEW_ITEMS, items_per_range
from airflow_batch.engine.stages.loop_range import LoopRange
from airflow_batch.engine.stages.ranged import RangedRunner
from airflow_batch.engine.state.commits import StageCommits
from airflow_batch.engine.state.journal import RangeState, has_been_tried, read_range, read_ranges
from airflow_batch.engine.state.outcomes import Outcome
from airflow_batch.engine.state.plans import LoopPlan, Range, new_plan_folder, plans_of
from airflow_batch.errors import BatchError
from airflow_batch.expressions import literal, struct
from airflow_batch.lists.stored import StoredList
from airflow_batch.lists.writing import ListWriter, stored
from airflow_batch.pipeline import Stage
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
        """All but the items, which only a new plan should pay for."""
        tree = struct({name: tree for name, tree in self.stage.argument.members.items() if name != "items"})
        return ForEach.parse({"items": [], **self.run.scope([tree]).evaluate(tree)})

    def make_plan(self, previous: LoopPlan | None, capacity: Capacity) -> LoopPlan:
        run, stage = self.run, self.stage
        fingerprint, stage_ids = run.fingerprint(stage), [each.id for each in stage.loop_stages]
        if previous and not previous.skipped and self.is_current(previous):
            self._reopen(previous)
            return structs.replace(previous, fingerprint=fingerprint, stage_ids=stage_ids)

        plan = LoopPlan(
            new_plan_folder(self.store, self.folder),
            fingerprint,
            time.time(),
            items_fingerprint=run.items_fingerprint(stage),
            items_were_given=self._given_items is not NOT_GIVEN or bool(previous and previous.items_were_given),
            has_effects=stage.has_effects,
            body_fingerprint=run.body_fingerprint(stage),
            stage_ids=stage_ids,
            has_nested_loops=any(each.loop_stages for each in stage.loop_stages),
            key=stage.written("key"),
        )
        items = stored(self._items_after(previous, plan), self.store, f"{plan.folder}/items")
        plan.items = [structs.replace(segment, folds={}, lists={}) for segment in items.segments]
        plan.columns = None if items.columns is None else dict(items.columns)
        plan.ranges = self._cut(items, capacity)
        inherit(
            run,
            stage,
            self.config,
            plan,
            [
                Earlier(each, self._keeps_successes(each))
                for each in plans_of(self.store, self.folder, LoopPlan)
                if each.ranges
            ],
        )
        if plan.removed:
            plan.ranges.append(Range(len(items), plan.count, "removals"))
        plan.total = plan.count
        return plan

    def is_current(self, plan: LoopPlan) -> bool:
        unchanged = super().is_current(plan)
        if plan.skipped:
            return unchanged
        if has_been_overtaken(self.run, plan) or self._must_refresh(plan):
            return False
        if not self._keeps_successes(plan) and (not unchanged or self._must_start_over(plan)):
            return False
        if not unchanged and not self._is_planned_alike(plan):
            return False
        if self._given_items is NOT_GIVEN and (unchanged or plan.items_were_given or self._has_same_source(plan)):
            return True
        return self._has_same_items(plan)

    def process(self, plan: LoopPlan, number: int, capacity: Capacity) -> RangeResult:
        if plan.generation != self.run.manifest.generation:
            self._reopen(plan)
        loop_range = LoopRange(self.run, self.stage, self.config, plan, number, capacity)
        if capacity.can_fork and self._was_cut_off(plan, number):
            return supervised(loop_range.run, plan.ranges[number])
        return loop_range.run()

    def error_for(self, plan: LoopPlan, commits: StageCommits) -> BatchError | None:
        limit = FailureLimit.of(self.config, plan.count)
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
        return _checked(items)

    def _items_after(self, previous: LoopPlan | None, plan: LoopPlan) -> Iterable[Any]:
        """The previous plan's items stand while their source does, since some may have been refreshed."""
        if not previous or previous.skipped or self._given_items is not NOT_GIVEN:
            return self._items
        if not (previous.items_were_given or self._has_same_source(previous)):
            return self._items
        items = previous.own_items(self.store)
        if not (self._must_refresh(previous) and (formula := self.config.formula("key"))):
            return items
        log.info("Loop %r reads its failed records afresh.", self.stage.id)
        fresh = _checked(fresh_items(self.run, self.stage, scratch := f"{plan.folder}/scratch"))
        writer = ListWriter(self.store, f"{plan.folder}/items", may_inline=False)
        writer.extend(refreshed(items, StageCommits.read(self.store, previous).failures, fresh, formula))
        self.store.delete(scratch)
        return writer.finish(items.columns)

    def _must_refresh(self, plan: LoopPlan) -> bool:
        generation = self.run.manifest.generation
        if plan.generation == generation or self.stage.written("key") is None or not self._has_same_source(plan):
            return False
        states = read_ranges(self.store, plan) if stages_to_read_again(self.run, self.stage) else []
        if self.stage.sets_variables and failures_are_final(self.run, self.stage.id):
            return False
        # Once a range of this generation has begun, the plan stays.
        return any(state.counts.failed for state in states) and all(state.generation < generation for state in states)

    def _keeps_successes(self, plan: LoopPlan) -> bool:
        """Effects are never repeated. Other calls are repeated only for an edit, or to count variables anew."""
        if plan.has_effects and (self.stage.has_effects or not plan.body_fingerprint):
            return self.stage.waits
        is_unedited = plan.body_fingerprint == self.run.body_fingerprint(self.stage)
        return self.stage.waits and is_unedited and not self.stage.sets_variables

    def _is_planned_alike(self, plan: LoopPlan) -> bool:
        """Whether an edit has left alone the settings that a plan is made from."""
        is_split = len(plan.ranges) > 1 and self.stage.written("ordered_by") is not None
        has_nested = any(each.loop_stages for each in self.stage.loop_stages)
        is_alike = (plan.key, plan.has_nested_loops) == (self.stage.written("key"), has_nested)
        return is_alike and not is_split and not self.stage.remembers and not uses_memory(plan)

    def _has_same_source(self, plan: LoopPlan) -> bool:
        if not plan.items_fingerprint:  # Format 1 had only the one fingerprint.
            return super().is_current(plan)
        return plan.items_fingerprint == self.run.items_fingerprint(self.stage)

    def _has_same_items(self, plan: LoopPlan) -> bool:
        before, now = plan.own_items(self.store), self._items
        if isinstance(now, StoredList) and [each.key for each in now.segments] == [
            each.key for each in before.segments
        ]:
            return True
        return len(before) == len(now) and _digest(before) == _digest(now)

    def _must_start_over(self, plan: LoopPlan) -> bool:
        """Failed records cannot take their turn at the variables afterwards. Without effects, all can run again."""
        states = read_ranges(self.store, plan) if self.stage.sets_variables else []
        return any(state.counts.failed and state.generation < self.run.manifest.generation for state in states)

    def _reopen(self, plan: LoopPlan) -> None:
        if plan.ledger:
            with open_ledger(self.store, plan.ledger) as ledger:
                if ledger.head.key or ledger.head.watermark:
                    ledger.register(self.run, plan)

    def _was_cut_off(self, plan: LoopPlan, number: int) -> bool:
        if not has_been_tried(self.store, plan, number):
            return False
        state = read_range(self.store, plan, number)
        return state.generation == self.run.manifest.generation and not state.is_done

    def _cut(self, items: StoredList, capacity: Capacity) -> list[Range]:
        total, folder = len(items), self.run.pipeline.folder
        has_hooks = total <= FEW_ITEMS and any(
            each.component.has_hooks(each.spec.config, each.folder or folder) for each in self.stage.family()
        )
        step = items_per_range(self.stage, self.config, total, items.size, capacity, has_hooks)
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
