"""DuckDB. Its provider brings no SQLAlchemy dialect, so the little of one that we need is here."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from airflow_batch.columns import Column, LogicalType
from airflow_batch.services.sql.dialects.base import Dialect, MinimalDialect, Plan
from airflow_batch.services.sql.errors import SqlConflictError, SqlError
from airflow_batch.services.sql.results import Field
from airflow_batch.services.sql.statement import Statement
from airflow_batch.values import decode

if TYPE_CHECKING:
    from airflow_batch.services.sql.tables.table import TargetTable

_TYPES: dict[str, LogicalType] = {
    "VARCHAR": "string",
    "BOOLEAN": "boolean",
    "DATE": "date",
    "TIME": "time",
    "TIMESTAMP": "timestamp",
    "TIMESTAMP WITH TIME ZONE": "timestamptz",
    "INTERVAL": "interval",
    "BLOB": "binary",
    "UUID": "uuid",
}
_FETCH = 2048

# DuckDB recommends its relational API for Arrow, but SQLAlchemy needs a cursor's description and its timing.
warnings.filterwarnings("ignore", "Arrow output on a DB-API result", module=__name__)


class DuckDB(Dialect):
    def table(self, connection: Connection, name: str) -> "TargetTable":
        from airflow_batch.services.sql.tables.duckdb import DuckDBTable

        return DuckDBTable(connection, self, name)

    def plan(self, connection: Connection, statement: Statement) -> Plan:
        return _Plan(statement, is_undoable=True)

    def classify(self, error: BaseException) -> type[SqlError]:
        is_conflict = type(error).__name__ == "TransactionException" and "conflict" in str(error).lower()
        return SqlConflictError if is_conflict else super().classify(error)


class _Plan(Plan):
    def fields(self, cursor: Any) -> Sequence[Field]:
        return [_field(description[1]) for description in cursor.description]


def _field(kind: Any) -> Field:
    if kind.id == "decimal":
        return Field(Column("decimal", *(number for _, number in kind.children)))
    if (name := str(kind)) == "JSON":
        return Field(Column("json"), decode)
    if name.endswith("HUGEINT"):  # A sum is one, and Arrow makes a decimal of it.
        return Field(None, int)
    return Field(Column(_TYPES[name]) if name in _TYPES else None)


class Session:
    """A DuckDB connection as the DB-API has it. DuckDB's own `cursor` would open another, outside the transaction."""

    def __init__(self, duckdb: Any) -> None:
        self.duckdb, self._is_open = duckdb, False

    def cursor(self) -> "_Cursor":
        if not self._is_open:
            self.duckdb.begin()
            self._is_open = True
        return _Cursor(self.duckdb)

    def commit(self) -> None:
        self._end(self.duckdb.commit)

    def rollback(self) -> None:
        self._end(self.duckdb.rollback)

    def close(self) -> None:
        self.duckdb.close()

    def _end(self, end: Any) -> None:
        if self._is_open:
            self._is_open = False
            end()


class _Cursor:
    rowcount = -1

    def __init__(self, duckdb: Any) -> None:
        self._duckdb = duckdb
        self.description: Any = None
        self._rows: Iterator[tuple[Any, ...]] = iter(())

    def execute(self, statement: str, parameters: Sequence[Any] = ()) -> None:
        description = self._duckdb.execute(statement, parameters).description
        # DuckDB answers a statement that has no rows with one of its own, which must not pass for a result.
        is_status = [each[0] for each in description or ()] in (["Count"], ["Success"])
        if is_status and self._duckdb.extract_statements(statement)[0].type.name != "SELECT":
            description = None
        self.description, self._rows = description, self._fetched()

    def executemany(self, statement: str, parameters: Sequence[Sequence[Any]]) -> None:
        self._duckdb.executemany(statement, parameters)

    def fetchone(self) -> tuple[Any, ...] | None:
        return next(self._rows, None)

    def fetchmany(self, size: int) -> list[tuple[Any, ...]]:
        return list(islice(self._rows, size))

    def fetchall(self) -> list[tuple[Any, ...]]:
        return list(self._rows)

    def close(self) -> None:
        self._rows = iter(())

    def _fetched(self) -> Iterator[tuple[Any, ...]]:
        """Through Arrow, since DuckDB's own rows need pytz for a time with a zone, and have 30 days for a month."""
        try:
            for batch in self._duckdb.to_arrow_reader(_FETCH):
                yield from zip(*(column.to_pylist(maps_as_pydicts="strict") for column in batch.columns), strict=True)
        except OSError as error:  # Arrow reports so what goes wrong after the first rows.
            raise ValueError(str(error)) from None


class SQLAlchemyDialect(MinimalDialect):
    name = driver = "duckdb"
    supports_statement_cache = True
    supports_native_boolean = True

    @classmethod
    def import_dbapi(cls) -> Any:
        import duckdb

        return duckdb

    def has_table(self, connection: Connection, table_name: str, schema: str | None = None, **options: Any) -> bool:
        query = f"SELECT 1 FROM duckdb_columns() WHERE {NAMED_TABLE}"
        return connection.exec_driver_sql(query, (schema and str(schema), str(table_name))).first() is not None


NAMED_TABLE = """database_name = current_database() AND lower(schema_name) = lower(coalesce(?, current_schema()))
    AND lower(table_name) = lower(?)"""
"""The condition that finds a table in DuckDB's catalog, by its schema or null and its name."""
