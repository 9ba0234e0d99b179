"""What any database with a SQLAlchemy dialect can do. The modules beside this one improve on it."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.sql.compiler import SQLCompiler

from airflow_batch.columns import Columns
from airflow_batch.services.sql.errors import SqlConstraintError, SqlError, SqlValueError
from airflow_batch.services.sql.lexing import Syntax
from airflow_batch.services.sql.results import Field, RecordSink
from airflow_batch.services.sql.statement import Statement

if TYPE_CHECKING:
    from airflow_batch.services.sql.tables.table import TargetTable

Group = Sequence[Mapping[str, Any]]
"""The `params` of each record of a bulk group."""


class Plan:
    """How to run one statement on one database."""

    def __init__(self, statement: Statement, *, is_undoable: bool) -> None:
        self.statement = statement
        self.is_undoable = is_undoable
        """Whether a rollback is sure to undo it."""
        self.can_execute_many = statement.only_writes and not any(slot.expands for slot in statement.slots)
        """Whether the driver's `executemany` can run it for a group."""

    def fields(self, cursor: Any) -> Sequence[Field]:
        """One for each column of the cursor's result, or none at all."""
        return ()

    def export(self, connection: Connection, params: Mapping[str, Any], sink: RecordSink) -> Columns | None:
        """Reads the result in a way that pays off for many rows. None if there is no such way, and nothing was run."""
        return None

    def insert_many(self, connection: Connection, group: Group) -> bool:
        """Inserts a whole group with one statement. False if that cannot be done, and nothing was changed."""
        return False


class Dialect:
    """All that is particular to one kind of database. A `Database` chooses its own once, when it connects."""

    syntax = Syntax()
    has_transactions = True
    has_savepoints = False

    def engine_options(self, driver: str) -> dict[str, Any]:
        """Further arguments of `create_engine`."""
        return {}

    def adopt(self, connection: Any, sqlalchemy_dialect: Any, extras: Mapping[str, Any]) -> None:
        """Sets up a driver's connection that a hook has opened. `extras` are those of the Airflow connection."""
        if sqlalchemy_dialect.driver == "pyodbc":
            connection.autocommit = False

    def table(self, connection: Connection, name: str) -> "TargetTable":
        """What loads a table of this database. Those classes are imported here, since a query needs none of them."""
        from airflow_batch.services.sql.tables.table import TargetTable

        return TargetTable(connection, self, name)

    def begin(self, connection: Connection, *, writes: bool, deadline: float) -> None:
        """Starts a transaction that, where the database can do so, is interrupted at `deadline`."""

    def mark_start(self, connection: Connection) -> None:
        """Prepares for `undo`."""

    def undo(self, connection: Connection, error: SqlError) -> bool:
        """Whether rolling back after this error undoes all that was sent since `mark_start`."""
        return self.has_transactions

    def plan(self, connection: Connection, statement: Statement) -> Plan:
        return Plan(statement, is_undoable=self.has_transactions and statement.writes)

    def classify(self, error: BaseException) -> type[SqlError]:
        """The class under which a driver's error is reported."""
        kinds = {kind.__name__ for kind in type(error).__mro__}  # The DB-API fixes these names.
        if "IntegrityError" in kinds:
            return SqlConstraintError
        return SqlError if kinds.isdisjoint({"DataError", "OverflowError", "ValueError"}) else SqlValueError


class MinimalDialect(DefaultDialect):
    """The start of a SQLAlchemy dialect of our own, for a database whose provider brings none."""

    class _Compiler(SQLCompiler):
        def visit_empty_set_expr(self, element_types: Any, **options: Any) -> str:
            return "SELECT NULL WHERE 1 = 0"

    statement_compiler = _Compiler
    supports_native_decimal = True


def milliseconds_until(deadline: float) -> int:
    return min(max(math.ceil((deadline - time.monotonic()) * 1000), 1), 2**31 - 1)


def cursor_of(connection: Connection) -> Any:
    """A cursor of the driver's own."""
    return connection.connection.cursor()
