"""Removes old runs from the work store. Watermarks, memories and all in `run.output_dir` are spared."""

import logging
import time
from collections.abc import Iterator
from datetime import datetime

from airflow_batch.durations import seconds
from airflow_batch.engine.recovery.memories import release
from airflow_batch.engine.state.manifest import StoredRun, runs_folder
from airflow_batch.errors import StoreError
from airflow_batch.settings import settings
from airflow_batch.store import Store

log = logging.getLogger(__name__)


def old_runs(store: Store, age: float, pipeline: str | None = None, *, unfinished: bool = False) -> Iterator[StoredRun]:
    """The runs that ended more than `age` seconds ago; with `unfinished`, also those that began then and have not."""
    folders = [runs_folder(pipeline)] if pipeline else [f"runs/{name}" for name in store.names("runs")]
    for home in (f"{folder}/{name}" for folder in folders for name in store.names(folder)):
        if run := StoredRun.at(store, home):
            end = run.end()
            since = end.at if end else datetime.fromisoformat(run.manifest.started_at).timestamp()
            if (end or unfinished) and since < time.time() - age:
                yield run


def remove(run: StoredRun) -> None:
    release(run)
    run.note_change()
    # The manifest goes first, so that a run which is half removed cannot be redriven into repeating its effects.
    run.store.delete(f"{run.home}/pin.json")
    run.store.delete(run.home)


def apply_retention(current: StoredRun) -> None:
    if retention := settings().retention:
        try:
            for run in old_runs(current.store, seconds(retention), current.manifest.pipeline):
                if run.home != current.home:
                    remove(run)
        except (StoreError, ValueError) as error:  # This says nothing of the run that has just ended.
            log.warning("[batch] retention was not applied: %s", error)
