"""The records of a loop, which have items and perhaps keys, and whose outcome one of the loop's stages has decided."""

import heapq
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

from msgspec import DecodeError

from airflow_batch.engine.error_groups import shape_of
from airflow_batch.engine.recovery.attempts import key_digest
from airflow_batch.engine.search.lines import Needle, pieces_from, values_at
from airflow_batch.engine.search.ranged import RangedRecords
from airflow_batch.engine.search.records import Probe, Record, Selection
from airflow_batch.engine.search.spans import CommittedSpan, Span, whole_file
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.plans import LoopPlan
from airflow_batch.errors import BatchError
from airflow_batch.lists.stored import StoredList
from airflow_batch.services.matching.tables import open_tables
from airflow_batch.values import decode

_ALL_LOCATED = 1000
"""A range notes where each of its first errors was raised, and of any further ones only a sample."""


class LoopRecords(RangedRecords):
    def __init__(self, run: StoredRun, stage_id: str, plan: LoopPlan) -> None:
        super().__init__(run, stage_id, plan)
        self._store, self._plan, self._items = run.store, plan, StoredList(run.store, plan.items)
        self._file = cache(partial(whole_file, run.store))

    def indices_of_key(self, text: str) -> list[int]:
        """`7` may mean the text or the number, and `["de", 7]` a key of two parts."""
        if not (self._plan.key and self._plan.keys):
            return []
        digests = [key_digest(text)]
        with suppress(DecodeError, RecursionError, BatchError):
            digests.append(key_digest(decode(text)))
        with open_tables(self._store) as tables:
            query = f"SELECT idx FROM {tables.open_all(self._plan.keys)} WHERE key IN ({', '.join(digests)})"
            return sorted(index for (index,) in tables.rows(query))

    def page(self, selection: Selection, start: int, size: int) -> tuple[int, list[Record]]:
        if selection != "removed":
            return super().page(selection, start, size)
        first = self.total - self._plan.removed + start
        return self._plan.removed, self.at(list(range(first, first + size)))

    def at(self, indices: list[int]) -> list[Record]:
        records = super().at(indices)
        items = values_at(self._items, (record.index for record in records))
        edited = {index for index in StoredList(self._store, self._plan.edited) if index in items}
        for record in records:
            record.item, record.is_edited = items[record.index], record.index in edited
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

    def _complete(self, record: Record, span: Span) -> None:
        super()._complete(record, span)
        record.is_removal = self._plan.is_removal(span.range_number)
        if record.outcome == "succeeded":
            record.stage = next(reversed(self._plan.stage_ids), None)
        elif record.outcome == "filtered":
            record.stage = self._filtered_by(record.index, span)
        elif record.error and isinstance(span, CommittedSpan) and (location := self._location(record, span)):
            record.error["location"] = location

    def _filtered_by(self, index: int, span: Span) -> str | None:
        """Only the generation that ran the record knows."""
        for commit in self._commits.ranges[span.range_number].all_commits():
            if commit.reached and commit.start <= index < commit.stop:
                place = self._file(commit.reached)[index - commit.start]
                if 0 < place <= len(commit.stage_ids):
                    return commit.stage_ids[place - 1]
        return None

    def _location(self, record: Record, span: CommittedSpan) -> str | None:
        """A commit lists each line of the user's code that has raised an error, with only the first message."""
        assert record.error is not None
        kind, shape = (record.stage, record.error["type"]), shape_of(record.error["message"])
        lines = {where: shape_of(text) for stage, type, text, where in span.commit.locations if (stage, type) == kind}
        if alike := [where for where in lines if lines[where] == shape]:
            return " or ".join(alike)
        is_complete = self._commits.ranges[span.range_number].counts.failed < _ALL_LOCATED
        return " or ".join(lines) if is_complete else None
