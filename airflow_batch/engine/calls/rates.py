"""A stage's `rate_limit`, which one task has to itself or divides with others by leases.

Time is cut into slots of one call each. Slot n has the place n * φ mod 1, which spreads consecutive slots evenly over
the interval from 0 to 1. A lease claims a part of that interval. So each task's calls are evenly spaced, and no two
tasks call in the same slot.

The slots are counted on a logical clock: a task's stopwatch, which it puts forward whenever another's lease shows a
later time. No machine's time of day plays a part.
"""

import math
import time
from collections.abc import Callable, Mapping

from airflow_batch.engine.state.leases import Lease, LeaseHolder, read_leases
from airflow_batch.store import Store

_PHI = (math.sqrt(5) - 1) / 2
_LATE_SECONDS = 0.03
"""Timers fire late. A call that has waited may still use a slot that began so long ago."""
_MARGIN = 0.03
"""The part of a divided rate that is left unused, as the tasks' logical clocks differ by about the store's latency."""
_SLOTS_AHEAD = 256
_BEATS_PER_REVIEW = 4
_HEADROOM = 1.25
"""A task that does not use up its share asks for so many times what it uses."""

Claim = tuple[float, float]
_NOTHING: Claim = (0.0, 0.0)


class RateLease(Lease):
    """One task's claim to a part of a rate, and what the other tasks need to know in order to divide it."""

    rate: float | None
    """The calls per second that its stage states. None once the task has left."""
    wants: float | None
    """The calls per second that it can use. None is as many as it can get."""
    claim: Claim
    clock: float
    busy_until: float
    """The end of the last call's slot, before which a task that takes over must not call."""


class Rate(LeaseHolder[RateLease]):
    """One task's part of a rate limit. Without a store, the task has the whole rate to itself.

    `on_wait` is called with the lowest stated rate and the number of tasks when calls begin to wait, and with None when
    they no longer do.
    """

    def __init__(
        self,
        calls_per_second: float,
        store: Store | None = None,
        folder: str = "",
        on_wait: Callable[[tuple[float, int] | None], None] = lambda wait: None,
    ) -> None:
        super().__init__(store, folder)
        self._stated = self._rate = calls_per_second
        self._offset = -time.monotonic()
        """What turns the stopwatch into the logical clock."""
        self._busy_until = 0.0
        self._target = self._proposed = _NOTHING
        self._claim = _NOTHING if store else (0.0, 1.0)
        self._taken: list[Claim] = []
        """The other tasks' claims, where they overlap this one's."""
        self._tasks, self._stale = 1, list[str]()
        self._wants: float | None = None
        self._reviewed_at, self._calls, self._waited = time.monotonic(), 0, 0.0
        self._is_waiting, self._asked_at, self._waits_until = False, 0.0, -math.inf
        self._on_wait = on_wait
        self._told: tuple[float, int] | None = None

    def take(self, since: float) -> float:
        """Takes a turn for a call and returns 0, or else returns the seconds to wait before asking again.

        `since` is the time at which the call became ready.
        """
        with self._lock:
            self._keep_renewed()
            now = time.monotonic()
            self._waited += now - self._asked_at if self._is_waiting else 0
            self._asked_at, self._is_waiting = now, False
            if self._store and now > self._valid_until:
                pause = self._times.beat / 10
            else:
                moment = self._first_free(max(max(since, now - _LATE_SECONDS) + self._offset, self._busy_until))
                if (pause := moment - self._offset - now) <= 1e-6:
                    self._busy_until, self._calls = moment + self._slot, self._calls + 1
                    return 0
                if self._store:  # The task's share may grow meanwhile.
                    pause = min(pause, self._times.beat / 10)
            self._is_waiting, self._waits_until = True, now + pause
            return pause

    @property
    def _slot(self) -> float:
        """The seconds from one call to the next."""
        return 1 / (self._rate * (1 - _MARGIN) if self._store else self._rate)

    def _first_free(self, moment: float) -> float:
        """The earliest time, from `moment` on, at which a call and the slot's length after it are all this task's."""
        slot = math.floor(position := moment / self._slot + 1e-4)
        if self._owns(slot) and (position - slot < 2e-4 or self._owns(slot + 1)):
            return moment
        own = next(filter(self._owns, range(slot + 1, slot + _SLOTS_AHEAD)), None)
        return moment + _LATE_SECONDS + _SLOTS_AHEAD * self._slot if own is None else own * self._slot

    def _owns(self, slot: int) -> bool:
        place = slot * _PHI % 1
        return self._claim[0] <= place < self._claim[1] and not any(low <= place < high for low, high in self._taken)

    def _read(self, store: Store) -> dict[str, RateLease]:
        return read_leases(store, self._folder, set(store.names(self._folder)) - {self._name}, RateLease)

    def _propose(self) -> RateLease:
        self._review()
        self._proposed, self._claim = self._target, _common(self._claim, self._target)
        return RateLease(self._stated, self._wants, self._proposed, time.monotonic() + self._offset, self._busy_until)

    def _review(self) -> None:
        """Works out how many calls a second the task can use, so that it can leave the rest to the others."""
        now = time.monotonic()
        if (elapsed := now - self._reviewed_at) < _BEATS_PER_REVIEW * self._times.beat:
            return
        wants = _HEADROOM * self._calls / elapsed + min(1 / elapsed, self._rate / 50)
        if self._waited > 0.8 * elapsed:
            self._wants = None
        elif self._wants is None or not 0.8 < wants / self._wants < 1.1:  # Each change moves the others' claims.
            self._wants = wants
        self._reviewed_at, self._calls, self._waited = now, 0, 0.0

    def _settle(self, alive: dict[str, RateLease], dead: dict[str, RateLease]) -> bool:
        """Takes on the proposed claim, and works out the next one from the other tasks' leases.

        Returns whether much of the claim is still held by another task.
        """
        now = time.monotonic()
        for lease in alive.values():
            ahead = max(lease.clock - now - self._offset, 0)
            self._offset, self._busy_until = self._offset + ahead, self._busy_until + ahead
        self._busy_until = max([self._busy_until, *(lease.busy_until for lease in alive.values())])
        working = {name: lease for name, lease in alive.items() if lease.rate}
        self._stale, self._tasks = [*dead, *(alive.keys() - working.keys())], len(working) + 1
        self._rate = min([self._stated, *(lease.rate for lease in working.values() if lease.rate)])

        self._claim = self._proposed
        overlaps = (_common(self._claim, lease.claim) for lease in working.values())
        self._taken = [each for each in overlaps if each != _NOTHING]
        wants = {name: lease.wants for name, lease in working.items()} | {self._name: self._wants}
        fair = fair_claims(wants, self._rate)[self._name]
        self._target = _with_unwanted(fair, self._claim, [lease.claim for lease in working.values()])
        if self._target != self._claim:
            self._is_due.set()
            return False
        return sum(high - low for low, high in self._taken) > (self._claim[1] - self._claim[0]) / 4

    def _tidy(self, store: Store) -> None:
        for name in () if self._is_due.is_set() else self._stale:  # A new claim is more urgent.
            store.delete(f"{self._folder}/{name}")
        is_waiting = time.monotonic() < self._waits_until + 2 * self._times.beat
        self._tell((self._rate, self._tasks) if is_waiting else None)

    def _tell(self, wait: tuple[float, int] | None) -> None:
        if wait != self._told:
            self._told = wait
            self._on_wait(wait)

    def _leave(self, store: Store) -> None:
        with self._lock:
            self._claim = _NOTHING
            lease = RateLease(None, None, _NOTHING, time.monotonic() + self._offset, self._busy_until)
        self._tell(None)
        self._write(store, lease)


def fair_claims(wants: Mapping[str, float | None], rate: float) -> dict[str, Claim]:
    """Each task's part of the rate. Those that can use less than an equal part get that, and the others the rest."""
    needs = {name: 1.0 if each is None else each / rate for name, each in wants.items()}
    if max(needs.values()) <= 1 / len(needs):
        needs = dict.fromkeys(needs, 1.0)
    shares, left = dict[str, float](), 1.0
    for name in sorted(needs, key=lambda name: (needs[name], name)):
        shares[name] = min(needs[name], left / (len(needs) - len(shares)))
        left -= shares[name]
    claims, low = dict[str, Claim](), 0.0
    for name in sorted(shares):
        high = round(low + shares[name] + left / len(shares), 9)
        claims[name], low = (low, 1.0 if len(claims) == len(shares) - 1 else high), high
    return claims


def _with_unwanted(fair: Claim, held: Claim, others: list[Claim]) -> Claim:
    """A task's fair claim, with what it holds beyond that for as long as nobody else has claimed it."""
    low, high = fair if held == _NOTHING else (min(fair[0], held[0]), max(fair[1], held[1]))
    low = max([low, *(min(end, fair[0]) for start, end in others if start < fair[0])])
    return low, min([high, *(max(start, fair[1]) for start, end in others if end > fair[1])])


def _common(first: Claim, second: Claim) -> Claim:
    low, high = max(first[0], second[0]), min(first[1], second[1])
    return (low, high) if low < high else _NOTHING
