"""A stage's failed records, or one group of them, as a list that can be paged without reading it all."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from airflow_batch.engine.error_groups import ANY_WORDS, ErrorGroup, covers, shape_of
from airflow_batch.values import LazyList

Failure = dict[str, Any]
"""An entry of `stages.ID.failures`."""


@dataclass(frozen=True)
class FailureFile:
    """The failures that were stored together, with the groups that were made of them then."""

    count: int
    groups: list[ErrorGroup]
    blocks: Callable[[], Iterable[list[Failure]]]


@dataclass
class Failures(LazyList):
    files: list[FailureFile]
    stage: str | None = None
    type: str | None = None
    shape: str = ANY_WORDS

    def __len__(self) -> int:
        return sum(map(self._count, self.files))

    def blocks(self) -> Iterator[list[Failure]]:
        for file in self.files:
            if self._stored_count(file) != 0:
                yield from self._blocks(file)

    def page(self, start: int, size: int) -> Iterator[Failure]:
        """Reads only the files that the page lies in."""
        stop = start + size
        for file in self.files:
            if start < (count := self._count(file)):
                yield from islice(chain.from_iterable(self._blocks(file)), start, min(stop, count))
            if (stop := stop - count) <= 0:
                return
            start = max(start - count, 0)

    def _count(self, file: FailureFile) -> int:
        return sum(map(len, self._blocks(file))) if (count := self._stored_count(file)) is None else count

    def _stored_count(self, file: FailureFile) -> int | None:
        """None if the groups cannot tell: only the commonest are stored, and one may be wider than what is wanted."""
        if self.stage is None and self.type is None and self.shape == ANY_WORDS:
            return file.count
        groups = [group for group in file.groups if self._is_of_kind(group.stage, group.type)]
        is_too_wide = any(group.shape != self.shape and covers(group.shape, self.shape) for group in groups)
        if is_too_wide or file.count != sum(group.count for group in file.groups):
            return None
        return sum(group.count for group in groups if covers(self.shape, group.shape))

    def _blocks(self, file: FailureFile) -> Iterator[list[Failure]]:
        return filter(None, (list(filter(self._is_wanted, block)) for block in file.blocks()))

    def _is_wanted(self, failure: Failure) -> bool:
        return self._is_of_kind(failure["stage"], failure["type"]) and (
            self.shape == ANY_WORDS or covers(self.shape, shape_of(failure["message"]))
        )

    def _is_of_kind(self, stage: str, type: str) -> bool:
        return self.stage in (None, stage) and self.type in (None, type)
