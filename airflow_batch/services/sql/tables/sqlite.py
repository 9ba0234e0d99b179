"""A SQLite table."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from airflow_batch.services.sql.dialects.base import cursor_of
from airflow_batch.services.sql.tables.data import Profile
from airflow_batch.services.sql.tables.fitting import Kind, TableColumn
from airflow_batch.services.sql.tables.table import Block, Table

_TYPES: dict[str | None, str] = {
    "integer": "INTEGER",
    "number": "NUMERIC",
    "decimal": "NUMERIC",
    "boolean": "BOOLEAN",
    "binary": "BLOB",
}
_AFFINITIES: list[tuple[tuple[str, ...], Kind]] = [
    (("INT",), "sqlite_number"),
    (("CHAR", "CLOB", "TEXT"), "text"),
    (("BLOB",), "other"),
    (("REAL", "FLOA", "DOUB"), "double"),
]
"""SQLite knows a type only by these parts of its name, in this order."""


class SQLiteTable(Table):
    ignores_case = True
    needs_unique_key = True

    def existing_columns(self) -> list[TableColumn] | None:
        rows = self._pragma("table_info", self.name)
        is_rowid = [declared.upper() for _, _, declared, _, _, in_key in rows if in_key] == ["INTEGER"]
        columns = []
        for _, name, declared, not_null, default, in_key in rows:
            is_required = bool(not_null) and default is None and not (in_key and is_rowid)
            columns.append(TableColumn(name, _kind(declared.upper()), is_required=is_required))
        return columns or None

    def type_for(self, profile: Profile, key_columns: int) -> str:
        # Its numbers are integers of 64 bits and floats. Only a text keeps the digits of any other.
        return "TEXT" if profile.is_long else _TYPES.get(profile.column.type, "TEXT")

    def unique_keys(self) -> list[set[str]]:
        indexes = [index.name for index in self._pragma("index_list", self.name) if index.unique and not index.partial]
        keys = [{column.name for column in self._pragma("index_info", index)} for index in indexes]
        return [*keys, {column.name for column in self._pragma("table_info", self.name) if column.pk}]

    def write(self, blocks: Iterator[Block]) -> None:
        if self._updates_apart:
            super().write(blocks)
            return
        statement = (
            f"INSERT INTO {self.quoted} ({self.listed(self.columns)}) VALUES ({', '.join('?' * len(self.columns))})"
        )
        if self.key:
            changes = ", ".join(f"{self.quote(each.name)} = excluded.{self.quote(each.name)}" for each in self.updated)
            statement += (
                f" ON CONFLICT ({self.listed(self.key)}) DO {f'UPDATE SET {changes}' if changes else 'NOTHING'}"
            )
        with closing(cursor_of(self.connection)) as cursor:
            for block in blocks:
                cursor.executemany(statement, zip(*block, strict=True))

    def _pragma(self, name: str, subject: str) -> list[Any]:
        return list(self.execute(f"PRAGMA {self.quote(self.schema or 'main')}.{name}({self.quote(subject)})"))


def _kind(declared: str) -> Kind:
    fallback: Kind = "sqlite_number" if declared else "other"
    return next((kind for parts, kind in _AFFINITIES if any(part in declared for part in parts)), fallback)
