"""What last became of each record of a loop or a reader.

A redrive commits a range anew from its start. Until it has passed a record, the commits of earlier generations still
say what became of that record, or else what its plan has inherited does. So the counts that people see do not fall
while a redrive runs, nor if it cannot start.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import compress
from typing import Any

from msgspec import structs

from airflow_batch.engine.error_groups import ErrorGroup, grouped
from airflow_batch.engine.search.failures import Failure, FailureFile
from airflow_batch.engine.search.lines import values_at
from airflow_batch.engine.state.commits import StageCommits, renumbered
from airflow_batch.engine.state.journal import Commit
from airflow_batch.engine.state.plans import LoopPlan
from airflow_batch.lists.stored import Segment, StoredList
from airflow_batch.stats import FAILED, IN_OUTPUT, KNOWN, NO_KEY, PENDING, SKIPPED, SUCCEEDED, UNPROCESSED, Counts
from airflow_batch.store import Store

_STILL_TO_RUN = bytes.maketrans(bytes([PENDING, KNOWN, NO_KEY]), bytes([UNPROCESSED]) * 3)


@dataclass
class Span:
    """Consecutive records of one range, which have not run unless a subclass says so. Indices are the stage's."""

    range_number: int
    start: int
    stop: int

    @cached_property
    def marks(self) -> bytes:
        return bytes([UNPROCESSED]) * (self.stop - self.start)

    @cached_property
    def counts(self) -> Counts:
        return Counts()

    def indices(self, marks: bytes) -> Iterator[int]:
        """Of the records that have one of these marks."""
        return compress(range(self.start, self.stop), self.marks.translate(bytes(n in marks for n in range(256))))

    def results(self, indices: list[int]) -> dict[int, Any]:
        """By index, for those of these records that have one."""
        return {}


@dataclass
class InheritedSpan(Span):
    """No commit has these records yet, and their plan says which of them earlier work has settled."""

    entries: StoredList
    plan_marks: Callable[[], bytes]

    @cached_property
    def marks(self) -> bytes:
        return self.plan_marks()[self.start : self.stop].translate(_STILL_TO_RUN)

    @cached_property
    def counts(self) -> Counts:
        return Counts.of(self.marks)

    def results(self, indices: list[int]) -> dict[int, Any]:
        marks, without_entry = self.plan_marks(), bytes([PENDING, SKIPPED, NO_KEY])
        positions = {
            index - _count(marks, without_entry, index): index for index in indices if marks[index] in IN_OUTPUT
        }
        return {positions[position]: entry[2] for position, entry in values_at(self.entries, positions).items()}


@dataclass
class CommittedSpan(Span):
    store: Store
    commit: Commit
    """It begins before `start` if a redrive has since passed some of its records."""
    offset: int
    """What to add to the commit's indices."""
    is_retried: bool
    """Its failures are about to run again, so they count as unprocessed."""

    @cached_property
    def marks(self) -> bytes:
        marks = self._committed_marks[self._passed :]
        return marks.replace(bytes([FAILED]), bytes([UNPROCESSED])) if self.is_retried else marks

    @cached_property
    def counts(self) -> Counts:
        counts = Counts.of(self.marks) if self._passed else self.commit.counts
        return structs.replace(counts, failed=0) if self.is_retried else counts

    @property
    def output(self) -> StoredList:
        """The results of all the commit's records. There are none without `collect_results`."""
        return StoredList(self.store, [self.commit.output])

    def position_in_output(self, index: int) -> int:
        """Of this record's result, or of the next result if it has none."""
        before = index - self.start + self._passed
        return before and _count(self._committed_marks, IN_OUTPUT, before)

    def results(self, indices: list[int]) -> dict[int, Any]:
        positions = {self.position_in_output(n): n for n in indices if self.marks[n - self.start] in IN_OUTPUT}
        return {positions[position]: result for position, result in values_at(self.output, positions).items()}

    def failures(self, *, nested: bool = False) -> Iterator[list[Failure]]:
        """In blocks: its records' own, or those within them. Any that are about to run again are among them."""
        for block in StoredList(self.store, [self._stored_failures(nested)[0]]).blocks():
            yield [failure for failure in renumbered(block, self.offset) if failure["index"] >= self.start]

    def failure_file(self, *, nested: bool) -> FailureFile | None:
        segment, groups = self._stored_failures(nested)
        if not (segment and segment.count) or self.is_retried:
            return None
        blocks = partial(self.failures, nested=nested)
        if self._passed:
            groups = grouped(failure for block in blocks() for failure in block)
            return FailureFile(sum(group.count for group in groups), groups, blocks)
        groups = [structs.replace(group, index=group.index + self.offset) for group in groups]
        return FailureFile(segment.count, groups, blocks)

    def _stored_failures(self, nested: bool) -> tuple[Segment | None, list[ErrorGroup]]:
        commit = self.commit
        return (commit.nested, commit.nested_errors) if nested else (commit.failures, commit.errors)

    @property
    def _passed(self) -> int:
        return self.start - self.offset - self.commit.start

    @cached_property
    def _committed_marks(self) -> bytes:
        if (commit := self.commit).marks:
            return whole_file(self.store, commit.marks)
        marks = bytearray([SUCCEEDED]) * (commit.stop - commit.start)
        for failure in StoredList(self.store, [commit.failures]):  # A reader stores no marks.
            marks[failure["index"] - commit.start] = FAILED
        return bytes(marks)


def _count(marks: bytes, wanted: bytes, stop: int) -> int:
    return sum(marks.count(mark, 0, stop) for mark in wanted)


def whole_file(store: Store, key: str) -> bytes:
    if (data := store.get(key)) is None:
        raise store.missing(key)
    return data


def spans_of(commits: StageCommits, retrying_in: int = 0) -> list[Span]:
    """In order, and without gaps. Failures from before the generation `retrying_in` are about to run again."""
    store, plan, spans = commits.store, commits.plan, list[Span]()
    is_loop = plan.total is not None
    remainder: Callable[[int, int, int], Span] = Span
    if isinstance(plan, LoopPlan) and plan.marks:
        marks = cache(partial(whole_file, store, plan.marks))
        remainder = partial(InheritedSpan, entries=StoredList(store, plan.inherited), plan_marks=marks)
    for number, (bounds, state, offset) in enumerate(zip(plan.ranges, commits.ranges, commits.offsets, strict=True)):
        position = bounds.start if is_loop else offset
        for age, layer in enumerate(reversed(state.layers)):
            is_retried = is_loop and retrying_in > (0 if age else state.generation)
            for commit in layer:
                if (stop := commit.stop + offset) > position:
                    spans.append(CommittedSpan(number, position, stop, store, commit, offset, is_retried))
                    position = stop
        if is_loop and position < bounds.stop:
            spans.append(remainder(number, position, bounds.stop))
    return spans
