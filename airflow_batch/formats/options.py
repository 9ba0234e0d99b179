"""What a stage says about how its files are to be read or written."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from airflow_batch.columns import Column

FormatName = Literal["json", "jsonl", "csv", "tsv", "parquet", "xlsx"]
"""The formats that can be both read and written."""
ReadFormatName = Literal[FormatName, "lines", "xml"]
ColumnType = Literal["string", "integer", "number", "boolean", "date", "datetime"]
TEMPORAL = ("date", "datetime")
"""The declared types whose columns take their exact type from their values: days, or times with or without a zone."""

Part = dict[str, Any]
"""JSON with which a format's `plan` tells its `read` what piece of a file to read."""


def declared_column(kind: ColumnType) -> Column:
    """The type of a declared column, before any of its values is seen."""
    return Column("timestamp" if kind == "datetime" else kind)


@dataclass(frozen=True)
class ReadOptions:
    format: ReadFormatName | None = None
    encoding: str = "utf-8"
    states_encoding: bool = False
    """The stage gives `encoding`, which then overrules what an XML document declares."""
    pointer: str | None = None
    lists: Collection[str] | None = None
    columns: Mapping[str, ColumnType] | None = None
    header: bool | None = None
    null_values: Collection[str] | None = None
    delimiter: str | None = None
    quoting: bool | None = None
    decimal: str | None = None
    date_format: str | None = None
    sheet: str | None = None
    supplied: Collection[str] = ()
    """The columns that come from the file's path, and that the file itself therefore need not have."""

    @property
    def required(self) -> list[str]:
        """The declared columns that the file must have."""
        return [name for name in self.columns or () if name not in self.supplied]


@dataclass(frozen=True)
class WriteOptions:
    format: FormatName
    columns: Mapping[str, ColumnType | None] | None = None
    escape_formulas: bool = True
    is_settled: bool = False
    """The columns have been found in the data, or checked against it, so a writer need not do that."""
    has_every_key: bool = False
    """The columns are not the user's selection. A record with another key does not fit them."""
    schema: Any = None
    """What a format has settled beyond the columns' names, such as their types in Parquet."""
