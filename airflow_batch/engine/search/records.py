"""The records of one stage, each with what became of it."""

import heapq
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from itertools import chain, groupby, islice
from typing import Any, Literal

from msgspec import UNSET, Struct

from airflow_batch.engine.search.failures import Failure, FailureFile, Failures
from airflow_batch.engine.search.lines import Needle, pieces_from, values_at
from airflow_batch.engine.search.spans import Span, spans_of
from airflow_batch.engine.state.commits import StageCommits
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.outcomes import Outcome
from airflow_batch.engine.state.plans import LoopPlan, Plan, latest_plan
from airflow_batch.lists.stored import StoredList
from airflow_batch.stats import FAILED, FILTERED, SUCCEEDED, UNPROCESSED
from airflow_batch.values import blocks_of, encode_lines

RecordOutcome = Literal["succeeded", "failed", "filtered", "unprocessed"]
MARKS: dict[RecordOutcome, int] = {
    "succeeded": SUCCEEDED,
    "failed": FAILED,
    "filtered": FILTERED,
    "unprocessed": UNPROCESSED,
}
_OUTCOMES = {mark: outcome for outcome, mark in MARKS.items()}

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
    range_number: int | None = None

    def add_failure(self, failure: Failure) -> "Record":
        self.item, self.stage = failure["item"], failure["stage"]
        self.error = {name: value for name, value in failure.items() if name not in ("index", "item", "stage")}
        return self


class StageRecords(ABC):
    stage_id: str
    total: int

    @abstractmethod
    def failure_files(self) -> list[FailureFile]: ...

    @abstractmethod
    def at(self, indices: list[int]) -> list[Record]:
        """The records with these rising indices, as far as there are such."""

    @abstractmethod
    def probes(self, needle: Needle, start: int) -> Iterator[Probe]:
        """Looks through items, results and errors from the record `start` on, and reports often, in index order."""

    def index_of_key(self, text: str) -> int | None:
        return None

    def failed(self, failure: Failure) -> Record:
        return Record(self.stage_id, failure["index"], "failed", None).add_failure(failure)

    def page(self, outcome: RecordOutcome, start: int, size: int) -> tuple[int, list[Record]]:
        """How many records have this outcome, and some of them."""
        failures = Failures(self.failure_files() if outcome == "failed" else [])
        return len(failures), list(map(self.failed, failures.page(start, size)))


class CallRecords(StageRecords):
    """Of a stage that is one call, such as a load. It keeps only the records that have failed."""

    def __init__(self, run: StoredRun, stage_id: str, outcome: Outcome) -> None:
        self.stage_id, self._groups = stage_id, outcome.errors
        self._failures = outcome.member("failures", run.store) or []
        self.total = (outcome.member("stats", run.store) or {}).get("total", 0)

    def failure_files(self) -> list[FailureFile]:
        return [FailureFile(len(self._failures), self._groups, partial(blocks_of, self._failures))]

    def at(self, indices: list[int]) -> list[Record]:
        return [self.failed(failure) for failure in self._failures if failure["index"] in indices] if indices else []

    def probes(self, needle: Needle, start: int) -> Iterator[Probe]:
        # A database refuses rows in an order of its own.
        hits = (index for block in blocks_of(self._failures) for index in _failures_with(needle, block))
        return ((index, True) for index in sorted(hits) if index >= start)


class RangedRecords(StageRecords):
    """Of a reader, whose records are its output and its failures. A loop has items besides."""

    def __init__(self, run: StoredRun, stage_id: str, plan: Plan, *, is_running: bool) -> None:
        self.stage_id, self._store = stage_id, run.store
        self.spans = spans_of(StageCommits.read(run.store, plan), run.manifest.generation if is_running else 0)
        self.total = self.spans[-1].stop if self.spans else 0

    def failure_files(self) -> list[FailureFile]:
        return [
            FailureFile(span.counts.failed, span.errors, span.failures) for span in self.spans if span.counts.failed
        ]

    def failed(self, failure: Failure) -> Record:
        record = super().failed(failure)
        record.range_number = self.spans[self._span_number(record.index)].range_number
        return record

    def page(self, outcome: RecordOutcome, start: int, size: int) -> tuple[int, list[Record]]:
        if outcome == "failed":
            return super().page(outcome, start, size)
        total, indices = 0, list[int]()
        for span in self.spans:
            count = span.counts.stats(span.stop - span.start, 0)[outcome]
            if count and total + count > start and len(indices) < size:
                first = max(start - total, 0)
                indices += islice(span.indices(MARKS[outcome]), first, first + size - len(indices))
            total += count
        return total, self.at(indices)

    def at(self, indices: list[int]) -> list[Record]:
        by_span = groupby((index for index in indices if 0 <= index < self.total), self._span_number)
        return [record for number, within in by_span for record in self._records_in(self.spans[number], list(within))]

    def probes(self, needle: Needle, start: int) -> Iterator[Probe]:
        for span in self.spans[self._span_number(start) :] if start < self.total else []:
            first = max(start, span.start)
            failures = (index for block in span.failures() for index in _failures_with(needle, block) if index >= first)
            yield from ((index, True) for index in heapq.merge(failures, _results_with(needle, span, first)))
            yield span.stop - 1, False

    def _span_number(self, index: int) -> int:
        return bisect_right(self.spans, index, key=lambda span: span.start) - 1

    def _records_in(self, span: Span, indices: list[int]) -> list[Record]:
        records = {
            index: Record(self.stage_id, index, _OUTCOMES[span.marks[index - span.start]], None) for index in indices
        }
        successes = {
            span.position_in_output(each.index): each for each in records.values() if each.outcome == "succeeded"
        }
        for position, result in values_at(span.output, successes).items():
            self._add_output(successes[position], result)
        if any(record.outcome in ("failed", "unprocessed") for record in records.values()):
            for failure in chain.from_iterable(span.failures()):
                if failure["index"] > indices[-1]:
                    break
                if record := records.get(failure["index"]):
                    record.add_failure(failure)
        for record in records.values():
            record.range_number = span.range_number
        return list(records.values())

    def _add_output(self, record: Record, output: Any) -> None:
        record.item = output


class LoopRecords(RangedRecords):
    def __init__(self, run: StoredRun, stage_id: str, plan: LoopPlan, *, is_running: bool) -> None:
        super().__init__(run, stage_id, plan, is_running=is_running)
        self._plan, self._items = plan, StoredList(run.store, plan.items)

    def at(self, indices: list[int]) -> list[Record]:
        records = super().at(indices)
        items = values_at(self._items, (record.index for record in records))
        for record in records:
            record.item = items[record.index]
        return records

    def probes(self, needle: Needle, start: int) -> Iterator[Probe]:
        return heapq.merge(self._probes_of_items(needle, start), super().probes(needle, start))

    def _probes_of_items(self, needle: Needle, start: int) -> Iterator[Probe]:
        for first, last, lines in pieces_from(self._items, start):
            hits = [first + number for number in needle.lines_in(lines) if first + number >= start]
            yield from ((index, True) for index in hits)
            if last not in hits[-1:]:
                yield last, False

    def _add_output(self, record: Record, output: Any) -> None:
        record.result = output


def _results_with(needle: Needle, span: Span, start: int) -> Iterator[int]:
    if not span.output:
        return
    # The marks are read only once there is a hit, which in most spans is never.
    wanted = span.position_in_output(start) if span.commit and start > span.commit.start + span.offset else 0
    indices, position = None, wanted
    for first, _, lines in pieces_from(span.output, wanted):
        for hit in (first + number for number in needle.lines_in(lines) if first + number >= wanted):
            indices = indices or (index for index in span.indices(SUCCEEDED) if index >= start)
            yield next(islice(indices, hit - position, None))
            position = hit + 1


def _failures_with(needle: Needle, failures: list[Failure]) -> list[int]:
    """The names of a failure's own members, and its index, are no part of the record."""
    texts = [[failure["item"], failure["type"], failure["message"]] for failure in failures]
    return [failures[number]["index"] for number in needle.lines_in(encode_lines(texts))]


def records_of(run: StoredRun, stage_id: str) -> StageRecords | None:
    """None if the stage does not work record by record, or has not begun."""
    outcome = run.outcome(stage_id)
    if (plan := latest_plan(run.store, run.stage_folder(stage_id), LoopPlan)) is None:
        return CallRecords(run, stage_id, outcome) if outcome and "failures" in outcome.report else None
    if plan.total is None:
        return RangedRecords(run, stage_id, plan, is_running=outcome is None)
    return LoopRecords(run, stage_id, plan, is_running=outcome is None)
