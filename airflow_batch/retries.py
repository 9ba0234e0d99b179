"""The one retry policy, and the one loop that applies it."""

import random
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import count
from typing import Any, TypeVar

from airflow_batch.errors import TASK_ERRORS, NotReadyError, ServiceError

_T = TypeVar("_T")

MAX_DELAY = 300.0
JITTER = 0.25
"""A pause is longer by up to this share, so that calls which failed together do not come back together."""


@dataclass(frozen=True)
class RetryPolicy:
    """A stage's `retry`. For a stage without one, the policy is None, and each `ServiceError` states its own."""

    attempts: int
    delay: float
    backoff: float = 2
    max_delay: float = MAX_DELAY
    on: Collection[str] | None = None

    def covers(self, error: Exception) -> bool:
        if self.on is None:
            return not (isinstance(error, ServiceError) and error.permanent)
        names = {name for kind in type(error).__mro__ for name in (kind.__name__, f"{kind.__module__}.{kind.__name__}")}
        return not names.isdisjoint(self.on)

    def pause_after(self, attempt: int, jitter: float = 0) -> float:
        try:
            return min(self.delay * self.backoff ** (attempt - 1) * (1 + jitter), self.max_delay)
        except OverflowError:
            return self.max_delay if self.delay else 0


def pause_before_retry(policy: RetryPolicy | None, error: Exception, attempt: int, jitter: float = 0) -> float | None:
    """The seconds to wait after this attempt has failed, or None if there is to be no further one."""
    if policy is None:
        if not (isinstance(error, ServiceError) and error.repeatable) or attempt >= error.attempts:
            return None
        if error.retry_after is not None:
            return error.retry_after
        policy = RetryPolicy(error.attempts, error.first_delay)
    elif attempt >= policy.attempts or not policy.covers(error):
        return None
    return policy.pause_after(attempt, jitter)


async def with_retries(
    call: Callable[[], Awaitable[_T]], policy: RetryPolicy | None, sleep: Callable[[float], Awaitable[None]]
) -> _T:
    """The result of the first attempt that succeeds. Otherwise it raises the last attempt's error."""
    attempts = count(1)
    while True:
        try:
            return await call()
        except (NotReadyError, *TASK_ERRORS):
            raise
        except Exception as error:
            if (pause := pause_before_retry(policy, error, next(attempts), random.uniform(0, JITTER))) is None:
                if policy and policy.on and not policy.covers(error):
                    _note_near_name(error, policy.on)
                raise
        await sleep(pause)


def _note_near_name(error: Exception, names: Collection[str]) -> None:
    """Validation cannot know the user's own error classes, so a misspelt one shows only now."""
    if close := get_close_matches(type(error).__name__, names, n=1, cutoff=0.9):
        error.add_note(f"It was not retried, as retry.on names {close[0]!r} and not {type(error).__name__!r}.")


def call_with_retries(function: Callable[[], _T], policy: RetryPolicy | None) -> _T:
    """The same for code that blocks."""

    async def call() -> _T:
        return function()

    return run_blocking(with_retries(call, policy, blocking_sleep))


async def blocking_sleep(seconds: float) -> None:
    time.sleep(seconds)


def run_blocking(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Runs a coroutine in which every wait blocks. It never suspends, so it needs no event loop."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise RuntimeError("A coroutine suspended without an event loop")
