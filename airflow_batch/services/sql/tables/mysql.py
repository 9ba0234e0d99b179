"""A MySQL or MariaDB table, which is loaded by INSERTs of many rows.

LOAD DATA LOCAL would be faster, but servers have it off by default, and it turns errors into warnings.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, date, datetime
from functools import cached_property
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.types import TypeEngine

from airflow_batch.services.sql.dialects.mysql import (
    insert_rows,
    is_mariadb,
    json_columns,
    tables_without_transactions,
    zoned_time,
)
from airflow_batch.services.sql.dialects.mysql_zone import SessionZone
from airflow_batch.services.sql.inserts import percent_escaped
from airflow_batch.services.sql.tables.data import Profile
from airflow_batch.services.sql.tables.fitting import TableColumn
from airflow_batch.services.sql.tables.staging import NEW, Block, Staging
from airflow_batch.services.sql.tables.table import INFERRED, KEY_LENGTH, Binders, TargetTable

_MOST_DIGITS, _MOST_PLACES = 65, 30
_KEY_CHARACTERS = 750
"""Of all the columns in a key. InnoDB allows 3,072 bytes, and a character may take four."""
_INDEXED_CHARACTERS = 191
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


class MySQLTable(TargetTable):
    ignores_case = True
    needs_unique_key = True
    widened_type = f"DECIMAL({_MOST_DIGITS}, {_MOST_PLACES})"  # A DOUBLE would round the longest integers.
    binders: ClassVar[Binders] = {}
    locking_read = " FOR UPDATE"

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

    def definition(self, name: str, profile: Profile, key: Sequence[str]) -> str:
        return super().definition(name, profile, key) + f" COMMENT '{INFERRED}'" * profile.may_widen

    def mark(self, name: str) -> None:
        """The comment is a part of the column's definition here."""

    def widen(self, column: TableColumn) -> None:
        # MODIFY drops whatever it does not repeat, such as a default that the user has added.
        ddl = self.execute(f"SHOW CREATE TABLE {self.quoted}").scalars(1).one()
        [rest] = re.findall(rf"^  {re.escape(self.quote(column.name))} bigint(?:\(\d+\))?(.*?),?$", ddl, re.M)
        self.execute(f"ALTER TABLE {self.quoted} MODIFY {self.quote(column.name)} {self.widened_type}{rest}")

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
        place = {"name": self.name, "schema": self.schema}
        return list(self.connection.scalars(sa.text(query), place))

    def prepare(self, columns: list[TableColumn], key: list[TableColumn]) -> None:
        super().prepare(columns, key)
        # Otherwise the server may cut a value to fit, and takes an id of 0 for a request to make one up.
        self.execute(
            "SET SESSION sql_mode = CONCAT_WS(',', NULLIF(@@sql_mode, ''), 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO')"
        )

    def prepare_upsert(self, others: list[TableColumn]) -> None:
        super().prepare_upsert(others)
        # ON DUPLICATE KEY takes a clash in any unique index for a match, and would overwrite some other row.
        names, written = {column.name for column in self.key}, {column.name for column in self.columns}
        self._updates_apart |= any(other & written and not other >= names for other in self.unique_keys())

    def insert(self, table: str, columns: Sequence[TableColumn], blocks: Iterable[Block], tail: str = "") -> None:
        head, row = f"{self.inserting(table, columns)} VALUES ", f"({', '.join(['%s'] * len(columns))})"
        for block in blocks:
            with self._without_zones(columns, block) as plain:
                rows = list(zip(*plain, strict=True))
                insert_rows(self.connection, percent_escaped(head), row, percent_escaped(tail), rows)

    def upsert(self, blocks: Iterator[Block]) -> None:
        if not self._updates_apart:
            changes = {column: f"VALUES({self.quote(column.name)})" for column in self.updated or self.key}
            self.insert(self.quoted, self.columns, blocks, f" ON DUPLICATE KEY UPDATE {self.assigning(changes)}")
            return
        for block in blocks:
            with self._without_zones(self.columns, block) as plain:
                super().upsert(iter([plain]))

    def create_staging(self, name: str, staging: Staging) -> str:
        """A table of keys alone is searched, and CREATE INDEX would commit."""
        parts = [self.quote(column.name) + _prefix(column) for column in self.key]
        index = f"(INDEX ({', '.join(parts)}))" if staging.columns == self.key else ""
        self.execute(f"CREATE TEMPORARY TABLE {name} {index} ENGINE = InnoDB {staging.model}")
        return name

    def clear_staging(self, staging: Staging) -> None:
        """TRUNCATE would commit, and rows that are deleted slow every scan down until the commit."""
        self.drop_staging(staging)
        self.create_staging(staging.name, staging)

    def drop_staging(self, staging: Staging) -> None:
        self.execute(f"DROP TEMPORARY TABLE {staging.name}")

    def update_staged(self, rows: str, assignments: Mapping[TableColumn, str], condition: str) -> None:
        changes = ", ".join(f"{self.own(column)} = {value}" for column, value in assignments.items())
        self.execute(f"UPDATE {rows} {NEW} JOIN {self.quoted} ON {self.same_key()} SET {changes} WHERE {condition}")

    def delete_staged(self, staging: Staging, condition: str) -> None:
        """With a subquery, MariaDB would read the whole table."""
        joined = f"{staging.name} {NEW} JOIN {self.quoted} ON {self.same_key()}"
        self.execute(f"DELETE {self.quoted} FROM {joined} WHERE {condition}")

    def same(self, column: TableColumn, old: str, new: str) -> str:
        if column.kind in ("text", "json"):
            return f"CAST({old} AS BINARY) <=> CAST({new} AS BINARY)"
        return f"{old} <=> {new}"

    def time_literal(self, column: TableColumn, moment: date) -> str:
        if column.kind == "timestamptz" and isinstance(moment, datetime):
            moment = self._zone.local(moment)
        return super().time_literal(column, moment)

    @contextmanager
    def _without_zones(self, columns: Sequence[TableColumn], block: Block) -> Iterator[Block]:
        """The server reads a TIMESTAMP in the session's zone, and refuses one that names its own.

        That zone also decides what NOW() is in a default or a trigger, so it is left only for a block with an instant
        that it cannot express: one in the second pass of an hour that its clocks repeat.
        """
        instants = {
            at: list(map(zoned_time, block[at])) for at, each in enumerate(columns) if each.kind == "timestamptz"
        }
        if not (zoned := [instant for column in instants.values() for instant in column if instant]):
            yield block
            return
        zone, plain = self._zone, list(block)
        needs_utc = any(zone.instant(zone.local(instant)) != instant for instant in zoned)

        def spelled(value: Any, instant: datetime | None) -> Any:
            if not needs_utc:
                return zone.local(instant).isoformat() if instant else value
            return value and (instant or zone.instant(datetime.fromisoformat(value))).astimezone(UTC).isoformat()[:-6]

        for at, column in instants.items():
            plain[at] = list(map(spelled, block[at], column))
        if needs_utc:
            self.execute("SET @airflow_batch_zone = @@time_zone, time_zone = '+00:00'")
        try:
            yield plain
        finally:
            if needs_utc:
                self.execute("SET time_zone = @airflow_batch_zone")

    @cached_property
    def _zone(self) -> SessionZone:
        return SessionZone.of(self.connection)

    @property
    def _names(self) -> set[str]:
        return {self.name, self.schema or self.name}


def _prefix(column: TableColumn) -> str:
    """An index can hold only the start of a long text."""
    is_long = column.kind == "text" and (column.limit is None or column.limit > _INDEXED_CHARACTERS)
    return f"({_INDEXED_CHARACTERS})" if is_long else ""
