"""Turns a range's outcomes into commits."""

import os
import time
from typing import Any

from airflow_batch.engine.error_groups import ErrorGroup, grouped, merged
from airflow_batch.engine.state.failure_counts import FailureCounts
from airflow_batch.engine.state.journal import Commit, Journal
from airflow_batch.lists.writing import NO_PUSHDOWNS, Pushdowns, SegmentWriter
from airflow_batch.stats import PARTIAL, SUCCEEDED, Counts


class Checkpointer:
    """Outcomes are written as they come, and count once `commit` has returned."""

    output: SegmentWriter
    _failures: SegmentWriter
    _errors: list[ErrorGroup]

    def __init__(self, journal: Journal, failure_counts: FailureCounts, pushdowns: Pushdowns, start: int) -> None:
        self.journal, self._failure_counts, self._pushdowns = journal, failure_counts, pushdowns
        state = journal.state
        self.position = state.commits[-1].stop if state.commits else start
        self.counts, self.errors = state.counts, state.errors
        self._begin()
        self._publish_failure_count()

    @property
    def has_new_failures(self) -> bool:
        return self._counts.failed > 0

    def new_writer(self, pushdowns: Pushdowns = NO_PUSHDOWNS) -> SegmentWriter:
        return SegmentWriter(self.journal.store, self.journal.data_folder, pushdowns, durable=self.journal.durable)

    def add(self, records: int, counts: Counts, failures: list[dict[str, Any]], marks: bytes | bytearray = b"") -> None:
        """Accounts for the next records, whose results have gone to `output`."""
        self.position += records
        self.counts += counts
        self._counts += counts
        self._marks += marks
        if failures:
            self._failures.add(failures)
            self._errors = merged([*self._errors, *(groups := grouped(failures))])
            self.errors = merged([*self.errors, *groups])

    def commit(self, **particulars: Any) -> None:
        commit = Commit(self._start, self.position, self._counts, time.time(), errors=self._errors, **particulars)
        commit.since = self._since
        commit.output, commit.failures = self.output.finish(), self._failures.finish()
        if self._marks.count(SUCCEEDED) < len(self._marks):
            commit.marks, commit.partial = self.put(self._marks, "marks"), self._marks.count(PARTIAL)
        self.journal.check_is_latest()
        self._publish_failure_count()  # First, as no further try would mend it after the range's last commit.
        self.journal.append(commit)
        self._begin()

    def put(self, data: bytearray, suffix: str) -> str:
        """Stores a file for the coming commit, and returns its key."""
        key = f"{self.journal.data_folder}/{os.urandom(8).hex()}.{suffix}"
        self.journal.store.put(key, bytes(data), durable=self.journal.durable)
        return key

    def discard(self) -> None:
        self.output.discard()
        self._failures.discard()

    def _publish_failure_count(self) -> None:
        self._failure_counts.publish(self.journal.name, self.journal.state.generation, self.counts.failed)

    def _begin(self) -> None:
        self._start, self._counts, self._marks, self._since = self.position, Counts(), bytearray(), time.time()
        self.output, self._failures, self._errors = self.new_writer(self._pushdowns), self.new_writer(), []
