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

CUT, FURTHER_CUT, DEEP_CUT = 0.8, 0.95, 0.6
"""What is left of the rate after a refusal: as a rule, after another refusal, and where it is far too high."""
FLOOR = 0.93
"""No cut goes below this share of the rate that the server has lately accepted."""
MEMORY = 2.4
"""The seconds over which that rate is averaged."""
BEST_FLOOR, HALF_LIFE = 0.2, 60.0
"""Nor below this share of its best rate, which fades by half in so many seconds. Refusals that go on at such a low
rate are hardly for the rate, and would otherwise bring the stage to a halt."""
RELIEF = 1.05
"""The rate is raised by this factor when a refusal is put down to the window, so that it stays out of the way."""

FIRST_STEP, FIRST_WINDOW_STEP, MAX_GAIN = 0.9, 0.25, 0.25
"""The first push-back often ends a burst and says little, so until the next one each acceptance adds this much to
the rate and to the window. No step adds more than the share MAX_GAIN."""
SHUT_OUT = 2.0
"""The same steps follow once the server has refused everything for so many seconds, since much may have changed."""
GAIN, SLOW_GAIN, WINDOW_STEP = 0.0025, 2.0, 0.06
"""Later steps. The rate grows by the share GAIN + SLOW_GAIN / rate ** 1.5."""
LOW_RATE, LOW_GAIN = 8.0, 0.0035
"""At about this rate and below, the steps after a cut start at LOW_GAIN and grow by that each time. Otherwise too
few requests would lie between two refusals."""
RESTLESS = 3.5
"""After so many seconds without a refusal the steps have doubled, and they go on growing: the limit may be gone."""
CAUTION, MAX_CAUTION = 4, 30.0
"""A long wait makes each refusal dear, so the limits then rise more slowly, by this factor for each second of it."""

GAP, GAP_AFTER = 0.15, 30.0
"""A task that holds all of the server's places would never let another in. So once it has run for GAP_AFTER seconds,
its window is cut to GAP less than the server took, which frees one place for a moment."""
EVIDENCE, MAX_EVIDENCE = 6, 10
"""Once a refusal was surely for the rate, so many of the unclear ones that follow are put down to the rate too."""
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
        self._started = self._round_start = self._refusing_since = now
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
        self._best = (0.0, now)
        """The highest rate that it has accepted, and when."""
        self._evidence_for_rate = 0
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
            gap = GAP if now - self._started > GAP_AFTER else 0
            self.window = min(self.window, max(taken - gap, 1))
        if sent.round == self.round:
            self._caution = min(CAUTION * wait, MAX_CAUTION) if wait and is_long else 1
            self._end_round(sent, now, is_crowded)
        elif self.round == 1:  # The first estimate took this request for accepted.
            self.rate = max(self.rate - 1 / self._span, FIRST_RATE)
            self._refused_in_round -= 1

    def _is_stray(self) -> bool:
        """Some servers refuse a request now and then at any pace. Slowing down for those would never end."""
        self._refused_in_a_row += 1
        self._refused_share += (1 - self._refused_share) / 64
        return self._refused_in_a_row < 3 and self._refused_share < TOLERATED

    def _blames_window(self, sent: Sent, is_long: bool) -> bool:
        """A refusal does not say which limit it is for. Only one that did not add to the load is surely the rate's."""
        if sent.replaces:
            self._evidence_for_rate = min(self._evidence_for_rate + EVIDENCE, MAX_EVIDENCE)
            return False
        if not self.in_flight or sent.in_flight == 1:
            return False
        if sent.round == self.round:
            self._evidence_for_rate = max(self._evidence_for_rate - 1, 0)
        return (not self._evidence_for_rate and not is_long) or sent.in_flight > self._most_accepted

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
        elif is_crowded and self._most_accepted != 1:  # With a single place, only the rate can leave a gap.
            self.rate = min(self.rate * RELIEF, MAX_RATE)
        else:
            self._cut_rate(accepted, now, is_further=refused.opens_round)
        if end - now > FIRST_PAUSE / 2:
            self._departures.clear()
        self._knows_little = not self.round or (now - self._refusing_since > SHUT_OUT and self._caution == 1)
        self.round += 1
        self._round_start = end
        self._sent_in_round = self._accepted_in_round = self._refused_in_round = 0

    def _cut_rate(self, accepted: float, now: float, is_further: bool) -> None:
        best, reached_at = self._best
        best *= 0.5 ** ((now - reached_at) / HALF_LIFE)
        if self._span >= 1 and accepted > best:
            self._best = (accepted, now)
        tried = min(self.rate, 1.1 * self._sending_rate())
        cut = FURTHER_CUT if is_further else DEEP_CUT if tried > 2 * accepted and self._caution == 1 else CUT
        self.rate = max(cut * tried, min(max(FLOOR * accepted, BEST_FLOOR * best), tried), MIN_RATE)

    def _raise_limits(self, now: float) -> None:
        self._accepted_in_round += 1
        if self._knows_little:
            gain = min(FIRST_STEP / self.rate, MAX_GAIN)
            self.window += FIRST_WINDOW_STEP
        else:
            age = (now - self._round_start) / self._caution
            gain = min(
                GAIN + SLOW_GAIN / self.rate**1.5, LOW_GAIN * self._accepted_in_round * max(self.rate / LOW_RATE, 1)
            )
            gain = min(gain * (1 + (age / RESTLESS) ** 2) / self._caution, MAX_GAIN)
            if self._caution == 1 or age > RESTLESS:
                self.window += max(gain * min(self.window, self.in_flight + 1), WINDOW_STEP / self._caution)
        self.rate = min(self.rate * (1 + gain), MAX_RATE)

    def _sending_rate(self) -> float:
        """A stage may be slower than its limit, and a cut of the limit alone would then change nothing."""
        seconds = self._departures[-1] - self._departures[0] if len(self._departures) > 8 else 0
        return (len(self._departures) - 1) / seconds if seconds else math.inf

    def _close(self, until: float) -> None:
        self.closed_until = max(self.closed_until, until)
