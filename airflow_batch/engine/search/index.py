"""The index of runs, by which a look at many runs takes few reads.

    index/changes/PIPELINE.RUN.TIME    an empty file, which a run writes before it starts, ends or is removed
    index/PIPELINE/runs.json           the summary of each of its runs
    index/PIPELINE/recent.json         those of the latest ones, and the sums over all
    index/PIPELINE/keys.json, keys/    which runs have held which key (see `key_index`)

It is only a cache. A run that has a note in `changes` is read from its own files, and the note is removed only after
the index has its final summary. So a crash leaves the index slower, and never wrong. Whatever is missing or damaged
is made again by whoever needs it next.
"""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from msgspec import Struct

from airflow_batch.engine.search.key_index import index_keys, load_cached
from airflow_batch.engine.search.summaries import RunSummary, summarize
from airflow_batch.engine.state.ages import milliseconds
from airflow_batch.engine.state.locks import locked
from airflow_batch.engine.state.manifest import CHANGES, StoredRun
from airflow_batch.errors import StoreError
from airflow_batch.store import Store, key_part
from airflow_batch.store.local import LocalStore

log = logging.getLogger(__name__)

_A = TypeVar("_A")
_B = TypeVar("_B")

RECENT_RUNS = 14
_READS_AT_ONCE = 16
_ABANDONED_SECONDS = 86400
"""An unfinished run that has stayed the same for so long is no longer read afresh, until it writes another note."""


class Recent(Struct):
    """A pipeline's latest runs, with the number and the size of all its runs."""

    runs: list[RunSummary]
    """The latest first."""
    count: int
    size: int

    @classmethod
    def of(cls, summaries: Iterable[RunSummary]) -> "Recent":
        runs = _listed(summaries := list(summaries))
        return cls(runs[:RECENT_RUNS], len(runs), sum(each.size for each in summaries))


class _Index(Struct):
    revision: str = ""
    runs: dict[str, RunSummary] = {}
    """By the name of each one's folder."""


def stored_runs(store: Store, pipeline: str | None = None) -> list[RunSummary]:
    """The runs of one pipeline or of all, the latest first."""
    notes, parts = _notes(store), [key_part(pipeline)] if pipeline else store.names("runs")
    return _listed(run for runs in each_of(store, lambda part: _read(store, part, notes[part]), parts) for run in runs)


def recent_runs(store: Store, pipelines: list[str]) -> dict[str, Recent]:
    """The latest runs of each pipeline. It takes one read for each that has no run under way."""
    notes, stored = _notes(store), set(store.names("runs"))

    def recent(pipeline: str) -> Recent:
        if (part := key_part(pipeline)) not in stored:
            return Recent.of([])
        known = None if notes[part] else load_cached(store, f"index/{part}/recent.json", Recent)
        return known or Recent.of(_read(store, part, notes[part], saves=not notes[part]))

    return dict(zip(pipelines, each_of(store, recent, pipelines), strict=True))


def update_index(store: Store, pipeline: str) -> None:
    """Brings the index up to date after a run has ended or been removed, so that a later look need not."""
    try:
        index_keys(store, pipeline, stored_runs(store, pipeline))
    except Exception as error:  # Whatever goes wrong with a cache must not fail a run that has done its work.
        log.warning("The index of runs was not updated, which only makes the Batch page slower: %s", error)


def each_of(store: Store, read: Callable[[_A], _B], things: list[_A]) -> list[_B]:
    """`read` of each thing, in order. The reads run side by side on an object store, whose requests are slow."""
    if isinstance(store, LocalStore) or len(things) < 2:
        return list(map(read, things))
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        return list(pool.map(read, things))


def _listed(summaries: Iterable[RunSummary]) -> list[RunSummary]:
    runs = (each for each in summaries if not each.is_task_output)
    return sorted(runs, key=lambda each: (each.started_at, each.run_id), reverse=True)


def _notes(store: Store) -> dict[str, list[tuple[str, int]]]:
    """For each pipeline's folder, the folders of the runs that have announced a change, each with its time."""
    notes = defaultdict(list)
    for name in store.names(CHANGES):
        with suppress(ValueError):
            part, run, moment = name.split(".")
            notes[part].append((run, int(moment)))
    return notes


def _read(store: Store, part: str, notes: list[tuple[str, int]], *, saves: bool = False) -> list[RunSummary]:
    """The summaries of a pipeline's runs as they are now. The `notes` must have been listed before this call."""

    def summary_of(name: str) -> RunSummary | None:
        try:
            return summarize(run) if (run := StoredRun.at(store, f"runs/{part}/{name}")) else None
        except StoreError as error:
            if error.__cause__:  # The store itself has failed.
                raise
            log.warning("A run is left out of the index: %s", error)
            return None

    index = load_cached(store, f"index/{part}/runs.json", _Index) or _Index()
    names, noted = set(store.names(f"runs/{part}")), {name for name, _ in notes}
    runs = {name: index.runs[name] for name in (names - noted) & index.runs.keys()}
    unknown = sorted(names - runs.keys())
    runs |= {name: each for name, each in zip(unknown, each_of(store, summary_of, unknown), strict=True) if each}
    spent = [(name, moment) for name, moment in notes if _is_spent(moment, index.runs.get(name), runs.get(name))]
    if spent or runs.keys() - noted != index.runs.keys() - noted or saves:
        # Another process may be at it, or this one may have no right to write. The notes then stay.
        with suppress(StoreError), locked(store, f"index/{part}/runs.lock", wait=0):
            if (load_cached(store, f"index/{part}/runs.json", _Index) or _Index()).revision == index.revision:
                store.save(f"index/{part}/recent.json", Recent.of(runs.values()), durable=True)
                store.save(f"index/{part}/runs.json", _Index(os.urandom(8).hex(), runs), durable=True)
                for name, moment in spent:
                    store.delete(f"{CHANGES}/{part}.{name}.{moment}")
    return list(runs.values())


def _is_spent(moment: int, before: RunSummary | None, now: RunSummary | None) -> bool:
    """Whether the change that a note announced has been made, or is no longer to be expected."""
    has_ended = now is not None and now.ended_at is not None and milliseconds(now.ended_at) >= moment
    is_removed = before is not None and now is None
    return has_ended or is_removed or (before == now and moment < milliseconds(time.time() - _ABANDONED_SECONDS))
