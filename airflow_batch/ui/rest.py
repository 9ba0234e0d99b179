"""Airflow's side of a run, from its public REST API.

The calls stay within this process and carry the visitor's own token, so Airflow's permissions and audit log apply.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import quote

import httpx
import msgspec
from fastapi import HTTPException, Request
from msgspec import Struct

ROOT_APP = "airflow_batch.root_app"
"""The key under which a request's scope holds Airflow's own app."""


@dataclass(frozen=True)
class Visitor:
    token: str
    may_clear: bool


class Task(Struct):
    task_id: str
    state: str | None = None
    operator: str | None = None
    start_date: datetime | None = None


class DagRun(Struct):
    dag_id: str
    run_id: str
    state: str
    tasks: dict[str, Task]
    """Those that are not mapped."""

    @property
    def has_ended(self) -> bool:
        return self.state in ("success", "failed")


class RunClient:
    def __init__(self, request: Request, dag_id: str, run_id: str) -> None:
        self._request, self._dag_id, self._run_id = request, dag_id, run_id
        self.visitor: Visitor = request.state.visitor

    async def read(self) -> DagRun:
        path = f"dagRuns/{_segment(self._run_id)}"
        # The state comes first: a run that is seen to have ended then has no task that is still seen running.
        run = DagRun(self._dag_id, self._run_id, (await self._call("GET", path))["state"], {})
        query = {"map_index": -1, "order_by": "id", "limit": 100}
        while True:
            page = await self._call("GET", f"{path}/taskInstances", params=query | {"offset": len(run.tasks)})
            known = len(run.tasks)
            run.tasks |= {task.task_id: task for task in msgspec.convert(page["task_instances"], list[Task])}
            if len(run.tasks) >= page["total_entries"] or len(run.tasks) == known:
                return run

    async def clear(self, task_ids: list[str]) -> None:
        """With all that follows them, and on the DAG's latest version, so that a corrected file is used."""
        options = {"include_downstream": True, "run_on_latest_version": True, "prevent_running_task": True}
        body = {"dag_run_id": self._run_id, "task_ids": task_ids, "dry_run": False, "only_failed": False, **options}
        await self._call("POST", "clearTaskInstances", json=body)

    async def _call(self, method: str, path: str, **arguments: Any) -> Any:
        transport = httpx.ASGITransport(self._request.scope[ROOT_APP], raise_app_exceptions=False)
        url = f"{self._request.base_url}api/v2/dags/{_segment(self._dag_id)}/{path}"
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
