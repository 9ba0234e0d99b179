"""A stage's `budget`, which the tasks of its run take in small portions, by leases.

A task stores its claim to a portion before it spends any of it, and gives back the rest when it ends. What a task that
was killed had claimed counts as spent, so a kill may waste a portion, but cannot let the budget be passed.
"""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from airflow_batch.engine.state.leases import Lease, LeaseHolder, read_leases
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.progress import Spending
from airflow_batch.errors import BudgetError
from airflow_batch.pipeline.model import Stage
from airflow_batch.pipeline.spec import Budget as BudgetSpec
from airflow_batch.store import Store, key_part
from airflow_batch.values import as_decimal, exact_number

_ZERO = Decimal(0)
_ENDED = "-spent-"
"""A task that ends leaves an empty file, whose name has its sum after this. One listing then covers all such tasks."""
_PORTIONS = 50
"""A portion is at most the budget divided by this, plus what the calls in flight are likely to cost."""
_SMALLEST_PORTIONS = 1000


class BudgetLease(Lease):
    """What one task has spent of a budget, and how much it has set aside."""

    spent: Decimal
    claimed: Decimal
    """The sum of `spent` and the portion that the task may still spend."""


class Budget(LeaseHolder[BudgetLease]):
    """One task's view of a stage's budget. Without a store, the task has the whole budget to itself."""

    is_durable = True

    def __init__(self, stage: Stage, store: Store | None = None, loop_folder: str = "") -> None:
        super().__init__(store, _folder(loop_folder, stage))
        spec = stage.spec.budget
        assert spec is not None
        self._stage_id, self._counts_calls = stage.id, _counts_calls(stage)
        self._limit = as_decimal(spec.limit if isinstance(spec, BudgetSpec) else spec)
        self._smallest = Decimal(1) if self._counts_calls else self._limit / _SMALLEST_PORTIONS
        self.refusal: str | None = None
        """Why no call may start any more, once one has been refused."""
        self._spent = self._spent_before = self._proposed = _ZERO
        self._granted = _ZERO if store else self._limit
        self._spent_elsewhere = self._claimed_elsewhere = self._ended = _ZERO
        self._tasks, self._answers, self._in_flight = 1, 0, 0
        self._is_wanted = False

    @property
    def spending(self) -> Spending:
        amounts = (self._spent + self._spent_elsewhere, self._limit)
        spent, limit = (float(each) if each % 1 else int(each) for each in amounts)
        return Spending(spent, limit, self._counts_calls)

    def allows_call(self) -> bool:
        """Whether a call may start, which it may not while the task waits for a portion.

        Raises `BudgetError` once the budget is spent.
        """
        with self._lock:
            return self._allows_call()

    def take(self) -> bool:
        """Like `allows_call`, but also counts a call that is allowed."""
        with self._lock:
            if (is_allowed := self._allows_call()) and self._counts_calls:
                self._spent += 1
            return is_allowed

    def charge(self, cost: Decimal) -> None:
        with self._lock:
            self._spent, self._answers = self._spent + cost, self._answers + 1
            if self._spent > self._granted:
                self._is_due.set()

    def add_in_flight(self, count: int) -> None:
        with self._lock:
            self._in_flight += count

    def refuse(self, reason: str) -> None:
        """Stops all further calls. The first `reason` is kept, and continues a sentence that starts with the stage."""
        self.refusal = self.refusal or f"Stage {self._stage_id!r} {reason}"

    def _allows_call(self) -> bool:
        self._keep_renewed()
        if self._spent + self._spent_elsewhere >= self._limit:
            self.refuse(
                f"has spent its budget: {self.spending}. The remaining records are unprocessed. "
                "To go on, raise the budget and redrive; what was spent still counts. See docs/guards.md#budgets."
            )
        if self.refusal:
            raise BudgetError(self.refusal)
        if self._spent < self._granted:
            return True
        self._is_wanted = True
        self._is_due.set()
        return False

    def _read(self, store: Store) -> dict[str, BudgetLease]:
        self._ended, leases = _read(store, self._folder, self._name)
        return leases

    def _propose(self) -> BudgetLease:
        """The task's next lease, whose portion lasts for about two renewals.

        Portions shrink towards the end of the budget, so that little of it lies unused.
        """
        free = max(self._limit - self._claimed_elsewhere - self._spent, _ZERO)
        portion = min(2 * (self._spent - self._spent_before), self._limit / _PORTIONS)
        portion = min(portion + self._likely_in_flight(), free / (2 * self._tasks))
        portion = portion // self._smallest * self._smallest if self._smallest else _ZERO
        if self._is_wanted:
            portion = max(portion, min(self._smallest, free))
        self._proposed, self._spent_before, self._is_wanted = self._spent + portion, self._spent, False
        self._granted = min(self._granted, self._proposed)
        return BudgetLease(self._spent, self._proposed)

    def _likely_in_flight(self) -> Decimal:
        """What the calls in flight will cost, judging by the answers so far."""
        return self._in_flight * self._spent / self._answers if self._answers else _ZERO

    def _settle(self, alive: dict[str, BudgetLease], dead: dict[str, BudgetLease]) -> bool:
        """Grants as much of the proposal as the other tasks' leases leave free.

        Returns whether a call is waiting for what another task has claimed but not yet spent.
        """
        gone = self._ended + _claimed(dead.values())
        self._spent_elsewhere = gone + sum(lease.spent for lease in alive.values())
        self._claimed_elsewhere, self._tasks = gone + _claimed(alive.values()), len(alive) + 1
        self._granted = max(self._granted, min(self._proposed, self._limit - self._claimed_elsewhere))
        is_short = self._spent >= self._limit - self._claimed_elsewhere
        return is_short and self._is_wanted and self._spent + self._spent_elsewhere < self._limit

    def _leave(self, store: Store) -> None:
        with self._lock:
            self._granted, spent = _ZERO, self._spent + self._likely_in_flight()
        store.put(f"{self._folder}/{self._name}{_ENDED}{spent:f}", b"", durable=True)


def _counts_calls(stage: Stage) -> bool:
    return not (isinstance(stage.spec.budget, BudgetSpec) and stage.spec.budget.cost is not None)


def _folder(loop_folder: str, stage: Stage) -> str:
    """Calls and costs are kept apart, as an edit may turn one kind of budget into the other."""
    return f"{loop_folder}/budgets/{key_part(stage.id)}/{'calls' if _counts_calls(stage) else 'cost'}"


def _read(store: Store, folder: str, own: str = "") -> tuple[Decimal, dict[str, BudgetLease]]:
    """What the tasks that have ended have spent, and the leases of all others."""
    names = [name.partition(_ENDED) for name in store.names(folder)]
    ended = {name: Decimal(spent) for name, _, spent in names if spent}
    others = {name for name, _, _ in names} - ended.keys() - {own}
    return sum(ended.values(), _ZERO), read_leases(store, folder, others, BudgetLease)


def _claimed(leases: Iterable[BudgetLease]) -> Decimal:
    return sum((lease.claimed for lease in leases), _ZERO)


def spent_in(run: StoredRun, loop: Stage) -> dict[str, Any]:
    """What a loop's `stats` gain from its stages' budgets, once its tasks have ended."""
    spent = {}
    for stage in (stage for stage in loop.family() if stage.spec.budget is not None):
        ended, killed = _read(run.store, _folder(run.stage_folder(loop.id), stage))
        total = ended + _claimed(killed.values())
        spent[stage.id] = exact_number(total) if total % 1 else int(total)
    return {"spent": spent} if spent else {}


def note_refusal(run: StoredRun, loop: Stage, refusal: str) -> None:
    """Tells the loop's other tasks that it has failed. A redrive is a new generation, and tries again."""
    run.store.save(_refusal_key(run, loop), f"Loop {loop.id!r} failed. {refusal}")


def budget_error(run: StoredRun, loop: Stage) -> BudgetError | None:
    if all(stage.spec.budget is None for stage in loop.family()):
        return None
    return BudgetError(message) if (message := run.store.load(_refusal_key(run, loop), str)) else None


def _refusal_key(run: StoredRun, loop: Stage) -> str:
    return f"{run.stage_folder(loop.id)}/budgets/refused-{run.manifest.generation}.json"
