"""Airflow's side of a run, from its public REST API.

The calls stay within this process and carry the visitor's own token, so Airflow's permissions and audit log apply.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import quote

import httpx
import msgspec
from fastapi import HTTPException, Request
from msgspec import Struct

from airflow_batch.factory.broken import problems_of

ROOT_APP = "airflow_batch.root_app"
"""The key under which a request's scope holds Airflow's own app."""
START_OPERATORS = ("StartOperator", "PipelineOperator", "InvalidPipelineOperator")
RESULT_OPERATORS = ("ResultOperator", "PipelineOperator", "InvalidPipelineOperator")


@dataclass(frozen=True)
class Visitor:
    token: str
    may_clear: bool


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


class RunClient:
    def __init__(self, request: Request, dag_id: str, run_id: str) -> None:
        self._request, self._dag_id, self._run_id = request, dag_id, run_id
        self.visitor: Visitor = request.state.visitor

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
        transport = httpx.ASGITransport(self._request.scope[ROOT_APP], raise_app_exceptions=False)
        url = f"{self._request.base_url}api/v2/dags/{_segment(self._dag_id)}/{path}".removesuffix("/")
        headers = {"Authorization": f"Bearer {self.visitor.token}", "Accept-Encoding": "identity"}
        async with httpx.AsyncClient(transport=transport, trust_env=False) as client:
            response = await client.request(method, url, headers=headers, **arguments)
        if response.is_client_error:
            raise HTTPException(response.status_code, response.json()["detail"])
        if not response.is_success:
            raise HTTPException(502, "Airflow could not answer for this run. The API server's log says why.")
        return response.json()


def _segment(name: str) -> str:
    return quote(name, safe="").replace(".", "%2E")  # Or `..` would be a step up the path.
