"""PostgreSQL, through psycopg 3 or psycopg2."""

import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from decimal import Decimal
from types import NoneType
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from airflow_batch.columns import Columns
from airflow_batch.services.sql.dialects.base import Dialect, Group, Plan, cursor_of, milliseconds_until
from airflow_batch.services.sql.dialects.postgres_copy import ResultCopier
from airflow_batch.services.sql.dialects.postgres_drivers import driver_named, driver_of
from airflow_batch.services.sql.dialects.postgres_types import column_of
from airflow_batch.services.sql.errors import (
    SqlConflictError,
    SqlConstraintError,
    SqlError,
    SqlTimeoutError,
    SqlUnavailableError,
    SqlValueError,
)
from airflow_batch.services.sql.inserts import Insert, percent_escaped
from airflow_batch.services.sql.lexing import POSTGRES
from airflow_batch.services.sql.results import Field, RecordSink
from airflow_batch.services.sql.statement import Statement, array_literal, scalar
from airflow_batch.values import encode

if TYPE_CHECKING:
    from airflow_batch.services.sql.tables.table import TargetTable

_CODES: dict[type[SqlError], tuple[str, ...]] = {  # Prefixes of SQLSTATEs.
    SqlUnavailableError: ("08", "25006", "53", "57P", "58"),
    SqlTimeoutError: ("57014", "55P03"),
    SqlConflictError: ("40001", "40P01"),
    SqlConstraintError: ("23", "44"),
    SqlValueError: ("21", "22", "54000", "P0"),
}
_ROW_AFFECTED_TWICE, _REFUSED_STATEMENT = "21000", ("42", "0A")
_PLAIN_ITEM = re.compile(r"\s*(:\w+(\s*::[^:]+)?|cast\s*\(\s*:\w+\s+as\s[^:]+\)|((?!\bdefault\b)[^:]|::)*)\s*", re.I)
_PARAMETER_TYPES = """
    SELECT CASE WHEN 'd' IN (type.typtype, member.typtype) THEN '' ELSE format_type(type.oid, -1) END
    FROM pg_prepared_statements, unnest(parameter_types) WITH ORDINALITY AS parameter (type, number)
    JOIN pg_type AS type ON type.oid = parameter.type LEFT JOIN pg_type AS member ON member.oid = type.typelem
    WHERE name = %s ORDER BY number
"""

# psycopg warns of its own clean-up after each executemany that fails, which we report properly.
logging.getLogger("psycopg").addFilter(lambda record: not str(record.msg).startswith("error ignored"))


class Postgres(Dialect):
    """Nothing here outlasts its transaction, since behind a pooler such as PgBouncer the next has another session."""

    syntax = POSTGRES

    def engine_options(self, driver: str) -> dict[str, Any]:
        return {"executemany_mode": "values_plus_batch"} if driver == "psycopg2" else {}

    def adopt(self, connection: Any, sqlalchemy_dialect: Any, extras: Mapping[str, Any]) -> None:
        if driver := driver_named(sqlalchemy_dialect.driver):
            driver(connection).set_up()

    def table(self, connection: Connection, name: str) -> "TargetTable":
        from airflow_batch.services.sql.tables.postgres import PostgresTable

        if not _has_fast_paths(connection):
            return super().table(connection, name)
        self.has_savepoints = True
        return PostgresTable(connection, self, name)

    def begin(self, connection: Connection, *, writes: bool, deadline: float) -> None:
        if deadline < math.inf:
            connection.exec_driver_sql(f"SET LOCAL statement_timeout = {milliseconds_until(deadline)}")

    def plan(self, connection: Connection, statement: Statement) -> Plan:
        return _Plan(statement) if _has_fast_paths(connection) else Plan(statement, is_undoable=True)

    def classify(self, error: BaseException) -> type[SqlError]:
        code = _sqlstate(error)
        # A row that row-level security refuses has the code of a missing privilege, and its message is translated.
        if getattr(getattr(error, "diag", None), "source_function", None) == "ExecWithCheckOptions":
            return SqlConstraintError
        return next((kind for kind, codes in _CODES.items() if code.startswith(codes)), None) or super().classify(error)


def _has_fast_paths(connection: Connection) -> bool:
    """Redshift speaks PostgreSQL's protocol, and calls itself version 8."""
    dialect = connection.dialect
    return driver_named(dialect.driver) is not None and (dialect.server_version_info or ()) >= (12,)


def _sqlstate(error: BaseException) -> str:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""


class _Plan(Plan):
    def __init__(self, statement: Statement) -> None:
        super().__init__(statement, is_undoable=True)
        self._insert = Insert.of(statement)
        self._tail = self._insert.tail_for_many("excluded.{}") if self._insert else None
        self._types: list[str] | None = None

    def fields(self, cursor: Any) -> Sequence[Field]:
        return [Field(column_of(description)) for description in cursor.description]

    def export(self, connection: Connection, params: Mapping[str, Any], sink: RecordSink) -> Columns | None:
        """COPY is several times faster than a cursor, as its text is converted with no object for each value."""
        statement, driver = self.statement, driver_of(connection)
        if not statement.selects:
            return None
        values = statement.values({str(slot.start): slot for slot in statement.slots}, params)
        with_placeholders = statement.render(lambda slot: f"%({slot.start})s", percent_escaped, end=statement.end)
        query = driver.with_literals(with_placeholders, values)  # COPY takes no parameters.
        with closing(cursor_of(connection)) as cursor:
            cursor.execute("SELECT current_setting('TimeZone'), set_config('DateStyle', 'ISO', true)")
            is_in_utc = cursor.fetchone()[0] in ("UTC", "Etc/UTC", "GMT")
            cursor.execute(f"SELECT * FROM ({query}) AS query LIMIT 0")
            if not (descriptions := list(cursor.description or ())):
                return None
        copier = ResultCopier(descriptions, driver, sink, is_in_utc=is_in_utc)
        driver.copy_out(f"COPY ({query}) TO STDOUT", copier.add)
        copier.flush()
        return {description.name: column_of(description) for description in descriptions}

    def insert_many(self, connection: Connection, group: Group) -> bool:
        """Sends an array for each parameter, and has the server make rows of them."""
        insert, statement = self._insert, self.statement
        if insert is None or self._tail is None or not (slots := insert.slots):
            return False
        # In any other expression, the exact type of a parameter could change the result.
        if not all(_PLAIN_ITEM.fullmatch(statement.code, *item) for item in insert.items):
            return False
        columns = statement.values_of_group(slots, group)
        arrays = [
            _typed_array(values if slot.convert is scalar else list(map(slot.convert, values)))
            for slot, values in zip(slots, columns, strict=True)
        ]
        if not all(kind for kind, _ in arrays):
            return False
        with closing(cursor_of(connection)) as cursor:
            cursor.execute("SAVEPOINT insert_many")
            try:
                self._types = self._types or self._parameter_types(cursor, insert)
                if not all(self._types):
                    return False
                cursor.execute(self._from_arrays(insert, [kind for kind, _ in arrays]), [array for _, array in arrays])
            except connection.dialect.loaded_dbapi.Error as error:
                if (code := _sqlstate(error)) != _ROW_AFFECTED_TWICE and not code.startswith(_REFUSED_STATEMENT):
                    raise
                # Row by row, a key may come twice. And an error then is about the statement as the user wrote it.
                cursor.execute("ROLLBACK TO SAVEPOINT insert_many")
                return False
        return True

    def _parameter_types(self, cursor: Any, insert: Insert) -> list[str]:
        """The type that the server takes a text for at each parameter of the row.

        It is empty for a domain, since a cast to one would cut a text that is too long, where an INSERT refuses it.
        """
        numbers = {slot: f"${number}" for number, slot in enumerate(insert.slots, 1)}
        statement = self.statement.render(numbers.__getitem__, str, end=insert.row[1] + 1)
        # A rollback does not remove it, so a call that is cancelled here leaves it to the session's next user.
        prepared = f"airflow_batch_{os.urandom(8).hex()}"
        cursor.execute(f"PREPARE {prepared} AS {statement}")
        cursor.execute(_PARAMETER_TYPES, [prepared])
        types = [name for (name,) in cursor.fetchall()]
        cursor.execute(f"DEALLOCATE {prepared}")
        return types

    def _from_arrays(self, insert: Insert, kinds: list[str]) -> str:
        names = [f"value_{number}" for number in range(len(kinds))]
        spellings = {
            slot: f"({name}::{percent_escaped(wanted)})" if kind == "text" else name
            for slot, name, kind, wanted in zip(insert.slots, names, kinds, self._types or (), strict=True)
        }
        row = self.statement.render(spellings.__getitem__, percent_escaped, *insert.row)
        # In the SELECT list, unlike in FROM, the arrays are not first copied to a temporary store.
        arrays = ", ".join(f"unnest(%s::{kind}[]) AS {name}" for name, kind in zip(names, kinds, strict=True))
        head = percent_escaped(self.statement.query[: insert.verb])
        return f"{head} SELECT {row} FROM (SELECT {arrays}) AS airflow_batch_rows {self._tail}"


def _typed_array(values: list[Any]) -> tuple[str, str]:
    """An array's type and literal. The type is empty if the values would each be bound as another."""
    kinds = set(map(type, values)) - {NoneType}
    if kinds <= {str}:
        kind = "text"
    elif kinds <= {int, float, Decimal}:
        kind = "numeric" if kinds != {int} or max(map(abs, filter(None, values)), default=0) >= 2**63 else "bigint"
    elif kinds == {bool}:
        kind = "boolean"
    else:
        return "" if kinds & {int, float, Decimal, bool} else "text", array_literal(values)
    json = encode(values)  # Short of its escapes and brackets, that is an array's literal.
    return kind, array_literal(values) if b"\\" in json else f"{{{json[1:-1].decode()}}}"
