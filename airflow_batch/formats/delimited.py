"""Reads CSV and TSV."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate

from airflow_batch.columns import Column
from airflow_batch.errors import BatchError, plural
from airflow_batch.formats import text as text_file
from airflow_batch.formats.chunk import Chunk
from airflow_batch.formats.csv_dialect import Dialect
from airflow_batch.formats.csv_layout import Layout, detect_layout, dialect_of
from airflow_batch.formats.files import File, FileError
from airflow_batch.formats.headers import MAX_COLUMNS, is_blank
from airflow_batch.formats.options import Part, ReadOptions
from airflow_batch.formats.table import Problems, Table
from airflow_batch.formats.text import Lines, count_lines, decoded, even_cuts, spans
from airflow_batch.settings import MB

_CHUNK_CELLS = 50_000
_MISQUOTED: list[str] = []
"""Stands for a row whose cells cannot be told apart."""


def plan(file: File, options: ReadOptions) -> list[tuple[int, Part]]:
    if not (targets := even_cuts(file, options.encoding)):
        return [(file.size, {})]  # Each of many small files is better left to the task that reads it.
    layout = detect_layout(file, options)
    # The header stays in the first piece, whatever bytes its characters take.
    targets = [target for target in targets if target > 4 * (layout["header_end"] + 1)]
    cuts = _row_starts(file, dialect_of(layout), targets)
    return [(size, {"span": span, "layout": layout}) for size, span in spans(file, cuts)]


def _row_starts(file: File, dialect: Dialect, targets: list[int]) -> list[int]:
    """The start of a row soon after each target.

    A quote near the target shows where rows start. Without one, only reading up to there can rule out that the target
    lies within a quoted cell. Latin-1 keeps offsets as they are.
    """
    cuts = [0]
    # The task that reads a row that is too long, or never closed, reports it.
    with suppress(BatchError), file.open(text_file.BLOCK_SIZE) as stream:
        for target in targets if dialect.delimiter.isascii() else ():
            if target > cuts[-1]:
                stream.seek(target)
                window = stream.read(text_file.BLOCK_SIZE).decode("latin-1")
                end = dialect.end_after_landmark(window[: window.rfind("\n") + 1])
                cuts.append(target + end if end else _scan(file, dialect, cuts[-1], target))
    return [cut for cut in cuts if 0 < cut < file.size]


def _scan(file: File, dialect: Dialect, position: int, target: int) -> int:
    lines = Lines(file, "utf-8", position)
    for index, rows in enumerate(dialect.whole_rows((block.decode("latin-1") for block in lines), lines.place)):
        position = (position if index else lines.offset) + len(rows)
        if position >= target:
            break
    return position


def read(file: File, options: ReadOptions, part: Part) -> Iterator[Chunk]:
    layout, span = part.get("layout") or detect_layout(file, options), part.get("span", {})
    reader = _Reader(Lines(file, options.encoding, **span), layout, options)
    yield from reader.chunks(has_header=not span.get("start"))
    yield reader.table.summary(Column("string"), is_whole_file=not span)


class _Reader:
    def __init__(self, lines: Lines, layout: Layout, options: ReadOptions) -> None:
        self._lines, self._header_end, self._width = lines, layout["header_end"], len(layout["names"])
        self._dialect = dialect_of(layout)
        self._namer = "columns names" if options.header is False else "the header has"
        # Spreadsheets save their empty rows without quotes. One with its first cell quoted is a record of nulls.
        self._null_record = '""' + layout["delimiter"] * (self._width - 1)
        # Where cells are divided by semicolons, that is often because the comma is the decimal mark.
        self.table = Table(lines.file.path, layout["names"], options, trusts_point=layout["delimiter"] != ";")
        self._passed = 0
        """The lines before the rows in hand. More may have been read, if a row is unfinished."""

    def chunks(self, has_header: bool) -> Iterator[Chunk]:
        unwanted = self._header_end if has_header else 0
        for text in self._dialect.whole_rows(decoded(self._lines), lambda: self._lines.place(self._passed)):
            self._passed += _line_count(text[:unwanted])
            text, unwanted = text[unwanted:], max(unwanted - len(text), 0)
            if self._width and text:
                yield from self._chunks_of(text)
            elif not is_blank(text.replace('"', "").split(self._dialect.delimiter)):
                raise FileError(f"{self._lines.file.path} has no header in its first lines, which are blank.")
            self._passed += _line_count(text)

    def _chunks_of(self, text: str) -> Iterator[Chunk]:
        @cache
        def originals() -> list[tuple[str, int]]:
            """Each row's text, and how many lines of the piece come before it."""
            texts = list(self._dialect.row_texts(text))
            numbers = accumulate(map(_line_count, texts), initial=self._passed)
            return [(row.rstrip("\r\n"), number) for row, number in zip(texts, numbers, strict=False)]

        def place(index: int) -> tuple[str, int]:
            row, passed = originals()[index]
            return row, self._lines.number(passed)

        def chunk(columns: Sequence[Sequence[str]], problems: Problems, start: int) -> Chunk:
            self.table.screen(columns, problems)
            if problems and self._null_record in text:
                problems = {at: why for at, why in problems.items() if originals()[start + at][0] != self._null_record}
            return self.table.chunk(columns, problems, lambda index: place(start + index), is_text=True)

        if columns := self._dialect.plain_columns(text, self._width):
            yield chunk(columns, {}, 0)
            return
        rows = _rows(text, self._dialect)
        step = _CHUNK_CELLS // self._width + 1  # Short rows are filled up, which must not take much memory.
        for start in range(0, len(rows), step):
            filled, problems = _of_one_width(rows[start : start + step], self._width, self._namer)
            yield chunk(list(zip(*filled, strict=True)), problems, start)


def _line_count(text: str) -> int:
    return count_lines(text.encode()) if "\r" in text else text.count("\n")


def _rows(text: str, dialect: Dialect) -> list[list[str]]:
    if len(text) < MB:  # A longer text may hold a row of millions of cells.
        with suppress(csv.Error):
            return dialect.parse(text)
    rows = []
    for row in dialect.row_texts(text):
        try:
            rows.append(dialect.parse_row(row))
        except csv.Error:
            rows.append(_MISQUOTED)
    return rows


def _of_one_width(rows: list[list[str]], width: int, namer: str) -> tuple[list[list[str]], Problems]:
    problems: Problems = {}
    if set(map(len, rows)) != {width}:
        for index, row in enumerate(rows):
            if row is _MISQUOTED:
                problems[index] = 'A quoted cell goes on after its closing quote. A quote within it is written "".'
            elif len(row) != width:
                count = len(row) if len(row) <= MAX_COLUMNS else f"more than {MAX_COLUMNS:,}"
                problem = f"The row has {count} {plural('cell', len(row))}, but {namer} {width}."
                problems[index] = None if count == len(row) and is_blank(row) else problem
        rows = [[""] * width if index in problems else row for index, row in enumerate(rows)]
    return rows, problems
