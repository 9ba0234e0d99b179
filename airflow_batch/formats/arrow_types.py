"""The mapping between a list's columns and Arrow's types, and Arrow arrays from JSON values."""

import re
from base64 import b64decode
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_batch import dates
from airflow_batch.columns import Column, LogicalType
from airflow_batch.values import NUMBERS, as_decimal, encode

MAX_DECIMAL_DIGITS = 76

_PRECISIONS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_LOGICAL_TYPES: list[tuple[Any, LogicalType]] = [
    (pa.types.is_integer, "integer"),
    (pa.types.is_floating, "number"),
    (pa.types.is_boolean, "boolean"),
    (pa.types.is_date, "date"),
    (pa.types.is_duration, "interval"),
    (pa.types.is_string, "string"),
    (pa.types.is_large_string, "string"),
    (pa.types.is_string_view, "string"),
    (pa.types.is_binary, "binary"),
    (pa.types.is_large_binary, "binary"),
    (pa.types.is_binary_view, "binary"),
    (pa.types.is_fixed_size_binary, "binary"),
    (pa.types.is_map, "json"),
    (lambda arrow_type: isinstance(arrow_type, pa.JsonType), "json"),
    (lambda arrow_type: isinstance(arrow_type, pa.UuidType), "uuid"),
]
# Parquet has no interval that can hold both months and microseconds, and few readers know its UUIDs.
_ARROW_TYPES = {
    "string": pa.string(),
    "interval": pa.string(),
    "uuid": pa.string(),
    "boolean": pa.bool_(),
    "date": pa.date32(),
    "binary": pa.binary(),
    "json": pa.json_(),
}


def column_of(arrow_type: Any) -> Column:
    """A struct or a list has no type here, so that a writer finds its shape again from the values."""
    if pa.types.is_dictionary(arrow_type):
        return column_of(arrow_type.value_type)
    if pa.types.is_decimal(arrow_type):
        return Column("decimal", arrow_type.precision, arrow_type.scale)
    if pa.types.is_timestamp(arrow_type):
        return Column("timestamptz" if arrow_type.tz else "timestamp", _PRECISIONS[arrow_type.unit])
    if pa.types.is_time(arrow_type):
        return Column("time", _PRECISIONS[arrow_type.unit])
    return Column(next((logical for matches, logical in _LOGICAL_TYPES if matches(arrow_type)), None))


def arrow_type_of(column: Column) -> Any:
    """None if only the values can tell, as for numbers of unknown length."""
    precision, scale = column.precision, column.scale
    unit = "ms" if precision == 3 else "ns" if (precision or 0) > 6 else "us"
    match column.type:
        case "timestamp" | "timestamptz":
            return pa.timestamp(unit, "UTC" if column.type == "timestamptz" else None)
        case "time":
            return pa.time32(unit) if unit == "ms" else pa.time64(unit)
        case "decimal" if precision and scale is not None and 0 <= scale <= precision <= MAX_DECIMAL_DIGITS:
            return decimal_type(precision, scale)
    return _ARROW_TYPES.get(column.type or "")


def decimal_type(precision: int, scale: int) -> Any:
    return (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)


def to_array(values: list[Any], arrow_type: Any) -> Any:
    """The array of JSON values. Raises `ValueError`, `TypeError` or `OverflowError` rather than change one."""
    if pa.types.is_decimal(arrow_type):
        return _decimals(values, arrow_type)
    if pa.types.is_time(arrow_type):
        moments = pc.binary_join_element_wise("1970-01-01T", pa.array(values, pa.string()), "")
        return moments.cast(pa.timestamp(arrow_type.unit)).cast(arrow_type)
    if pa.types.is_temporal(arrow_type):
        return _moments(values, arrow_type)
    if pa.types.is_binary(arrow_type):
        values = [value if value is None else b64decode(value, validate=True) for value in values]
    elif isinstance(arrow_type, pa.JsonType):
        return pa.array([value if value is None else encode(value) for value in values], pa.string()).cast(arrow_type)
    elif pa.types.is_nested(arrow_type) and "decimal" in str(arrow_type):
        values = [_with_decimals(value, arrow_type) for value in values]
    return pa.array(values, arrow_type)


def _moments(texts: list[str | None], arrow_type: Any) -> Any:
    try:
        return pa.array(texts, pa.string()).cast(arrow_type)
    except pa.ArrowInvalid:
        if not getattr(arrow_type, "tz", None):
            raise
    # Arrow does not read an offset that has seconds, as those before the standard zones do.
    in_utc = [f"{dates.instant(text)}Z" if text and dates.zoned(text) else text for text in texts]
    return pa.array(in_utc, pa.string()).cast(arrow_type)


def _decimals(values: list[Any], arrow_type: Any) -> Any:
    if not set(map(type, values)) <= {*NUMBERS, type(None)}:
        raise TypeError("it is not a number")
    joined = encode(values)[1:-1].decode()
    if "e" in joined:
        joined = ",".join("null" if value is None else f"{as_decimal(value):f}" for value in values)
    texts = pa.array(joined.split(",") if values else [], pa.string())
    whole, scale = arrow_type.precision - arrow_type.scale, arrow_type.scale
    # Arrow's own check overlooks a number that overflows on its way to the scale.
    may_overflow = (pc.max(pc.binary_length(texts)).as_py() or 0) + scale > 38
    if may_overflow and re.search(rf"\.\d{{{scale}}}0*[1-9]|,-?[1-9]\d{{{whole}}}", f",{joined}"):
        raise ValueError("it has too many digits")
    return (pc.if_else(pc.equal(texts, "null"), None, texts) if "null" in joined else texts).cast(arrow_type)


def _with_decimals(value: Any, arrow_type: Any) -> Any:
    """Arrow takes no floats for the decimals within a list or a struct."""
    if type(value) is list:
        return [_with_decimals(member, arrow_type.value_type) for member in value]
    if type(value) is dict:
        return {key: _with_decimals(member, arrow_type.field(key).type) for key, member in value.items()}
    return as_decimal(value) if value is not None and pa.types.is_decimal(arrow_type) else value
