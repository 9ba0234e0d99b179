"""How many records have failed in the other ranges, so that a loop stops soon after it is past its limit."""

from functools import cached_property

from airflow_batch.engine.state.journal import read_range
from airflow_batch.engine.state.plans import Plan
from airflow_batch.store import Store


class FailureCounts:
    """Only a range that has had failures publishes a count, so in a healthy loop a check costs one empty listing."""

    def __init__(self, store: Store, plan: Plan, number: int) -> None:
        self._store, self._plan, self._folder, self._number = store, plan, f"{plan.folder}/tallies", number
        self._published: int | None = None

    def publish(self, try_name: str, generation: int, failed: int) -> None:
        if failed != self._published and (failed or self._number in self._latest()):
            self._store.save(f"{self._folder}/{self._number}.{try_name}", (generation, failed))
        self._published = failed

    @cached_property
    def before(self) -> int:
        """In the ranges before this one, which have ended. A sequential loop must stop exactly, so commits count."""
        earlier = (number for number in self._latest() if number < self._number)
        return sum(read_range(self._store, self._plan, number).counts.failed for number in earlier)

    def beside(self, generation: int) -> int:
        """In all other ranges. Failures from before a redrive are about to run again, and do not count."""
        others = (self._read(name) for number, name in self._latest().items() if number != self._number)
        return sum(failed for when, failed in others if when == generation)

    def _latest(self) -> dict[int, str]:
        return {int(name.partition(".")[0]): name for name in self._store.names(self._folder)}

    def _read(self, name: str) -> tuple[int, int]:
        return self._store.load(f"{self._folder}/{name}", tuple[int, int]) or (0, 0)
