"""A record with what became of it, and the interface through which any stage's records are read."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Literal

from msgspec import UNSET, Struct, field

from airflow_batch.engine.search.changes import Change
from airflow_batch.engine.search.failures import Failure, FailureFile, Failures
from airflow_batch.engine.search.lines import Needle
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.outcomes import Outcome
from airflow_batch.values import blocks_of, encode_lines

RecordOutcome = Literal["succeeded", "failed", "filtered", "skipped", "unprocessed"]
Selection = Literal[RecordOutcome, Change]
"""A record that a remembering loop runs has a change as well as an outcome. So has one that has vanished."""
MOST_COMPARED = 200_000
"""A record is followed into a list of another length or order only if neither list has more items than this."""
Probe = tuple[int, bool]
"""An index up to which a search has looked, and whether that very record holds the text."""


class Sending(Struct):
    """The run in which a key last succeeded."""

    at: str
    """When that run started."""
    run_id: str | None
    """None if it has been cleaned."""
    is_removal: bool = False


class Record(Struct, omit_defaults=True):
    """One record of one stage, with what became of it."""

    of: str
    """The loop, reader or load that it is a record of."""
    index: int
    outcome: RecordOutcome
    item: Any
    stage: str | None = None
    """The stage that decided its outcome, if that is known."""
    ran: list[str] | None = None
    """Of a success: the loop's stages that have run for it, if that is known."""
    change: Change | None = None
    last_sent: Sending | None = None
    """Of a skipped record."""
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
    way: list["Record"] = field(default_factory=list)
    """The same record in each stage that it has passed through, if it has been followed and there are several."""

    def add_failure(self, failure: Failure) -> None:
        self.item, self.stage = failure["item"], failure["stage"]
        self.error = {name: value for name, value in failure.items() if name not in ("index", "item", "stage")}


class StageRecords(ABC):
    """The records of one loop, reader or load in one run."""

    stage_id: str
    total: int
    item_count: int | None = None
    """The length of the list that it was given. A reader was given none, and a load does not keep its own."""
    output_count = 0

    @abstractmethod
    def failure_files(self, *, nested: bool = False) -> list[FailureFile]:
        """The files of the stage's failures or, with `nested`, of those in the loops and readers within it."""

    @abstractmethod
    def at(self, indices: list[int]) -> list[Record]:
        """The records with these rising indices, as far as there are such."""

    @abstractmethod
    def probes(self, needle: Needle, start: int) -> Iterator[Probe]:
        """Looks through items, results and errors from the record `start` on, and reports often, in index order."""

    def indices_of_key(self, text: str) -> list[int]:
        return []

    def output_of(self, record: Record) -> Any:
        """What a record has added to the stage's output, or else UNSET."""
        return record.result

    def position_in_output(self, index: int) -> int:
        return index

    def index_of_output(self, position: int) -> int:
        return position

    def comparable(self, *, of_output: bool) -> Iterable[tuple[int, Any]]:
        """Its items by index, or its output by position, unless they are too many to read for one search."""
        return ()

    def failed(self, failure: Failure) -> Record:
        (record := Record(self.stage_id, failure["index"], "failed", None)).add_failure(failure)
        return record

    def page(self, selection: Selection, start: int, size: int) -> tuple[int, list[Record]]:
        """How many such records there are, and some of them."""
        failures = Failures(self.failure_files() if selection == "failed" else [])
        return len(failures), list(map(self.failed, failures.page(start, size)))


class CallRecords(StageRecords):
    """The records of a stage that is one call, such as a load, which keeps only those that have failed."""

    def __init__(self, run: StoredRun, stage_id: str, outcome: Outcome) -> None:
        self.stage_id, self._groups = stage_id, outcome.errors
        self._failures = outcome.member("failures", run.store) or []
        self.total = (outcome.member("stats", run.store) or {}).get("total", 0)

    def failure_files(self, *, nested: bool = False) -> list[FailureFile]:
        return [] if nested else [FailureFile(len(self._failures), self._groups, partial(blocks_of, self._failures))]

    def at(self, indices: list[int]) -> list[Record]:
        found = (failure for failure in self._failures if failure["index"] in indices) if indices else ()
        return sorted(map(self.failed, found), key=lambda record: record.index)

    def comparable(self, *, of_output: bool) -> Iterable[tuple[int, Any]]:
        is_wanted = not of_output and len(self._failures) <= MOST_COMPARED
        return ((failure["index"], failure["item"]) for failure in self._failures) if is_wanted else ()

    def probes(self, needle: Needle, start: int) -> Iterator[Probe]:
        # A database refuses rows in an order of its own.
        hits = (index for block in blocks_of(self._failures) for index in failures_with(needle, block))
        return ((index, True) for index in sorted(hits) if index >= start)


def failures_with(needle: Needle, failures: list[Failure]) -> list[int]:
    """The indices of the failures whose item, type or message holds the text."""
    texts = [[failure["item"], failure["type"], failure["message"]] for failure in failures]
    return [failures[number]["index"] for number in needle.lines_in(encode_lines(texts))]
