"""Estimates a server's unstated limits, on the rate and on requests in flight, from what it accepts and refuses.

Nothing is limited until the server pushes back. From then on, as in TCP, each refusal lowers one of the two limits
and each acceptance raises both a little. A slow task's steps up are relatively larger than a fast one's, so tasks
that share a server end up with like shares of it, without asking each other.

This module has no clock and never waits: `throttle.py` applies its limits. The constants were tuned on simulated
servers such as those of tests/services/test_http_throttle.py.
"""

import math
from collections import deque
from dataclasses import dataclass

SHORT_WAIT = 1.0
"""`Retry-After` cannot say less than a second, so servers say that for any brief wait. It holds up one request."""
TOLERATED = 0.14
"""A server that refuses a smaller share of the requests, and states no time, is not pushing back."""

FIRST_PAUSE, MAX_PAUSE = 0.3, 5.0
"""Seconds without any request, where the server states no time: at first, and while it refuses everything."""
FIRST_RATE, MIN_RATE, MAX_RATE = 30.0, 0.2, 1e6
"""Requests a second. The first push-back leads to no less than FIRST_RATE."""

CUT, FLOOR = 0.8, 0.93
"""What is left of the rate after a refusal, but no less than the share FLOOR of what the server has lately accepted."""
MEMORY = 3.5
"""The seconds that count as lately. After so long without a refusal the steps up have doubled, and they go on growing,
as the limit may be gone. After so long with nothing but refusals, what was learnt no longer counts."""

GAIN, MAX_GAIN = 0.003, 0.25
"""Each acceptance raises the rate by the share GAIN, and by MAX_GAIN requests a second, but never by more than that
share. The first push-back often ends a burst and says little, so until the next one a step is one request a second."""
LOW_RATE = 8.0
"""At about this rate and below, the steps after a cut start at GAIN and grow by that each time. Otherwise too few
requests would lie between two refusals."""
WINDOW_STEP = 0.06
"""The least by which an acceptance widens the window."""
CAUTION, MAX_CAUTION = 4, 30.0
"""A long wait makes each refusal dear, so the limits then rise more slowly, by this factor for each second of it."""

GAP = 0.15
"""A task that holds all of the server's places would never let another in. So its window is cut to this much less
than the server took, which frees one place for a moment."""
_AT_ONCE = 0.001


@dataclass(slots=True)
class Sent:
    """What was known of a request when it left."""

    in_flight: int
    """With itself."""
    round: int
    """The requests that leave between two cuts are a round. Their refusals have one cause, and make one cut."""
    opens_round: bool
    replaces: bool
    """It took the place of one that had just been answered, so it did not add to the requests in flight."""


class Congestion:
    """Each request is reported to `send`, and then to one of `accept`, `refuse` and `lose`."""

    def __init__(self, now: float) -> None:
        self.rate = self.window = math.inf
        """The limits: requests a second, and requests in flight."""
        self.closed_until = -math.inf
        self.in_flight = 0
        self.round = 0
        """0 until the server pushes back."""
        self._round_start = self._refusing_since = now
        self._sent_in_round = self._accepted_in_round = self._refused_in_round = 0
        self._refused_in_a_row = 0
        self._refused_share = 0.0
        self._count = self._span = 0.0
        """The requests that were not refused, and the seconds that they took, with older ones weighing less."""
        self._departures: deque[float] = deque(maxlen=32)
        self._last_answer = (-math.inf, 0)
        """Its time, and the requests that were in flight until then."""
        self._most_accepted = 0
        """The most requests that the server is known to have taken at once."""
        self._caution = 1.0
        self._knows_little = True

    @property
    def is_full(self) -> bool:
        return self.in_flight + 1 > self.window

    def send(self, now: float) -> Sent:
        self.in_flight += 1
        self._sent_in_round += 1
        self._departures.append(now)
        answered_at, were_in_flight = self._last_answer
        replaces = now - answered_at < _AT_ONCE and self.in_flight <= were_in_flight
        return Sent(self.in_flight, self.round, self._sent_in_round == 1, replaces)

    def lose(self) -> None:
        self.in_flight -= 1

    def accept(self, sent: Sent, now: float) -> None:
        self._most_accepted = max(self._most_accepted, min(sent.in_flight, self.in_flight))
        self._last_answer = (now, self.in_flight)
        self.in_flight -= 1
        if not self.round:
            self._refused_in_a_row = 0
            self._refused_share *= 63 / 64
        elif sent.round == self.round:
            self._raise_limits(now)

    def refuse(self, sent: Sent, now: float, wait: float | None) -> None:
        """`wait` is the time that the server has stated."""
        self.in_flight -= 1
        self._refused_in_round += 1
        if not self.round and not wait and self._is_stray():
            return
        is_long = wait is not None and wait > SHORT_WAIT
        if is_long or not self.round:
            self._close(now + (wait or FIRST_PAUSE))
        if is_crowded := self._blames_window(sent, is_long):
            taken = max(self.in_flight, sent.in_flight - 1) if self.round > 1 else self.in_flight
            self.window = min(self.window, max(taken - GAP, 1))
        if sent.round == self.round:
            self._caution = min(CAUTION * wait, MAX_CAUTION) if wait and is_long else 1
            self._end_round(sent, now, is_crowded)

    def _is_stray(self) -> bool:
        """Some servers refuse a request now and then at any pace. Slowing down for those would never end."""
        self._refused_in_a_row += 1
        self._refused_share += (1 - self._refused_share) / 64
        return self._refused_in_a_row < 3 and self._refused_share < TOLERATED

    def _blames_window(self, sent: Sent, is_long: bool) -> bool:
        """A refusal does not say which limit it is for. Only one that did not add to the load is surely the rate's."""
        if sent.replaces or not self.in_flight or sent.in_flight == 1:
            return False
        return not is_long or sent.in_flight > self._most_accepted

    def _end_round(self, refused: Sent, now: float, is_crowded: bool) -> None:
        if not refused.opens_round:
            self._refusing_since = now
        elif not is_crowded:
            self._close(now + min((now - self._refusing_since) / 2, MAX_PAUSE))
        end = max(self.closed_until, now)
        if self.round == 1:
            weight = 0.0  # What came before the first push-back may have been a burst.
        else:
            weight = 1.0 if refused.opens_round else math.exp((self._round_start - now) / MEMORY)
        self._count = self._count * weight + self._sent_in_round - self._refused_in_round
        self._span = max(self._span * weight + end - self._round_start, _AT_ONCE)
        accepted = self._count / self._span
        if not self.round:
            self.rate = max(accepted, FIRST_RATE)
        elif not is_crowded or self._most_accepted == 1:  # With a single place, only the rate can leave a gap.
            tried = min(self.rate, 1.1 * self._sending_rate())
            self.rate = max(CUT * tried, min(FLOOR * accepted, tried), MIN_RATE)
        if end - now > FIRST_PAUSE / 2:
            self._departures.clear()
        self._knows_little = not self.round or (now - self._refusing_since > MEMORY and self._caution == 1)
        self.round += 1
        self._round_start = end
        self._sent_in_round = self._accepted_in_round = self._refused_in_round = 0

    def _raise_limits(self, now: float) -> None:
        self._accepted_in_round += 1
        if self._knows_little:
            gain = min(1 / self.rate, MAX_GAIN)
            self.window += MAX_GAIN
        else:
            age = (now - self._round_start) / self._caution
            gain = min(GAIN + MAX_GAIN / self.rate, GAIN * self._accepted_in_round * max(self.rate / LOW_RATE, 1))
            gain = min(gain * (1 + (age / MEMORY) ** 2) / self._caution, MAX_GAIN)
            if self._caution == 1 or age > MEMORY:
                self.window += max(gain * min(self.window, self.in_flight + 1), WINDOW_STEP / self._caution)
        self.rate = min(self.rate * (1 + gain), MAX_RATE)

    def _sending_rate(self) -> float:
        """A stage may be slower than its limit, and a cut of the limit alone would then change nothing."""
        seconds = self._departures[-1] - self._departures[0] if len(self._departures) > 8 else 0
        return (len(self._departures) - 1) / seconds if seconds else math.inf

    def _close(self, until: float) -> None:
        self.closed_until = max(self.closed_until, until)
