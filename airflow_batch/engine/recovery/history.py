"""What earlier tries, generations and plans have settled, so that no record that has succeeded runs again."""

import heapq
from collections.abc import Iterator
from contextlib import closing
from hashlib import blake2b
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

import msgspec

from airflow_batch.engine.loop.blocks import RecordBlock
from airflow_batch.engine.loop.record_loop import key_seed
from airflow_batch.engine.state.journal import Commit, RangeState, read_ranges
from airflow_batch.engine.state.plans import LoopPlan
from airflow_batch.errors import BatchError
from airflow_batch.lists.stored import StoredList
from airflow_batch.stats import FILTERED, PENDING, SUCCEEDED
from airflow_batch.store import Store
from airflow_batch.values import decode, encode

_Settled = tuple[int, int, Any]
"""A record's index, mark and result."""


def blocks_from(store: Store, plan: LoopPlan, state: RangeState, start: int, stop: int) -> Iterator[RecordBlock]:
    """The items from `start` to `stop`, with the outcomes of those that need not run filled in."""
    sources = [source for layer in state.layers for source in _sources(store, layer, start)]
    settled = heapq.merge(*sources, key=itemgetter(0))
    upcoming = next(settled, None)
    inherited = chain.from_iterable(StoredList(store, plan.inherited).between(start, stop))
    for items in StoredList(store, plan.items).between(start, stop):
        block = RecordBlock(start, items)
        start += len(items)
        if plan.inherited:
            block.seeds, marks, block.results = map(list, zip(*(next(inherited) for _ in items), strict=True))
            block.marks[:] = marks
        while upcoming and upcoming[0] < start:
            index, mark, result = upcoming
            block.marks[index - block.start], block.results[index - block.start] = mark, result
            upcoming = next(settled, None)
        if block.marks.count(PENDING) < len(items):
            block.skip_settled()
        yield block


def _sources(store: Store, commits: list[Commit], start: int) -> Iterator[Iterator[_Settled]]:
    """Each in index order."""
    if commits and (stop := commits[-1].stop) > start:
        yield (
            each for commit in commits if commit.stop > start for each in _settled(store, commit) if each[0] >= start
        )
    stop = max(start, commits[-1].stop if commits else 0)
    # There is at most a window of these, but in so many files that they cannot all be open at once.
    ahead = StoredList(store, (commit.ahead for commit in commits if commit.ahead_stop > stop))
    yield iter(sorted((each for each in ahead if each[0] >= stop), key=itemgetter(0)))


def _settled(store: Store, commit: Commit) -> Iterator[_Settled]:
    marks = store.get(commit.marks) if commit.marks else repeat(SUCCEEDED)
    if marks is None:
        raise store.missing(str(commit.marks))
    results = chain(StoredList(store, [commit.output]), repeat(None))  # There are none without `collect_results`.
    for index, mark in zip(range(commit.start, commit.stop), marks, strict=False):
        if mark == SUCCEEDED:
            yield index, mark, next(results)
        elif mark == FILTERED:
            yield index, mark, None


def latest_variables(plan: LoopPlan, states: list[RangeState]) -> tuple[int, dict[str, Any]]:
    """The last turn that these ranges have had at the variables, and how it left them."""
    turns = [(each.turn, each.variables) for state in states for each in state.all_commits() if each.variables]
    return max(reversed(turns), key=itemgetter(0), default=(0, plan.variables or {}))


def check_results_were_kept(states: list[RangeState]) -> None:
    commits = (commit for state in states for commit in state.all_commits())
    if any(commit.counts.succeeded and not (commit.output and commit.output.count) for commit in commits):
        raise BatchError("collect_results was false when some records succeeded, so it cannot be true in this run.")


def inherit(store: Store, earlier: list[LoopPlan], plan: LoopPlan) -> Iterator[tuple[str, int, Any]]:
    """For each item of a new plan: the seed of its `record.key` and, to spare its effects, its mark and its result.

    Items may have moved, so they are matched by content, and equal ones in order. That needs an index of them all,
    which is kept on disk.
    """
    import sqlite3

    with closing(sqlite3.connect("")) as known:
        known.execute("create table known (seed text unique, content blob, mark integer, result blob)")
        upsert = "insert into known values (?, ?, ?, ?) on conflict do update set mark = ?3, result = ?4 where ?3"
        for old in earlier:
            for bounds, state in zip(old.ranges, read_ranges(store, old), strict=True):
                kept = state if old.has_effects else RangeState()
                for block in blocks_from(store, old, kept, bounds.start, bounds.stop):
                    seeds = block.seeds or [key_seed(old.folder, block.start + n) for n in range(len(block.items))]
                    rows = zip(seeds, map(_content, block.items), block.marks, map(encode, block.results), strict=True)
                    known.executemany(upsert, rows)
        # Of equal items, those that are settled are matched first, so that none of them runs again.
        known.execute("create index by_content on known (content, mark desc)")
        take = (
            "delete from known where rowid ="
            " (select rowid from known where content = ? order by mark desc, rowid limit 1)"
            " returning seed, mark, result"
        )
        for index, item in enumerate(StoredList(store, plan.items)):
            if match := known.execute(take, (_content(item),)).fetchone():
                seed, mark, result = match
                yield (seed, mark, decode(result)) if plan.has_effects else (seed, PENDING, None)
            else:
                yield key_seed(plan.folder, index), PENDING, None


def _content(item: Any) -> bytes:
    return blake2b(msgspec.json.encode(item, order="sorted"), digest_size=16).digest()
