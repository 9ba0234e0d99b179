"""A loop's or a reader's failed records, as far as they are committed. So they can be read while it runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from airflow_batch.engine.state.commits import StageCommits, renumbered
from airflow_batch.engine.state.journal import Commit
from airflow_batch.lists.stored import StoredList
from airflow_batch.values import LazyList


@dataclass
class Failures(LazyList):
    """All of them, or those of one stage, one type of error, or both."""

    commits: StageCommits
    stage: str | None = None
    type: str | None = None

    @property
    def column_names(self) -> list[str]:
        place = ["path", "line"] if self.commits.plan.total is None else []
        return ["index", "stage", "type", "message", *place, "item"]

    def __len__(self) -> int:
        return sum(count for _, _, count in self._commits())

    def blocks(self) -> Iterator[list[Any]]:
        for commit, offset, _ in self._commits():
            yield from self._blocks(commit, offset)

    def page(self, start: int, size: int) -> Iterator[dict[str, Any]]:
        """Reads only the commits that the page lies in."""
        stop = start + size
        for commit, offset, count in self._commits():
            if start < count:
                failures = (failure for block in self._blocks(commit, offset) for failure in block)
                yield from islice(failures, start, min(stop, count))
            if (stop := stop - count) <= 0:
                return
            start = max(start - count, 0)

    def _commits(self) -> Iterator[tuple[Commit, int, int]]:
        """Each that has any, with what to add to its indices, and how many it has."""
        for state, offset in zip(self.commits.ranges, self.commits.offsets, strict=True):
            for commit in state.commits:
                if commit.failures and (count := self._count(commit)):
                    yield commit, offset, count

    def _count(self, commit: Commit) -> int:
        if commit.failures and commit.failures.count == sum(group.count for group in commit.errors):
            return sum(group.count for group in commit.errors if self._is_wanted(group.stage, group.type))
        return sum(map(len, self._blocks(commit, 0)))  # A commit lists only its commonest groups.

    def _blocks(self, commit: Commit, offset: int) -> Iterator[list[Any]]:
        for block in StoredList(self.commits.store, [commit.failures]).blocks():
            if wanted := [each for each in block if self._is_wanted(each["stage"], each["type"])]:
                yield renumbered(wanted, offset)

    def _is_wanted(self, stage: str, type: str) -> bool:
        return self.stage in (None, stage) and self.type in (None, type)
