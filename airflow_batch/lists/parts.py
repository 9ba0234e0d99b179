"""The one interface to a list, whether it is kept as JSON Lines or as Arrow columns."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from airflow_batch.values import LazyList, blocks_of, encode_lines

if TYPE_CHECKING:
    from airflow_batch.lists.batches import ColumnBatch

Part: TypeAlias = "bytes | ColumnBatch"
"""Some consecutive items, as JSON Lines or as columns."""


class PartedList(LazyList):
    """A list that can hand over its items as it keeps them, without making records."""

    @abstractmethod
    def parts(self) -> Iterator[Part]:
        """The items in order. One list may have parts of both kinds."""


def parts_of(items: list[Any] | LazyList) -> Iterator[Part]:
    """The parts of any list. None of them is empty."""
    if isinstance(items, PartedList):
        return filter(None, items.parts())
    return filter(None, items.lines() if isinstance(items, LazyList) else map(encode_lines, blocks_of(items)))


def lines_in(part: Part) -> bytes:
    return part if isinstance(part, bytes) else part.json_lines()
