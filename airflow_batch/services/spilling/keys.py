"""Values as columns whose plain order and equality are those that expressions give the values."""

import re
import sys
from decimal import Decimal
from hashlib import blake2b
from typing import Any

import msgspec

from airflow_batch.expressions.errors import InvalidTypeError, described
from airflow_batch.expressions.ordering import sort_keys
from airflow_batch.services.spilling.queries import Key, split_lines
from airflow_batch.values import Encoder, LazyList, Number, as_decimal, kind_of

NULL = b"null"
"""The canonical form of null."""

_LONGEST_CANONICAL = 64
_NO_SPELLINGS = frozenset({str, int, bool, type(None)})
_OTHER_SPELLING = re.compile(rb"(?:\.\d*0|\de[-+]?\d+)(?:[,\]}\n]|\Z)")
"""Finds a number such as 2.0 or 1e22, which an equal number may spell otherwise."""
_EXACT_INTEGERS = 2**53
_AT_FLOAT = b"\2"
_INVERTED = bytes(range(255, -1, -1))


def _held(items: LazyList) -> list[Any]:
    return items.held("Comparing lists")


_encoder = Encoder(_held, order="sorted")


def canonical(values: list[Any]) -> list[bytes]:
    """Short bytes for each value, which two values share if, and only if, they are equal. None has a line break."""
    forms = split_lines(lines := _encoder.encode_lines(values))
    if not set(map(type, values)) <= _NO_SPELLINGS and _OTHER_SPELLING.search(lines):
        forms = [
            _encoder.encode(_normalized(value)) if _OTHER_SPELLING.search(form) else form
            for value, form in zip(values, forms, strict=True)
        ]
    if max(map(len, forms), default=0) > _LONGEST_CANONICAL:
        return [form if len(form) <= _LONGEST_CANONICAL else _digest(form) for form in forms]
    return forms


def _digest(form: bytes) -> bytes:
    return b"#" + blake2b(form, digest_size=16).hexdigest().encode()


def _normalized(value: Any) -> Any:
    kind = type(value)
    if kind in _NO_SPELLINGS:
        return value
    if kind is float or kind is Decimal:
        if value == int(value):
            return int(value)
        return value if kind is float else msgspec.Raw(f"{value:f}".rstrip("0"))
    if kind is dict:
        return {name: _normalized(member) for name, member in value.items()}
    return list(map(_normalized, value))


class Order:
    """Turns one expression's values into two columns, a block at a time, and sees that they can all be compared.

    A number is its nearest float, and then bytes that tell it from others with that float. All else is bytes alone.
    """

    def __init__(self, name: str, descending: bool = False) -> None:
        self.keys = [Key("float64", descending), Key("binary", descending)]
        self._name, self._descending = name, descending
        self._first: Any = None
        """The first value that was not null."""
        self._parts: list[Order] = []

    def columns(self, values: list[Any]) -> list[list[Any] | None]:
        kinds = set(map(type, values))
        present = [value for value in values if value is not None] if type(None) in kinds else values
        if not present:
            return [None, None]
        self._check(present, kinds - {type(None)})
        columns: list[list[Any] | None]
        if str in kinds:
            columns = [None, sort_keys(present, self._name)]
        elif bool in kinds:
            columns = [list(map(float, present)), None]
        elif kind_of(present[0]) == "array":
            columns = [None, self._packed(present)]
        elif Decimal not in kinds and (int not in kinds or max(max(present), -min(present)) <= _EXACT_INTEGERS):
            columns = [present, [_AT_FLOAT] * len(present)]
        else:
            columns = [list(column) for column in zip(*map(_float_and_rest, present), strict=True)]
        return columns if present is values else [column and _with_nulls(column, values) for column in columns]

    def _check(self, present: list[Any], kinds: set[type]) -> None:
        if self._first is None:
            if type(present[0]) is dict:
                raise InvalidTypeError(f"{self._name} cannot order by {described(present[0])}. Name a field of it.")
            self._first = present[0]
        if kinds != {type(self._first)}:
            for value in dict(zip(map(type, present), present, strict=True)).values():
                if kind_of(value) != kind_of(self._first):
                    raise self._mismatch(value, "to_number() converts text, and to_string() makes it.")

    def _mismatch(self, value: Any, advice: str) -> InvalidTypeError:
        return InvalidTypeError(
            f"{self._name} cannot compare {described(self._first)} with {described(value)}. {advice}"
        )

    def _packed(self, values: list[Any]) -> list[bytes]:
        """Bytes in the order of the values, of which none is the start of another, so that they can be joined."""
        if kind_of(self._first) != "array":
            if type(self._first) is str:
                return [text.encode().replace(b"\0", b"\0\xff") + b"\0\0" for text in sort_keys(values, self._name)]
            return list(map(_number_bytes, values))
        if odd := [value for value in values if len(value) != len(self._first)]:
            raise self._mismatch(odd[0], "Lists that are keys must have one length.")
        self._parts = self._parts or [Order(self._name, self._descending) for _ in self._first]
        columns = [part._marked(list(each)) for part, each in zip(self._parts, zip(*values, strict=True), strict=True)]
        return list(map(b"".join, zip(*columns, strict=True))) if columns else [b""] * len(values)

    def _marked(self, values: list[Any]) -> list[bytes]:
        """`_packed`, for the values at one place in lists, where a null comes last too."""
        null = b"\0" if self._descending else b"\2"
        if present := [value for value in values if value is not None]:
            self._check(present, set(map(type, present)))
        packed = iter(self._packed(present) if present else ())
        return [null if value is None else b"\1" + next(packed) for value in values]


def _with_nulls(column: list[Any], values: list[Any]) -> list[Any]:
    rest = iter(column)
    return [None if value is None else next(rest) for value in values]


def _float_and_rest(number: Number) -> tuple[float, bytes]:
    exact = as_decimal(number)
    nearest = max(min(float(exact), sys.float_info.max), -sys.float_info.max)
    if exact == (written := as_decimal(nearest)):
        return nearest, _AT_FLOAT
    return nearest, (b"\1" if exact < written else b"\3") + _number_bytes(exact)


def _number_bytes(number: Number) -> bytes:
    """The sign, the place of the first digit, and the digits. Inverting them reverses the order of negative numbers."""
    if not (exact := as_decimal(number)):
        return b"\2"
    digits = bytes(exact.as_tuple().digits).rstrip(b"\0").hex().encode()[1::2]
    magnitude = (exact.adjusted() + 2**15).to_bytes(2) + digits + b"\0"
    return b"\3" + magnitude if exact > 0 else b"\1" + magnitude.translate(_INVERTED)
