"""Stored records of which only some fields are decoded, and to whose own JSON new keys are appended."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, overload

import msgspec

from airflow_batch.expressions import Program
from airflow_batch.expressions.fields import Fields
from airflow_batch.lists.stored import decode_block, split_lines
from airflow_batch.values import decode, encode_block, exact_number

_SHORT_LINE_BYTES = 128


class PartialCodec:
    """Reads JSON Lines into the structs that `fields` describes, and writes what has been added to them."""

    def __init__(self, fields: Fields) -> None:
        struct = fields.struct()
        self._fast, self._exact = msgspec.json.Decoder(struct), msgspec.json.Decoder(struct, float_hook=exact_number)
        self._adds_keys, self._unset_read = bool(fields.added), _unsetter(fields.read.values())

    def decode(self, lines: bytes, short_numbers: bool) -> Sequence[Any]:
        """`PartialRecords`, or a plain list if any of the records does not fit."""
        try:
            structs = (self._fast if short_numbers else self._exact).decode_lines(lines)
        except msgspec.ValidationError:
            return decode_block(lines, short_numbers)
        heads = _heads(lines, len(structs))
        # A comma can follow only a member, so an empty object does not fit. White space sorts before a key's quote.
        if len(heads) != len(structs) or min(heads) < b'{"':
            return decode_block(lines, short_numbers)
        return PartialRecords(self, structs, heads, short_numbers)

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


@dataclass(frozen=True)
class PartialRecords(Sequence[Any]):
    """As a sequence it gives the whole records as they were stored, and decodes each when it is asked for."""

    codec: PartialCodec
    structs: list[Any]
    heads: list[bytes]
    """Each record's JSON without its closing brace."""
    short_numbers: bool

    def __len__(self) -> int:
        return len(self.heads)

    @overload
    def __getitem__(self, place: int) -> Any: ...
    @overload
    def __getitem__(self, place: slice) -> "PartialRecords": ...
    def __getitem__(self, place: int | slice) -> Any:
        if isinstance(place, slice):
            return PartialRecords(self.codec, self.structs[place], self.heads[place], self.short_numbers)
        return decode(self.heads[place] + b"}")

    def encode(self, flags: bytes | bytearray, structs: list[Any]) -> tuple[bytes, bool]:
        """As `values.encode_block`, for the structs of the records that `flags` selects."""
        heads = self.heads if len(structs) == len(self.heads) else list(compress(self.heads, flags))
        lines, short_numbers = self.codec.encode(heads, structs)
        return lines, short_numbers and self.short_numbers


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
