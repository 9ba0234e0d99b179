"""Checks when a pipeline runs, without Airflow."""

from datetime import UTC, datetime, tzinfo

from airflow_batch.errors import did_you_mean
from airflow_batch.pipeline.problems import Problems
from airflow_batch.pipeline.spec import Every, PipelineSpec

PRESETS = ("@once", "@continuous", "@hourly", "@daily", "@weekly", "@monthly", "@quarterly", "@yearly")


def check_schedule(spec: PipelineSpec, invalid: set[str], problems: Problems) -> None:
    if isinstance(spec.schedule, str) and spec.schedule not in PRESETS:
        _check_cron(spec.schedule, problems)
    if isinstance(spec.schedule, Every) and spec.schedule.every < 1:
        problems.add(("schedule", "every"), "Runs must be at least a second apart.")
    zone = _zone(spec.timezone, problems)
    start = _moment("start_date", spec.start_date, zone, problems)
    end = _moment("end_date", spec.end_date, zone, problems)
    if start and end and end < start:
        problems.add(("end_date",), "The end_date is before the start_date.")
    if spec.catchup and spec.start_date is None and "start_date" not in invalid:
        problems.add(("catchup",), "Catching up needs a date to start from.", "Give a start_date.")


def in_zone(moment: str | None, zone: str) -> str | None:
    """A time in ISO 8601, written with the offset that the zone then had, so that its date is the local one."""
    if moment is None or zone == "UTC":
        return moment
    from zoneinfo import ZoneInfo

    return datetime.fromisoformat(moment).astimezone(ZoneInfo(zone)).isoformat().replace("+00:00", "Z")


def _check_cron(text: str, problems: Problems) -> None:
    if len(text.split()) == 1 and not text.strip()[0].isdigit():
        problems.unknown(("schedule",), "preset", text, PRESETS)
        return
    from croniter import croniter

    try:
        croniter(text).get_next()  # Valid fields may still never meet, as on 30 February.
    except ValueError as error:
        suggestion = 'Write minute, hour, day, month and weekday, as in "30 6 * * 1-5", or {"every": "15m"}.'
        problems.add(("schedule",), f"{text!r} is not a cron schedule: {str(error).rstrip('.')}.", suggestion)


def _zone(name: str, problems: Problems) -> tzinfo:
    if name == "UTC":
        return UTC
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        suggestion = did_you_mean(name, zoneinfo.available_timezones()) or 'Use a name such as "Europe/Paris".'
        problems.add(("timezone",), f"Unknown time zone {name!r}.", suggestion)
        return UTC


def _moment(key: str, text: str | None, zone: tzinfo, problems: Problems) -> datetime | None:
    if text is None:
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        problems.add((key,), f"{text!r} is not an ISO 8601 date.", 'Write it like "2026-01-31" or "2026-01-31T06:00".')
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=zone)
