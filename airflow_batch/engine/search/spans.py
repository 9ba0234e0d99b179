"""What last became of each record of a loop or a reader.

A redrive commits a range anew from its start. Until it has passed a record, the commits of earlier generations still
say what became of that record, so the counts that people see do not fall while it runs, nor if it cannot start.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any

from msgspec import structs

from airflow_batch.engine.error_groups import ErrorGroup, grouped
from airflow_batch.engine.state.commits import StageCommits, renumbered
from airflow_batch.engine.state.journal import Commit
from airflow_batch.lists.stored import StoredList
from airflow_batch.stats import FAILED, SUCCEEDED, UNPROCESSED, Counts
from airflow_batch.store import Store


@dataclass
class Span:
    """Consecutive records of one range, whose latest outcomes one commit holds. All indices are the stage's."""

    store: Store
    range_number: int
    start: int
    stop: int
    commit: Commit | None = None
    """None if no record here has run. It may begin before `start`, where a redrive has since passed."""
    offset: int = 0
    """What to add to the commit's indices."""
    is_retried: bool = False
    """Its failures are about to run again, so they count as unprocessed."""

    @cached_property
    def counts(self) -> Counts:
        counts = self.commit.counts if self.commit and not self._passed else Counts.of(self.marks)
        return structs.replace(counts, failed=0) if self.is_retried else counts

    @cached_property
    def marks(self) -> bytes:
        marks = self._committed_marks[self._passed :]
        return marks.replace(bytes([FAILED]), bytes([UNPROCESSED])) if self.is_retried else marks

    def indices(self, mark: int) -> Iterator[int]:
        return compress(range(self.start, self.stop), self.marks.translate(_only(mark)))

    @property
    def output(self) -> StoredList:
        """The results of the commit's successes. There are none without `collect_results`."""
        return StoredList(self.store, [self.commit and self.commit.output])

    def position_in_output(self, index: int) -> int:
        """Of this record's result, or of the next result if it has none."""
        return self._committed_marks.count(SUCCEEDED, 0, index - self.start + self._passed)

    @property
    def errors(self) -> list[ErrorGroup]:
        if self.commit and not self._passed and not self.is_retried:
            return [structs.replace(group, index=group.index + self.offset) for group in self.commit.errors]
        return grouped(failure for block in self.failures() for failure in block) if self.counts.failed else []

    def failures(self) -> Iterator[list[dict[str, Any]]]:
        """In blocks. Those that are about to run again are among them."""
        for block in StoredList(self.store, [self.commit and self.commit.failures]).blocks():
            yield [failure for failure in renumbered(block, self.offset) if failure["index"] >= self.start]

    @property
    def _passed(self) -> int:
        return self.start - self.offset - self.commit.start if self.commit else 0

    @cached_property
    def _committed_marks(self) -> bytes:
        if (commit := self.commit) is None:
            return bytes([UNPROCESSED]) * (self.stop - self.start)
        if commit.marks:
            if (stored := self.store.get(commit.marks)) is None:
                raise self.store.missing(commit.marks)
            return stored
        marks = bytearray([SUCCEEDED]) * (commit.stop - commit.start)
        for failure in StoredList(self.store, [commit.failures]):  # A reader stores no marks.
            marks[failure["index"] - commit.start] = FAILED
        return bytes(marks)


def _only(mark: int) -> bytes:
    return bytes(byte == mark for byte in range(256))


def spans_of(commits: StageCommits, retrying_in: int = 0) -> list[Span]:
    """In order, and without gaps. Failures from before the generation `retrying_in` are about to run again."""
    store, plan, spans = commits.store, commits.plan, []
    for number, (bounds, state, offset) in enumerate(zip(plan.ranges, commits.ranges, commits.offsets, strict=True)):
        is_loop = plan.total is not None
        position = bounds.start if is_loop else offset
        for age, layer in enumerate(reversed(state.layers)):
            is_retried = is_loop and retrying_in > (0 if age else state.generation)
            for commit in layer:
                if (stop := commit.stop + offset) > position:
                    spans.append(Span(store, number, position, stop, commit, offset, is_retried))
                    position = stop
        if is_loop and position < bounds.stop:
            spans.append(Span(store, number, position, bounds.stop))
    return spans
