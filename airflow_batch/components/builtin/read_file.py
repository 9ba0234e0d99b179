"""The `read_file` component."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from airflow_batch.columns import Columns
from airflow_batch.components.base import Joined, Placement, StageContext
from airflow_batch.components.inbox import Inbox, all_or_nothing
from airflow_batch.components.source import Piece, Source
from airflow_batch.errors import BatchError
from airflow_batch.formats import archives, text
from airflow_batch.formats.chunk import Chunk
from airflow_batch.formats.files import File, FileError, locate
from airflow_batch.formats.findings import NO_TABLE, columns_in, conflict_in
from airflow_batch.formats.options import ColumnType, Part, ReadFormatName, ReadOptions
from airflow_batch.formats.path_fields import PathFields, folder_columns
from airflow_batch.formats.paths import join_pattern
from airflow_batch.formats.registry import TABLES, load_reader, read_format_name
from airflow_batch.values import LazyList

_PARQUET_PACKING = 8
"""About how many times as large a Parquet file would be as CSV."""
_FORMATS_THAT_TAKE = {
    "pointer": ("json", "xml"),
    "lists": ("xml",),
    "columns": TABLES,
    "header": ("csv", "tsv", "xlsx"),
    "null_values": ("csv", "tsv", "xlsx"),
    "delimiter": ("csv", "tsv"),
    "quoting": ("csv", "tsv"),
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


def _pointer(pointer: str) -> str:
    if pointer[:1] not in ("", "/"):
        raise ValueError(f"a pointer starts with a slash, as in /{pointer.replace('.', '/')}")
    return pointer


def join_patterns(pieces: list[tuple[Any, bool]]) -> str | list[str]:
    """A template that is one value and nothing else may give a list of paths."""
    given = [piece for piece, is_value in pieces if is_value or piece != ""]
    if len(given) == 1 and isinstance(given[0], list | LazyList):
        return [join_pattern([(each, True)]) for each in given[0]]
    return join_pattern(pieces)


def _not_empty(path: str | list[str]) -> str | list[str]:
    if "" in ([path] if isinstance(path, str) else path):
        raise ValueError("a path cannot be empty")
    return path


class ReadFile(Source, Inbox):
    """Reads the records of a file, or of all that match a glob or are in a zip archive, in name order.

    The output is the list of records, which may be of any length. A malformed line or row is left out and listed in
    `stages.ID.failures` with its text, `path` and `line`; by default, one of them fails the stage. A file that is
    cut off, or that changes while it is read, fails it too. With `archive` and `quarantine` the stage is an inbox,
    which moves its files away once the run has succeeded, and goes on past a malformed one. With `archive`, an empty
    inbox is an empty list.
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

    path: Annotated[str | list[str], AfterValidator(_not_empty), Joined(join_patterns)]  # type: ignore[assignment]
    """A local path or a URL such as `s3://bucket/key`. It may be a glob, with `*`, `?`, `[a-z]` and `**`. A list of
    them is read in its order, and a file that it names twice is read once."""
    format: ReadFormatName | None = None
    """By default the file's extension tells, after any `.gz` or `.zst`. With `lines`, each line is a string."""
    member: str | None = Field(default=None, min_length=1)
    """A glob for the members of a `.zip` that are to be read, such as `*.csv`. By default, all of them."""
    path_as: str | None = Field(default=None, min_length=1)
    """A key under which each record gets the path of its file."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] = "utf-8"
    """The encoding of a text file, such as `cp1252` or `utf-16`."""
    pointer: Annotated[str, AfterValidator(_pointer)] | None = None
    """Where the records are: a JSON array, as in `/data/rows`, or XML elements, as in `/feed/product`."""
    lists: list[str] | None = None
    """XML: the names of the children that are lists even where there is only one of them."""
    columns: dict[str, ColumnType] | None = None
    """Tables: columns that must exist, and their types. They also locate a header that has titles above it."""
    header: bool | None = None
    """CSV and xlsx: false takes the names from `columns`, in order. True accepts a header that holds amounts."""
    null_values: list[str] | None = None
    """CSV and xlsx: the texts that stand for null in any column, such as `NA`."""
    delimiter: Annotated[str, AfterValidator(_one_character)] | None = None
    """CSV: the character between cells. By default a comma, semicolon, tab or bar is detected."""
    quoting: bool | None = None
    """CSV: false makes quotes plain text. By default they enclose cells, unless a TSV file shows otherwise."""
    decimal: Literal[".", ","] | None = None
    """Tables: the decimal mark, for numbers such as `1,234` that can be read in two ways."""
    date_format: str | None = None
    """Tables: the strftime format of `date` columns, for dates such as `01/02/2026` that can be read in two ways."""
    sheet: str | None = None
    """xlsx: the name of the sheet. By default, the first visible one that holds the table."""

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        yield from super().problems(config, placement)
        if config.get("header") is False and not config.get("columns"):
            yield "header", "A file without a header takes its names from columns. Give them, in the file's order."
        if config.get("format") == "lines" and config.get("path_as"):
            yield "path_as", "A line is a string, to which no key can be added. Loop over list_files instead."

    @property
    def states_encoding(self) -> bool:
        """Whether the config gives `encoding`, which then overrules what an XML file declares."""
        return "encoding" in self.model_fields_set

    @property
    def allowed_failures(self) -> int:
        """With a quarantine, `max_failed_records` counts for each file."""
        return -1 if self.quarantine else self.max_failed_records

    def matches(self, context: StageContext) -> list[File]:
        if isinstance(self.path, str):
            return super().matches(context)
        if not (self.path or self.may_be_empty(context.folder)):
            raise FileError("path is an empty list, so there is no file to read. If that may happen, set missing_ok.")
        searches = (self.model_copy(update={"path": path}) for path in self.path)
        return list({file.path: file for search in searches for file in search.matches(context)}.values())

    def survey(self, context: StageContext) -> list[Piece]:
        return list(self._pieces(context, cuts=True))

    def pieces_in_turn(self, context: StageContext) -> Iterator[Piece]:
        """Pieces with the same records, for whoever wants only the first few. No file is searched for cuts."""
        return self._pieces(context, cuts=False)

    def read(self, piece: Piece, context: StageContext) -> Iterator[Chunk]:
        if self.quarantine:
            return all_or_nothing(self.file_of(piece), self._read_whole(piece, context), self.max_failed_records)
        return self._read_piece(piece, context, as_batches=False)

    def read_batches(self, piece: Piece, context: StageContext) -> Iterator[Chunk]:
        return self._read_piece(piece, context, as_batches=True)

    def gains_from_batches(self, pieces: list[Piece]) -> bool:
        """Each task that touches batches must import pyarrow, and each batch has a fixed cost."""
        is_parquet = bool(pieces) and (self.format == "parquet" or self.origin_of(pieces[0]).endswith(".parquet"))
        size = sum(piece.size for piece in pieces) * (_PARQUET_PACKING if is_parquet else 1)
        return not self.quarantine and size >= text.PIECE_SIZE * max(2, len(pieces) / 64)

    def _read_whole(self, piece: Piece, context: StageContext) -> Iterator[Chunk]:
        with (file := self.file_of(piece)).explaining():
            planned = self._plan(file, context, cuts=False)
        for size, where in planned:
            yield from self._read_piece(Piece(size, piece.where | where), context, as_batches=False)

    def _read_piece(self, piece: Piece, context: StageContext, as_batches: bool) -> Iterator[Chunk]:
        file = self.file_of(piece)
        file.check()
        with file.explaining():
            if "members" in piece.where:
                with archives.opened(file) as archive:
                    for name in piece.where["members"]:
                        member = archives.member_of(file, archive, name)
                        needs_seeking = read_format_name(member.path, self.format) == "parquet"
                        yield from self._read(replace(member, needs_seeking=needs_seeking), {}, context, as_batches)
            else:
                yield from self._read(file, piece.where["part"], context, as_batches)
        file.check()

    def columns_of(self, findings: Mapping[str, Any]) -> Columns | None:
        return columns_in(findings)

    def error_in(self, findings: Mapping[str, Any]) -> BatchError | None:
        return conflict_in(findings)

    def origin_of(self, piece: Piece) -> str:
        return self.file_of(piece).path

    def was_rewritten(self, pieces: list[Piece], context: StageContext) -> bool:
        return any(file.current() not in (None, file) for file in set(map(self.file_of, pieces)))

    def _pieces(self, context: StageContext, cuts: bool) -> Iterator[Piece]:
        for file in self.matches(context):
            identity = {"path": file.path, "size": file.size, "version": file.version}
            with file.explaining():
                if self.quarantine and archives.is_archive(file.path):  # It may be damaged, which reading finds out.
                    planned: list[tuple[int, dict[str, Any]]] = [(file.size, {})]
                else:
                    planned = self._plan(file, context, cuts and not self.quarantine)
            yield from (Piece(size, {"file": identity, **where}) for size, where in planned)

    def _plan(self, file: File, context: StageContext, cuts: bool) -> list[tuple[int, dict[str, Any]]]:
        if archives.is_archive(file.path):
            groups = archives.plan(file, self.member, self.missing_ok)
            for path in (f"{file.path}/{name}" for _, names in groups for name in names):
                try:
                    self._format_of(path, self._options(self._folders(path, context)))
                except FileError as error:
                    raise FileError(f"{error} To leave this member out, give member, as in *.csv.") from None
            return [(size, {"members": names}) for size, names in groups]
        if self.member:
            raise FileError(f"member applies to .zip files, but {file.path} is not one.")
        options = self._options(self._folders(file.path, context))
        reader = load_reader(self._format_of(file.path, options))
        parts = reader.plan(file, options) if cuts else [(file.size, {})]
        return [(size, {"part": part}) for size, part in parts]

    def _read(self, file: File, part: Part, context: StageContext, as_batches: bool) -> Iterator[Chunk]:
        options = self._options(folders := self._folders(file.path, context))
        name, extras = self._format_of(file.path, options), PathFields(file.path, self.path_as, folders, options)
        found = {} if name in TABLES else dict(NO_TABLE)
        reader = load_reader(name)
        read = getattr(reader, "read_batches", reader.read) if as_batches else reader.read
        for chunk in read(file, options, part):
            if chunk.count or chunk.malformed:
                yield extras.added_to(chunk)
            found |= chunk.findings
        yield Chunk(0, b"", findings={**found, **extras.findings})

    def file_of(self, piece: Piece) -> File:
        return File(**piece.where["file"], conn_id=self.conn_id or None)

    def _folders(self, path: str, context: StageContext) -> dict[str, str]:
        if "=" not in path:
            return {}
        written = [self.path] if isinstance(self.path, str) else self.path
        patterns = [locate(each, context.folder, self.conn_id) for each in written]
        # The first pattern that matches has found the file. A member's path goes on after that of its archive.
        matching = (each for each in patterns if path == each or fnmatchcase(path, f"{each.replace('**/', '*')}*"))
        return folder_columns(path, next(matching, "/".join(patterns)))

    def _options(self, folders: Mapping[str, str]) -> ReadOptions:
        given = {option.name: getattr(self, option.name) for option in fields(ReadOptions) if option.name != "supplied"}
        return ReadOptions(**given, supplied=tuple(folders))

    def _format_of(self, path: str, options: ReadOptions) -> ReadFormatName:
        name = read_format_name(path, self.format)
        for option, formats in _FORMATS_THAT_TAKE.items():
            value = options.required if option == "columns" else getattr(options, option)
            if (value or value is False) and name not in formats:
                raise FileError(f"{option} applies to {', '.join(formats)} files, but {path} is {name}.")
        if options.header is False and not options.required:
            raise FileError(f"With header set to false, columns must name the columns of {path}.")
        return name
