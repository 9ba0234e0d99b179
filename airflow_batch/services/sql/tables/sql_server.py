"""A SQL Server table."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date, datetime
from fractions import Fraction
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import mssql
from sqlalchemy.types import TypeEngine

from airflow_batch.services.sql.tables.fitting import TableColumn
from airflow_batch.services.sql.tables.merging import MergingTable
from airflow_batch.services.sql.tables.staging import Staging
from airflow_batch.services.sql.tables.table import INFERRED, KEY_LENGTH, Binders
from airflow_batch.values import as_decimal


class SqlServerTable(MergingTable):
    ignores_case = True
    types: ClassVar[Mapping[str | None, str]] = {
        "time": "TIME(6)",
        "date": "DATE",
        "timestamp": "DATETIME2(6)",
        "timestamptz": "DATETIMEOFFSET(6)",
        "binary": "VARBINARY(MAX)",
    }
    widened_type = "DECIMAL(38, 18)"
    binders: ClassVar[Binders] = {
        # Times go as text, since the drivers drop an offset, or all but the milliseconds.
        "decimal": as_decimal,
        "timestamp": lambda text: _spelled(datetime.fromisoformat(text)),
        "timestamptz": lambda text: _spelled(datetime.fromisoformat(text)),
    }
    adding_a_column = "ADD"
    merge_end = ";"

    def reflected(self, found: Mapping[str, Any]) -> TableColumn:
        return replace(super().reflected(found), is_identity="identity" in found)

    def described(self, name: str, stored: TypeEngine[Any]) -> TableColumn:
        if isinstance(stored, mssql.TIMESTAMP):  # This is a row version, and no time.
            return TableColumn(name, "binary", is_generated=True)
        if isinstance(stored, mssql.DATETIME | mssql.SMALLDATETIME):
            tick = Fraction(1, 300) if isinstance(stored, mssql.DATETIME) else Fraction(60)
            return TableColumn(name, "timestamp", tick=tick)
        if isinstance(stored, mssql.DATETIME2 | mssql.DATETIMEOFFSET | mssql.TIME):
            column = super().described(name, stored)
            kind = "timestamptz" if isinstance(stored, mssql.DATETIMEOFFSET) else column.kind
            return TableColumn(name, kind, self._digits(name))
        if isinstance(stored, mssql.MONEY | mssql.SMALLMONEY):
            return TableColumn(name, "decimal", 4)
        return TableColumn(name, "single") if isinstance(stored, sa.REAL) else super().described(name, stored)

    def text_type(self, *, is_key: bool) -> str:
        # Under the default collation, "a" and "A" would be one key.
        return f"NVARCHAR({KEY_LENGTH}) COLLATE Latin1_General_100_BIN2" if is_key else "NVARCHAR(MAX)"

    def mark(self, name: str) -> None:
        column = sa.Column(name, sa.BigInteger, comment=INFERRED)
        sa.Table(self.name, sa.MetaData(), column, schema=self.schema)
        self.connection.execute(sa.schema.SetColumnComment(column))

    def widen(self, column: TableColumn) -> None:
        change = f"{self.quote(column.name)} {self.widened_type} {'NOT NULL' if column.is_required else 'NULL'}"
        self.execute(f"ALTER TABLE {self.quoted} ALTER COLUMN {change}")

    def prepare(self, columns: list[TableColumn], key: list[TableColumn]) -> None:
        super().prepare(columns, key)
        self._allow_ids("ON")

    def finish(self) -> None:
        super().finish()
        self._allow_ids("OFF")

    def create_staging(self, name: str, staging: Staging) -> str:
        # The union keeps a column from taking IDENTITY along.
        self.execute(f"SELECT * INTO #{name} FROM ({staging.model} UNION ALL {staging.model}) model")
        return f"#{name}"

    def same(self, column: TableColumn, old: str, new: str) -> str:
        if column.kind in ("text", "other"):  # As bytes, since a comparison of texts passes over trailing spaces.
            old, new = (f"CAST(CAST({each} AS NVARCHAR(MAX)) AS VARBINARY(MAX))" for each in (old, new))
        return super().same(column, old, new)

    def time_literal(self, column: TableColumn, moment: date) -> str:
        return f"'{_spelled(moment)}'" if isinstance(moment, datetime) else super().time_literal(column, moment)

    def parameter(self, column: TableColumn, name: str) -> str:
        """A null is bound as text, which SQL Server does not convert to bytes unasked."""
        return f"CAST(:{name} AS VARBINARY(MAX))" if column.kind == "binary" else f":{name}"

    def _allow_ids(self, state: str) -> None:
        """The server itself moves the identity past the ids that are inserted."""
        if any(column.is_identity for column in self.columns):
            self.execute(f"SET IDENTITY_INSERT {self.quoted} {state}")

    def _digits(self, name: str) -> int | None:
        """A column's digits after the second, which SQLAlchemy does not read."""
        query = sa.text("SELECT scale FROM sys.columns WHERE object_id = OBJECT_ID(:table) AND name = :name")
        digits: int | None = self.connection.scalar(query, {"table": self.quoted, "name": name})
        return digits


def _spelled(moment: datetime) -> str:
    """DATETIME refuses a text with more than three digits after the second, even if they are zeros."""
    return moment.isoformat(timespec="microseconds" if moment.microsecond % 1000 else "milliseconds")
