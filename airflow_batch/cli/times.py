"""What `--logical-date` and `--event` stand for."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from airflow_batch.engine.state.manifest import AssetEvent, Schedule
from airflow_batch.pipeline import InvalidInputError, Pipeline
from airflow_batch.pipeline.spec import Every

_PRESETS_AS_CRON = {"@quarterly": "0 0 1 */3 *"}
"""Those that Airflow knows and croniter does not."""


def schedule_at(logical_date: str | None, pipeline: Pipeline, events: Sequence[Any] = ()) -> Schedule:
    """The dates and events of a run on the command line.

    As for a scheduled run, the data interval starts at the logical date, and ends where the next run's would start.
    """
    started_by = tuple(map(_event, events))
    if logical_date is None:
        return Schedule(events=started_by)
    zone = UTC if pipeline.spec.timezone == "UTC" else ZoneInfo(pipeline.spec.timezone)
    try:
        start = datetime.fromisoformat(logical_date)
        start = (start if start.tzinfo else start.replace(tzinfo=zone)).astimezone(zone)
        first, last = (f"{each.astimezone(UTC).isoformat()[:-6]}Z" for each in (start, _end(start, pipeline)))
    except (ValueError, OverflowError):
        raise InvalidInputError(
            f'The logical date {logical_date!r} is not in ISO 8601. Write it like "2026-01-31" or "2026-01-31T06:00".'
        ) from None
    return Schedule(first, first, last, events=started_by)


def _event(given: Any) -> AssetEvent:
    try:
        return msgspec.convert(given, AssetEvent)
    except msgspec.ValidationError as error:
        raise InvalidInputError(
            f'An event is written like {{"asset": "orders", "extra": {{"path": "a.csv"}}}}, and may also have dag_id, '
            f"run_id and at. {error}."
        ) from None


def _end(start: datetime, pipeline: Pipeline) -> datetime:
    if isinstance(schedule := pipeline.spec.schedule, Every):
        return start.astimezone(UTC) + timedelta(seconds=schedule.every)
    if not isinstance(schedule, str) or schedule in ("@once", "@continuous"):
        return start
    from croniter import croniter

    # By the wall clock, so that a day on which the clocks change still ends at midnight.
    end: datetime = croniter(_PRESETS_AS_CRON.get(schedule, schedule), start.replace(tzinfo=None)).get_next(datetime)
    return end.replace(tzinfo=start.tzinfo)
