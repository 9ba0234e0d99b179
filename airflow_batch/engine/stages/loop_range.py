"""Runs one range of a foreach, from its last checkpoint to its end."""

import logging
from collections.abc import Generator
from contextlib import closing, suppress
from functools import partial
from typing import Any

from airflow_batch.components.builtin.foreach import ForEach
from airflow_batch.engine import pushdown
from airflow_batch.engine.calls.budgets import budget_error, note_refusal
from airflow_batch.engine.calls.contacts import Contacts
from airflow_batch.engine.calls.lists import ListFactory
from airflow_batch.engine.calls.outages import OutagePolicy
from airflow_batch.engine.calls.pacing import Share, Sharing
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.error_groups import grouped, merged
from airflow_batch.engine.loop.blocks import RecordBlock
from airflow_batch.engine.loop.body import Body, BodyOptions
from airflow_batch.engine.loop.driver import Feed, drive_loop
from airflow_batch.engine.loop.keys import NullKeyError, key_of
from airflow_batch.engine.loop.limits import FailureLimit
from airflow_batch.engine.loop.nested import compile_loop
from airflow_batch.engine.loop.ordering import KeyOrder
from airflow_batch.engine.loop.partial import PartialLoop, partial_loop
from airflow_batch.engine.loop.record_loop import RecordLoop
from airflow_batch.engine.messages import shown
from airflow_batch.engine.recovery.claims import check_claim
from airflow_batch.engine.recovery.crashes import Supervision
from airflow_batch.engine.recovery.history import (
    blocks_from,
    check_results_were_kept,
    failures_are_final,
    latest_variables,
)
from airflow_batch.engine.run import Run, body_trees
from airflow_batch.engine.stages.base import Capacity, RangeResult
from airflow_batch.engine.stages.range_writer import RangeWriter
from airflow_batch.engine.state.checkpoints import Checkpointer
from airflow_batch.engine.state.failure_counts import FailureCounts
from airflow_batch.engine.state.journal import Journal, RangeState, doubts_of, intact, read_range, read_ranges
from airflow_batch.engine.state.nested_log import NestedLogWriter
from airflow_batch.engine.state.plans import LoopPlan
from airflow_batch.engine.state.progress import Progress, read_progress, reporting
from airflow_batch.errors import BatchError, StoreError, plural
from airflow_batch.lists.stored import StoredList, UndecodedItems, decode_block
from airflow_batch.lists.writing import NO_PUSHDOWNS, ListWriter
from airflow_batch.pipeline import Stage
from airflow_batch.stats import PENDING, SUCCEEDED, UNPROCESSED, Counts

log = logging.getLogger(__name__)


class LoopRange:
    """One try at a range. It sets up the parts, between which control then flows one way:

        history ─ blocks ─► driver ─ batches ─► RecordLoop ─ outcomes ─► RangeWriter ─ commits ─► Journal

    These invariants hold:

    - The commits of a generation are consecutive from the start of the range, and a try goes on after the last one.
    - A new generation with failures to run again starts at the beginning. It copies what earlier generations have
      settled, so its commits alone are the range's outcome.
    - A success that any commit holds, in order or ahead of it, is never run again.
    - A range of a sequential loop begins only once the one before it is done. So does the range of removals.
    """

    def __init__(
        self, run: Run, stage: Stage, config: ForEach, plan: LoopPlan, number: int, capacity: Capacity
    ) -> None:
        self._run, self._stage, self._config, self._plan, self._number = run, stage, config, plan, number
        self._store, self._bounds = run.store, plan.ranges[number]
        self._limit = FailureLimit.of(config, plan.count, plan.has_messages)
        self._failure_counts = FailureCounts(run.store, plan, number)
        self._removes = plan.is_removal(number)
        tasks = 1 if self._removes else len(plan.ranges) - bool(plan.removed)
        at_once = min(tasks, config.max_parallel, capacity.at_once) if config.parallel else 1
        self._share = Share(number, tasks, at_once)
        self._waits: dict[str, str | None] = {}
        self._is_refused = False
        self._notes_effects = plan.has_effects and plan.ledger is not None

    def run(self, supervision: Supervision | None = None) -> RangeResult:
        state = self._state_to_adopt()
        before, kept = state.counts, Counts()
        if not state.is_done and self._may_begin(state):
            check_claim(self._run)
            state.doubts = doubts_of(self._store, self._plan, self._number) if self._notes_effects else []
            journal = Journal.begin(self._store, self._plan, self._number, state, durable=self._stage.has_effects)
            try:
                kept = self._run_records(journal, supervision)
            finally:
                with suppress(StoreError):
                    self._store.delete(f"{journal.data_folder}/scratch")
        counts = state.counts
        if done_before := kept.done - kept.skipped:
            self._log_kept(done_before)
        error: BatchError | None = None
        if counts.failed:
            so_far = Counts(failed=counts.failed + self._failed_elsewhere())
            error = self._limit.error_for(self._stage.id, so_far, self._plan.count, state.errors)
        if self._is_refused and not error:
            error = budget_error(self._run, self._stage)
        fresh = counts - before - kept + Counts(skipped=kept.skipped)
        return RangeResult(counts, fresh, error, stopped=not state.is_done)

    def _log_kept(self, count: int) -> None:
        where = f", in the range {self._bounds.label}" if len(self._plan.ranges) > 1 else ""
        records = f"{count:,} {plural('record', count)}"
        log.info("Loop %r keeps %s that it had done before%s.", self._stage.id, records, where)

    def _state_to_adopt(self) -> RangeState:
        state, generation = intact(self._store, self._plan, self._number), self._run.manifest.generation
        if self._config.collect_results:
            check_results_were_kept([state])
        if state.commits and state.commits[-1].has_gaps:
            state.commits.pop()
        if state.is_redriven_in(generation):
            if not (self._stage.sets_variables and failures_are_final(self._run, self._stage.id)):
                return RangeState(generation, [], state.layers)
            log.warning("Loop %r sets variables, so its failed records cannot run again out of order.", self._stage.id)
        if state.is_done and state.generation < generation:
            self._log_kept(state.counts.done)
        return RangeState(max(generation, state.generation), state.commits, state.earlier)

    def _may_begin(self, state: RangeState) -> bool:
        generation = self._run.manifest.generation
        if self._removes and self._config.parallel:
            others = read_ranges(self._store, self._plan)[:-1]
            in_turn = all(each.is_done and not each.is_redriven_in(generation) for each in others)
        else:
            in_turn = self._config.parallel or self._number == 0 or self._predecessor().is_done
        return in_turn and state.counts.failed <= self._allowed_failures() and not budget_error(self._run, self._stage)

    def _predecessor(self) -> RangeState:
        return read_range(self._store, self._plan, self._number - 1)

    def _allowed_failures(self) -> float:
        return self._limit.allowed - self._failed_elsewhere()

    def _failed_elsewhere(self) -> int:
        if len(self._plan.ranges) == 1 or self._limit.allowed >= self._plan.count:
            return 0
        counts = self._failure_counts
        return counts.beside(self._run.manifest.generation) if self._config.parallel else counts.before

    def _carried_variables(self, state: RangeState) -> tuple[int, dict[str, Any]]:
        if not self._stage.sets_variables:
            return 0, {}
        if self._stage.has_effects and self._run.manifest.generation:
            return latest_variables(self._plan, read_ranges(self._store, self._plan))
        return latest_variables(self._plan, [state if state.commits or not self._number else self._predecessor()])

    def _run_records(self, journal: Journal, supervision: Supervision | None) -> Counts:
        """Returns the counts of the records that were taken over without being run."""
        run, stage, config, plan, state = self._run, self._stage, self._config, self._plan, journal.state
        limits, scope = self._store.limits, run.scope([*body_trees(stage), *run.stand_ins.trees(stage)])
        lists = ListFactory(partial(ListWriter, self._store, f"{journal.data_folder}/scratch"))
        lists.has_long_lists = scope.has_long_lists
        contacts = Contacts(self._store, run.pipeline.name, stage, scope)
        outages = OutagePolicy(
            config.outage_timeout, lambda: self._has_succeeded(loop, writer), contacts.has_reached, limits
        )
        sharing = Sharing(self._store, run.stage_folder(stage.id), len(plan.ranges) > 1, self._waits.__setitem__)
        runtime = Runtime(run.pipeline.folder, lists, sharing, outages=outages, stand_ins=run.stand_ins)
        nested_log = NestedLogWriter(self._store, plan, self._number, durable=journal.durable)
        options = BodyOptions(
            keeps_results=config.collect_results,
            is_supervised=supervision is not None,
            nested_log=nested_log,
            seeds_by_index=run.manifest.seeds_by_index,
            columns=None if self._removes else plan.columns,
            may_lack_keys=plan.has_null_keys,
            observer=run.observer,
            limits=limits,
        )
        body = Body(stage, scope, runtime, self._share.of(config.max_parallel) if config.parallel else 1, options)
        if not (runtime.lifecycle.pauses or runtime.lifecycle.buffers_to_the_end):
            nested_log.interval = limits.checkpoint_seconds

        turn, variables = self._carried_variables(state)
        size = StoredList(self._store, plan.items).size
        pushdowns = pushdown.pushdowns_for(run, stage, size) if config.collect_results else NO_PUSHDOWNS
        if on_fields := partial_loop(body, pushdowns) if size > limits.pushdown_bytes and not plan.skips_most else None:
            pushdowns = on_fields.pushdowns
        writer = RangeWriter(
            stage,
            Checkpointer(journal, self._failure_counts, pushdowns, self._bounds.start),
            nested_log,
            size=self._bounds.stop - self._bounds.start,
            collects_results=config.collect_results,
            turn=turn,
            notes_effects=self._notes_effects,
            allowed_failures=self._after_commit,
        )
        ordered_by = config.formula("ordered_by")
        failures = StoredList(self._store, (commit.failures for commit in state.commits))
        loop = RecordLoop(
            compile_loop(body, on_fields),
            writer,
            stop=self._bounds.stop,
            allowed_failures=self._allowed_failures(),
            variables=config.variables | variables,
            key_prefix=plan.folder,
            order=KeyOrder(ordered_by, failures) if ordered_by else None,
            in_flight=supervision,
        )
        loop.failed = state.counts.failed
        try:
            with (
                closing(self._blocks(state, writer.out.position, on_fields)) as blocks,
                reporting(self._store, plan, self._number, partial(self._progress, loop, writer)),
                runtime.opened(),
            ):
                checked = supervision.rejecting_culprits(blocks) if supervision else blocks
                feed = Feed(checked, supervision.cuts if supervision else (), measured=loop)
                drive_loop(loop, feed, config.block_size, lambda: not writer.is_writing)
                if refusal := runtime.refusal:
                    self._is_refused = True
                    note_refusal(run, stage, refusal)
                has_gaps = refusal and any(SUCCEEDED in block.marks[block.taken :] for block in loop.window)
                if loop.stopped and (state.earlier or plan.marks or has_gaps):
                    self._carry_over(state, writer, loop.named_variables())
        finally:
            if self._notes_effects and not state.is_done:
                self._note_stop(journal, loop, writer)
            writer.discard()
        if writer.out.counts.succeeded > writer.kept.succeeded:
            contacts.note_success()
        return writer.kept

    def _after_commit(self) -> float:
        """Returns how many of the range's records may fail now."""
        check_claim(self._run)
        return self._allowed_failures()

    def _note_stop(self, journal: Journal, loop: RecordLoop, writer: RangeWriter) -> None:
        commits = journal.state.commits
        if loop.is_idle() and writer.out.position == (commits[-1].stop if commits else self._bounds.start):
            places = ((block, range(block.taken, len(block.marks))) for block in loop.window)
            with suppress(StoreError):
                journal.note_stop([block.start + n for block, rest in places for n in rest if block.touched[n]])

    def _blocks(
        self, state: RangeState, start: int, on_fields: PartialLoop | None = None
    ) -> Generator[RecordBlock, None, None]:
        formula = self._config.formula("key")
        decode = on_fields.codec if on_fields else UndecodedItems if self._plan.skips_most else decode_block
        for block in blocks_from(self._store, self._plan, self._number, state, start, decode):
            for position in block.rejected if formula else ():
                try:
                    key_of(block.items[position], formula)  # type: ignore[arg-type]
                except NullKeyError as error:  # The plan says only that it has no key, and this says why.
                    block.rejected[position] = error
            yield block

    def _carry_over(self, state: RangeState, writer: RangeWriter, variables: dict[str, Any]) -> None:
        """A loop that stops early still reports what had been settled beyond that place."""
        for block in self._blocks(state, writer.out.position):
            block.marks = block.marks.replace(bytes([PENDING]), bytes([UNPROCESSED]))
            writer.take(block, 0, len(block.marks))
        writer.commit([], variables)

    def _has_succeeded(self, loop: RecordLoop, writer: RangeWriter) -> bool:
        """Whether any record of the loop has succeeded in this run, so that its services have answered."""
        if self._progress(loop, writer).counts.succeeded:
            return True
        return any(each.counts.succeeded for each in read_progress(self._store, self._plan).values()) or any(
            commit.counts.succeeded for commit in writer.out.journal.state.all_commits()
        )

    def _progress(self, loop: RecordLoop, writer: RangeWriter) -> Progress:
        progress = Progress(writer.out.counts, writer.out.errors, 0.0, kept=writer.kept.done)
        for block in list(loop.window):
            progress.counts += Counts.of(block.marks[block.taken :])
            progress.errors = merged([*progress.errors, *grouped(block.failures(block.taken, len(block.marks)))])
            if progress.current_index is None and (position := block.marks.find(PENDING)) >= 0:
                progress.current_index, progress.current_item = block.start + position, shown(block.items[position])
                if place := block.stages[position]:
                    progress.current_stage = self._stage.loop_stages[place - 1].id
        progress.fraction = min(progress.counts.done / (self._bounds.stop - self._bounds.start), 1)
        progress.pause = next(filter(None, (breaker.pause for breaker in loop.compiled.body.runtime.breakers)), None)
        progress.waits = list(filter(None, self._waits.copy().values()))
        progress.spending = loop.compiled.body.runtime.spending
        return progress
