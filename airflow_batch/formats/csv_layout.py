"""Settles a CSV file's separator and header from its first rows."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from typing import NotRequired, TypedDict

from airflow_batch.formats.csv_dialect import UNCLOSED_ADVICE, Dialect
from airflow_batch.formats.csv_quoting import quotes_are_text
from airflow_batch.formats.files import File, FileError
from airflow_batch.formats.headers import SAMPLE_ROWS, Names, best_header, find_header, title_error
from airflow_batch.formats.options import ReadOptions
from airflow_batch.formats.registry import read_format_name
from airflow_batch.formats.text import NOT_UTF8, Lines, decoded
from airflow_batch.settings import MB

_DELIMITERS = ",;\t|"
_SAMPLE_LINES, _SAMPLE_SIZE = 1000, 2 * MB


class Layout(TypedDict):
    delimiter: str
    spaced: bool
    quoting: NotRequired[bool]
    """Absent if true."""
    names: Names
    header_end: int
    """The number of characters up to the end of the header."""


@dataclass(frozen=True)
class _Reading:
    """The first rows that are not blank, as one separator divides them."""

    dialect: Dialect
    rows: list[list[str]]
    ends: list[int]

    @classmethod
    def of(cls, head: str, start: int, dialect: Dialect) -> "_Reading":
        reading, end = cls(dialect, [], []), start
        for text in dialect.row_texts(head[start:]):
            end += len(text)
            if re.search(rf'[^\s"{re.escape(dialect.delimiter)}]', text):
                reading.rows.append(dialect.parse_row(text, strict=False))
                reading.ends.append(end)
                if len(reading.rows) == SAMPLE_ROWS:
                    break
        return reading

    def fit(self, options: ReadOptions) -> tuple[int, bool, bool, int]:
        """The higher, the likelier: the declared columns are found, in a header of many cells, as in the next rows."""
        if options.header is False:
            width = len(options.required)
            agreeing = sum(len(row) == width or row[width:] == [""] for row in self.rows)
            return 0, width > 1 and agreeing > 0, 2 * agreeing >= len(self.rows), sum(map(len, self.rows[:1]))
        index, missing = best_header(self.rows, options.required)
        header, *body = self.rows[index:] or [[]]
        agreeing = sum(len(row) == len(header) for row in body)
        return -len(missing), len(header) > 1, 2 * agreeing >= len(body), len(header)

    def has_a_title(self) -> bool:
        """Whether most rows have the same several cells, though the first has one."""
        widths = Counter(map(len, self.rows[1:]))
        return any(width > 1 and count >= 2 and 2 * count >= widths.total() for width, count in widths.items())


def dialect_of(layout: Layout) -> Dialect:
    return Dialect(layout["delimiter"], layout["spaced"], layout.get("quoting", True))


def detect_layout(file: File, options: ReadOptions) -> Layout:
    head = _head(file, options)
    layout = _layout(file, head, options, quoting=options.quoting is not False)
    is_open = options.quoting is None and layout["delimiter"] == "\t"
    if is_open and quotes_are_text(file, options.encoding, dialect_of(layout), len(layout["names"])):
        return _layout(file, head, options, quoting=False)
    return layout


def _layout(file: File, head: str, options: ReadOptions, quoting: bool) -> Layout:
    hint = re.match(r'"?sep=([^"\r\n])"?(?:\r\n?|\n)', head, re.IGNORECASE)  # Excel's way to name the separator.
    start = hint.end() if hint else 0
    is_tsv = read_format_name(file.path, options.format) == "tsv"
    usual = "\t" if is_tsv else _DELIMITERS
    delimiters = options.delimiter or (hint[1] if hint else usual)
    readings = [_Reading.of(head, start, Dialect(delimiter, quoting=quoting)) for delimiter in delimiters]
    reading = _likeliest(readings, options, file.path)
    delimiter = reading.dialect.delimiter
    if delimiter != " " and f"{delimiter} " in head:
        # Spaces after every separator of the header are the file's style. They must be skipped to see its quotes.
        spaced = _Reading.of(head, start, Dialect(delimiter, spaced=True, quoting=quoting))
        index, _ = best_header(spaced.rows, options.required)
        header = head[spaced.ends[index - 1] if index else start : spaced.ends[index]].strip() if spaced.rows else ""
        if 0 < header.count(delimiter) == header.count(f"{delimiter} "):
            reading = spaced
    # Under a separator that the file does not use, such a header would pass for one cell.
    has_columns = any(len(row) > 1 for row in reading.rows)
    if not has_columns and any(not each.rows and each.dialect.end_of_rows(head) < len(head) for each in readings):
        raise FileError(f"{file.path}: a quote in the header is never closed. {UNCLOSED_ADVICE}")
    skipped, names = find_header(reading.rows, options, file.path)
    layout = Layout(
        delimiter=delimiter,
        spaced=reading.dialect.spaced,
        names=_with_final_separator(names, reading.rows[skipped:]),
        header_end=reading.ends[skipped - 1] if skipped else start,
    )
    if not quoting:
        layout["quoting"] = False
    return layout


def _with_final_separator(names: Names, body: list[list[str]]) -> Names:
    """The names, fitted to rows that all end in a separator which the header lacks, or the other way round.

    If only some rows have a further cell, an unquoted separator has more likely shifted their values.
    """
    width = len(names)
    ends = {tuple(map(str.strip, row[width:])) for row in body if len(row) >= width}
    if len(ends) == 1 and not any(extra := ends.pop()):
        return names + [None] * len(extra)
    if names[-1:] == [None] and {len(row) for row in body} == {width - 1}:
        return names[:-1]
    return names


def _head(file: File, options: ReadOptions) -> str:
    """The first lines, however the file's blocks fall."""
    lines, blocks = Lines(file, options.encoding), list[str]()
    for text in decoded(lines):
        blocks.append(text)
        if lines.passed > _SAMPLE_LINES or sum(map(len, blocks)) > _SAMPLE_SIZE:
            break
    head = "".join(blocks)
    ends = [found.end() for found in islice(re.finditer(r"\r\n?|\n", head), _SAMPLE_LINES)] or [0]
    head = head[: next((end for end in ends if end > _SAMPLE_SIZE), ends[-1])]
    if "\0" in head[:4] or head.startswith("PK\3\4"):
        raise FileError(f"{file.path} {NOT_UTF8}; or its format, if it is not text.")
    return head


def _likeliest(readings: list[_Reading], options: ReadOptions, path: str) -> _Reading:
    fits = [reading.fit(options) for reading in readings]
    best = [reading for reading, fit in zip(readings, fits, strict=True) if fit == max(fits)]
    missing, has_columns, *_ = max(fits)
    if has_columns and len(best) > 1 and not missing:
        choices = " or ".join(repr(reading.dialect.delimiter) for reading in best)
        raise FileError(f"{path}: the separator may be {choices}. Give delimiter.")
    if not (has_columns or options.required or options.delimiter) and any(map(_Reading.has_a_title, readings)):
        raise title_error(path, best[0].rows[0])
    return best[0]
