"""Sends a list's rows to a table in batches, and finds those that the database refuses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from airflow_batch.services.sql.database import Database, Transaction
from airflow_batch.services.sql.errors import SqlError, SqlValueError
from airflow_batch.services.sql.tables.append_log import Entry
from airflow_batch.services.sql.tables.data import Problems, Records, TableError
from airflow_batch.services.sql.tables.fitting import FractionError, MisfitError, TableColumn, fitter
from airflow_batch.services.sql.tables.staging import Block
from airflow_batch.services.sql.tables.table import TargetTable

if TYPE_CHECKING:
    from airflow_batch.services.sql.tables.load import Load

Write = Callable[[Iterator[Block]], None]

_SAVEPOINT = "airflow_batch_rows"
_SAMPLE = 20


@dataclass(frozen=True)
class Refusal:
    index: int
    record: Any
    error: SqlError


class TooNarrowError(Exception):
    """A column that may be widened has met a value for which it must be."""


@dataclass(frozen=True)
class _Rows:
    indexes: Sequence[int]
    """The place of each in the whole list."""
    records: Records
    columns: list[list[Any]]

    def at(self, positions: Sequence[int]) -> "_Rows":
        indexes, records, *columns = (
            [each[at] for at in positions] for each in (self.indexes, self.records, *self.columns)
        )
        return _Rows(indexes, records, columns)

    def without(self, positions: set[int]) -> "_Rows":
        return self.at([at for at in range(len(self.records)) if at not in positions]) if positions else self


class Sender:
    def __init__(
        self,
        load: "Load[Any]",
        database: Database,
        transaction: Transaction,
        table: TargetTable,
        columns: Mapping[str, TableColumn],
    ) -> None:
        """`columns` has the table's column for each key of the records that is written."""
        self._load, self._database, self._transaction, self._table = load, database, transaction, table
        self._columns = columns
        self._fitters = {name: fitter(column, load.data.column(name).type) for name, column in columns.items()}
        self._can_roll_back = table.has_transactions
        self._entry: Entry | None = None
        self._refusals: list[Refusal] = []
        """Those of the current batch."""
        self._first_refusals: list[Refusal] = []
        self._refused = self._read = 0
        self._added_before: _Rows | None = None

    def send_keys(self, write: Write) -> bool:
        """Sends only the key of each record. False if some record has none that the table could hold."""
        problems: Problems = {}

        def blocks() -> Iterator[Block]:
            for records in self._load.data.blocks():
                self._transaction.check_time()
                keys = self._fitted(records, self._load.key, problems)
                if problems:
                    return
                yield keys

        return not self._attempt(write, blocks()) and not problems

    def send_all(self, write: Write, entry: Entry | None, refused: Callable[[list[Refusal]], None]) -> None:
        """`refused` is given the rows that fail, in order. `entry` has and takes what an append has added."""
        self._entry, blocks = entry, self._blocks()
        for first in blocks:
            self._send_batch(write, first, islice(blocks, self._load.blocks_per_batch - 1))
            refused(sorted(self._refusals, key=lambda refusal: refusal.index))
            self._refusals = []
            self._load.progress(self._read)
        if self._added_before and not self._table.holds_any(self._added_before.columns):
            raise TableError(
                f"This run has added these rows to {self._load.table} before, but they are no longer there. An append "
                "adds no row twice in one run. To add them again, start the whole run afresh. See docs/databases.md."
            )

    def _blocks(self) -> Iterator[_Rows]:
        """The rows that are left to send."""
        for records in self._load.data.blocks():
            self._transaction.check_time()
            problems: Problems = {}
            columns = self._fitted(records, list(self._fitters), problems)
            rows = _Rows(range(self._read, self._read + len(records)), records, columns)
            self._read += len(records)
            skipped = set(self._entry.added_before(self._read - len(records), self._read)) if self._entry else set()
            if not self._added_before and (sample := sorted(skipped - problems.keys())[:_SAMPLE]):
                self._added_before = rows.at(sample)
            for position in sorted(problems.keys() - skipped):
                self._refuse(rows.indexes[position], records[position], SqlValueError(problems[position]))
            yield rows.without(skipped | problems.keys())

    def _fitted(self, records: Records, names: Sequence[str], problems: Problems) -> list[list[Any]]:
        columns = self._load.data.columns_of(records, names, problems)
        for name, values in zip(names, columns, strict=True):
            if not self._fitters[name].passes(values):
                self._fit_each(name, values, problems)
            if name in self._load.key and None in values:
                for position in (position for position, value in enumerate(values) if value is None):
                    problems.setdefault(position, f"Column {name!r} is part of the key, and is null.")
        return columns

    def _fit_each(self, name: str, values: list[Any], problems: Problems) -> None:
        fit = self._fitters[name].fit
        for position, value in enumerate(values):
            if value is not None:
                try:
                    values[position] = fit(value)
                except MisfitError as error:
                    if isinstance(error, FractionError) and self._columns[name].can_widen:
                        raise TooNarrowError from None
                    problems.setdefault(position, f"Column {name!r}: {error}.")

    def _send_batch(self, write: Write, first: _Rows, others: Iterator[_Rows]) -> None:
        """The blocks are made while the database takes those before them."""
        sent = [first]

        def remembered() -> Iterator[_Rows]:
            yield first
            for rows in others:
                sent.append(rows)
                yield rows

        if self._attempt(write, (rows.columns for rows in remembered() if rows.records)):
            for rows in sent:
                self._isolate(write, rows)
        else:
            self._accept(sent)

    def _isolate(self, write: Write, rows: _Rows) -> None:
        if not (rows.records and (error := self._attempt(write, iter([rows.columns])))):
            self._accept([rows])
        elif (count := len(rows.records)) == 1:
            self._refuse(rows.indexes[0], rows.records[0], error)
        else:
            self._isolate(write, rows.at(range(count // 2)))
            self._isolate(write, rows.at(range(count // 2, count)))

    def _attempt(self, write: Write, blocks: Iterator[Block]) -> SqlError | None:
        """Sends all the rows or none. Returns the error if some row is to blame for it."""
        connection = self._transaction.connection
        if not self._transaction.dialect.has_savepoints:
            write(blocks)
            return None
        self._transaction.check_time()
        failure = None
        connection.dialect.do_savepoint(connection, _SAVEPOINT)
        try:
            with self._database.translating(self._transaction):
                write(blocks)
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
                self._entry.add(list(rows.records))

    def _refuse(self, index: int, record: Any, error: SqlError) -> None:
        self._refusals.append(refusal := Refusal(index, record, error.with_traceback(None)))
        self._first_refusals = [*self._first_refusals, refusal][:5]
        self._refused += 1
        if self._entry:
            self._entry.refuse(record)
        if self._refused > self._load.max_refused:
            listed = "".join(f"\n  record {each.index}: {each.error}" for each in self._first_refusals)
            outcome = "nothing was loaded" if self._can_roll_back else "the load was stopped"
            raise TableError(
                f"{self._load.table} refused more rows than max_failed_records ({self._load.max_refused:g}) allows, "
                f"so {outcome}.{listed}"
            )
