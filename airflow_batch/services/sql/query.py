"""Runs one query against one database, a transaction per call."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import bindparam, event, text

from airflow_batch.columns import Columns
from airflow_batch.services.sql.database import Database, Transaction
from airflow_batch.services.sql.dialects.base import Plan
from airflow_batch.services.sql.errors import SqlError
from airflow_batch.services.sql.results import Record, RecordReader, RecordSink
from airflow_batch.services.sql.statement import SEVERAL_STATEMENTS, Slot, Statement

_FETCH = 500
"""Rows in memory at once."""


class Query:
    """It is safe to call from many threads."""

    def __init__(self, database: Database, query: str, *, has_effects: bool) -> None:
        """With `has_effects`, even a SELECT is taken to change something, as it may through a function."""
        self.database, self._query, self._has_effects = database, query, has_effects
        self._statement: Statement | None = None
        self._prepared: _Prepared | None = None

    def run(self, params: Mapping[str, Any], sink: RecordSink, *, expects_many: bool = False) -> Columns | None:
        """Hands the rows to `sink`, a few at a time. Returns their columns, or None if the statement has no rows."""
        with self._transaction() as (transaction, prepared):
            plan, values = prepared.plan, prepared.values(params)
            if expects_many and (columns := plan.export(transaction.connection, params, sink)) is not None:
                return columns
            # A server-side cursor is what keeps memory flat, but PostgreSQL has none for statements that write.
            options = {"stream_results": plan.statement.selects}
            with transaction.connection.execute(prepared.clause, values, execution_options=options) as result:
                if not result.returns_rows:
                    return None
                reader = RecordReader(result.keys(), plan.fields(result.cursor))
                while rows := result.fetchmany(_FETCH):
                    transaction.check_time()
                    sink.extend(reader.records(rows))
                return reader.columns()

    def run_group(self, group: Sequence[Mapping[str, Any]]) -> list[Record | None] | None:
        """Runs the statement for each record. If it has rows, returns each record's one row, or None for it."""
        with self._transaction() as (transaction, prepared):
            connection, plan = transaction.connection, prepared.plan
            if len(group) > 1 and plan.insert_many(connection, group):
                return None
            values = list(map(prepared.values, group))
            if plan.can_execute_many:
                connection.execute(prepared.clause, values).close()
                return None
            found: list[Record | None] = []
            for each in values:
                transaction.check_time()
                with connection.execute(prepared.clause, each) as result:
                    if result.returns_rows:
                        rows = RecordReader(result.keys(), plan.fields(result.cursor)).records(result.fetchmany(2))
                        if len(rows) > 1:
                            raise SqlError("With bulk, the query may yield one row for a record, but it yields more.")
                        found.append(rows[0] if rows else None)
            return found or None

    @contextmanager
    def _transaction(self) -> Iterator[tuple[Transaction, "_Prepared"]]:
        if self._statement is None:
            self._statement = Statement(self._query, self.database.dialect.syntax)
        if (statement := self._statement).is_script:
            raise SqlError(SEVERAL_STATEMENTS)
        with self.database.transaction(writes=statement.writes) as transaction:
            if self._prepared is None:
                self._prepared = _Prepared(transaction.dialect.plan(transaction.connection, statement))
            if "%(" in self._query:
                event.listen(transaction.connection, "before_cursor_execute", _without_separators, retval=True)
            if self._has_effects or not statement.only_reads:
                transaction.expect_effects(is_undoable=self._prepared.plan.is_undoable)
            yield transaction, self._prepared


class _Prepared:
    """A statement in the form that SQLAlchemy runs."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._slots: dict[str, Slot] = {}
        keys: dict[tuple[str, object], str] = {}

        def placeholder(slot: Slot) -> str:
            # Uses that are alike share a key, so that PostgreSQL sees the same expression in SELECT and in GROUP BY.
            key = keys.setdefault((slot.name, slot.convert), f"p{len(keys)}")
            self._slots[key] = slot
            return f":{key}"

        self.clause = text(plan.statement.render(placeholder, _escaped)).bindparams(
            *(bindparam(key, expanding=True) for key, slot in self._slots.items() if slot.expands)
        )

    def values(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return self.plan.statement.values(self._slots, params)


def _escaped(sql: str) -> str:
    """SQLAlchemy takes any colon for a parameter, and before 2.1 also `%(name)s`, for which it has no escape."""
    return sql.replace(":", "\\:").replace("%(", "%\0(")


def _without_separators(connection: Any, cursor: Any, sql: str, parameters: Any, *_: Any) -> tuple[str, Any]:
    """Takes out what `_escaped` has put in, once SQLAlchemy is done with the text."""
    return sql.replace("%\0(", "%("), parameters


class Queries:
    """One stage's query on each of its databases in one task."""

    def __init__(self, query: str, concurrency: int, timeout: float | None, *, has_effects: bool) -> None:
        self._query, self._concurrency, self._timeout, self._has_effects = query, concurrency, timeout, has_effects
        self._opened: dict[str | Path, Query] = {}
        self._lock = threading.Lock()

    def on(self, target: str | Path) -> Query:
        with self._lock:
            if target not in self._opened:
                database = Database(target, self._concurrency, self._timeout)
                self._opened[target] = Query(database, self._query, has_effects=self._has_effects)
            return self._opened[target]

    def clean(self) -> None:
        for query in self._opened.values():
            query.database.close()
