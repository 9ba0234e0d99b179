"""A reader outside any loop: its pieces are shared among ranges, which copy their records to the work store."""

import math
import time
from bisect import bisect_left
from functools import cached_property, partial
from itertools import accumulate, islice, pairwise
from typing import Any, ClassVar

from airflow_batch.components.base import StageContext
from airflow_batch.components.source import MalformedSourceError, Piece, Source
from airflow_batch.engine.calls.executors import timed_out
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.loop import record_loop
from airflow_batch.engine.pushdown import pushdowns_for
from airflow_batch.engine.run import trees_of
from airflow_batch.engine.stages.base import Capacity, RangeResult
from airflow_batch.engine.stages.ranged import RangedRunner
from airflow_batch.engine.state.checkpoints import Checkpointer
from airflow_batch.engine.state.commits import StageCommits
from airflow_batch.engine.state.failure_counts import FailureCounts
from airflow_batch.engine.state.journal import Journal, intact, read_ranges
from airflow_batch.engine.state.outcomes import Outcome
from airflow_batch.engine.state.plans import Plan, Range, new_plan_folder
from airflow_batch.engine.state.progress import Progress, reporting
from airflow_batch.errors import BatchError
from airflow_batch.lists.stored import StoredList
from airflow_batch.lists.writing import SEGMENT_BYTES
from airflow_batch.retries import call_with_retries
from airflow_batch.settings import MB
from airflow_batch.stats import Counts

BYTES_WORTH_A_TASK = 4 * MB
_QUICK_BYTES, _QUICK_PIECES = 16 * MB, 16


class SourcePlan(Plan, omit_defaults=True):
    pieces: list[Piece] | None = None


class SourceRunner(RangedRunner[SourcePlan]):
    noun: ClassVar[str] = "reader"
    plan_type = SourcePlan

    @cached_property
    def _bound(self) -> tuple[Source, StageContext]:
        scope = self.run.scope(trees_of(self.stage))
        source = self.stage.component.parse(scope.evaluate(self.stage.argument))
        assert isinstance(source, Source)
        return source, Runtime(self.run.pipeline.folder).context(self.stage, scope)

    def make_plan(self, previous: SourcePlan | None, capacity: Capacity) -> SourcePlan:
        source, context = self._bound
        fingerprint = self.run.fingerprint(self.stage)
        previous = previous if previous and previous.fingerprint == fingerprint and not previous.skipped else None
        # What was read whole stands even if its files have since been moved away, as processed files often are.
        if previous and self._was_read(previous) and not self.was_rewritten(previous):
            return previous
        pieces = call_with_retries(partial(source.survey, context), self.stage.retry)
        if previous and previous.pieces == pieces:
            return previous
        folder = new_plan_folder(self.store, self.folder)
        return SourcePlan(folder, fingerprint, time.time(), _cut(pieces, capacity), pieces=pieces)

    def is_quick(self, plan: Plan) -> bool:
        pieces = plan.pieces or [] if isinstance(plan, SourcePlan) else []
        return 0 < len(pieces) <= _QUICK_PIECES and sum(piece.size for piece in pieces) <= _QUICK_BYTES

    def was_rewritten(self, plan: SourcePlan) -> bool:
        source, context = self._bound
        return bool(plan.pieces) and source.was_rewritten(plan.pieces or [], context)

    def is_current(self, plan: SourcePlan) -> bool:
        # Within the generation that planned it, a source that changes is an error, and no reason to read it anew.
        return super().is_current(plan) and (
            plan.generation == self.run.manifest.generation or not self.was_rewritten(plan)
        )

    def process(self, plan: SourcePlan, number: int, capacity: Capacity) -> RangeResult:
        state = intact(self.store, plan, number)
        before = state.counts
        if not state.is_done:
            state.generation = self.run.manifest.generation
            journal = Journal.begin(self.store, plan, number, state, durable=False)
            call_with_retries(partial(self._read, plan, number, journal), self.stage.retry)
        failures = StoredList(self.store, (commit.failures for commit in state.commits))
        error = self._too_many(state.counts.failed, failures)
        return RangeResult(state.counts, state.counts - before, error, stopped=not state.is_done)

    def error_for(self, plan: SourcePlan, commits: StageCommits) -> BatchError | None:
        return self._too_many(commits.counts.failed, commits.failures)

    def report(self, plan: SourcePlan, commits: StageCommits, outcome: Outcome) -> dict[str, Any]:
        counts = commits.counts
        stats = counts.stats(counts.done, commits.elapsed)
        output = StoredList(self.store, commits.output.segments, self._bound[0].columns_of(plan.pieces or []))
        return {"output": output, "stats": stats, "failures": commits.failures}

    def _was_read(self, plan: SourcePlan) -> bool:
        return bool(plan.ranges) and all(state.is_done for state in read_ranges(self.store, plan))

    def _too_many(self, failed: int, failures: Any) -> BatchError | None:
        limit = self._bound[0].max_failed_records
        if not 0 <= limit < failed:
            return None
        error = MalformedSourceError.of(failed, limit, list(islice(failures, 5)))
        return MalformedSourceError(f"Stage {self.stage.id!r} failed: {error}")

    def _read(self, plan: SourcePlan, number: int, journal: Journal) -> None:
        source, context = self._bound
        bounds, pieces, failure_counts = plan.ranges[number], plan.pieces or [], FailureCounts(self.store, plan, number)
        pushdowns = pushdowns_for(self.run, self.stage, sum(piece.size for piece in pieces))
        out = Checkpointer(journal, failure_counts, pushdowns, 0)
        commits = journal.state.commits
        at, skipped = (commits and commits[-1].bookmark) or (bounds.start, 0)
        limit = math.inf if source.max_failed_records < 0 else source.max_failed_records
        allowed, due = limit, time.monotonic() + record_loop.CHECKPOINT_SECONDS
        timeout = self.stage.spec.timeout or math.inf
        deadline = time.monotonic() + timeout

        def progress() -> Progress:
            return Progress(out.counts, out.errors, (at - bounds.start) / (bounds.stop - bounds.start))

        try:
            with reporting(self.store, plan, number, progress):
                while at < bounds.stop and out.counts.failed <= allowed:
                    for read, chunk in enumerate(islice(source.read(pieces[at], context), skipped, None), skipped + 1):
                        if time.monotonic() > deadline:
                            raise timed_out(timeout)
                        out.output.add_lines(chunk.lines, chunk.count)
                        failures = chunk.failures_from(out.position, self.stage.id)
                        out.add(chunk.count + len(failures), Counts(chunk.count, len(failures)), failures)
                        if out.counts.failed > allowed or time.monotonic() > due or out.output.size > SEGMENT_BYTES:
                            out.commit(bookmark=(at, read))
                            allowed = limit - failure_counts.beside(journal.state.generation)
                            due = time.monotonic() + record_loop.CHECKPOINT_SECONDS
                            if out.counts.failed > allowed:
                                return
                    at, skipped = at + 1, 0
                if at == bounds.stop:
                    out.commit(ends_range=True)
        finally:
            out.discard()


def _cut(pieces: list[Piece], capacity: Capacity) -> list[Range]:
    """Consecutive pieces, in ranges of about the same size."""
    ends = list(accumulate(max(piece.size, 1) for piece in pieces))
    if not ends:
        return []
    count = max(min(capacity.ranges, capacity.most_ranges, ends[-1] // BYTES_WORTH_A_TASK), 1)
    middles = [end - piece.size / 2 for end, piece in zip(ends, pieces, strict=True)]
    cuts = sorted({0, len(pieces), *(bisect_left(middles, ends[-1] * part / count) for part in range(1, count))})
    return [Range(*bounds, f"part {number}") for number, bounds in enumerate(pairwise(cuts), 1)]
