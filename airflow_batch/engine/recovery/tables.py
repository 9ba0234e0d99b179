"""A loop's items, and what became of them, as tables in DuckDB. There, lists of any length can be matched."""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from hashlib import md5
from itertools import count
from pathlib import Path
from typing import Any

from airflow_batch.engine.loop.keys import NullKeyError, canonical_json, canonical_key, canonical_lines, key_of
from airflow_batch.engine.loop.record_loop import key_seed
from airflow_batch.engine.recovery.history import blocks_from, were_results_kept
from airflow_batch.engine.state.journal import read_ranges
from airflow_batch.engine.state.plans import LoopPlan
from airflow_batch.errors import BatchError
from airflow_batch.lists.stored import split_lines
from airflow_batch.services.spilling.database import Database, database
from airflow_batch.settings import MB
from airflow_batch.stats import CACHED, SKIPPED, SUCCEEDED
from airflow_batch.store import Store
from airflow_batch.store.local import LocalStore
from airflow_batch.values import LazyList, encode

KeyFormula = Callable[[Any], Any]

_BATCH_BYTES = 8 * MB
_ROWS_PER_FETCH = 2048
_PARQUET = "(FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1, ROW_GROUP_SIZE 65536, ROW_GROUP_SIZE_BYTES '16MB')"
_NOT_SKIPPED = re.compile(b"[^%c%c]" % (SKIPPED, CACHED))
_OUTCOME_COLUMNS = {
    "idx": "int64",
    "seed": "string",
    "mark": "int64",
    "change": "string",
    "item": "binary",
    "result": "binary",
}


class Tables:
    """Every table is a view of Parquet files, so it takes no memory while it is not read."""

    def __init__(self, store: Store, db: Database) -> None:
        self.store, self._db = store, db
        self._names = (f"table_{number}" for number in count())
        self._files: dict[str, Path] = {}

    def rows(self, query: str) -> Iterator[tuple[Any, ...]]:
        with self._db.connection.sql(query).to_arrow_reader(_ROWS_PER_FETCH) as reader:
            for batch in reader:
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    def one(self, query: str) -> tuple[Any, ...] | None:
        return next(iter(self._db.connection.execute(query).fetchall()), None)

    def count(self, table: str, condition: str = "true") -> int:
        return int((self.one(f"SELECT count(*) FROM {table} WHERE {condition}") or (0,))[0])

    def make(self, query: str) -> str:
        """Runs a query, and returns the name of a table with its rows."""
        path = self._db.folder / f"{(name := next(self._names))}.parquet"
        self._db.connection.execute(f"COPY ({query}) TO {quoted(str(path))} {_PARQUET}")
        return self._view(name, path)

    def save(self, table: str, key: str) -> None:
        """Copies a table that `make` has made to the work store."""
        pending = self.store.create(key, durable=True)
        with self._files[table].open("rb") as file:
            while data := file.read(MB):
                pending.write(data)
        pending.publish()

    def open(self, key: str) -> str:
        """The name of a table for a file in the work store."""
        path = self._db.folder / f"{(name := next(self._names))}.parquet"
        if (file := self.store.open(key)) is None:
            raise self.store.missing(key)
        with self.store.guard(), file:
            if type(self.store) is LocalStore:
                path.symlink_to(self.store.address(key))  # DuckDB would take the store's own path for a glob.
            else:
                with path.open("wb") as copy:
                    shutil.copyfileobj(file, copy, MB)
        return self._view(name, path)

    def digests(self, items: LazyList, key: KeyFormula | None) -> str:
        """A table of each item's `idx`, and the digests of its `key` and `content`. Without a key, the two are one."""
        import pyarrow as pa
        import pyarrow.compute as pc

        def column(pieces: list[bytes]) -> Any:
            return pc.split_pattern(pa.array([b"".join(pieces)], pa.binary()), b"\n").values[:-1]

        def batches() -> Iterator[Any]:
            start, blocks = 0, items.blocks()
            while True:
                contents, keys, size = list[bytes](), list[bytes](), 0
                for block in blocks:
                    contents.append(canonical_lines(block))
                    keys += [_key_lines(block, key)] if key else []
                    if (size := size + len(contents[-1]) + 32 * len(block)) > _BATCH_BYTES:
                        break
                columns = {"content": column(contents)} | ({"key": column(keys)} if key else {})
                yield pa.table({"idx": pa.arange(start, start := start + len(columns["content"])), **columns})
                if size <= _BATCH_BYTES:
                    return

        key_digest = "md5(nullif(key, 'null'::BLOB))" if key else "md5(content)"
        return self._load(batches(), f"idx, {key_digest}::UUID AS key, md5(content)::UUID AS content")

    def outcomes(self, plan: LoopPlan, *, with_results: bool = True, with_items: bool = False) -> str:
        """A table of what became of each record that was not skipped. One that has failed counts as pending."""
        import pyarrow as pa

        schema = pa.schema([(name, pa.type_for_alias(kind)) for name, kind in _OUTCOME_COLUMNS.items()])

        def batch(rows: list[tuple[Any, ...]]) -> Any:
            return pa.table(list(map(list, zip(*rows, strict=True))), schema=schema) if rows else schema.empty_table()

        def batches() -> Iterator[Any]:
            rows, size = [], 0
            for row in _outcomes(self.store, plan, with_results, with_items):
                rows.append(row)
                if (size := size + 200 + len(row[-1] or b"") + len(row[-2] or b"")) > _BATCH_BYTES:
                    yield batch(rows)
                    rows, size = [], 0
            yield batch(rows)

        return self._load(batches(), "*")

    def _load(self, batches: Iterable[Any], columns: str) -> str:
        """DuckDB writes each batch on a thread of its own, while Python makes the next."""
        (folder := self._db.folder / (name := next(self._names))).mkdir()

        def write(number: int, batch: Any) -> None:
            with self._db.connection.cursor() as cursor:
                path = quoted(str(folder / f"{number}.parquet"))
                cursor.register("batch", batch)
                cursor.execute(
                    f"COPY (SELECT {columns} FROM batch) TO {path} (COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0)"
                )

        with ThreadPoolExecutor(1) as writer:
            written: Future[None] | None = None
            for number, batch in enumerate(batches):
                if written:
                    written.result()
                written = writer.submit(write, number, batch)
            assert written is not None
            written.result()
        return self._view(name, folder / "*.parquet")

    def _view(self, name: str, path: Path) -> str:
        self._files[name] = path
        self._db.connection.execute(
            f"CREATE VIEW {name} AS FROM read_parquet({quoted(str(path))}, hive_partitioning = false)"
        )
        return name


@contextmanager
def open_tables(store: Store) -> Iterator[Tables]:
    with database() as db:
        yield Tables(store, db)


def quoted(text: str) -> str:
    return "'{}'".format(text.replace("'", "''"))


def key_digest(key: Any) -> str:
    """A key's digest, as a literal of SQL."""
    return f"'{md5(canonical_json(canonical_key(key)), usedforsecurity=False).hexdigest()}'::UUID"


def _key_lines(items: list[Any], formula: KeyFormula) -> bytes:
    """Each item's key as a line of JSON, which is null if it has none."""
    with suppress(BatchError):
        lines = canonical_lines(list(map(formula, items)))
        if b"null" not in lines and b".0" not in lines:
            return lines
    return canonical_lines([key_or_none(item, formula) for item in items])


def key_or_none(item: Any, formula: KeyFormula) -> Any:
    try:
        return key_of(item, formula)
    except NullKeyError:
        return None


def _lines(data: bytes, short_numbers: bool) -> list[bytes]:
    """The items are only stored, so they are left as JSON."""
    return split_lines(data)


def _outcomes(store: Store, plan: LoopPlan, with_results: bool, with_items: bool) -> Iterator[tuple[Any, ...]]:
    for number, state in enumerate(read_ranges(store, plan)):
        has_results = with_results and were_results_kept([state])
        for block in blocks_from(store, plan, number, state, plan.ranges[number].start, _lines):
            for position in (found.start() for found in _NOT_SKIPPED.finditer(block.marks)):
                index, mark = block.start + position, block.marks[position]
                if mark == SUCCEEDED:
                    result = encode(block.results[position]) if has_results else None
                else:
                    result = encode(work) if (work := block.nested_work.get(position)) else None
                seed = block.seeds.get(position) or key_seed(plan.folder, index)
                item = block.items[position][:-1] if with_items else None
                yield index, seed, mark, block.changes.get(position, "added"), item, result
