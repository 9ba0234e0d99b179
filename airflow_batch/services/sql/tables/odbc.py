"""A table that is known only through ODBC's catalog."""

from collections.abc import Mapping
from contextlib import closing
from datetime import date, datetime
from functools import cached_property
from typing import Any, ClassVar

from airflow_batch.services.sql.dialects.base import cursor_of
from airflow_batch.services.sql.dialects.odbc import catalog_columns
from airflow_batch.services.sql.tables.data import Profile
from airflow_batch.services.sql.tables.fitting import Kind, TableColumn
from airflow_batch.services.sql.tables.table import KEY_LENGTH, Binders, TargetTable
from airflow_batch.values import as_decimal

_KINDS: dict[int, Kind] = {  # By ODBC's numbers for types.
    **dict.fromkeys((1, 12, -1, -8, -9, -10), "text"),
    **dict.fromkeys((4, 5, -5, -6), "integer"),
    **dict.fromkeys((2, 3), "decimal"),
    **dict.fromkeys((6, 8), "double"),
    **dict.fromkeys((-2, -3, -4), "binary"),
    7: "single",
    -7: "boolean",
    91: "date",
    92: "time",
    93: "timestamp",
    -11: "uuid",
}
_KINDS_BY_NAME: dict[str, Kind] = {"bool": "boolean", "json": "json", "jsonb": "json", "timestamptz": "timestamptz"}
"""For the types that ODBC lacks, which drivers report as the nearest that it has."""
_LONG_TEXTS, _LONG_BINARY, _BIT, _TIMESTAMP = (-10, -1), -4, -7, 93


class OdbcTable(TargetTable):
    types: ClassVar[Mapping[str | None, str]] = {"number": "DOUBLE PRECISION", "timestamp": "TIMESTAMP(6)"}
    binders: ClassVar[Binders] = {
        # A time with a zone stays text, and so does a time of day, since pyodbc would drop the zone or the fraction.
        "decimal": as_decimal,
        "date": date.fromisoformat,
        "timestamp": datetime.fromisoformat,
    }

    def schema_names(self) -> list[str]:
        return [schema for schema, _ in self._tables if schema]

    def table_names(self) -> list[str]:
        return [name for schema, name in self._tables if self.schema in (None, schema)]

    def existing_columns(self) -> list[TableColumn] | None:
        return list(map(_described, catalog_columns(self.connection, self.name, self.schema))) or None

    def unique_keys(self) -> list[set[str]]:
        """ODBC does not say whether an index covers all rows, so only the primary key counts."""
        with closing(cursor_of(self.connection)) as cursor:
            key = {row[3] for row in cursor.primaryKeys(self.name, schema=self.schema)}
        return [key] if key else []

    def type_for(self, profile: Profile, key_columns: int) -> str:
        code = {"binary": _LONG_BINARY, "boolean": _BIT, "timestamptz": _TIMESTAMP}.get(profile.column.type or "")
        return (code and self._type_names.get(code)) or super().type_for(profile, key_columns)

    def text_type(self, *, is_key: bool) -> str:
        long = [self._type_names[code] for code in _LONG_TEXTS if code in self._type_names]
        return long[0] if long and not is_key else f"VARCHAR({KEY_LENGTH})"

    @cached_property
    def _tables(self) -> list[tuple[str | None, str]]:
        with closing(cursor_of(self.connection)) as cursor:
            return [(row[1], row[2]) for row in cursor.tables()]

    @cached_property
    def _type_names(self) -> dict[int, str]:
        """The database's name for each of ODBC's types. A driver lists the closest first."""
        with closing(cursor_of(self.connection)) as cursor:
            return {row[1]: row[0] for row in reversed(cursor.getTypeInfo().fetchall())}


def _described(row: Any) -> TableColumn:
    name, code, type_name, size, _, digits, _, is_nullable, _, default = row[3:13]
    kind = _KINDS_BY_NAME.get(type_name.lower()) or _KINDS.get(code, "other")
    # For a text without a limit, a driver reports the size of its own buffer.
    limit = (size if "char" in type_name.lower() and code not in _LONG_TEXTS else None) if kind == "text" else digits
    return TableColumn(name, kind, limit, is_required=not is_nullable and default is None)
