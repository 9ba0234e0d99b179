"""How far each range is, for people. Nothing that a run does depends on it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from airflow_batch.engine.error_groups import ErrorGroup
from airflow_batch.engine.state.plans import Plan
from airflow_batch.errors import StoreError
from airflow_batch.stats import Counts
from airflow_batch.store import Store
from airflow_batch.values import as_decimal

log = logging.getLogger(__name__)

_BEATS_PER_LOG_LINE = 5
_MOST_SAMPLES = 120


class Spending(Struct, frozen=True):
    """How much of a budget has been used."""

    spent: int | float
    limit: int | float
    counts_calls: bool

    def __str__(self) -> str:
        spent, limit = (f"{as_decimal(each).normalize():,f}" for each in (self.spent, self.limit))
        return f"{spent} of {limit}{' calls' * self.counts_calls}"


class Progress(Struct, omit_defaults=True):
    counts: Counts
    errors: list[ErrorGroup]
    fraction: float
    """Of the range, from 0 to 1."""
    current_index: int | None = None
    current_item: str | None = None
    current_stage: str | None = None
    """The stage that the current record is waiting in, where that is known."""
    current_seconds: int = 0
    """For how long it has been there."""
    pause: str | None = None
    """Why the range is paused, during an outage."""
    waits: list[str] = []
    """A sentence for each stage that waits for a shared rate."""
    spending: dict[str, Spending] = {}
    """By stage, what all the loop's tasks have spent, as far as this one knows."""
    kept: int = 0
    """Of `counts`, those that a redrive took over without running them. They do not count towards its speed."""
    running: bool = False
    samples: list[tuple[float, int]] = []
    """The time and the records done, over this try. The last one is from now."""


class CallProgress:
    """How many records a stage that is one call, such as a load into a table, has done."""

    def __init__(self, store: Store, attempt_folder: str) -> None:
        self._store, self._key = store, f"{attempt_folder}/progress.json"
        self._wait_key = f"{attempt_folder}/waiting.json"
        self._due = time.monotonic() + self._store.limits.progress_seconds

    def publish_wait(self, stage_id: str, note: str | None) -> None:
        """Says that the call waits for a shared rate, or with None that it no longer does."""
        with suppress(StoreError):
            self._store.save(self._wait_key, [note] if note else [])

    def read_waits(self) -> list[str]:
        return self._store.load(self._wait_key, list[str]) or []

    def publish(self, done: int, total: int | None) -> None:
        if time.monotonic() > self._due:
            self._due = time.monotonic() + self._store.limits.progress_seconds
            with suppress(StoreError):
                self._store.save(self._key, (done, total))

    def read(self) -> tuple[int, int | None] | None:
        return self._store.load(self._key, tuple[int, int | None])


def read_progress(store: Store, plan: Plan) -> dict[int, Progress]:
    """By range, for those that have begun."""
    folder = f"{plan.folder}/progress"
    found = {int(name.removesuffix(".json")): store.load(f"{folder}/{name}", Progress) for name in store.names(folder)}
    return {number: progress for number, progress in sorted(found.items()) if progress}


@contextmanager
def reporting(store: Store, plan: Plan, number: int, measure: Callable[[], Progress]) -> Iterator[None]:
    """Publishes a range's progress every second. A thread does it, lest a slow call look like a dead task."""
    ended = threading.Event()
    samples: list[tuple[float, int]] = []
    place, arrived = None, time.monotonic()

    def publish() -> Progress:
        nonlocal place, arrived
        progress = measure()
        if place != (place := (progress.current_index, progress.current_stage)) or progress.current_index is None:
            arrived = time.monotonic()
        progress.current_seconds = int(time.monotonic() - arrived)
        if len(samples) > 2 and samples[-1][0] - samples[-2][0] < (samples[-1][0] - samples[0][0]) / _MOST_SAMPLES:
            samples.pop()
        samples.append((round(time.time(), 3), progress.counts.done - progress.kept))
        if len(samples) > _MOST_SAMPLES:
            del samples[1:-1:2]
        progress.samples, progress.running = samples, not ended.is_set()
        with suppress(StoreError):
            store.save(f"{plan.folder}/progress/{number}.json", progress)
        return progress

    def beat() -> None:
        beats = 0
        while not ended.wait(store.limits.progress_seconds):
            progress = publish()
            if (beats := beats + 1) % _BEATS_PER_LOG_LINE == 0:
                at = f"; at record {progress.current_index}: {progress.current_item}" if progress.current_item else ""
                at += f", in stage {progress.current_stage!r}" if progress.current_stage else ""
                at += f" for {progress.current_seconds:,} s" if progress.current_seconds >= _BEATS_PER_LOG_LINE else ""
                log.info(
                    "%.0f%%: %s%s",
                    100 * progress.fraction,
                    progress.counts,
                    f". {progress.pause}" if progress.pause else at,
                )

    publish()
    try:
        with alongside(beat, ended):
            yield
    finally:
        publish()


@contextmanager
def alongside(work: Callable[[], None], ended: threading.Event) -> Iterator[None]:
    """Runs `work` on a thread. It is to return once `ended` is set."""
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
