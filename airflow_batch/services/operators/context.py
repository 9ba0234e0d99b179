"""The context that a record's operator is given, with a task instance of its own.

It holds what is true of the whole run, and what can be kept for one record. Whatever belongs to the real task, or to
its place in a DAG, is refused: records would share it, and an operator would take another record's for its own.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property
from types import SimpleNamespace
from typing import Any
from uuid import UUID

import pendulum
from airflow.sdk import DAG, BaseOperator, get_current_context

from airflow_batch.services.operators.errors import UnsupportedError

_OF_THE_RUN = (
    *("dag", "dag_run", "run_id", "params", "conn", "var", "macros", "test_mode", "triggering_asset_events"),
    *("logical_date", "ds", "ds_nodash", "ts", "ts_nodash", "ts_nodash_with_tz"),
    *("data_interval_start", "data_interval_end", "partition_key"),
)
_QUERIES = {
    *("get_dag", "get_dagrun_state", "get_dr_count", "get_previous_dagrun", "get_task_states", "get_ti_count"),
    *("hostname", "log_url", "max_tries", "state"),
}
"""What the real task instance answers for a record's."""

current: ContextVar["RecordContext | None"] = ContextVar("record_context", default=None)


class _MissingKeyError(UnsupportedError, KeyError):
    __str__ = UnsupportedError.__str__


class _MissingAttributeError(UnsupportedError, AttributeError):
    pass


def _refusal(what: str) -> str:
    return f"The operator asks for {what}, which it does not have within another task or on the command line."


def task_context() -> Mapping[str, Any]:
    """The context of the task that this process runs, which is empty on the command line."""
    with suppress(RuntimeError):
        return get_current_context()
    return {}


def run_context(real: Mapping[str, Any], dag: DAG, run: Mapping[str, Any]) -> dict[str, Any]:
    """What all records' contexts share. The command line has no `real` one, and makes it from the root `run`."""
    if real:
        return {key: real[key] for key in _OF_THE_RUN if key in real}
    names = ("started_at", "logical_date", "data_interval_start", "data_interval_end")
    times: dict[str, Any] = {name: pendulum.parse(run[name]) if run.get(name) else None for name in names}
    started = times.pop("started_at")
    dag_run = SimpleNamespace(
        dag_id=dag.dag_id, run_id=run.get("id"), run_after=started, start_date=started, conf={}, **times
    )
    shared = {"dag": dag, "dag_run": dag_run, "run_id": dag_run.run_id}
    shared |= {name: each for name, each in times.items() if each}
    if date := times["logical_date"]:
        shared |= {"ds": f"{date:%Y-%m-%d}", "ds_nodash": f"{date:%Y%m%d}"}
        shared |= {"ts": date.isoformat(), "ts_nodash": f"{date:%Y%m%dT%H%M%S}"}
    return shared


class RecordTaskInstance:
    """Stands in for `context["ti"]`. Its `task_id` is the record's own, since operators name and find jobs by it."""

    map_index = -1

    def __init__(self, task: BaseOperator, key: str, dag_run: Any, real: Any) -> None:
        self.task, self.task_id, self.dag_id, self.run_id = task, task.task_id, dag_run.dag_id, dag_run.run_id
        self.try_number = real.try_number if real else 1
        self.stats_tags: dict[str, str] = {}
        self._key, self._real = key, real
        self._xcoms: dict[str, Any] = {}
        self._first_poke = pendulum.now("UTC") if getattr(task, "reschedule", False) else None

    @cached_property
    def id(self) -> UUID:
        return UUID(self._key)

    def xcom_push(self, key: str, value: Any, **_: Any) -> None:
        self._xcoms[key] = value

    def xcom_pull(
        self, task_ids: Any = None, dag_id: str | None = None, key: str = "return_value", *_: Any, **options: Any
    ) -> Any:
        if task_ids not in (None, self.task_id) or dag_id not in (None, self.dag_id):
            raise UnsupportedError(f"{_refusal(f'an XCom of {task_ids!r}')} Pass that value in `args`.")
        return self._xcoms.get(key, options.get("default"))

    def get_first_reschedule_date(self, context: object) -> Any:
        return self._first_poke

    def __getattr__(self, name: str) -> Any:
        if name in _QUERIES and self._real is not None:
            return getattr(self._real, name)
        raise _MissingAttributeError(_refusal(f"ti.{name}"))


class RecordContext(dict[str, Any]):
    """The context that one record's operator is given. Reading a key that it lacks fails with the reason."""

    def __init__(self, shared: Mapping[str, Any], task: BaseOperator, key: str, real_ti: Any) -> None:
        ti = RecordTaskInstance(task, key, shared["dag_run"], real_ti)
        params = {**shared.get("params", {}), **task.params}
        super().__init__(shared, ti=ti, task_instance=ti, task=task, params=params, try_number=ti.try_number)

    def __missing__(self, key: str) -> Any:
        raise _MissingKeyError(_refusal(f"context[{key!r}]"))


class CurrentContext(Mapping[str, Any]):
    """What `get_current_context` returns. Airflow has one for the process, so this one looks at who is asking."""

    def __init__(self, outer: Mapping[str, Any]) -> None:
        self._outer = outer

    def __getitem__(self, key: str) -> Any:
        return (current.get() or self._outer)[key]

    def __iter__(self) -> Iterator[str]:
        return iter(current.get() or self._outer)

    def __len__(self) -> int:
        return len(current.get() or self._outer)

    def __eq__(self, other: object) -> bool:
        return self is other  # Airflow compares contexts as it leaves one, which would evaluate their lazy members.
