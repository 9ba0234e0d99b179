"""A record with what became of it, and the interface through which any stage's records are read."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

from msgspec import UNSET, Struct

from airflow_batch.engine.search.failures import Failure, FailureFile, Failures
from airflow_batch.engine.search.lines import Needle
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.outcomes import Outcome
from airflow_batch.values import blocks_of, encode_lines

RecordOutcome = Literal["succeeded", "failed", "filtered", "skipped", "unprocessed"]
Selection = Literal[RecordOutcome, "removed"]
"""A removal is a record that has vanished from a loop's items. It runs too, and has an outcome like any other."""
Probe = tuple[int, bool]
"""An index up to which a search has looked, and whether that very record holds the text."""


class Record(Struct, omit_defaults=True):
    of: str
    """The loop, reader or load that it is a record of."""
    index: int
    outcome: RecordOutcome
    item: Any
    stage: str | None = None
    """The stage that decided its outcome, if that is known."""
    result: Any = UNSET
    error: dict[str, Any] | None = None
    """Its entry in `failures`, less what is above. One that is about to run again still has its last error."""
    nested_failures: int = 0
    """How many records have failed in the loops and readers within it."""
    first_nested_failure: Failure | None = None
    is_removal: bool = False
    is_edited: bool = False
    """Its row has been edited since it succeeded. `item` is what it ran with."""
    range_number: int | None = None

    def add_failure(self, failure: Failure) -> None:
        self.item, self.stage = failure["item"], failure["stage"]
        self.error = {name: value for name, value in failure.items() if name not in ("index", "item", "stage")}


class StageRecords(ABC):
    stage_id: str
    total: int

    @abstractmethod
    def failure_files(self, *, nested: bool = False) -> list[FailureFile]:
        """Of its own records, or of the records of the loops and readers within them."""

    @abstractmethod
    def at(self, indices: list[int]) -> list[Record]:
        """The records with these rising indices, as far as there are such."""

    @abstractmethod
    def probes(self, needle: Needle, start: int) -> Iterator[Probe]:
        """Looks through items, results and errors from the record `start` on, and reports often, in index order."""

    def indices_of_key(self, text: str) -> list[int]:
        return []

    def failed(self, failure: Failure) -> Record:
        (record := Record(self.stage_id, failure["index"], "failed", None)).add_failure(failure)
        return record

    def page(self, selection: Selection, start: int, size: int) -> tuple[int, list[Record]]:
        """How many such records there are, and some of them."""
        failures = Failures(self.failure_files() if selection == "failed" else [])
        return len(failures), list(map(self.failed, failures.page(start, size)))


class CallRecords(StageRecords):
    """Of a stage that is one call, such as a load. It keeps only the records that have failed."""

    def __init__(self, run: StoredRun, stage_id: str, outcome: Outcome) -> None:
        self.stage_id, self._groups = stage_id, outcome.errors
        self._failures = outcome.member("failures", run.store) or []
        self.total = (outcome.member("stats", run.store) or {}).get("total", 0)

    def failure_files(self, *, nested: bool = False) -> list[FailureFile]:
        return [] if nested else [FailureFile(len(self._failures), self._groups, partial(blocks_of, self._failures))]

    def at(self, indices: list[int]) -> list[Record]:
        found = (failure for failure in self._failures if failure["index"] in indices) if indices else ()
        return sorted(map(self.failed, found), key=lambda record: record.index)

    def probes(self, needle: Needle, start: int) -> Iterator[Probe]:
        # A database refuses rows in an order of its own.
        hits = (index for block in blocks_of(self._failures) for index in failures_with(needle, block))
        return ((index, True) for index in sorted(hits) if index >= start)


def failures_with(needle: Needle, failures: list[Failure]) -> list[int]:
    """Their indices. The names of a failure's own members, and its index, are no part of the record."""
    texts = [[failure["item"], failure["type"], failure["message"]] for failure in failures]
    return [failures[number]["index"] for number in needle.lines_in(encode_lines(texts))]
