"""Functions of dates and times, which are ISO 8601 text. One without an offset is in UTC."""

from calendar import monthrange
from datetime import UTC, date, datetime, timedelta
from functools import cache, lru_cache
from zoneinfo import ZoneInfo, available_timezones

from airflow_batch.dates import formatted, read_formatted, read_iso
from airflow_batch.durations import seconds
from airflow_batch.errors import did_you_mean
from airflow_batch.expressions.errors import InvalidValueError, described
from airflow_batch.expressions.functions.declaration import declare, function, whole_number
from airflow_batch.values import Number

declare(
    "now() -> string",
    "The time in UTC, to the second, such as `2026-01-31T09:30:00Z`. A loop without calls may read it once for some "
    "hundreds of records. For one time per run, use `run.started_at`.",
    ("now() > '2025'", True),
)


def _read(text: str, name: str) -> date:
    try:
        return read_iso(text)
    except ValueError:
        raise InvalidValueError(
            f"{name}(): {described(text)} is not an ISO 8601 date or time. parse_date() reads other spellings."
        ) from None


def _zoned(moment: date) -> datetime:
    if not isinstance(moment, datetime):
        return datetime(moment.year, moment.month, moment.day, tzinfo=UTC)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _write(moment: date) -> str:
    return moment.isoformat().replace("+00:00", "Z")


def _in_utc(moment: date) -> date:
    return _zoned(moment).astimezone(UTC) if isinstance(moment, datetime) else moment


@function(
    "parse_date(text: string, format: string) -> string",
    ("parse_date('31.01.2026', '%d.%m.%Y')", "2026-01-31"),
    ("parse_date('31.01.2026 09:30 +0100', '%d.%m.%Y %H:%M %z')", "2026-01-31T08:30:00Z"),
    ("parse_date('1769851800', '%s')", "2026-01-31T09:30:00Z"),
)
def parse_date(text: str, spelling: str) -> str:
    """Reads a text in a strftime format. The result is a time in UTC, or a date if the format has no time of day."""
    try:
        return _write(_in_utc(read_formatted(text, spelling)))
    except (ValueError, OverflowError) as error:
        raise InvalidValueError(f"parse_date() cannot read {described(text)}: {error!s:.300}.") from None


@function(
    "format_date(time: string, format: string) -> string",
    ("format_date('2026-01-31T09:30:00Z', '%d/%m %H')", "31/01 09"),
)
def format_date(text: str, spelling: str) -> str:
    """Writes a date or a time in a strftime format, at its own offset. `%s` is the seconds since 1970."""
    try:
        return formatted(_zoned(_read(text, "format_date")), spelling)
    except ValueError as error:
        raise InvalidValueError(f"format_date() cannot use {described(spelling)}: {error}.") from None


@function(
    "date_add(time: string, duration: string | number) -> string",
    ("date_add('2026-01-31T23:00:00Z', '2h')", "2026-02-01T01:00:00Z"),
    ("date_add('2026-03-01', '-1d')", "2026-02-28"),
)
def date_add(text: str, duration: str | Number) -> str:
    """The time, in UTC, after a duration: seconds, or text such as `15m` or `-7d`. A date plus whole days is a date."""
    try:
        length = seconds(duration if isinstance(duration, str) else float(duration))
        start = _read(text, "date_add")
        return _write(_in_utc((_zoned(start) if length % 86400 else start) + timedelta(seconds=length)))
    except (ValueError, OverflowError) as error:
        raise InvalidValueError(f"date_add() cannot add {described(duration)} to {text}: {error}.") from None


@function(
    "date_diff(later: string, earlier: string) -> number", ("date_diff('2026-01-01T00:01:00Z', '2026-01-01')", 60)
)
def date_diff(later: str, earlier: str) -> float:
    """The seconds from the earlier time to the later."""
    length = (_zoned(_read(later, "date_diff")) - _zoned(_read(earlier, "date_diff"))).total_seconds()
    return length if length % 1 else int(length)


@function(
    "add_months(time: string, months: number) -> string",
    ("add_months('2026-01-31', 1)", "2026-02-28"),
    ("add_months('2026-03-15T09:30:00+01:00', -12)", "2025-03-15T09:30:00+01:00"),
)
def add_months(text: str, months: Number) -> str:
    """The same day and time so many months later, at the same offset. A day that the month lacks becomes its last."""
    start, count = _read(text, "add_months"), whole_number(months, "add_months(): months", -120_000, 120_000)
    year, month = divmod(start.year * 12 + start.month - 1 + count, 12)
    try:
        moment = start.replace(year, month + 1, min(start.day, monthrange(year, month + 1)[1]))
    except ValueError as error:
        raise InvalidValueError(f"add_months() cannot add {count} months to {text}: {error}.") from None
    return _write(_zoned(moment) if isinstance(moment, datetime) else moment)


@function(
    "to_zone(time: string, zone: string) -> string",
    ("to_zone('2026-07-01T22:30:00Z', 'Europe/Berlin')", "2026-07-02T00:30:00+02:00"),
)
def to_zone(text: str, name: str) -> str:
    """The same instant as the clocks of an IANA time zone show it, with their offset."""
    try:
        return _write(_zoned(_read(text, "to_zone")).astimezone(_zone(name)))
    except OverflowError as error:
        raise InvalidValueError(f"to_zone() cannot convert {text}: {error}.") from None


@lru_cache(maxsize=1024)
def _zone(name: str) -> ZoneInfo:
    # Asking for the names first keeps out whatever else the machine has in its folder of zones.
    if name not in (names := _zone_names()):
        suggestion = did_you_mean(name[:100], names) or "Give a name such as 'Europe/Berlin'."
        raise InvalidValueError(f"to_zone(): {described(name)} is not a time zone. {suggestion}")
    return ZoneInfo(name)


@cache
def _zone_names() -> set[str]:
    return available_timezones() - {"localtime"}
