"""How the records that a remembering loop runs differ from its memory: each is added, changed or removed.

Its plan has fixed that, in a mark for each record and an entry for some (see `recovery.history`).
"""

import re
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct

from airflow_batch.engine.search.lines import values_at
from airflow_batch.engine.state.plans import LoopPlan
from airflow_batch.lists.stored import StoredList
from airflow_batch.settings import MB
from airflow_batch.stats import CACHED, NO_KEY, PENDING, SKIPPED
from airflow_batch.store import Store

Change = Literal["added", "changed", "removed"]

_WITHOUT_CHANGE = bytes([SKIPPED, CACHED, NO_KEY])
_WITHOUT_ENTRY = bytes([PENDING, SKIPPED, NO_KEY])
_NOT_PASSED_OVER = re.compile(b"[^%s]" % re.escape(bytes([SKIPPED, NO_KEY])))
_CHANGED_ENTRY = re.compile(rb'^\[(?:null|"[^"]*"),(?!%d,)\d+,.+,"changed"\]$' % CACHED, re.MULTILINE)
"""Counting the entries as text spares decoding the results that they hold."""
_MOST_COUNTED = 1000

_counted: dict[str, "ChangeCounts"] = {}
"""By the address of a plan, whose marks never change. The tab asks every second."""


class ChangeCounts(Struct, frozen=True):
    added: int = 0
    changed: int = 0
    removed: int = 0


def remembers(plan: LoopPlan) -> bool:
    """Whether the loop has `remember`. One behind a watermark has a ledger too, but no `record.change`."""
    return (plan.ledger or "").startswith("memory/")


def change_counts(store: Store, plan: LoopPlan) -> ChangeCounts | None:
    """How many of the loop's records are added, changed and removed, or None if it does not remember."""
    if not remembers(plan):
        return None
    if (counts := _counted.get(address := store.address(plan.folder))) is None:
        running = sum(len(marks.translate(None, _WITHOUT_CHANGE)) for _, marks in _marks(store, plan))
        changed = sum(_CHANGED_ENTRY.subn(b"", lines)[1] for lines in StoredList(store, plan.inherited).lines())
        if len(_counted) >= _MOST_COUNTED:
            _counted.clear()
        counts = _counted[address] = ChangeCounts(running - changed - plan.removed, changed, plan.removed)
    return counts


def changes_at(store: Store, plan: LoopPlan, indices: list[int]) -> dict[int, Change]:
    """The change of each record at these rising indices, leaving out those that are skipped or have no key."""
    changes, positions, entries = dict[int, Change](), dict[int, int](), 0
    for first, marks in _marks(store, plan) if indices and remembers(plan) else ():
        for index in (each for each in indices if first <= each < first + len(marks)):
            if (mark := marks[index - first]) == PENDING:
                changes[index] = "added"
            elif mark not in _WITHOUT_CHANGE:
                positions[entries + len(marks[: index - first].translate(None, _WITHOUT_ENTRY))] = index
        if indices[-1] < first + len(marks):
            break
        entries += len(marks.translate(None, _WITHOUT_ENTRY))
    found = values_at(StoredList(store, plan.inherited), positions)
    return changes | {positions[position]: _change_in(entry) for position, entry in found.items()}


def indices_with(store: Store, plan: LoopPlan, change: Change) -> Iterator[int]:
    if change == "removed":
        yield from range(plan.count - plan.removed, plan.count)
        return
    entries = iter(StoredList(store, plan.inherited))
    for first, marks in _marks(store, plan):
        for place in (found.start() for found in _NOT_PASSED_OVER.finditer(marks)):
            its_change = "added" if marks[place] == PENDING else _change_in(next(entries))
            if its_change == change and marks[place] != CACHED:
                yield first + place


def _change_in(entry: list[Any]) -> Change:
    change: Change = entry[3] if entry[3:] else "added"
    return change


def _marks(store: Store, plan: LoopPlan) -> Iterator[tuple[int, bytes]]:
    """The plan's marks in pieces, each with its first index. A plan that has none has all its records pending."""
    starts = range(0, plan.count, MB)
    if plan.marks is None:
        yield from ((first, bytes([PENDING]) * min(MB, plan.count - first)) for first in starts)
    elif file := store.open(plan.marks):
        with store.guard(), file:
            yield from ((first, file.read(MB)) for first in starts)
    else:
        raise store.missing(plan.marks)
