"""How each stage outside a loop ended. The latest attempt counts, so beginning one withdraws the outcome before."""

import time
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from airflow_batch.engine.error_groups import ErrorGroup
from airflow_batch.engine.state.tries import next_name
from airflow_batch.lists.packing import Packed, pack, unpack
from airflow_batch.store import Store


class Outcome(Struct, omit_defaults=True):
    fingerprint: str
    """Stands for all that the stage's work depended on."""
    report: dict[str, Packed] = {}
    """The members of `stages.ID`. A loop that fails has them too."""
    error: str | None = None
    failed_records: int = 0
    errors: list[ErrorGroup] = []
    inner_failures: int = 0
    """The failures that nested loops and readers have tolerated."""
    partial_records: int = 0
    """The records that have succeeded with failures in a nested loop, which a redrive runs again."""
    nested_errors: list[ErrorGroup] = []
    ended: float = 0
    skipped: bool = False
    """Whether the stage's `when` was false."""

    @property
    def all_failed_records(self) -> int:
        """Its own, and those of the loops and readers within them."""
        return self.failed_records + sum(group.count for group in self.nested_errors)

    def member(self, name: str, store: Store) -> Any:
        return unpack(self.report[name], store) if name in self.report else None


class Start(Struct):
    stage: str
    at: float


@dataclass(frozen=True)
class Attempt:
    store: Store
    folder: str

    @classmethod
    def begin(cls, store: Store, stage_folder: str, stage_id: str) -> "Attempt":
        attempts = f"{stage_folder}/attempts"
        attempt = cls(store, f"{attempts}/{next_name(store, attempts)}")
        earlier = cls.latest(store, stage_folder)
        store.save(f"{attempt.folder}/started.json", Start(stage_id, time.time()))
        # What a finished attempt wrote stays: a later loop may know its records by it.
        if earlier and earlier.outcome() is None:
            store.delete(earlier.folder)
        return attempt

    @classmethod
    def latest(cls, store: Store, stage_folder: str) -> "Attempt | None":
        names = store.names(attempts := f"{stage_folder}/attempts")
        return cls(store, f"{attempts}/{names[-1]}") if names else None

    def start(self) -> Start | None:
        return self.store.load(f"{self.folder}/started.json", Start)

    def outcome(self) -> Outcome | None:
        return self.store.load(f"{self.folder}/outcome.json", Outcome)

    def end(self, outcome: Outcome, **report: Any) -> Outcome:
        outcome.report = {name: pack(value, self.store, self.folder) for name, value in report.items()}
        outcome.ended = time.time()
        self.store.save(f"{self.folder}/outcome.json", outcome, durable=True)
        return outcome


def latest_outcome(store: Store, stage_folder: str) -> Outcome | None:
    attempt = Attempt.latest(store, stage_folder)
    return attempt.outcome() if attempt else None
