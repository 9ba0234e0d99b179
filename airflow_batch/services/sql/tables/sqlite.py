"""A SQLite table."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, ClassVar

from airflow_batch.services.sql.dialects.base import cursor_of
from airflow_batch.services.sql.tables.data import Profile
from airflow_batch.services.sql.tables.fitting import Kind, TableColumn
from airflow_batch.services.sql.tables.staging import Block, Staging
from airflow_batch.services.sql.tables.table import Binders, TargetTable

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


class SQLiteTable(TargetTable):
    """A column of whole numbers takes decimals as it is, so none is ever widened."""

    ignores_case = True
    needs_unique_key = True
    binders: ClassVar[Binders] = {}

    def find(self) -> list[TableColumn] | None:
        return self.existing_columns()  # SQLite itself takes a name in any case.

    def schema_names(self) -> list[str]:
        return [database.name for database in self.execute("PRAGMA database_list")]

    def existing_columns(self) -> list[TableColumn] | None:
        rows = self._pragma("table_xinfo", self.name)
        is_rowid = [row.type.upper() for row in rows if row.pk] == ["INTEGER"]
        columns = []
        for _, name, declared, not_null, default, in_key, hidden in rows:
            is_required = bool(not_null) and default is None and not (hidden or (in_key and is_rowid))
            columns.append(TableColumn(name, _kind(declared.upper()), is_required=is_required, is_generated=hidden > 1))
        return columns or None

    def type_for(self, profile: Profile, key_columns: int) -> str:
        # Its numbers are integers of 64 bits and floats. Only a text keeps the digits of any other.
        return "TEXT" if profile.is_long else _TYPES.get(profile.column.type, "TEXT")

    def unique_keys(self) -> list[set[str]]:
        indexes = [index.name for index in self._pragma("index_list", self.name) if index.unique and not index.partial]
        keys = [{column.name for column in self._pragma("index_info", index)} for index in indexes]
        return [key for key in (*keys, {each.name for each in self._pragma("table_info", self.name) if each.pk}) if key]

    def insert(self, table: str, columns: Sequence[TableColumn], blocks: Iterable[Block], tail: str = "") -> None:
        statement = f"{self.inserting(table, columns)} VALUES ({', '.join('?' * len(columns))}){tail}"
        with closing(cursor_of(self.connection)) as cursor:
            for block in blocks:
                cursor.executemany(statement, zip(*block, strict=True))

    def upsert(self, blocks: Iterator[Block]) -> None:
        if self._updates_apart:
            super().upsert(blocks)
        else:
            self.insert(self.quoted, self.columns, blocks, self.on_conflict)

    def is_staged(self, staging: Staging) -> str:
        """SQLite makes an index for IN, but would run a correlated subquery anew for each row."""
        key = [self.own(column) for column in self.key]
        return f"CASE WHEN ({', '.join(key)}) IN (SELECT {self.listed(self.key)} FROM {staging.name}) THEN 1 ELSE 0 END"

    def delete_staged(self, staging: Staging, condition: str) -> None:
        key = self.listed(self.key)  # Only a bare IN lets the table's index be used.
        self.execute(f"DELETE FROM {self.quoted} WHERE ({key}) IN (SELECT {key} FROM {staging.name}) AND {condition}")

    def same(self, column: TableColumn, old: str, new: str) -> str:
        return f"{old} IS {new} COLLATE BINARY"

    def _pragma(self, name: str, subject: str) -> list[Any]:
        return list(self.execute(f"PRAGMA {self.quote(self.schema or 'main')}.{name}({self.quote(subject)})"))


def _kind(declared: str) -> Kind:
    fallback: Kind = "sqlite_number" if declared else "other"
    return next((kind for parts, kind in _AFFINITIES if any(part in declared for part in parts)), fallback)
