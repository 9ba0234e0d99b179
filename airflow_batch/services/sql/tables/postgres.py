"""A PostgreSQL table, which is loaded by COPY."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlalchemy.types import TypeEngine

from airflow_batch.services.sql.dialects.postgres_copy import copy_text
from airflow_batch.services.sql.dialects.postgres_drivers import driver_of
from airflow_batch.services.sql.tables.data import Profile, TableError
from airflow_batch.services.sql.tables.fitting import TableColumn
from airflow_batch.services.sql.tables.table import Block, Table

_NAME_BYTES = 63
_STAGING, _POSITION = "pg_temp.airflow_batch_staging", "airflow_batch_position"
_TYPES: dict[str | None, str] = {
    "integer": "bigint",
    "number": "numeric",
    "decimal": "numeric",
    "binary": "bytea",
    "json": "jsonb",
    **{name: name for name in ("boolean", "date", "time", "timestamp", "timestamptz", "interval", "uuid")},
}


class PostgresTable(Table):
    needs_unique_key = True

    def quote(self, name: str) -> str:
        if len(name.encode()) > _NAME_BYTES:
            raise TableError(f"PostgreSQL would cut the name {name!r} to {_NAME_BYTES} bytes. Choose a shorter one.")
        return super().quote(name)

    def lock(self) -> None:
        # Two loads would otherwise both create the table, or each replace the old rows and keep the other's.
        lock = "SELECT pg_advisory_xact_lock(hashtext('airflow_batch'), hashtext(:name))"
        self.connection.execute(sa.text(lock), {"name": str(self.name)})

    def described(self, name: str, stored: TypeEngine[Any]) -> TableColumn:
        if isinstance(stored, postgresql.DOMAIN):
            return self.described(name, stored.data_type)
        if isinstance(stored, sa.ARRAY):
            return TableColumn(name, "array", member=self.described(name, stored.item_type))
        if isinstance(stored, postgresql.MONEY):
            return TableColumn(name, "decimal", 2)
        return TableColumn(name, "single") if isinstance(stored, sa.REAL) else super().described(name, stored)

    def type_for(self, profile: Profile, key_columns: int) -> str:
        column = profile.column
        if column.type == "decimal" and column.precision:
            return f"numeric({column.precision}, {column.scale or 0})"
        return _TYPES.get(column.type, "text")

    def dependents(self) -> list[str]:
        query = (
            "SELECT conrelid::regclass::text FROM pg_constraint "
            "WHERE confrelid = to_regclass(:table) AND conrelid <> confrelid AND confdeltype IN ('c', 'n', 'd')"
        )
        return list(self.connection.scalars(sa.text(query), {"table": self.quoted}))

    def prepare(self, columns: list[TableColumn], key: list[TableColumn], others: list[TableColumn]) -> None:
        super().prepare(columns, key, others)
        # COPY cannot write to a view, passes over rules, and is refused under row-level security.
        query = (
            "SELECT relkind IN ('r', 'p') AND NOT (relhasrules OR relrowsecurity) "
            "FROM pg_class WHERE oid = to_regclass(:table)"
        )
        takes_copy = self.connection.scalar(sa.text(query), {"table": self.quoted})
        # Into an empty table, an upsert is a plain COPY for as long as no key comes twice.
        self._is_direct = takes_copy and not (key and self.execute(f"SELECT 1 FROM {self.quoted} LIMIT 1").first())
        self._merge = self._merging_statement()
        if key or not takes_copy:
            like = f"SELECT {self.listed(columns)} FROM {self.quoted}"
            self.execute(f"CREATE TEMPORARY TABLE {_STAGING} ON COMMIT DROP AS {like} WITH NO DATA")
            self.execute(f"ALTER TABLE {_STAGING} ADD {_POSITION} bigint GENERATED ALWAYS AS IDENTITY (CACHE 10000)")

    def write(self, blocks: Iterator[Block]) -> None:
        if self._updates_apart:
            super().write(blocks)
        elif self._is_direct:
            self._is_direct = not self.key  # If this fails, the load tries the same rows again.
            self._copy(self.quoted, blocks)
            self._is_direct = True
        else:
            self.execute(f"TRUNCATE {_STAGING}")
            self._copy(_STAGING, blocks)
            self.execute(self._merge)

    def _copy(self, table: str, blocks: Iterator[Block]) -> None:
        statement = f"COPY {table} ({self.listed(self.columns)}) FROM STDIN"
        driver_of(self.connection).copy_in(statement, map(copy_text, blocks))

    def _merging_statement(self) -> str:
        columns, key = self.listed(self.columns), self.listed(self.key)
        insert = f"INSERT INTO {self.quoted} ({columns}) OVERRIDING SYSTEM VALUE"
        if not key:
            return f"{insert} SELECT {columns} FROM {_STAGING} ORDER BY {_POSITION}"
        changes = ", ".join(f"{self.quote(each.name)} = excluded.{self.quote(each.name)}" for each in self.updated)
        return (
            f"{insert} SELECT DISTINCT ON ({key}) {columns} FROM {_STAGING} ORDER BY {key}, {_POSITION} DESC "
            f"ON CONFLICT ({key}) DO {f'UPDATE SET {changes}' if changes else 'NOTHING'}"
        )
