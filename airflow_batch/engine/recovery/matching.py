"""Matches a new plan's items with earlier work: that of the run's own plans, and that of other runs in a ledger."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from msgspec import Raw

from airflow_batch.components.builtin.foreach import Remember
from airflow_batch.engine.loop.keys import DuplicateKeyError, key_of
from airflow_batch.engine.recovery.history import KNOWN, NO_KEY, RESULTS_NOT_KEPT
from airflow_batch.engine.recovery.ledger import Ledger
from airflow_batch.engine.recovery.tables import KeyFormula, Tables
from airflow_batch.engine.state.plans import LoopPlan
from airflow_batch.errors import BatchError, plural
from airflow_batch.expressions.streams import item_at
from airflow_batch.lists.stored import StoredList
from airflow_batch.lists.writing import stored
from airflow_batch.settings import MB
from airflow_batch.stats import CACHED, FILTERED, PENDING, SKIPPED, SUCCEEDED

log = logging.getLogger(__name__)

FEW_REMOVALS = 10
_KEYS_PER_PASS = 2_000_000
"""DuckDB cannot spill all that it needs to count by key, so longer lists are checked a part at a time."""
_NO_OUTCOMES = (
    "SELECT NULL::UUID AS key, NULL::UUID AS content, '' AS seed, 0 AS mark, '' AS change, ''::BLOB AS item,"
    " ''::BLOB AS result, 0 AS age, 0::BIGINT AS idx LIMIT 0"
)


@dataclass(frozen=True)
class Earlier:
    plan: LoopPlan
    keeps_successes: bool
    """Otherwise its records run again, and only their `record.key` is taken over."""


class Matcher:
    """Each `match_` method ends by giving the plan its `marks` and `inherited` (see `history`)."""

    def __init__(self, tables: Tables, plan: LoopPlan, key: KeyFormula | None, *, collects_results: bool) -> None:
        self._tables, self._store, self._plan, self._key = tables, tables.store, plan, key
        self._collects_results = collects_results
        self._items = tables.digests(StoredList(self._store, plan.items), key)
        if key:
            self._check_unique(key)

    @property
    def has_null_keys(self) -> bool:
        return self._tables.count(self._items, "key IS NULL") > 0

    def holds_all_successes(self, rows: str) -> bool:
        return not self._tables.count(f"{rows} ANTI JOIN {self._items} USING (content)", "done")

    def match_redrive(self, earlier: list[Earlier], others: str | None, *, guards_effects: bool) -> bool:
        """By key or else by content, and equal items in order. Returns whether any of the items is new.

        `others` is a query for the ledger's rows of other runs behind a held-back watermark.
        """
        tables, known = self._tables, self._own_outcomes(earlier)
        if others:
            # Another run's record counts only if its content is the same: otherwise the row has been updated since.
            known += f""" UNION ALL
                SELECT items.key, content, seed, CASE WHEN done THEN {SUCCEEDED} ELSE {PENDING} END, change, NULL,
                    result, {len(earlier)}, 0
                FROM {others} JOIN (SELECT DISTINCT key, content FROM {self._items}) AS items USING (content)"""
        rank = f"mark = {SUCCEEDED} DESC, mark DESC, age"
        known = tables.make(f"""
            SELECT key, seed, mark, result, is_latest, row_number() OVER (PARTITION BY key ORDER BY {rank}, idx) AS n
            FROM (SELECT *, min(age) OVER (PARTITION BY seed) = 0 AND {bool(earlier)} AS is_latest FROM ({known})
                  QUALIFY row_number() OVER (PARTITION BY seed ORDER BY {rank}) = 1)""")
        turn = "1" if self._key else "row_number() OVER (PARTITION BY key ORDER BY idx)"
        matches = tables.make(f"""
            SELECT idx, items.key, seed, mark, result, is_latest
            FROM (SELECT idx, key, {turn} AS n FROM {self._items}) AS items FULL JOIN {known} USING (key, n)""")
        if earlier:
            self._check_unmatched(matches, guards_effects=guards_effects)
        self._save_keys(self._items)
        self._write(
            f"""SELECT idx, CASE WHEN key IS NULL THEN {NO_KEY} ELSE mark END, seed, result, NULL FROM {matches}
                WHERE idx IS NOT NULL AND (seed IS NOT NULL OR key IS NULL) ORDER BY idx""",
            others=PENDING,
        )
        return tables.count(matches, "seed IS NULL") > 0

    def match_memory(
        self, earlier: list[Earlier], memory: Ledger, config: Remember, sequence: int, *, may_remove: bool
    ) -> None:
        """Skips what the memory holds, and adds to the plan's items those that are to be removed."""
        tables, items = self._tables, self._items
        oldest = -1.0 if config.lifetime is None else time.time() - config.lifetime
        # This run's own successes are in its output, even if the memory has settled them or a later run replaced them.
        own = tables.make(f"""
            FROM ({self._own_outcomes(earlier, with_items=config.removals)}) WHERE mark IN ({SUCCEEDED}, {FILTERED})
            QUALIFY row_number() OVER (PARTITION BY key ORDER BY age) = 1""")
        # A loop that keeps no successes, having no calls or having been edited, makes this run's results again.
        repeats = "false" if any(each.keeps_successes for each in earlier) else f"sequence = {sequence}"
        successes = f"(SELECT * REPLACE (forgotten OR {repeats} AS forgotten) FROM {memory.successes()})"
        remembered = f"""(
            SELECT *, change != 'removed' AND stored_at >= {oldest} AS is_present,
                is_present AND NOT forgotten AS is_live
            FROM {successes})"""
        same = "true" if config.skip == "seen" else "{}.content = items.content"
        plain_skips = f"FROM {remembered} WHERE is_live AND settled AND {not config.results}"
        if tables.count(own):
            plain_skips = f"FROM ({plain_skips}) ANTI JOIN {own} USING (key)"
        rest = tables.make(
            f"FROM {items} ANTI JOIN ({plain_skips}) USING ({'key' if config.skip == 'seen' else 'content'})"
        )
        matches = tables.make(f"""
            SELECT items.idx, own.change != 'removed' AND {same.format("own")} AS is_own,
                last.is_live AND {same.format("last")} AS is_same,
                CASE WHEN items.key IS NULL THEN {NO_KEY}
                     WHEN is_own THEN own.mark
                     WHEN is_same AND NOT last.settled THEN {SUCCEEDED}
                     WHEN last.sequence > {sequence} OR is_same THEN
                        CASE WHEN {config.results} AND last.is_live AND last.result IS NOT NULL THEN {CACHED}
                             WHEN {config.results} AND last.sequence <= {sequence} THEN {PENDING}
                             ELSE {SKIPPED} END
                     ELSE {PENDING} END AS outcome,
                CASE WHEN is_own THEN own.seed WHEN outcome = {SUCCEEDED} THEN last.seed
                     WHEN outcome = {PENDING} THEN tried.seed END AS new_seed,
                CASE WHEN is_own THEN own.result WHEN outcome = {PENDING} THEN tried.result
                     WHEN outcome != {SKIPPED} THEN last.result END AS new_result,
                CASE WHEN is_own THEN own.change
                     WHEN last.is_present AND (outcome = {SUCCEEDED} OR last.forgotten) THEN last.change
                     WHEN last.is_present THEN 'changed' END AS new_change
            FROM {rest} AS items
            LEFT JOIN {own} AS own ON own.key = items.key
            LEFT JOIN (FROM {remembered} SEMI JOIN {rest} USING (key)) AS last ON last.key = items.key
            LEFT JOIN (FROM {memory.attempts()} WHERE change != 'removed') AS tried
                ON tried.key = items.key AND tried.content = items.content""")
        rows, keys = f"SELECT idx, outcome, new_seed, new_result, new_change FROM {matches}", items
        if config.removals:
            removals = self._removals(memory, remembered, own, config, may_remove=may_remove)
            rows += f" UNION ALL SELECT idx, mark, seed, result, 'removed' FROM {removals}"
            keys = f"(FROM {items} UNION ALL SELECT idx, key, content FROM {removals})"
        self._save_keys(keys)
        self._plan.skips_most = tables.count(rest) < self._plan.count // 4
        self._write(f"{rows} ORDER BY idx", others=SKIPPED)

    def _removals(self, memory: Ledger, remembered: str, own: str, config: Remember, *, may_remove: bool) -> str:
        """A table of the vanished records, which includes removals that are done and only have to be taken over."""
        tables, plan = self._tables, self._plan
        vanished = tables.make(f"SELECT key FROM (SELECT key FROM {remembered}) ANTI JOIN {self._items} USING (key)")
        removals = tables.make(f"""
            SELECT *, {plan.count} + row_number() OVER (ORDER BY item) - 1 AS idx FROM (
                SELECT last.key, last.content, last.item,
                    CASE WHEN last.is_present OR last.forgotten THEN {PENDING} ELSE {SUCCEEDED} END AS mark,
                    CASE WHEN mark = {PENDING} THEN tried.seed ELSE coalesce(own.seed, last.seed) END AS seed,
                    CASE WHEN mark = {PENDING} THEN tried.result ELSE coalesce(own.result, last.result) END AS result
                FROM (FROM {remembered} SEMI JOIN {vanished} USING (key)) AS last
                LEFT JOIN (SELECT key, seed, result FROM {own} WHERE change = 'removed') AS own USING (key)
                LEFT JOIN (SELECT key, seed, result FROM {memory.attempts()} WHERE change = 'removed') AS tried
                    USING (key)
                WHERE last.item IS NOT NULL AND CASE
                    WHEN last.is_present OR (last.forgotten AND last.change = 'removed') THEN {may_remove}
                    ELSE last.change = 'removed' AND (NOT last.settled OR own.key IS NOT NULL) END)""")
        count, total = tables.count(removals, f"mark = {PENDING}"), tables.count(remembered, "is_present")
        too_many = count > FEW_REMOVALS and count > total * config.max_removed_percent / 100
        if count and (too_many or count == total) and config.max_removed_percent < 100:
            raise BatchError(
                f"{count:,} of the {total:,} remembered {plural('record', total)} would be removed, so nothing was "
                f"run: the items may be cut off. If that is right, raise remember.max_removed_percent "
                f"({config.max_removed_percent:g}); 100 allows it all."
            )
        items = (Raw(item) for (item,) in tables.rows(f"SELECT item FROM {removals} ORDER BY idx"))
        removed = stored(items, self._store, f"{plan.folder}/items")
        plan.items, plan.removed = [*plan.items, *removed.segments], len(removed)
        return removals

    def _own_outcomes(self, earlier: list[Earlier], *, with_items: bool = False) -> str:
        """A query for the records of the run's earlier plans, whose `age` is 0 in the latest."""
        parts = [f"({_NO_OUTCOMES})"]
        for age, each in enumerate(earlier):
            digests = self._tables.digests(StoredList(self._store, each.plan.items), self._key)
            outcomes = self._tables.outcomes(each.plan, with_results=each.keeps_successes, with_items=with_items)
            mark, result = ("mark", "result") if each.keeps_successes else (PENDING, "NULL")
            columns = f"key, content, seed, {mark}, change, item, {result}, {age}, idx"
            parts.append(f"SELECT {columns} FROM {outcomes} JOIN {digests} USING (idx)")
        return " UNION ALL ".join(parts)

    def _check_unique(self, formula: KeyFormula) -> None:
        passes = self._plan.count // _KEYS_PER_PASS + 1
        for part in range(passes):
            keys = f"SELECT key FROM {self._items} WHERE key IS NOT NULL AND hash(key) % {passes} = {part}"
            if self._tables.one(f"FROM ({keys}) GROUP BY key HAVING count(*) > 1 LIMIT 1"):
                twins = f"SELECT min(idx, 2) AS pair FROM {self._items} SEMI JOIN ({keys}) USING (key) GROUP BY key"
                [(first, second)] = (
                    self._tables.one(f"FROM ({twins} HAVING count(*) > 1) ORDER BY pair[2] LIMIT 1") or ()
                )
                item = item_at(StoredList(self._store, self._plan.items), first)
                raise DuplicateKeyError.of(key_of(item, formula), first, second)

    def _check_unmatched(self, matches: str, *, guards_effects: bool) -> None:
        """Refuses items that may be the earlier ones in another shape, and counts the failures that have vanished."""
        count = self._tables.count
        lost = count(matches, f"idx IS NULL AND is_latest AND mark = {SUCCEEDED}")
        failures = count(matches, f"idx IS NULL AND is_latest AND mark != {SUCCEEDED}")
        unknown = count(matches, "seed IS NULL")
        is_unclear = lost and unknown > failures
        if (
            guards_effects
            and is_unclear
            and not (self._key and count(matches, f"idx IS NOT NULL AND mark = {SUCCEEDED}"))
        ):
            advice = (
                "No `key` is what it was either: write one that is the same for both, such as to_string(id)."
                if self._key
                else 'Give the loop a `key` that identifies an item, such as "key": "id", and redrive again.'
            )
            raise BatchError(
                f"The items have changed: {lost:,} that had succeeded are gone, and {unknown:,} are new. They may be "
                f"the same records in another shape, so nothing was run. {advice} Or restart the run, which repeats "
                "its effects."
            )
        gone = count(matches, f"idx IS NULL AND is_latest AND mark = {PENDING}")
        self._plan.dropped = gone if self._key else max(gone - unknown, 0)  # A corrected item looks like a new one.

    def _save_keys(self, table: str) -> None:
        if self._key:
            self._plan.keys = f"{self._plan.folder}/keys.parquet"
            self._tables.save(self._tables.make(f"FROM {table}"), self._plan.keys)

    def _write(self, query: str, others: int) -> None:
        """Takes rows of an index, a mark, a seed, a result and a change, in order. Items without one get `others`."""
        plan = self._plan
        pending = self._store.create(key := f"{plan.folder}/marks", durable=True)
        marks, written = bytearray(), 0

        def fill(stop: int) -> None:
            nonlocal written
            while (gap := min(stop - written - len(marks), MB)) > 0 or len(marks) > MB:
                marks.extend(bytes([others]) * gap)
                if len(marks) > MB:
                    pending.write(bytes(marks))
                    written += len(marks)
                    marks.clear()

        def entries() -> Iterable[list[Any]]:
            for index, mark, seed, result, change in self._tables.rows(query):
                fill(index)
                if mark == SUCCEEDED and result is None and self._collects_results:
                    raise BatchError(RESULTS_NOT_KEPT)
                has_entry = mark not in (PENDING, SKIPPED, NO_KEY) or (mark == PENDING and (seed or change))
                marks.append(KNOWN if has_entry and mark == PENDING else mark)
                if has_entry:
                    yield [seed, mark, result and Raw(result), *([change] if change else [])]

        try:
            plan.inherited, plan.marks = stored(entries(), self._store, f"{plan.folder}/inherited").segments, key
            fill(plan.count)
            pending.write(bytes(marks))
            pending.publish()
        except BaseException:
            pending.discard()
            raise
