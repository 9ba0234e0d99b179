"""A DuckDB table, which is loaded from Arrow."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import pyarrow as pa

from airflow_batch.services.sql.dialects.duckdb import NAMED_TABLE
from airflow_batch.services.sql.tables.fitting import Kind, TableColumn
from airflow_batch.services.sql.tables.merging import MergingTable
from airflow_batch.services.sql.tables.staging import Block
from airflow_batch.services.sql.tables.table import INFERRED
from airflow_batch.values import to_text

_KINDS: dict[str, tuple[Kind, int | None]] = {
    "VARCHAR": ("text", None),
    "DOUBLE": ("double", None),
    "FLOAT": ("single", None),
    "BOOLEAN": ("boolean", None),
    "DATE": ("date", None),
    "TIME": ("time", 6),
    "TIMESTAMP_S": ("timestamp", 0),
    "TIMESTAMP_MS": ("timestamp", 3),
    "TIMESTAMP": ("timestamp", 6),
    "TIMESTAMP_NS": ("timestamp", 9),
    "TIMESTAMP WITH TIME ZONE": ("timestamptz", 6),
    "BLOB": ("binary", None),
    "JSON": ("json", None),
    "UUID": ("uuid", None),
}
_SOURCE = "airflow_batch_block"


class DuckDBTable(MergingTable):
    ignores_case = True
    types: ClassVar[Mapping[str | None, str]] = {
        "timestamptz": "TIMESTAMPTZ",
        "json": "JSON",
        "uuid": "UUID",
        "timestamp": "TIMESTAMP",
    }
    widened_type = "DECIMAL(38, 18)"

    def find(self) -> list[TableColumn] | None:
        return self.existing_columns()  # DuckDB itself takes a name in any case.

    def schema_names(self) -> list[str]:
        return list(self.execute("SELECT schema_name FROM duckdb_schemas()").scalars())

    def existing_columns(self) -> list[TableColumn] | None:
        return [
            replace(
                _described(each.column_name, each.data_type),
                is_required=not each.is_nullable and each.column_default is None,
                is_generated=each.is_generated,
                can_widen=each.comment == INFERRED and each.data_type == "BIGINT",
            )
            for each in self._catalog("duckdb_columns", "ORDER BY column_index")
        ] or None

    def unique_keys(self) -> list[set[str]]:
        found = self._catalog("duckdb_constraints", "AND constraint_type IN ('PRIMARY KEY', 'UNIQUE')")
        return [set(each.constraint_column_names) for each in found]

    def text_type(self, *, is_key: bool) -> str:
        return "VARCHAR"

    def insert(self, table: str, columns: Sequence[TableColumn], blocks: Iterable[Block], tail: str = "") -> None:
        session: Any = self.connection.connection.driver_connection
        names = [str(number) for number in range(len(columns))]
        for block in blocks:
            session.duckdb.register(_SOURCE, pa.table(list(map(_array, block)), names))
            self.execute(f"{self.inserting(table, columns)} SELECT * FROM {_SOURCE}{tail}")
            session.duckdb.unregister(_SOURCE)

    def finish(self) -> None:
        super().finish()
        written = {column.name for column in self.columns if column.kind == "integer"}
        for each in self._catalog("duckdb_columns", "AND regexp_full_match(column_default, 'nextval[(][^()]*[)]')"):
            if each.column_name in written:  # The sequence goes on above the ids that were loaded.
                highest = f"(SELECT max({self.quote(each.column_name)}) FROM {self.quoted})"
                sequence = each.column_default.removeprefix("nextval(").removesuffix(")")
                self.execute(f"SELECT setval({sequence}, greatest({highest}, {each.column_default}))").all()

    def same(self, column: TableColumn, old: str, new: str) -> str:
        cast = "encode" if column.kind == "text" else ""  # As bytes, which have no collation.
        return f"{cast}({old}) IS NOT DISTINCT FROM {cast}({new})"

    def _catalog(self, function: str, rest: str) -> Sequence[Any]:
        query = f"SELECT * FROM {function}() WHERE {NAMED_TABLE} {rest}"
        return self.connection.exec_driver_sql(query, (self.schema, self.name)).all()


def _described(name: str, declared: str) -> TableColumn:
    if decimal := re.fullmatch(r"DECIMAL\(\d+, ?(\d+)\)", declared):
        return TableColumn(name, "decimal", int(decimal[1]))
    if re.fullmatch(r"U?(TINYINT|SMALLINT|INTEGER|BIGINT|HUGEINT)", declared):
        return TableColumn(name, "integer")
    return TableColumn(name, *_KINDS.get(declared, ("other", None)))


def _array(values: Sequence[Any]) -> Any:
    """Values go as text, which DuckDB casts to any type without the detour through a float."""
    if set(map(type, values)) <= {str, bytes, type(None)}:
        return pa.array(values)
    return pa.array([value if value is None else to_text(value) for value in values])
