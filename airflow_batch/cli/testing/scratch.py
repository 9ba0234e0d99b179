"""A run that leaves nothing behind."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from airflow_batch.engine.observer import StandIns
from airflow_batch.engine.run import Run
from airflow_batch.engine.secret_inputs import offer_input
from airflow_batch.engine.start import start_run
from airflow_batch.engine.state.manifest import Schedule
from airflow_batch.expressions.tree import path
from airflow_batch.pipeline import Pipeline
from airflow_batch.store import Store
from airflow_batch.store.local import LocalStore


class OverlayStore(LocalStore):
    """Writes to a folder of its own, and reads what that lacks from another store, which it never changes."""

    def __init__(self, location: str, below: Store) -> None:
        super().__init__(location)
        self._below = below

    def open(self, key: str) -> BufferedReader | None:
        # A dry run takes nothing from a run that is under way, so that run's claims must not turn it away.
        return super().open(key) or (None if key.startswith("claims/") else self._below.open(key))

    def names(self, folder: str) -> list[str]:
        return sorted({*super().names(folder), *self._below.names(folder)})

    def sizes(self, folder: str) -> dict[str, int]:
        return self._below.sizes(folder) | super().sizes(folder)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with TemporaryDirectory(prefix="airflow-batch-") as name:
        yield Path(name).resolve()


def start(
    store: Store, pipeline: Pipeline, given: dict[str, Any], schedule: Schedule, stand_ins: StandIns, run_id: str = ""
) -> Run:
    run_id = run_id or f"try__{uuid4().hex[:8]}"
    offer_input(run_id, pipeline, given)  # Its secrets then need no key file.
    stored = start_run(store, pipeline.name, run_id, pipeline, given, schedule, stand_ins=stand_ins)
    return Run(store, stored.manifest, pipeline, stand_ins=stand_ins)


def output_dir(run: Run) -> str:
    return str(run.scope([]).evaluate(path("run", "output_dir")))
