"""Gives a loop's new plan what it inherits from the run's earlier plans, and from other runs."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from msgspec import Raw

from airflow_batch.components.builtin.foreach import ForEach, Remember
from airflow_batch.engine.loop.keys import DuplicateKeyError, key_of
from airflow_batch.engine.recovery.attempts import compared, key_lines, own_attempts
from airflow_batch.engine.recovery.history import RESULTS_NOT_KEPT, check_results_were_kept, latest_variables
from airflow_batch.engine.recovery.ledger import Ledger, read_at
from airflow_batch.engine.recovery.memories import Memory
from airflow_batch.engine.run import Run
from airflow_batch.engine.state.commits import StageCommits
from airflow_batch.engine.state.plans import LoopPlan
from airflow_batch.errors import BatchError, plural
from airflow_batch.expressions.streams import item_at
from airflow_batch.lists.stored import split_lines
from airflow_batch.lists.writing import stored
from airflow_batch.pipeline import Stage
from airflow_batch.removals import check_removals
from airflow_batch.services.matching.digests import digests, numbered
from airflow_batch.services.matching.matcher import NO_ATTEMPTS, Matcher, Shared
from airflow_batch.services.matching.tables import Tables, open_tables
from airflow_batch.settings import MB
from airflow_batch.stats import KNOWN, NO_KEY, PENDING, SKIPPED, SUCCEEDED

_ADVICE = {
    True: "No `key` is what it was either: write one that is the same for both, such as to_string(id).",
    False: 'Give the loop a `key` that identifies an item, such as "key": "id", and redrive again.',
}


def inherit(
    run: Run, loop: Stage, config: ForEach, plan: LoopPlan, earlier: list[tuple[LoopPlan, bool]], memory: Memory | None
) -> None:
    """Fills in the plan's marks. The run's `earlier` plans, the latest first, each say whether their successes stay."""
    if kept := next((each for each, keeps in earlier if keeps), None):
        commits = StageCommits.read(run.store, kept)
        if config.collect_results:
            check_results_were_kept(commits.ranges)
        plan.variables = latest_variables(kept, commits.ranges)[1] or None
        plan.inner_failures = commits.inner_failures + kept.inner_failures
    with ExitStack() as stack:
        ledger = stack.enter_context(memory.opened(plan.notes)) if memory else None
        if plan.key or earlier or (ledger and ledger.head.has_attempts):
            tables = ledger.tables if ledger else stack.enter_context(open_tables(run.store))
            _Inheritance(run, loop, config, plan, tables).match(earlier, memory, ledger)
        if memory and ledger:
            plan.ledger, plan.newer_run = memory.folder, memory.newer.run_id if memory.newer else None
            ledger.head.key = ledger.head.key if ledger.head.has_attempts else memory.key
            ledger.register(run, plan)


class _Inheritance:
    """The steps of matching one plan, which all work on one set of tables."""

    def __init__(self, run: Run, loop: Stage, config: ForEach, plan: LoopPlan, tables: Tables) -> None:
        self._run, self._loop, self._config, self._plan, self._tables = run, loop, config, plan, tables
        self._store, self._key, self._name = run.store, config.formula("key"), f"Loop {loop.id!r}"
        self._items = plan.own_items(run.store)

    def match(self, earlier: list[tuple[LoopPlan, bool]], memory: Memory | None, ledger: Ledger | None) -> None:
        plan, tables, remember = self._plan, self._tables, self._config.memory
        own = own_attempts(tables, earlier, self._key) if earlier else None
        shared = self._shared(memory, ledger) if memory and ledger else Shared()
        items = compared(plan, self._items)
        matcher = Matcher(tables, items, key_lines(self._key), own, shared, has_effects=plan.has_effects)
        if self._key and (twins := matcher.twins()):
            raise DuplicateKeyError.of(key_of(item_at(self._items, twins[0]), self._key), *twins)
        if earlier:
            if plan.has_effects and not remember:
                matcher.check_is_same_list(_ADVICE[self._key is not None])
            self._note_vanished(matcher)
        if memory and memory.newer and (skipped := plan.count - tables.count(matcher.matches, f"mark != {SKIPPED}")):
            plan.notes.append(
                f"{self._name} skips {_records(skipped)}, as run {memory.newer.run_id!r} is newer than this one, and "
                "older data never overwrites newer."
            )
        if memory and memory.sources and not earlier and (done := tables.count(matcher.matches, f"mark = {SUCCEEDED}")):
            plan.notes.append(f"{self._name} takes over {_records(done)} that an earlier run has done.")
        self._restore_edited(matcher.matches)
        rows = f"(FROM {matcher.matches})"
        if remember and remember.removals:
            removals = self._removals(matcher, shared, remember, is_old=bool(memory and memory.newer))
            rows = f"(FROM {rows} UNION ALL BY NAME SELECT * EXCLUDE (item) FROM {removals})"
        if self._key or ledger:
            keys = [tables.make(f"SELECT idx, key, content FROM {rows}", compressed=False), matcher.skipped]
            plan.keys = [tables.save(each, f"{plan.folder}/keys-{n}.parquet") for n, each in enumerate(keys) if each]
        plan.skips_most = bool(matcher.skipped) and tables.count(rows) < plan.count // 4
        plan.has_null_keys = tables.count(rows, f"mark = {NO_KEY}") > 0
        self._write(rows, others=SKIPPED if matcher.skipped else PENDING)
        if ledger and not (self._key or (memory and (memory.newer or memory.queue))) and matcher.unknown():
            # Without a key, a new item may be a row's next version. The old one must be sent again should it return.
            ledger.replace(f"(FROM {shared.attempts} SEMI JOIN {matcher.keys} USING (key))")

    def _shared(self, memory: Memory, ledger: Ledger) -> Shared:
        plan, tables, remember, attempts = self._plan, self._tables, self._config.memory, ledger.attempts()
        if attempts != NO_ATTEMPTS and not remember:
            plan.variables = ledger.head.variables or plan.variables
            held_back = f"The watermark was held back, so loop {self._loop.id!r} takes over earlier successes."
            plan.notes += [] if memory.sources else [held_back]
            if ledger.head.key != memory.key:
                attempts = self._by_new_key(attempts)
                if not memory.newer:
                    ledger.head.key = memory.key
                    ledger.replace(attempts)
        when, is_newer_runs = read_at(tables, plan), "false"
        if memory.newer and remember and remember.removals:
            is_newer_runs = "true"
        elif memory.newer and self._key:
            keys = (f"SELECT key FROM {ledger.keys(each)}" for each in memory.newer_plans)
            seen = " UNION ALL ".join([f"FROM {ledger.seen_by_newer(plan.age)}", *keys])
            seen = tables.make(f"FROM ({seen}) WHERE key IS NOT NULL", compressed=False)
            is_newer_runs = f"{when} <= {memory.newer.at} AND key IN (FROM {seen})"
        return Shared(
            attempts,
            plan.age.start,
            remembers=remember is not None,
            skips_seen=bool(remember and remember.skip == "seen"),
            needs_results=bool(remember and remember.results),
            read_at=when,
            is_newer_runs=is_newer_runs,
        )

    def _by_new_key(self, attempts: str) -> str:
        """The attempts whose content is among the items, with the keys that the loop gives those now."""
        items = digests(self._tables, compared(self._plan, self._items).lines(), key_lines(self._key))
        items = items if self._key else numbered(items)
        now = numbered(f"(SELECT idx, key AS new_key, content AS key FROM {items} WHERE key IS NOT NULL)")
        before = numbered(f"(SELECT * REPLACE (content AS key) FROM {attempts})", "mark DESC")
        return self._tables.make(
            f"SELECT * EXCLUDE (idx, new_key) REPLACE (new_key AS key) FROM {before} JOIN {now} USING (key)"
        )

    def _note_vanished(self, matcher: Matcher) -> None:
        # Without a key, a corrected item looks like a new one.
        if (dropped := matcher.gone(PENDING) - (0 if self._key else matcher.unknown())) > 0:
            self._plan.notes.append(
                f"{self._name} drops {_records(dropped)} that had failed or not run, and that its items no longer hold."
            )
        if self._plan.has_effects and (lost := matcher.gone(SUCCEEDED)):
            self._plan.notes.append(f"{self._name} had done {_records(lost)} that its items no longer hold.")

    def _restore_edited(self, matches: str) -> None:
        """Puts back the item that each success has run with, where its row has been edited since."""
        plan, tables = self._plan, self._tables
        if not (count := tables.count(matches, "original IS NOT NULL")):
            return
        query = f"SELECT idx, original FROM {matches} WHERE original IS NOT NULL ORDER BY idx"

        def items() -> Iterator[Raw]:
            originals = tables.rows(query)
            upcoming = next(originals, None)
            for index, line in enumerate(line for piece in self._items.lines() for line in split_lines(piece)):
                if upcoming and upcoming[0] == index:
                    line, upcoming = upcoming[1], next(originals, None)
                yield Raw(line.rstrip(b"\n"))

        plan.items = stored(items(), self._store, f"{plan.folder}/items").segments
        plan.edited = stored((index for index, _ in tables.rows(query)), self._store, f"{plan.folder}/edited").segments
        plan.notes.append(
            f"{self._name} keeps {_records(count)} as they ran, although their rows have been edited since."
        )

    def _removals(self, matcher: Matcher, shared: Shared, remember: Remember, *, is_old: bool) -> str:
        """Adds the keys that have vanished to the plan's items, and returns a table of them."""
        plan, tables = self._plan, self._tables
        # A record that an earlier stage has left out would be taken for one that has vanished.
        reasons = [f"stage {each!r} has left out records that failed" for each in self._run.left_out_before(self._loop)]
        reasons += ["some items have no key"] * bool(tables.count(matcher.matches, f"mark = {NO_KEY}"))
        if reasons := ["a newer run has had the whole list"] if is_old else reasons:
            plan.notes.append(f"{self._name} removes nothing, as {reasons[0]}.")
        removals = matcher.removals(plan.count, may_remove=not reasons)
        if count := tables.count(removals, f"mark = {PENDING}"):
            total = tables.count(shared.attempts, f"change != 'removed' OR mark = {PENDING} OR run = {shared.run}")
            setting = "remember.max_removed_percent"
            check_removals(count, total, plan.count, remember.max_removed_percent, what="records", setting=setting)
        items = (Raw(item) for (item,) in tables.rows(f"SELECT item FROM {removals} ORDER BY idx"))
        removed = stored(items, self._store, f"{plan.folder}/items")
        plan.items, plan.removed = [*plan.items, *removed.segments], len(removed)
        return removals

    def _write(self, rows: str, others: int) -> None:
        """Stores the rows as the plan's marks and entries (see `history`). Items without a row are `others`."""
        plan, is_told = self._plan, f"mark != {others} OR seed IS NOT NULL OR change IS NOT NULL"
        if others == PENDING and not self._tables.count(rows, is_told):
            return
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
            query = f"SELECT idx, mark, seed, result, change FROM {rows} WHERE {is_told} ORDER BY idx"
            for index, mark, seed, result, change in self._tables.rows(query):
                fill(index)
                if mark == SUCCEEDED and result is None and self._config.collect_results:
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


def _records(count: int) -> str:
    return f"{count:,} {plural('record', count)}"
