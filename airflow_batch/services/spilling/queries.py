"""Orders lines by keys that were computed for them. DuckDB sees only the keys, and each line as opaque bytes."""

import logging
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

from airflow_batch.services.spilling.database import SpillMemoryError, database
from airflow_batch.services.spilling.scratch import CHUNK_BYTES, spill_memory, whole_lines
from airflow_batch.settings import MB

log = logging.getLogger(__name__)

_PIECE_BYTES = 256
"""DuckDB merges 122,880 rows at a time however wide they are, so a longer line is cut into several rows."""
_ROWS_PER_FETCH = 4096
_OVERHEAD_PER_LINE = 150
"""Roughly the bytes that Python needs for a line and its key, beyond their text."""
_LINES_PER_CHUNK = 1024


@dataclass(frozen=True)
class Key:
    """A column to order by. Nulls come last in either direction, and text is ordered as its UTF-8 is."""

    type: Literal["float64", "int64", "binary"] = "binary"
    descending: bool = False


@dataclass(frozen=True)
class Batch:
    keys: Sequence[Sequence[Any] | None]
    """For each `Key`, a value for each line, or None if they are all null."""
    lines: bytes | None
    """None in a table that has only keys."""


@dataclass(frozen=True)
class Relation:
    """Lines and their keys, as a table for DuckDB.

    Its columns in SQL are `key0`, `key1` and so on, `position`, and `piece`, which is a line or a part of one.
    """

    keys: Sequence[Key]
    batches: Callable[[], Iterator[Batch]]
    """Gives the same batches each time that it is called."""


def weight_of(size: int, lines: int) -> int:
    """Roughly the memory that lines of this total size take when Python holds them with their keys."""
    return size + _OVERHEAD_PER_LINE * lines


def sorted_lines(table: Relation) -> Generator[bytes, None, None]:
    """The lines in the order of their keys, in chunks. Lines with equal keys keep their order."""
    # Python is the faster up to about this size, as DuckDB takes a tenth of a second to start.
    room, held, rest = spill_memory() // 16, [], table.batches()
    for batch in rest:
        held.append(batch)
        lines = batch.lines or b""
        if (room := room - weight_of(len(lines), lines.count(b"\n"))) < 0:
            break
    else:
        yield from _sorted_in_memory(table.keys, held)
        return
    begun = [chain(iter(held), rest)]
    del held
    resumed = Relation(table.keys, lambda: begun.pop() if begun else table.batches())
    order = "".join(f"key{n} {'DESC' if key.descending else 'ASC'} NULLS LAST, " for n, key in enumerate(table.keys))
    yield from query_lines(f"SELECT piece FROM items ORDER BY {order}position", {"items": resumed})


def _sorted_in_memory(keys: Sequence[Key], batches: list[Batch]) -> Iterator[bytes]:
    parts = [split_lines(batch.lines or b"") for batch in batches]
    lines = list(chain.from_iterable(parts))
    order = list(range(len(lines)))
    # Each sort is stable, so sorting by the last key first leaves the first key in charge.
    for number, key in reversed(list(enumerate(keys))):
        if any(batch.keys[number] for batch in batches):
            columns = (batch.keys[number] or [None] * len(part) for batch, part in zip(batches, parts, strict=True))
            values: list[Any] = list(chain.from_iterable(columns))
            nulls = [place for place in order if values[place] is None]
            order = [place for place in order if values[place] is not None] if nulls else order
            order.sort(key=values.__getitem__, reverse=key.descending)
            order += nulls
    for start in range(0, len(order), _LINES_PER_CHUNK):
        yield b"\n".join([*map(lines.__getitem__, order[start : start + _LINES_PER_CHUNK]), b""])


def query_lines(sql: str, tables: Mapping[str, Relation]) -> Generator[bytes, None, None]:
    """The lines that the pieces in a query's one column add up to, in chunks. The query must fix their order.

    A join builds its hash table from its right side.
    """
    memory, given = spill_memory(), 0
    while True:
        try:
            skipped = 0
            for lines in whole_lines(_pieces(sql, tables, memory)):
                fresh = lines[given - skipped :] if skipped < given else lines
                skipped += len(lines)
                if fresh:
                    given += len(fresh)
                    yield fresh
            return
        except SpillMemoryError:
            # What DuckDB cannot spill grows with the width of the keys, and slowly with the length of the list.
            memory = max(2 * memory, 128 * MB)
            if memory > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2:
                raise
            log.warning("The list needs more than [batch] spill_memory_mb. Starting again with %d MB.", memory // MB)


def _pieces(sql: str, tables: Mapping[str, Relation], memory: int) -> Iterator[bytes]:
    streams = {name: _stream_of(table) for name, table in tables.items()}
    with closing(query_batches(sql, streams, memory, _ROWS_PER_FETCH)) as batches:
        for rows in batches:
            _, offsets, data = (pieces := rows.column(0)).buffers()
            bounds = memoryview(offsets).cast("i")
            start, stop = bounds[pieces.offset], bounds[pieces.offset + len(pieces)]
            for begin in range(start, stop, CHUNK_BYTES):
                yield data[begin : min(begin + CHUNK_BYTES, stop)].to_pybytes()


def query_batches(sql: str, streams: Mapping[str, "ArrowStream"], memory: int, rows: int) -> Generator[Any, None, None]:
    """A query's result, as Arrow record batches of so many rows."""
    with database(memory) as db:
        # DuckDB cannot know the length of a stream, so its guesses would only undo the query's own order.
        db.connection.execute("SET disabled_optimizers = 'join_order,build_side_probe_side'")
        for name, stream in streams.items():
            db.connection.register(name, stream)
        try:
            with db.connection.sql(sql).to_arrow_reader(rows) as reader:
                yield from reader
        except Exception:
            if error := next((stream.error for stream in streams.values() if stream.error), None):
                raise error from error.__cause__
            raise


@dataclass
class ArrowStream:
    """A table as DuckDB pulls it, a batch at a time and from any of its threads.

    Handed a `RecordBatchReader` itself, DuckDB would scan it through `pyarrow.dataset`, which reads far ahead.
    """

    schema: Any
    batches: Callable[[], Iterator[Any]]
    error: BaseException | None = None
    """What making a batch raised. Of that, DuckDB passes on only the text."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        import pyarrow as pa

        return pa.RecordBatchReader.from_batches(self.schema, self._watched()).__arrow_c_stream__(requested_schema)

    def _watched(self) -> Iterator[Any]:
        try:
            yield from self.batches()
        except GeneratorExit:
            raise
        except BaseException as error:
            self.error = error
            raise


def _stream_of(table: Relation) -> ArrowStream:
    import pyarrow as pa

    fields = [(f"key{number}", pa.type_for_alias(key.type)) for number, key in enumerate(table.keys)]
    schema = pa.schema([*fields, ("position", pa.int64()), ("piece", pa.binary())])

    def rows() -> Iterator[Any]:
        position = 0
        for batch in table.batches():
            pieces, owners = _cut(batch.lines) if batch.lines else (pa.nulls(len(batch.keys[0] or ())), None)
            keys = [
                pa.nulls(len(pieces), field.type) if values is None else pa.array(values, field.type)
                for values, field in zip(batch.keys, schema, strict=False)
            ]
            if owners is not None:
                keys = [key.take(owners) for key in keys]
            positions = pa.arange(position, position := position + len(pieces))
            if len(pieces):
                yield pa.record_batch([*keys, positions, pieces.cast(pa.binary())], schema)

    return ArrowStream(schema, rows)


def _cut(lines: bytes) -> tuple[Any, Any]:
    """An array of pieces that add up to `lines`, and for each the number of its line, unless each is a whole line."""
    import pyarrow as pa
    import pyarrow.compute as pc

    bare = pc.split_pattern(pa.array([lines], pa.binary()), b"\n").values[:-1]
    lengths, owners = pc.binary_length(bare), None
    if pc.max(lengths).as_py() < _PIECE_BYTES:
        offsets = pa.Array.from_buffers(pa.int32(), len(bare) + 1, [None, bare.buffers()[1]])
        bounds = pc.add(offsets, pa.arange(0, len(bare) + 1)).cast(pa.int32())  # Each piece keeps its line break.
    else:
        starts: list[int] = []
        numbers: list[int] = []
        start = 0
        for number, length in enumerate(lengths.to_pylist()):
            cuts = range(start, start := start + length + 1, _PIECE_BYTES)
            starts += cuts
            numbers += [number] * len(cuts)
        bounds, owners = pa.array([*starts, start], pa.int32()), pa.array(numbers)
    return pa.Array.from_buffers(pa.binary(), len(bounds) - 1, [None, bounds.buffers()[1], pa.py_buffer(lines)]), owners


def tagged(tags: Sequence[bytes], lines: Sequence[bytes]) -> bytes:
    """Lines that each carry a tag through a sort. A NUL sets it apart, since JSON cannot hold one."""
    pieces = [b"", b"\0", b"", b"\n"] * len(tags)
    pieces[0::4], pieces[2::4] = tags, lines
    return b"".join(pieces)


def untagged(chunk: bytes) -> tuple[list[bytes], list[bytes]]:
    """The tags and the lines that `tagged` put together."""
    pieces = chunk.replace(b"\0", b"\n").split(b"\n")
    return pieces[0:-1:2], pieces[1::2]


def split_lines(lines: bytes) -> list[bytes]:
    """`splitlines` would also cut at a carriage return, which JSON allows between tokens."""
    return lines.split(b"\n")[:-1]
