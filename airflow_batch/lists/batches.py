"""Records that are held as Arrow columns. Importing this module imports pyarrow."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import pyarrow as pa

from airflow_batch.expressions import Program, struct, variable
from airflow_batch.expressions.streams import Block
from airflow_batch.lists import arrays
from airflow_batch.lists.parts import Part, PartedList
from airflow_batch.values import blocks_of, decode_lines

_DIGITS_OF_A_FLOAT = 15
_TEXTS = (pa.string().id, arrays.JSON.id)


class ColumnBatch(PartedList):
    """About a megabyte of records that all have the same keys, with a plain array for each key (see `arrays`).

    A column's type may differ from one batch of a list to the next.
    """

    def __init__(self, arrow: Any) -> None:
        self.arrow = arrow
        """A `pyarrow.RecordBatch` with at least one column."""
        self.names: list[str] = arrow.schema.names

    @classmethod
    def of(cls, names: Sequence[str], columns: Sequence[Any]) -> "ColumnBatch":
        return cls(pa.RecordBatch.from_arrays(list(columns), list(names)))

    @classmethod
    def concatenated(cls, batches: list["ColumnBatch"]) -> "ColumnBatch":
        """One batch for several that have the same schema."""
        return batches[0] if len(batches) == 1 else cls(pa.concat_batches([batch.arrow for batch in batches]))

    @classmethod
    def deserialized(cls, schema: bytes, body: bytes) -> "ColumnBatch":
        arrow = pa.ipc.read_record_batch(pa.py_buffer(body), pa.ipc.read_schema(pa.py_buffer(schema)))
        arrow.validate()
        return cls(arrow)

    def serialized(self) -> tuple[Any, Any]:
        """Buffers with its schema and its body, as Arrow's IPC messages."""
        return self.arrow.schema.serialize(), self.arrow.serialize()

    def __len__(self) -> int:
        return len(self.arrow)

    def __bool__(self) -> bool:
        return len(self) > 0

    def parts(self) -> Iterator[Part]:
        yield self

    def blocks(self) -> Iterator[Block]:
        return blocks_of(decode_lines(self.json_lines()))

    def lines(self) -> Iterator[bytes]:
        yield self.json_lines()

    def json_lines(self) -> bytes:
        return arrays.content(arrays.json_objects(self.names, self.arrow.columns, "\n"))

    @cached_property
    def size(self) -> int:
        """A lower bound of the bytes of `json_lines`."""
        size = len(self) * (sum(len(name) + len('"":,') for name in self.names) + len("}\n"))
        for place, kind in enumerate(self.arrow.schema.types):
            start, stop = arrays.bounds(self.arrow.column(place)) if kind.id in _TEXTS else (0, len(self))
            size += stop - start
        return size

    @property
    def short_numbers(self) -> bool:
        """Whether floats are known to hold all its numbers."""
        return not any(
            kind == arrays.JSON or (pa.types.is_decimal(kind) and kind.precision > _DIGITS_OF_A_FLOAT)
            for kind in self.arrow.schema.types
        )

    def column(self, name: str) -> Any:
        """A key's array, which has only nulls if the records lack that key."""
        place = self.arrow.schema.get_field_index(name)
        return pa.nulls(len(self)) if place < 0 else self.arrow.column(place)

    def values(self, name: str) -> Block:
        return arrays.values_of(self.column(name))

    def records(self, fields: Collection[str] | None) -> Block:
        """The records with only these keys, or with all."""
        if fields is None:
            return decode_lines(self.json_lines())
        names = tuple(name for name in self.names if name in fields)
        return _record_maker(names)(*map(self.values, names)) if names else [{}] * len(self)

    def mapped(
        self, function: Callable[[Block], Block], fields: Collection[str] | None, to_array: Callable[[Block], Any]
    ) -> Any:
        """The array of what `function` gives for each record of a block, of which it reads only these fields.

        If that is one field, the function sees each distinct value once.
        """
        names = [name for name in self.names if fields is None or name in fields]
        if len(names) != 1:
            return to_array(function(self.records(fields)))
        column = self.column(names[0])
        # As floats, 0.0 and -0.0 would be one value.
        coded = (column.view(pa.int64()) if column.type == pa.float64() else column).dictionary_encode("encode")
        distinct = ColumnBatch.of(names, [coded.dictionary.view(column.type)])
        return to_array(function(distinct.records(names))).take(coded.indices)

    def slice(self, start: int, stop: int) -> "ColumnBatch":
        return ColumnBatch(self.arrow.slice(start, stop - start))

    def filter(self, flags: Any) -> "ColumnBatch":
        return ColumnBatch(self.arrow.filter(flags))

    def compress(self, flags: bytes | bytearray) -> "ColumnBatch":
        """The records whose byte is not 0."""
        return self.filter(pa.Array.from_buffers(pa.uint8(), len(flags), [None, pa.py_buffer(flags)]).cast(pa.bool_()))

    def with_values(self, added: Mapping[str, Block]) -> "ColumnBatch":
        """The batch with further keys, and the JSON values of each."""
        return ColumnBatch.of([*self.names, *added], [*self.arrow.columns, *map(arrays.array_of, added.values())])

    def with_column(self, name: str, column: Any) -> "ColumnBatch":
        """As with a key of an object, a column that is already there keeps its place."""
        columns = dict(zip(self.names, self.arrow.columns, strict=True)) | {name: column}
        return ColumnBatch.of(list(columns), list(columns.values()))

    def with_constant(self, name: str, value: Any) -> "ColumnBatch":
        return self.with_column(name, pa.repeat(arrays.array_of([value])[0], len(self)))

    def respelt(self) -> "ColumnBatch":
        """The batch with its numbers spelt as they are after a record has been decoded and encoded: 2.50 as 2.5."""
        columns = [
            column if arrays.is_spelt_as_in_python(column) else arrays.array_of(arrays.values_of(column))
            for column in self.arrow.columns
        ]
        return ColumnBatch.of(self.names, columns)


@lru_cache(maxsize=256)
def _record_maker(names: tuple[str, ...]) -> Callable[..., Block]:
    """A function from lists of values to the objects with these keys. Written out, it is far faster than `dict`."""
    program, cells = Program(), [f"cell{number}" for number in range(len(names))]
    record = program.value(struct(dict(zip(names, map(variable, cells), strict=True))))
    with program.block("def records(*columns):"):
        program.line(f"return [{record} for {', '.join(cells)} in {'zip(*columns)' if cells[1:] else 'columns[0]'}]")
    return program.build("records")
