"""Projections, slices and flattening of lists that are read a block at a time."""

import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from itertools import groupby
from typing import Any

from airflow_batch.expressions.errors import ExpressionError
from airflow_batch.expressions.tree import Tree
from airflow_batch.values import LazyList, blocks_of

Block = list[Any]
Array = list[Any] | LazyList

_SCALARS = frozenset({str, int, float, Decimal, bool, type(None)})


class _Derived(LazyList):
    """A list that is computed from another whenever it is read.

    A projection of a plain list fails at once if any item makes it fail. This one finds out only as it is read, so
    it is settled before anything reads just a part of it, or none.
    """

    def __init__(self, source: Array, fallible: bool = False) -> None:
        self._source, self._fallible = source, fallible
        self._length: int | None = None
        self._error: ExpressionError | None = None

    @abstractmethod
    def _compute(self, blocks: Iterator[Block]) -> Iterator[Block]: ...

    def blocks(self) -> Iterator[Block]:
        if self._error:
            raise self._error
        length = 0
        try:
            with reading(self._source) as blocks:
                for block in filter(None, self._compute(blocks)):
                    length += len(block)
                    yield block
        except ExpressionError as error:
            self._error = error
            raise
        self._length = length

    def __len__(self) -> int:
        return super().__len__() if self._length is None else self._length

    def __bool__(self) -> bool:
        self.settle()
        return super().__bool__() if self._length is None else self._length > 0

    def between(self, start: int, stop: int) -> Iterator[Block]:
        self.settle()
        return super().between(start, stop)

    def settle(self) -> None:
        if self._fallible:
            len(self)
        elif self._length is None:
            settled(self._source)


def settled(value: Any) -> Any:
    """`value`, once it is certain that reading it will raise no error of an expression."""
    if isinstance(value, _Derived):
        value.settle()
    return value


@contextmanager
def reading(items: Array) -> Iterator[Iterator[Block]]:
    """The blocks of a list. As with a plain one, an error in making it comes before any error in using it."""
    try:
        yield blocks_of(items)
    except ExpressionError:
        settled(items)
        raise


class Projected(_Derived):
    """What a function makes of each block of another list."""

    as_filter: tuple[LazyList, Tree] | None = None
    """See `pushdown.as_filter`. It lets a writer take the items that are kept without making records of them."""

    def __init__(self, source: LazyList, function: Callable[..., Block], fallible: bool, indexed: bool) -> None:
        super().__init__(source, fallible)
        self._function, self._indexed = function, indexed

    def _compute(self, blocks: Iterator[Block]) -> Iterator[Block]:
        start = 0
        for block in blocks:
            yield self._function(block, start) if self._indexed else self._function(block)
            start += len(block)


class _Flattened(_Derived):
    def _compute(self, blocks: Iterator[Block]) -> Iterator[Block]:
        for block in blocks:
            for are_lazy, run in groupby(block, lambda item: isinstance(item, LazyList)):
                if are_lazy:
                    yield from (inner for items in run for inner in items.blocks())
                else:
                    yield flatten(list(run))


class _Sliced(_Derived):
    def __init__(self, source: LazyList, start: int, stop: int, step: int) -> None:
        super().__init__(source)
        self._part, self._step = partial(source.between, start, stop), step

    def _compute(self, blocks: Iterator[Block]) -> Iterator[Block]:
        skip = 0
        for block in self._part():
            yield block[skip :: self._step]
            skip = (skip - len(block)) % self._step


def project(value: Any, function: Callable[..., Block], fallible: bool, indexed: bool) -> Any:
    """`function` of each block, for a value that is not a plain list."""
    return Projected(value, function, fallible, indexed) if isinstance(value, LazyList) else None


def flatten(value: Any) -> Any:
    if type(value) is not list:
        return _Flattened(value) if isinstance(value, LazyList) else None
    flat = []
    for item in value:
        if type(item) is list:
            flat += item
        elif type(item) is dict or type(item) in _SCALARS or not isinstance(item, LazyList):
            flat.append(item)
        else:
            return _Flattened(value)
    return flat


def sliced(value: Any, start: int | None, stop: int | None, step: int | None) -> Array | None:
    """A slice of a value that is neither a plain list nor a text."""
    if not isinstance(value, LazyList):
        return None
    if (step or 1) < 0:
        return value.held("A slice with a negative step")[start:stop:step]
    from_end = (start or 0) < 0 or (stop or 0) < 0
    start, stop, step = slice(start, stop, step).indices(len(value) if from_end else sys.maxsize)
    return _Sliced(value, start, stop, step) if start < stop else []


def item_at(value: Any, index: int, default: Any = None) -> Any:
    if type(value) is list:
        return value[index] if -len(value) <= index < len(value) else default
    if isinstance(value, LazyList) and (index >= 0 or (index := index + len(value)) >= 0):
        return next((block[0] for block in value.between(index, index + 1) if block), default)
    return default
