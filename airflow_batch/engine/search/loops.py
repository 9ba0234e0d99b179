"""The records of a loop, which have items and perhaps keys, and whose outcome one of the loop's stages has decided."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from hashlib import md5
from itertools import islice
from typing import Any

from msgspec import DecodeError

from airflow_batch.engine.error_groups import shape_of
from airflow_batch.engine.loop.keys import canonical_json, canonical_key
from airflow_batch.engine.search.changes import change_counts, changes_at, indices_with
from airflow_batch.engine.search.key_files import sightings_in
from airflow_batch.engine.search.lines import Needle, pieces_from, values_at
from airflow_batch.engine.search.ranged import RangedRecords, if_short
from airflow_batch.engine.search.records import Probe, Record, Selection
from airflow_batch.engine.search.spans import CommittedSpan, Span, whole_file
from airflow_batch.engine.state.journal import Commit
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.plans import LoopPlan
from airflow_batch.errors import BatchError
from airflow_batch.lists.stored import StoredList
from airflow_batch.stats import PARTIAL, SUCCEEDED
from airflow_batch.values import decode

_ALL_LOCATED = 1000
"""A range notes where each of its first errors was raised, and of any further ones only a sample."""


class LoopRecords(RangedRecords):
    def __init__(self, run: StoredRun, stage_id: str, plan: LoopPlan) -> None:
        super().__init__(run, stage_id, plan)
        self._store, self._plan, self._items = run.store, plan, StoredList(run.store, plan.items)
        self._file = cache(partial(whole_file, run.store))
        self.item_count, self.ledger = plan.count - plan.removed, plan.ledger

    def indices_of_key(self, text: str) -> list[int]:
        digests, files = digests_of_key(text), self._plan.keys if self._plan.key else []
        return sorted(index for file in files for _, index in sightings_in(self._store, file, digests))

    def page(self, selection: Selection, start: int, size: int) -> tuple[int, list[Record]]:
        if selection in ("added", "changed", "removed") and (counts := change_counts(self._store, self._plan)):
            indices = islice(indices_with(self._store, self._plan, selection), start, start + size)
            return getattr(counts, selection), self.at(list(indices))
        return super().page(selection, start, size)

    def output_of(self, record: Record) -> Any:
        return record.result

    def comparable(self, *, of_output: bool) -> Iterable[tuple[int, Any]]:
        return super().comparable(of_output=True) if of_output else if_short(self._plan.own_items(self._store))

    def at(self, indices: list[int]) -> list[Record]:
        records = super().at(indices)
        items = values_at(self._items, (record.index for record in records))
        edited = {index for index in StoredList(self._store, self._plan.edited) if index in items}
        changes = changes_at(self._store, self._plan, [record.index for record in records])
        for record in records:
            record.change = changes.get(record.index)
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
            record.ran = self._stages_run(record.index, span)
            record.stage = record.ran[-1] if record.ran else None
        elif record.outcome == "filtered":
            record.stage = self._filtered_by(record.index, span)
        elif record.error and isinstance(span, CommittedSpan) and (location := self._location(record, span)):
            record.error["location"] = location

    def _stages_run(self, index: int, span: Span) -> list[str] | None:
        """The stages that ran for a success, or None if that was not recorded.

        The first commit that holds the success has them, unless the record had finished before that try began.
        """
        commits = self._commits.ranges[span.range_number].all_commits()
        commit = next((each for each in commits if self._has_success(each, index)), None)
        if commit is None or commit.route is None:
            return None
        answers = self._file(commit.whens)[index - commit.start :: commit.stop - commit.start] if commit.whens else b""
        passed_over = {stage_id for stage_id, answer in zip(commit.conditional, answers, strict=True) if answer != 1}
        return None if 0 in answers else [stage_id for stage_id in commit.route if stage_id not in passed_over]

    def _has_success(self, commit: Commit, index: int) -> bool:
        return commit.start <= index < commit.stop and (
            commit.marks is None or self._file(commit.marks)[index - commit.start] in (SUCCEEDED, PARTIAL)
        )

    def _filtered_by(self, index: int, span: Span) -> str | None:
        """The stage that filtered a record out. Only a commit of the generation that ran the record has it."""
        for commit in self._commits.ranges[span.range_number].all_commits():
            if commit.reached and commit.start <= index < commit.stop:
                place = self._file(commit.reached)[index - commit.start]
                if 0 < place <= len(commit.stage_ids):
                    return commit.stage_ids[place - 1]
        return None

    def _location(self, record: Record, span: CommittedSpan) -> str | None:
        """The lines of the user's code that may have raised this record's error.

        A commit lists each such line with only its first message, so they are matched by the message's shape.
        """
        assert record.error is not None
        kind, shape = (record.stage, record.error["type"]), shape_of(record.error["message"])
        lines = {where: shape_of(text) for stage, type, text, where in span.commit.locations if (stage, type) == kind}
        if alike := [where for where in lines if lines[where] == shape]:
            return " or ".join(alike)
        is_complete = self._commits.ranges[span.range_number].counts.failed < _ALL_LOCATED
        return " or ".join(lines) if is_complete else None


def digests_of_key(text: str) -> list[str]:
    """The hexadecimal digests of the keys that a text may mean, as `7` may be the text or the number."""
    keys = [canonical_json(text)]
    with suppress(DecodeError, RecursionError, BatchError):
        keys.append(canonical_json(canonical_key(decode(text))))
    return [md5(key, usedforsecurity=False).hexdigest() for key in keys]
