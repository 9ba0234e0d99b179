"""Turns a table's rows into records, a column at a time."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import msgspec

from airflow_batch.columns import Column, Columns
from airflow_batch.formats import findings
from airflow_batch.formats.cells import CellError, Cells
from airflow_batch.formats.chunk import Chunk, Malformed
from airflow_batch.formats.foreign import to_json
from airflow_batch.formats.headers import AMOUNT, Names, are_field_names
from airflow_batch.formats.options import ReadOptions, declared_column
from airflow_batch.values import NotJSONError, encode_lines

Problems = dict[int, str | None]
"""The rows to leave out, by index: why each is malformed, or None if it is merely blank."""
Place = Callable[[int], tuple[str, int]]
"""A row's text and line, by its index. It is asked only about malformed rows."""

_TOTALS = {
    spelling + colon
    for word in ("total", "totals", "subtotal", "grand total")
    for spelling in (word, word.upper(), word.title(), word.capitalize())
    for colon in ("", ":")
}


class TableReader:
    def __init__(self, path: str, names: Names, options: ReadOptions, trusts_point: bool = True) -> None:
        self._path, self.names, self.trusts_point = path, names, trusts_point
        self.cells: dict[str | None, Cells] = {
            name: Cells(kind, options.decimal, options.date_format, trusts_point)
            for name, kind in (options.columns or {}).items()
            if name in names
        }
        self.null_values = frozenset(map(str.strip, options.null_values or ()))
        self._record = _record_maker(*(name for name in names if name is not None))
        self.suspects = {
            spelling
            for name in filter(None, names[:1])
            for spelling in (name, f"\ufeff{name}", name.lower(), name.upper(), name.title())
        } | _TOTALS
        """The first cells of the rows that may repeat the header or hold totals."""

    def screen(self, columns: Sequence[Sequence[str]], problems: Problems) -> None:
        """Notes the rows of a CSV file or a sheet that are no records: blank ones, more headers, totals."""
        if not any(all(map(str.strip, column)) for column in columns):
            for index, text in enumerate(map("".join, zip(*columns, strict=True))):
                if not text.strip():
                    problems.setdefault(index, None)
        if not self.suspects.isdisjoint(columns[0]):
            for index, first in enumerate(columns[0]):
                if first in self.suspects and (problem := self._intruder([column[index] for column in columns])):
                    problems.setdefault(index, problem)
        for position, name in enumerate(self.names):
            if name is None and any(columns[position]):
                for index in (index for index, cell in enumerate(columns[position]) if cell.strip()):
                    problems.setdefault(index, f"Column {position + 1} has a value, but no name in the header.")

    def _intruder(self, row: list[str]) -> str | None:
        named = [(cell, name) for cell, name in zip(row, self.names, strict=True) if name]
        if len(named) > 1 and all(cell.strip("\ufeff ").lower() == name.lower() for cell, name in named):
            return "The row repeats the header."
        others = list(zip(map(str.strip, row[1:]), map(self.cells.get, self.names[1:]), strict=True))
        labels = [
            cell
            for cell, cells in others
            if not (cells.kind in ("integer", "number") if cells else AMOUNT.fullmatch(cell))
        ]
        if row[0] in _TOTALS and 0 < len(labels) < len(others) and not any(labels):
            return "The row holds totals, which would be counted twice if it were a record."
        return None

    def chunk(self, columns: Sequence[Sequence[Any]], problems: Problems, place: Place, *, is_text: bool) -> Chunk:
        """`is_text` says that every cell is a string, which allows a much faster way."""
        converted = [
            self.convert(column, name, problems, is_text=is_text)
            for column, name in zip(columns, self.names, strict=True)
            if name is not None
        ]
        records = list(map(self._record, *converted))
        if problems:
            records = [record for index, record in enumerate(records) if index not in problems]
        return Chunk(len(records), lines=encode_lines(records), malformed=self.malformed(problems, place))

    def malformed(self, problems: Problems, place: Place) -> list[Malformed]:
        malformed, blanks = [], 0
        for index, problem in sorted(problems.items()):
            if problem is None:
                blanks += 1
            else:
                text, line = place(index)
                malformed.append(Malformed(index - blanks, text, problem, self._path, line))
        return malformed

    def convert(self, column: Sequence[Any], name: str, problems: Problems, *, is_text: bool) -> Sequence[Any]:
        """The JSON values of a column's cells. A row with a bad cell is added to the `problems`."""
        cells = self.cells.get(name)
        if nulls := self.null_values:
            null = "" if cells else None
            column = [null if type(cell) is str and cell.strip() in nulls else cell for cell in column]
        if is_text:
            with suppress(CellError):
                return cells.convert_all(column) if cells else column
        elif not cells and _is_json(column):
            return column
        convert = cells.convert if cells else to_json
        values = [None] * len(column)
        for index, cell in enumerate(column):
            try:
                values[index] = convert(cell)
            except (CellError, NotJSONError) as error:
                problems.setdefault(index, f"Column {name!r}: {error}.")
        return values

    def summary(self, stored: Column | Columns, is_whole_file: bool = True) -> Chunk:
        """The last chunk of a piece, with its findings.

        `stored` is the type of all the undeclared columns, or else of each column whose cells were not converted.
        """
        found: dict[str, Any] = {}
        columns, tentative = {}, set()
        for name in (name for name in self.names if name is not None):
            cells = self.cells.get(name)
            if not isinstance(stored, Column) and name in stored:
                columns[name] = stored[name]
                if stored[name].type is None:  # Such as a column that holds only nulls in this one file.
                    tentative.add(name)
            elif cells:
                found |= findings.of_conventions(self._path, name, cells.conventions, is_whole_file)
                columns[name] = cells.column or declared_column(cells.kind)
                if not cells.column:
                    tentative.add(name)
            elif isinstance(stored, Column):
                columns[name] = stored
        return Chunk(0, b"", findings={**found, **findings.of_columns(columns, tentative)})


def _is_json(column: Sequence[Any]) -> bool:
    kinds = set(map(type, column)) - {type(None)}
    return kinds <= {str, int, bool} or (kinds <= {int, float} and math.isfinite(sum(filter(None, column))))


@lru_cache(maxsize=16)  # To define a struct takes longer than to read a small file.
def _record_maker(*names: str) -> Callable[..., Any]:
    """What makes a record of a row's values. A struct is several times faster to build and encode than a dict."""
    if not are_field_names(names):
        return partial(_as_dict, names)
    fields = {f"field_{index}": name for index, name in enumerate(names)}
    return msgspec.defstruct("Row", list(fields), rename=fields, gc=False)


def _as_dict(names: Sequence[str], *values: Any) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))
