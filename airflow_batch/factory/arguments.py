"""A pipeline's schedule and its `airflow` keys, as the arguments that Airflow takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import pendulum
from airflow.sdk import CronDataIntervalTimetable, DeltaDataIntervalTimetable

from airflow_batch.components.handlers import NAME, import_named
from airflow_batch.durations import seconds
from airflow_batch.errors import BatchError
from airflow_batch.operators.assets import as_assets
from airflow_batch.pipeline import Pipeline
from airflow_batch.pipeline.data_flow import hands_on_state
from airflow_batch.pipeline.spec import Every, OnAssets

_DURATIONS = ("dagrun_timeout", "execution_timeout", "retry_delay", "max_retry_delay")


def schedule_arguments(pipeline: Pipeline) -> dict[str, Any]:
    spec = pipeline.spec
    arguments: dict[str, Any] = {"catchup": spec.catchup, "schedule": _timetable(pipeline)}
    if spec.schedule == "@continuous":
        # Without an earlier start, Airflow gives the first run an empty data interval. The second would then have the
        # same logical date, and would never be created.
        arguments["start_date"] = pendulum.datetime(2000, 1, 1, tz=spec.timezone)
    for name, text in (("start_date", spec.start_date), ("end_date", spec.end_date)):
        if text:
            arguments[name] = pendulum.parse(text, tz=spec.timezone)
    if spec.schedule is not None or hands_on_state(pipeline):
        arguments["max_active_runs"] = 1
    return arguments


def _timetable(pipeline: Pipeline) -> Any:
    match schedule := pipeline.spec.schedule:
        case None | "@once" | "@continuous":
            return schedule
        case Every():
            return DeltaDataIntervalTimetable(timedelta(seconds=schedule.every))
        case OnAssets():
            return as_assets(schedule.assets)
        case _:  # Plain cron text would give each run an empty data interval.
            return CronDataIntervalTimetable(schedule, pipeline.spec.timezone)


def airflow_arguments(written: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """JSON has no durations, assets or functions, so these arguments are converted by their names."""
    return {name: _converted(name, value, folder) for name, value in written.items()}


def _converted(name: str, value: Any, folder: Path) -> Any:
    several = value if isinstance(value, list) else [value]
    if value is None:
        return None
    if name == "default_args" and isinstance(value, dict):
        return airflow_arguments(value, folder)
    if name in _DURATIONS:
        return timedelta(seconds=seconds(value))
    if name in ("inlets", "outlets"):
        return as_assets(value)
    if name.endswith("_callback"):
        if not all(isinstance(each, str) and NAME.fullmatch(each) for each in several):
            raise BatchError(f'{name} must be "module:name", or a list of them.')
        return [_Callback(each, folder) for each in several]
    return value


@dataclass(frozen=True)
class _Callback:
    """Imported only when it is called, so that users' code never runs while DAGs are parsed."""

    name: str
    folder: Path

    def __call__(self, context: Any) -> Any:
        return import_named(self.name, self.folder)(context)
