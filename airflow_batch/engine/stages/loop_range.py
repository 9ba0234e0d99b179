"""Runs one range of a foreach, from its last checkpoint to its end."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from airflow_batch.components.builtin.foreach import ForEach
from airflow_batch.engine.calls.lists import ListFactory
from airflow_batch.engine.calls.pacing import Share
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.error_groups import grouped, merged
from airflow_batch.engine.loop.blocks import RecordBlock
from airflow_batch.engine.loop.body import Body
from airflow_batch.engine.loop.driver import drive_loop
from airflow_batch.engine.loop.limits import FailureLimit
from airflow_batch.engine.loop.nested import compile_loop
from airflow_batch.engine.loop.record_loop import RecordLoop
from airflow_batch.engine.messages import ErrorLog
from airflow_batch.engine.pushdown import pushdowns_for
from airflow_batch.engine.recovery.history import blocks_from, check_results_were_kept, latest_variables
from airflow_batch.engine.run import Run, trees_of
from airflow_batch.engine.stages.base import Capacity, RangeResult
from airflow_batch.engine.state.checkpoints import Checkpointer
from airflow_batch.engine.state.failure_counts import FailureCounts
from airflow_batch.engine.state.journal import Journal, RangeState, intact, read_range, read_ranges
from airflow_batch.engine.state.plans import LoopPlan
from airflow_batch.engine.state.progress import Progress, reporting
from airflow_batch.errors import StoreError
from airflow_batch.lists.stored import StoredList
from airflow_batch.lists.writing import NO_PUSHDOWNS, ListWriter
from airflow_batch.pipeline import Stage
from airflow_batch.stats import FILTERED, PENDING, SUCCEEDED, UNPROCESSED, Counts
from airflow_batch.values import preview

log = logging.getLogger(__name__)


class LoopRange:
    def __init__(
        self, run: Run, stage: Stage, config: ForEach, plan: LoopPlan, number: int, capacity: Capacity
    ) -> None:
        self._run, self._stage, self._config, self._plan, self._number = run, stage, config, plan, number
        self._store, self._bounds = run.store, plan.ranges[number]
        self._limit = FailureLimit.of(config, plan.count)
        self._failure_counts = FailureCounts(run.store, plan, number)
        at_once = min(len(plan.ranges), config.max_parallel, capacity.at_once) if config.parallel else 1
        self._share = Share(number, len(plan.ranges), at_once)
        self._errors = ErrorLog()
        self._kept = Counts()
        self._is_writing = False
        self._inner_failures = 0

    def run(self) -> RangeResult:
        state = self._state_to_adopt()
        before = state.counts
        if not state.is_done and self._may_begin(state):
            journal = Journal.begin(self._store, self._plan, self._number, state, durable=self._stage.has_effects)
            try:
                self._run_records(journal)
            finally:
                with suppress(StoreError):
                    self._store.delete(f"{journal.data_folder}/scratch")
        counts, fresh = state.counts, state.counts - before - self._kept
        if self._kept.done:
            log.info("Loop %r keeps %s records that it had done before.", self._stage.id, f"{self._kept.done:,}")
        error = None
        if counts.failed:
            so_far = Counts(failed=counts.failed + self._failed_elsewhere())
            error = self._limit.error_for(self._stage.id, so_far, self._plan.count, state.errors)
        return RangeResult(counts, fresh, error, stopped=not state.is_done)

    def _state_to_adopt(self) -> RangeState:
        state, generation = intact(self._store, self._plan, self._number), self._run.manifest.generation
        if self._config.collect_results:
            check_results_were_kept([state])
        if state.commits and state.commits[-1].has_gaps:
            state.commits.pop()
        if state.generation < generation and state.counts.failed:
            if not failures_are_final(self._run, self._stage):
                return RangeState(generation, [], state.layers)
            log.warning("Loop %r sets variables, so its failed records cannot run again out of order.", self._stage.id)
        if state.is_done and state.generation < generation:
            log.info("Loop %r keeps the %s records that it had done before.", self._stage.id, f"{state.counts.done:,}")
        return RangeState(max(generation, state.generation), state.commits, state.earlier)

    def _may_begin(self, state: RangeState) -> bool:
        in_turn = self._config.parallel or self._number == 0 or self._predecessor().is_done
        return in_turn and self._failed_elsewhere() + state.counts.failed <= self._limit.allowed

    def _predecessor(self) -> RangeState:
        return read_range(self._store, self._plan, self._number - 1)

    def _failed_elsewhere(self) -> int:
        if self._share.tasks == 1 or self._limit.allowed >= self._plan.count:
            return 0
        return (
            self._failure_counts.beside(self._run.manifest.generation)
            if self._config.parallel
            else self._failure_counts.before
        )

    def _carried_variables(self, state: RangeState) -> tuple[int, dict[str, Any]]:
        if not self._stage.sets_variables:
            return 0, {}
        if self._stage.has_effects and self._run.manifest.generation:
            return latest_variables(self._plan, read_ranges(self._store, self._plan))
        return latest_variables(self._plan, [state if state.commits or not self._number else self._predecessor()])

    def _run_records(self, journal: Journal) -> None:
        run, stage, config, plan = self._run, self._stage, self._config, self._plan
        new_list = partial(ListWriter, self._store, f"{journal.data_folder}/scratch")
        runtime = self._runtime = Runtime(run.pipeline.folder, ListFactory(new_list), self._share)
        trees = [tree for member in stage.family() if member is not stage for tree in trees_of(member)]
        scope = run.scope(trees)
        runtime.lists.has_long_lists = scope.has_long_lists
        body = Body(stage, scope, runtime, self._share.of(config.max_parallel) if config.parallel else 1)
        self._turn, variables = self._carried_variables(journal.state)
        loop = self._loop = RecordLoop(
            compile_loop(body),
            self,
            allowed_failures=self._limit.allowed - self._failed_elsewhere(),
            variables=config.variables | variables,
            key_prefix=plan.folder,
        )
        loop.failed = journal.state.counts.failed
        pushdowns = (
            pushdowns_for(run, stage, StoredList(self._store, plan.items).size)
            if config.collect_results
            else NO_PUSHDOWNS
        )
        self._out = Checkpointer(journal, self._failure_counts, pushdowns, self._bounds.start)
        blocks = blocks_from(self._store, plan, journal.state, self._out.position, self._bounds.stop)
        try:
            with reporting(self._store, plan, self._number, self._progress), runtime.lifecycle.opened():
                drive_loop(loop, blocks, self._bounds.stop, config.block_size, self._commit, self._can_commit)
                if loop.stopped and (journal.state.earlier or plan.inherited):
                    self._carry_over()
        finally:
            self._out.discard()

    def take(self, block: RecordBlock, first: int, last: int) -> None:
        self._is_writing = True
        marks = block.marks[first:last]
        if self._config.collect_results:
            self._out.output.add(block.successes(first, last))
        self._out.add(len(marks), Counts.of(marks), block.failures(first, last), marks)
        if block.settled:
            self._kept += Counts.of(block.settled[first:last])
        self._is_writing = False

    def saw(self, stage_id: str, error: Exception, block: RecordBlock, position: int) -> None:
        self._errors.add(stage_id, error, block.start + position, block.items[position])

    def _can_commit(self) -> bool:
        return not self._is_writing

    def _commit(self) -> None:
        loop, out = self._loop, self._out
        loop.hand_on()
        self._is_writing = True
        ahead = out.new_writer()
        finished = list(self._finished_ahead()) if self._stage.has_effects else []
        ahead.add(finished)
        inner_failures = self._runtime.inner_failures
        out.commit(
            ahead=ahead.finish() if finished else None,
            ahead_stop=finished[-1][0] + 1 if finished else 0,
            variables=loop.named_variables() if self._stage.sets_variables else None,
            turn=self._turn + 1 if self._stage.sets_variables else 0,
            inner_failures=inner_failures - self._inner_failures,
            ends_range=out.counts.done == self._bounds.stop - self._bounds.start,
        )
        self._inner_failures, self._is_writing = inner_failures, False
        loop.allow(self._limit.allowed - self._failed_elsewhere())

    def _finished_ahead(self) -> Iterator[tuple[int, int, Any]]:
        for block in list(self._loop.window):
            saved, block.saved = block.saved or bytes(len(block.marks)), bytes(block.marks)
            if saved != block.saved:
                for position in range(block.taken, len(saved)):
                    if (mark := block.saved[position]) in (SUCCEEDED, FILTERED) and not saved[position]:
                        result = block.results[position] if self._config.collect_results else None
                        yield block.start + position, mark, result

    def _carry_over(self) -> None:
        """A redrive that stops early still reports the successes that lie beyond."""
        state = self._out.journal.state
        for block in blocks_from(self._store, self._plan, state, self._out.position, self._bounds.stop):
            block.marks = block.marks.replace(bytes([PENDING]), bytes([UNPROCESSED]))
            self.take(block, 0, len(block.marks))
        self._loop.window.clear()
        self._commit()

    def _progress(self) -> Progress:
        counts, errors = self._out.counts, self._out.errors
        index, item = None, None
        for block in list(self._loop.window):
            counts += Counts.of(block.marks[block.taken :])
            errors = merged([*errors, *grouped(block.failures(block.taken, len(block.marks)))])
            if index is None and (position := block.marks.find(PENDING)) >= 0:
                index, item = block.start + position, preview(block.items[position])
        fraction = min(counts.done / (self._bounds.stop - self._bounds.start), 1)
        return Progress(counts, errors, fraction, index, item, kept=self._kept.done)


def failures_are_final(run: Run, stage: Stage) -> bool:
    """Failures that a loop tolerated cannot run after the records that followed them have changed its variables."""
    outcome = run.last_outcome(stage.id) if stage.sets_variables else None
    return bool(outcome and outcome.failed_records and not outcome.error)
