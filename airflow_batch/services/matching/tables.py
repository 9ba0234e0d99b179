"""Scratch tables in DuckDB, made from queries, from files in the work store, and from lists."""

import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from airflow_batch.services.spilling.database import Database, database
from airflow_batch.settings import MB
from airflow_batch.store import Store
from airflow_batch.store.local import LocalStore

BATCH_BYTES = 8 * MB
_ROWS_PER_FETCH, _WRITERS = 2048, 2
_COMPRESSED = "COMPRESSION zstd, COMPRESSION_LEVEL 1, ROW_GROUP_SIZE 65536, ROW_GROUP_SIZE_BYTES '16MB'"
_COMPRESSED += ", DICTIONARY_SIZE_LIMIT 16"  # Trying a larger dictionary on digests takes longer than all the rest.
_UNCOMPRESSED = "COMPRESSION uncompressed, DICTIONARY_SIZE_LIMIT 0"


class Tables:
    """One DuckDB database. Each of its tables is a view of Parquet files, so it takes no memory until it is read."""

    def __init__(self, store: Store, db: Database) -> None:
        self.store, self._db = store, db
        self._names = (f"table_{number}" for number in count())
        self._opened: dict[str, str] = {}

    def rows(self, query: str) -> Iterator[tuple[Any, ...]]:
        with self._db.connection.cursor() as cursor, cursor.sql(query).to_arrow_reader(_ROWS_PER_FETCH) as reader:
            for batch in reader:
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    def one(self, query: str) -> tuple[Any, ...] | None:
        return next(iter(self._db.connection.execute(query).fetchall()), None)

    def count(self, table: str, condition: str = "true") -> int:
        return int((self.one(f"SELECT count(*) FROM {table} WHERE {condition}") or (0,))[0])

    def make(self, query: str, *, compressed: bool = True) -> str:
        """Runs a query, and returns the name of a table with its rows. Digests alone are not worth compressing."""
        path = self._path(name := next(self._names))
        options = _COMPRESSED if compressed else _UNCOMPRESSED
        self._db.connection.execute(f"COPY ({query}) TO {quoted(str(path))} (FORMAT parquet, {options})")
        return self._view(name, path)

    def join_by_index(self, table: str, narrow: str) -> str:
        """A query for the rows of two tables that have the same `idx`, of which both are roughly in the order.

        One join of long tables would spill both several times over, so they are joined a stretch at a time.
        """
        rows, stop = self.one(f"SELECT count(*), max(idx) + 1 FROM {table}") or (0, 0)
        if rows <= self.store.limits.rows_per_join:
            return f"(FROM {table} JOIN {narrow} USING (idx))"
        step = stop // (rows // self.store.limits.rows_per_join + 1) + 1
        (folder := self._db.folder / (name := next(self._names))).mkdir()
        for start in range(0, stop, step):
            within = f"WHERE idx >= {start} AND idx < {start + step}"
            query = f"FROM (FROM {table} {within}) JOIN (FROM {narrow} {within}) USING (idx)"
            self._db.connection.execute(f"COPY ({query}) TO {quoted(f'{folder}/{start}.parquet')} ({_UNCOMPRESSED})")
        return self._view(name, folder / "*.parquet")

    def save(self, table: str, key: str) -> str:
        """Copies a table that `make` has made to the work store, and returns its `key` there."""
        pending = self.store.create(key, durable=True)
        with self._path(table).open("rb") as file:
            while data := file.read(MB):
                pending.write(data)
        pending.publish()
        self._opened[key] = table
        return key

    def open(self, key: str) -> str:
        """The name of a table for a file in the work store."""
        if key not in self._opened:
            path = self._path(name := next(self._names))
            if (file := self.store.open(key)) is None:
                raise self.store.missing(key)
            with self.store.guard(), file:
                if type(self.store) is LocalStore:
                    path.symlink_to(self.store.address(key))  # DuckDB would take the store's own path for a glob.
                else:
                    with path.open("wb") as copy:
                        shutil.copyfileobj(file, copy, MB)
            self._opened[key] = self._view(name, path)
        return self._opened[key]

    def open_all(self, keys: Iterable[str]) -> str:
        """The same for several files, each of which may lack some of the columns."""
        return f"({' UNION ALL BY NAME '.join(f'FROM {self.open(key)}' for key in keys)})"

    def load(self, batches: Iterable[dict[str, Any]], columns: str = "*") -> str:
        """A table of these `columns` of at least one batch of Arrow arrays.

        DuckDB writes two batches at a time, each on a thread of its own, while Python makes the next.
        """
        import pyarrow as pa

        (folder := self._db.folder / (name := next(self._names))).mkdir()

        def write(number: int, batch: Any) -> None:
            with self._db.connection.cursor() as cursor:
                path = quoted(str(folder / f"{number}.parquet"))
                cursor.register("batch", batch)
                cursor.execute(f"COPY (SELECT {columns} FROM batch) TO {path} ({_UNCOMPRESSED})")

        with ThreadPoolExecutor(_WRITERS) as writers:
            writing = deque[Future[None]]()
            for number, batch in enumerate(batches):
                if len(writing) == _WRITERS:
                    writing.popleft().result()
                writing.append(writers.submit(write, number, pa.table(batch)))
            for each in writing:
                each.result()
        return self._view(name, folder / "*.parquet")

    def _path(self, name: str) -> Path:
        return self._db.folder / f"{name}.parquet"

    def _view(self, name: str, path: Path) -> str:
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


def line_array(pieces: Iterable[bytes]) -> Any:
    """An Arrow array of the lines in these pieces of JSON Lines, without their line feeds."""
    import pyarrow as pa
    import pyarrow.compute as pc

    return pc.split_pattern(pa.array([b"".join(pieces)], pa.binary()), b"\n").values[:-1]


def in_batches(pieces: Iterable[tuple[bytes, ...]], width: int) -> Iterator[list[list[bytes]]]:
    """Gathers rows of `width` byte strings into columns of about `BATCH_BYTES`. There is always a last batch."""
    columns, size = [list[bytes]() for _ in range(width)], 0
    for piece in pieces:
        for column, part in zip(columns, piece, strict=True):
            column.append(part)
        if (size := size + sum(map(len, piece)) + 32 * piece[0].count(b"\n")) > BATCH_BYTES:
            yield columns
            columns, size = [[] for _ in range(width)], 0
    yield columns
