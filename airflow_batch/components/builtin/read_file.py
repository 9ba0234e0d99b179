"""The `read_file` component."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator

from airflow_batch.components.base import StageContext
from airflow_batch.components.builtin.list_files import FileSearch
from airflow_batch.components.source import Piece, Source
from airflow_batch.formats.chunk import Chunk
from airflow_batch.formats.files import File, FileError
from airflow_batch.formats.options import ColumnType, FormatName, ReadOptions
from airflow_batch.formats.registry import Format, format_name, load_format

_FORMATS_THAT_TAKE = {
    "pointer": ("json",),
    "columns": ("csv", "tsv", "xlsx", "parquet"),
    "delimiter": ("csv", "tsv"),
    "sheet": ("xlsx",),
}


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not a known encoding, such as utf-8, cp1252 or utf-16") from None
    return name


def _one_character(delimiter: str) -> str:
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise ValueError(f"must be one character, and not a quote or a line break, but is {delimiter!r}")
    return delimiter


def _json_pointer(pointer: str) -> str:
    if pointer[:1] not in ("", "/"):
        raise ValueError(f"a JSON Pointer starts with a slash, as in /{pointer.replace('.', '/')}")
    return pointer


class ReadFile(Source, FileSearch):
    """Reads the records of a file, or of all that match a glob, in name order.

    The output is the list of records, which may be of any length. A malformed line or row is left out and listed in
    `stages.ID.failures` with its text, `path` and `line`; by default, one of them fails the stage. A file that is
    cut off, or that changes while it is read, always fails it.
    """

    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {
                "id": "stock",
                "component": "read_file",
                "config": {"path": "stock.csv", "columns": {"sku": "string", "price": "number"}},
            }
        ],
        "files": {"stock.csv": "Stock in March;\nSKU;Price\n007;49,5\n008;\n"},
        "result": [{"sku": "007", "price": 49.5}, {"sku": "008", "price": None}],
    }

    format: FormatName | None = None
    """By default the file's extension tells, after any `.gz` or `.zst`."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] = "utf-8"
    """The encoding of a text file, such as `cp1252` or `utf-16`."""
    pointer: Annotated[str, AfterValidator(_json_pointer)] | None = None
    """JSON: where the array of records is, such as `/data/rows`. With `""`, a file that is no array is one record."""
    columns: dict[str, ColumnType] | None = None
    """Tables: columns that must exist, and their types. They also locate a header that has titles above it."""
    delimiter: Annotated[str, AfterValidator(_one_character)] | None = None
    """CSV: the character between cells. By default a comma, semicolon, tab or bar is detected."""
    decimal: Literal[".", ","] | None = None
    """Tables: the decimal mark, for numbers such as `1,234` that can be read in two ways."""
    date_format: str | None = None
    """Tables: the strftime format of `date` columns, for dates such as `01/02/2026` that can be read in two ways."""
    sheet: str | None = None
    """xlsx: the name of the sheet. By default, the first visible one that holds the table."""

    def survey(self, context: StageContext) -> list[Piece]:
        pieces = []
        for file in self.matches(context):
            identity = {"path": file.path, "size": file.size, "version": file.version}
            with file.explaining():
                parts = self._format_of(file).plan(file, self._options())
            pieces += [Piece(size, {"file": identity, "part": part}) for size, part in parts]
        return pieces

    def read(self, piece: Piece, context: StageContext) -> Iterator[Chunk]:
        file = self._file_of(piece)
        file.check()
        with file.explaining():
            for chunk in self._format_of(file).read(file, self._options(), piece.where["part"]):
                if chunk.count or chunk.malformed:
                    yield chunk
        file.check()

    def origin_of(self, piece: Piece) -> str:
        return self._file_of(piece).path

    def was_rewritten(self, pieces: list[Piece], context: StageContext) -> bool:
        return any(file.current() not in (None, file) for file in set(map(self._file_of, pieces)))

    def _file_of(self, piece: Piece) -> File:
        return File(**piece.where["file"], conn_id=self.conn_id or None)

    def _options(self) -> ReadOptions:
        return ReadOptions(**{option.name: getattr(self, option.name) for option in fields(ReadOptions)})

    def _format_of(self, file: File) -> Format:
        name = format_name(file.path, self.format)
        for option, formats in _FORMATS_THAT_TAKE.items():
            if getattr(self, option) and name not in formats:
                raise FileError(f"{option} applies to {', '.join(formats)} files, but {file.path} is {name}.")
        return load_format(name)
