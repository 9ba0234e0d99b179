"""Where the stages in one task put the lists that they make."""

from collections.abc import Callable, Iterable
from typing import Any

from airflow_batch.columns import Columns
from airflow_batch.components.base import ListWriter
from airflow_batch.lists.stored import StoredList
from airflow_batch.lists.streaming import plain_json
from airflow_batch.values import LazyList, decode_lines


class PlainList:
    """A `ListWriter` for what is in memory anyway."""

    def __init__(self) -> None:
        self._items: list[Any] = []

    def extend(self, items: Iterable[Any]) -> None:
        self._items.extend(items)

    def add_lines(self, lines: bytes, count: int, short_numbers: bool = False) -> None:
        self._items.extend(decode_lines(lines))

    def finish(self, columns: Columns | None = None) -> list[Any]:
        return self._items


class ListFactory:
    """Makes list writers, and notices once one of them has made a `LazyList`."""

    def __init__(self, new_writer: Callable[[], ListWriter] = PlainList, *, keeps_columns: bool = False) -> None:
        self._new_writer = new_writer
        self.keeps_columns = keeps_columns
        """A list with columns takes a file of its own, which would be too slow for each record of a loop."""
        self.has_long_lists = False
        """Whether a record's value may hold a `LazyList`. Until then, nobody needs to look for one."""

    def new_list(self) -> ListWriter:
        return _WatchedWriter(self._new_writer(), self)

    def evaluated(self, value: Any) -> Any:
        """`value` with its lazy projections carried out, so that their errors belong to the stage that made them."""
        if isinstance(value, StoredList) or plain_json(value) is not None:
            return value
        if isinstance(value, LazyList):
            writer = self.new_list()
            writer.extend(value)
            return writer.finish(value.columns)
        if isinstance(value, dict):
            return {key: self.evaluated(member) for key, member in value.items()}
        return [self.evaluated(member) for member in value]


class _WatchedWriter:
    def __init__(self, writer: ListWriter, factory: ListFactory) -> None:
        self._writer, self._factory = writer, factory

    def extend(self, items: Iterable[Any]) -> None:
        self._writer.extend(items)

    def add_lines(self, lines: bytes, count: int, short_numbers: bool = False) -> None:
        self._writer.add_lines(lines, count, short_numbers)

    def finish(self, columns: Columns | None = None) -> list[Any] | LazyList:
        if isinstance(items := self._writer.finish(columns if self._factory.keeps_columns else None), LazyList):
            self._factory.has_long_lists = True
        return items
