"""JSON values from what databases, Parquet files and spreadsheets hold, and from what Python code returns."""

from base64 import b64encode
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from enum import Enum
from functools import cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from airflow_batch.errors import LimitError
from airflow_batch.values import MAX_NESTING, TOO_DEEP, NotJSONError, copy_json, to_text


def to_json(value: Any, depth: int = MAX_NESTING) -> Any:
    """The JSON value that loses nothing of `value`. Raises `NotJSONError` if there is none, as for NaN."""
    kind: type = type(value)
    if kind is int or kind is bool or value is None:
        return value
    if convert := _converter(kind):
        return convert(value)
    if depth == 0:
        raise LimitError(f"The value {TOO_DEEP}.")
    if isinstance(value, Mapping):
        return {to_text(to_json(key)): to_json(member, depth - 1) for key, member in value.items()}
    return [to_json(member, depth - 1) for member in value]


def returned_json(value: Any) -> Any:
    """A private copy of what a handler has returned, which may hold dates, UUIDs, dataclasses and pydantic models.

    Unlike `to_json`, it refuses a set, bytes or a key that is no string, for which the handler should choose a form.
    """
    try:
        return copy_json(value)
    except NotJSONError:
        return copy_json(unpacked(value))


def unpacked(value: Any, depth: int = MAX_NESTING) -> Any:
    """`value` with its dataclasses and models as objects, and its dates, durations and UUIDs as text."""
    if depth == 0:
        raise LimitError(f"The value {TOO_DEEP}.")
    if isinstance(value, Enum):
        value = value.value
    elif isinstance(value, BaseModel):
        value = value.model_dump()
    elif is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        return {key: unpacked(member, depth - 1) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [unpacked(member, depth - 1) for member in value]
    return to_json(value) if isinstance(value, date | time | timedelta | UUID) else value


def interval(months: int, days: int, nanoseconds: int) -> str:
    """An ISO 8601 duration. Each part has its own sign, as in `PT-1H-30M`, as PostgreSQL has it."""
    month_sign, clock_sign = ("-" if amount < 0 else "" for amount in (months, nanoseconds))
    years, months = divmod(abs(months), 12)
    seconds, fraction = divmod(abs(nanoseconds), 10**9)
    hours, seconds = divmod(seconds, 3600)
    rest = f"{seconds % 60}.{fraction:09}".rstrip("0").rstrip(".")
    calendar = _parts(month_sign, Y=years, M=months) + _parts("", D=days)
    clock = _parts(clock_sign, H=hours, M=seconds // 60, S=rest)
    return f"P{calendar}" if calendar and not clock else f"P{calendar}T{clock or '0S'}"


def _parts(sign: str, **amounts: int | str) -> str:
    return "".join(f"{sign}{amount}{unit}" for unit, amount in amounts.items() if str(amount) != "0")


def _duration(value: timedelta) -> str:
    length, sign = abs(value), -1 if value.days < 0 else 1
    return interval(0, sign * length.days, sign * (length.seconds * 10**6 + length.microseconds) * 1000)


_CONVERTERS: list[tuple[Any, Callable[[Any], Any] | None]] = [
    (date | time, lambda value: value.isoformat()),
    (bytes | bytearray | memoryview, lambda value: b64encode(value).decode()),
    (timedelta, _duration),
    (UUID | IPv4Address | IPv6Address | IPv4Network | IPv6Network, str),
    (set | frozenset, lambda value: sorted(map(to_json, value), key=to_text)),
    (Mapping | list | tuple, None),
]


@cache
def _converter(kind: type) -> Callable[[Any], Any] | None:
    """What converts a value of this type, or None for a container."""
    if kind.__name__ == "MonthDayNano":  # Arrow's interval, which is known by name so that pyarrow need not be loaded.
        return lambda value: interval(*value)
    return next((convert for base, convert in _CONVERTERS if issubclass(kind, base)), copy_json)
