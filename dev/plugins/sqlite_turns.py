"""Keeps Airflow's API server from blocking itself on SQLite, which has one writer at a time.

The public API writes its audit log on the event loop. If a task's request holds the write lock just then, the loop
waits for that lock, while the request needs the loop in order to commit. The user's Clear or unpause then ends in a
500. So a change through the public API waits until the tasks' requests have ended, and holds new ones back.
"""

import asyncio
from typing import Any

from airflow.plugins_manager import AirflowPlugin


class TakingTurns:
    def __init__(self, app: Any) -> None:
        self.app = app
        self._gate = asyncio.Lock()
        self._task_requests: set[asyncio.Event] = set()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        writes = scope["type"] == "http" and scope["method"] not in ("GET", "HEAD")
        if writes and "/api/v2/" in scope["path"]:
            async with self._gate:
                for ended in list(self._task_requests):
                    await ended.wait()
                await self.app(scope, receive, send)
        elif writes and "/execution/" in scope["path"]:
            async with self._gate:
                self._task_requests.add(ended := asyncio.Event())
            try:
                await self.app(scope, receive, send)
            finally:
                self._task_requests.remove(ended)
                ended.set()
        else:
            await self.app(scope, receive, send)


class SqliteTurnsPlugin(AirflowPlugin):
    name = "sqlite_turns"
    fastapi_root_middlewares = [{"name": "Taking turns", "middleware": TakingTurns}]  # noqa: RUF012
