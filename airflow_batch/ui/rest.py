"""Airflow's side of a run, from its public REST API.

The calls stay within this process and carry the visitor's own token, so Airflow's permissions and audit log apply.
"""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import quote

import httpx
import msgspec
from fastapi import HTTPException, Request
from msgspec import Struct

from airflow_batch import DAG_TAG
from airflow_batch.factory.broken import problems_of

ROOT_APP = "airflow_batch.root_app"
"""The key under which a request's scope holds Airflow's own app."""
START_OPERATORS = ("StartOperator", "PipelineOperator", "InvalidPipelineOperator")
RESULT_OPERATORS = ("ResultOperator", "PipelineOperator", "InvalidPipelineOperator")
_PAGE = 100


@dataclass(frozen=True)
class Visitor:
    token: str
    may_clear: bool = False
    readable: Callable[[list[str]], Collection[str]] = lambda dag_ids: ()
    """On the Batch page: gives those of some DAGs whose records the visitor may read."""


class Task(Struct):
    task_id: str
    state: str | None = None
    operator: str | None = None
    start_date: datetime | None = None
    error: str | None = None
    """Why it has failed, if it is the run's first or last task and could say."""


class DagRun(Struct):
    dag_id: str
    run_id: str
    state: str
    tasks: dict[str, Task]
    """Those that are not mapped."""
    conf: dict[str, Any] | None = None
    is_paused: bool = False
    """Whether its DAG is, so that no task of it is started."""
    problems: str | None = None
    """What is wrong with the pipeline's file as it is now."""

    @property
    def has_ended(self) -> bool:
        return self.state in ("success", "failed")

    @property
    def start(self) -> Task | None:
        """The task that checks the input. With `"tasks": "one"`, it does all the rest too."""
        return self._first(START_OPERATORS)

    @property
    def result(self) -> Task | None:
        return self._first(RESULT_OPERATORS)

    @property
    def is_one_task(self) -> bool:
        return self.start is not None and self.start is self.result

    def _first(self, operators: tuple[str, ...]) -> Task | None:
        found = [task for task in self.tasks.values() if task.operator in operators]
        # A task that has left the DAG stays in the runs that had it.
        return min(found, key=lambda task: task.state == "removed", default=None)


class Dag(Struct):
    dag_id: str
    is_paused: bool = False
    has_failed: bool = False
    """Whether its last run has."""


class ListedRun(Struct):
    dag_id: str
    dag_run_id: str
    state: str
    start_date: str | None = None
    run_after: str | None = None


class _Client:
    def __init__(self, request: Request) -> None:
        self._request = request
        self.visitor: Visitor = request.state.visitor

    async def _send(self, method: str, path: str, **arguments: Any) -> Any:
        transport = httpx.ASGITransport(self._request.scope[ROOT_APP], raise_app_exceptions=False)
        url = f"{self._request.base_url}api/v2/{path}".removesuffix("/")
        headers = {"Authorization": f"Bearer {self.visitor.token}", "Accept-Encoding": "identity"}
        async with httpx.AsyncClient(transport=transport, trust_env=False) as client:
            response = await client.request(method, url, headers=headers, **arguments)
        if response.is_client_error:
            raise HTTPException(response.status_code, response.json()["detail"])
        if not response.is_success:
            raise HTTPException(502, "Airflow could not answer. The API server's log says why.")
        return response.json()


class ListClient(_Client):
    """Airflow lists only what the visitor may read."""

    async def batch_dags(self) -> list[Dag]:
        query = {"tags": DAG_TAG, "order_by": "dag_id"}
        every, failed = await asyncio.gather(
            self._all("dags", "dags", query), self._all("dags", "dags", query | {"last_dag_run_state": "failed"})
        )
        failed_ids = {dag["dag_id"] for dag in failed}
        return [Dag(dag["dag_id"], dag["is_paused"], dag["dag_id"] in failed_ids) for dag in every]

    async def active_runs(self) -> list[ListedRun]:
        """All that are running, and the first of those that are queued, of which a backfill may have thousands."""
        running, queued = await asyncio.gather(
            self._all("dags/~/dagRuns", "dag_runs", {"state": "running", "order_by": "id"}),
            self._send("GET", "dags/~/dagRuns", params={"state": "queued", "order_by": "id", "limit": _PAGE}),
        )
        return msgspec.convert([*running, *queued["dag_runs"]], list[ListedRun])

    async def latest_runs(self, dag_id: str) -> list[ListedRun]:
        path = f"dags/{_segment(dag_id)}/dagRuns"
        latest, running = await asyncio.gather(
            self._send("GET", path, params={"order_by": "-id", "limit": _PAGE}),
            self._all(path, "dag_runs", {"state": "running", "order_by": "id"}),
        )
        # To Airflow, the id `~` stands for all DAGs.
        runs = msgspec.convert([*latest["dag_runs"], *running], list[ListedRun])
        return [run for run in runs if run.dag_id == dag_id]

    async def _all(self, path: str, member: str, query: dict[str, str]) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        while True:
            page = await self._send("GET", path, params={**query, "limit": _PAGE, "offset": len(found)})
            found += page[member]
            if len(found) >= page["total_entries"] or not page[member]:
                return found


class RunClient(_Client):
    def __init__(self, request: Request, dag_id: str, run_id: str) -> None:
        super().__init__(request)
        self._dag_id, self._run_id = dag_id, run_id

    async def read(self) -> DagRun:
        path = f"dagRuns/{_segment(self._run_id)}"
        # The state comes first: a run that is seen to have ended then has no task that is still seen running.
        found = await self._call("GET", path)
        run = DagRun(self._dag_id, self._run_id, found["state"], await self._tasks(path), found.get("conf"))
        if run.start is None:
            return run
        for task in {task.task_id: task for task in (run.start, run.result) if task}.values():
            if task.state == "failed":
                entry = await self._if_there(f"{path}/taskInstances/{_segment(task.task_id)}/xcomEntries/error")
                task.error = entry.get("value") if isinstance(entry.get("value"), str) else None
        # The details are costly, and this is asked every second while a run is going.
        dag = await self._if_there("details" if run.has_ended else "")
        run.is_paused, run.problems = dag.get("is_paused", False), problems_of(dag) if run.has_ended else None
        return run

    async def _tasks(self, path: str) -> dict[str, Task]:
        tasks: dict[str, Task] = {}
        query = {"map_index": -1, "order_by": "id", "limit": 100}
        while True:
            page = await self._call("GET", f"{path}/taskInstances", params=query | {"offset": len(tasks)})
            known = len(tasks)
            tasks |= {task.task_id: task for task in msgspec.convert(page["task_instances"], list[Task])}
            if len(tasks) >= page["total_entries"] or len(tasks) == known:
                return tasks

    async def _if_there(self, path: str) -> dict[str, Any]:
        """For what only adds to the page, which is shown without it."""
        with suppress(HTTPException):
            return dict(await self._call("GET", path))
        return {}

    async def clear(self, task_ids: list[str]) -> None:
        """With all that follows them, and on the DAG's latest version, so that a corrected file is used."""
        options = {"include_downstream": True, "run_on_latest_version": True, "prevent_running_task": True}
        body = {"dag_run_id": self._run_id, "task_ids": task_ids, "dry_run": False, "only_failed": False, **options}
        await self._call("POST", "clearTaskInstances", json=body)

    async def _call(self, method: str, path: str, **arguments: Any) -> Any:
        return await self._send(method, f"dags/{_segment(self._dag_id)}/{path}", **arguments)


def _segment(name: str) -> str:
    return quote(name, safe="").replace(".", "%2E")  # Or `..` would be a step up the path.
