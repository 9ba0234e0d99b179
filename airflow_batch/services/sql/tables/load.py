"""The steps of a load: make the table ready, send the rows, and find those that the database refuses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

from sqlalchemy import Connection

from airflow_batch.errors import did_you_mean, plural
from airflow_batch.services.sql.database import Database, Transaction
from airflow_batch.services.sql.dialects.postgres import has_fast_paths
from airflow_batch.services.sql.errors import SqlError, SqlValueError
from airflow_batch.services.sql.tables.append_log import AppendLog, Entry
from airflow_batch.services.sql.tables.data import Data, Problems, TableError
from airflow_batch.services.sql.tables.fitting import Fitter, MisfitError, TableColumn, fitter
from airflow_batch.services.sql.tables.table import Table

_BLOCKS_PER_BATCH = 24
"""A batch is sent under one savepoint, and stays in memory in case it must be split. This is about 6 MB of JSON."""
_SAVEPOINT = "airflow_batch_rows"
_SAMPLE = 20


@dataclass(frozen=True)
class Refusal:
    index: int
    record: Any
    error: SqlError


@dataclass(frozen=True)
class Load:
    data: Data
    table: str
    key: Sequence[str]
    mode: Literal["append", "upsert", "replace"]
    new_columns: Literal["add", "ignore", "fail"]
    max_refused: float
    append_log: AppendLog | None
    refused: Callable[[list[Refusal]], None]
    """Is given the rows that fail, in order."""
    progress: Callable[[int], None]

    def run(self, database: Database) -> None:
        names = self.data.names
        for name in self.key:
            if names and name not in names:
                raise TableError(f"`key` names {name!r}, which is no column of the data. {did_you_mean(name, names)}")
        if self.append_log and names:
            self.append_log.create_receipts(database)
        with database.transaction(writes=True) as transaction:
            table = _table(transaction.connection, self.table)
            table.lock()
            # All DDL comes first, since on MySQL it commits.
            columns, others = self._columns(table, names)
            if self.mode == "replace" and (columns or others):
                self._empty(table)
            if not columns:
                return
            key = [columns[name] for name in self.key] if self.mode != "append" else []
            table.prepare(list(columns.values()), key, others)
            with self.append_log.entry(transaction.connection) if self.append_log else nullcontext() as entry:
                _Sender(self, database, transaction, table, columns, entry).send_all()

    def _columns(self, table: Table, names: list[str]) -> tuple[dict[str, TableColumn], list[TableColumn]]:
        """Makes what is missing. Returns the table's column for each key that is written, and its other columns."""
        fold: Callable[[str], str] = str.lower if table.ignores_case else str
        if len(set(map(fold, names))) < len(names):
            alike = [name for name in names if sum(fold(other) == fold(name) for other in names) > 1]
            raise TableError(f"This database takes {alike[0]!r} and {alike[1]!r} for one column. Rename one of them.")
        if self.mode != "upsert" and not table.has_transactions:
            raise TableError(
                f"{self.table} cannot roll back, so a failure would leave a part of the rows in it. Use the mode "
                '"upsert", which can be repeated, or on MySQL give the table the engine InnoDB.'
            )
        if (existing := table.existing_columns()) is None:
            if not names:
                return {}, []
            if self.append_log:
                self.append_log.forget()
            table.create(self.data.profiles(names), self.key)
            existing = table.existing_columns()
        elif missing := [name for name in names if fold(name) not in {fold(each.name) for each in existing}]:
            is_refused = self.new_columns == "fail" or (self.new_columns == "ignore" and missing == names)
            if needed := [name for name in missing if is_refused or name in self.key]:
                hint = did_you_mean(needed[0], [each.name for each in existing])
                listed = f"{plural('column', len(needed))} {', '.join(map(repr, needed))}"
                raise TableError(f"{self.table} has no {listed}. {hint}".strip())
            if self.new_columns == "add":
                for name, profile in self.data.profiles(missing).items():
                    table.add_column(name, profile)
                existing = table.existing_columns()
        others = {fold(column.name): column for column in existing or ()}
        return {name: others.pop(fold(name)) for name in names if fold(name) in others}, list(others.values())

    def _empty(self, table: Table) -> None:
        if dependents := table.dependents():
            raise TableError(
                f"Replacing {self.table} would delete or change rows of {dependents[0]}, through its foreign key. "
                'Use the mode "upsert".'
            )
        table.empty()


def _table(connection: Connection, name: str) -> Table:
    match connection.dialect.name:
        case "postgresql" if has_fast_paths(connection):
            from airflow_batch.services.sql.tables.postgres import PostgresTable

            return PostgresTable(connection, name)
        case "mysql" | "mariadb":
            from airflow_batch.services.sql.tables.mysql import MySQLTable

            return MySQLTable(connection, name)
        case "sqlite":
            from airflow_batch.services.sql.tables.sqlite import SQLiteTable

            return SQLiteTable(connection, name)
    return Table(connection, name)


@dataclass(frozen=True)
class _Rows:
    indexes: Sequence[int]
    """The place of each in the whole list."""
    records: list[Any]
    columns: list[list[Any]]

    def at(self, positions: Sequence[int]) -> "_Rows":
        indexes, records, *columns = (
            [each[at] for at in positions] for each in (self.indexes, self.records, *self.columns)
        )
        return _Rows(indexes, records, columns)

    def without(self, positions: set[int]) -> "_Rows":
        return self.at([at for at in range(len(self.records)) if at not in positions]) if positions else self


class _Sender:
    def __init__(
        self,
        load: Load,
        database: Database,
        transaction: Transaction,
        table: Table,
        columns: dict[str, TableColumn],
        entry: Entry | None,
    ) -> None:
        self._load, self._database, self._transaction, self._table, self._entry = (
            load,
            database,
            transaction,
            table,
            entry,
        )
        self._fitters = {name: fitter(column, load.data.column(name).type) for name, column in columns.items()}
        self._can_roll_back = table.has_transactions
        self._refusals: list[Refusal] = []
        """Those of the current batch."""
        self._first_refusals: list[Refusal] = []
        self._refused = self._read = 0
        self._added_before: _Rows | None = None

    def send_all(self) -> None:
        blocks = self._blocks()
        for first in blocks:
            self._send_batch(first, islice(blocks, _BLOCKS_PER_BATCH - 1))
            self._load.refused(sorted(self._refusals, key=lambda refusal: refusal.index))
            self._refusals = []
            self._load.progress(self._read)
        if self._added_before and not self._table.holds_any(self._added_before.columns):
            raise TableError(
                f"This run has added these rows to {self._load.table} before, but they are no longer there. An append "
                "adds no row twice in one run. To add them again, start the whole run afresh."
            )

    def _blocks(self) -> Iterator[_Rows]:
        """The rows that are left to send."""
        for records in self._load.data.blocks():
            self._transaction.check_time()
            problems: Problems = {}
            rows = _Rows(range(self._read, self._read + len(records)), records, self._fitted(records, problems))
            self._read += len(records)
            skipped = set(self._entry.added_before(records)) if self._entry else set()
            if not self._added_before and (sample := sorted(skipped - problems.keys())[:_SAMPLE]):
                self._added_before = rows.at(sample)
            for position in sorted(problems.keys() - skipped):
                self._refuse(rows.indexes[position], records[position], SqlValueError(problems[position]))
            yield rows.without(skipped | problems.keys())

    def _fitted(self, records: list[Any], problems: Problems) -> list[list[Any]]:
        columns = self._load.data.columns_of(records, list(self._fitters), problems)
        for (name, each), values in zip(self._fitters.items(), columns, strict=True):
            if not each.passes(values):
                _fit_each(each, name, values, problems)
            if name in self._load.key and None in values:
                for position in (position for position, value in enumerate(values) if value is None):
                    problems.setdefault(position, f"Column {name!r} is part of the key, and is null.")
        return columns

    def _send_batch(self, first: _Rows, others: Iterator[_Rows]) -> None:
        """The blocks are made while the database takes those before them."""
        sent = [first]

        def remembered() -> Iterator[_Rows]:
            yield first
            for rows in others:
                sent.append(rows)
                yield rows

        if self._attempt(remembered()):
            for rows in sent:
                self._isolate(rows)
        else:
            self._accept(sent)

    def _isolate(self, rows: _Rows) -> None:
        if not (error := self._attempt(iter([rows]))):
            self._accept([rows])
        elif (count := len(rows.records)) == 1:
            self._refuse(rows.indexes[0], rows.records[0], error)
        else:
            self._isolate(rows.at(range(count // 2)))
            self._isolate(rows.at(range(count // 2, count)))

    def _attempt(self, blocks: Iterator[_Rows]) -> SqlError | None:
        """Sends all the rows or none. Returns the error if some row is to blame for it."""
        table, connection = self._table, self._transaction.connection
        if not table.has_savepoints:
            table.write(rows.columns for rows in blocks if rows.records)
            return None
        self._transaction.check_time()
        failure = None
        connection.dialect.do_savepoint(connection, _SAVEPOINT)
        try:
            with self._database.translating(self._transaction):
                table.write(rows.columns for rows in blocks if rows.records)
        except SqlError as error:
            if not error.blames_row:
                raise
            failure = error
            connection.dialect.do_rollback_to_savepoint(connection, _SAVEPOINT)
        connection.dialect.do_release_savepoint(connection, _SAVEPOINT)
        return failure

    def _accept(self, blocks: list[_Rows]) -> None:
        if self._entry:
            for rows in blocks:
                self._entry.add(rows.records)

    def _refuse(self, index: int, record: Any, error: SqlError) -> None:
        self._refusals.append(refusal := Refusal(index, record, error.with_traceback(None)))
        self._first_refusals = [*self._first_refusals, refusal][:5]
        self._refused += 1
        if self._refused > self._load.max_refused:
            listed = "".join(f"\n  record {each.index}: {each.error}" for each in self._first_refusals)
            outcome = "nothing was loaded" if self._can_roll_back else "the load was stopped"
            raise TableError(
                f"{self._load.table} refused more rows than max_failed_records ({self._load.max_refused:g}) allows, "
                f"so {outcome}.{listed}"
            )


def _fit_each(each: Fitter, name: str, values: list[Any], problems: Problems) -> None:
    for position, value in enumerate(values):
        if value is not None:
            try:
                values[position] = each.fit(value)
            except MisfitError as error:
                problems.setdefault(position, f"Column {name!r}: {error}.")
