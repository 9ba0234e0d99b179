"""A circuit breaker for one stage, which tells a service that is down from a record that fails.

A record whose call has failed with a transient error is held, if the call may be repeated. What happens to other
records then decides its fate. If the service answers one of them, the held record gets a last turn, and otherwise
fails alone. If several fail in a row, the service is down: all calls wait, and one at a time probes it.
"""

import logging
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from airflow_batch.engine.messages import describe
from airflow_batch.errors import TRANSIENT_ERRORS, OutageError, ServiceError
from airflow_batch.limits import Limits
from airflow_batch.pipeline.model import Stage

log = logging.getLogger(__name__)

FAILURES_IN_A_ROW = 3
"""So many records must fail, with no answer between, before the service counts as down."""
_MAY_HAVE_ARRIVED = (
    "The request may have arrived, so it was not sent again. With an Idempotency-Key header or a `retry`, the loop "
    "would pause until the service is back. See docs/failures.md#outages."
)


class RecordAbandoned(BaseException):
    """The loop has stopped while this record waited, so it stays unprocessed."""


class WaitingLoop(Protocol):
    """What the breaker needs of the loop that a call is made for."""

    is_sequential: bool

    @property
    def has_stopped(self) -> bool: ...

    @property
    def running(self) -> int:
        """How many of its workers are busy with records, those that wait here included."""

    def has_records_beyond(self, count: int) -> bool:
        """Whether more than `count` records are unfinished."""

    def look_ahead(self, stage: Stage, held: int) -> bool:
        """Starts one more record on a worker of its own, if there is one and the loop's rules allow it."""


@dataclass(frozen=True)
class OutagePolicy:
    """How long a loop waits for a service that is down, and how it learns that the service has ever answered."""

    timeout: float = 0
    has_answered: Callable[[], bool] = lambda: False
    """Whether a record has succeeded in this run, in any task."""
    was_reached: Callable[[Stage], bool] = lambda stage: False
    """Whether an earlier run has reached a stage's service."""
    limits: Limits = field(default_factory=Limits)


@dataclass(eq=False)
class _Waiter:
    """A call that the breaker holds, for one record or for a bulk group."""

    loop: WaitingLoop
    records: int
    error: Exception | None = None
    """Its last call's error. Without one, it has not been called yet."""
    tried_at: float = 0.0
    is_cleared: bool = False
    """The service has answered a call that began after this one failed."""
    is_overtaken: bool = False
    """A later record of a sequential loop has had its effect, so this one must not be sent after it."""


class CircuitBreaker:
    """Holds and pauses the calls of one stage in one task while its service fails."""

    def __init__(self, stage: Stage, policy: OutagePolicy, sleep: Callable[[float], Awaitable[None]]) -> None:
        self.is_healthy = True
        """While this is true, a call that succeeds need not pass through `guard`."""
        self._stage, self._policy, self._sleep = stage, policy, sleep
        self._lock = threading.RLock()
        self._waiters: list[_Waiter] = []
        self._failures = 0
        self._has_answered = False
        self._last_error = ""
        self._paused_at: float | None = None
        self._next_probe = self._probe_interval = 0.0
        self._is_probing = self._admits_next = False

    @property
    def pause(self) -> str | None:
        """For people: why the stage's calls wait, if they do."""
        if (since := self._paused_at) is None:
            return None
        seconds = time.monotonic() - since
        return f"Paused for {seconds:.0f} s, as the service of {self._stage.id!r} is down: {self._last_error}"

    @property
    def loses_probes(self) -> bool:
        """Whether the service is down and a probe's records fail with it, so that a bulk stage probes with one."""
        return self._paused_at is not None and not any(each.error for each in self._waiters)

    async def guard(
        self, call: Callable[[bool], Awaitable[Any]], loop: WaitingLoop, records: int, *, has_begun: bool
    ) -> Any:
        """The result of `call`, which is told whether to make its usual retries or just one attempt."""
        waiter = _Waiter(loop, records)
        try:
            retries = self.is_healthy or has_begun or await self._first_turn(waiter)
            while True:
                started = time.monotonic()
                try:
                    result = await call(retries)
                except TRANSIENT_ERRORS as error:
                    if not self._hold(waiter, error):
                        raise
                except Exception:
                    await self._answered(waiter, started)
                    raise
                else:
                    if not self.is_healthy:
                        await self._answered(waiter, started)
                    return result
                retries = await self._turn(waiter)
        finally:
            if not self.is_healthy:
                with self._lock:
                    self._waiters = [each for each in self._waiters if each is not waiter]
                    self.is_healthy = not (self._waiters or self._failures)

    async def _first_turn(self, waiter: _Waiter) -> bool:
        with self._lock:
            # Retries would give the service time to come back between a held record and this one.
            follows_held = waiter.loop.is_sequential and bool(self._peers(waiter))
            if self._paused_at is None and not follows_held:
                return True
            self._waiters.append(waiter)
            self.is_healthy = False
            if self._paused_at is None or self._admits_next:
                self._admits_next = False
                if not any(peer.is_cleared for peer in self._peers(waiter)):
                    return False
        return await self._turn(waiter)

    def _hold(self, waiter: _Waiter, error: Exception) -> bool:
        """Notes a transient error, and returns whether the record waits for another turn."""
        with self._lock:
            was_probe, self._is_probing = self._is_probing, False
            if waiter.is_cleared and waiter.error:
                return False  # Others succeed, so the fault is this record's.
            self.is_healthy, self._last_error = False, describe(error)
            self._failures += waiter.error is None
            waiter.tried_at = time.monotonic()
            if self._failures >= FAILURES_IN_A_ROW:
                self._begin_pause()
            if was_probe:
                self._probe_interval = min(2 * self._probe_interval, self._policy.limits.longest_probe_seconds)
                self._next_probe = time.monotonic() + self._probe_interval
            if not self._may_repeat(error):
                if self._stage.spec.component.replace("-", "_") == "http_request":
                    error.add_note(_MAY_HAVE_ARRIVED)
                return False
            waiter.error, waiter.is_cleared = error, False
            if waiter not in self._waiters:
                self._waiters.append(waiter)
            # The held records may all be at fault themselves, which only a new one can show. A sequential loop has
            # one on its way at a time, as its waiters go on in the order in which they have come.
            held = len(self._peers(waiter))
            if was_probe and not (waiter.loop.is_sequential and waiter.loop.running > held):
                self._admits_next = waiter.loop.look_ahead(self._stage, held)
            return True

    def _may_repeat(self, error: Exception) -> bool:
        traits, retry = self._stage.traits, self._stage.retry
        if isinstance(error, ServiceError) and (error.partly_applied or error.repeatable):
            return not error.partly_applied
        return (
            traits.idempotent
            or not traits.effects
            or (retry is not None and retry.attempts > 1 and retry.covers(error))
        )

    async def _answered(self, waiter: _Waiter, started: float) -> None:
        with self._lock:
            if self._paused_at is not None:
                log.info("The service of %r is back after %.0f s.", self._stage.id, time.monotonic() - self._paused_at)
            self._failures, self._paused_at, self._is_probing, self._has_answered = 0, None, False, True
            for other in self._waiters:
                other.is_cleared = other.is_cleared or other.tried_at <= started
            if not (waiter.loop.is_sequential and waiter in self._waiters):
                return
            peers = self._peers(waiter)
            for earlier in peers[: peers.index(waiter)]:
                earlier.is_overtaken = self._stage.traits.effects
        while not self._is_next(waiter):
            await self._sleep(self._policy.limits.outage_poll_seconds)
        if waiter.loop.has_stopped and peers[0] is not waiter:
            raise RecordAbandoned

    async def _turn(self, waiter: _Waiter) -> bool:
        """Waits until the record is to be called again, and returns whether with retries. It may raise instead."""
        while (retries := self._decide(waiter)) is None:
            await self._sleep(self._policy.limits.outage_poll_seconds)
        return retries

    def _decide(self, waiter: _Waiter) -> bool | None:
        """Whether a waiter's next call has its usual retries, or None if it must go on waiting."""
        with self._lock:
            if waiter.loop.has_stopped:
                raise RecordAbandoned
            if waiter.error is None and self._paused_at is None:
                return self._is_next(waiter) or None
            if waiter.error and waiter.is_cleared:
                if not self._is_next(waiter):
                    return None
                if waiter.is_overtaken:
                    raise waiter.error
                return self._stage.retry is None  # A stage's own `retry` has had its attempts.
            if self._paused_at is None:
                self._seek_evidence(waiter)
                return None
            self._check_patience(waiter, time.monotonic() - self._paused_at)
            if self._is_probing or time.monotonic() < self._next_probe or waiter is not self._next_prober():
                return None
            self._is_probing = True
            return False

    def _seek_evidence(self, waiter: _Waiter) -> None:
        """Too few records have failed to call it an outage, so another one is tried."""
        peers = self._peers(waiter)
        if (
            waiter is not peers[0]
            or waiter.loop.running > len(peers)
            or waiter.loop.look_ahead(self._stage, len(peers))
        ):
            return
        held = sum(peer.records for peer in peers)
        if held < FAILURES_IN_A_ROW and not waiter.loop.has_records_beyond(held) and waiter.error:
            raise waiter.error
        self._begin_pause()

    def _begin_pause(self) -> None:
        if self._paused_at is None:
            self._paused_at, self._probe_interval = time.monotonic(), self._policy.limits.first_probe_seconds
            self._next_probe = self._paused_at + self._policy.limits.first_probe_seconds
            self._has_answered = (
                self._has_answered or self._policy.has_answered() or self._policy.was_reached(self._stage)
            )
            message = "The service of %r seems to be down, so the loop pauses for up to %g s: %s"
            log.warning(message, self._stage.id, self._patience, self._last_error)

    @property
    def _patience(self) -> float:
        return (
            self._policy.timeout
            if self._has_answered
            else min(self._policy.timeout, self._policy.limits.first_contact_seconds)
        )

    def _check_patience(self, waiter: _Waiter, paused: float) -> None:
        if paused > self._patience:
            reason = "stayed down" if self._has_answered else "has not answered in this run, and was tried"
            raise OutageError(
                f"The service of {self._stage.id!r} {reason} for {self._patience:g} s. The remaining records are "
                f"unprocessed, and a redrive runs them. See docs/failures.md#outages. "
                f"The last error: {self._last_error}"
            )
        is_alone = self._failures < FAILURES_IN_A_ROW and not getattr(waiter.error, "unreachable", False)
        if waiter.error and is_alone and paused > self._policy.limits.lone_record_seconds and not self._is_probing:
            self._paused_at = None
            raise waiter.error

    def _next_prober(self) -> _Waiter:
        """The waiter whose call probes the service next.

        One that has failed before goes first, since repeating its call loses no record. But each gets its turn, as any
        one may be at fault.
        """
        in_turn = (each for each in self._waiters if not each.loop.is_sequential or self._peers(each)[0] is each)
        since = self._paused_at or 0.0
        return min(in_turn, key=lambda each: each.tried_at or since + self._policy.limits.longest_probe_seconds)

    def _peers(self, waiter: _Waiter) -> list[_Waiter]:
        return [each for each in self._waiters if each.loop is waiter.loop]

    def _is_next(self, waiter: _Waiter) -> bool:
        """In a sequential loop, waiters go on in order, each once the one before it has finished its record."""
        if not waiter.loop.is_sequential:
            return True
        peers = self._peers(waiter)
        return peers[0] is waiter and waiter.loop.running <= len(peers)
