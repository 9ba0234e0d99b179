"""Finds records anywhere in a run.

A key or an index is looked up at once. Text is searched in short steps, each of which says where the next goes on, so
that whoever waits can show progress and stop, and a server keeps nothing between two steps.
"""

import re
import time
from itertools import groupby
from operator import itemgetter

from msgspec import Struct

from airflow_batch.engine.search.lines import Needle
from airflow_batch.engine.search.loops import LoopRecords
from airflow_batch.engine.search.ranged import RangedRecords
from airflow_batch.engine.search.records import CallRecords, Record, StageRecords
from airflow_batch.engine.search.ways import Ways, joined
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.outcomes import Attempt
from airflow_batch.engine.state.plans import LoopPlan, latest_plan
from airflow_batch.errors import BatchError, LimitError

LONGEST_TEXT = 1000
_INDEX = re.compile(r"\d{1,18}|\d{1,3}(,\d{3}){1,5}", re.ASCII)


class Cursor(Struct, frozen=True):
    """The first record that a text search has not looked at."""

    stage: str
    index: int = 0

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        if not (match := re.fullmatch(r"(.+):(\d{1,18})", text, re.ASCII)):
            raise BatchError("The cursor is not one that a search has given.")
        return cls(match[1], int(match[2]))

    def __str__(self) -> str:
        return f"{self.stage}:{self.index}"


class Step(Struct):
    """What one step of a text search has found, and how far the search is."""

    records: list[Record]
    cursor: Cursor | None
    """None once all has been searched."""
    searched: int
    total: int


class Search:
    """The search for one text in one run, as a key, as an index or as text."""

    def __init__(self, run: StoredRun, text: str, stage_id: str | None = None) -> None:
        self._text, self._step_seconds = checked_text(text), run.store.limits.search_step_seconds
        every = list(filter(None, (records_of(run, each) for each in stage_ids(run))))
        self._ways, self._is_of_one_stage = Ways(every), bool(stage_id)
        found = (records for records in every if not stage_id or records.stage_id == stage_id)
        # What a loop did with a record says more than that a reader has read it, so loops come first.
        self._stages = sorted(found, key=lambda records: not isinstance(records, LoopRecords))

    def followed(self, records: list[Record], *, keeps_lead: bool = False) -> list[Record]:
        """What `by_index` or `by_text` has found, with each record once, and with its way through the run."""
        return self._ways.followed(records, keeps_lead=keeps_lead or self._is_of_one_stage)

    def by_key(self) -> list[Record]:
        """The records with this key, each with its way.

        Loops that have the same key are taken to have the same record, whatever lies between them.
        """
        found = [record for records in self._stages for record in records.at(records.indices_of_key(self._text))]
        if len({record.of for record in found}) == len(found) > 1:
            return [joined(self._ways.way(found))]
        return self.followed(found)

    def by_index(self) -> list[Record]:
        """Each stage's record with this index, which may have commas between thousands, as indices are shown."""
        if not _INDEX.fullmatch(self._text):
            return []
        return [record for records in self._stages for record in records.at([int(self._text.replace(",", ""))])]

    def by_text(self, cursor: Cursor | None, limit: int) -> Step:
        """Looks at one stage, until it has found `limit` records or its time is up."""
        names, total = [records.stage_id for records in self._stages], sum(each.total for each in self._stages)
        cursor = cursor or (Cursor(names[0]) if names else None)
        if cursor is None or cursor.stage not in names:
            return Step([], None, total, total)
        records = self._stages[number := names.index(cursor.stage)]
        indices, stop = self._scan(records, cursor.index, limit)
        searched = sum(each.total for each in self._stages[:number]) + (records.total if stop is None else stop)
        if stop is not None:
            return Step(records.at(indices), Cursor(cursor.stage, stop), searched, total)
        return Step(records.at(indices), next(map(Cursor, names[number + 1 :]), None), searched, total)

    def _scan(self, records: StageRecords, start: int, limit: int) -> tuple[list[int], int | None]:
        """The indices that were found, and the one to go on from unless the stage's end was reached."""
        began, deadline, found = time.monotonic(), None, list[int]()
        for index, probes in groupby(records.probes(Needle(self._text), start), itemgetter(0)):
            if any(is_hit for _, is_hit in probes):
                found.append(index)
            now = time.monotonic()
            # Getting back to the cursor means reading up to it within one file. Slow stores get longer steps for it.
            deadline = deadline or now + self._step_seconds + 2 * (now - began)
            if (now >= deadline or len(found) == limit) and index + 1 < records.total:
                return found, index + 1
        return found, None


def checked_text(text: str) -> str:
    if not 0 < len(text) <= LONGEST_TEXT:
        raise LimitError(f"The text to find must have 1 to {LONGEST_TEXT:,} characters, and has {len(text):,}.")
    return text.encode(errors="replace").decode()


def records_of(run: StoredRun, stage_id: str) -> StageRecords | None:
    """A stage's records, or None if it does not work record by record, or has not begun."""
    if plan := latest_plan(run.store, run.stage_folder(stage_id), LoopPlan):
        return RangedRecords(run, stage_id, plan) if plan.total is None else LoopRecords(run, stage_id, plan)
    outcome = run.outcome(stage_id)
    return CallRecords(run, stage_id, outcome) if outcome and "failures" in outcome.report else None


def stage_ids(run: StoredRun) -> list[str]:
    """The stages outside loops. A hand-written DAG has no file to list them, so its loops are those that have begun."""
    if run.manifest.path:
        return list(run.manifest.stages)
    folder = f"{run.folder}/stages"
    attempts = filter(None, (Attempt.latest(run.store, f"{folder}/{name}") for name in run.store.names(folder)))
    return [start.stage for start in sorted(filter(None, map(Attempt.start, attempts)), key=lambda start: start.at)]
