"""Keeps Airflow's API server from blocking itself on SQLite, which has one writer at a time.

The public API writes its audit log on the event loop. If a task's request holds the write lock just then, the loop
waits for that lock, while the request needs the loop in order to commit. The user's Clear or unpause then ends in a
500. So a change through the public API waits until the tasks' requests have ended, and holds new ones back.

A backfill is made within a savepoint, which reads before it writes. SQLite refuses that write at once if another
process has written meanwhile, and the connection then fails its later writes too. So a savepoint waits for the lock.
"""

import asyncio
import sqlite3
from typing import Any

from airflow.plugins_manager import AirflowPlugin
from sqlalchemy import Connection, Engine, event


def _lock_first(connection: Connection, name: str | None) -> None:
    driver = connection.connection.driver_connection
    if isinstance(driver, sqlite3.Connection) and not driver.in_transaction:
        driver.execute("BEGIN IMMEDIATE")


class TakingTurns:
    def __init__(self, app: Any) -> None:
        event.listen(Engine, "savepoint", _lock_first)  # Only the API server makes this middleware.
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
