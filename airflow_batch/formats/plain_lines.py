"""A text file in which each line is a record, such as a log or a file of fixed-width fields."""

from collections.abc import Iterator

from airflow_batch.formats.chunk import Chunk
from airflow_batch.formats.files import File, FileError
from airflow_batch.formats.options import Part, ReadOptions
from airflow_batch.formats.text import NOT_UTF8, Lines, decoded, even_cuts, spans
from airflow_batch.values import encode_lines


def plan(file: File, options: ReadOptions) -> list[tuple[int, Part]]:
    return spans(file, even_cuts(file, options.encoding))


def read(file: File, options: ReadOptions, part: Part) -> Iterator[Chunk]:
    lines = Lines(file, options.encoding, **part)
    for text in decoded(lines):
        if not (lines.passed or part.get("start")) and "\0" in text[:4]:
            raise FileError(f"{file.path} {NOT_UTF8}.")
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        records = text[:-1].split("\n")
        yield Chunk(len(records), encode_lines(records))
