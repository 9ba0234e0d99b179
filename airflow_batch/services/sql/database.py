"""Runs one query against one database, a transaction per call."""

import logging
import math
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, CursorResult, bindparam, text
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from airflow_batch.connections import ConnectionSetupError, sql_hook
from airflow_batch.formats.foreign import to_json
from airflow_batch.services.secrets import Secrets
from airflow_batch.services.sql import dialects
from airflow_batch.services.sql.errors import SqlError, SqlTimeoutError, SqlUnavailableError
from airflow_batch.services.sql.statement import Statement
from airflow_batch.values import NotJSONError

_FETCH = 500
"""Rows in memory at once."""
_NOISE = re.compile(r"^(LINE \d+:.*|\s*\^\s*|CONTEXT:.*)$", re.M)

Row = dict[str, Any]

# psycopg warns of its own clean-up after each executemany that fails, which we report properly.
logging.getLogger("psycopg").addFilter(lambda record: not str(record.msg).startswith("error ignored"))


class Database:
    """Safe to call from many threads."""

    def __init__(self, target: str | Path, query: str, concurrency: int, timeout: float | None) -> None:
        """`target` is a connection's id, or a SQLite file."""
        self._name, self._timeout = str(target), timeout
        if isinstance(target, Path):
            target.parent.mkdir(parents=True, exist_ok=True)
            self._secrets, self._engine = Secrets(), dialects.open_sqlite(URL.create("sqlite", database=self._name))
        else:
            hook = sql_hook(target)
            self._secrets = Secrets(hook.connection.password)
            try:
                self._engine = dialects.open_engine(hook, concurrency)
            except (SQLAlchemyError, ImportError, ValueError) as error:
                raise ConnectionSetupError(
                    f"SQLAlchemy cannot open the connection {target!r}. Is its driver installed? "
                    f"{self._describe(error)}"
                ) from None
        dialect = self._engine.dialect.name
        self._statement = statement = Statement(query, dialect)
        if statement.is_script and dialect in ("postgresql", "sqlite") and not re.search(r"(?i)\btrigger\b", query):
            raise SqlError("The query holds more than one statement. Give each a stage of its own.")
        self._clause = text(statement.text).bindparams(*(bindparam(key, expanding=True) for key in statement.expanding))
        self._as_many = statement.only_writes and not statement.expanding

    def close(self) -> None:
        self._engine.dispose()

    def run(self, params: Mapping[str, Any], collect: Callable[[list[Row]], None]) -> bool:
        """Hands the rows to `collect`, a few at a time. Returns whether it is a statement that has rows."""
        values = self._statement.values(params)
        # A server-side cursor is what keeps memory flat, but PostgreSQL has none for statements that write.
        options = {"stream_results": self._statement.only_reads}
        with (
            self._transaction() as (connection, check_time),
            connection.execute(self._clause, values, execution_options=options) as result,
        ):
            if not result.returns_rows:
                return False
            names = _column_names(result)
            while rows := result.fetchmany(_FETCH):
                check_time()
                collect([_record(names, row) for row in rows])
            return True

    def run_group(self, group: Sequence[Mapping[str, Any]]) -> list[Row | None] | None:
        """Runs the statement for each record. If it has rows, returns each record's one row, or None for it."""
        values = list(map(self._statement.values, group))
        with self._transaction() as (connection, check_time):
            if self._as_many:
                connection.execute(self._clause, values).close()
                return None
            found: list[Row | None] = []
            for each in values:
                check_time()
                with connection.execute(self._clause, each) as result:
                    if result.returns_rows:
                        names, rows = _column_names(result), result.fetchmany(2)
                        if len(rows) > 1:
                            raise SqlError("With bulk, the query may yield one row for a record, but it yields more.")
                        found.append(_record(names, rows[0]) if rows else None)
            return found or None

    @contextmanager
    def _transaction(self) -> Iterator[tuple[Connection, Callable[[], None]]]:
        """Commits unless there is an error, or the caller will have given up by the time that the commit is done."""
        deadline = time.monotonic() + self._timeout - min(self._timeout / 20, 1) if self._timeout else math.inf

        def check_time() -> None:
            if time.monotonic() > deadline:
                raise SqlTimeoutError(f"The query timed out after {self._timeout:g} s, and was rolled back.") from None

        try:
            connection = self._engine.connect()
        except SQLAlchemyError as error:
            failure = SqlUnavailableError(f"Cannot connect to {self._name!r}: {self._describe(error)}")
            failure.unreachable = True
            raise failure from None
        committing = False
        try:
            with connection, connection.begin():
                check_time()
                dialects.begin(connection, writes=self._statement.writes, deadline=deadline)
                yield connection, check_time
                check_time()
                committing = True
        except (SQLAlchemyError, OverflowError, ValueError) as error:  # Drivers raise the last two for odd values.
            message = self._describe(error)
            if isinstance(error, DBAPIError) and error.connection_invalidated:
                failure = SqlUnavailableError(f"The connection to {self._name!r} was lost: {message}")
                failure.repeatable = self._statement.only_reads or (self._statement.writes and not committing)
                raise failure from None
            check_time()
            raise dialects.classify(error)(message) from None

    def _describe(self, error: Exception, width: int = 500) -> str:
        """The driver's own words on one line, without the statement, values and link that SQLAlchemy adds."""
        cause = getattr(error, "orig", None) or error
        words = str(cause.args[0] if isinstance(cause, SQLAlchemyError) and cause.args else cause)
        message = " ".join(_NOISE.sub("", self._secrets.mask_message(words)).split())
        return message if len(message) <= width else f"{message[:width]}..."


class Databases:
    """One stage's databases in one task, each opened when it is first needed."""

    def __init__(self, query: str, concurrency: int, timeout: float | None) -> None:
        self._arguments = (query, concurrency, timeout)
        self._opened: dict[str | Path, Database] = {}
        self._lock = threading.Lock()

    def get(self, target: str | Path) -> Database:
        with self._lock:
            if target not in self._opened:
                self._opened[target] = Database(target, *self._arguments)
            return self._opened[target]

    def clean(self) -> None:
        for database in self._opened.values():
            database.close()


def _column_names(result: CursorResult[Any]) -> list[str]:
    names = list(map(str, result.keys()))
    if len(set(names)) < len(names):
        [(name, _)] = Counter(names).most_common(1)
        raise SqlError(f"The query yields more than one column named {name!r}. Tell them apart with AS.")
    return names


def _record(names: list[str], row: Sequence[Any]) -> Row:
    record = dict(zip(names, row, strict=True))
    for name, value in record.items():
        if type(value) is not str and type(value) is not int:
            try:
                record[name] = to_json(value)
            except NotJSONError as error:
                raise SqlError(f"{error}, which is in the column {name!r}. Cast it to text in the query.") from None
    return record
