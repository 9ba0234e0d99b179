"""Keeps an append from adding a row twice in one run.

Before it commits, a load saves the records that it has added to a file in the work store. It writes that file's name
to a table of receipts, in the same transaction as the rows. A later load of the same run leaves out the records of
each file that has a receipt. It matches them as a loop does, so its list may have grown or changed its order since.
"""

import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from hashlib import sha256
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import IntegrityError

from airflow_batch.errors import StoreError
from airflow_batch.services.matching.digests import digests, numbered
from airflow_batch.services.matching.matcher import NO_ATTEMPTS, Matcher
from airflow_batch.services.matching.tables import Tables, open_tables
from airflow_batch.services.sql.database import Database
from airflow_batch.services.sql.errors import SqlConflictError, SqlError
from airflow_batch.settings import MB
from airflow_batch.stats import PENDING, SUCCEEDED
from airflow_batch.store import PendingFile, Store
from airflow_batch.store.base import key_part
from airflow_batch.values import LazyList, blocks_of, encode_lines

RECEIPTS = "_airflow_batch_loads"

_REFUSED = ".refused"
"""Ends the name of the file with the records that a load has left out, which may be mended and so look new."""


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
                        f"twice, and that table cannot be created (see docs/databases.md#appending-once): {error}"
                    ) from None

    def forget(self) -> None:
        """For when the table is gone, and with it all that was added."""
        self._store.delete(self._folder)

    @contextmanager
    def entry(self, connection: sa.Connection, records: list[Any] | LazyList) -> Iterator["Entry"]:
        """For a load of these `records`. The transaction must commit only after this has ended."""
        receipts, receipt = self._receipts, os.urandom(16).hex()
        query = sa.select(receipts.c.receipt).where(receipts.c.load_id == self._load).order_by(receipts.c.load_number)
        earlier = connection.scalars(query).all()
        try:
            # An earlier attempt that was given up for dead may still be running. Only one of the two gets this number.
            connection.execute(receipts.insert().values(load_id=self._load, load_number=len(earlier), receipt=receipt))
        except IntegrityError:
            raise SqlConflictError("Another attempt of this stage has loaded the table meanwhile.") from None
        kept = set(self._store.names(self._folder))
        files = [self._store.create(f"{self._folder}/{receipt}{end}", durable=True) for end in ("", _REFUSED)]
        try:
            with ExitStack() as stack:
                added: Iterator[int] = iter(())
                if names := [name for name in earlier if name in kept]:
                    tables = stack.enter_context(open_tables(self._store))
                    added = stack.enter_context(closing(self._added(tables, names, records)))
                yield Entry(self._key, files[0], files[1], added)
            for file in reversed(files):
                file.publish()
        except BaseException:
            for file in files:
                with suppress(StoreError):
                    file.discard()
            raise

    def _added(self, tables: Tables, receipts: list[str], records: list[Any] | LazyList) -> Generator[int, None, None]:
        """The rising indices of the records that those loads have added. One that they added twice matches twice."""

        def attempts(mark: int, names: list[str]) -> str:
            rows = digests(tables, (lines for name in names for lines in self._lines_of(name)), None)
            return f"SELECT *, {mark} AS mark, 'added' AS change, true AS is_latest FROM {rows}"

        refused = [name] if (name := receipts[-1] + _REFUSED) in self._store.names(self._folder) else []
        both = f"({attempts(SUCCEEDED, receipts)} UNION ALL {attempts(PENDING, refused)})"
        own = f"(FROM {numbered(both, 'mark DESC')} UNION ALL BY NAME FROM {NO_ATTEMPTS})"
        matcher = Matcher(tables, _Identities(records, self._key), None, tables.make(f"FROM {own}"))
        matcher.check_is_same_list("Undo the edit, or drop the rows' table if it is to be loaded anew.")
        rows = tables.rows(f"SELECT idx FROM {matcher.matches} WHERE mark = {SUCCEEDED} ORDER BY idx")
        return (index for (index,) in rows)

    def _lines_of(self, name: str) -> Iterator[bytes]:
        if (file := self._store.open(key := f"{self._folder}/{name}")) is None:
            raise self._store.missing(key)
        with self._store.guard(), file:
            while lines := file.read(MB) + file.readline():
                yield lines


class Entry:
    """One load's part of the log."""

    def __init__(self, key: Sequence[str], added: PendingFile, refused: PendingFile, earlier: Iterator[int]) -> None:
        self._key, self._added, self._refused, self._earlier = key, added, refused, earlier
        self._upcoming = next(earlier, None)

    def added_before(self, start: int, stop: int) -> Iterator[int]:
        """Of the next records, from `start` to `stop`, the positions of those that an earlier load has added."""
        while self._upcoming is not None and self._upcoming < stop:
            yield self._upcoming - start
            self._upcoming = next(self._earlier, None)

    def add(self, records: list[Any]) -> None:
        self._added.write(encode_lines(_identities(records, self._key)))

    def refuse(self, record: Any) -> None:
        self._refused.write(encode_lines(_identities([record], self._key)))


class _Identities(LazyList):
    """What each record is known by."""

    def __init__(self, records: list[Any] | LazyList, key: Sequence[str]) -> None:
        self._records, self._key = records, key

    def blocks(self) -> Iterator[list[Any]]:
        return (_identities(block, self._key) for block in blocks_of(self._records))


def _identities(records: list[Any], key: Sequence[str]) -> list[Any]:
    return [list(map(each.get, key)) if type(each) is dict else each for each in records] if key else records
