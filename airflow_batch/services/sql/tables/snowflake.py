"""A Snowflake table."""

from collections.abc import Mapping
from typing import Any, ClassVar

from sqlalchemy.types import TypeEngine

from airflow_batch.services.sql.tables.fitting import Kind, TableColumn
from airflow_batch.services.sql.tables.merging import MergingTable
from airflow_batch.services.sql.tables.staging import Staging
from airflow_batch.services.sql.tables.table import Binders
from airflow_batch.values import as_decimal

_TIMES: dict[str, Kind] = {"TIMESTAMP_NTZ": "timestamp", "TIMESTAMP_LTZ": "timestamptz", "TIMESTAMP_TZ": "timestamptz"}


class SnowflakeTable(MergingTable):
    """Its driver turns `executemany` into one statement, and refuses any INSERT there that has no plain VALUES.

    A column's scale cannot be changed here, so none is widened.
    """

    types: ClassVar[Mapping[str | None, str]] = {"timestamp": "TIMESTAMP_NTZ", "timestamptz": "TIMESTAMP_TZ"}
    binders: ClassVar[Binders] = {"decimal": as_decimal}

    def described(self, name: str, stored: TypeEngine[Any]) -> TableColumn:
        kind = _TIMES.get(type(stored).__name__)
        return TableColumn(name, kind) if kind else super().described(name, stored)

    def unique_keys(self) -> list[set[str]]:
        return []  # None is enforced.

    def text_type(self, *, is_key: bool) -> str:
        return "VARCHAR"

    def create_staging(self, name: str, staging: Staging) -> str:
        """It lies beside the table, since the session may have no schema of its own."""
        return super().create_staging(f"{self.quote(self.schema)}.{name}" if self.schema else name, staging)

    def drop_staging(self, staging: Staging) -> None:
        """That would commit. The table goes with the session."""
