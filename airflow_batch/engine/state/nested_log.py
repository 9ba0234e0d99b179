"""The finished work of a range's nested loops, which the journal has no place for (see `loop.tracking`).

Its files are never rewritten, and what they say stays true, so those of all tries count, even of a superseded one.
"""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

from airflow_batch.engine.state.plans import Plan
from airflow_batch.errors import LimitError
from airflow_batch.store import Store
from airflow_batch.values import decode, encode

if TYPE_CHECKING:
    from sqlite3 import Connection

log = logging.getLogger(__name__)

Work = dict[str, dict[str, Any]]
"""One outermost record's entries, by seed."""


def _folder(plan: Plan, number: int) -> str:
    return f"{plan.folder}/nested/{number}"


class NestedLogWriter:
    def __init__(self, store: Store, plan: Plan, number: int, *, durable: bool) -> None:
        self.interval = float("inf")
        """How often it writes by itself, since a long nested loop keeps its range from taking checkpoints."""
        self._store, self._folder, self._durable = store, _folder(plan, number), durable
        self._entries: dict[int, list[tuple[str, dict[str, Any]]]] = {}
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._written_at = time.monotonic()

    def publish(self, index: int, seed: str, entry: dict[str, Any]) -> None:
        with self._lock:
            self._entries.setdefault(index, []).append((seed, entry))
        if time.monotonic() > self._written_at + self.interval and not self._writing.locked():
            self.flush()

    def drop(self, index: int) -> None:
        """The record has succeeded whole, so nothing will ask for its entries."""
        with self._lock:
            self._entries.pop(index, None)

    def flush(self) -> None:
        with self._writing:
            with self._lock:
                entries, self._entries = self._entries, {}
            if lines := b"".join(_line(index, *entry) for index, each in entries.items() for entry in each):
                self._store.put(f"{self._folder}/{os.urandom(8).hex()}.jsonl", lines, durable=self._durable)
            self._written_at = time.monotonic()


def _line(index: int, seed: str, entry: dict[str, Any]) -> bytes:
    try:
        return b"%d %s\n" % (index, encode([seed, entry]))
    except LimitError:
        log.warning("A result within record %d is too large to keep, so a redrive would make its calls again.", index)
        return b""


class NestedWork:
    """The entries of earlier tries, in a temporary database, as there may be more than memory holds."""

    def __init__(self, database: "Connection") -> None:
        self._database = database

    def add_to(self, work: dict[int, Work], start: int, stop: int) -> None:
        """Adds the entries of the records from `start` to `stop`, by their position from `start`."""
        query = "select record, entry from entries where record >= ? and record < ?"
        for index, text in self._database.execute(query, (start, stop)):
            seed, entry = decode(text)
            known = work.setdefault(index - start, {}).setdefault(seed, {})
            known |= {"calls": known.get("calls", {}) | entry["calls"]} if "calls" in entry else entry


@contextmanager
def nested_work(store: Store, plan: Plan, number: int, start: int) -> Iterator[NestedWork | None]:
    """What earlier tries have logged of a range's records from `start` on, if anything."""
    if not (names := store.names(folder := _folder(plan, number))):
        yield None
        return
    import sqlite3

    with closing(sqlite3.connect("", check_same_thread=False)) as database:
        database.execute("create table entries (record integer, entry blob)")
        for name in names:
            # A power cut may have left the last line of a file that was not flushed cut short.
            lines = (line.partition(b" ") for line in (store.get(f"{folder}/{name}") or b"").split(b"\n")[:-1])
            rows = ((int(index), entry) for index, _, entry in lines if int(index) >= start)
            database.executemany("insert into entries values (?, ?)", rows)
        database.execute("create index by_record on entries (record)")
        yield NestedWork(database)
