"""Reads CSV and TSV."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, count
from typing import Any

from airflow_batch.columns import Column
from airflow_batch.errors import BatchError, plural
from airflow_batch.formats import text as text_file
from airflow_batch.formats.chunk import Chunk
from airflow_batch.formats.csv_dialect import Dialect
from airflow_batch.formats.csv_layout import Layout, detect_layout, dialect_of
from airflow_batch.formats.files import File, FileError
from airflow_batch.formats.headers import MAX_COLUMNS, is_blank
from airflow_batch.formats.options import Part, ReadOptions
from airflow_batch.formats.table import Problems, TableReader
from airflow_batch.formats.text import Lines, count_lines, decoded, even_cuts, spans
from airflow_batch.settings import MB

_CHUNK_CELLS = 50_000
_BLOCKS_PER_BATCH, _MOST_BATCH_COLUMNS = 20, 1000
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
    return _read(file, options, part, _Reader.chunks)


def read_batches(file: File, options: ReadOptions, part: Part) -> Iterator[Chunk]:
    return _read(file, options, part, _Reader.batches)


def _read(
    file: File, options: ReadOptions, part: Part, chunks_of: Callable[["_Reader", bool], Iterator[Chunk]]
) -> Iterator[Chunk]:
    layout, span = part.get("layout") or detect_layout(file, options), part.get("span", {})
    reader = _Reader(Lines(file, options.encoding, **span), layout, options)
    yield from chunks_of(reader, not span.get("start"))
    yield reader.table.summary(Column("string"), is_whole_file=not span)


class _Reader:
    def __init__(self, lines: Lines, layout: Layout, options: ReadOptions) -> None:
        self._lines, self._header_end, self._width = lines, layout["header_end"], len(layout["names"])
        self._options = options
        self._dialect = dialect_of(layout)
        self._namer = "columns names" if options.header is False else "the header has"
        # Spreadsheets save their empty rows without quotes. One with its first cell quoted is a record of nulls.
        self._null_record = '""' + layout["delimiter"] * (self._width - 1)
        # Where cells are divided by semicolons, that is often because the comma is the decimal mark.
        self.table = TableReader(lines.file.path, layout["names"], options, trusts_point=layout["delimiter"] != ";")
        self._passed = 0
        """The lines before the rows in hand. More may have been read, if a row is unfinished."""

    def chunks(self, has_header: bool) -> Iterator[Chunk]:
        for text, passed in self._blocks(has_header):
            yield from self._chunks_of(text, passed)

    def batches(self, has_header: bool) -> Iterator[Chunk]:
        """The same records as `chunks` gives, as columns."""
        # Each column of a batch has a fixed cost, which a wide file needs more rows to make up for.
        size = text_file.BLOCK_SIZE * min(max(_BLOCKS_PER_BATCH, self._width), 6 * _BLOCKS_PER_BATCH)
        for group in _groups(self._blocks(has_header), size):
            texts, first = [text for text, _ in group], group[0][1]
            lines = group[-1][1] - first + _line_count(texts[-1])
            # Short rows are filled up, so a great many of them are better taken a few at a time.
            if self._width > _MOST_BATCH_COLUMNS or lines * self._width > 2 * sum(map(len, texts)):
                for text, passed in group:
                    yield from self._chunks_of(text, passed)
            else:
                yield self._batch_of(texts, first)

    def _blocks(self, has_header: bool) -> Iterator[tuple[str, int]]:
        """Texts of whole rows after the header, each with how many lines of the piece come before it."""
        unwanted = self._header_end if has_header else 0
        for text in self._dialect.whole_rows(decoded(self._lines), lambda: self._lines.place(self._passed)):
            self._passed += _line_count(text[:unwanted])
            text, unwanted = text[unwanted:], max(unwanted - len(text), 0)
            if self._width and text:
                yield text, self._passed
            elif not is_blank(text.replace('"', "").split(self._dialect.delimiter)):
                raise FileError(f"{self._lines.file.path} has no header in its first lines, which are blank.")
            self._passed += _line_count(text)

    def _chunks_of(self, text: str, passed: int) -> Iterator[Chunk]:
        rows, start = _RowTexts(text, passed, self._dialect, self._lines), 0
        for columns, problems in self._split(text):
            self.table.screen(columns, problems)
            problems = self._without_null_records(problems, rows, start)
            yield self.table.chunk(columns, problems, partial(rows.place, start), is_text=True)
            start += len(columns[0])

    def _batch_of(self, texts: list[str], passed: int) -> Chunk:
        from airflow_batch.formats import csv_columns

        rows = _RowTexts("".join(texts), passed, self._dialect, self._lines)
        problems: Problems = {}
        if (cells := csv_columns.parsed(rows.text, self._dialect, self._width)) is None:
            # Only the blocks that Arrow cannot be trusted with are left to Python.
            parts: list[Any] = []
            for text in texts:
                if (part := csv_columns.parsed(text, self._dialect, self._width)) is not None:
                    parts.append(part)
                    continue
                for columns, found in self._split(text):
                    start = sum(map(len, parts))
                    problems |= {start + index: why for index, why in found.items()}
                    parts.append(csv_columns.of_lists(columns))
            cells = csv_columns.concatenated(parts)
        csv_columns.screen(self.table, cells, problems)
        problems = self._without_null_records(problems, rows, 0)
        batch = csv_columns.converted(self.table, cells, problems, self._options)
        return Chunk(len(batch), b"", self.table.malformed(problems, partial(rows.place, 0)), batch=batch)

    def _split(self, text: str) -> Iterator[tuple[Sequence[Sequence[str]], Problems]]:
        """The cells of whole rows, by column. A row that has too few or too many is noted, and its cells are empty."""
        if columns := self._dialect.plain_columns(text, self._width):
            yield columns, {}
            return
        rows = _rows(text, self._dialect)
        step = _CHUNK_CELLS // self._width + 1  # Short rows are filled up, which must not take much memory.
        for start in range(0, len(rows), step):
            filled, problems = _of_one_width(rows[start : start + step], self._width, self._namer)
            yield list(zip(*filled, strict=True)), problems

    def _without_null_records(self, problems: Problems, rows: "_RowTexts", start: int) -> Problems:
        if problems and self._null_record in rows.text:
            return {at: why for at, why in problems.items() if rows.originals[start + at][0] != self._null_record}
        return problems


@dataclass
class _RowTexts:
    """The text of whole rows, which is cut into rows only if one of them must be shown."""

    text: str
    passed: int
    """How many lines of the piece come before it."""
    dialect: Dialect
    lines: Lines

    @cached_property
    def originals(self) -> list[tuple[str, int]]:
        """Each row's text, and how many lines of the piece come before it."""
        if '"' not in self.text and "\r" not in (text := self.text.replace("\r\n", "\n")):
            return list(zip(text.split("\n"), count(self.passed)))
        texts = list(self.dialect.row_texts(self.text))
        numbers = accumulate(map(_line_count, texts), initial=self.passed)
        return [(row.rstrip("\r\n"), number) for row, number in zip(texts, numbers, strict=False)]

    def place(self, start: int, index: int) -> tuple[str, int]:
        row, passed = self.originals[start + index]
        return row, self.lines.number(passed)


def _groups(blocks: Iterator[tuple[str, int]], size: int) -> Iterator[list[tuple[str, int]]]:
    """Consecutive blocks with about so much text. Those before a fault of the file come before its error."""
    group, held = [], 0
    try:
        for block in blocks:
            group.append(block)
            if (held := held + len(block[0])) >= size:
                yield group
                group, held = [], 0
    except BatchError:
        yield from filter(None, [group])
        raise
    yield from filter(None, [group])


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
                cells = len(row) if len(row) <= MAX_COLUMNS else f"more than {MAX_COLUMNS:,}"
                problem = f"The row has {cells} {plural('cell', len(row))}, but {namer} {width}."
                problems[index] = None if cells == len(row) and is_blank(row) else problem
        rows = [[""] * width if index in problems else row for index, row in enumerate(rows)]
    return rows, problems
