"""Keeps an append from adding a row twice in one run.

Before it commits, a load saves the records that it has added to a file in the work store. It writes that file's name
to a table of receipts, in the same transaction as the rows. A later load of the same run leaves out the records of
each file that has a receipt. It knows them by their content, so its list may have grown or changed its order since.
"""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from hashlib import blake2b, sha256
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from airflow_batch.errors import StoreError
from airflow_batch.services.sql.database import Database
from airflow_batch.services.sql.errors import SqlConflictError, SqlError
from airflow_batch.store import PendingFile, Store
from airflow_batch.store.base import key_part
from airflow_batch.values import Encoder

RECEIPTS = "_airflow_batch_loads"

_encode_sorted = Encoder(order="sorted").encode_lines


class AppendLog:
    def __init__(self, store: Store, folder: str, table: str, key: Sequence[str]) -> None:
        """`folder` lasts for the run. Records are known by their `key`, if there is one."""
        self._store, self._folder, self._key = store, f"{folder}/{key_part(table)}", key
        self._load = sha256(self._folder.encode()).hexdigest()

    def create_receipts(self, database: Database, schema: str | None) -> None:
        """In a transaction of its own, so that loads of other tables need not wait for this one."""
        self._receipts = sa.Table(
            RECEIPTS,
            sa.MetaData(),
            sa.Column("load_id", sa.String(64), primary_key=True),
            sa.Column("load_number", sa.Integer, primary_key=True, autoincrement=False),
            sa.Column("receipt", sa.String(32), nullable=False),
            schema=schema and sa.quoted_name(schema, quote=True),
            quote=True,
            mysql_engine="InnoDB",
        )
        try:
            with database.transaction(writes=True) as transaction:
                self._receipts.create(transaction.connection, checkfirst=True)
        except SqlError as error:
            if isinstance(error, ConnectionError | TimeoutError):
                raise
            with database.transaction(writes=False) as transaction:  # Another load may have just made it.
                if not sa.inspect(transaction.connection).has_table(RECEIPTS, self._receipts.schema):
                    raise SqlError(
                        f"An append keeps its receipts in the table {self._receipts.fullname}, so that it adds no row "
                        f"twice, and that table cannot be created: {error}"
                    ) from None

    def forget(self) -> None:
        """For when the table is gone, and with it all that was added."""
        self._store.delete(self._folder)

    @contextmanager
    def entry(self, connection: sa.Connection) -> Iterator["Entry"]:
        """The transaction must commit only after this has ended."""
        receipts, receipt = self._receipts, os.urandom(16).hex()
        earlier = connection.scalars(sa.select(receipts.c.receipt).where(receipts.c.load_id == self._load)).all()
        try:
            # An earlier attempt that was given up for dead may still be running. Only one of the two gets this number.
            connection.execute(receipts.insert().values(load_id=self._load, load_number=len(earlier), receipt=receipt))
        except IntegrityError:
            raise SqlConflictError("Another attempt of this stage has loaded the table meanwhile.") from None
        kept = set(self._store.names(self._folder))
        pending = self._store.create(f"{self._folder}/{receipt}", durable=True)
        try:
            # A database without a name is a temporary file, so memory stays flat.
            with closing(sqlite3.connect("")) as counts:
                yield Entry(self._key, pending, self._counted(counts, [name for name in earlier if name in kept]))
            pending.publish()
        except BaseException:
            with suppress(StoreError):
                pending.discard()
            raise

    def _counted(self, counts: sqlite3.Connection, receipts: list[str]) -> sqlite3.Connection | None:
        if not receipts:
            return None
        counts.execute("CREATE TABLE added (digest BLOB PRIMARY KEY, times INTEGER) WITHOUT ROWID")
        for receipt in receipts:
            if (file := self._store.open(key := f"{self._folder}/{receipt}")) is None:
                raise self._store.missing(key)
            with self._store.guard(), file:
                counts.executemany(
                    "INSERT INTO added VALUES (?, 1) ON CONFLICT (digest) DO UPDATE SET times = times + 1",
                    map(_digest, file),
                )
        return counts


class Entry:
    """One load's part of the log."""

    def __init__(self, key: Sequence[str], file: PendingFile, earlier: sqlite3.Connection | None) -> None:
        self._key, self._file, self._earlier = key, file, earlier

    def added_before(self, records: list[Any]) -> list[int]:
        """The positions of those that an earlier load has added. A record that it added twice matches twice."""
        if self._earlier is None:
            return []
        take = "UPDATE added SET times = times - 1 WHERE digest = ? AND times > 0"
        lines = self._lines(records).splitlines(keepends=True)
        return [position for position, line in enumerate(lines) if self._earlier.execute(take, _digest(line)).rowcount]

    def add(self, records: list[Any]) -> None:
        self._file.write(self._lines(records))

    def _lines(self, records: list[Any]) -> bytes:
        if self._key:
            records = [list(map(record.get, self._key)) if type(record) is dict else record for record in records]
        return _encode_sorted(records)


def _digest(line: bytes) -> tuple[bytes]:
    return (blake2b(line, digest_size=16).digest(),)
