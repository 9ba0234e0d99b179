"""Records on their way through a loop, and what became of each."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any, TypeVar

from msgspec import Struct

from airflow_batch.lists.partial import PartialRecords
from airflow_batch.lists.writing import SegmentWriter
from airflow_batch.stats import FAILED, IN_OUTPUT, PENDING, SUCCEEDED

_T = TypeVar("_T")
_PENDING = re.compile(bytes([PENDING]))
_OUTPUT_FLAGS = bytes(mark in IN_OUTPUT for mark in range(256))

Errors = Sequence[dict[str, str]]
"""`record.errors`."""
Before = dict[int, Any]
"""The variables that a record may have set, by their place, with the values that it found in them."""


class RecordBlock:
    """Consecutive records. Workers share its `cursor`, and each writes a record's outcome at the record's position.

    If its `items` are `PartialRecords`, the cursor gives their structs, which may then also be its `results`.
    """

    def __init__(self, start: int, items: Sequence[Any]) -> None:
        self.start, self.items = start, items
        self.marks = bytearray(len(items))
        self.results: list[Any] = [None] * len(items)
        self.errors: dict[int, dict[str, str]] = {}
        records = items.structs if isinstance(items, PartialRecords) else items
        self.cursor: Iterator[tuple[int, Any]] = enumerate(records)
        self.exhausted = False
        self.taken = 0
        """How many of its outcomes have been handed on, in order."""
        self.settled = b""
        """The marks that were filled in from an earlier try."""
        self.inherited = b""
        """The marks that came with the plan."""
        self.touched = bytearray(len(items))
        """1 for each record that has reached a stage with effects."""
        self.saved = b""
        """The marks as of the last checkpoint."""
        self.seeds: dict[int, str] = {}
        """What each `record.key` is made from, where the index will not do."""
        self.changes: dict[int, str] = {}
        """Each `record.change` other than "added"."""
        self.stages = bytearray(len(items))
        """For each record, the last stage that it is known to have reached, counted from 1."""
        self.whens: dict[str, bytearray] = defaultdict(partial(bytearray, len(items)))
        """For each stage that has a `when`, a byte for each record: 1 if it held, 2 if not, 0 if it was not asked."""
        self.rejected: dict[int, Exception] = {}
        """The records that fail without being run, such as one with a null key."""
        self.nested_work: dict[int, dict[str, Any]] = {}
        """What earlier tries have finished of each record's nested loops (see `tracking`)."""
        self.nested_failures: dict[int, list[Iterable[dict[str, Any]]]] = {}

    def skip_settled(self) -> None:
        """Leaves out of the cursor the records whose outcome has been filled in from an earlier try."""
        if isinstance(self.items, PartialRecords):  # The results that were filled in are plain, so all must be.
            self.items = list(self.items)
        self.saved = self.settled = bytes(self.marks)
        pending = (found.start() for found in _PENDING.finditer(self.settled))
        self.cursor = iter([(position, self.items[position]) for position in pending])

    def part(self, first: int, last: int) -> "RecordBlock":
        """Some of a block that has not been begun."""
        part = RecordBlock(self.start + first, self.items[first:last])
        part.seeds, part.changes = _part_of(self.seeds, first, last), _part_of(self.changes, first, last)
        part.rejected, part.nested_work = _part_of(self.rejected, first, last), _part_of(self.nested_work, first, last)
        if self.settled:
            part.marks, part.results = self.marks[first:last], self.results[first:last]
            part.skip_settled()
        return part

    def fail(self, position: int, errors: Errors) -> None:
        self.errors[position] = errors[0]
        self.marks[position] = FAILED

    def reopen_after(self, index: int) -> None:
        """Withdraws the outcomes, short of failures, that this try has given to the records after `index`."""
        for position in range(max(index + 1 - self.start, 0), len(self.marks)):
            if self.marks[position] != FAILED:
                self.marks[position] = self.settled[position] if self.settled else PENDING

    def successes(self, first: int, last: int) -> list[Any]:
        results, marks = self.results[first:last], self.marks[first:last]
        if marks.count(SUCCEEDED) == len(marks):
            return results
        return list(compress(results, marks.translate(_OUTPUT_FLAGS)))

    def write_successes(self, first: int, last: int, output: SegmentWriter) -> None:
        results = self.successes(first, last)
        if isinstance(self.items, PartialRecords) and results and isinstance(results[0], Struct):
            self.items[first:last].write(self.marks[first:last].translate(_OUTPUT_FLAGS), results, output)
        else:
            output.add(results)

    def failures(self, first: int, last: int) -> list[dict[str, Any]]:
        return [
            {"index": self.start + position, "item": self.items[position], **self.errors[position]}
            for position in sorted(self.errors)
            if first <= position < last
        ]


def _part_of(by_position: dict[int, _T], first: int, last: int) -> dict[int, _T]:
    return (
        {position - first: by_position[position] for position in range(first, last) if position in by_position}
        if by_position
        else {}
    )
