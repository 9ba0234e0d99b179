"""Turns the rows of a result into records, and tells what their columns hold."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import repeat
from types import NoneType
from typing import Any, NamedTuple, Protocol
from uuid import UUID

from airflow_batch.columns import Column, Columns, LogicalType
from airflow_batch.formats.foreign import to_json
from airflow_batch.services.sql.errors import SqlError
from airflow_batch.values import NotJSONError

Record = dict[str, Any]

_PLAIN = {str, int, bool, NoneType}
_TYPES: dict[type, LogicalType] = {
    str: "string",
    int: "integer",
    bool: "boolean",
    float: "number",
    Decimal: "decimal",
    date: "date",
    time: "time",
    datetime: "timestamp",
    timedelta: "interval",
    bytes: "binary",
    UUID: "uuid",
    dict: "json",
    list: "json",
}


class RecordSink(Protocol):
    def extend(self, items: Iterable[Any]) -> None: ...

    def add_lines(self, lines: bytes, count: int) -> None: ...


class Field(NamedTuple):
    """What a database says of a result's column."""

    column: Column | None = None
    """None leaves it to the types of the values."""
    convert: Callable[[Any], Any] | None = None
    """Mends each value that is not null, where the driver's form of it would mislead."""


class RecordReader:
    def __init__(self, names: Iterable[Any], fields: Sequence[Field]) -> None:
        self._names = distinct_names(names)
        self._fields = fields or [Field()] * len(self._names)
        self._seen: list[set[LogicalType | None]] = [set() for _ in self._names]

    def records(self, rows: Sequence[Sequence[Any]]) -> list[Record]:
        if not self._names:
            return [{} for _ in rows]
        columns = [self._converted(position, values) for position, values in enumerate(zip(*rows, strict=True))]
        return list(map(dict, map(zip, repeat(self._names), zip(*columns, strict=True))))

    def columns(self) -> Columns:
        """To be asked once all rows have been read."""
        return {
            name: field.column or Column(_common_type(seen))
            for name, field, seen in zip(self._names, self._fields, self._seen, strict=True)
        }

    def _converted(self, position: int, values: Sequence[Any]) -> Sequence[Any]:
        column, convert = self._fields[position]
        if convert:
            values = [value if value is None else convert(value) for value in values]
        kinds = set(map(type, values))
        if column is None:
            seen = self._seen[position]
            seen.update(_TYPES.get(kind) for kind in kinds - {NoneType, datetime})
            if datetime in kinds:
                moment = next(value for value in values if type(value) is datetime)
                seen.add("timestamptz" if moment.tzinfo else "timestamp")
        try:
            return values if kinds <= _PLAIN else list(map(to_json, values))
        except NotJSONError as error:
            raise unreadable(self._names[position], error) from None


def distinct_names(keys: Iterable[Any]) -> list[str]:
    names = list(map(str, keys))
    if len(set(names)) < len(names):
        [(name, _)] = Counter(names).most_common(1)
        raise SqlError(f"The query yields more than one column named {name!r}. Tell them apart with AS.")
    return names


def unreadable(name: str, problem: Exception) -> SqlError:
    return SqlError(f"{problem}, which is in the column {name!r}. Cast it to text in the query.")


def _common_type(seen: set[LogicalType | None]) -> LogicalType | None:
    if len(seen) == 1:
        return next(iter(seen))
    return "number" if seen and seen <= {"integer", "number", "decimal"} else None
