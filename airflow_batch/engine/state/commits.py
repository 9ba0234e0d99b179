"""All that a stage's ranges have committed, seen as one."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from msgspec import structs

from airflow_batch.engine.error_groups import ErrorGroup, merged
from airflow_batch.engine.state.journal import RangeState, read_ranges
from airflow_batch.engine.state.plans import Plan
from airflow_batch.lists.stored import StoredList
from airflow_batch.stats import Counts
from airflow_batch.store import Store
from airflow_batch.values import LazyList


@dataclass(frozen=True)
class StageCommits:
    store: Store
    plan: Plan
    ranges: list[RangeState]

    @classmethod
    def read(cls, store: Store, plan: Plan) -> "StageCommits":
        return cls(store, plan, read_ranges(store, plan))

    @property
    def counts(self) -> Counts:
        return sum((state.counts for state in self.ranges), Counts())

    @property
    def offsets(self) -> list[int]:
        """What to add to the indices in each range. A reader's range cannot know how many records come before it."""
        done = [state.counts.done if self.plan.total is None else 0 for state in self.ranges]
        return list(accumulate(done, initial=0))[:-1]

    @property
    def errors(self) -> list[ErrorGroup]:
        return merged(
            structs.replace(group, index=group.index + offset)
            for state, offset in zip(self.ranges, self.offsets, strict=True)
            for group in state.errors
        )

    @property
    def output(self) -> StoredList:
        return StoredList(self.store, (commit.output for state in self.ranges for commit in state.commits))

    @property
    def failures(self) -> LazyList:
        lists = [StoredList(self.store, (commit.failures for commit in state.commits)) for state in self.ranges]
        if any(failures and offset for failures, offset in zip(lists, self.offsets, strict=True)):
            return _Renumbered(list(zip(lists, self.offsets, strict=True)))
        return StoredList(self.store, (segment for failures in lists for segment in failures.segments))

    @property
    def inner_failures(self) -> int:
        return sum(commit.inner_failures for state in self.ranges for commit in state.all_commits())

    @property
    def nested_failures(self) -> StoredList:
        return StoredList(self.store, (commit.nested for state in self.ranges for commit in state.commits))

    @property
    def nested_errors(self) -> list[ErrorGroup]:
        return merged(group for state in self.ranges for commit in state.commits for group in commit.nested_errors)

    @property
    def elapsed(self) -> float:
        """For how long any range was at work, which leaves out the waits for a task, a retry or a redrive."""
        commits = (commit for state in self.ranges for commit in state.all_commits())
        total = reached = 0.0
        for since, at in sorted((commit.since or self.plan.created, commit.at) for commit in commits):
            total, reached = total + max(at - max(since, reached), 0), max(at, reached)
        return total


def renumbered(failures: list[Any], offset: int) -> list[Any]:
    return [{**failure, "index": failure["index"] + offset} for failure in failures] if offset else failures


class _Renumbered(LazyList):
    def __init__(self, parts: list[tuple[StoredList, int]]) -> None:
        self._parts = parts

    def blocks(self) -> Iterator[list[Any]]:
        for failures, offset in self._parts:
            for block in failures.blocks():
                yield renumbered(block, offset)
