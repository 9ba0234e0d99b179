"""The values of Arrow arrays whose types `lists.arrays` leaves to Python."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
import pyarrow as pa

from airflow_batch.formats import foreign
from airflow_batch.formats.cells import with_further_digits
from airflow_batch.formats.json_checks import hidden_flaw, outline
from airflow_batch.values import decode

_EPOCH = datetime(1970, 1, 1)

Convert = Callable[[Any], Any]


def python_values(array: Any) -> list[Any]:
    """What `foreign.to_json` takes. Raises `ValueError`, `OverflowError` or `KeyError` if a value has no such form."""
    plain_type, convert = _plain(array.type)
    values: list[Any] = (array.cast(plain_type) if convert else array).to_pylist(maps_as_pydicts="strict")
    return [value if value is None else convert(value) for value in values] if convert else values


def _plain(kind: Any) -> tuple[Any, Convert | None]:
    """For a type whose values Arrow would not give exactly: the type to cast it to, and what converts those values."""
    if pa.types.is_float32(kind):
        return pa.string(), float  # By way of its shortest text, or 0.1 would be 0.10000000149.
    if isinstance(kind, pa.JsonType):
        return kind.storage_type, _decoded
    if getattr(kind, "unit", None) == "ns":
        return pa.int64(), nanosecond_converter(kind)
    if pa.types.is_struct(kind):
        plain = {field.name: _plain(field.type) for field in kind}
        if converters := {name: convert for name, (_, convert) in plain.items() if convert}:
            return (
                pa.struct({name: member for name, (member, _) in plain.items()}),
                lambda value: value | {name: _unless_null(each, value[name]) for name, each in converters.items()},
            )
    elif pa.types.is_map(kind):
        (key_type, of_key), (item_type, of_item) = _plain(kind.key_type), _plain(kind.item_type)
        if of_key or of_item:
            return (
                pa.map_(key_type, item_type),
                lambda value: {_unless_null(of_key, key): _unless_null(of_item, item) for key, item in value.items()},
            )
    elif pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        member_type, of_member = _plain(kind.value_type)
        if of_member:
            return pa.large_list(member_type), lambda value: [_unless_null(of_member, member) for member in value]
    return kind, None


def _unless_null(convert: Convert | None, value: Any) -> Any:
    return value if value is None or convert is None else convert(value)


def _decoded(text: str) -> Any:
    line = text.encode().replace(b"\n", b" ") + b"\n"
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        raise ValueError("its text is not valid JSON") from None
    if flaw := hidden_flaw(line, outline(line)):
        raise ValueError(f"its JSON {flaw}")
    return decode(line)


def nanosecond_converter(kind: Any) -> Callable[[int], str]:
    """What spells a count of nanoseconds. Arrow would need pandas for that, as Python's times end at microseconds."""
    zone = pa.scalar(0, pa.timestamp("us", kind.tz)).as_py().tzinfo if getattr(kind, "tz", None) else None

    def spell(count: int) -> str:
        if pa.types.is_duration(kind):
            return foreign.interval(0, *(part if count >= 0 else -part for part in divmod(abs(count), 86_400 * 10**9)))
        microseconds, rest = divmod(count, 1000)
        moment = _EPOCH + timedelta(microseconds=microseconds)
        if zone:
            moment = moment.replace(tzinfo=UTC).astimezone(zone)
        value = moment.time() if pa.types.is_time(kind) else moment
        return with_further_digits(value, f"{rest:03}") if rest else value.isoformat()

    return spell
