"""The one matcher. It says for each item of a list whether earlier work has done it.

That work comes as rows of attempts, one for each key:

    key, content   The digests of the record's key and of its item.
    mark           SUCCEEDED; FILTERED; or PENDING, for an attempt that failed or whose end is not known.
    change         What `record.change` was: "added", "changed" or "removed".
    seed           What `record.key` was made from.
    item, result   As JSON. The result of a PENDING attempt is the finished work of its nested loops.

A run's *own* attempts also have `is_latest`, which is true for the records of its latest list. The attempts that runs
share through a ledger also have:

    settled        Whether a run that held this success has itself succeeded.
    run            When the run that made the attempt first started, in milliseconds.
    read_at        When the item was read from a database or an API, in milliseconds, or else 0.
    spelling       The digest of the item's very bytes, by which an unchanged one is known without decoding it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from airflow_batch.errors import BatchError
from airflow_batch.services.matching.digests import KeyLines, digests, line_table, numbered
from airflow_batch.services.matching.tables import Tables
from airflow_batch.stats import CACHED, FILTERED, NO_KEY, PENDING, SKIPPED, SUCCEEDED
from airflow_batch.values import LazyList

NO_ATTEMPTS = """(
    SELECT NULL::UUID AS key, NULL::UUID AS content, 0 AS mark, '' AS change, '' AS seed, ''::BLOB AS item,
        ''::BLOB AS result, false AS settled, 0::BIGINT AS run, 0::BIGINT AS read_at, NULL::UUID AS spelling,
        0::DOUBLE AS stored_at LIMIT 0)"""
HAS_SUCCEEDED = f"(change = 'changed' OR (change = 'added' AND mark = {SUCCEEDED}))"
"""Whether a key has succeeded since it was last removed or forgotten."""
_NO_OWN = f"(SELECT *, false AS is_latest FROM {NO_ATTEMPTS})"


@dataclass(frozen=True)
class Shared:
    """The attempts of all runs that share a ledger, and how this run is to take them."""

    attempts: str = NO_ATTEMPTS
    run: int = 0
    """Attempts with this `run` that are not among the own ones were dropped by a restart, and are made again."""
    remembers: bool = False
    skips_seen: bool = False
    needs_results: bool = False
    read_at: str = "0"
    """An expression over `key` for when its item was read. An attempt with an item that was read later overrules it."""
    is_newer_runs: str = "false"
    """A condition over `key`: a newer run has the say over it, so its item is skipped."""


def latest_attempts(layers: Sequence[str]) -> str:
    """A query for the rows of these tables, in which a later table's row replaces an earlier one's with its key."""
    parts = []
    for place, layer in enumerate(layers):
        later = " UNION ALL ".join(f"SELECT key FROM {each}" for each in layers[place + 1 :])
        parts.append(f"FROM {layer} ANTI JOIN ({later}) USING (key)" if later else f"FROM {layer}")
    return f"({' UNION ALL BY NAME '.join(parts)})"


class Matcher:
    """Matches as it is made. `skipped` and `matches` then hold each item between them."""

    skipped: str | None = None
    """A table of `idx` and `key`. Where the key is not null, the item is to the byte one that is done and settled."""
    matches: str
    """A table of the others: `idx`, `key`, `content`, and the `mark`, `seed`, `result` and `change` that each takes
    over. For a success whose item has been edited since, `original` is the item that ran."""

    def __init__(
        self,
        tables: Tables,
        items: LazyList,
        key: KeyLines | None,
        own: str | None,
        shared: Shared = Shared(),
        *,
        has_effects: bool = True,
    ) -> None:
        """A success of the run's `own` stands even if its item has been edited, as long as it `has_effects`."""
        self._tables, self._own, self._shared, self._is_keyed = tables, own or _NO_OWN, shared, key is not None
        rest = digests(tables, items.lines(), key, self._changed(items) if key else None)
        rest = rest if key else tables.make(f"FROM {numbered(rest)}", compressed=False)
        self.keys = f"(SELECT idx, key FROM {rest})"
        """A query for each item's `idx` and `key`."""
        if self.skipped:
            self.keys = f"(FROM {self.keys} UNION ALL FROM {self.skipped} WHERE key IS NOT NULL)"
        self.matches = tables.make(self._matched(rest, has_effects))

    def twins(self) -> tuple[int, int] | None:
        """The indices of the first two items that have one key."""
        # DuckDB can spill all that it needs to sort, but not to count by key. Short hashes sort twice as fast as keys.
        keyed = f"(FROM {self.keys} WHERE key IS NOT NULL)"
        hashes = f"SELECT short, lag(short) OVER (ORDER BY short) AS last FROM (SELECT hash(key) AS short FROM {keyed})"
        if not (self._is_keyed and self._tables.one(f"FROM ({hashes}) WHERE short = last LIMIT 1")):
            return None
        return self._tables.one(f"""
            SELECT lag(idx) OVER by_key, idx FROM {keyed} WINDOW by_key AS (ORDER BY key, idx)
            QUALIFY key = lag(key) OVER by_key ORDER BY idx LIMIT 1""")

    def unknown(self) -> int:
        """How many items no earlier attempt has held."""
        return self._tables.count(self.matches, "NOT is_known")

    def gone(self, mark: int) -> int:
        """How many records of the run's latest list have this mark, and are no longer among the items."""
        vanished = f"{self._own} ANTI JOIN {self.matches} USING (key)"
        return self._tables.count(vanished, f"is_latest AND mark = {mark} AND change != 'removed'")

    def check_is_same_list(self, advice: str) -> None:
        """Refuses items that may be the run's earlier ones in another shape, whose effects would then be repeated."""
        lost, unknown = self.gone(SUCCEEDED), self.unknown()
        if not lost or unknown <= self.gone(PENDING) + self.gone(FILTERED):
            return
        if not (self._is_keyed and self._tables.count(self.matches, f"mark = {SUCCEEDED}")):
            raise BatchError(
                f"The items have changed: {lost:,} that had succeeded are gone, and {unknown:,} are new. They may be "
                f"the same records in another shape, so nothing was run. {advice} Or restart the run, which repeats "
                "its effects. (See docs/recovery.md.)"
            )

    def removals(self, first: int, *, may_remove: bool) -> str:
        """A table like `matches` of the keys that have vanished, with their `item`, and indices from `first` on.

        It includes removals that are done, as long as the run's output must still show them.
        """
        tables, attempts, run = self._tables, self._shared.attempts, self._shared.run
        vanished = tables.make(f"SELECT key FROM (SELECT key FROM {attempts}) ANTI JOIN {self.keys} USING (key)")
        own = f"(FROM {self._own} ANTI JOIN {self.keys} USING (key) WHERE change = 'removed' AND mark != {PENDING})"
        columns = "key, content, item, mark, seed, result"
        return tables.make(f"""
            SELECT *, {first} + row_number() OVER (ORDER BY item) - 1 AS idx, 'removed' AS change FROM (
                SELECT {columns} FROM {own} UNION ALL
                SELECT key, content, item, CASE WHEN is_done THEN {SUCCEEDED} ELSE {PENDING} END,
                    CASE WHEN goes_on THEN seed END, CASE WHEN goes_on THEN result END
                FROM (
                    SELECT *, change = 'removed' AND mark = {SUCCEEDED} AND run != {run} AS is_done,
                        is_done OR (change = 'removed' AND mark = {PENDING}) AS goes_on
                    FROM {attempts} SEMI JOIN {vanished} USING (key) ANTI JOIN {own} USING (key))
                WHERE item IS NOT NULL AND CASE WHEN is_done THEN NOT settled ELSE {may_remove} END)""")

    def _changed(self, items: LazyList) -> Iterable[int] | None:
        """Finds the `skipped`, and returns the indices of the rest. Most of a snapshot then needs no decoding."""
        tables, shared = self._tables, self._shared
        if shared.attempts == NO_ATTEMPTS or not shared.remembers or shared.needs_results:
            return None
        done = f"""
            SELECT key, spelling FROM {shared.attempts} ANTI JOIN {self._own} USING (key)
            WHERE settled AND change != 'removed' AND mark = {SUCCEEDED} AND run != {shared.run}"""
        spellings = line_table(tables, items.lines(), "idx, md5(item)::UUID AS spelling")
        self.skipped = tables.make(
            f"SELECT idx, key FROM {spellings} LEFT JOIN ({done}) USING (spelling)", compressed=False
        )
        return (index for (index,) in tables.rows(f"SELECT idx FROM {self.skipped} WHERE key IS NULL ORDER BY idx"))

    def _matched(self, items: str, has_effects: bool) -> str:
        shared = self._shared
        last = f"""(
            SELECT * EXCLUDE (item), {"item" if shared.skips_seen else "NULL::BLOB"} AS item,
                {HAS_SUCCEEDED} AS has_succeeded
            FROM {shared.attempts} SEMI JOIN {items} USING (key))"""
        return f"""
            SELECT idx, key, coalesce(done_content, content) AS content, outcome AS mark, new_seed AS seed,
                new_result AS result, new_change AS change, is_known,
                CASE WHEN done_content != content THEN done_item END AS original
            FROM (SELECT items.*, own.key IS NOT NULL OR last.key IS NOT NULL AS is_known,
                own.change != 'removed' AND own.content = items.content AS is_as_own,
                last.change != 'removed' AND last.content = items.content AS is_as_last,
                own.mark != {PENDING} AND own.change != 'removed'
                    AND (is_as_own OR (own.mark = {SUCCEEDED} AND {has_effects})) AS is_own,
                last.run != {shared.run} AND last.has_succeeded
                    AND ({shared.skips_seen} OR (is_as_last AND last.mark = {SUCCEEDED})) AS is_done,
                last.has_succeeded AND last.mark = {SUCCEEDED} AND last.result IS NOT NULL AS has_result,
                items.is_newer_runs OR (items.read_at > 0 AND last.read_at > items.read_at) AS is_overruled,
                CASE WHEN items.key IS NULL THEN {NO_KEY}
                     WHEN is_own THEN own.mark
                     WHEN is_done AND last.mark = {SUCCEEDED} AND NOT last.settled THEN {SUCCEEDED}
                     WHEN (is_done OR is_overruled) AND {shared.needs_results} AND has_result THEN {CACHED}
                     WHEN (is_done AND NOT {shared.needs_results}) OR is_overruled THEN {SKIPPED}
                     ELSE {PENDING} END AS outcome,
                CASE WHEN is_own THEN 'own'
                     WHEN outcome IN ({SUCCEEDED}, {CACHED}) THEN 'last'
                     WHEN outcome != {PENDING} THEN NULL
                     WHEN last.mark = {PENDING} AND is_as_last THEN 'last'
                     WHEN own.mark = {PENDING} AND (is_as_own OR NOT {shared.remembers}) THEN 'own' END AS heir_of,
                CASE heir_of WHEN 'own' THEN own.seed WHEN 'last' THEN last.seed END AS new_seed,
                CASE heir_of WHEN 'own' THEN own.result WHEN 'last' THEN last.result END AS new_result,
                CASE WHEN outcome = {SUCCEEDED} THEN if(is_own, own.content, last.content) END AS done_content,
                if(is_own, own.item, last.item) AS done_item,
                nullif(CASE WHEN is_own THEN own.change
                     WHEN NOT {shared.remembers} OR outcome = {SKIPPED} THEN NULL
                     WHEN last.change = 'removed' THEN if(last.mark = {PENDING}, 'changed', 'added')
                     WHEN outcome = {SUCCEEDED} OR (last.run = {shared.run} AND is_as_last) THEN last.change
                     WHEN last.has_succeeded THEN 'changed' END, 'added') AS new_change
                FROM (SELECT *, {shared.read_at} AS read_at, {shared.is_newer_runs} AS is_newer_runs
                      FROM {items}) AS items
                LEFT JOIN {self._own} AS own ON own.key = items.key
                LEFT JOIN {last} AS last ON last.key = items.key)"""
