"""A ledger carries one loop's outcomes from run to run: as its memory, or while failures hold a watermark back.

A run first lists its plan as open in the ledger's head, and then only writes its own journal. Whoever needs the ledger
next reads the open plans' journals into layers. So a success is known from its commit on, even if its run is killed.

A layer is a Parquet file, in which a later layer's row replaces an earlier one's with the same key:

    key, content   The digests of the record's key and of its item.
    done           Whether the record succeeded. If not, the row only keeps its seed and its nested loops' work, and
                   stands beside the key's last success.
    settled        Whether a run that held it has succeeded, so that it is skipped rather than taken over.
    forgotten      Whether its run was restarted. The record then runs again, but can still be removed.
    sequence       When its run started, in milliseconds. Behind a watermark, that is the latest run to select it.
    stored_at, change, seed, item, result
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import cached_property
from typing import Any

from msgspec import Struct

from airflow_batch.engine.recovery.history import latest_variables
from airflow_batch.engine.recovery.tables import Tables, open_tables
from airflow_batch.engine.state.journal import read_ranges
from airflow_batch.engine.state.locks import locked
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.plans import LoopPlan
from airflow_batch.engine.state.watermarks import Owner
from airflow_batch.lists.stored import StoredList
from airflow_batch.stats import FILTERED, SUCCEEDED
from airflow_batch.store import Store

_SIZE_RATIO = 4
"""A layer is merged into the one before it unless that is so many times larger."""
_SMALL_ROWS = 50_000
_LEFTOVER_SECONDS = 30 * 86400
"""How long the seed of a record that never succeeded is kept, and the item of one that was removed."""
_NO_ROWS = (
    "SELECT NULL::UUID AS key, NULL::UUID AS content, false AS done, false AS settled, false AS forgotten,"
    " 0::BIGINT AS sequence, 0::DOUBLE AS stored_at, '' AS change, '' AS seed,"
    " ''::BLOB AS item, ''::BLOB AS result LIMIT 0"
)


class Layer(Struct):
    key: str
    rows: int


class Head(Struct, omit_defaults=True):
    layers: list[Layer] = []
    open_plans: dict[str, int] = {}
    """The folders of the plans whose journals may hold more than the layers do, each with its run's sequence."""
    last_plan: str | None = None
    """The folder of the plan that last used the ledger. Any other plan may lack what has been done since."""
    latest_sequence: int = 0
    # These are a memory's.
    stage: str | None = None
    edition: str | None = None
    """The digest of the loop's stages, as they were in the run that last used it."""
    key: str | None = None
    """The loop's `key`, as written."""
    owner: Owner | None = None
    keeps_results: bool = False
    lifetime: float | None = None
    # These are for a watermark that is held back.
    watermark: tuple[str, str] | None = None
    """Its key in the store, and its `series`."""
    runs: list[str] = []
    """The folders of the runs that have used the ledger, and have not been cleaned."""
    is_closed: bool = False
    """Whether a run has since done all its records. The ledger then serves only redrives of those `runs`."""
    variables: dict[str, Any] | None = None
    with_new_items: list[int] = []
    """The sequences of the runs that brought new items. Those may have replaced the rows that such a run lacked."""
    moved_at: dict[int, int] = {}
    """When the watermark was moved past a run's rows, in milliseconds, by the run's sequence."""


def sequence_of(run: StoredRun) -> int:
    return round(datetime.fromisoformat(run.manifest.started_at).timestamp() * 1000)


def read_head(store: Store, folder: str) -> Head | None:
    return store.load(f"{folder}/head.json", Head)


@contextmanager
def open_ledger(store: Store, folder: str) -> Iterator["Ledger"]:
    """The ledger, for this process alone. DuckDB is started only if its rows are needed."""
    with ExitStack() as stack:
        stack.enter_context(locked(store, f"{folder}.lock"))
        yield Ledger(store, folder, stack)


class Ledger:
    def __init__(self, store: Store, folder: str, stack: ExitStack) -> None:
        self.store, self.folder, self._stack = store, folder, stack
        self.head = read_head(store, folder) or Head()
        self._opened: dict[str, str] = {}

    @cached_property
    def tables(self) -> Tables:
        return self._stack.enter_context(open_tables(self.store))

    def register(self, run: StoredRun, plan: LoopPlan) -> None:
        """Lists a plan as open. This must come before its first record runs."""
        head, sequence = self.head, sequence_of(run)
        head.open_plans[plan.folder] = sequence
        head.last_plan, head.latest_sequence = plan.folder, max(head.latest_sequence, sequence)
        if head.watermark and run.folder not in head.runs:
            head.runs.append(run.folder)
        self.save()

    def absorb(self, settled: str | None = None) -> None:
        """Reads the open plans into layers. The one in the folder `settled` is of a run that has succeeded."""
        if not self.head.open_plans:
            return
        for folder, sequence in self.head.open_plans.items():
            if (plan := self.store.load(f"{folder}/plan.json", LoopPlan)) and plan.count:
                self._add_layer(self._rows_of(plan, sequence, settled=folder == settled))
                if plan.has_new_items and sequence not in self.head.with_new_items:
                    self.head.with_new_items.append(sequence)
                if self.head.watermark:
                    self.head.variables = latest_variables(plan, read_ranges(self.store, plan))[1] or None
        self.head.open_plans = {}
        layers = self.head.layers
        first = len(layers) - 1
        while first > 0 and layers[first - 1].rows < max(
            _SMALL_ROWS, _SIZE_RATIO * sum(each.rows for each in layers[first:])
        ):
            first -= 1
        if first < len(layers) - 1:
            self._merge(first)
        self.save()

    def successes(self, first: int = 0) -> str:
        """A query for each key's latest success."""
        return self._latest(first, "done", replaced_by="done")

    def attempts(self, first: int = 0) -> str:
        """A query for the keys whose latest record has not succeeded."""
        return self._latest(first, "NOT done", replaced_by="true")

    def to_take_over(self, sequence: int) -> str:
        """A query for the rows that stand for a run behind a held-back watermark.

        An item that was replaced, or that the watermark has passed, comes again only if its row has changed back.
        """
        oldest = max((each for each in self.head.with_new_items if each < sequence), default=0)
        passed = [each for each, moved_at in self.head.moved_at.items() if moved_at <= sequence]
        stands = f"sequence >= {oldest} AND NOT list_contains({passed}::BIGINT[], sequence)"
        return f"(FROM {self._all_rows()} WHERE {stands})"

    def rewrite(self, changes: str = "key AS key", keep: str = "true") -> None:
        """Applies SQL's `REPLACE (changes)` to all rows, and drops those for which `keep` is false."""
        self.absorb()
        if self.head.layers:
            self._merge(0, changes, keep)
        self.head.last_plan = None
        self.save()

    def save(self) -> None:
        self.store.save(f"{self.folder}/head.json", self.head, durable=True)
        if "tables" in vars(self):  # Layers may have been replaced, now or by a process that died.
            needed = {layer.key for layer in self.head.layers}
            for key in self.store.sizes(f"{self.folder}/layers").keys() - needed:
                self.store.delete(key)

    def delete(self) -> None:
        self.store.delete(f"{self.folder}/head.json")
        self.store.delete(self.folder)
        self.head = Head()

    def _all_rows(self) -> str:
        return f"(FROM {self.successes()} UNION ALL FROM {self.attempts()})"

    def _latest(self, first: int, condition: str, replaced_by: str) -> str:
        layers = [self._table(layer) for layer in self.head.layers[first:]]
        parts = [f"({_NO_ROWS})"]
        for place, layer in enumerate(layers):
            later = " UNION ALL ".join(f"SELECT key FROM {each} WHERE {replaced_by}" for each in layers[place + 1 :])
            parts.append(
                f"FROM {layer}" + (f" ANTI JOIN ({later}) USING (key)" if later else "") + f" WHERE {condition}"
            )
        return f"({' UNION ALL '.join(parts)})"

    def _table(self, layer: Layer) -> str:
        if layer.key not in self._opened:
            self._opened[layer.key] = self.tables.open(layer.key)
        return self._opened[layer.key]

    def _rows_of(self, plan: LoopPlan, sequence: int, *, settled: bool) -> str:
        tables, is_memory = self.tables, self.head.watermark is None
        outcomes = tables.outcomes(plan, with_results=not settled or self.head.keeps_results, with_items=is_memory)
        # Without a memory's unique keys, equal items are told apart by their seeds.
        key = "key" if is_memory else "md5(seed)::UUID"
        digests = tables.open(plan.keys) if plan.keys else tables.digests(StoredList(self.store, plan.items), None)
        rows = f"""
            SELECT {key} AS key, content, mark = {SUCCEEDED} AS done, {settled} AS settled, false AS forgotten,
                {sequence}::BIGINT AS sequence, {time.time()}::DOUBLE AS stored_at, change,
                CASE WHEN NOT (done AND settled) THEN seed END AS seed, CASE WHEN done THEN item END AS item, result
            FROM {outcomes} JOIN {digests} USING (idx) WHERE mark != {FILTERED} AND {key} IS NOT NULL"""
        if sequence >= self.head.latest_sequence:
            return rows
        if is_memory:  # What a later run has sent stays the latest.
            return f"FROM ({rows}) ANTI JOIN (FROM {self.successes()} WHERE sequence > {sequence}) USING (key)"
        known = f"SELECT key, max(sequence) AS latest FROM {self._all_rows()} GROUP BY key"
        # An item that only an older run's redrive has brought, such as a mended row, is as new as any.
        return f"""
            SELECT * EXCLUDE (latest)
                REPLACE (greatest(sequence, coalesce(latest, {self.head.latest_sequence})) AS sequence)
            FROM ({rows}) LEFT JOIN ({known}) USING (key)"""

    def _merge(self, first: int, changes: str = "key AS key", keep: str = "true") -> None:
        now, head = time.time(), self.head
        is_leftover = f"stored_at < {now - _LEFTOVER_SECONDS}"
        # An expired row of a later layer must stay for as long as it hides an earlier one.
        has_expired = f"stored_at < {now - head.lifetime}" if head.lifetime is not None and first == 0 else "false"
        successes = f"""
            SELECT * REPLACE (
                CASE WHEN NOT (change = 'removed' AND settled AND {is_leftover}) THEN item END AS item,
                CASE WHEN {head.keeps_results} OR NOT settled THEN result END AS result
            ) FROM {self.successes(first)} WHERE NOT ({has_expired})"""
        rows = f"{successes} UNION ALL FROM {self.attempts(first)} WHERE NOT ({is_leftover})"
        del head.layers[first:]
        self._add_layer(f"SELECT * REPLACE ({changes}) FROM ({rows}) WHERE {keep}")

    def _add_layer(self, query: str) -> None:
        table = self.tables.make(query)
        if rows := self.tables.count(table):
            self.tables.save(table, key := f"{self.folder}/layers/{os.urandom(8).hex()}.parquet")
            self._opened[key] = table
            self.head.layers.append(Layer(key, rows))
