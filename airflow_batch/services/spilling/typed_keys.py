"""The values of keys as Arrow arrays that compare, in DuckDB, just as expressions compare those values."""

from collections.abc import Sequence
from functools import cache
from itertools import repeat
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_batch.expressions.arithmetic import ROUNDER
from airflow_batch.expressions.ordering import sort_keys
from airflow_batch.expressions.streams import Array
from airflow_batch.lists import arrays
from airflow_batch.lists.parts import Part
from airflow_batch.services.spilling.items import ItemKey, UnsuitedError, decoder_for

MILLION = 10**6


class KeyReader:
    """Computes keys for the parts of a list. One that only names a column of a batch needs no Python."""

    def __init__(self, items: Array, keys: Sequence[ItemKey], checks: bool = True) -> None:
        for key in keys if checks else ():
            key.check(items)
        self._keys, self._decode = keys, decoder_for(items, keys)

    def columns(self, part: Part) -> list[list[Any]]:
        """For each key, its plain array, or one for each member if it is a list of columns."""
        if not isinstance(part, bytes):
            return [
                list(map(part.column, key.columns)) or [part.mapped(key.values, key.fields, _array)]
                for key in self._keys
            ]
        block = self._decode(part)
        column = cache(lambda name: _array(list(map(dict.get, block, repeat(name)))))
        try:
            return [list(map(column, key.columns)) or [_array(key.values(block))] for key in self._keys]
        except TypeError:  # Some item is no object.
            raise UnsuitedError from None


def _array(values: list[Any]) -> Any:
    return arrays.array_of(values) if (array := arrays.uniform(values)) is None else array


def for_equality(column: Any) -> Any:
    """A column in which two values are equal if, and only if, those of the plain array are."""
    if column.type == arrays.JSON or pa.types.is_decimal(column.type):
        values = arrays.values_of(column)
        if (column := arrays.uniform(values)) is None:
            column = _floats(values)
    return pc.add(column, 0.0) if column.type == pa.float64() else column  # This makes 0.0 of -0.0.


def for_order(column: Any) -> Any:
    """The same for their order, in which a time with a zone counts as its instant."""
    column = for_equality(column)
    if column.type == pa.string() and b":" in arrays.content(column):
        coded = column.dictionary_encode()
        return pa.array(sort_keys(coded.dictionary.to_pylist(), ""), pa.string()).take(coded.indices)
    return column


def for_output(column: Any) -> Any:
    """A column in which equal values are also spelt alike, so that any of them can stand for the first."""
    if column.type == arrays.JSON or pa.types.is_decimal(column.type):
        column = arrays.uniform(arrays.values_of(column))
    if column is None or (column.type == pa.float64() and arrays.some(pc.equal(column.view(pa.int64()), -(2**63)))):
        raise UnsuitedError  # It has both 2 and 2.0, perhaps, or it has -0.0.
    return column


def summands(column: Any) -> list[Any]:
    """Two columns of integers, of which a row has at most one: the number if it is an integer, or its millionths."""
    wholes, floats = pa.nulls(len(column), pa.int64()), pa.nulls(len(column), pa.float64())
    if column.type == arrays.JSON or pa.types.is_decimal(column.type):
        values = arrays.values_of(column)
        if (column := arrays.uniform(values)) is None:
            is_whole = pa.array([type(value) is int for value in values])
            mixed = _floats(values)
            wholes, column = pc.if_else(is_whole, mixed, None).cast(pa.int64()), pc.if_else(is_whole, None, mixed)
    if column.type == pa.int64():
        return [column, wholes]
    if column.type == pa.float64():
        floats = column
    elif column.type != pa.null():
        raise UnsuitedError
    # As in `arithmetic`: a float of 15 digits stands for a whole number of millionths if it can be scaled back.
    scaled = pc.subtract(pc.add(pc.multiply(floats, 1e6), ROUNDER), ROUNDER)
    if (pc.max(pc.abs(floats)).as_py() or 0) >= 1e9 or not arrays.every(pc.equal(pc.divide(scaled, 1e6), floats)):
        raise UnsuitedError
    return [wholes, scaled.cast(pa.int64())]


def _floats(values: list[Any]) -> Any:
    """Integers and floats, all as floats, which must hold them exactly."""
    if set(map(type, values)) <= {int, float, type(None)}:
        try:
            return pa.array(values, pa.float64())
        except (pa.ArrowInvalid, OverflowError):
            pass
    raise UnsuitedError
