"""A MySQL or MariaDB table, which is loaded by INSERTs of many rows.

LOAD DATA LOCAL would be faster, but servers have it off by default, and it turns errors into warnings.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.types import TypeEngine

from airflow_batch.services.sql.dialects.mysql import (
    in_utc,
    insert_rows,
    is_mariadb,
    json_columns,
    tables_without_transactions,
)
from airflow_batch.services.sql.inserts import percent_escaped
from airflow_batch.services.sql.tables.data import Profile
from airflow_batch.services.sql.tables.fitting import TableColumn
from airflow_batch.services.sql.tables.table import KEY_LENGTH, Block, Table, untyped

_MOST_DIGITS, _MOST_PLACES = 65, 30
_KEY_CHARACTERS = 750
"""Of all the columns in a key. InnoDB allows 3,072 bytes, and a character may take four."""
_TYPES: dict[str | None, str] = {
    "integer": "BIGINT",
    "number": "DOUBLE",
    "boolean": "BOOLEAN",
    "date": "DATE",
    "time": "TIME(6)",
    "timestamp": "DATETIME(6)",
    "timestamptz": "DATETIME(6)",  # A TIMESTAMP ends in 2038.
    "json": "JSON",
    "uuid": "CHAR(36)",
}


class MySQLTable(Table):
    ignores_case = True
    needs_unique_key = True
    _is_in_utc = False

    @property
    def has_transactions(self) -> bool:
        return self.name not in tables_without_transactions(self.connection, self._names)

    def existing_columns(self) -> list[TableColumn] | None:
        self._json_columns = json_columns(self.connection, self._names)
        return super().existing_columns()

    def described(self, name: str, stored: TypeEngine[Any]) -> TableColumn:
        name = name.replace("``", "`")  # SQLAlchemy reads it from the table's DDL, and leaves the escape in.
        column = super().described(name, stored)
        if name.lower() in self._json_columns:
            return TableColumn(name, "json")
        if isinstance(stored, mysql.TINYBLOB | mysql.MEDIUMBLOB | mysql.LONGBLOB):
            return TableColumn(name, "binary")
        if isinstance(stored, mysql.SET):
            return TableColumn(name, "text")
        if column.kind == "double" and (scale := getattr(stored, "scale", None)) is not None:
            return TableColumn(name, "decimal", scale)
        if isinstance(stored, mysql.FLOAT):
            return TableColumn(name, "single")
        if column.kind in ("time", "timestamp"):
            kind = "timestamptz" if isinstance(stored, sa.TIMESTAMP) else column.kind
            return replace(column, kind=kind, limit=getattr(stored, "fsp", None) or 0)
        return column

    def type_for(self, profile: Profile, key_columns: int) -> str:
        column = profile.column
        if column.type == "decimal":
            if column.precision and column.precision <= _MOST_DIGITS and (column.scale or 0) <= _MOST_PLACES:
                return f"DECIMAL({column.precision}, {column.scale or 0})"
            if profile.places <= (places := min(_MOST_DIGITS - profile.whole_digits, _MOST_PLACES)):
                return f"DECIMAL({_MOST_DIGITS}, {places})"
            if not profile.is_long:
                return _TYPES["number"]
        if column.type in _TYPES:
            return _TYPES[column.type]
        if not key_columns:
            return "LONGBLOB" if column.type == "binary" else "LONGTEXT CHARACTER SET utf8mb4"
        length = min(KEY_LENGTH, _KEY_CHARACTERS // key_columns)
        # Under the default collation, "a", "A" and "a " would be one key.
        collation = "utf8mb4_nopad_bin" if is_mariadb(self.connection) else "utf8mb4_0900_bin"
        return f"VARBINARY({length})" if column.type == "binary" else f"VARCHAR({length}) COLLATE {collation}"

    def unique_keys(self) -> list[set[str]]:
        keys: dict[str, set[str]] = {}
        for part in self.execute(f"SHOW INDEX FROM {self.quoted} WHERE Non_unique = 0"):
            keys.setdefault(part.Key_name, set()).add(part.Column_name)
        return list(keys.values())

    def dependents(self) -> list[str]:
        query = (
            "SELECT table_name FROM information_schema.referential_constraints WHERE referenced_table_name = :name "
            "AND unique_constraint_schema = coalesce(:schema, database()) AND table_name <> :name "
            "AND delete_rule IN ('CASCADE', 'SET NULL')"
        )
        place = {"name": str(self.name), "schema": self.schema and str(self.schema)}
        return list(self.connection.scalars(sa.text(query), place))

    def prepare(self, columns: list[TableColumn], key: list[TableColumn], others: list[TableColumn]) -> None:
        super().prepare(columns, key, others)
        # Otherwise the server may cut a value to fit, and takes an id of 0 for a request to make one up.
        self.execute(
            "SET SESSION sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO')"
        )
        if key:
            # ON DUPLICATE KEY takes a clash in any unique index for a match, and would overwrite some other row.
            names, written = {column.name for column in key}, {column.name for column in columns}
            self._updates_apart |= any(other & written and not other >= names for other in self.unique_keys())

    def write(self, blocks: Iterator[Block]) -> None:
        head = f"INSERT INTO {self.quoted} ({self.listed(self.columns)}) VALUES "
        names = [self.quote(column.name) for column in self.updated or self.key]
        tail = f" ON DUPLICATE KEY UPDATE {', '.join(f'{name} = VALUES({name})' for name in names)}" if self.key else ""
        row = f"({', '.join(['%s'] * len(self.columns))})"
        for block in blocks:
            block = list(map(self._without_zones, self.columns, block))
            if self._updates_apart:
                self._upsert_each(block)
            else:
                rows = list(zip(*block, strict=True))
                insert_rows(self.connection, percent_escaped(head), row, percent_escaped(tail), rows)

    def _upsert_each(self, block: Block) -> None:
        """MySQL refuses an INSERT that lacks a required column even if it selects no row, so each row is looked up."""
        table = self.clause()
        for values in zip(*block, strict=True):
            row = {column.name: value for column, value in zip(self.columns, values, strict=True)}
            matches = [table.c[column.name] == untyped(row[column.name]) for column in self.key]
            is_there = self.connection.scalar(sa.select(1).where(*matches).with_for_update())
            self.connection.execute((table.update().where(*matches) if is_there else table.insert()).values(row))

    def _without_zones(self, column: TableColumn, values: Sequence[Any]) -> Sequence[Any]:
        """The server reads a TIMESTAMP in the session's zone, and refuses one that names its own."""
        if column.kind != "timestamptz" or (converted := list(map(in_utc, values))) == values:
            return values
        if not self._is_in_utc:
            self.execute("SET SESSION time_zone = '+00:00'")
            self._is_in_utc = True
        return converted

    @property
    def _names(self) -> set[str]:
        return {str(self.name), str(self.schema or self.name)}
