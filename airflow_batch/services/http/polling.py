"""The pauses of a request that is repeated until its response meets a condition."""

import asyncio
from typing import Any

from airflow_batch.errors import NotReadyError
from airflow_batch.expressions import is_true
from airflow_batch.services.http.errors import HttpNotReadyError
from airflow_batch.services.http.formulas import ResponseFormula
from airflow_batch.store import Store

SHORT_WAIT = 10.0
"""The seconds for which a stage outside a loop keeps its worker. To give it up and start again takes a few."""


class Polling:
    """One call's wait.

    `marker` is for a stage that may give up its worker: a store, and the key of a file that says it has done so.
    """

    def __init__(
        self, until: ResponseFormula, every: float, give_up_after: float, marker: tuple[Store, str] | None
    ) -> None:
        self._until, self._every, self._give_up_after, self._marker = until, every, give_up_after, marker
        self.awaited = until.body_fields
        """The fields that the condition reads. If `ok` is one, it may be false until the result is there."""
        self._now = asyncio.get_running_loop().time
        self._started = self._now()

    def holds(self, output: dict[str, Any]) -> bool:
        return is_true(self._until(output))

    async def pause(self, situation: str) -> None:
        """Waits for the next request's turn, or raises if that is not for this call to send."""
        waited = self._now() - self._started
        not_ready = NotReadyError(situation, self._give_up_after, self._every)
        if waited >= self._give_up_after:
            raise HttpNotReadyError(not_ready.given_up())
        pause = min(self._every, self._give_up_after - waited)
        if self._marker:
            store, key = self._marker
            if store.get(key) is not None:
                raise not_ready
            if waited + pause > SHORT_WAIT:
                store.put(key, b"")
                raise not_ready
        await asyncio.sleep(pause)
