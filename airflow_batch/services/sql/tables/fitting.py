"""Converts values for a table's column. Databases round and cut without a word, so what would not fit is refused here.

A quick look at a whole block passes most values as they are. Only a block with a doubtful one is taken value by value.
"""

import math
import re
import struct
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, time
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from functools import partial
from types import NoneType
from typing import Any, Literal, NamedTuple

import msgspec

from airflow_batch import dates
from airflow_batch.columns import LogicalType
from airflow_batch.services.sql.statement import array_literal, scalar
from airflow_batch.values import (
    MAX_DIGITS,
    NUMBERS,
    as_decimal,
    decode,
    encode,
    may_have_long_numbers,
    preview,
    to_text,
)

Kind = Literal[
    "text",
    "integer",
    "decimal",
    "double",
    "single",
    "boolean",
    "uuid",
    "date",
    "time",
    "timestamp",
    "timestamptz",
    "binary",
    "json",
    "array",
    "sqlite_number",
    "other",
]

_DAY, _ZONE = r"\d{4}-\d\d-\d\d", r"(?:Z|[-+]\d\d:\d\d)"
_ENDLESS = ("infinity", "-infinity")
_NUMERAL = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*", re.ASCII)


@dataclass(frozen=True)
class TableColumn:
    name: str
    kind: Kind
    limit: int | None = None
    """The characters of a text, or the digits after the point of a decimal or after the second of a time."""
    member: "TableColumn | None" = None
    """What an array holds."""
    is_required: bool = False
    """It is NOT NULL and has no default."""
    is_generated: bool = False
    """The database computes it, and takes no value for it."""
    is_identity: bool = False
    """It is GENERATED ALWAYS AS IDENTITY, so it takes a value in a new row only."""
    can_widen: bool = False
    """A load made it for whole numbers, and may change it to hold decimals."""
    tick: Fraction | None = None
    """The seconds between two times that it can hold, where that is no power of ten."""


class MisfitError(Exception):
    def __init__(self, value: Any, problem: str) -> None:
        super().__init__(f"{preview(value, 60)} {problem}")


class FractionError(MisfitError):
    """A number that is not whole has met a column of whole numbers."""


class Fitter(NamedTuple):
    passes: Callable[[list[Any]], bool]
    """Whether all these values can surely go as they are."""
    fit: Callable[[Any], Any]
    """Converts one value that is not null, or raises `MisfitError`."""


def fitter(column: TableColumn, source: LogicalType | None) -> Fitter:
    """`source` is the values' type, where that is known."""
    plain = _fitter(column, source)
    if source != "string" or column.kind in ("text", "binary", "other"):
        return plain
    # A CSV file has no other way to say that a number or a date is missing.
    return Fitter(
        lambda values: "" not in values and plain.passes(values), lambda text: None if text == "" else plain.fit(text)
    )


def _fitter(column: TableColumn, source: LogicalType | None) -> Fitter:
    limit = column.limit
    match column.kind:
        case "text":
            return Fitter(partial(_are_texts, limit), partial(_text, limit))
        case "integer":
            return Fitter(_are_numbers_without(rb"[.eE[{].", {int}), _integer)
        case "decimal" if limit is not None:
            too_long = rb"\.\d{%d}\d*[1-9]|[eE[{]." % limit if limit >= 0 else rb"\d"
            return Fitter(_are_numbers_without(too_long, {int} if limit >= 0 else set()), partial(_decimal, limit))
        case "double":
            return Fitter(_are_doubles, _double)
        case "single":
            return Fitter(_never, _single)
        case "sqlite_number":
            return Fitter(lambda values: _are_doubles(values) or _are_short_texts(values), _sqlite_number)
        case "date":
            return Fitter(_all_match(_DAY), _date)
        case "time":
            return Fitter(_all_match(pattern := rf"-?\d?{_clock(limit)}"), partial(_time, re.compile(pattern), limit))
        case "timestamp" if column.tick:
            return Fitter(_never, partial(_on_a_tick, column.tick))
        case "timestamp" | "timestamptz":
            zone = f"{_ZONE}?" if column.kind == "timestamptz" else ""
            return Fitter(_all_match(f"{_DAY}(?:[T ]{_clock(limit)}{zone})?"), partial(_timestamp, limit, bool(zone)))
        case "binary":
            return Fitter(_never, _binary)
        case "json":
            return Fitter(_never, _json if source == "json" else _json_unless_written)
        case "array" if column.member:
            return Fitter(_never, partial(_array, fitter(column.member, "json").fit, column.member.kind != "json"))
    if source == "binary":
        return Fitter(_never, _binary)
    return Fitter(lambda values: set(map(type, values)).isdisjoint({dict, list}), scalar)


def _never(values: list[Any]) -> bool:
    return False


def _are_only(kinds: set[type], values: list[Any]) -> bool:
    return set(map(type, values)) - {NoneType} <= kinds


def _are_texts(length: int | None, values: list[Any]) -> bool:
    return _are_only({str}, values) and (length is None or max(map(len, filter(None, values)), default=0) <= length)


def _are_short_texts(values: list[Any]) -> bool:
    return _are_texts(15, values)


def _are_doubles(values: list[Any]) -> bool:
    return _are_only({float}, values) or (_are_only({int, float}, values) and not may_have_long_numbers(encode(values)))


def _are_numbers_without(doubtful: bytes, exact: set[type]) -> Callable[[list[Any]], bool]:
    search = re.compile(doubtful).search
    return lambda values: _are_only(exact, values) or not search(encode(values), 1)


def _all_match(pattern: str) -> Callable[[list[Any]], bool]:
    lines = re.compile(f"(?:{pattern}\n)*+", re.ASCII)

    def passes(values: list[Any]) -> bool:
        return (
            _are_only({str}, values)
            and "" not in values
            and bool(lines.fullmatch("\n".join([*filter(None, values), ""])))
        )

    return passes


def _clock(digits: int | None) -> str:
    return rf"\d?\d:\d\d(?::\d\d(?:\.\d{{0,{6 if digits is None else digits}}}0*)?)?"


def _text(length: int | None, value: Any) -> str:
    if length is not None and len(to_text(value)) > length:
        raise MisfitError(value, f"is longer than the column's {length} characters")
    return to_text(value)


def _number(value: Any) -> Decimal:
    if type(value) in NUMBERS or type(value) is bool:
        return as_decimal(value)
    with suppress(InvalidOperation):
        if type(value) is str and _NUMERAL.fullmatch(value) and abs((number := Decimal(value)).adjusted()) < MAX_DIGITS:
            return number
    raise MisfitError(value, "is not a number")


def _has_more_places(number: Decimal, places: int) -> bool:
    _, digits, exponent = number.as_tuple()
    return (excess := -int(exponent) - places) > 0 and any(digits[-excess:])


def _integer(value: Any) -> int:
    if _has_more_places(number := _number(value), 0):
        raise FractionError(value, "is not a whole number. If it is right, alter the column to a decimal type")
    return int(number)


def _decimal(places: int, value: Any) -> Decimal:
    if _has_more_places(number := _number(value), places):
        raise MisfitError(value, f"would be rounded, since the column keeps {places} digits after the point")
    return number


def fits_double(number: Decimal) -> bool:
    return math.isfinite(rounded := float(number)) and number in (as_decimal(rounded), Decimal(rounded))


def _double(value: Any) -> float:
    if not fits_double(number := _number(value)):
        raise MisfitError(value, "would be rounded, since the column holds floating-point numbers")
    return float(number)


def _single(value: Any) -> float:
    number = _double(value)
    with suppress(OverflowError):
        [rounded] = struct.unpack("<f", struct.pack("<f", number))
        if rounded == number or any(float(f"{rounded:.{digits}g}") == number for digits in range(6, 10)):
            return number
    raise MisfitError(value, "would be rounded, since the column holds floating-point numbers of about 7 digits")


def _sqlite_number(value: Any) -> Any:
    """Such a column takes any value, but makes an integer or a float of whatever reads as a number."""
    if type(value) not in NUMBERS and not (type(value) is str and _NUMERAL.fullmatch(value)):
        return scalar(value)
    number = _number(value)
    return int(number) if -(2**63) <= number < 2**63 and not _has_more_places(number, 0) else _double(value)


def _moment(value: Any, digits: int) -> datetime:
    try:
        moment = dates.read_iso(text := to_text(value))
    except ValueError:
        raise MisfitError(value, "is not a date or a time in ISO 8601, such as 2026-01-31T09:30:00Z") from None
    if re.search(rf"[.,]\d{{{digits}}}\d*[1-9]", text):
        raise MisfitError(value, f"would be rounded, since the column keeps {digits} digits after the second")
    return moment if isinstance(moment, datetime) else datetime.combine(moment, time())


def _date(value: Any) -> Any:
    if value in _ENDLESS:
        return value
    if (moment := _moment(value, 6)).time() != time() or moment.utcoffset():
        raise MisfitError(value, "has a time of day, and the column holds dates")
    return moment.date().isoformat()


def _time(pattern: re.Pattern[str], digits: int | None, value: Any) -> Any:
    if not (type(value) is str and pattern.fullmatch(value)):
        most = 6 if digits is None else digits
        raise MisfitError(
            value, f"is not a time of day without a zone, and with at most {most} digits after the second"
        )
    return value


def _timestamp(digits: int | None, has_zone: bool, value: Any) -> Any:
    if value in _ENDLESS:
        return value
    moment = _moment(value, 6 if digits is None else digits)
    if moment.tzinfo and not has_zone:  # The database would drop the zone, and so shift the instant.
        try:
            moment = moment.astimezone(UTC).replace(tzinfo=None)
        except OverflowError:
            raise MisfitError(value, "is out of range in UTC") from None
    return moment.isoformat()


def _on_a_tick(tick: Fraction, value: Any) -> Any:
    """Such a column shows a time to the millisecond, so a value fits if it is how some tick is shown."""
    moment = _moment(fitted := _timestamp(3, False, value), 3)
    seconds = moment.second + Fraction(moment.microsecond, 10**6)
    if round(round(seconds / tick) * tick, 3) != seconds:
        raise MisfitError(value, f"would be rounded, since the column keeps times in steps of {tick} s")
    return fitted


def _binary(value: Any) -> bytes:
    with suppress(ValueError):
        if type(value) is str:
            return b64decode(value, validate=True)
    raise MisfitError(value, "is not base64, which is how records hold bytes")


def _json(value: Any) -> str:
    return encode(value).decode()


def _json_unless_written(value: Any) -> str:
    """A CSV file or SQLite can only give an object or a list as its JSON text."""
    with suppress(msgspec.DecodeError, RecursionError):
        if type(value) is str and isinstance(decode(value), dict | list):
            return value
    return _json(value)


def _array(fit: Callable[[Any], Any], nests: bool, value: Any) -> Any:
    def fitted(member: Any) -> Any:
        if nests and type(member) is list:
            return list(map(fitted, member))
        member = member if member is None else fit(member)
        return rf"\x{member.hex()}" if type(member) is bytes else member

    return array_literal(list(map(fitted, value)), nests=True) if type(value) is list else scalar(value)
