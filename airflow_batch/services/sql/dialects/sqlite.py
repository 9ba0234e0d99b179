"""SQLite."""

import math
import time
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from airflow_batch.services.sql.dialects.base import Dialect, Plan, milliseconds_until
from airflow_batch.services.sql.errors import SqlError, SqlUnavailableError
from airflow_batch.services.sql.lexing import Syntax
from airflow_batch.services.sql.statement import Statement

if TYPE_CHECKING:
    from airflow_batch.services.sql.tables.table import TargetTable

LOCK_PATIENCE = 60
"""The seconds that a call waits for another process to release a SQLite file."""

_UNAVAILABLE = ("SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY")


def prepare_sqlite() -> None:
    """SQLite has no decimals. A number that a float would round is bound as its digits."""
    import sqlite3

    sqlite3.adapters.setdefault((Decimal, sqlite3.PrepareProtocol), "{:f}".format)


class SQLite(Dialect):
    syntax = Syntax(bracketed_names=True)
    has_savepoints = True

    def table(self, connection: Connection, name: str) -> "TargetTable":
        from airflow_batch.services.sql.tables.sqlite import SQLiteTable

        return SQLiteTable(connection, self, name)

    def begin(self, connection: Connection, *, writes: bool, deadline: float) -> None:
        if deadline < math.inf:
            driver: Any = connection.connection.driver_connection
            driver.set_progress_handler(None, 0)
            driver.execute(f"PRAGMA busy_timeout = {milliseconds_until(deadline)}")
            driver.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        if writes:
            # Left to itself, Python's sqlite3 opens no transaction for a statement that starts with WITH.
            connection.exec_driver_sql("BEGIN IMMEDIATE")

    def plan(self, connection: Connection, statement: Statement) -> Plan:
        return Plan(statement, is_undoable=True)

    def classify(self, error: BaseException) -> type[SqlError]:
        is_unavailable = getattr(error, "sqlite_errorname", "").startswith(_UNAVAILABLE)
        return SqlUnavailableError if is_unavailable else super().classify(error)
