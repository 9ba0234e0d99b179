"""Sends a task's requests to one server no faster than it takes them, and sends again those that it refuses."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress

from airflow_batch.services.http.congestion import Congestion, Sent
from airflow_batch.services.http.errors import HttpUnavailableError
from airflow_batch.services.http.messages import Response

PATIENCE, FIRST_PATIENCE = 300.0, 130.0
"""The seconds for which a server may refuse everything, and the same if it has not accepted any request yet. Both
are longer than two windows of a minute, since another task may use up all of one."""
MIN_ROUNDS = 3
"""It must also have refused this often, since one wait that it asks for may be longer than that."""
MAX_REFUSALS = 12
"""Of one request, while others are accepted."""
_NOTABLE_WAIT = 5
_LEAST_PAUSE = 0.05
"""Before a refused request is sent again, while there are no limits to hold it up."""
_CATCH_UP = 0.004
"""Timers fire late. A turn that was missed by up to so many seconds does not delay the turns after it."""

log = logging.getLogger(__name__)


class Throttle:
    """Lives on one event loop, and takes the time from it.

    `pace` waits for the stage's own limits, and is told whether the request is a new one.

    `longest_wait` is for a stage with a timeout, in which a long wait
    here would count against the call: it is left to the engine instead.
    """

    def __init__(self, origin: str, pace: Callable[..., Awaitable[None]], longest_wait: float | None = None) -> None:
        self._origin, self._pace, self._longest_wait = origin, pace, longest_wait
        self._now = asyncio.get_running_loop().time
        self._congestion = Congestion(self._now())
        self._queue = asyncio.Lock()
        self._answered = asyncio.Event()
        self._last_turn = -math.inf
        self._accepted = 0
        self._refusing_since: tuple[float, int] | None = None
        """The time and the round of the first refusal after the last acceptance."""

    async def send(self, exchange: Callable[[], Awaitable[Response]], ok: Collection[int] = ()) -> Response:
        """The first response that is no push-back or whose status is `ok`, or else the one at which we gave up."""
        congestion, started = self._congestion, self._now()
        refusals, accepted = 0, self._accepted
        sent = await self._turn(started, None) if congestion.round else congestion.send(started)
        while True:
            try:
                response = await exchange()
            except BaseException:
                congestion.lose()
                raise
            finally:
                self._answered.set()
            if not response.pushes_back or response.status in ok:
                congestion.accept(sent, self._now())
                self._accepted += 1
                self._refusing_since = None
                return response
            self._refuse(sent, response.status, wait := response.wait)
            refusals += self._accepted > accepted
            accepted = self._accepted
            if refusals >= MAX_REFUSALS or self._is_endless() or not response.is_repeatable:
                return response
            sent = await self._turn(started, wait or (0 if congestion.round else _LEAST_PAUSE))

    async def _turn(self, started: float, pause: float | None) -> Sent:
        """Waits until a request may leave. One that was refused has a `pause` of its own first."""
        congestion, ready_at = self._congestion, self._now() + (pause or 0)
        try:
            async with asyncio.timeout_at(self._longest_wait and started + self._longest_wait):
                if pause:
                    await asyncio.sleep(pause)
                async with self._queue:
                    # The turn that the caller took under the rate limit is used up, or has lapsed during a pause.
                    if pause is not None or congestion.closed_until > started:
                        await self._wait_until_open()
                        await self._pace(pause is not None)
                    due = await self._wait_until_open()
                    self._last_turn = max(due, self._now() - _CATCH_UP)
                    return congestion.send(self._now())
        except TimeoutError:
            error = HttpUnavailableError(f"{self._origin} pushes back for longer than the stage's timeout allows.")
            error.repeatable, error.attempts = True, MAX_REFUSALS
            error.retry_after = max(max(congestion.closed_until, ready_at) - self._now(), 0)
            raise error from None

    async def _wait_until_open(self) -> float:
        """Returns the moment at which the next request became due."""
        congestion = self._congestion
        while True:
            due = max(congestion.closed_until, self._last_turn + 1 / congestion.rate)
            if due <= self._now() + 1e-6 and not congestion.is_full:
                return due
            self._answered.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout_at(None if congestion.is_full else due):
                    await self._answered.wait()

    def _refuse(self, sent: Sent, status: int, wait: float | None) -> None:
        congestion, now = self._congestion, self._now()
        was_free, was_closed_until = not congestion.round, max(congestion.closed_until, now)
        self._refusing_since = self._refusing_since or (now, congestion.round)
        congestion.refuse(sent, now, wait)
        if was_free and congestion.round:
            log.warning("%s pushes back with status %d, so the stage slows down to its pace.", self._origin, status)
        if wait and now + wait > was_closed_until + _NOTABLE_WAIT:
            log.warning("%s asks us to wait for %.0f s.", self._origin, wait)

    def _is_endless(self) -> bool:
        assert self._refusing_since
        since, first_round = self._refusing_since
        patience = PATIENCE if self._accepted else FIRST_PATIENCE
        return self._now() - since >= patience and self._congestion.round - first_round >= MIN_ROUNDS
