"""Tells whether the quotes of a tab-separated file enclose cells, as a spreadsheet's do, or are text, as a dump's are.

The answer must hold for the whole file, whichever task reads a part of it, so the whole file is searched.
"""

import csv
import re
from collections.abc import Iterator

from airflow_batch.errors import BatchError
from airflow_batch.formats.csv_dialect import Dialect
from airflow_batch.formats.files import File, FileError
from airflow_batch.formats.text import Lines

# Only a cell that starts with a quote, and does not simply end with its partner, can tell the readings apart.
_TELLING_CELL = r'"(?<![^\t\r\n]")(?!(?:[^"\t\r\n]++|"")*+"[\t\r\n])'
_IN_BYTES, _IN_TEXT = re.compile(_TELLING_CELL.encode()), re.compile(_TELLING_CELL)
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?+|\n)")


def quotes_are_text(file: File, encoding: str, quoted: Dialect, width: int) -> bool:
    """The first row that is well-formed in only one reading decides. Without one, the readings must agree."""
    if not any(map(_IN_BYTES.search, Lines(file, encoding))):
        return False
    doubtful_line = None
    for line, row in _telling_rows(Lines(file, encoding), quoted):
        if row is None:
            return True
        lines = _LINE.findall(row)
        fits_as_text = all(each.count("\t") == width - 1 or not each.strip() for each in lines)
        if fits_as_text != _fits(row, quoted, width):
            return fits_as_text
        if fits_as_text and len(lines) > 1:
            doubtful_line = doubtful_line or line
    if doubtful_line:
        raise FileError(
            f"{file.path}, line {doubtful_line}: a quote may open a cell of several lines, or may be plain text in "
            "one of several rows. Set quoting to true for the first reading, or to false for the second. "
            "See docs/files.md."
        )
    return False


def _telling_rows(lines: Lines, quoted: Dialect) -> Iterator[tuple[int, str | None]]:
    """The line and the text of each row that has such a cell. The text is None if a quote is never closed."""
    number = 1
    try:
        # Latin-1 takes any bytes. The task that reads the file reports those that are not text.
        for text in quoted.whole_rows((block.decode("latin-1") for block in lines), lines.place):
            for row in quoted.row_texts(text) if _IN_TEXT.search(text) else [text]:
                if _IN_TEXT.search(row):
                    yield number, row
                number += row.count("\n") + row.count("\r") - row.count("\r\n")
    except BatchError:
        yield number, None


def _fits(row: str, quoted: Dialect, width: int) -> bool:
    try:
        return len(quoted.parse_row(row)) == width
    except csv.Error:
        return False
