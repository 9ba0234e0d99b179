"""Any list as rows and columns, so that a CSV download can take every list, whatever a later item turns out to be."""

from collections.abc import Iterator
from typing import Any

from airflow_batch.errors import BatchError
from airflow_batch.expressions.errors import described
from airflow_batch.values import LazyList, blocks_of

MOST_COLUMNS = 16_000
"""A sheet holds 16,384. An object whose keys would pass this stays whole, in one cell."""


class Table(LazyList):
    """An object's members are its cells. Any other item is the cell `value`, and null is an empty row."""

    _whole = "value"

    def __init__(self, items: Any) -> None:
        if not isinstance(items, list | LazyList):
            raise BatchError(f"A CSV file's data must be a list, but is {described(items)}")
        self._items = items
        self._keys: dict[str, None] = {}

    def column_names(self) -> dict[str, None]:
        """In order of first appearance, which takes a pass over the list."""
        names: dict[str, None] = {}
        for row in self:
            if not names.keys() >= row.keys():
                names |= dict.fromkeys(row)
        return names or {self._whole: None}

    def blocks(self) -> Iterator[list[Any]]:
        return (list(map(self._row, block)) for block in blocks_of(self._items))

    def _row(self, item: Any) -> dict[str, Any]:
        if isinstance(item, dict) and self._has_room_for(item):
            return item
        return {} if item is None else {self._whole: item}

    def _has_room_for(self, item: dict[str, Any]) -> bool:
        if not self._keys.keys() >= item.keys():
            if len(self._keys) + sum(key not in self._keys for key in item) > MOST_COLUMNS:
                return False
            self._keys |= dict.fromkeys(item)
        return True


class FailureTable(Table):
    """What went wrong comes first, and then a column such as `item.id` for each member of the items."""

    _whole = "item"

    def column_names(self) -> dict[str, None]:
        names = dict.fromkeys(["index", "stage", "type", "message"]) | super().column_names()
        return dict.fromkeys(sorted(names, key=lambda name: name.partition(".")[0] == "item"))

    def _row(self, item: Any) -> dict[str, Any]:
        row = dict(item)
        record = row.pop("item")
        if isinstance(record, dict) and record and self._has_room_for(record):
            return row | {f"item.{key}": member for key, member in record.items()}
        return row | {"item": record}
