"""An Oracle table."""

from collections.abc import Mapping
from datetime import UTC, date, datetime
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import oracle
from sqlalchemy.types import TypeEngine

from airflow_batch.services.sql.tables.data import TableError
from airflow_batch.services.sql.tables.fitting import TableColumn
from airflow_batch.services.sql.tables.merging import MergingTable
from airflow_batch.services.sql.tables.staging import NEW, Staging
from airflow_batch.services.sql.tables.table import KEY_LENGTH, Binders
from airflow_batch.values import as_decimal

_FORMAT = 'YYYY-MM-DD"T"HH24:MI:SS.FF6'
_LONGEST_TEXT, _MOST_PLACES = 4000, 127


def _spelled(text: str) -> str:
    return datetime.fromisoformat(text).isoformat(timespec="microseconds")


def _spelled_with_offset(text: str) -> str:
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).isoformat(timespec="microseconds")


class OracleTable(MergingTable):
    types: ClassVar[Mapping[str | None, str]] = {
        "integer": "NUMBER",  # It holds decimals too, so it never needs widening.
        "number": "NUMBER",
        "boolean": "NUMBER(1)",
        "time": "VARCHAR2(15)",
        "timestamp": "TIMESTAMP(6)",
        "timestamptz": "TIMESTAMP(6) WITH TIME ZONE",
    }
    binders: ClassVar[Binders] = {
        # The driver binds a datetime as a DATE, which has neither a fraction nor a zone. So times go as text.
        "decimal": as_decimal,
        "timestamp": _spelled,
        "timestamptz": _spelled_with_offset,
    }
    adding_a_column = "ADD"

    @property
    def can_stage(self) -> bool:
        """Private temporary tables came with release 18, and hold no CLOB or BLOB."""
        has_lobs = any(column.kind in ("text", "binary") and column.limit is None for column in self.columns)
        return not has_lobs and (self.connection.dialect.server_version_info or (18,)) >= (18,)

    def described(self, name: str, stored: TypeEngine[Any]) -> TableColumn:
        if isinstance(stored, oracle.DATE):  # It has a time of day, in whole seconds.
            return TableColumn(name, "timestamp", 0)
        if isinstance(stored, sa.TIMESTAMP):
            has_zone = stored.timezone or getattr(stored, "local_timezone", False)
            return TableColumn(name, "timestamptz" if has_zone else "timestamp", self._digits(name))
        if isinstance(stored, oracle.NUMBER):  # To SQLAlchemy it is also an integer.
            return TableColumn(name, "decimal", _MOST_PLACES if stored.scale is None else stored.scale)
        if isinstance(stored, oracle.BINARY_FLOAT):
            return TableColumn(name, "single")
        return (
            TableColumn(name, "binary", stored.length)
            if isinstance(stored, oracle.RAW)
            else super().described(name, stored)
        )

    def text_type(self, *, is_key: bool) -> str:
        """A private temporary table can hold no CLOB."""
        return f"VARCHAR2({KEY_LENGTH if is_key else _LONGEST_TEXT} CHAR)"

    def parameter(self, column: TableColumn, name: str) -> str:
        # SQLAlchemy would take the colons of the format for parameters.
        return _converting(column, f":{name}", _FORMAT.replace(":", "\\:"), "TZH\\:TZM")

    def time_literal(self, column: TableColumn, moment: date) -> str:
        if not isinstance(moment, datetime):
            return super().time_literal(column, moment)
        return _converting(column, f"'{moment.isoformat(timespec='microseconds')}'", _FORMAT, "TZH:TZM")

    def create_staging(self, name: str, staging: Staging) -> str:
        """This kind of table alone is made without a commit, and it goes with the transaction."""
        if not self.can_stage:
            raise TableError("On Oracle, `delete_missing` and scd2 need release 18, and cannot write a CLOB or a BLOB.")
        self.execute(f"CREATE PRIVATE TEMPORARY TABLE ora$ptt_{name} ON COMMIT DROP DEFINITION AS {staging.model}")
        return f"ora$ptt_{name}"

    def drop_staging(self, staging: Staging) -> None:
        pass

    def update_staged(self, rows: str, assignments: Mapping[TableColumn, str], condition: str) -> None:
        staged = f"SELECT 1 FROM {rows} {NEW} WHERE {self.same_key()} AND {condition}"
        self.execute(f"UPDATE {self.quoted} SET {self.assigning(assignments)} WHERE EXISTS ({staged})")

    def _digits(self, name: str) -> int | None:
        """A column's digits after the second, which SQLAlchemy does not read."""
        query = (
            "SELECT data_scale FROM all_tab_columns WHERE table_name = :table_name AND column_name = :column_name "
            "AND owner = coalesce(:owner, sys_context('USERENV', 'CURRENT_SCHEMA'))"
        )
        place = {"owner": self.schema, "table_name": self.name, "column_name": name}
        digits: int | None = self.connection.scalar(sa.text(query), place)
        return digits


def _converting(column: TableColumn, text: str, time_format: str, offset_format: str) -> str:
    if column.kind == "timestamptz":
        return f"TO_TIMESTAMP_TZ({text}, '{time_format}{offset_format}')"
    return f"TO_TIMESTAMP({text}, '{time_format}')" if column.kind == "timestamp" else text
