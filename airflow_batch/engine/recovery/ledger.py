"""A ledger holds the latest attempt at each of a loop's keys, from run to run.

It is the loop's memory, or it holds the loop's successes while failures hold a watermark back, or until a source has
let go of their input. A run first lists its plan as open in the ledger's head, and then writes only its own journal.
Whoever needs the ledger next reads that journal into a layer: a Parquet file of attempts (see
`services.matching.matcher`), which replace those of earlier layers. So a success is known from its commit on, even if
its run is killed.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property

from msgspec import Struct

from airflow_batch.engine.recovery.attempts import compared, doubts, outcomes, seed_in
from airflow_batch.engine.recovery.history import latest_variables
from airflow_batch.engine.state.ages import Age, Use, milliseconds
from airflow_batch.engine.state.journal import read_ranges
from airflow_batch.engine.state.locks import locked
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.plans import LoopPlan
from airflow_batch.engine.state.watermarks import Owner
from airflow_batch.lists.stored import StoredList
from airflow_batch.services.matching.digests import digests, numbered
from airflow_batch.services.matching.matcher import HAS_SUCCEEDED, NO_ATTEMPTS, latest_attempts
from airflow_batch.services.matching.tables import Tables, open_tables
from airflow_batch.stats import PENDING, SUCCEEDED
from airflow_batch.store import Store

_SIZE_RATIO = 4
"""A layer is merged into the one before it unless that is so many times larger."""
_LEFTOVER_SECONDS = 30 * 86400
"""How long an attempt is kept that can neither be skipped nor removed."""


class Layer(Struct):
    key: str
    rows: int


class Head(Struct, omit_defaults=True):
    """A ledger's one file that changes, which names all the others."""

    layers: list[Layer] = []
    seen: list[Layer] = []
    """The keys that runs have seen which are no longer stored, each with the age of the newest of those runs."""
    last_plan: str | None = None
    """The folder of the plan that last used the ledger. Any other plan may lack what has been done since."""
    is_open: bool = False
    """Whether that plan's journal may hold more than the layers do."""
    uses: list[Use] = []
    """Enough of the runs that have used it to tell of any run whether one of them is newer."""
    loop: str | None = None
    key: str | None = None
    """The loop's `key` as written, or "" if it has none."""
    owner: Owner | None = None
    series: str | None = None
    """Behind a watermark or a source that acknowledges, the `series` of that. A memory has none."""
    variables: dict[str, object] | None = None
    keeps_results: bool = False
    removals: bool = False
    lifetime: float | None = None

    @property
    def has_attempts(self) -> bool:
        return self.is_open or bool(self.layers)

    def note(self, use: Use) -> None:
        self.uses = [*(each for each in self.uses if not use.age.covers(each.age)), use]

    def newer_than(self, age: Age) -> Use | None:
        """The latest use by a run that is newer than one of this age."""
        return max((use for use in self.uses if use.age.is_newer_than(age)), key=lambda use: use.at, default=None)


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

    @cached_property
    def tables(self) -> Tables:
        return self._stack.enter_context(open_tables(self.store))

    def register(self, run: StoredRun, plan: LoopPlan) -> None:
        """Lists a plan as open. This must come before its first record runs."""
        head = self.head
        if head.last_plan != plan.folder:
            self.absorb()
        head.last_plan, head.is_open = plan.folder, plan.count > 0
        if plan.count or head.removals:
            head.note(Use(run.manifest.run_id, run.age, milliseconds(time.time())))
        self.save()

    def attempts(self) -> str:
        """A query for the latest attempt at each key. One that has outlived `for` counts as forgotten."""
        self.absorb()
        return self._attempts(0) if self.head.layers else NO_ATTEMPTS

    def has_successes(self) -> bool:
        return self.head.has_attempts and self.tables.count(self.attempts(), HAS_SUCCEEDED) > 0

    def owes_removals(self) -> bool:
        is_there = f"NOT (change = 'removed' AND mark = {SUCCEEDED})"
        return self.head.removals and self.head.has_attempts and self.tables.count(self.attempts(), is_there) > 0

    def absorb(self) -> None:
        """Reads the open plan's journal into a layer."""
        if self.head.is_open:
            if plan := self.store.load(f"{self.head.last_plan}/plan.json", LoopPlan):
                self._add(self.head.layers, self._attempts_of(plan, settled=False))
                if self.head.series is not None:
                    self.head.variables = latest_variables(plan, read_ranges(self.store, plan))[1] or None
            self.head.is_open = False
            self._tidy()

    def settle(self, plan: LoopPlan) -> None:
        """The plan's run has succeeded, so later runs skip its successes instead of taking their results over."""
        head = self.head
        if head.is_open and head.last_plan == plan.folder:
            self._add(head.layers, self._attempts_of(plan, settled=True))
            head.is_open = False
        waiting = f"(FROM {self.attempts()} WHERE mark = {SUCCEEDED} AND NOT settled)"
        if plan.count and self.tables.count(waiting):
            held = outcomes(self.tables, plan, with_results=False, with_items=False)
            held = (
                f"(SELECT key, content, change FROM {held} JOIN {self.keys(plan)} USING (idx) WHERE mark = {SUCCEEDED})"
            )
            changes = f"true AS settled, {plan.age.start}::BIGINT AS run"
            self._add(
                head.layers,
                f"SELECT * REPLACE ({changes}) FROM {waiting} SEMI JOIN {held} USING (key, content, change)",
            )
        self._tidy()

    def replace(self, attempts: str | None) -> None:
        """Makes the rows of this query, or none, all that the ledger holds."""
        head = self.head
        head.layers, head.last_plan, head.is_open = [], None, False
        if attempts:
            self._add(head.layers, f"FROM {attempts}")
        head.variables = head.variables if head.layers else None
        self.save()

    def reopen(self, condition: str = "true", *, forgets: bool) -> None:
        """Has these keys run again, as added ones if it `forgets` them. They can still be removed."""
        change = "'added'" if forgets else f"if({HAS_SUCCEEDED}, 'changed', 'added')"
        self.replace(self._reopened(self.attempts(), condition, change))

    def keys(self, plan: LoopPlan) -> str:
        """A query for the `idx` and `key` of a plan's items, and the `content` of those that were not skipped."""
        if plan.keys:
            return self.tables.open_all(plan.keys)
        return numbered(digests(self.tables, compared(plan, StoredList(self.store, plan.items)).lines(), None))

    def seen_by_newer(self, age: Age) -> str:
        """A query for the keys that newer runs have seen which are no longer stored."""
        if not self.head.seen:
            return f"(SELECT key FROM {NO_ATTEMPTS})"
        return f"(SELECT key FROM {self._latest(self.head.seen)} WHERE {age.newer_rows()})"

    def note_seen(self, plan: LoopPlan) -> None:
        """Keeps which keys a plan has seen, before its run is deleted."""
        age = f"{plan.age.start}::BIGINT AS run_start, {plan.age.end or 'NULL'}::BIGINT AS run_end"
        keys = f"(SELECT key FROM {self.keys(plan)} WHERE key IS NOT NULL)"
        self._add(self.head.seen, f"SELECT key, {age} FROM {keys} ANTI JOIN {self.seen_by_newer(plan.age)} USING (key)")
        self._tidy()

    def save(self) -> None:
        self.store.save(f"{self.folder}/head.json", self.head, durable=True)
        # Layers may have been replaced, now or by a process that died.
        needed = {layer.key for layer in (*self.head.layers, *self.head.seen)}
        for key in self.store.sizes(f"{self.folder}/layers").keys() - needed:
            self.store.delete(key)

    def _latest(self, layers: list[Layer]) -> str:
        return latest_attempts([self.tables.open(layer.key) for layer in layers])

    def _attempts(self, first: int) -> str:
        rows, lifetime = self._latest(self.head.layers[first:]), self.head.lifetime
        return rows if lifetime is None else self._reopened(rows, f"stored_at < {time.time() - lifetime}", "'added'")

    @staticmethod
    def _reopened(rows: str, condition: str, change: str) -> str:
        applies = f"({condition}) AND change != 'removed'"
        return f"""(SELECT * REPLACE (
            if({applies}, {PENDING}, mark) AS mark, if({applies}, {change}, change) AS change,
            if({applies}, NULL, seed) AS seed, if({applies}, NULL, result) AS result,
            settled AND NOT ({applies}) AS settled
        ) FROM {rows})"""

    def _attempts_of(self, plan: LoopPlan, *, settled: bool) -> str:
        """A query for the records that the plan has run. One that failed before any effect leaves its key as it was."""
        tables, head = self.tables, self.head
        records = outcomes(tables, plan, with_results=head.keeps_results or not settled, with_items=head.series is None)
        return f"""
            SELECT key, content, if(mark = {SUCCEEDED}, mark, {PENDING}) AS mark, change,
                CASE WHEN NOT ({settled} AND mark = {SUCCEEDED}) THEN {seed_in(plan)} END AS seed, item, result,
                {settled} AND mark = {SUCCEEDED} AS settled, {plan.age.start}::BIGINT AS run,
                {read_at(tables, plan)} AS read_at, md5(item)::UUID AS spelling,
                {time.time()}::DOUBLE AS stored_at
            FROM {tables.join_by_index(records, self.keys(plan))}
            WHERE NOT is_inherited AND key IS NOT NULL
                AND (mark = {SUCCEEDED} OR idx IN (FROM {doubts(tables, plan)}))"""

    def _tidy(self) -> None:
        """Merges the latest layers where they have come near the size of the one before, and saves the head."""
        head, small = self.head, self.store.limits.small_layer_rows
        if (first := _first_to_merge(head.seen, small)) is not None:
            rows, head.seen[first:] = self._latest(head.seen[first:]), []
            self._add(head.seen, f"FROM {rows}")
        if (first := _first_to_merge(head.layers, small)) is not None:
            rows, head.layers[first:] = self._attempts(first), []
            # A row of a later layer must stay for as long as it hides an earlier one.
            is_spent = f"""{first == 0} AND stored_at < {time.time() - _LEFTOVER_SECONDS} AND if(
                change = 'removed', settled, NOT {HAS_SUCCEEDED} AND NOT {head.removals})"""
            result = f"CASE WHEN {head.keeps_results} OR NOT settled THEN result END AS result"
            self._add(head.layers, f"SELECT * REPLACE ({result}) FROM {rows} WHERE NOT ({is_spent})")
        self.save()

    def _add(self, layers: list[Layer], query: str) -> None:
        table = self.tables.make(query)
        if rows := self.tables.count(table):
            layers.append(Layer(self.tables.save(table, f"{self.folder}/layers/{os.urandom(8).hex()}.parquet"), rows))


def read_at(tables: Tables, plan: LoopPlan) -> str:
    """An expression over `key` for when the plan's record was read from a database or an API, or else 0."""
    if plan.refreshed is None:
        return f"{plan.read_at}::BIGINT"
    return f"if(key IN (FROM {tables.open(plan.refreshed)}), {milliseconds(plan.created)}, {plan.read_at})::BIGINT"


def _first_to_merge(layers: list[Layer], small: int) -> int | None:
    first = len(layers) - 1
    while first > 0 and layers[first - 1].rows < max(small, _SIZE_RATIO * sum(x.rows for x in layers[first:])):
        first -= 1
    return first if first < len(layers) - 1 else None
