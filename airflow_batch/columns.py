"""The columns of a table, which a list knows if its source did."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

LogicalType = Literal[
    "string",
    "integer",
    "number",
    "decimal",
    "boolean",
    "date",
    "time",
    "timestamp",
    "timestamptz",
    "interval",
    "binary",
    "uuid",
    "json",
]


class Column(Struct, frozen=True, omit_defaults=True):
    """Records hold JSON values, in which a date is text. This says what the values stand for in their source."""

    type: LogicalType | None = None
    """None if the source does not tell, as for a cell of a workbook. A `number` may be whole or not."""
    precision: int | None = None
    """A decimal's number of digits, or a time's number of digits after the second."""
    scale: int | None = None
    """A decimal's number of digits after the point."""


Columns = Mapping[str, Column]
"""Every key that a record of the list may have, in order."""
