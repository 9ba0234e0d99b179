"""Writes CSV and TSV, in which text stays text when a spreadsheet opens it."""

import logging
import re
from collections.abc import Sequence
from typing import Any, BinaryIO

from msgspec import Raw
from msgspec.structs import astuple

from airflow_batch.formats.options import WriteOptions
from airflow_batch.formats.records import column_blocks, columns_in, rows_in, table_parts, write_in_one_pass
from airflow_batch.formats.records import settled_table as settled
from airflow_batch.lists.parts import Part, side_by_side
from airflow_batch.lists.stored import StoredList
from airflow_batch.values import NUMBERS, decode, encode, encode_lines, to_text

__all__ = ["settled", "write"]

log = logging.getLogger(__name__)

# A sign before nothing but digits and their punctuation makes a number or a phone number.
_FORMULA = re.compile(r"[=@\t\r]|[-+](?![\d ().,/-]*\Z|[\d.]+[eE][-+]?\d+\Z)")
_MAY_HOLD_A_FORMULA = re.compile(r"\n[-+=@\t\r]")
_NOT_TEXT = {*NUMBERS, bool, type(None)}
_NOT_STRUCTURE = bytes(set(range(256)) - set(b",[]{\\\n"))


def write(data: Any, stream: BinaryIO, options: WriteOptions) -> int:
    return write_in_one_pass(data, stream, options, settled, _write)


def _write(data: Any, stream: BinaryIO, options: WriteOptions) -> int:
    if not (columns := options.columns):
        return 0
    names, speller, count = tuple(columns), _Speller(options), 0
    stream.write(speller.rows([[name] for name in names]))
    if isinstance(data, StoredList) and not any(columns.values()):

        def spelt(part: Part) -> tuple[bytes, int]:
            if not isinstance(part, bytes):
                return speller.rows_from_arrays(list(map(part.column, names))), len(part)
            if rows := rows_in(part, names, (Raw,) * len(names), options.has_every_key):
                return speller.rows_from_json(list(map(astuple, rows))), len(rows)
            return speller.rows(columns_in(part, names, options.has_every_key, count)), part.count(b"\n")

        for text, length in side_by_side(spelt, table_parts(data, names, options.has_every_key)):
            stream.write(text)
            count += length
    else:
        for block in column_blocks(data, columns, options.has_every_key):
            stream.write(speller.rows(block))
            count += len(block[0])
    if escaped := sum(speller.escaped):
        log.info("Cells that a spreadsheet would run as formulas, and that got a leading ': %s", f"{escaped:,}")
    return count


class _Speller:
    """Spells rows a column at a time, which is several times faster than the `csv` module."""

    def __init__(self, options: WriteOptions) -> None:
        self._separator = "\t" if options.format == "tsv" else ","
        self._specials = (self._separator, '"', "\r", "\n")
        self._needs_quotes = re.compile(f"[{''.join(self._specials)}]").search
        self._escapes_formulas = options.escape_formulas
        self.escaped: list[int] = []
        """How many cells of each block got a quote. Several threads may add to it."""

    def rows(self, columns: Sequence[list[Any]]) -> bytes:
        return self._joined(list(map(self._cells, columns)))

    def rows_from_json(self, rows: list[tuple[Any, ...]]) -> bytes:
        """Rows from the JSON of each value. A column of numbers is written as they are spelt there."""
        arrays = encode_lines(rows)
        if self._are_plain(arrays, len(rows[0]), len(rows)):
            # A row such as [1,"a",null] then only has to lose its brackets, its quotes and its null.
            if b"null" in arrays:
                arrays = arrays.replace(b"[null", b"[").replace(b",null", b",")
            if b"[" + b"," * (len(rows[0]) - 1) + b"]" not in (bare := arrays.translate(None, b'"')):
                separators = bytes.maketrans(b",]", f"{self._separator}\r".encode())
                return bare.translate(separators, b"[")
        return self._joined([self._cells_of_json(encode(column)) for column in zip(*rows, strict=True)])

    def rows_from_arrays(self, columns: list[Any]) -> bytes:
        """Rows from plain Arrow arrays, spelt as `rows_from_json` would spell them."""
        import pyarrow.compute as pc

        from airflow_batch.lists import arrays

        *cells, last = (self._cells_of_array(column).fill_null("") for column in columns)
        rows = pc.binary_join_element_wise(*cells, arrays.joined(last, "\r\n"), self._separator)
        empty = self._separator * len(cells) + "\r\n"
        return arrays.content(
            pc.if_else(flags, f'""{empty}', rows) if arrays.some(flags := pc.equal(rows, empty)) else rows
        )

    def _cells_of_array(self, column: Any) -> Any:
        import pyarrow as pa
        import pyarrow.compute as pc

        from airflow_batch.lists import arrays

        if column.type == arrays.JSON:
            return pa.array(self._cells_of_json(arrays.json_array(column)), pa.string())
        if column.type != pa.string():
            return arrays.texts_of(column)
        content = arrays.content(column)
        has_signs = self._escapes_formulas and any(sign in content for sign in b"-+=@\t\r")
        if has_signs and arrays.some(pc.match_substring_regex(column, r"^[-+=@\t\r]")):
            return pa.array(self._cells(column.to_pylist()), pa.string())
        if any(special.encode() in content for special in self._specials):
            quoted = arrays.joined('"', pc.replace_substring(column, '"', '""'), '"')
            return pc.if_else(pc.match_substring_regex(column, f"[{''.join(self._specials)}]"), quoted, column)
        return column

    def _cells_of_json(self, json: bytes) -> list[str]:
        is_nested_or_text = b'"' in json or b"{" in json or json.rfind(b"[") > 0
        return self._cells(decode(json)) if is_nested_or_text else _unquoted_cells(json)

    def _are_plain(self, arrays: bytes, width: int, count: int) -> bool:
        """Whether no value is nested, or has an escape, a comma or a bracket, or may be a formula."""
        if arrays.translate(None, _NOT_STRUCTURE) != (b"[" + b"," * (width - 1) + b"]\n") * count:
            return False
        return not (self._escapes_formulas and _may_hold_a_formula(arrays))

    def _cells(self, values: list[Any]) -> list[str]:
        kinds = set(map(type, values))
        if kinds <= _NOT_TEXT:
            return _unquoted_cells(encode(values))
        if kinds != {str}:
            values = ["" if value is None else to_text(value) for value in values]
        if self._escapes_formulas and _MAY_HOLD_A_FORMULA.search("\n".join(["", *values])):
            self.escaped.append(sum(1 for value in values if _FORMULA.match(value)))
            values = [f"'{value}" if _FORMULA.match(value) else value for value in values]
        if any(map("".join(values).__contains__, self._specials)):
            needs_quotes = self._needs_quotes
            return ['"' + value.replace('"', '""') + '"' if needs_quotes(value) else value for value in values]
        return values

    def _joined(self, columns: list[list[str]]) -> bytes:
        rows = list(map(self._separator.join, zip(*columns, strict=True)))
        # The quotes tell a record of nulls from the empty rows that spreadsheets leave, which readers skip.
        if (empty := self._separator * (len(columns) - 1)) in rows:
            rows = [f'""{row}' if row == empty else row for row in rows]
        return "\r\n".join([*rows, ""]).encode()


def _may_hold_a_formula(json: bytes) -> bool:
    # The search for one byte is far quicker than that for a pair that starts with a quote.
    return any(sign in json and b'"' + sign in json for sign in (b"=", b"@", b"+", b"-"))


def _unquoted_cells(json_array: bytes) -> list[str]:
    """The cells of numbers, booleans and nulls."""
    return json_array[1:-1].replace(b"null", b"").decode().split(",")
