"""Splits and converts the rows of a CSV file with Arrow, wherever that is certain to give what Python gives.

Python stays the judge of all else. It sees only the rows that may be no records, and each distinct cell once.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from airflow_batch.formats.csv_dialect import Dialect
from airflow_batch.formats.findings import POINT
from airflow_batch.formats.options import TEMPORAL, ReadOptions
from airflow_batch.formats.table import Problems, TableReader
from airflow_batch.lists import arrays
from airflow_batch.lists.batches import ColumnBatch

_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))
"""What `str.strip` takes away."""
_DIGITS = b"-0123456789"
_SHORT_NUMBER = 16
"""A float holds all the digits of a number with a point and so many characters."""
_TELLING_CELLS = 32
_TIMESTAMP = r"^\d{4}-\d\d-\d\d[T ](?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,6})?(?:Z|\+00:00)?$"


def parsed(text: str, dialect: Dialect, width: int) -> Any:
    """The cells of whole rows as a record batch of strings, or None unless each row is well-formed and has `width`."""
    if dialect.spaced or not " " <= dialect.delimiter.replace("\t", " ") <= "~" or text.startswith("\ufeff"):
        return None
    data, names = text.encode(), _names(width)
    if dialect.quoting and b'"' in data and not _is_well_quoted(data, dialect.delimiter):
        return None
    try:
        table = csv.read_csv(
            pa.py_buffer(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quoting and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return concatenated(table.to_batches())


def _is_well_quoted(data: bytes, delimiter: str) -> bool:
    """Arrow lets a cell go on after its closing quote, which is a malformed row here."""
    mark = re.escape(delimiter)
    cell = rf'(?:"(?:[^"]|"")*"|[^"{mark}\r\n][^{mark}\r\n]*|)'
    return arrays.every(pc.match_substring_regex(pa.array([data], pa.binary()), rf"\A(?:{cell}[{mark}\r\n])*\z"))


def of_lists(columns: Sequence[Sequence[str]]) -> Any:
    return pa.record_batch([pa.array(column, pa.string()) for column in columns], _names(len(columns)))


def concatenated(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else pa.concat_batches(parts)


def _names(width: int) -> list[str]:
    return list(map(str, range(width)))


def screen(table: TableReader, cells: Any, problems: Problems) -> None:
    """`TableReader.screen`, for the few rows at which it need look."""
    columns = cells.columns
    doubtful = _is_blank(columns[0])
    for column in columns[1:]:
        if not arrays.some(doubtful):
            break
        doubtful = pc.and_(doubtful, _is_blank(column))
    doubtful = pc.or_(doubtful, pc.is_in(columns[0], pa.array(table.suspects, pa.string())))
    for column in (column for column, name in zip(columns, table.names, strict=True) if name is None):
        doubtful = pc.or_(doubtful, pc.invert(_is_blank(column)))
    if arrays.some(doubtful):
        found: Problems = {}
        table.screen([column.to_pylist() for column in cells.filter(doubtful).columns], found)
        rows = pc.indices_nonzero(doubtful).to_pylist()
        for index, why in found.items():
            problems.setdefault(rows[index], why)


def _is_blank(column: Any) -> Any:
    return pc.equal(_stripped(column), arrays.text(""))


def _stripped(column: Any) -> Any:
    return pc.utf8_trim(column, _SPACES)


def converted(table: TableReader, cells: Any, problems: Problems, options: ReadOptions) -> ColumnBatch:
    """The records, less the rows that have a problem. A row with a bad cell is added to those."""
    columns = {
        name: _converted(table, column, name, problems, options)
        for column, name in zip(cells.columns, table.names, strict=True)
        if name is not None
    }
    batch = ColumnBatch.of(list(columns), list(columns.values()))
    if not problems:
        return batch
    return batch.filter(pc.invert(pc.is_in(pa.arange(0, len(batch)), pa.array(problems, pa.int64()))))


def _converted(table: TableReader, column: Any, name: str, problems: Problems, options: ReadOptions) -> Any:
    cells = table.cells.get(name)
    if cells is None:
        return _with_nulls(column, _stripped(column), table.null_values) if table.null_values else column
    if cells.kind == "string":
        return _with_nulls(stripped := _stripped(column), stripped, table.null_values | {""})
    texts, values = _with_nulls(column, column, table.null_values | {""}), None

    def show_first_cells() -> None:
        """They tell `cells` the column's decimal mark, or whether its times have a zone."""
        table.convert(texts.drop_null()[:_TELLING_CELLS].to_pylist(), name, {}, is_text=True)

    if cells.kind in ("integer", "number"):
        values = _integers(texts)
    if values is None and cells.kind == "number" and options.decimal != ",":
        show_first_cells()
        # Until a cell has shown that the point is the decimal mark, each one must be looked at for that.
        if options.decimal or (POINT in cells.conventions and (table.trusts_point or _lacks_groups(texts))):
            values = _numbers(texts)
    elif cells.kind in TEMPORAL and not options.date_format and (values := _timestamps(texts)) is not None:
        show_first_cells()
    return _by_python(table, column, name, problems) if values is None else values


def _with_nulls(column: Any, compared: Any, nulls: frozenset[str]) -> Any:
    is_null = pc.is_in(compared, pa.array(nulls, pa.string())) if nulls != {""} else pc.equal(compared, arrays.text(""))
    return pc.if_else(is_null, pa.scalar(None, pa.string()), column) if arrays.some(is_null) else column


def _integers(texts: Any) -> Any:
    """None unless each is made of digits, with or without a minus. Arrow would also take 0x10."""
    if not arrays.content(texts).translate(None, _DIGITS):
        with suppress(pa.ArrowInvalid):
            return texts.cast(pa.int64())
    return None


def _lacks_groups(texts: Any) -> bool:
    return not arrays.some(pc.match_substring_regex(texts, r"\.[0-9]{3}$"))


def _numbers(texts: Any) -> Any:
    """None unless each is plainly spelt, and a float holds all its digits."""
    points = arrays.content(texts).translate(None, _DIGITS)
    if points.strip(b".") or arrays.some(pc.ends_with(texts, ".")):
        return None
    try:
        floats = texts.cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    is_long = pc.greater(pc.binary_length(texts), pa.scalar(_SHORT_NUMBER, pa.int32()))
    if arrays.some(is_long) and not floats.filter(is_long).cast(pa.string()).equals(texts.filter(is_long)):
        return None
    if not arrays.is_spelt_as_in_python(floats):
        return None
    if len(points) == len(texts) - texts.null_count:
        return floats
    # A number without a point is an integer, which an array of floats could not tell.
    integers = floats.cast(pa.int64(), safe=False).cast(pa.string())
    return pc.if_else(pc.match_substring(texts, "."), arrays.texts_of(floats), integers).view(arrays.JSON)


def _timestamps(texts: Any) -> Any:
    """None unless all are times in plain ISO 8601, and either all or none are marked as UTC. They rarely repeat."""
    content = arrays.content(texts)
    if b":" in content and arrays.every(pc.match_substring_regex(texts, _TIMESTAMP)):
        with suppress(pa.ArrowInvalid):
            return arrays.plain(texts.cast(pa.timestamp("us", "UTC" if b"Z" in content or b"+" in content else None)))
    return None


def _by_python(table: TableReader, column: Any, name: str, problems: Problems) -> Any:
    """Distinct cells keep the order of their first appearance, so the same ones show the column's conventions."""
    coded = column.dictionary_encode()
    bad: Problems = {}
    values = table.convert(coded.dictionary.to_pylist(), name, bad, is_text=True)
    if bad:
        rows = pc.indices_nonzero(pc.is_in(coded.indices, pa.array(bad, coded.indices.type)))
        for row, code in zip(rows.to_pylist(), coded.indices.take(rows).to_pylist(), strict=True):
            problems.setdefault(row, bad[code])
    return arrays.array_of(values).take(coded.indices)
