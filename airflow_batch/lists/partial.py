"""Stored records of which only some fields are decoded, and to whose own JSON or columns new keys are added."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import compress
from operator import attrgetter
from typing import TYPE_CHECKING, Any, overload

import msgspec

from airflow_batch.expressions import Program
from airflow_batch.expressions.fields import Fields
from airflow_batch.lists.stored import BlockDecoder, decode_block, split_lines
from airflow_batch.lists.writing import SegmentWriter
from airflow_batch.values import decode, encode_block, exact_number

if TYPE_CHECKING:
    from airflow_batch.lists.batches import ColumnBatch

_SHORT_LINE_BYTES = 128


class PartialCodec(BlockDecoder):
    """Reads stored records into the structs that `fields` describes, and writes what has been added to them."""

    def __init__(self, fields: Fields, writes_records: bool) -> None:
        """Without `writes_records`, the loop makes new values, and needs a whole record only to show it."""
        self._writes_records = writes_records
        self.fields, self._struct = fields, (struct := fields.struct())
        self._fast, self._exact = msgspec.json.Decoder(struct), msgspec.json.Decoder(struct, float_hook=exact_number)
        self._adds_keys, self._unset_read = bool(fields.added), _unsetter(fields.read.values())

    def of_batch(self, batch: "ColumnBatch") -> Sequence[Any]:
        if not self.fields.fit(batch.names):
            return decode_block(batch.json_lines(), batch.short_numbers)
        columns = list(map(batch.values, self.fields.positional))
        structs = list(map(self._struct, *columns)) if columns else [self._struct() for _ in range(len(batch))]
        return _OfBatch(self, structs, batch)

    def __call__(self, lines: bytes, short_numbers: bool) -> Sequence[Any]:
        """`PartialRecords`, or a plain list if any of the records does not fit."""
        try:
            structs = (self._fast if short_numbers else self._exact).decode_lines(lines)
        except msgspec.ValidationError:
            return decode_block(lines, short_numbers)
        if not self._writes_records:
            return _OfLines(self, structs, lines, short_numbers)
        heads = _heads(lines, len(structs))
        # A comma can follow only a member, so an empty object does not fit. White space sorts before a key's quote.
        if len(heads) != len(structs) or min(heads) < b'{"':
            return decode_block(lines, short_numbers)
        return _OfLines(self, structs, heads, short_numbers)

    def encode(self, heads: list[bytes], structs: list[Any]) -> tuple[bytes, bool]:
        """The records' lines, and whether floats hold all the added numbers. The structs lose their other fields."""
        if not self._adds_keys:
            return b"}\n".join([*heads, b""]), True
        self._unset_read(structs)
        added, short_numbers = encode_block(structs)
        # Each line's opening brace becomes a comma. To replace a single byte is much the faster way.
        tails = added.replace(b"{", b",", len(structs))
        if b"{" in tails:  # Some value has a brace too.
            tails = b"," + added[1:].replace(b"\n{", b"\n,")
        parts = heads * 2
        parts[::2], parts[1::2] = heads, split_lines(tails)
        return b"".join(parts), short_numbers


class PartialRecords(Sequence[Any]):
    """As a sequence it gives the whole records as they were stored, and decodes each when it is asked for."""

    heads: list[bytes]
    """Each record's JSON without its closing brace."""

    def __init__(self, codec: PartialCodec, structs: list[Any]) -> None:
        self.codec, self.structs = codec, structs

    def __len__(self) -> int:
        return len(self.structs)

    @overload
    def __getitem__(self, place: int) -> Any: ...
    @overload
    def __getitem__(self, place: slice) -> "PartialRecords": ...
    def __getitem__(self, place: int | slice) -> Any:
        if not isinstance(place, slice):
            return decode(self.heads[place] + b"}")
        start, stop, _ = place.indices(len(self))
        return self if stop - start == len(self) else self._between(start, stop)

    @abstractmethod
    def _between(self, start: int, stop: int) -> "PartialRecords": ...

    @abstractmethod
    def write(self, flags: bytes | bytearray, structs: list[Any], output: SegmentWriter) -> None:
        """Writes the records that `flags` selects, with the keys that have been added to these structs of theirs."""


class _OfLines(PartialRecords):
    def __init__(self, codec: PartialCodec, structs: list[Any], text: list[bytes] | bytes, short_numbers: bool) -> None:
        """`text` is their `heads`, or the lines from which those are cut if they are needed."""
        super().__init__(codec, structs)
        self._text, self._short_numbers = text, short_numbers

    @cached_property
    def heads(self) -> list[bytes]:  # type: ignore[override]
        text = self._text
        return [line.rstrip()[:-1] for line in split_lines(text)] if isinstance(text, bytes) else text

    def _between(self, start: int, stop: int) -> PartialRecords:
        return _OfLines(self.codec, self.structs[start:stop], self.heads[start:stop], self._short_numbers)

    def write(self, flags: bytes | bytearray, structs: list[Any], output: SegmentWriter) -> None:
        output.add(structs, partial(self._encode, flags))

    def _encode(self, flags: bytes | bytearray, structs: list[Any]) -> tuple[bytes, bool]:
        heads = self.heads if len(structs) == len(self.heads) else list(compress(self.heads, flags))
        lines, short_numbers = self.codec.encode(heads, structs)
        return lines, short_numbers and self._short_numbers


class _OfBatch(PartialRecords):
    def __init__(self, codec: PartialCodec, structs: list[Any], batch: "ColumnBatch") -> None:
        super().__init__(codec, structs)
        self._batch = batch

    @cached_property
    def heads(self) -> list[bytes]:  # type: ignore[override]
        return self._batch.json_lines().split(b"}\n")[:-1]

    def _between(self, start: int, stop: int) -> PartialRecords:
        return _OfBatch(self.codec, self.structs[start:stop], self._batch.slice(start, stop))

    def write(self, flags: bytes | bytearray, structs: list[Any], output: SegmentWriter) -> None:
        batch = self._batch if len(structs) == len(self) else self._batch.compress(flags)
        added = {key: list(map(attrgetter(attribute), structs)) for key, attribute in self.codec.fields.added.items()}
        output.add_batch(batch.with_values(added))


def _heads(lines: bytes, count: int) -> list[bytes]:
    """The lines that end in a brace, without it. `rsplit` costs the least for each line, but the most for each byte."""
    if len(lines) < count * _SHORT_LINE_BYTES:
        return lines.rsplit(b"}\n")[:-1]
    return [line[:-2] for line in split_lines(lines) if line.endswith(b"}\n")]


def _unsetter(attributes: Iterable[str]) -> Callable[[list[Any]], None]:
    """msgspec leaves out a field that is unset. Written out, the loop is several times as fast as with `setattr`."""
    program = Program()
    with program.block("def unset(structs):"), program.block("for struct in structs:"):
        for attribute in attributes:
            program.line(f"struct.{attribute} = {program.constant(msgspec.UNSET)}")
    return program.build("unset")
