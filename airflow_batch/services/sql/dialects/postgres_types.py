"""PostgreSQL's types, by the numbers under which a result names them."""

import re
from decimal import Decimal
from typing import Any

from airflow_batch.columns import Column, LogicalType
from airflow_batch.formats.foreign import interval

BOOLEAN, BYTEA, JSON, JSONB, NUMERIC, UUID = 16, 17, 114, 3802, 1700, 2950
DATE, TIME, TIMESTAMP, TIMESTAMPTZ, INTERVAL, INTERVAL_ARRAY = 1082, 1083, 1114, 1184, 1186, 1187
INTEGERS, FLOATS, TEXTS = (20, 21, 23, 26), (700, 701), (18, 19, 25, 1042, 1043)

_TYPES: dict[int, LogicalType] = {
    BOOLEAN: "boolean",
    BYTEA: "binary",
    JSON: "json",
    JSONB: "json",
    NUMERIC: "decimal",
    UUID: "uuid",
    DATE: "date",
    TIME: "time",
    TIMESTAMP: "timestamp",
    TIMESTAMPTZ: "timestamptz",
    INTERVAL: "interval",
    **dict.fromkeys(INTEGERS, "integer"),
    **dict.fromkeys(FLOATS, "number"),
    **dict.fromkeys(TEXTS, "string"),
}
_INTERVAL = re.compile(
    r"(?:([-+]?\d+) years? ?)?(?:([-+]?\d+) mons? ?)?(?:([-+]?\d+) days? ?)?(?:([-+]?)(\d+):(\d+):([\d.]+))?"
)


def column_of(description: Any) -> Column:
    """What a member of a cursor's `description` says."""
    if description.type_code == NUMERIC and description.precision and description.precision <= 1000:
        precision, scale = description.precision, description.scale or 0
        if 0 <= scale <= precision:
            return Column("decimal", precision, scale)
    return Column(_TYPES.get(description.type_code))


def read_interval(text: str) -> str:
    """The drivers make a `timedelta` of an interval, in which a month is 30 days."""
    if not (match := _INTERVAL.fullmatch(text)):
        return text  # It is infinite, or the server's IntervalStyle is not the default.
    years, months, days, sign, hours, minutes, seconds = match.groups("0")
    nanoseconds = (int(hours) * 60 + int(minutes)) * 60 * 10**9 + int(Decimal(seconds).scaleb(9))
    return interval(12 * int(years) + int(months), int(days), -nanoseconds if sign == "-" else nanoseconds)
