"""Reads Parquet, a row group at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from airflow_batch.formats import text
from airflow_batch.formats.arrow_json import nanosecond_converter, python_values
from airflow_batch.formats.arrow_types import column_of
from airflow_batch.formats.chunk import Chunk
from airflow_batch.formats.files import File, FileError
from airflow_batch.formats.headers import find_header
from airflow_batch.formats.options import Part, ReadOptions
from airflow_batch.formats.table import Problems, TableReader
from airflow_batch.lists import arrays
from airflow_batch.lists.batches import ColumnBatch
from airflow_batch.settings import MB

_BATCH_ROWS, _BATCH_BLOCKS = 2048, 8
_LONGEST_ESCAPE = len("\\u0000")
_CHUNK_SIZE, _GATHERED_BLOCKS = MB, 32
_UNREADABLE = (ValueError, OverflowError, KeyError)
_ALREADY = {
    "integer": ("integer",),
    "number": ("integer", "decimal", "number"),
    "boolean": ("boolean",),
    "date": ("date", "timestamp", "timestamptz"),
    "datetime": ("timestamp", "timestamptz"),
}
"""For each declared type, the stored types whose values are of that type already."""


def _open(stream: BinaryIO, int96_unit: str, metadata: Any = None) -> Any:
    return pq.ParquetFile(
        stream,
        metadata=metadata,
        buffer_size=MB,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
        arrow_extensions_enabled=True,
    )


@contextmanager
def _opened(file: File) -> Iterator[tuple[BinaryIO, Any]]:
    with file.open(read_ahead=MB) as stream:
        try:
            yield stream, _open(stream, "us")
        except MemoryError:
            raise text.too_large(file.path) from None
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None) or (isinstance(error, OSError) and type(error) is not OSError):
                raise  # The disk or the network failed. Arrow's own OSErrors are about the data, and have no number.
            raise FileError(f"{file.path} is cut off or damaged, or is not Parquet: {error}") from None


def plan(file: File, options: ReadOptions) -> list[tuple[int, Part]]:
    if file.size < text.PIECE_SIZE // 8:  # Even well compressed, it is one piece, so it need not be opened here.
        return [(file.size, {})]
    with _opened(file) as (_, parquet):
        sizes = [parquet.metadata.row_group(index).total_byte_size for index in range(parquet.num_row_groups)]
    pieces: list[tuple[int, Part]] = []
    start, size, enough = 0, 0, text.piece_size(sum(sizes))
    for stop, group_size in enumerate(sizes, 1):
        size += group_size
        if size >= enough or stop == len(sizes):
            pieces.append((size, {"start": start, "stop": stop}))
            start, size = stop, 0
    return pieces or [(file.size, {})]


def read(file: File, options: ReadOptions, part: Part) -> Iterator[Chunk]:
    for chunk in read_batches(file, options, part, least_size=0):
        yield chunk if chunk.batch is None else replace(chunk, lines=chunk.batch.json_lines(), batch=None)


def read_batches(file: File, options: ReadOptions, part: Part, least_size: int | None = None) -> Iterator[Chunk]:
    """Rows are gathered until they have `least_size` bytes, or their row group ends."""
    least_size = _GATHERED_BLOCKS * text.BLOCK_SIZE if least_size is None else least_size
    with _opened(file) as (stream, parquet):
        reader = _Reader(file.path, stream, parquet, options)
        groups = [parquet.metadata.row_group(index) for index in range(part.get("stop", parquet.num_row_groups))]
        start = part.get("start", 0)
        number = 1 + sum(group.num_rows for group in groups[:start])
        for index, group in enumerate(groups[start:], start):
            row_size = group.total_byte_size // max(group.num_rows, 1)
            if row_size > text.max_record_size():
                raise text.too_large(f"{file.path}, from row {number}")
            for chunk in reader.chunks(index, row_size, number, least_size):
                yield chunk
                number += chunk.count + len(chunk.malformed)
        yield reader.table.summary(reader.stored, is_whole_file=not part)


class _Reader:
    def __init__(self, path: str, stream: BinaryIO, parquet: Any, options: ReadOptions) -> None:
        self._path, self._parquet = path, parquet
        schema = parquet.schema_arrow
        self._names: list[str] = schema.names
        if options.columns or len(set(self._names)) < len(self._names):
            _, names = find_header([self._names, self._names], replace(options, header=True), path)
            self._names = [name or "" for name in names]
        self.table = TableReader(path, list(self._names), options)
        declared = options.columns or {}
        self.stored = {
            name: column
            for name, column in zip(self._names, map(column_of, schema.types), strict=True)
            if name not in declared or column.type in _ALREADY.get(declared[name], ())
        }
        """The types of the columns that need no conversion to a declared type."""
        leaves = (parquet.schema.column(index) for index in range(len(parquet.schema)))
        self._int96 = [leaf.path for leaf in leaves if leaf.physical_type == "INT96" and leaf.path in schema.names]
        self._in_nanoseconds: Any = _open(stream, "ns", parquet.metadata) if self._int96 else None

    def chunks(self, group: int, row_size: int, number: int, least_size: int) -> Iterator[Chunk]:
        # A dictionary makes rows seem smaller than they are, so their number is bounded too.
        size = min(max(_BATCH_BLOCKS * text.BLOCK_SIZE // (row_size + 1), 1), _BATCH_ROWS)
        batches = _gathered(self._parquet.iter_batches(size, [group], use_threads=False), least_size)
        twins: Any = self._int96 and self._in_nanoseconds.iter_batches(size, [group], self._int96, use_threads=False)
        for gathered in batches:
            batch = pa.concat_batches(gathered) if len(gathered) > 1 else gathered[0]
            twin: Any = twins and pa.concat_batches(list(islice(twins, len(gathered))))
            columns = batch.columns
            for name in self._int96:
                position = batch.schema.names.index(name)
                columns[position] = self._with_nanoseconds(columns[position], twin[name], self._names[position])
            step = max(len(batch) * (_CHUNK_SIZE + least_size) // max(batch.nbytes, 1), 1)
            for start in range(0, len(batch), step):
                yield self._chunk([column.slice(start, step) for column in columns], number + start)
            number += len(batch)

    def _with_nanoseconds(self, micro: Any, nano: Any, name: str) -> Any:
        """An INT96 time is read twice. In nanoseconds it wraps around after 2262, but its last digits are right."""
        counts = micro.cast(pa.int64())
        rests = pc.subtract(nano.cast(pa.int64()), pc.multiply(counts, 1000))
        if not pc.any(pc.not_equal(rests, 0)).as_py():
            return micro
        if name in self.stored:
            self.stored[name] = column_of(nano.type)
        spell = nanosecond_converter(nano.type)
        pairs = zip(counts.to_pylist(), rests.to_pylist(), strict=True)
        try:
            return pa.array([None if count is None else spell(count * 1000 + rest) for count, rest in pairs])
        except OverflowError:
            raise FileError(f"{self._path}: the column {name!r} has a time outside the years 1 to 9999.") from None

    def _chunk(self, columns: list[Any], number: int) -> Chunk:
        problems: Problems = {}
        plain = [self._plain(column, name, problems) for column, name in zip(columns, self._names, strict=True)]
        batch, limit = ColumnBatch.of(self._names, plain), text.max_record_size()
        if problems:
            batch = batch.filter(pa.array([index not in problems for index in range(len(batch))]))
        if _LONGEST_ESCAPE * batch.size > limit and max(map(len, batch.json_lines().split(b"\n"))) > limit:
            raise text.too_large(f"{self._path}, from row {number}")

        def place(index: int) -> tuple[str, int]:
            return ", ".join(str(_values(column.slice(index, 1), "", {})[0]) for column in columns), number + index

        return Chunk(len(batch), b"", self.table.malformed(problems, place), batch=batch)

    def _plain(self, column: Any, name: str, problems: Problems) -> Any:
        if name in self.stored and (plain := arrays.plain(column)) is not None:
            return plain
        return arrays.array_of(self.table.convert(_values(column, name, problems), name, problems, is_text=False))


def _gathered(batches: Iterator[Any], least_size: int) -> Iterator[list[Any]]:
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        if (size := size + batch.get_total_buffer_size()) >= least_size:
            yield held
            held, size = [], 0
    yield from filter(None, [held])


def _values(column: Any, name: str, problems: Problems) -> list[Any]:
    with suppress(*_UNREADABLE):
        return python_values(column)
    values: list[Any] = [None] * len(column)
    for index in range(len(column)):
        try:
            [values[index]] = python_values(column.slice(index, 1))
        except _UNREADABLE as error:
            problems.setdefault(index, f"Column {name!r} cannot be read: {error}")
    return values
