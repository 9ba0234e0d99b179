"""Writes Parquet, a row group at a time."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec import Raw

from airflow_batch.formats.arrow_types import to_array
from airflow_batch.formats.options import WriteOptions
from airflow_batch.formats.parquet_schema import Shape, shapes_of
from airflow_batch.formats.records import (
    column_blocks,
    columns_in,
    fields_of,
    known_columns,
    rows_in,
    settled_table,
    table_parts,
    write_in_one_pass,
)
from airflow_batch.lists.arrays import JSON, content, extremes, joined, texts_of, values_of
from airflow_batch.lists.stored import StoredList
from airflow_batch.settings import MB
from airflow_batch.values import decode, encode, may_have_long_numbers

_ROW_GROUP_SIZE = 16 * MB
_DICTIONARY_SIZE = MB // 8
"""A column with more distinct values than this holds gains little from a dictionary, and loses time to it."""


def write(data: Any, stream: BinaryIO, options: WriteOptions) -> int:
    return write_in_one_pass(_plain(data), stream, options, settled, _write)


def settled(data: Any, options: WriteOptions) -> WriteOptions:
    if options.schema is not None:
        return options
    options, known = settled_table(data := _plain(data), options), known_columns(data)
    columns = options.columns or {}
    shapes = shapes_of(columns, known)

    def survey(names: list[str]) -> None:
        for block in column_blocks(data, {name: columns[name] for name in names}):
            for name, values in zip(names, block, strict=True):
                shapes[name].add(values)

    survey([name for name, shape in shapes.items() if not shape.is_fixed])
    survey([name for name, shape in shapes.items() if shape.needs_second_pass()])
    return replace(options, schema=shapes)


def _plain(data: Any) -> Any:
    """Any stored list within a record becomes a plain one."""
    return decode(encode(data)) if isinstance(data, list) else data


def _write(data: Any, stream: BinaryIO, options: WriteOptions) -> int:
    schema, count = pa.schema({name: shape.arrow_type() for name, shape in options.schema.items()}), 0
    writer = pq.ParquetWriter(stream, schema, compression="zstd", dictionary_pagesize_limit=_DICTIONARY_SIZE)
    # Arrow compresses one row group on another core while Python prepares the next.
    with writer, ThreadPoolExecutor(1) as pool:
        writing: Future[None] | None = None
        for group in _row_groups(data, options, schema):
            if writing:
                writing.result()
            writing = pool.submit(writer.write_table, group)
            count += group.num_rows
        if writing:
            writing.result()
    return count


def _row_groups(data: Any, options: WriteOptions, schema: Any) -> Iterator[Any]:
    size, batches = 0, []
    for arrays in _array_blocks(data, options, schema.types):
        batches.append(pa.record_batch(arrays, schema=schema))
        if (size := size + batches[-1].get_total_buffer_size()) >= _ROW_GROUP_SIZE:
            yield pa.Table.from_batches(batches)
            size, batches = 0, []
    if batches:
        yield pa.Table.from_batches(batches)


def _array_blocks(data: Any, options: WriteOptions, types: list[Any]) -> Iterator[list[Any]]:
    columns, shapes = options.columns or {}, options.schema.values()
    if not isinstance(data, StoredList) or any(columns.values()):
        for block in column_blocks(data, columns, options.has_every_key):
            yield list(map(_array, block, types, shapes))
        return
    # The decoder checks the simple types. The others stay JSON, so that only they are searched for long numbers.
    names, fields, start = tuple(columns), tuple(map(_field_type, types)), 0
    for part in table_parts(data, names, options.has_every_key):
        if not isinstance(part, bytes):
            arrays = list(map(_array_of_column, map(part.column, names), types, shapes))
        elif rows := rows_in(part, names, fields, options.has_every_key):
            arrays = list(map(_array_of_field, fields_of(rows), types, shapes, fields))
        else:
            arrays = list(map(_array, columns_in(part, names, options.has_every_key, start), types, shapes))
        start += len(arrays[0])
        yield arrays


def _array_of_column(column: Any, arrow_type: Any, shape: Shape) -> Any:
    """A plain array as the type of its column in the file. Python takes over where Arrow might change a value."""
    if column.type == arrow_type and arrow_type != JSON:
        return column
    is_text = column.type == pa.string() or pa.types.is_temporal(column.type)
    with suppress(pa.ArrowInvalid):
        if is_text and (arrow_type in (pa.string(), pa.date32()) or pa.types.is_timestamp(arrow_type)):
            return texts_of(column).cast(arrow_type)
        if arrow_type == pa.float64() and not is_text and _are_short_numbers(texts := texts_of(column)):
            return texts.cast(arrow_type)
        if column.type == JSON and pa.types.is_nested(arrow_type) and _parses_exactly(arrow_type, column):
            return _parsed(column, arrow_type)
    return _array(values_of(column), arrow_type, shape)


def _are_short_numbers(texts: Any) -> bool:
    """Whether these texts of JSON are all numbers of which a float holds every digit."""
    return not content(texts).translate(None, b"-.0123456789") and (extremes(pc.binary_length(texts))[1] or 0) < 16


def _parses_exactly(arrow_type: Any, column: Any) -> bool:
    """Whether Arrow's JSON reader takes only the values that this type holds unchanged."""
    if pa.types.is_nested(arrow_type):
        members = (arrow_type.field(place).type for place in range(arrow_type.num_fields))
        return all(_parses_exactly(member, column) for member in members)
    if arrow_type == pa.float64():
        return not may_have_long_numbers(content(column))
    return arrow_type in (pa.string(), pa.int64(), pa.bool_())


def _parsed(column: Any, arrow_type: Any) -> Any:
    from pyarrow import json

    lines = content(joined('{"value":', texts_of(column).fill_null("null"), "}\n"))
    reading = json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
    parsing = json.ParseOptions(pa.schema({"value": arrow_type}), unexpected_field_behavior="error")
    return json.read_json(pa.BufferReader(lines), reading, parsing)["value"].combine_chunks()


def _field_type(arrow_type: Any) -> Any:
    if pa.types.is_temporal(arrow_type) or arrow_type in (pa.string(), pa.binary()):
        return str | None
    return {pa.int64(): int | None, pa.bool_(): bool | None}.get(arrow_type, Raw)


def _array_of_field(values: list[Any], arrow_type: Any, shape: Shape, field_type: Any) -> Any:
    if field_type is Raw:
        return _array(decode(encode(values)), arrow_type, shape)
    return _array(values, arrow_type, shape, is_checked=True)


def _array(values: list[Any], arrow_type: Any, shape: Shape, is_checked: bool = False) -> Any:
    if not (is_checked or shape.holds(values, arrow_type)):
        raise shape.refusal(f"holds a value that is not of its type, {arrow_type}")
    try:
        return to_array(values, arrow_type)
    except (ValueError, TypeError, OverflowError) as error:
        raise shape.refusal(f"holds a value that Parquet's {arrow_type} cannot hold exactly ({error})") from None
