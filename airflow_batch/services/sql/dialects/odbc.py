"""A database behind ODBC for which the connection names no SQLAlchemy dialect. Its driver says what it can do."""

import re
from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection
from sqlalchemy.connectors.pyodbc import PyODBCConnector

from airflow_batch.services.sql.dialects.base import Dialect, MinimalDialect, cursor_of
from airflow_batch.services.sql.lexing import MYSQL, POSTGRES, Syntax

if TYPE_CHECKING:
    from airflow_batch.services.sql.tables.table import TargetTable

_DBMS_NAME, _QUOTE, _TRANSACTIONS = 17, 29, 46
"""ODBC's numbers for what `getinfo` is asked."""
_KNOWN = {"PostgreSQL": POSTGRES, "SQLite": Syntax(bracketed_names=True), "MySQL": MYSQL, "MariaDB": MYSQL}
"""The products whose syntax we know, which all have savepoints too. ODBC can tell neither."""


class Odbc(Dialect):
    def adopt(self, connection: Any, sqlalchemy_dialect: Any, extras: Mapping[str, Any]) -> None:
        self._product = product_of(connection)
        self.has_transactions = bool(connection.getinfo(_TRANSACTIONS))
        self.has_savepoints, self.syntax = self._product in _KNOWN, _KNOWN.get(self._product, Syntax())
        connection.autocommit = not self.has_transactions
        if quote := connection.getinfo(_QUOTE).strip():
            preparer = sqlalchemy_dialect.preparer(sqlalchemy_dialect, initial_quote=quote, escape_quote=quote)
            sqlalchemy_dialect.identifier_preparer = preparer

    def table(self, connection: Connection, name: str) -> "TargetTable":
        from airflow_batch.services.sql.tables.odbc import OdbcTable
        from airflow_batch.services.sql.tables.sqlite import SQLiteTable

        # SQLite's driver reports the types that were declared, which say little of what a column does to a value.
        return (SQLiteTable if self._product == "SQLite" else OdbcTable)(connection, self, name)


def product_of(connection: Any) -> str:
    """The name of the database that a pyodbc connection has reached."""
    return str(connection.getinfo(_DBMS_NAME))


def catalog_columns(connection: Connection, name: str, schema: str | None) -> list[Any]:
    """What ODBC's catalog has on the columns of one table."""
    with closing(cursor_of(connection)) as cursor:
        rows = cursor.columns(_pattern(name), schema=schema and _pattern(schema)).fetchall()
    rows = [row for row in rows if row[2] == name and (schema is None or row[1] in (schema, "", None))]
    return [row for row in rows if row[1] == rows[0][1]]


def _pattern(name: str) -> str:
    """Drivers disagree on escapes, so a character that would need one is matched by the wildcard."""
    return re.sub(r"[\\%]", "_", name)


class SQLAlchemyDialect(PyODBCConnector, MinimalDialect):
    name = "odbc"
    supports_statement_cache = True

    def has_table(self, connection: Connection, table_name: str, schema: str | None = None, **options: Any) -> bool:
        return bool(catalog_columns(connection, table_name, schema))

    def is_disconnect(self, e: Exception, connection: Any, cursor: Any) -> bool:
        return str(e.args[0] if e.args else "").startswith(("08", "57P"))

    def _get_server_version_info(self, connection: Connection) -> tuple[int, ...]:
        return ()
