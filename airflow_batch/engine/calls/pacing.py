"""When a stage's next call may start: under its `rate_limit` and its `budget`, and once its service allows."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

from airflow_batch.engine.calls.budgets import Budget
from airflow_batch.engine.calls.executors import Executor, ThreadExecutor
from airflow_batch.engine.calls.outages import RecordAbandoned
from airflow_batch.engine.calls.rates import Rate
from airflow_batch.errors import BudgetError, StoreError, plural
from airflow_batch.pipeline.model import Stage
from airflow_batch.pipeline.spec import SharedRate
from airflow_batch.retries import run_blocking
from airflow_batch.store import Store, key_part

_POLL_SECONDS = 0.002


@dataclass(frozen=True)
class Share:
    """A task's part of `max_parallel`. The parts add up to the limit, so no task asks another."""

    number: int = 0
    """This task's place among the loop's tasks."""
    tasks: int = 1
    at_once: int = 1
    """How many of the tasks can run at the same time."""

    def of(self, limit: int) -> int:
        each, spare = divmod(limit, self.at_once)
        return max(each + (self.tasks == self.at_once and self.number < spare), 1)


@dataclass(frozen=True)
class Sharing:
    """Where a task meets the others with which it shares rates and budgets. Without a store, it meets none."""

    store: Store | None = None
    folder: str = ""
    """The folder, in the store, of the stage that this task works on."""
    is_split: bool = False
    """Whether that stage has further tasks."""
    on_wait: Callable[[str, str | None], None] = lambda stage_id, note: None
    """Called with a note for people when a stage begins to wait for a shared rate, and with None when it stops."""

    def rate(self, stage: Stage) -> Rate | None:
        if not stage.calls_per_second:
            return None
        if isinstance(limit := stage.spec.rate_limit, SharedRate):
            on_wait = partial(self._tell, stage.id, limit.shared)
            return Rate(stage.calls_per_second, self.store, f"rates/{key_part(limit.shared)}", on_wait)
        store = self.store if self.is_split else None
        return Rate(stage.calls_per_second, store, f"{self.folder}/rates/{key_part(stage.id)}")

    def budget(self, stage: Stage) -> Budget | None:
        return None if stage.spec.budget is None else Budget(stage, self.store, self.folder)

    def _tell(self, stage_id: str, name: str, wait: tuple[float, int] | None) -> None:
        note = None
        if wait:
            rate, tasks = wait
            stated = f"{rate:.4g}/s" if rate >= 1 else f"{60 * rate:.4g}/m"
            note = f"Stage {stage_id!r} is waiting for the shared rate {name!r}: {stated} for {tasks} "
            note += f"{plural('task', tasks)}."
        self.on_wait(stage_id, note)


def take_turn(store: Store, stage: Stage) -> None:
    """Waits for the turn of a reader or the like, which counts as one call under its shared rate."""
    if rate := Sharing(store).rate(stage):
        with closing(Pacer(rate, None, ThreadExecutor())) as pacer:
            run_blocking(pacer.turn())


class Pacer:
    """Lets a stage's calls start one by one, in the order in which they came."""

    def __init__(self, rate: Rate | None, budget: Budget | None, executor: Executor) -> None:
        self.budget, self._rate, self._sleep = budget, rate, executor.sleep
        self.has_limits = bool(rate or budget)
        self._held_until = 0.0
        self._queue = executor.semaphore()
        self._queue.release()

    def hold(self, seconds: float) -> None:
        """Lets no call start for a while, as the service has asked."""
        self._held_until = max(self._held_until, time.monotonic() + seconds)

    async def turn(self, is_new: bool = True) -> None:
        """Waits until a call may start. A call that is not new has been counted against the budget before."""
        since = time.monotonic()
        if not self.has_limits and self._held_until <= since:
            return
        await self._queue.acquire()
        try:
            while pause := self._take(since, self.budget if is_new else None):
                await self._sleep(pause)
        except BudgetError:
            raise RecordAbandoned from None  # The calls in flight are paid for, so the loop lets them finish.
        finally:
            self._queue.release()

    def close(self) -> None:
        for holder in (self._rate, self.budget):
            with suppress(StoreError):  # The others will take the task for dead, which is safe.
                if holder:
                    holder.close()

    def _take(self, since: float, budget: Budget | None) -> float:
        """0 if the call has its turn, or else the seconds after which to ask again."""
        if budget and not budget.allows_call():
            return _POLL_SECONDS
        if (held := self._held_until - time.monotonic()) > 0:
            return held
        if self._rate and (pause := self._rate.take(max(since, self._held_until))):
            return pause
        return _POLL_SECONDS if budget and not budget.take() else 0
