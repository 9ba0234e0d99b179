"""The records of a stage that runs in ranges. As it is, this serves a reader, whose output is its records."""

import heapq
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate, chain, groupby, islice, takewhile
from typing import Any

from msgspec import UNSET

from airflow_batch.engine.search.failures import Failure, FailureFile
from airflow_batch.engine.search.lines import Needle, pieces_from
from airflow_batch.engine.search.records import (
    MOST_COMPARED,
    Probe,
    Record,
    RecordOutcome,
    Selection,
    StageRecords,
    failures_with,
)
from airflow_batch.engine.search.spans import CommittedSpan, Span, spans_of
from airflow_batch.engine.state.commits import StageCommits
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.plans import Plan
from airflow_batch.lists.stored import StoredList
from airflow_batch.settings import MB
from airflow_batch.stats import CACHED, FAILED, FILTERED, IN_OUTPUT, PARTIAL, SKIPPED, SUCCEEDED, UNPROCESSED, Counts

_MARKS: dict[RecordOutcome, bytes] = {
    "succeeded": bytes([SUCCEEDED, PARTIAL]),
    "failed": bytes([FAILED]),
    "filtered": bytes([FILTERED]),
    "skipped": bytes([SKIPPED, CACHED]),
    "unprocessed": bytes([UNPROCESSED]),
}
_OUTCOMES = {mark: outcome for outcome, marks in _MARKS.items() for mark in marks}
_MOST_COMPARED_BYTES = 64 * MB


class RangedRecords(StageRecords):
    def __init__(self, run: StoredRun, stage_id: str, plan: Plan) -> None:
        self.stage_id, self._commits = stage_id, StageCommits.read(run.store, plan)
        self._spans = spans_of(self._commits, 0 if run.outcome(stage_id) else run.manifest.generation)
        self.total = self._spans[-1].stop if self._spans else 0
        self.output_count = sum(span.counts.succeeded for span in self._spans)
        if self.output_count < len(self._commits.output):  # The results of skipped records are among them.
            self.output_count = self._output_starts[-1]

    @property
    def counts(self) -> Counts:
        return sum((span.counts for span in self._spans), Counts())

    def failure_files(self, *, nested: bool = False) -> list[FailureFile]:
        files = (span.failure_file(nested=nested) for span in self._spans if isinstance(span, CommittedSpan))
        return list(filter(None, files))

    def failed(self, failure: Failure) -> Record:
        record = super().failed(failure)
        self._complete(record, self._spans[self._span_number(record.index)])
        return record

    def page(self, selection: Selection, start: int, size: int) -> tuple[int, list[Record]]:
        if selection == "failed" or selection not in _MARKS:
            return super().page(selection, start, size)
        total, indices = 0, list[int]()
        for span in self._spans:
            count = span.counts.stats(span.stop - span.start, 0, remembers=True)[selection]
            if count and total + count > start and len(indices) < size:
                first = max(start - total, 0)
                indices += islice(span.indices(_MARKS[selection]), first, first + size - len(indices))
            total += count
        return total, self.at(indices)

    def at(self, indices: list[int]) -> list[Record]:
        by_span = groupby((index for index in indices if 0 <= index < self.total), self._span_number)
        return [record for number, within in by_span for record in self._records_in(self._spans[number], list(within))]

    def probes(self, needle: Needle, start: int) -> Iterator[Probe]:
        for span in self._spans[self._span_number(start) :] if start < self.total else []:
            if isinstance(span, CommittedSpan):
                own, nested = (_failures_with(needle, span, nested=nested) for nested in (False, True))
                hits = heapq.merge(own, nested, _results_with(needle, span, max(start, span.start)))
                yield from ((index, True) for index in hits if index >= start)
            yield span.stop - 1, False

    def output_of(self, record: Record) -> Any:
        return record.item if record.outcome == "succeeded" else UNSET

    def position_in_output(self, index: int) -> int:
        span = self._spans[number := self._span_number(index)]
        return self._output_starts[number] + sum(span.marks.count(mark, 0, index - span.start) for mark in IN_OUTPUT)

    def index_of_output(self, position: int) -> int:
        number = min(bisect_right(self._output_starts, position), len(self._spans)) - 1
        return next(islice(self._spans[number].indices(IN_OUTPUT), position - self._output_starts[number], None), -1)

    def comparable(self, *, of_output: bool) -> Iterable[tuple[int, Any]]:
        return if_short(self._commits.output) if of_output else ()

    @cached_property
    def _output_starts(self) -> list[int]:
        """The position in the output at which each span begins, and then the output's length."""
        counts = (
            sum(map(span.marks.count, IN_OUTPUT)) if span.counts.skipped else span.counts.succeeded
            for span in self._spans
        )
        return list(accumulate(counts, initial=0))

    def _span_number(self, index: int) -> int:
        return bisect_right(self._spans, index, key=lambda span: span.start) - 1

    def _records_in(self, span: Span, indices: list[int]) -> list[Record]:
        records = {n: Record(self.stage_id, n, _OUTCOMES[span.marks[n - span.start]], None) for n in indices}
        for index, output in span.results(indices).items():
            self._add_output(records[index], output)
        if isinstance(span, CommittedSpan):
            if any(record.outcome in ("failed", "unprocessed") for record in records.values()):
                for failure in _failures_of(span, records, nested=False):
                    records[failure["index"]].add_failure(failure)
            for failure in _failures_of(span, records, nested=True):
                record = records[failure["index"]]
                record.nested_failures += 1
                record.first_nested_failure = record.first_nested_failure or failure
        for record in records.values():
            self._complete(record, span)
        return list(records.values())

    def _add_output(self, record: Record, output: Any) -> None:
        record.item = output

    def _complete(self, record: Record, span: Span) -> None:
        """Adds what follows from the record's place and outcome."""
        record.range_number = span.range_number


def if_short(values: StoredList) -> Iterable[tuple[int, Any]]:
    return () if len(values) > MOST_COMPARED or values.size > _MOST_COMPARED_BYTES else enumerate(values)


def _failures_of(span: CommittedSpan, records: dict[int, Record], *, nested: bool) -> Iterator[Failure]:
    last, failures = max(records), chain.from_iterable(span.failures(nested=nested))
    return (each for each in takewhile(lambda each: each["index"] <= last, failures) if each["index"] in records)


def _failures_with(needle: Needle, span: CommittedSpan, *, nested: bool) -> Iterator[int]:
    return (index for block in span.failures(nested=nested) for index in failures_with(needle, block))


def _results_with(needle: Needle, span: CommittedSpan, start: int) -> Iterator[int]:
    position = wanted = span.position_in_output(start)
    indices = None  # They take the marks, which most spans are spared, as they have no hit.
    for first, _, lines in pieces_from(span.output, wanted):
        for hit in (first + number for number in needle.lines_in(lines) if first + number >= wanted):
            indices = indices or (index for index in span.indices(IN_OUTPUT) if index >= start)
            yield next(islice(indices, hit - position, None))
            position = hit + 1
