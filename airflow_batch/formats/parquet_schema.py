"""The Parquet type of each column: the one that its source gave it, or else the one that holds all its values."""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import chain, count, repeat
from typing import Any

import pyarrow as pa

from airflow_batch import dates
from airflow_batch.columns import Column
from airflow_batch.errors import LimitError
from airflow_batch.formats.arrow_types import MAX_DECIMAL_DIGITS, arrow_type_of, decimal_type
from airflow_batch.formats.options import TEMPORAL, ColumnType, declared_column
from airflow_batch.formats.records import Declared, UnwritableError
from airflow_batch.values import NUMBERS, as_decimal, kind_of

MAX_KEYS = 4096
"""Of records whose columns are neither known nor declared, at all depths together. Each key costs memory in each row,
whether or not the row has it."""

_NULL = type(None)
_SCALARS = {str: pa.string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
_NUMERIC: dict[str | None, type] = {"integer": int, "number": float, "decimal": Decimal}
_NANOSECONDS = re.compile(r"\.\d{7}")


class Shape:
    """What the values seen so far at one place in the records have in common."""

    is_fixed = False
    """Its type does not depend on the values."""

    def __init__(self, place: str, kind: type | None = None, keys: Iterator[int] | None = None) -> None:
        """`keys` counts the keys of the whole file, so all of its shapes share it."""
        self._place, self._keys = place, keys or count(1)
        self._kinds: set[type] = {kind} if kind else set()
        self._members: dict[str, Shape] = {}
        self._least = self._most = self._whole_digits = self._scale = 0
        self._has_unmeasured = False

    def add(self, values: list[Any]) -> None:
        kinds = set(map(type, values)) - {_NULL}
        self._kinds |= kinds
        if len(self._kinds) > 1 and not self._kinds <= NUMBERS:
            names = " and ".join(sorted({kind_of(kind()) for kind in self._kinds}))
            raise self.refusal(f"holds {names} values, and a Parquet column has one type")
        if list in kinds:
            self._member("", "[]").add(list(chain.from_iterable(filter(None, values))))
        elif dict in kinds:
            objects = list(filter(None, values))
            for key in dict.fromkeys(chain.from_iterable(objects)):
                self._member(key, f".{key}").add(list(map(dict.get, objects, repeat(key))))
        elif kinds & NUMBERS:
            self._add_numbers(values, has_integers=int in kinds)

    def _add_numbers(self, values: list[Any], has_integers: bool) -> None:
        if has_integers and (integers := [value for value in values if type(value) is int]):
            self._least, self._most = min(self._least, min(integers)), max(self._most, max(integers))
        if not self._is_decimal():
            self._has_unmeasured = True  # Counting digits is slow, and few columns turn out to need it.
            return
        for text in {f"{as_decimal(value):f}" for value in values if value is not None}:
            whole, _, fraction = text.partition(".")
            self._whole_digits = max(self._whole_digits, len(whole.lstrip("-0")))
            self._scale = max(self._scale, len(fraction.rstrip("0")))

    def _is_decimal(self) -> bool:
        limit = 2**53 if float in self._kinds else 2**63
        return Decimal in self._kinds or self._least < -limit or self._most >= limit

    def _member(self, key: str, step: str) -> "Shape":
        if key not in self._members:
            _count_key(self._keys, self._place + step)
            self._members[key] = Shape(self._place + step, keys=self._keys)
        return self._members[key]

    def needs_second_pass(self) -> bool:
        """Whether some numbers went by before it was known that their digits must be counted."""
        members = self._members.values()
        return (self._has_unmeasured and self._is_decimal()) or any(each.needs_second_pass() for each in members)

    def arrow_type(self) -> Any:
        if list in self._kinds:
            return pa.list_(self._members[""].arrow_type())
        if dict in self._kinds:
            if not self._members:
                raise self.refusal("holds only empty objects, which Parquet cannot store")
            return pa.struct({key: member.arrow_type() for key, member in self._members.items()})
        if self._is_decimal():
            if (digits := self._whole_digits + self._scale) > MAX_DECIMAL_DIGITS:
                raise self.refusal(f"needs {digits:,} digits, and a decimal has at most {MAX_DECIMAL_DIGITS}")
            return decimal_type(38 if digits <= 38 else MAX_DECIMAL_DIGITS, self._scale)
        return _SCALARS[float if float in self._kinds else next(iter(self._kinds))] if self._kinds else pa.null()

    def holds(self, values: list[Any], arrow_type: Any) -> bool:
        """Whether the values leave the type as it is. One that is out of range is left for Arrow to refuse."""
        if pa.types.is_decimal(arrow_type):
            return True
        if not pa.types.is_nested(arrow_type):
            return set(map(type, values)) <= {*self._kinds, _NULL, *([int] if float in self._kinds else [])}
        self.add(values)
        return bool(self.arrow_type() == arrow_type)

    def refusal(self, problem: str) -> UnwritableError:
        return UnwritableError(f"The column {self._place!r} {problem}. Declare it as a string in columns.")


class _Known(Shape):
    is_fixed = True

    def __init__(self, place: str, arrow_type: Any) -> None:
        super().__init__(place)
        self._type = arrow_type

    def arrow_type(self) -> Any:
        return self._type

    def holds(self, values: list[Any], arrow_type: Any) -> bool:
        return True


class _Dates(Shape):
    """A declared column of days or of times. Its values tell whether there are times, and whether those have a zone."""

    def __init__(self, place: str, declared: ColumnType) -> None:
        super().__init__(place)
        self._declared = declared
        self._are_zoned: set[bool] = set()
        self._has_nanoseconds = False

    def add(self, values: list[Any]) -> None:
        texts = set(filter(None, values))
        self._are_zoned |= {dates.zoned(text) is not None for text in texts if "T" in text}
        self._has_nanoseconds |= any(map(_NANOSECONDS.search, texts))

    def arrow_type(self) -> Any:
        if len(self._are_zoned) > 1:
            raise self.refusal("holds times with a zone and times without one")
        if not self._are_zoned and self._declared == "date":
            return pa.date32()
        return pa.timestamp("ns" if self._has_nanoseconds else "us", "UTC" if True in self._are_zoned else None)

    def holds(self, values: list[Any], arrow_type: Any) -> bool:
        return True  # Arrow refuses a text that its type cannot hold.


def shapes_of(columns: Declared, known: Mapping[str, Column]) -> dict[str, Shape]:
    """The shape of each column of one file."""
    keys = count(1)
    for name in (name for name, declared in columns.items() if not declared and name not in known):
        _count_key(keys, name)
    return {name: _shape_of(name, declared, known.get(name, Column()), keys) for name, declared in columns.items()}


def _count_key(keys: Iterator[int], place: str) -> None:
    if next(keys) > MAX_KEYS:
        raise LimitError(
            f"The records have more than {MAX_KEYS:,} distinct keys, such as {place!r}, and each would be a column in "
            "Parquet. If the keys are data, such as ids, turn their object into a list, or declare it as a string in "
            "columns."
        )


def _shape_of(name: str, declared: ColumnType | None, known: Column, keys: Iterator[int]) -> Shape:
    """What is known of a column before any of its values is seen. A declared `number` leaves a decimal as it is."""
    if declared and declared in TEMPORAL:
        return _Dates(name, declared)
    column = known if not declared or (declared, known.type) == ("number", "decimal") else declared_column(declared)
    arrow_type = arrow_type_of(column)
    return Shape(name, _NUMERIC.get(column.type), keys) if arrow_type is None else _Known(name, arrow_type)
