"""A reader outside any loop: its pieces are shared among ranges, which copy their records to the work store."""

import gc
import math
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, islice, pairwise
from typing import Any, ClassVar

from airflow_batch.components.base import StageContext
from airflow_batch.components.source import MalformedSourceError, Piece, Source, add_findings
from airflow_batch.engine.calls.executors import timed_out
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.loop.keys import content_digest
from airflow_batch.engine.pushdown import pushdowns_for
from airflow_batch.engine.recovery.decisions import Decision, StoredWork, WantedWork, decide
from airflow_batch.engine.recovery.sources import SourcePlan, by_origin, kept_chunks, with_kept_pieces
from airflow_batch.engine.run import trees_of
from airflow_batch.engine.stages.base import Capacity, RangeResult
from airflow_batch.engine.stages.ranged import RangedRunner
from airflow_batch.engine.state.checkpoints import Checkpointer
from airflow_batch.engine.state.commits import StageCommits
from airflow_batch.engine.state.failure_counts import FailureCounts
from airflow_batch.engine.state.journal import Journal, intact, read_ranges
from airflow_batch.engine.state.outcomes import Outcome
from airflow_batch.engine.state.plans import Plan, Range, new_plan_folder, plans_of
from airflow_batch.engine.state.progress import Progress, reporting
from airflow_batch.errors import BatchError
from airflow_batch.formats.chunk import Chunk
from airflow_batch.lists.stored import StoredList
from airflow_batch.retries import call_with_retries
from airflow_batch.settings import MB
from airflow_batch.stats import Counts

_QUICK_BYTES, _QUICK_PIECES = 16 * MB, 16
_PIECES_PER_COMMIT = 500
"""Until its commit, each piece takes a few kilobytes of memory."""


class SourceRunner(RangedRunner[SourcePlan]):
    noun: ClassVar[str] = "reader"
    plan_type = SourcePlan

    @cached_property
    def _bound(self) -> tuple[Source, StageContext]:
        scope = self.run.scope(trees_of(self.stage))
        context = Runtime(self.run.pipeline.folder, stand_ins=self.run.stand_ins).context(self.stage, scope)
        source = self.stage.component.parse(scope.evaluate(context.argument))
        assert isinstance(source, Source)
        return source, context

    def make_plan(self, previous: SourcePlan | None, capacity: Capacity) -> SourcePlan:
        source, context = self._bound
        fingerprint = self.run.fingerprint(self.stage)
        previous = None if previous is None or previous.skipped else previous
        edited = previous is not None and previous.fingerprint != fingerprint
        # What was read whole stands even if its files have since been moved away, as processed files often are.
        if previous and self._was_read(previous) and self._decision(previous, looks_at_files=True).stands:
            return previous
        pieces = call_with_retries(partial(source.survey, context), self.stage.retry)
        plan = SourcePlan(new_plan_folder(self.store, self.folder), fingerprint, time.time(), pieces=pieces)
        plan.basis = self.basis()
        if previous:
            frozen = self._frozen() | self._read_by_newer_runs(previous)
            plan.pieces, plan.kept = with_kept_pieces(
                self.store, source, previous, pieces, frozen, edited=edited and previous.basis != plan.basis
            )
            if not edited and (previous.pieces, previous.kept.keys()) == (plan.pieces, plan.kept.keys()):
                return previous
        plan.ranges = _cut(plan.pieces or [], capacity, self.store.limits.source_bytes_per_task)
        return plan

    def basis(self) -> str:
        """See `SourcePlan.basis`. Where files go afterwards has no bearing on what was read from them."""
        outcomes = filter(None, map(self.run.outcome, sorted(self.stage.needs)))
        outputs = [each.report["output"].digest for each in outcomes if "output" in each.report]
        return content_digest([self._bound[0].model_dump_json(exclude={"archive", "quarantine"}), outputs])

    def is_quick(self, plan: Plan) -> bool:
        pieces = plan.pieces or [] if isinstance(plan, SourcePlan) else []
        return 0 < len(pieces) <= _QUICK_PIECES and sum(piece.size for piece in pieces) <= _QUICK_BYTES

    def decision(self, plan: SourcePlan) -> Decision:
        # Within the generation that planned it, a source that changes is an error, and no reason to read it anew.
        return self._decision(plan, looks_at_files=plan.generation != self.run.manifest.generation)

    def has_new_input(self) -> bool:
        plan = self.latest_plan()
        return plan is not None and not self.decision(plan).stands

    @contextmanager
    def watching_for_own_changes(self) -> Iterator[None]:
        """Notes the files that a later stage rewrites, since what the run itself has written is no correction."""
        if (plan := self.latest_plan()) is None or not plan.pieces:
            yield
            return
        known = self._frozen()
        untouched = set(by_origin(self._bound[0], plan)) - known - self._rewritten(plan)
        self._freeze(known | untouched)  # Should the process die, any of them may have been rewritten.
        try:
            yield
        finally:
            self._freeze(known | (untouched & self._rewritten(plan)))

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
        if error := self._bound[0].error_in(_findings(commits)):
            return BatchError(f"Stage {self.stage.id!r} failed: {error}")
        return self._too_many(commits.counts.failed, commits.failures)

    def report(self, plan: SourcePlan, commits: StageCommits, outcome: Outcome) -> dict[str, Any]:
        counts, columns = commits.counts, self._bound[0].columns_of(_findings(commits))
        output = StoredList(self.store, commits.output.segments, columns)
        return {"output": output, "stats": counts.stats(counts.done, commits.elapsed), "failures": commits.failures}

    def _frozen(self) -> set[str | None]:
        """The files that this run has rewritten itself. A redrive uses what was first read from them."""
        return set(self.store.load(f"{self.folder}/rewritten.json", list[str | None]) or ())

    def _freeze(self, origins: set[str | None]) -> None:
        self.store.save(f"{self.folder}/rewritten.json", list(origins), durable=True)

    def _rewritten(self, plan: SourcePlan) -> set[str | None]:
        source, context = self._bound
        return {origin for origin, pieces in by_origin(source, plan).items() if source.was_rewritten(pieces, context)}

    def _decision(self, plan: SourcePlan, *, looks_at_files: bool) -> Decision:
        stored, now = StoredWork(plan.fingerprint), WantedWork(self.name, self.run.fingerprint(self.stage))
        if looks_at_files and plan.pieces and decide(stored, now).stands:
            rewritten = self._rewritten(plan) - self._frozen()
            now = replace(now, has_other_items=bool(rewritten and rewritten - self._read_by_newer_runs(plan)))
        return decide(stored, now)

    def _read_by_newer_runs(self, plan: SourcePlan) -> set[str | None]:
        """The plan's files of which a newer run has read another version. They are that run's now."""
        source, folders = self._bound[0], (run.stage_folder(self.stage.id) for run in self.run.newer_runs())
        own = by_origin(source, plan)
        theirs = (by_origin(source, each) for folder in folders for each in plans_of(self.store, folder, SourcePlan))
        return {origin for each in theirs for origin, pieces in each.items() if own.get(origin, pieces) != pieces} - {
            None
        }

    def _was_read(self, plan: SourcePlan) -> bool:
        return bool(plan.ranges) and all(state.is_done for state in read_ranges(self.store, plan))

    def _too_many(self, failed: int, failures: Any) -> BatchError | None:
        limit = self._bound[0].allowed_failures
        if not 0 <= limit < failed:
            return None
        error = MalformedSourceError.of(failed, limit, list(islice(failures, 5)))
        return MalformedSourceError(f"Stage {self.stage.id!r} failed: {error}")

    def _chunks(self, plan: SourcePlan, number: int, as_batches: bool) -> Iterator[Chunk]:
        source, context = self._bound
        if number in plan.kept:
            return kept_chunks(self.store, plan.kept[number])
        return (source.read_batches if as_batches else source.read)((plan.pieces or [])[number], context)

    def _read(self, plan: SourcePlan, number: int, journal: Journal) -> None:
        bounds, failure_counts = plan.ranges[number], FailureCounts(self.store, plan, number)
        pushdowns = pushdowns_for(self.run, self.stage, sum(piece.size for piece in plan.pieces or []))
        out = Checkpointer(journal, failure_counts, pushdowns, 0)
        commits, limits = journal.state.commits, self.store.limits
        at, skipped = (commits and commits[-1].bookmark) or (bounds.start, 0)
        limit = math.inf if self._bound[0].allowed_failures < 0 else self._bound[0].allowed_failures
        allowed, due = limit, time.monotonic() + limits.checkpoint_seconds
        timeout = self.stage.spec.timeout or math.inf
        deadline = time.monotonic() + timeout
        as_batches = self._bound[0].gains_from_batches(plan.pieces or [])
        piece_ends: dict[int, Counts] = {}
        findings: dict[int, dict[str, Any]] = {}

        def progress() -> Progress:
            return Progress(out.counts, out.errors, (at - bounds.start) / (bounds.stop - bounds.start))

        try:
            with reporting(self.store, plan, number, progress):
                while at < bounds.stop and out.counts.failed <= allowed:
                    chunks = islice(self._chunks(plan, at, as_batches), skipped, None)
                    for read, chunk in enumerate(chunks, skipped + 1):
                        if time.monotonic() > deadline:
                            raise timed_out(timeout)
                        if chunk.batch is None:
                            out.output.add_lines(chunk.lines, chunk.count, chunk.short_numbers)
                        else:
                            out.output.add_batch(chunk.batch)
                        failures = chunk.failures_from(out.position, self.stage.id)
                        out.add(chunk.count + len(failures), Counts(chunk.count, len(failures)), failures)
                        if chunk.findings:
                            add_findings(findings.setdefault(at, {}), chunk.findings)
                        if (
                            out.counts.failed > allowed
                            or time.monotonic() > due
                            or out.output.size > limits.segment_bytes
                            or len(piece_ends) >= _PIECES_PER_COMMIT
                        ):
                            out.commit(bookmark=(at, read), piece_ends=piece_ends, findings=findings)
                            piece_ends, findings = {}, {}
                            gc.collect(0)  # Each file's reader leaves cycles, which would otherwise pile up.
                            allowed = limit - failure_counts.beside(journal.state.generation)
                            due = time.monotonic() + limits.checkpoint_seconds
                            if out.counts.failed > allowed:
                                return
                    piece_ends[at] = out.counts
                    at, skipped = at + 1, 0
                if at == bounds.stop:
                    out.commit(ends_range=True, piece_ends=piece_ends, findings=findings)
        finally:
            out.discard()


def _findings(commits: StageCommits) -> dict[str, Any]:
    """What all pieces have found."""
    merged: dict[str, Any] = {}
    for found in (found for state in commits.ranges for commit in state.commits for found in commit.findings.values()):
        add_findings(merged, found)
    return merged


def _cut(pieces: list[Piece], capacity: Capacity, least_bytes: int) -> list[Range]:
    """Consecutive pieces, in ranges of about the same size."""
    ends = list(accumulate(max(piece.size, 1) for piece in pieces))
    if not ends:
        return []
    count = max(min(capacity.ranges, capacity.most_ranges, ends[-1] // least_bytes), 1)
    middles = [end - piece.size / 2 for end, piece in zip(ends, pieces, strict=True)]
    cuts = sorted({0, len(pieces), *(bisect_left(middles, ends[-1] * part / count) for part in range(1, count))})
    return [Range(*bounds, f"part {number}") for number, bounds in enumerate(pairwise(cuts), 1)]
