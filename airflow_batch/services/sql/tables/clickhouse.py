"""A ClickHouse table. There an upsert is an insert into a ReplacingMergeTree, which keeps the last row of each key."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import UTC, date, datetime
from typing import Any, ClassVar

import sqlalchemy as sa

from airflow_batch.services.sql.dialects.base import cursor_of
from airflow_batch.services.sql.tables.data import Profile, TableError
from airflow_batch.services.sql.tables.fitting import Kind, TableColumn
from airflow_batch.services.sql.tables.staging import Block
from airflow_batch.services.sql.tables.table import INFERRED, Binders, TargetTable
from airflow_batch.values import as_decimal

_KINDS: list[tuple[str, Kind, int | None]] = [  # A pattern's group, if it has one, is the column's limit.
    (r"String", "text", None),
    (r"U?Int\d+", "integer", None),
    (r"Float64", "double", None),
    (r"Float32", "single", None),
    (r"Decimal\(\d+, (\d+)\)", "decimal", None),
    (r"Bool", "boolean", None),
    (r"Date(?:32)?", "date", None),
    (r"DateTime64\((\d).*", "timestamptz", None),
    (r"DateTime(?:\(.*)?", "timestamptz", 0),
]
_WRAPPERS = re.compile(r"(?:LowCardinality\()?(?:Nullable\()?")


def _instant(text: str) -> datetime:
    """The driver would take a time without a zone for one of this machine's."""
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC)


class ClickHouseTable(TargetTable):
    types: ClassVar[Mapping[str | None, str]] = {
        "integer": "Int64",
        "number": "Float64",
        "boolean": "Bool",
        "date": "Date32",
        "timestamp": "DateTime64(6, 'UTC')",
        "timestamptz": "DateTime64(6, 'UTC')",
        **dict.fromkeys(("time", "binary"), "String"),
    }
    widened_type = "Nullable(Decimal(38, 18))"
    binders: ClassVar[Binders] = {
        "integer": int,
        "double": float,
        "boolean": lambda value: str(value).lower() in ("true", "1"),
        "decimal": as_decimal,
        "date": date.fromisoformat,
        "timestamptz": _instant,
    }

    def quote(self, name: str) -> str:
        return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"

    def existing_columns(self) -> list[TableColumn] | None:
        return [
            replace(
                _described(each.name, each.type),
                is_required=not each.default_kind,
                is_generated=each.default_kind in ("MATERIALIZED", "ALIAS"),
                can_widen=each.comment == INFERRED and each.type == "Nullable(Int64)",
            )
            for each in self._catalog("name, type, default_kind, comment", "columns", "table")
        ] or None

    def layout(self, definitions: list[str], key: str) -> str:
        return f"({', '.join(definitions)}) ENGINE = ReplacingMergeTree ORDER BY ({key})"

    def definition(self, name: str, profile: Profile, key: Sequence[str]) -> str:
        kind = self.type_for(profile, 0)
        return f"{self.quote(name)} {kind if name in key else f'Nullable({kind})'}"

    def text_type(self, *, is_key: bool) -> str:
        return "String"

    def mark(self, name: str) -> None:
        self.execute(f"ALTER TABLE {self.quoted} COMMENT COLUMN {self.quote(name)} '{INFERRED}'")

    def widen(self, column: TableColumn) -> None:
        self.execute(f"ALTER TABLE {self.quoted} MODIFY COLUMN {self.quote(column.name)} {self.widened_type}")

    def prepare_upsert(self, others: list[TableColumn]) -> None:
        [(engine,)] = self._catalog("engine", "tables", "name")
        sorting = {name for name, sorts in self._catalog("name, is_in_sorting_key", "columns", "table") if sorts}
        if "ReplacingMergeTree" not in engine or sorting != {column.name for column in self.key}:
            raise TableError(
                f"An upsert into ClickHouse needs a ReplacingMergeTree that is ordered by exactly "
                f"({self.listed(self.key)}), which {self.full_name} is not. Insert with a bulk `sql` stage instead."
            )
        if lacking := [column.name for column in others if column.is_required]:
            raise TableError(
                f"ClickHouse replaces whole rows, so {self.full_name} would lose its values of {lacking[0]!r}, which "
                "the records lack. Give them that key, or the column a DEFAULT."
            )

    def upsert(self, blocks: Iterator[Block]) -> None:
        """One insert for the whole batch, as each makes a part on the server's disk."""
        columns: list[list[Any]] = [[] for _ in self.columns]
        for block in blocks:
            for values, column, more in zip(columns, self.columns, block, strict=True):
                values += self.bound(column, more)
        with closing(cursor_of(self.connection)) as cursor:
            cursor.client.insert(self.quoted, columns, [column.name for column in self.columns], column_oriented=True)

    def _catalog(self, selected: str, source: str, name_column: str) -> Sequence[Any]:
        place = f"database = coalesce(:schema, currentDatabase()) AND {name_column} = :name"
        query = sa.text(f"SELECT {selected} FROM system.{source} WHERE {place}")
        return self.connection.execute(query, {"schema": self.schema, "name": self.name}).all()


def _described(name: str, declared: str) -> TableColumn:
    bare = _WRAPPERS.sub("", declared, count=1)
    for pattern, kind, limit in _KINDS:
        if found := re.fullmatch(rf"{pattern}\)*", bare):
            return TableColumn(name, kind, int(found[1]) if found.groups() else limit)
    return TableColumn(name, "other")
