"""A task's share of `max_parallel` and `rate_limit`. The shares add up to the limit, so no task asks another."""

import math
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Share:
    number: int = 0
    """This task's place among the loop's tasks."""
    tasks: int = 1
    at_once: int = 1
    """How many of the tasks can run at the same time."""

    def of(self, limit: int) -> int:
        each, spare = divmod(limit, self.at_once)
        return max(each + (self.tasks == self.at_once and self.number < spare), 1)


class Pacer:
    """Spaces a stage's calls. Tasks that run side by side take turns by the clock, so that calls never bunch."""

    def __init__(self, calls_per_second: float | None, share: Share) -> None:
        self._period = share.at_once / calls_per_second if calls_per_second else 0.0
        self._phase = self._period * (share.number % share.at_once) / share.at_once if share.at_once > 1 else None
        self._lock = threading.Lock()
        self._held_until = 0.0
        # The task whose place this one takes may have called a moment ago.
        self._next = time.time() + self._period if share.number >= share.at_once else 0.0

    def hold(self, seconds: float) -> None:
        """Lets no call start for a while, as the service has asked."""
        self._held_until = max(self._held_until, time.time() + seconds)

    async def turn(self, sleep: Callable[[float], Awaitable[None]]) -> None:
        while self._period or self._held_until > time.time():
            if (pause := self._reserve() - time.time()) > 0:
                await sleep(pause)
            if self._held_until <= time.time():
                return

    def _reserve(self) -> float:
        with self._lock:
            moment = max(time.time(), self._next, self._held_until)
            if self._period and self._phase is not None:
                # Without the slack, rounding would sometimes push a moment that is on the grid to the next turn.
                turns = math.ceil((moment - self._phase) / self._period - 0.01)
                moment = self._phase + turns * self._period
            self._next = moment + self._period
            return moment
