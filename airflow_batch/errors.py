"""The error taxonomy. What the engine does about an error follows from its type, and is decided here alone.

    BatchError       A mistake in the pipeline or its data. It is shown as a message, without a traceback.
      ServiceError   Another system failed a call. It says whether the call may be repeated.
      BudgetError    A stage may spend no more. That fails the loop, and never a record.
      OutageError    A service stayed down. That fails the loop, and never a record.
      NotReadyError  What a stage waits for is not there yet.
    TASK_ERRORS      The machine or the work store failed. That fails the task, and never a record.

Any error that is a `ConnectionError` or a `TimeoutError` is transient, whoever raised it.
"""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import NoReturn


class BatchError(Exception):
    """A mistake in the pipeline or its data. Running the task again would not help, so it is not retried."""


class LimitError(BatchError):
    """Something is larger, or nested more deeply, than a stated limit allows."""


class ExpectationError(BatchError):
    """A check of a stage's `expect` does not hold, or cannot be evaluated."""


class BudgetError(BatchError):
    """A stage's `budget` allows no further call. The loop fails, and its remaining records stay unprocessed."""


class StoreError(Exception):
    """The work store failed. This fails the task, which may be retried, and never a record."""


TASK_ERRORS = (StoreError, MemoryError)
TRANSIENT_ERRORS = (ConnectionError, TimeoutError)


class ServiceError(BatchError):
    """Another system failed a call. A subclass for failures that are no fault of the record is also transient."""

    repeatable = False
    """Another attempt cannot do anything twice: the call never arrived, was rolled back, or is idempotent."""
    unreachable = False
    """No connection could be made, so the failure says nothing about the record."""
    partly_applied = False
    """Some of the call's changes may have stayed, so no part of it is sent again, not even to isolate a record."""
    permanent = False
    """The same call would get the same answer, as with a 404. Only a `retry` that names the error repeats it."""
    retry_after: float | None = None
    """The seconds that the service asked us to wait."""
    attempts = 1
    """The most calls that a stage without `retry` makes, if the error is `repeatable`."""
    first_delay = 1.0
    """The pause before the second of those calls."""


class OutageError(BatchError):
    """A service has been down for longer than its loop waits. The loop fails, and its records stay unprocessed."""


class NotReadyError(BatchError):
    """What a stage waits for is not there yet. The stage is run again until `patience` seconds have passed."""

    def __init__(self, message: str, patience: float, interval: float | None = None) -> None:
        super().__init__(message, patience, interval)
        self.patience = patience
        self.interval = interval
        """The seconds between two checks, if the stage states them."""

    def __str__(self) -> str:
        return str(self.args[0])

    def given_up(self) -> str:
        return f"Gave up after waiting for {self.patience:g} s: {self}"


class Interrupted(BaseException):
    """The process was told to stop. Like KeyboardInterrupt, it passes through handlers' `except Exception`."""

    @classmethod
    def raise_on_signal(cls, *_: object) -> NoReturn:
        raise cls


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that proposes the known word closest to `word`, or lists them all if none is close."""
    choices = {choice.lower(): choice for choice in sorted(known)}
    if close := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {choices[close[0]]!r}?"
    return f"Known: {', '.join(choices.values())}." if 0 < len(choices) <= 25 else ""
