"""`ordered_by`: which records of a parallel loop may begin, so that those with equal values keep their order."""

import heapq
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sized
from typing import Any

from airflow_batch.engine.loop.blocks import RecordBlock
from airflow_batch.errors import BatchError
from airflow_batch.expressions.operators import identity
from airflow_batch.stats import FAILED

_LONGEST_BACKLOG = 512

_Entry = tuple[int, RecordBlock, Hashable]
"""A record's index, its block and its value."""


class BlockedError(BatchError):
    """An earlier record with the same `ordered_by` value has failed, so this one was not run."""


class KeyOrder:
    """It holds only records of the loop's window, so a value that many records share takes no more memory."""

    def __init__(self, formula: Callable[[Any], Any], failures: Iterable[dict[str, Any]] = ()) -> None:
        """`failures` are those that earlier tries have committed."""
        self._formula = formula
        self._ready: list[_Entry] = []
        self._running: dict[int, Hashable] = {}
        self._queues: dict[Hashable, deque[_Entry]] = {}
        """For each value with a record that is ready or running, the records that wait for it."""
        self._backlog: Sized = ()
        """The queue of the last record that was added, if its value comes mixed with others."""
        self._failed: dict[Hashable, int] = {}
        for failure in failures:
            self._failed.setdefault(self._value_of(failure["item"])[0], failure["index"])

    @property
    def is_backed_up(self) -> bool:
        """Whether one value sets the loop's pace, so that to read further ahead would only take memory.

        Records that are sorted by their value are different: reading ahead is how other values are found.
        """
        return len(self._backlog) > _LONGEST_BACKLOG

    def add(self, block: RecordBlock) -> None:
        values, queue = set(), None
        for position, item in block.cursor:
            value, error = self._value_of(item)
            values.add(value)
            if error:
                block.rejected.setdefault(position, error)
            if (queue := self._queues.get(value)) is None:
                self._queues[value] = deque()
                heapq.heappush(self._ready, (block.start + position, block, value))
            else:
                queue.append((block.start + position, block, value))
        self._backlog = queue if queue and len(values) > 1 else ()
        block.exhausted = True

    def take(self) -> tuple[RecordBlock, int] | None:
        """The earliest record that may begin."""
        if not self._ready:
            return None
        index, block, self._running[index] = heapq.heappop(self._ready)
        if (failed := self._failed.get(self._running[index])) is not None:
            error = BlockedError(
                f"Record {failed} has the same ordered_by value and has failed, so this one was not run. "
                "See docs/memory.md#order."
            )
            block.rejected.setdefault(index - block.start, error)
        return block, index - block.start

    def finish(self, block: RecordBlock, position: int) -> None:
        value = self._running.pop(index := block.start + position)
        if block.marks[position] == FAILED:
            self._failed.setdefault(value, index)
        if queue := self._queues[value]:
            heapq.heappush(self._ready, queue.popleft())
        else:
            del self._queues[value]

    def _value_of(self, item: Any) -> tuple[Hashable, BatchError | None]:
        try:
            return identity(self._formula(item)), None
        except BatchError as error:
            return object(), error
