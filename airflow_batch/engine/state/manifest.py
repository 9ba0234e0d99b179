"""What a run fixes when it starts, and where its work is."""

import time
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from airflow_batch.engine.state.ages import Age, milliseconds
from airflow_batch.engine.state.outcomes import Attempt, Outcome, latest_outcome
from airflow_batch.engine.state.previous import PreviousRun, note_end
from airflow_batch.engine.state.watermarks import Watermark
from airflow_batch.store import Store, key_part

CHANGES = "index/changes"


class AssetEvent(Struct, frozen=True, forbid_unknown_fields=True):
    """An update of an asset that has started a run: one member of `run.events`."""

    asset: str | None = None
    extra: dict[str, Any] = {}
    dag_id: str | None = None
    run_id: str | None = None
    at: str | None = None


class Schedule(Struct, frozen=True):
    """What the scheduler says of a run. Its times are in UTC."""

    logical_date: str | None = None
    data_interval_start: str | None = None
    data_interval_end: str | None = None
    is_backfill: bool = False
    events: tuple[AssetEvent, ...] = ()


class SealedInput(Struct):
    """The secrets of a run's input, in whose places the stored input has a mask."""

    places: list[tuple[str | int, ...]]
    token: str | None
    """Their values, encrypted. None where there was no key."""


class DagRunKey(Struct, frozen=True):
    """Tells an Airflow run from a deleted one that had the same id."""

    run_after: str | None
    start_date: str | None
    """A clear resets it."""
    clear_number: int

    def continues(self, earlier: "DagRunKey") -> bool:
        if self.clear_number == earlier.clear_number:
            return self == earlier
        return self.clear_number > earlier.clear_number and self.run_after == earlier.run_after


class Manifest(Struct):
    pipeline: str
    run_id: str
    nonce: str
    generation: int
    """Rises with each redrive. Within one generation, a record that has failed is not run again."""
    started_at: str
    schedule: Schedule
    watermark: Watermark | None = None
    path: str | None = None
    """The pipeline's file. A hand-written DAG has none."""
    digest: str = ""
    input_digest: str = ""
    stages: dict[str, str] = {}
    """The component of each stage outside a loop, in the order in which they run."""
    unrepeatable: list[str] = []
    """The stages that would repeat their effects under another id: loops with effects, and appends."""
    first_started_at: str | None = None
    """Of a run that has been restarted."""
    input_digests: dict[str, str] = {}
    watermark_key: str = ""
    watermark_scope: str | None = None
    """The digest of its value."""
    dag_run: DagRunKey | None = None
    """None unless a task of Airflow's has started or redriven the run."""
    seeds_by_index: bool = False
    """Whether the run makes a nested record's `record.key` from its index."""
    variables: dict[str, str | None] = {}
    """The Airflow Variables that the pipeline reads, save for the sensitive ones."""
    secret_input: SealedInput | None = None
    previous: PreviousRun | None = None


class End(Struct):
    nonce: str
    generation: int
    at: float
    succeeded: bool
    watermark: str | None = None
    """For people: how the watermark moved, or why it stayed."""


def runs_folder(pipeline: str) -> str:
    return f"runs/{key_part(pipeline)}"


def run_home(pipeline: str, run_id: str) -> str:
    return f"{runs_folder(pipeline)}/{key_part(run_id)}"


@dataclass(frozen=True)
class StoredRun:
    """A run as the store has it. Looking at one takes no more than this; running one takes a `Run`."""

    store: Store
    manifest: Manifest

    @classmethod
    def find(cls, store: Store, pipeline: str, run_id: str) -> "StoredRun | None":
        return cls.at(store, run_home(pipeline, run_id))

    @classmethod
    def at(cls, store: Store, home: str) -> "StoredRun | None":
        manifest = store.load(f"{home}/pin.json", Manifest)
        return StoredRun(store, manifest) if manifest else None

    @property
    def home(self) -> str:
        return run_home(self.manifest.pipeline, self.manifest.run_id)

    @property
    def folder(self) -> str:
        return f"{self.home}/{self.manifest.nonce}"

    @property
    def age(self) -> Age:
        start = milliseconds(self.manifest.first_started_at or self.manifest.started_at)
        end = self.manifest.schedule.data_interval_end
        return Age(start, None if end is None else min(milliseconds(end), start))

    def newer_runs(self) -> list["StoredRun"]:
        """The pipeline's stored runs that are newer than this one. Finding them reads every run's manifest."""
        folder = runs_folder(self.manifest.pipeline)
        others = (StoredRun.at(self.store, f"{folder}/{name}") for name in self.store.names(folder))
        return [other for other in others if other and other.age.is_newer_than(self.age)]

    @property
    def result_folder(self) -> str:
        """Holds the run's result, as the `output` of an attempt."""
        return f"{self.folder}/result"

    def stage_folder(self, stage_id: str) -> str:
        return f"{self.folder}/stages/{key_part(stage_id)}"

    def outcome(self, stage_id: str) -> Outcome | None:
        return latest_outcome(self.store, self.stage_folder(stage_id))

    def last_outcome(self, stage_id: str) -> Outcome | None:
        """How the stage last ended, even if it is running again now."""
        folder = f"{self.stage_folder(stage_id)}/attempts"
        outcomes = (Attempt(self.store, f"{folder}/{name}").outcome() for name in reversed(self.store.names(folder)))
        return next((outcome for outcome in outcomes if outcome and outcome.report), None)

    def begin(self, stage_id: str) -> Attempt:
        return Attempt.begin(self.store, self.stage_folder(stage_id), stage_id)

    def end(self) -> End | None:
        """None while the run is going, or if it was cut off."""
        end = self.store.load(f"{self.home}/end.json", End)
        return end if end and (end.nonce, end.generation) == (self.manifest.nonce, self.manifest.generation) else None

    def mark_ended(self, *, succeeded: bool, watermark: str | None = None) -> None:
        self.note_change()
        note_end(self, succeeded=succeeded)
        self.store.save(
            f"{self.home}/end.json",
            End(self.manifest.nonce, self.manifest.generation, time.time(), succeeded, watermark),
        )

    def note_change(self) -> None:
        """Tells the index of runs not to trust what it has of this one. It must come before the change itself."""
        name = self.home.removeprefix("runs/").replace("/", ".")
        self.store.put(f"{CHANGES}/{name}.{milliseconds(time.time())}", b"", durable=True)

    def mark_running(self) -> None:
        self.note_change()
        self.store.delete(f"{self.home}/end.json")

    def input(self) -> dict[str, Any]:
        """The run's input, with its secrets masked. Only a `Run` has them."""
        return self.store.require(f"{self.folder}/input-{self.manifest.input_digest}.json", dict[str, Any])
