"""Reads what became of a plan's records from its journals, into the tables that the matcher and the ledger work on."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

from airflow_batch.engine.loop.keys import NullKeyError, canonical_json, canonical_key, canonical_lines, key_of
from airflow_batch.engine.recovery.history import blocks_from, were_results_kept
from airflow_batch.engine.state.journal import doubts_of, read_ranges
from airflow_batch.engine.state.plans import LoopPlan
from airflow_batch.errors import BatchError
from airflow_batch.lists.stored import StoredList, split_lines
from airflow_batch.services.matching import digests
from airflow_batch.services.matching.matcher import latest_attempts
from airflow_batch.services.matching.tables import Tables, in_batches, line_array, quoted
from airflow_batch.stats import CACHED, FAILED, FILTERED, PARTIAL, PENDING, SKIPPED, SUCCEEDED
from airflow_batch.values import LazyList, encode_lines

KeyFormula = Callable[[Any], Any]

_NOT_SKIPPED = re.compile(b"[^%s]+" % re.escape(bytes([SKIPPED, CACHED])))
_INDICES_PER_BATCH = 1_000_000


def key_lines(formula: KeyFormula | None) -> digests.KeyLines | None:
    """A loop's `key`, in the form that the matcher takes."""
    if formula is None:
        return None

    def key_or_none(item: Any) -> Any:
        with suppress(NullKeyError):
            return key_of(item, formula)

    def lines(items: list[Any]) -> bytes:
        with suppress(BatchError):
            quick = canonical_lines(list(map(formula, items)))
            if b"null" not in quick and b".0" not in quick:
                return quick
        return canonical_lines(list(map(key_or_none, items)))

    return lines


def compared(plan: LoopPlan, items: LazyList) -> LazyList:
    """A plan's items as they are matched. A message is the same however often it has been delivered."""
    return _WithoutDeliveries(items) if plan.has_messages else items


class _WithoutDeliveries(LazyList):
    def __init__(self, items: LazyList) -> None:
        self._items = items

    def blocks(self) -> Iterator[list[Any]]:
        return (list(map(self._plain, block)) for block in self._items.blocks())

    @staticmethod
    def _plain(item: Any) -> Any:
        is_message = type(item) is dict and "id" in item and type(item.get("attributes")) is dict
        return item | {"attributes": item["attributes"] | {"deliveries": None}} if is_message else item


def key_digest(key: Any) -> str:
    """A key's digest, as a literal of SQL."""
    return digests.key_digest(canonical_json(canonical_key(key)))


def own_attempts(tables: Tables, plans: Sequence[tuple[LoopPlan, bool]], key: KeyFormula | None) -> str:
    """A table of the run's own attempts, from its plans, the latest first, each with whether its successes stay.

    The records of a plan whose successes do not stay hand on only their `record.key`.
    """
    layers = []
    for number, (plan, keeps) in sorted(enumerate(plans), key=lambda each: (each[1][1], -each[0])):
        keys = digests.digests(tables, compared(plan, StoredList(tables.store, plan.items)).lines(), key_lines(key))
        records = f"""(
            SELECT idx, key, content, {seed_in(plan)} AS seed, change, item, {number == 0} AS is_latest,
                {"mark, result" if keeps else f"{PENDING} AS mark, NULL::BLOB AS result"}
            FROM {outcomes(tables, plan, with_results=keeps, with_items=key is not None)} JOIN {keys} USING (idx))"""
        is_unique = key is not None and plan.key is not None
        rows = records if is_unique else digests.numbered(records, f"mark = {SUCCEEDED} DESC, idx")
        first = f" QUALIFY row_number() OVER (PARTITION BY key ORDER BY mark = {SUCCEEDED} DESC, idx) = 1"
        layers.append(tables.make(f"FROM {rows} WHERE key IS NOT NULL{first if is_unique else ''}"))
    return tables.make(f"FROM {latest_attempts(layers)}")


def outcomes(tables: Tables, plan: LoopPlan, *, with_results: bool, with_items: bool) -> str:
    """A table of the records that were not skipped: `idx`, `mark`, `seed`, `change`, `item` and `result`.

    One that has failed counts as pending. `is_inherited` says that its mark came with the plan, and not from running.
    `seed` is null unless it was inherited: see `seed_in`.
    """
    import pyarrow as pa

    def pieces() -> Iterator[tuple[bytes, ...]]:
        for number, state in enumerate(read_ranges(tables.store, plan)):
            has_results = with_results and were_results_kept([state])
            start = plan.ranges[number].start
            for block in blocks_from(tables.store, plan, number, state, start, _lines, with_results=has_results):
                if not (spans := [each.span() for each in _NOT_SKIPPED.finditer(block.marks)]):
                    continue
                positions = _within(range(len(block.marks)), spans)
                for position, work in block.nested_work.items():
                    block.results[position] = work if block.marks[position] == PENDING else block.results[position]
                flags = bytes(_within(block.inherited, spans)) if block.inherited else bytes(len(positions))
                yield (
                    encode_lines(_within(range(block.start, block.start + len(block.marks)), spans)),
                    bytes(_within(block.marks, spans)),
                    flags,
                    bytes([has_results]) * len(positions),
                    _texts(block.seeds, positions),
                    _texts(block.changes, positions),
                    b"".join(_within(block.items, spans)) if with_items else b"\n" * len(positions),
                    encode_lines(_within(block.results, spans)),
                )

    def numbers(parts: list[bytes]) -> Any:
        return pa.Array.from_buffers(pa.uint8(), len(data := b"".join(parts)), [None, pa.py_buffer(data)])

    def batches() -> Iterator[dict[str, Any]]:
        for indices, marks, inherited, kept, *lines in in_batches(pieces(), 8):
            columns = dict(zip(("seed", "change", "item", "result"), map(line_array, lines), strict=True))
            columns |= {"mark": numbers(marks), "inherited": numbers(inherited), "kept": numbers(kept)}
            yield columns | {"idx": line_array(indices).cast(pa.string()).cast(pa.int64())}

    return tables.load(
        batches(),
        f"""idx, mark::INTEGER AS mark, inherited != {PENDING} AS is_inherited, nullif(item, ''::BLOB) AS item,
        nullif(decode(seed), '') AS seed, coalesce(nullif(decode(change), ''), 'added') AS change,
        CASE WHEN (mark = {SUCCEEDED} AND kept = 1) OR result != 'null'::BLOB THEN result END AS result""",
    )


def seed_in(plan: LoopPlan) -> str:
    """An expression over the plan's `outcomes` for what each `record.key` is made from."""
    return f"coalesce(seed, {quoted(f'{plan.folder}:')} || idx)"


def doubts(tables: Tables, plan: LoopPlan) -> str:
    """A table of the `idx` of each record that may have changed the destination without having succeeded."""
    import pyarrow as pa

    store, doubtful = tables.store, (PARTIAL, FAILED, FILTERED) if plan.has_effects else (PARTIAL,)
    flags = bytes(mark in doubtful for mark in range(256))

    def batches() -> Iterator[dict[str, Any]]:
        indices: list[int] = []
        for number, state in enumerate(read_ranges(store, plan)):
            for commit in (each for each in state.all_commits() if each.marks):
                marks, touched = (store.get(key) if key else None for key in (commit.marks, commit.touched))
                found = compress(range(commit.start, commit.stop), (marks or b"").translate(flags))
                indices += (index for index in found if not touched or touched[index - commit.start])
                if len(indices) > _INDICES_PER_BATCH:
                    yield {"idx": pa.array(indices, pa.int64())}
                    indices = []
            for start, stop in doubts_of(store, plan, number) if plan.has_effects else ():
                if stop - start == 1:
                    indices.append(start)
                for first in range(start, stop, _INDICES_PER_BATCH) if stop - start > 1 else ():
                    yield {"idx": pa.arange(first, min(first + _INDICES_PER_BATCH, stop))}
        yield {"idx": pa.array(indices, pa.int64())}

    return tables.load(batches())


def _lines(data: bytes, short_numbers: bool) -> list[bytes]:
    """The items are only stored, so they are left as JSON."""
    return split_lines(data)


def _within(values: Sequence[Any], spans: list[tuple[int, int]]) -> list[Any]:
    """Nearly all of a block's records have run, or nearly none, so slices are quicker than a look at each."""
    found: list[Any] = []
    for start, stop in spans:
        found += values[start:stop]
    return found


def _texts(by_position: dict[int, str], positions: list[int]) -> bytes:
    """A line for each position, which is empty where there is no text."""
    if not by_position:
        return b"\n" * len(positions)
    return "".join(f"{by_position.get(position, '')}\n" for position in positions).encode()
