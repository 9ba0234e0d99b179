"""The steps of a load: make the table ready, remove the rows that must go, and send the new ones."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from airflow_batch.columns import Column
from airflow_batch.errors import did_you_mean
from airflow_batch.services.sql.database import Database, Transaction
from airflow_batch.services.sql.errors import SqlError
from airflow_batch.services.sql.results import RecordSink
from airflow_batch.services.sql.tables import schema
from airflow_batch.services.sql.tables.append_log import AppendLog
from airflow_batch.services.sql.tables.data import Data, Profile, TableError
from airflow_batch.services.sql.tables.fitting import TableColumn
from airflow_batch.services.sql.tables.history import VALID_FROM, VALID_TO, History
from airflow_batch.services.sql.tables.missing import MissingRows, check_rows_removed
from airflow_batch.services.sql.tables.sender import Refusal, Sender, TooNarrowError, Write
from airflow_batch.services.sql.tables.table import TargetTable

log = logging.getLogger(__name__)

Mode = Literal["append", "upsert", "replace", "scd2"]

Failures = TypeVar("Failures", bound=RecordSink)

_VALIDITY = (VALID_FROM, VALID_TO)


class _IncompleteError(Exception):
    """A row has failed after others were deleted, which only a whole list may cause."""


@dataclass(frozen=True)
class Load(Generic[Failures]):
    data: Data
    table: str
    key: Sequence[str]
    mode: Mode
    new_columns: schema.NewColumns
    max_refused: float
    delete_missing: bool
    max_removed_percent: float | None
    left_out: int
    """How many records the list lacks, since earlier stages have failed on them."""
    as_of: datetime
    append_log: AppendLog | None
    new_list: Callable[[], Failures]
    failure: Callable[[Refusal], Any]
    """Makes what the list of failures holds for a row."""
    progress: Callable[[int], None]
    blocks_per_batch: int = 24
    """A batch is sent under one savepoint, and stays in memory in case it must be split. This is about 6 MB of JSON."""

    def run(self, database: Database) -> tuple[Failures, int]:
        """Returns the list of the rows that have failed, and how many rows were deleted.

        That a column must be widened, or that nothing may be deleted, shows only while the rows are sent. Both are
        rare, so the load then rolls back and starts again, and needs no pass over the records to look for them.
        """
        self._check_names()
        if self.append_log and self.data.names and database.dialect.has_transactions:
            self.append_log.create_receipts(database, self._stored_schema(database))
        widens, deletes = False, self.delete_missing and not self.left_out
        while True:
            try:
                with database.transaction(writes=True) as transaction:
                    loaded = self._attempt(database, transaction, widens=widens, deletes=deletes)
            except TooNarrowError:
                if widens:
                    raise TableError(f"{self.table} was altered while it was being loaded. Try again.") from None
                widens = True
            except _IncompleteError:
                deletes = False
            else:
                if self.delete_missing and not deletes:
                    log.warning("No row of %s was deleted, since some records have failed.", self.table)
                return loaded

    def _check_names(self) -> None:
        names = self.data.names
        for name in self.key:
            if names and name not in names:
                raise TableError(f"`key` names {name!r}, which is no column of the data. {did_you_mean(name, names)}")
        if self.mode == "scd2" and (taken := [name for name in names if name.lower() in _VALIDITY]):
            raise TableError(f"The mode scd2 fills {taken[0]!r} itself, but the records have that key. Rename it.")

    def _stored_schema(self, database: Database) -> str | None:
        if "." not in self.table:
            return None
        with database.transaction(writes=False) as transaction:
            return transaction.dialect.table(transaction.connection, self.table).find_schema()

    def _attempt(
        self, database: Database, transaction: Transaction, *, widens: bool, deletes: bool
    ) -> tuple[Failures, int]:
        table, failures = transaction.dialect.table(transaction.connection, self.table), self.new_list()
        table.lock()
        # All DDL comes first, since on MySQL and others it commits.
        if not (existing := self._ready(table)):
            return failures, 0
        columns = self._written(table, existing)
        if widens:
            columns = self._written(table, existing := self._widened(database, transaction, table, columns))
        write, history = self._prepare(table, columns, existing)
        missing = MissingRows(table, history) if deletes else None
        sender = Sender(self, database, transaction, table, columns)
        # Rows go before others come, so that a new row may take a unique value from one that has vanished.
        replaced, deleted = self._empty(table) if self.mode == "replace" else 0, 0
        if missing and missing.total:
            if not sender.send_keys(missing.keys.add):
                raise _IncompleteError
            deleted = missing.remove(len(self.data.records), self.max_removed_percent)

        def refused(refusals: list[Refusal]) -> None:
            if refusals and deleted:
                raise _IncompleteError
            failures.extend(map(self.failure, refusals))

        append_log = self.append_log if columns else None
        with append_log.entry(transaction.connection, self.data.records) if append_log else nullcontext() as entry:
            sender.send_all(write, entry, refused)
        if replaced:  # Rows may have failed, or have shared a key.
            self._check_shrinking(table, replaced, table.count())
        table.finish()
        return failures, deleted

    def _ready(self, table: TargetTable) -> list[TableColumn] | None:
        """Makes what is missing, and returns all the table's columns. None if there is neither a table nor a record."""
        names, existing = self.data.names, table.find()
        schema.refuse_alike(table, names)
        if (self.mode != "upsert" or self.delete_missing) and not table.has_transactions:
            raise TableError(
                f"{self.table} cannot roll back, so a failure would leave a part of the rows in it. It takes only a "
                'plain "upsert", which can be repeated. On MySQL, give the table the engine InnoDB.'
            )
        if existing is not None:
            if self.mode == "scd2":
                schema.require(table, _VALIDITY, existing, "The mode scd2 keeps a table's history in those two.")
            return schema.add_missing(table, existing, self.data, self.key, self.new_columns)
        if not names:
            return None
        if self.append_log:
            self.append_log.forget()
        profiles = self.data.profiles(names)
        if self.mode == "scd2":
            profiles |= dict.fromkeys(_VALIDITY, Profile(Column("timestamptz")))
        table.create(profiles, [*self.key, VALID_FROM] if self.mode == "scd2" else self.key)
        return table.existing_columns()

    def _written(self, table: TargetTable, existing: list[TableColumn]) -> dict[str, TableColumn]:
        """The table's column for each key of the records that is written."""
        # An empty list has no keys of its own, and yet it says which rows are missing.
        names = self.data.names or (self.key if self.delete_missing or self.mode == "scd2" else [])
        schema.require(table, self.key if names else (), existing)
        found = schema.matched(names, existing)
        columns = {name: column for name, column in found.items() if not column.is_generated}
        if generated := [name for name in found if name not in columns and (name in self.key or not columns)]:
            raise TableError(f"{self.table} computes {generated[0]!r} itself, so it cannot be the key or all of a row.")
        return columns

    def _widened(
        self, database: Database, transaction: Transaction, table: TargetTable, columns: dict[str, TableColumn]
    ) -> list[TableColumn]:
        """Widens the columns that need it, and returns all of the table's."""
        for column in schema.too_narrow(self.data, columns):
            try:
                with database.translating(transaction):
                    table.widen(column)
            except SqlError as error:
                if error.repeatable:
                    raise
                raise TableError(
                    f"The column {column.name!r} of {self.table} was made for whole numbers and must now hold "
                    f"decimals, but it cannot be altered (see docs/databases.md#types): {error}"
                ) from None
            log.info("Widened the column %r of %s to %s.", column.name, self.table, table.widened_type)
        return table.existing_columns() or []

    def _prepare(
        self, table: TargetTable, columns: dict[str, TableColumn], existing: list[TableColumn]
    ) -> tuple[Write, History | None]:
        """What writes a batch of rows in this mode, and the table's history if it keeps one."""
        key = [columns[name] for name in self.key] if columns and self.mode != "append" else []
        table.prepare(list(columns.values()), key)
        if self.mode == "scd2":
            start, end = schema.matched(_VALIDITY, existing).values()
            history = History(table, start, end, self.as_of)
            return history.write, history
        if not key:
            return table.append, None
        table.prepare_upsert([column for column in existing if column not in table.columns])
        return table.upsert, None

    def _empty(self, table: TargetTable) -> int:
        """Returns how many rows the table had."""
        if dependents := table.dependents():
            raise TableError(
                f"Replacing {self.table} would delete or change rows of {dependents[0]}, through its foreign key. "
                'Use the mode "upsert", with `delete_missing`.'
            )
        self._check_shrinking(table, before := table.count(), len(self.data.records))
        table.empty()
        return before

    def _check_shrinking(self, table: TargetTable, before: int, after: int) -> None:
        check_rows_removed(table, max(before - after, 0), before, after, self.max_removed_percent)
