"""Reads the text of PostgreSQL's COPY into Arrow columns, which costs no Python for any value."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from airflow_batch.lists import arrays
from airflow_batch.lists.batches import ColumnBatch
from airflow_batch.services.sql.dialects import postgres_types as types

_TYPES = {
    **dict.fromkeys((*types.TEXTS, types.UUID), pa.string()),
    **dict.fromkeys(types.INTEGERS, pa.int64()),
    **dict.fromkeys(types.FLOATS, pa.float64()),
    types.BOOLEAN: pa.bool_(),
    types.DATE: pa.date32(),
    types.TIMESTAMP: pa.timestamp("us"),
}
_PARSING = pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False, ignore_empty_lines=False)
_ESCAPES = {r"\\": "\0", r"\t": "\t", r"\n": "\n", r"\r": "\r", r"\b": "\b", r"\f": "\f", r"\v": "\v", "\0": "\\"}
"""No text of PostgreSQL's has a NUL, so that can stand for a backslash while the other escapes are read."""
_BYTE_ORDER_MARK = "\ufeff".encode()


class BatchReader:
    def __init__(self, descriptions: Sequence[Any], *, is_in_utc: bool) -> None:
        """An Arrow column of instants is in UTC, and so serves only a session that spells them so too."""
        self._names = [description.name for description in descriptions]
        known = _TYPES | ({types.TIMESTAMPTZ: pa.timestamp("us", "UTC")} if is_in_utc else {})
        kinds = [
            _decimal(each) if each.type_code == types.NUMERIC else known.get(each.type_code) for each in descriptions
        ]
        self._converting = None
        if not any(kind is None for kind in kinds):
            self._converting = pyarrow.csv.ConvertOptions(
                column_types=dict(zip(self._names, kinds, strict=True)),
                null_values=[r"\N"],
                true_values=["t"],
                false_values=["f"],
                strings_can_be_null=True,
            )

    def read(self, rows: bytes) -> ColumnBatch | None:
        """None if some type or value needs Python, as an array or an infinite date does."""
        if self._converting is None or rows.startswith(_BYTE_ORDER_MARK):  # Arrow would drop that from the first text.
            return None
        reading = pyarrow.csv.ReadOptions(use_threads=False, column_names=self._names, block_size=len(rows) + 1)
        try:
            table = pyarrow.csv.read_csv(pa.py_buffer(rows), reading, _PARSING, self._converting)
        except pa.ArrowInvalid:
            return None
        columns = [_plain(column.chunk(0)) for column in table.combine_chunks().columns]
        return None if any(column is None for column in columns) else ColumnBatch.of(self._names, columns)


def _decimal(description: Any) -> Any:
    column = types.column_of(description)
    if column.precision and column.precision <= 38 and (column.scale or 0) <= 6:
        return pa.decimal128(column.precision, column.scale)
    return arrays.JSON  # The server spells a number as JSON does.


def _plain(column: Any) -> Any:
    if column.type == arrays.JSON:
        return None if arrays.content(column).translate(None, b"-.0123456789") else column  # NaN, or infinity.
    if column.type != pa.string():
        return arrays.plain(column)
    if b"\\" in arrays.content(column):
        for escape, character in _ESCAPES.items():
            column = pc.replace_substring(column, escape, character)
    return column
