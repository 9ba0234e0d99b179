"""The records that are to be loaded: their columns, and the types that a table needs for them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from itertools import chain, repeat
from types import NoneType
from typing import TYPE_CHECKING, Any

from airflow_batch import dates
from airflow_batch.columns import Column, LogicalType
from airflow_batch.errors import BatchError, did_you_mean
from airflow_batch.formats.options import TEMPORAL, ColumnType, declared_column
from airflow_batch.formats.records import UnwritableError, column_blocks
from airflow_batch.lists.parts import PartedList
from airflow_batch.services.sql.tables.fitting import fits_double
from airflow_batch.values import (
    NUMBERS,
    LazyList,
    as_decimal,
    blocks_of,
    decode_lines,
    encode,
    may_have_long_numbers,
    preview,
)

if TYPE_CHECKING:
    from airflow_batch.lists.batches import ColumnBatch

Records = Sequence[Any]
"""A block of records."""
Problems = dict[int, str]
"""Why each of some records cannot be a row, by its position in a block."""

_BLOCK_LENGTH, _BLOCK_BYTES = 2000, 256 * 1024
_NUMERIC = ("integer", "number", "decimal")


class TableError(BatchError):
    """The records and the table do not go together, so nothing was loaded."""


@dataclass
class Profile:
    """What a new column must hold."""

    column: Column
    is_declared: bool = False
    """Its type is the user's choice."""
    is_long: bool = False
    """Some number fits neither 64 bits nor a float."""
    whole_digits: int = 0
    places: int = 0
    """The most digits before and after the point, among the numbers that have many."""
    _kinds: set[type] = field(default_factory=set)
    _times: set[LogicalType] = field(default_factory=set)
    _exceeds_float: bool = False

    @property
    def may_widen(self) -> bool:
        """Whether the type is only a guess that later records may outgrow, as 19.99 does that of 20."""
        return self.column.type == "integer" and not self.is_declared

    def add(self, values: list[Any]) -> None:
        self._kinds |= (kinds := set(map(type, values)) - {NoneType})
        if self.column.type in ("date", "timestamp"):
            for moment in map(dates.read_iso, set(filter(None, values))):
                if isinstance(moment, datetime):
                    self._times.add("timestamptz" if moment.tzinfo else "timestamp")
        elif kinds <= NUMBERS and (may_have_long_numbers(json := encode(values)) or b"e" in json):
            for value in filter(None, values):
                number = as_decimal(value)
                self.whole_digits = max(self.whole_digits, number.adjusted() + 1)
                self.places = max(self.places, -int(number.as_tuple().exponent))
                self.is_long |= type(value) is Decimal or (type(value) is int and not -(2**63) <= value < 2**63)
                self._exceeds_float |= not fits_double(number)

    def settle(self) -> None:
        kinds, known = self._kinds, self.column.type
        self.is_long |= self._exceeds_float and (float in kinds or known == "number")
        if self._times:
            self.column = Column(max(self._times))
        elif kinds and kinds <= NUMBERS and self.is_long and known != "decimal":
            self.column = Column("decimal")
        elif known is None:
            self.column = Column(_type_of(kinds))


def _type_of(kinds: set[type]) -> LogicalType:
    if kinds & {dict, list}:
        return "json"
    if kinds == {bool}:
        return "boolean"
    return "integer" if kinds == {int} else "number" if kinds and kinds <= NUMBERS else "string"


class _BatchRecords(Sequence[Any]):
    """The records of some Arrow columns. A load mostly needs only the columns, so records are made when asked for."""

    def __init__(self, batch: "ColumnBatch") -> None:
        self.batch = batch

    def __len__(self) -> int:
        return len(self.batch)

    def __getitem__(self, position: Any) -> Any:
        return self._records[position]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._records)

    @cached_property
    def _records(self) -> list[Any]:
        return self.batch.records(None)


class Data:
    def __init__(self, records: list[Any] | LazyList, declared: Mapping[str, ColumnType | None] | None) -> None:
        self.records, self._declared = records, declared or {}
        self._known = (records.columns if isinstance(records, LazyList) else None) or {}

    def blocks(self) -> Iterator[Records]:
        """The records in blocks of a size that suits a database. A list's own are smaller, and its batches larger."""
        if not isinstance(self.records, LazyList):
            yield from blocks_of(self.records, _BLOCK_LENGTH)
            return
        for part in self.records.parts() if isinstance(self.records, PartedList) else self.records.lines():
            if isinstance(part, bytes):
                yield from filter(None, [decode_lines(part)])
            elif part:
                step = max(len(part) * _BLOCK_BYTES // part.size, 1)
                for start in range(0, len(part), step):
                    yield _BatchRecords(part.slice(start, min(start + step, len(part))))

    @cached_property
    def names(self) -> list[str]:
        """The declared columns, or else all keys in order of first appearance."""
        found: dict[str, Any] = dict(self._known)
        if not found:
            for block in self.blocks():
                objects = [record for record in block if type(record) is dict]
                if not found.keys() >= set().union(*objects):
                    found |= dict.fromkeys(chain.from_iterable(objects))
                if self._declared and found.keys() >= self._declared.keys():
                    break
        if self.records and not found:
            raise TableError(
                f"A row is made of an object with keys, but record 0 is {preview(next(iter(self.records)))}."
            )
        for name in self._declared:
            if found and name not in found:
                raise TableError(f"`columns` names {name!r}, which no record has. {did_you_mean(name, found)}".strip())
        return list(self._declared or found)

    def column(self, name: str) -> Column:
        """What is known of a column without a look at its values."""
        known, declared = self._known.get(name, Column()), self._declared.get(name)
        return (
            known if declared is None or (declared, known.type) == ("number", "decimal") else declared_column(declared)
        )

    def profiles(self, names: Sequence[str]) -> dict[str, Profile]:
        profiles = {name: Profile(self.column(name), bool(self._declared.get(name))) for name in names}
        numeric = any(profile.column.type in _NUMERIC for profile in profiles.values()) and self._has_long_numbers()
        unsettled = [
            name
            for name, profile in profiles.items()
            if profile.column.type is None
            or self._declared.get(name) in TEMPORAL
            or (profile.column.type in _NUMERIC and (numeric or self._declared.get(name)))
        ]
        if unsettled:
            for block in self.blocks():
                for name, values in zip(unsettled, self.columns_of(block, unsettled, {}), strict=True):
                    profiles[name].add(values)
            for name in unsettled:
                profiles[name].settle()
        return profiles

    def columns_of(self, block: Records, names: Sequence[str], problems: Problems) -> list[list[Any]]:
        """The values of each column, as its declared type. A missing key is null, and so is a value with a problem."""
        if isinstance(block, _BatchRecords) and not any(map(self._declared.get, names)):
            return list(map(block.batch.values, names))
        if set(map(type, block := list(block))) != {dict}:
            for position, record in enumerate(block):
                if type(record) is not dict:
                    problems[position] = "A row is made of an object, which this record is not."
            block = [record if type(record) is dict else {} for record in block]
        return [
            self._as_declared(block, name, problems)
            if self._declared.get(name)
            else list(map(dict.get, block, repeat(name)))
            for name in names
        ]

    def _as_declared(self, block: list[Any], name: str, problems: Problems, start: int = 0) -> list[Any]:
        try:
            return [value for [values] in column_blocks(block, {name: self._declared[name]}) for value in values]
        except UnwritableError as error:
            if len(block) == 1:
                problems.setdefault(start, re.sub(r"^Record \d+, c", "C", str(error)))
                return [None]
        half = len(block) // 2
        first = self._as_declared(block[:half], name, problems, start)
        return first + self._as_declared(block[half:], name, problems, start + half)

    def _has_long_numbers(self) -> bool:
        records = self.records
        if not isinstance(records, PartedList):
            return True
        return any(map(_may_have_long_numbers, records.parts()))


def _may_have_long_numbers(part: "bytes | ColumnBatch") -> bool:
    if isinstance(part, bytes):
        return may_have_long_numbers(part)
    from airflow_batch.lists.arrays import extremes

    ends = [end for column in part.arrow.columns if column.type == "int64" for end in extremes(column)]
    return not part.short_numbers or any(abs(end or 0) > 2**53 for end in ends)
