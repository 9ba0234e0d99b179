"""Reads Excel workbooks. A sheet is read whole, so its size is checked first."""

import io
import logging
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import python_calamine as calamine
from lxml import etree
from xlsxwriter.utility import xl_cell_to_rowcol, xl_col_to_name

from airflow_batch.columns import Column
from airflow_batch.errors import LimitError, did_you_mean
from airflow_batch.formats.chunk import Chunk
from airflow_batch.formats.files import File, FileError
from airflow_batch.formats.foreign import to_json
from airflow_batch.formats.headers import SAMPLE_ROWS, Names, best_header, find_header, is_blank
from airflow_batch.formats.options import Part, ReadOptions
from airflow_batch.formats.table import Problems, TableReader
from airflow_batch.formats.xlsx_markup import Markup, read_markup
from airflow_batch.settings import MB
from airflow_batch.values import to_text

log = logging.getLogger(__name__)

MAX_UNPACKED = 512 * MB
MAX_CELLS = 10_000_000
"""In the rectangle around a sheet's values, every cell of which takes memory."""
_DAMAGE = (calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, etree.XMLSyntaxError)
_UNCALCULATED = calamine.CellError(calamine.CellErrorType.Other, "=")
"""Stands for a formula whose result is not in the file."""
_CHUNK_CELLS = 4096
_DIMENSION = re.compile(rb'<dimension ref="[A-Z]+\d+:([A-Z]{1,2})([1-9]\d{0,6})"')
_FILLED_CELL = re.compile(rb"""<(?:\w+:)?c\s[^<>]*?\br\s*=\s*["']([A-Za-z]+)(\d{1,10})["'][^<>]*+(?<!/)>""")

_Row = tuple[int, list[Any]]
"""A row's number and its cells."""


def plan(file: File, options: ReadOptions) -> list[tuple[int, Part]]:
    return [(file.size, {})]


def read(file: File, options: ReadOptions, part: Part) -> Iterator[Chunk]:
    if not file.size:
        raise FileError(f"{file.path} is empty: it has 0 bytes, which a workbook cannot have.")
    try:
        content = _checked_content(file)
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        if (sheet := _choose_sheet(book, options, file.path)) is None:
            return
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            markup = read_markup(archive, sheet.name, wants_padding="string" in (options.columns or {}).values())
    except _DAMAGE as error:
        raise FileError(
            f"{file.path} is cut off, damaged or protected by a password, or is not xlsx: {error}"
        ) from None
    head = _head(sheet)
    skipped, names = find_header(_texts_of(head), options, file.path)
    names = _fitted(names, sheet, file.path)
    # A number that a sheet holds as text was typed by someone whose decimal mark is unknown.
    table = TableReader(file.path, names, options, trusts_point=False)
    are_strings = [(options.columns or {}).get(name or "") == "string" for name in names]
    rows = _as_shown(sheet, head[skipped - 1][0] if skipped else 0, markup, are_strings)
    while block := list(islice(rows, _CHUNK_CELLS // (len(names) + 1) + 1)):
        yield _chunk(block, table)
    yield table.summary(Column())


def _checked_content(file: File) -> bytes:
    too_large = LimitError(f"{file.path} unpacks to more than {MAX_UNPACKED // MB} MB. Save it as CSV.")
    if file.size > MAX_UNPACKED:
        raise too_large
    with file.open() as stream:
        content = stream.read()
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED:
            raise too_large
        for member in archive.infolist():
            if member.flag_bits & 1:
                raise zipfile.BadZipFile("it is encrypted")
            with archive.open(member) as xml:
                if not _keeps_to_its_dimension(xml):
                    xml.seek(0)
                    _check_extent(xml, file.path)
    return content


def _keeps_to_its_dimension(xml: Any) -> bool:
    """Whether a sheet states a size within the limit, and no cell lies far outside. That is quicker than measuring."""
    if not (stated := _DIMENSION.search(block := xml.read(MB))):
        return False
    width, digits = xl_cell_to_rowcol(f"{stated[1].decode()}1")[1] + 1, stated[2]
    # The rows are rounded up, as from 4123 to 4999, which a pattern can tell.
    if width * (int(digits[:1]) + 1) * 10 ** (len(digits) - 1) > MAX_CELLS:
        return False
    last, rest = stated[1], len(digits) - 1
    columns = b"[A-%b]" % last if len(last) == 1 else b"(?:[A-Z]|%b)" % b"|".join(_two_letters(width))
    rows = rb"(?:[1-%b]\d{%d}|\d{0,%d})" % (digits[:1], rest, rest)
    outside, tail = re.compile(rb"""r\s*=\s*["'](?!%b%b["'])[A-Za-z]+\d+["']""" % (columns, rows)), b""
    while block and not outside.search(tail + block):
        tail, block = block[-1024:], xml.read(MB)
    return not block


def _two_letters(width: int) -> Iterator[bytes]:
    return (xl_col_to_name(column).encode() for column in range(26, width))


def _check_extent(xml: Any, path: str) -> None:
    """The library would end the process on a sheet with two cells far apart, for want of memory."""
    corners: list[tuple[int, int]] = []
    tail = b""
    while block := xml.read(MB):
        if cells := _FILLED_CELL.findall(tail + block):
            letters, digits = (set(each) for each in zip(*cells, strict=True))
            rows = list(map(int, digits))
            columns = [
                xl_cell_to_rowcol(f"{each[:3].decode().upper()}1")[1] + 26**3 * len(each[3:]) for each in letters
            ]
            corners += [(min(rows), min(columns)), (max(rows), max(columns))]
            height, width = (max(axis) - min(axis) + 1 for axis in zip(*corners, strict=True))
            if height * width > MAX_CELLS:
                raise LimitError(
                    f"{path}: a sheet's values span {height:,} rows and {width:,} columns, and the limit is "
                    f"{MAX_CELLS:,} cells. Delete any stray cells, or save it as CSV."
                )
        tail = block[-1024:]


def _choose_sheet(book: calamine.CalamineWorkbook, options: ReadOptions, path: str) -> calamine.CalamineSheet | None:
    """The named sheet, or else the first visible one with the declared columns. None if there are only empty ones."""
    if options.sheet is None:
        names = [
            sheet.name
            for sheet in book.sheets_metadata
            if sheet.visible == calamine.SheetVisibleEnum.Visible and sheet.typ == calamine.SheetTypeEnum.WorkSheet
        ]
    elif not (names := [name for name in book.sheet_names if name.strip().lower() == options.sheet.strip().lower()]):
        raise FileError(f"{path} has no sheet {options.sheet!r}. {did_you_mean(options.sheet, book.sheet_names)}")
    closest: list[tuple[int, str]] = []
    for name in names:
        if head := _head(sheet := book.get_sheet_by_name(name, load_merged_cells=True)):
            _, missing = best_header(_texts_of(head), () if options.header is False else options.required)
            if not missing:
                if len(names) > 1:
                    log.info("Reading the sheet %r of %s. To read another, give sheet.", name, path)
                return sheet
            closest.append((len(missing), name))
    if closest:
        return book.get_sheet_by_name(min(closest, key=lambda found: found[0])[1], load_merged_cells=True)
    if options.required and options.header is not False:
        others = [name for name in book.sheet_names if name not in names]
        advice = f" To read another, give sheet: one of {', '.join(others)}." if others else ""
        subject = "every visible sheet" if options.sheet is None else f"the sheet {names[0]!r}"
        raise FileError(f"{path}: {subject} is empty, and has not even a header.{advice}")
    return None


def _rows(sheet: calamine.CalamineSheet) -> Iterator[_Row]:
    """The rows from the first of the sheet, each from the first column that has a value."""
    return iter(()) if sheet.start is None else enumerate(sheet.iter_rows(preserve_errors=True, empty_as_none=True), 1)


def _head(sheet: calamine.CalamineSheet) -> list[_Row]:
    return list(islice((row for row in _rows(sheet) if not is_blank(list(map(_text, row[1])))), SAMPLE_ROWS))


def _fitted(names: Names, sheet: calamine.CalamineSheet, path: str) -> Names:
    """Names that do not come from a header may be fewer or more than the sheet's columns."""
    if len(names) > sheet.width and sheet.start and sheet.start[1]:
        raise FileError(f"{path}: columns names {len(names)} columns, but only {sheet.width} have values.")
    return names + [None] * (sheet.width - len(names))


def _as_shown(sheet: calamine.CalamineSheet, header: int, markup: Markup, are_strings: list[bool]) -> Iterator[_Row]:
    """The rows after the one numbered `header`, with what a spreadsheet shows but the library leaves out."""
    left, width = sheet.start[1] if sheet.start else 0, len(are_strings)
    merges: dict[int, list[tuple[int, int]]] = {}
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        if header <= top < bottom and 0 <= column - left < width:
            merges.setdefault(top + 1, []).append((column - left, bottom + 1))
    rows = islice(_rows(sheet), header, None)
    if not (merges or markup.uncalculated or markup.padded or width > sheet.width):
        yield from rows
        return
    last = sheet.end[0] + 1 if sheet.end else 0
    beyond: list[_Row] = [(number, []) for number in sorted(markup.uncalculated) if number > last]
    merged: dict[int, tuple[int, Any]] = {}
    for number, cells in chain(rows, beyond):
        cells += [None] * (width - len(cells))
        for column, form in markup.padded.get(number, ()):
            if 0 <= (index := column - left) < width and are_strings[index]:
                cells[index] = form.shown(cells[index])
        for column in markup.uncalculated.get(number, ()):
            if 0 <= column - left < width:
                cells[column - left] = _UNCALCULATED
        # A row with no value of its own is only the lower half of a tall one.
        for index, (bottom, value) in merged.items() if any(cell is not None for cell in cells) else ():
            if number <= bottom:
                cells[index] = value
        merged |= {index: (bottom, cells[index]) for index, bottom in merges.get(number, ())}
        yield number, cells


def _values(cells: Sequence[Any]) -> list[Any]:
    """A sheet holds every number as a float."""
    return [int(cell) if type(cell) is float and cell.is_integer() and abs(cell) < 2**53 else cell for cell in cells]


def _texts_of(rows: list[_Row]) -> list[list[str]]:
    return [list(map(_text, _values(cells))) for _, cells in rows]


def _text(cell: Any) -> str:
    if cell is None:
        return ""
    return cell.value if type(cell) is calamine.CellError else to_text(to_json(cell))


def _chunk(rows: list[_Row], table: TableReader) -> Chunk:
    problems: Problems = {}
    columns: list[Sequence[Any]] = []
    texts: list[Sequence[str]] = []
    for column in zip(*(cells for _, cells in rows), strict=True):
        kinds = set(map(type, column))
        columns.append(values := _values(column) if float in kinds else column)
        texts.append(values if kinds == {str} else list(map(str if kinds <= {int, float} else _text, values)))
        if calamine.CellError in kinds:
            columns[-1] = [_without_error(cell, index, table, problems) for index, cell in enumerate(values)]
    table.screen(texts, problems)

    def place(index: int) -> tuple[str, int]:
        return "\t".join(column[index] for column in texts), rows[index][0]

    return table.chunk(columns, problems, place, is_text=False)


def _without_error(cell: Any, index: int, table: TableReader, problems: Problems) -> Any:
    if type(cell) is not calamine.CellError:
        return cell
    if cell is _UNCALCULATED:
        problems.setdefault(index, "A formula was never calculated. Open the workbook in a spreadsheet, and save it.")
    elif cell.value not in table.null_values:
        problems.setdefault(index, f"A cell holds the spreadsheet error {cell.value}.")
    return None
