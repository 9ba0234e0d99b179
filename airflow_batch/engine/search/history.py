"""A key's history: what each stored run of a pipeline did with it, and when it was last sent."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from itertools import groupby

from msgspec import Struct

from airflow_batch.engine.recovery.ledger import read_head
from airflow_batch.engine.search.finding import checked_text, records_of
from airflow_batch.engine.search.index import each_of, stored_runs
from airflow_batch.engine.search.key_files import sightings_in
from airflow_batch.engine.search.key_index import index_keys, indexed_sightings
from airflow_batch.engine.search.loops import LoopRecords, digests_of_key
from airflow_batch.engine.search.records import Record, Sending
from airflow_batch.engine.search.summaries import RunSummary
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.plans import LoopPlan, latest_plan
from airflow_batch.errors import StoreError
from airflow_batch.services.matching.matcher import latest_attempts
from airflow_batch.services.matching.tables import open_tables, quoted
from airflow_batch.stats import SUCCEEDED
from airflow_batch.store import Store, key_part


class Event(Struct):
    """A key in one loop of one run."""

    run: RunSummary
    record: Record


class _Place(Struct):
    run: RunSummary
    stage_id: str
    index: int


class History:
    """Looks up keys in all the stored runs of one pipeline.

    `look_up` only finds the places that have the key, which is quick. `events` then reads the records of one page.
    """

    def __init__(self, store: Store, pipeline: str) -> None:
        self._store, self._pipeline, self.runs = store, pipeline, stored_runs(store, pipeline)
        self._places, self._digests = list[_Place](), list[str]()
        self._event = cache(self._event_at)

    def look_up(self, text: str, *, with_skipped: bool) -> int:
        """Finds the key that this text spells, and returns the number of its events.

        `with_skipped` adds the runs that skipped it, which takes a read of every run's keys.
        """
        self._digests = digests_of_key(checked_text(text))
        self._places = [place for _, place in self._find(self._digests, with_skipped=with_skipped)]
        self._event.cache_clear()
        return len(self._places)

    def events(self, start: int, size: int) -> list[Event]:
        """A page of the key's events: the latest run first, and within a run in the order of its loops."""
        numbers = list(range(len(self._places))[start : start + size])
        return list(filter(None, each_of(self._store, self._event, numbers)))

    def last_sent(self) -> dict[str, Sending]:
        """For each loop, the key's latest success. A memory knows it even if that run has been cleaned."""
        found: dict[str, Sending] = {}
        for number, place in enumerate(self._places):
            event = None if place.stage_id in found else self._event(number)
            if event and event.record.outcome == "succeeded":
                found[place.stage_id] = Sending(place.run.started_at, place.run.run_id, event.record.is_removal)
        root = f"memory/{key_part(self._pipeline)}"
        for loop in set(self._store.names(root)) - set(map(key_part, found)):
            for name in (each for each in self._store.names(f"{root}/{loop}") if ".lock" not in each):
                loop_id, rows = self._remembered(f"{root}/{loop}/{name}", self._digests)
                for sending in (self._sending(*row) for row in rows.values()):
                    found[loop_id] = max(found.get(loop_id, sending), sending, key=lambda each: each.at)
        return found

    def add_sendings(self, run: StoredRun, stage_id: str, records: list[Record]) -> None:
        """Sets `last_sent` on these skipped records of one loop."""
        plan = latest_plan(self._store, run.stage_folder(stage_id), LoopPlan)
        if not (plan and plan.ledger and plan.keys):
            return
        by_index = {record.index: record for record in records}
        with open_tables(self._store) as tables:
            indices = ", ".join(map(str, by_index))
            query = f"SELECT key::VARCHAR, idx FROM {tables.open_all(plan.keys)} WHERE idx IN ({indices})"
            by_digest = {key.replace("-", ""): by_index[index] for key, index in tables.rows(query) if key}
        for digest, (start, is_removal) in self._remembered(plan.ledger, list(by_digest))[1].items():
            if start < run.age.start or plan.newer_run:
                by_digest.pop(digest).last_sent = self._sending(start, is_removal)
        # The memory has only the latest attempt at a key, which for the others came after this run.
        for digest, place in self._find(list(by_digest), with_skipped=False) if by_digest else ():
            if digest in by_digest and place.stage_id == stage_id and place.run.start < run.age.start:
                earlier = self._records(place)
                if earlier and earlier.ledger == plan.ledger and earlier.at([place.index])[0].outcome == "succeeded":
                    by_digest.pop(digest).last_sent = Sending(place.run.started_at, place.run.run_id)

    def _find(self, digests: list[str], *, with_skipped: bool) -> Iterator[tuple[str, _Place]]:
        store = self._store
        with suppress(StoreError):  # Whoever may not write reads the loose files one by one.
            index_keys(store, self._pipeline, self.runs)
        indexed, covered = indexed_sightings(store, self._pipeline, digests)
        stages = [(run, stage) for run in self.runs for stage in run.stages]
        files = {
            file: (run, stage.id)
            for run, stage in stages
            for file in stage.keys[: None if with_skipped and stage.counts.skipped else 1]
        }
        loose = [file for file in files if file not in covered]
        found = dict(zip(loose, each_of(store, lambda file: sightings_in(store, file, digests), loose), strict=True))
        for digest, sightings in indexed.items():
            for file, index in sightings:
                found.setdefault(file, []).append((digest, index))
        for file, (run, stage_id) in files.items():
            yield from ((digest, _Place(run, stage_id, index)) for digest, index in found.get(file, ()))

    def _event_at(self, number: int) -> Event | None:
        """The event with this number, or None if its run has just been cleaned."""
        records = self._records(place := self._places[number])
        return next((Event(place.run, record) for record in records.at([place.index])), None) if records else None

    def _records(self, place: _Place) -> LoopRecords | None:
        run = StoredRun.find(self._store, self._pipeline, place.run.run_id)
        records = records_of(run, place.stage_id) if run else None
        return records if isinstance(records, LoopRecords) else None

    def _remembered(self, ledger: str, digests: list[str]) -> tuple[str, dict[str, tuple[int, bool]]]:
        """The id of a ledger's loop, and what the ledger knows of the keys whose latest attempt has succeeded.

        Each such digest has the start of that attempt's run, and whether it was a removal. No lock is taken, since a
        look must not hold up a run. So a layer may be gone, in which case nothing is known.
        """
        head = read_head(self._store, ledger)
        if head and head.layers and digests:
            with suppress(StoreError), open_tables(self._store) as tables:
                wanted = ", ".join(f"{quoted(digest)}::UUID" for digest in digests)
                layers = [f"(FROM {tables.open(layer.key)} WHERE key IN ({wanted}))" for layer in head.layers]
                rows = tables.rows(f"""
                    SELECT key::VARCHAR, if(run > 0, run, (stored_at * 1000)::BIGINT), change = 'removed'
                    FROM {latest_attempts(layers)} WHERE mark = {SUCCEEDED}""")
                return head.loop or "", {key.replace("-", ""): (start, removed) for key, start, removed in rows}
        return "", {}

    def _sending(self, start: int, is_removal: bool) -> Sending:
        if run := next((each for each in self.runs if each.start == start), None):
            return Sending(run.started_at, run.run_id, is_removal)
        at = datetime.fromtimestamp(start / 1000, UTC).isoformat(timespec="milliseconds")
        return Sending(at.replace("+00:00", "Z"), None, is_removal)


def with_sendings(run: StoredRun, records: list[Record]) -> list[Record]:
    """The same records, of which the skipped ones now say when they were last sent."""
    steps = (step for record in records for step in (record, *record.way))
    if skipped := sorted((each for each in steps if each.outcome == "skipped"), key=lambda each: each.of):
        history = History(run.store, run.manifest.pipeline)
        for stage_id, group in groupby(skipped, lambda each: each.of):
            history.add_sendings(run, stage_id, copies := list(group))
            # A record may be here twice, by itself and on its own way, and only one of the two has been filled in.
            sent = {each.index: each.last_sent for each in copies if each.last_sent}
            for each in copies:
                each.last_sent = sent.get(each.index)
    return records
