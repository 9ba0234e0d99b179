"""What earlier tries, generations, plans and runs have settled, so that no record that has succeeded runs again.

A plan's `marks` file has a byte for each item. `PENDING` and `SKIPPED` say all there is to say. So does `NO_KEY`. Any
other byte stands for the next of its `inherited` entries: `[seed, mark, result, change]`. The seed is what the
record's `record.key` is made from, and the result of one that is still to run is its nested loops' finished work.
"""

import heapq
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, compress, dropwhile, repeat
from operator import itemgetter
from typing import Any

from airflow_batch.engine.loop.blocks import RecordBlock
from airflow_batch.engine.loop.keys import NullKeyError
from airflow_batch.engine.state.journal import Commit, RangeState, read_range
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.nested_log import nested_work
from airflow_batch.engine.state.plans import LoopPlan, latest_plan
from airflow_batch.errors import BatchError
from airflow_batch.lists.stored import StoredList, decode_block
from airflow_batch.settings import MB
from airflow_batch.stats import FILTERED, IN_OUTPUT, NO_KEY, PENDING, SKIPPED, SUCCEEDED
from airflow_batch.store import Store

_WITHOUT_ENTRY = bytes([PENDING, SKIPPED, NO_KEY])
_NOT_PLAIN = re.compile(b"[^%s]" % re.escape(bytes([PENDING, SKIPPED])))
_NOT_SKIPPED_FLAGS = bytes(mark != SKIPPED for mark in range(256))

RESULTS_NOT_KEPT = "collect_results was false when some records succeeded, so it cannot be true in this run."

_Settled = tuple[int, int, Any]
"""A record's index, mark and result."""


def blocks_from(
    store: Store,
    plan: LoopPlan,
    number: int,
    state: RangeState,
    start: int,
    decode: Callable[[bytes, bool], Sequence[Any]] = decode_block,
    *,
    with_results: bool = True,
) -> Iterator[RecordBlock]:
    """The items of a range from `start` on, with the outcomes of those that need not run filled in."""
    stop = plan.ranges[number].stop
    sources = [source for layer in state.layers for source in _sources(store, layer, start, with_results)]
    settled = heapq.merge(*sources, key=itemgetter(0))
    upcoming = next(settled, None)
    with ExitStack() as stack:
        inheritance = stack.enter_context(closing(_Inheritance(store, plan, plan.marks, start))) if plan.marks else None
        nested = stack.enter_context(nested_work(store, plan, number, start)) if plan.has_nested_loops else None
        for items in StoredList(store, plan.items).decoded(start, stop, decode):
            block = RecordBlock(start, items)
            start += len(items)
            if inheritance:
                inheritance.fill_in(block)
            if nested:
                nested.add_to(block.nested_work, block.start, start)
            while upcoming and upcoming[0] < start:
                index, mark, result = upcoming
                block.marks[index - block.start], block.results[index - block.start] = mark, result
                upcoming = next(settled, None)
            if block.marks.count(PENDING) < len(items):
                block.skip_settled()
            yield block


class _Inheritance:
    """Reads a plan's marks and entries in step with its items."""

    def __init__(self, store: Store, plan: LoopPlan, key: str, start: int) -> None:
        self._store, self._key, self._marks = store, key, store.open(key)
        skipped = sum(
            len(self._read(min(MB, start - at)).translate(None, _WITHOUT_ENTRY)) for at in range(0, start, MB)
        )
        entries = StoredList(store, plan.inherited)
        self._entries = chain.from_iterable(entries.between(skipped, len(entries)))

    def fill_in(self, block: RecordBlock) -> None:
        block.marks[:] = marks = self._read(len(block.items))
        for position in (found.start() for found in _NOT_PLAIN.finditer(marks)):
            if marks[position] == NO_KEY:
                block.marks[position], block.rejected[position] = PENDING, NullKeyError("The record's key is null.")
                continue
            seed, block.marks[position], result, *change = next(self._entries)
            if seed:
                block.seeds[position] = seed
            if change:
                block.changes[position] = change[0]
            if block.marks[position] != PENDING:
                block.results[position] = result
            elif result:
                block.nested_work[position] = result
        block.inherited = bytes(block.marks)

    def close(self) -> None:
        if self._marks:
            self._marks.close()

    def _read(self, count: int) -> bytes:
        with self._store.guard():
            if self._marks is None or len(marks := self._marks.read(count)) < count:
                raise self._store.missing(self._key)
        return marks


def _sources(store: Store, commits: list[Commit], start: int, with_results: bool) -> Iterator[Iterator[_Settled]]:
    """Each in index order."""
    if commits and (stop := commits[-1].stop) > start:
        settled = chain.from_iterable(_settled(store, each, with_results) for each in commits if each.stop > start)
        yield dropwhile(lambda each: each[0] < start, settled)
    stop = max(start, commits[-1].stop if commits else 0)
    # There is at most a window of these, but in so many files that they cannot all be open at once.
    ahead = StoredList(store, (commit.ahead for commit in commits if commit.ahead_stop > stop))
    yield iter(sorted((each for each in ahead if each[0] >= stop), key=itemgetter(0)))


def _settled(store: Store, commit: Commit, with_results: bool) -> Iterator[_Settled]:
    # There are no results without `collect_results`.
    results = chain(StoredList(store, [commit.output] if with_results else []), repeat(None))
    if commit.marks is None:
        return zip(range(commit.start, commit.stop), repeat(SUCCEEDED), results, strict=False)
    if (marks := store.get(commit.marks)) is None:
        raise store.missing(commit.marks)
    # Most of a remembering loop's records are skipped.
    marked = compress(enumerate(marks, commit.start), marks.translate(_NOT_SKIPPED_FLAGS))
    outcomes = ((index, mark, next(results) if mark in IN_OUTPUT else None) for index, mark in marked)
    return (each for each in outcomes if each[1] in (SUCCEEDED, FILTERED))


def latest_variables(plan: LoopPlan, states: list[RangeState]) -> tuple[int, dict[str, Any]]:
    """The last turn that these ranges have had at the variables, and how it left them."""
    turns = [(each.turn, each.variables) for state in states for each in state.all_commits() if each.variables]
    return max(reversed(turns), key=itemgetter(0), default=(0, plan.variables or {}))


def failures_are_final(run: StoredRun, stage_id: str) -> bool:
    """Failures that a loop tolerated cannot run after the records that followed them have changed its variables."""
    outcome = run.last_outcome(stage_id)
    if outcome is None or outcome.error or not outcome.failed_records or not outcome.member("variables", run.store):
        return False
    plan = latest_plan(run.store, run.stage_folder(stage_id))
    # Commits hold variables only if the loop sets them.
    states = [read_range(run.store, plan, 0)] if plan and plan.ranges else []
    return any(commit.variables is not None for state in states for commit in state.all_commits())


def were_results_kept(states: list[RangeState]) -> bool:
    commits = (commit for state in states for commit in state.all_commits())
    return not any(commit.counts.succeeded and not (commit.output and commit.output.count) for commit in commits)


def check_results_were_kept(states: list[RangeState]) -> None:
    if not were_results_kept(states):
        raise BatchError(RESULTS_NOT_KEPT)
