"""The records that are to be written, as lines or as columns."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, BinaryIO

import msgspec

from airflow_batch.columns import Column
from airflow_batch.errors import BatchError, did_you_mean
from airflow_batch.expressions.errors import described
from airflow_batch.formats.cells import CellError, Cells
from airflow_batch.formats.findings import rival_cells
from airflow_batch.formats.headers import are_field_names
from airflow_batch.formats.options import ColumnType, WriteOptions
from airflow_batch.lists.parts import Part, lines_in
from airflow_batch.lists.stored import StoredList
from airflow_batch.values import (
    NUMBERS,
    LazyList,
    blocks_of,
    decode_lines,
    encode_lines,
    exact_number,
    may_have_long_numbers,
    preview,
    to_text,
)

Declared = Mapping[str, ColumnType | None]
"""The names of the columns to write, each with the type to which its values are converted, if any."""

_NULL = type(None)
_ALREADY: dict[str, set[type]] = {
    "string": {str, _NULL},
    "integer": {int, _NULL},
    "number": {*NUMBERS, _NULL},
    "boolean": {bool, _NULL},
    "date": {_NULL},
    "datetime": {_NULL},
}


class UnwritableError(BatchError):
    """The data does not fit the file's format."""


def lines_of(data: Any, options: WriteOptions) -> Iterator[bytes]:
    """JSON Lines. Those of a stored list are copied without being decoded."""
    if options.columns:
        names = columns_of(data, options)
        return (
            encode_lines([dict(zip(names, row, strict=True)) for row in zip(*block, strict=True)])
            for block in column_blocks(data, names)
        )
    return filter(None, data.lines() if isinstance(data, LazyList) else map(encode_lines, blocks_of(_listed(data))))


def known_columns(data: Any) -> Mapping[str, Column]:
    return (data.columns or {}) if isinstance(data, LazyList) else {}


def columns_of(data: Any, options: WriteOptions) -> Declared:
    """The declared columns, each of which some record must have, or else all keys in order of first appearance."""
    declared = options.columns or {}
    if options.is_settled:
        return declared
    names = dict.fromkeys(known_columns(data))
    for block in () if names else _objects(data):
        if not names.keys() >= set().union(*block):
            names |= dict.fromkeys(chain.from_iterable(block))
        if declared and names.keys() >= declared.keys():
            break
    if (missing := [name for name in declared if name not in names]) and data:
        hint = did_you_mean(missing[0], names)
        raise UnwritableError(f"columns names {', '.join(map(repr, missing))}, which no record has. {hint}".strip())
    if not names and data:
        raise UnwritableError("A table needs a column, and no record has a key.")
    return declared or names


def settled_table(data: Any, options: WriteOptions) -> WriteOptions:
    if options.is_settled:
        return options
    return replace(options, columns=columns_of(data, options), is_settled=True, has_every_key=not options.columns)


def settled_json(data: Any, options: WriteOptions) -> WriteOptions:
    """JSON has no columns, unless they are declared."""
    return settled_table(data, options) if options.columns else options


def write_in_one_pass(
    data: Any,
    stream: BinaryIO,
    options: WriteOptions,
    settled: Callable[[Any, WriteOptions], WriteOptions],
    write: Callable[[Any, BinaryIO, WriteOptions], int],
) -> int:
    """Writes with the columns of the first records, and starts again with those of all if a later one does not fit.

    That takes a stream that can be taken back, which a compressed or remote one cannot.
    """
    is_local = isinstance(stream, io.BufferedWriter) and stream.seekable()
    if is_local and isinstance(data, LazyList) and not options.is_settled:
        start = stream.tell()
        with suppress(UnwritableError):
            return write(data, stream, settled(_FirstRecords(data), options))
        stream.seek(start)
        stream.truncate()
    return write(data, stream, settled(data, options))


class _FirstRecords(LazyList):
    def __init__(self, whole: LazyList) -> None:
        self.columns, self._block = whole.columns, next(filter(None, whole.lines()), b"")

    def blocks(self) -> Iterator[list[Any]]:
        yield decode_lines(self._block)


def column_blocks(data: Any, columns: Declared, has_every_key: bool = False) -> Iterator[list[list[Any]]]:
    """Block by block, the values of each column, as its declared type. A missing key is null."""
    names, start = tuple(columns), 0
    cells = {name: Cells(kind, reads_currency=False) for name, kind in columns.items() if kind}
    parts: Iterator[Any] = table_parts(data, names, has_every_key) if isinstance(data, StoredList) else _objects(data)
    for part in parts if names else ():
        if isinstance(part, bytes):
            block = columns_in(part, names, has_every_key, start)
        elif isinstance(part, list):
            block = _transposed(part, names, has_every_key)
        else:
            block = list(map(part.values, names))
        yield [
            _typed(values, name, cells[name], start) if name in cells else values
            for name, values in zip(names, block, strict=True)
        ]
        start += len(block[0])


def table_parts(data: StoredList, names: tuple[str, ...], has_every_key: bool) -> Iterator[Part]:
    """The list's parts. A batch with a column that must not be left out comes as lines, whose reader refuses it."""
    for part in data.parts():
        has_others = has_every_key and not isinstance(part, bytes) and not set(part.names).issubset(names)
        yield lines_in(part) if has_others else part


def rows_in(lines: bytes, names: tuple[str, ...], types: tuple[Any, ...], has_every_key: bool) -> list[Any] | None:
    """A struct for each line, which is far faster to make than a dict. None unless each field is of its type.

    A field whose type is `msgspec.Raw` holds the JSON of its value.
    """
    if not are_field_names(names):
        return None
    decoder = _row_decoder(names, types, has_every_key, is_exact=Any in types and may_have_long_numbers(lines))
    try:
        return decoder.decode_lines(lines)
    except msgspec.ValidationError:
        return None


@lru_cache(maxsize=16)
def _row_decoder(
    names: tuple[str, ...], types: tuple[Any, ...], has_every_key: bool, is_exact: bool
) -> msgspec.json.Decoder[Any]:
    renamed = {f"field_{index}": name for index, name in enumerate(names)}
    fields = list(zip(renamed, types, repeat(None)))
    row = msgspec.defstruct("Row", fields, rename=renamed, forbid_unknown_fields=has_every_key, gc=False)
    return msgspec.json.Decoder(row, float_hook=exact_number if is_exact else None)


def fields_of(rows: list[Any]) -> list[list[Any]]:
    """The values of each field of these structs."""
    return [list(map(attrgetter(field), rows)) for field in rows[0].__struct_fields__]


def columns_in(lines: bytes, names: tuple[str, ...], has_every_key: bool, start: int) -> list[list[Any]]:
    """The values of each column in JSON Lines, whose first record has the index `start`."""
    if rows := rows_in(lines, names, (Any,) * len(names), has_every_key):
        return fields_of(rows)
    return _transposed(_checked(decode_lines(lines), start), names, has_every_key)


def _transposed(block: list[dict[str, Any]], names: tuple[str, ...], has_every_key: bool) -> list[list[Any]]:
    if has_every_key and (others := set().union(*block).difference(names)):
        raise UnwritableError(f"A record has the key {min(others)!r}, which is not among its list's columns.")
    return [list(map(dict.get, block, repeat(name))) for name in names]


def _typed(values: list[Any], name: str, cells: Cells, start: int) -> list[Any]:
    if set(map(type, values)) <= _ALREADY[cells.kind]:
        return values
    if cells.kind == "string":
        return [value if value is None else to_text(value) for value in values]
    typed: list[Any] = []
    try:
        for value in values:
            typed.append(cells.convert(value))
    except CellError as error:
        raise UnwritableError(f"Record {start + len(typed)}, column {name!r}: {error.problem}.") from None
    if rivals := rival_cells(cells.conventions):
        raise UnwritableError(f"The column {name!r} has both {rivals[0]}, which follow different conventions.")
    return typed


def _listed(data: Any) -> list[Any] | LazyList:
    if not isinstance(data, list | LazyList):
        raise UnwritableError(f"data must be a list, but is {described(data)}")
    return data


def _objects(data: Any) -> Iterator[list[dict[str, Any]]]:
    start = 0
    for block in filter(None, blocks_of(_listed(data))):
        yield _checked(block, start)
        start += len(block)


def _checked(block: list[Any], start: int) -> list[dict[str, Any]]:
    if set(map(type, block)) != {dict}:
        index, record = next(each for each in enumerate(block, start) if type(each[1]) is not dict)
        raise UnwritableError(f"A row is made of an object, but record {index} is {preview(record)}.")
    return block
