"""All that differs between Airflow 3.2, 3.3 and 3.4, and all that we need of Airflow beyond its public interface."""

import asyncio
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from airflow import __version__
from airflow.sdk import DAG, Asset, BaseOperator, Context, conf
from airflow.sdk.definitions.xcom_arg import PlainXComArg as PlainXComArg
from airflow.sdk.exceptions import AirflowRuntimeError

from airflow_batch.engine.processes import call_in_parent

_VERSION = tuple(map(int, __version__.split(".")[:2]))

SHOWS_FILELOC_AS_CODE = _VERSION < (3, 4)
"""From 3.4 on, the Code tab shows the Python file that made a DAG, wherever its `fileloc` points."""

_IGNORE_FILE = ".airflowignore"


def mark_as_result(dag: DAG, task: BaseOperator) -> None:
    if _VERSION >= (3, 3):
        dag.add_result(task.output)


def increment(counter: str, count: int, tags: dict[str, str]) -> None:
    from airflow.sdk.observability import stats

    (stats if _VERSION >= (3, 3) else stats.Stats).incr(counter, count, tags=tags)


def set_asset_schedule(dag: DAG, condition: Any) -> None:
    """Changes the assets on which a DAG is scheduled, which its constructor alone offers to set."""
    from airflow.sdk.definitions.timetables.assets import AssetTriggeredTimetable

    dag.timetable = AssetTriggeredTimetable(condition)


def events_left_behind(asset: Asset, context: Context) -> list[Any]:
    """The asset's events that came after this run was queued and before it was made. From 3.4 on, it has them all."""
    dag_run = context["dag_run"]
    if _VERSION >= (3, 4) or dag_run.clear_number:  # A clear resets both of the times below.
        return []
    from airflow.sdk.execution_time.context import InletEventsAccessor

    # A task is not told when its run was made. Its own id is a UUID of version 7, which begins with that time in
    # milliseconds, and is renewed for each retry. The run starts a moment later.
    made = datetime.fromtimestamp((context["ti"].id.int >> 80) / 1000, UTC)
    events = InletEventsAccessor(asset_name=asset.name, asset_uri=asset.uri).after(dag_run.run_after.isoformat())
    try:
        found = list(events.before(min(made, dag_run.start_date or made).isoformat()))
    except AirflowRuntimeError:  # Airflow cannot list an event of a run that is still queued.
        context["task"].log.warning("Further events of %r, if there are any, are left to the next run.", asset.name)
        return []
    return [event for event in found if all(run.dag_id != dag_run.dag_id for run in event.created_dagruns)]


class Request(NamedTuple):
    """What Required Actions shows of an approval, and to whom."""

    subject: str
    body: str | None
    users: list[str]


def request_as_shown(context: Context, request: Request, options: list[str]) -> Request:
    """What people would be shown of a request. Before 3.4, a task instance keeps its first one through any clear."""
    if _VERSION >= (3, 4):
        return request
    from airflow.sdk.execution_time import comms, task_runner

    users: Any = [{"id": user, "name": user} for user in request.users]
    stored: Any = task_runner.SUPERVISOR_COMMS.send(
        comms.CreateHITLDetailPayload(
            ti_id=context["ti"].id,
            options=options,
            subject=request.subject,
            body=request.body,
            params={},
            assigned_users=users,
        )
    )
    return Request(stored.subject, stored.body, [user.id for user in stored.assigned_users or ()])


def skip_unexpanded(task_id: str) -> None:
    """Skips a mapped task that will have no instances. The SDK's own way would end this task without its XCom."""
    from airflow.sdk.execution_time import comms, task_runner

    if hasattr(task_runner, "SUPERVISOR_COMMS"):
        with suppress(AirflowRuntimeError):  # The scheduler then skips it, a moment later.
            task_runner.SUPERVISOR_COMMS.send(comms.SkipDownstreamTasks(tasks=[task_id]))


def files_not_ignored(folder: Path) -> Iterator[Path]:
    """The files below a folder, by Airflow's own reading of each `.airflowignore` in its bundle."""
    from airflow.sdk._shared.module_loading import find_path_from_directory

    root = _dags_folder() if _bundle_root(folder) == _dags_folder() else (ignoring_folders(folder) or [folder])[-1]
    found = find_path_from_directory(root, _IGNORE_FILE, conf.get("core", "dag_ignore_file_syntax"))
    return (path for path in map(Path, found) if path.is_relative_to(folder))


def ignoring_folders(folder: Path) -> list[Path]:
    """Of this folder and those above it in its bundle, the ones that have an `.airflowignore`."""
    root = _bundle_root(folder)
    return [each for each in (folder, *folder.parents) if each.is_relative_to(root) and (each / _IGNORE_FILE).exists()]


def _bundle_root(folder: Path) -> Path:
    """Airflow does not tell a DAG file where its bundle begins, but puts that folder on `sys.path`."""
    roots = {*map(Path, sys.path), _dags_folder()}
    return next((each for each in (folder, *folder.parents) if each in roots), folder)


def check_executor(name: str, loader: Path) -> None:
    """Raises unless the executor is a global one, or belongs to the team whose bundle holds the loader."""
    from airflow.exceptions import UnknownExecutorException
    from airflow.executors.executor_loader import ExecutorLoader

    for team in [*_teams(loader), None]:
        try:
            ExecutorLoader.lookup_executor_name_by_str(name, team_name=team, validate_teams=False)
            return
        except UnknownExecutorException:
            if team is None:
                raise


def _teams(loader: Path) -> list[str]:
    """The loader's team, if it has one. If its bundle keeps its files in a place of its own, that may be any team."""
    from airflow.dag_processing.bundles.base import get_bundle_base_folder

    def holds_loader(bundle: dict[str, Any]) -> bool:
        is_local = bundle["classpath"].endswith(".LocalDagBundle")
        root = bundle.get("kwargs", {}).get("path") or _dags_folder() if is_local else None
        return loader.is_relative_to(root or get_bundle_base_folder(bundle["name"]))

    bundles: Any = conf.getjson("dag_processor", "dag_bundle_config_list") or []
    return [bundle["team_name"] for bundle in [*filter(holds_loader, bundles)] or bundles if bundle.get("team_name")]


def _dags_folder() -> Path:
    return Path(conf.get("core", "dags_folder")).expanduser()


def stored_xcoms(dag_run: Any, key: str) -> list[Any]:
    """The values under a key of all the tasks of a run, for a listener that has been given the run's own row."""
    from airflow.models.xcom import XComModel
    from sqlalchemy.orm import object_session

    query = XComModel.get_many(run_id=dag_run.run_id, dag_ids=dag_run.dag_id, key=key)
    session = object_session(dag_run)
    return [XComModel.deserialize_value(row) for row in session.scalars(query)] if session else []


def serialized(dag: DAG) -> dict[str, Any]:
    """The DAG as Airflow stores it. Raises if Airflow could not store it, or not read it back."""
    from airflow.serialization.serialized_objects import DagSerialization

    stored = DagSerialization.to_dict(dag)
    DagSerialization.from_dict(stored)
    return stored


@contextmanager
def sdk_in_child_processes() -> Iterator[None]:
    """Lets the processes that the engine forks ask for connections and Variables, and have their secrets masked.

    A task has one socket to its supervisor, on which the requests of several processes would be mixed up.
    """
    from airflow.sdk.execution_time import context, task_runner

    if (comms := getattr(task_runner, "SUPERVISOR_COMMS", None)) is None:  # The operator was called directly.
        yield
        return
    task_runner.SUPERVISOR_COMMS = relay = _RelayedComms(comms)  # type: ignore[assignment]
    # `dag.test()` takes the channel away while it answers, and another thread's lookup would then find nothing.
    names = ("_get_connection", "_get_variable") if type(comms).__name__ == "InProcessSupervisorComms" else ()
    lookups = {name: getattr(context, name) for name in names}
    vars(context).update({name: partial(relay.in_turn, lookup) for name, lookup in lookups.items()})
    try:
        yield
    finally:
        task_runner.SUPERVISOR_COMMS = comms
        vars(context).update(lookups)


class _RelayedComms:
    def __init__(self, comms: Any) -> None:
        self.comms = comms
        self._sending = threading.RLock()  # The channel of `dag.test()` has no lock of its own.
        self._masked: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.comms, name)

    def in_turn(self, lookup: Any, *arguments: Any, **keywords: Any) -> Any:
        with self._sending:
            return lookup(*arguments, **keywords)

    def send(self, msg: Any) -> Any:
        # A hook asks to have its secrets masked each time that it reads its connection, which is for every record.
        secret = repr(msg) if type(msg).__name__ == "MaskSecret" else None
        if secret in self._masked:
            return None
        with self._sending:
            response, refusal = call_in_parent(_send_to_supervisor, msg)
        if refusal:
            raise AirflowRuntimeError(refusal)
        if secret:
            self._masked.add(secret)
        return response

    async def asend(self, msg: Any) -> Any:
        # The SDK's own holds its lock while it awaits, so a plain `send` on the same event loop would deadlock.
        return await asyncio.to_thread(self.send, msg)


def _send_to_supervisor(msg: Any) -> tuple[Any, Any]:
    """The response, or else the refusal, whose exception cannot be pickled."""
    from airflow.sdk.execution_time import task_runner

    relay: Any = task_runner.SUPERVISOR_COMMS
    try:
        return relay.comms.send(msg), None
    except AirflowRuntimeError as error:
        return None, error.error
