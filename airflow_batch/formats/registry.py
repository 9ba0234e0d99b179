"""The formats by name and by extension. Each is a module, imported when a file needs it."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import PurePosixPath
from typing import Any, BinaryIO, Protocol, cast, get_args

from airflow_batch.formats.chunk import Chunk
from airflow_batch.formats.compression import compression_of
from airflow_batch.formats.files import File, FileError
from airflow_batch.formats.options import FormatName, Part, ReadFormatName, ReadOptions, WriteOptions

TABLES = ("csv", "tsv", "xlsx", "parquet")


class Reader(Protocol):
    def plan(self, file: File, options: ReadOptions) -> list[tuple[int, Part]]:
        """The size and the description of each piece that can be read alone. An empty one is the whole file."""

    def read(self, file: File, options: ReadOptions, part: Part) -> Iterator[Chunk]:
        """A piece's chunks. The last chunk of a table has the findings about its columns.

        A format may also have `read_batches`, which takes the same arguments and gives the records as columns.
        """


class Writer(Protocol):
    def settled(self, data: Any, options: WriteOptions) -> WriteOptions:
        """The options with all that must be learnt from the data, such as its columns."""

    def write(self, data: Any, stream: BinaryIO, options: WriteOptions) -> int:
        """Returns the number of records."""


_READERS = {
    "json": "json_document",
    "jsonl": "json_lines",
    "csv": "delimited",
    "tsv": "delimited",
    "lines": "plain_lines",
    "xml": "xml_records",
}
_WRITERS = _READERS | {"csv": "csv_writing", "tsv": "csv_writing", "parquet": "parquet_writing", "xlsx": "xlsx_writing"}
_EXTENSIONS: dict[str, ReadFormatName] = {
    **{f".{name}": name for name in get_args(FormatName)},
    ".ndjson": "jsonl",
    ".jsonlines": "jsonl",
    ".tab": "tsv",
    ".pq": "parquet",
    ".xlsm": "xlsx",
    ".xml": "xml",
}


def format_name(path: str, given: FormatName | None = None) -> FormatName:
    """The format in which to write a file."""
    return cast(FormatName, _name(path, given, get_args(FormatName)))


def read_format_name(path: str, given: ReadFormatName | None = None) -> ReadFormatName:
    return _name(path, given, get_args(ReadFormatName))


def _name(path: str, given: ReadFormatName | None, choices: tuple[str, ...]) -> ReadFormatName:
    name = PurePosixPath(path.lower())
    compression = compression_of(path)
    found = given or _EXTENSIONS.get((name.with_suffix("") if compression else name).suffix)
    if not found or found not in choices:
        raise FileError(f"The name of {path} does not tell its format. Give format: one of {', '.join(choices)}.")
    if compression and found in ("parquet", "xlsx"):
        raise FileError(f"{path}: {found} has its own compression, and cannot be wrapped in {compression}.")
    return found


def load_reader(name: ReadFormatName) -> Reader:
    return cast(Reader, _load(name, _READERS))


def load_format(name: FormatName) -> Writer:
    return cast(Writer, _load(name, _WRITERS))


def settled(data: Any, options: WriteOptions) -> WriteOptions:
    """Options with which every part of the data is written with the same columns and types."""
    return load_format(options.format).settled(data, options)


def _load(name: str, modules: dict[str, str]) -> object:
    try:
        return import_module(f"airflow_batch.formats.{modules.get(name, name)}")
    except ModuleNotFoundError as error:
        if name != "xlsx":
            raise
        raise FileError(f"The xlsx format needs {error.name}: pip install 'airflow-batch[xlsx]'.") from None
