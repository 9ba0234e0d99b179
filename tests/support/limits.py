"""The ways in which servers limit their clients, and an event loop whose clock is simulated.

A limit is asked `admits(now, in_flight)` for each request that arrives.
"""

import asyncio
import selectors
from collections import deque


class TokenBucket:
    def __init__(self, rate, burst):
        self.rate, self._burst, self._tokens, self._at = rate, burst, burst, 0

    def admits(self, now, in_flight):
        self._tokens, self._at = min(self._burst, self._tokens + (now - self._at) * self.rate), now
        if admitted := self._tokens >= 1:
            self._tokens -= 1
        return admitted


class FixedWindow:
    def __init__(self, count, seconds=1):
        self.rate, self._count, self._seconds, self._window, self._used = count / seconds, count, seconds, None, 0

    def admits(self, now, in_flight):
        if now // self._seconds != self._window:
            self._window, self._used = now // self._seconds, 0
        self._used += 1
        return self._used <= self._count


class SlidingWindow:
    def __init__(self, count, seconds=1):
        self.rate, self._seconds, self._admitted = count / seconds, seconds, deque([-seconds] * count, count)

    def admits(self, now, in_flight):
        if admitted := self._admitted[0] <= now - self._seconds:
            self._admitted.append(now)
        return admitted


class InFlight:
    def __init__(self, count, latency):
        self.rate, self._count = count / latency, count

    def admits(self, now, in_flight):
        return in_flight < self._count


class _Clock(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "Every task waits for another."
        self.now += timeout
        return []


class SimulatedLoop(asyncio.SelectorEventLoop):
    """Where a real loop would sleep, this one moves its clock on."""

    def __init__(self):
        self._clock = _Clock()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


def simulate(coroutine):
    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        return runner.run(coroutine)
