"""A foreach outside any loop: its plan, and whether its ranges have done enough."""

import logging
import time
from functools import cached_property
from hashlib import sha256
from typing import Any, ClassVar

from msgspec import structs

from airflow_batch.components.base import parse_config
from airflow_batch.components.builtin.foreach import ForEach
from airflow_batch.engine.loop.limits import FailureLimit
from airflow_batch.engine.recovery.history import check_results_were_kept, inherit, latest_variables
from airflow_batch.engine.run import Run, trees_of
from airflow_batch.engine.scope import Scope
from airflow_batch.engine.stages.base import Capacity, RangeResult
from airflow_batch.engine.stages.cutting import FEW_ITEMS, items_per_range
from airflow_batch.engine.stages.loop_range import LoopRange
from airflow_batch.engine.stages.ranged import RangedRunner
from airflow_batch.engine.state.commits import StageCommits
from airflow_batch.engine.state.journal import RangeState, read_ranges
from airflow_batch.engine.state.outcomes import Outcome
from airflow_batch.engine.state.plans import LoopPlan, Range, new_plan_folder, plans_of
from airflow_batch.errors import BatchError
from airflow_batch.expressions import literal, references, struct
from airflow_batch.lists.stored import StoredList
from airflow_batch.lists.writing import stored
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
        return not state.is_done or bool(state.counts.failed and state.generation < self.run.manifest.generation)

    @cached_property
    def config(self) -> ForEach:
        """All but the items, which only `plan` should pay for."""
        tree = struct({name: tree for name, tree in self.stage.trees.items() if name not in ("items", "label")})
        return parse_config(ForEach, {"items": [], **self.run.scope([tree]).evaluate(tree)})

    def make_plan(self, previous: LoopPlan | None, capacity: Capacity) -> LoopPlan:
        fingerprint = self.run.fingerprint(self.stage)
        if previous and not previous.skipped and self.is_current(previous):
            return structs.replace(previous, fingerprint=fingerprint)
        if previous and previous.items_were_given and self._given_items is NOT_GIVEN:
            self._given_items = StoredList(self.store, previous.items)

        given = self._given_items is not NOT_GIVEN
        plan = LoopPlan(new_plan_folder(self.store, self.folder), fingerprint, time.time(), items_were_given=given)
        items = stored(self._items, self.store, f"{plan.folder}/items")
        plan.items = [structs.replace(segment, folds={}, lists={}) for segment in items.segments]
        plan.ranges, plan.total = self._cut(items, capacity), len(items)
        earlier = [each for each in plans_of(self.store, self.folder, LoopPlan) if each.ranges][::-1]
        plan.has_effects = self.stage.has_effects
        if plan.has_effects and (effective := [each for each in earlier if each.has_effects]):
            self._take_over(effective[-1], plan)
        if earlier and (plan.has_effects or self._uses_keys()):
            entries = inherit(self.store, earlier, plan)
            plan.inherited = stored(entries, self.store, f"{plan.folder}/inherited").segments
        return plan

    def is_current(self, plan: LoopPlan) -> bool:
        unchanged = super().is_current(plan)
        if plan.skipped:
            return unchanged
        if not (self.stage.has_effects and plan.has_effects) and (not unchanged or self._must_start_over(plan)):
            return False
        if self._given_items is NOT_GIVEN and (unchanged or plan.items_were_given):
            return True
        return self._has_same_items(plan)

    def process(self, plan: LoopPlan, number: int, capacity: Capacity) -> RangeResult:
        return LoopRange(self.run, self.stage, self.config, plan, number, capacity).run()

    def error_for(self, plan: LoopPlan, commits: StageCommits) -> BatchError | None:
        total = plan.count
        return FailureLimit.of(self.config, total).error_for(self.stage.id, commits.counts, total, commits.errors)

    def report(self, plan: LoopPlan, commits: StageCommits, outcome: Outcome) -> dict[str, Any]:
        if self.config.collect_results:
            check_results_were_kept(commits.ranges)
        outcome.inner_failures = commits.inner_failures + plan.inner_failures
        return {
            "output": commits.output if self.config.collect_results else [],
            "stats": commits.counts.stats(plan.count, commits.elapsed),
            "failures": commits.failures,
            "variables": self.config.variables | latest_variables(plan, commits.ranges)[1],
        }

    @cached_property
    def _items(self) -> list[Any] | LazyList:
        if (items := self._given_items) is NOT_GIVEN:
            items = self.run.scope([tree := self.stage.trees["items"]]).evaluate(tree)
        checked: list[Any] | LazyList = parse_config(ForEach, {"items": items, "loop_stages": []}).items
        return checked

    def _take_over(self, earlier: LoopPlan, plan: LoopPlan) -> None:
        """What belongs to the successes that `plan` inherits as a whole."""
        commits = StageCommits.read(self.store, earlier)
        if self.config.collect_results:
            check_results_were_kept(commits.ranges)
        _, plan.variables = latest_variables(earlier, commits.ranges)
        plan.inner_failures = commits.inner_failures + earlier.inner_failures
        log.info("The items have changed. Those that have succeeded are known by their content, and are kept.")

    def _has_same_items(self, plan: LoopPlan) -> bool:
        before, now = StoredList(self.store, plan.items), self._items
        if isinstance(now, StoredList) and [each.key for each in now.segments] == [each.key for each in plan.items]:
            return True
        return len(before) == len(now) and _digest(before) == _digest(now)

    def _must_start_over(self, plan: LoopPlan) -> bool:
        """Failed records cannot take their turn at the variables afterwards. Without effects, all can run again."""
        if not self.stage.sets_variables:
            return False
        states = read_ranges(self.store, plan)
        return any(state.counts.failed and state.generation < self.run.manifest.generation for state in states)

    def _uses_keys(self) -> bool:
        trees = (tree for stage in self.stage.family() for tree in trees_of(stage) if tree is not None)
        return any(path[:2] in (("record",), ("record", "key")) for tree in trees for path in references(tree))

    def _cut(self, items: StoredList, capacity: Capacity) -> list[Range]:
        total, folder = len(items), self.run.pipeline.folder
        has_hooks = total <= FEW_ITEMS and any(
            each.component.has_hooks(each.spec.config, folder) for each in self.stage.family()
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


def _digest(items: list[Any] | LazyList) -> bytes:
    digest = sha256()
    for block in blocks_of(items):
        digest.update(encode_lines(block))
    return digest.digest()
