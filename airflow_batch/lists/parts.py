"""The one interface to a list, whether it is kept as JSON Lines or as Arrow columns."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from airflow_batch.settings import cores
from airflow_batch.values import LazyList, blocks_of, encode_lines

if TYPE_CHECKING:
    from airflow_batch.lists.batches import ColumnBatch

Part: TypeAlias = "bytes | ColumnBatch"
"""Some consecutive items, as JSON Lines or as columns."""

_Result = TypeVar("_Result")
_MOST_THREADS = 4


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


def side_by_side(function: Callable[[Part], _Result], parts: Iterable[Part]) -> Iterator[_Result]:
    """`map`, in which a few batches at a time go to other threads, since Arrow's kernels release the GIL."""
    threads = min(cores(), _MOST_THREADS)
    running: deque[futures.Future[_Result]] = deque()
    with futures.ThreadPoolExecutor(threads) as pool:
        for part in parts:
            is_lines = isinstance(part, bytes)
            if not is_lines:
                running.append(pool.submit(function, part))
            while len(running) > (0 if is_lines else threads):
                yield running.popleft().result()
            if is_lines:
                yield function(part)
        yield from (each.result() for each in running)


def lines_in(part: Part) -> bytes:
    return part if isinstance(part, bytes) else part.json_lines()
