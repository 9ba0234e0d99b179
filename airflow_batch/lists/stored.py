"""Reading a stored list."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from io import SEEK_CUR, BufferedWriter, BytesIO, FileIO
from itertools import compress
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar, cast

from msgspec import Struct

from airflow_batch.columns import Columns
from airflow_batch.lists.parts import Part, PartedList, lines_in, side_by_side
from airflow_batch.settings import MB
from airflow_batch.store import Store
from airflow_batch.store.copying import copy_in_kernel, start_writeback
from airflow_batch.store.local import LocalStore
from airflow_batch.values import FLOAT_DECODER, decode, decode_lines

if TYPE_CHECKING:
    from airflow_batch.lists.batches import ColumnBatch


FRAME = struct.Struct("<QQQ")
"""What comes before each part in a file of frames: its number of items, and the bytes of its schema and its body.

Those two are Arrow's IPC messages. Without a schema, the body is JSON Lines.
"""

_WIDE_BYTES, _MOST_ROWS = 1024, 2048
_Block = TypeVar("_Block", bound=Sequence[Any])


class Segment(Struct, omit_defaults=True):
    """One file of items, and what pushdowns made of it as it was written. An empty one has no file."""

    key: str
    count: int
    size: int
    """The bytes of its items as JSON Lines. For columns that exceed `Limits.pushdown_bytes`, it is a lower bound."""
    folds: dict[str, Any] = {}
    lists: dict[str, "Segment"] = {}
    short_numbers: bool = False
    """Floats are known to hold all of its numbers, so a reader need not search for long ones."""
    source: "Segment | None" = None
    """If given, the items are some of that segment's, and the file has a byte for each of those: 1 if it is kept."""
    frame_bytes: int = 0
    """If not 0, the size of the file, which is then made of frames (see `FRAME`). Otherwise it is JSON Lines."""

    def files(self) -> Iterator[tuple[str, int]]:
        """The key and size of its file and of its pushdowns' files."""
        if self.count:
            yield self.key, self.source.count if self.source else self.frame_bytes or self.size
        for derived in self.lists.values():
            yield from derived.files()


def split_lines(lines: bytes) -> list[bytes]:
    """Each line with its line feed. `bytes.splitlines` takes several times as long, and also cuts at a return."""
    return BytesIO(lines).readlines()


def cut_lines(lines: bytes, size: int) -> Iterator[bytes]:
    """Pieces of about this size, each of which ends with a whole line."""
    stream = BytesIO(lines)
    while piece := stream.read(size) + stream.readline():
        yield piece


def decode_block(lines: bytes, short_numbers: bool) -> list[Any]:
    return FLOAT_DECODER.decode_lines(lines) if short_numbers else decode_lines(lines)


def _part(schema: bytes, body: bytes, start: int) -> Part:
    """A frame's items, from this one on."""
    if not schema:
        return b"".join(split_lines(body)[start:]) if start else body
    from airflow_batch.lists.batches import ColumnBatch

    batch = ColumnBatch.deserialized(schema, body)
    return batch.slice(start, len(batch)) if start else batch


class BlockDecoder(ABC):
    """In the place of `decode_block`, for a reader that also takes columns as they are."""

    @abstractmethod
    def __call__(self, lines: bytes, short_numbers: bool) -> Sequence[Any]: ...

    @abstractmethod
    def of_batch(self, batch: "ColumnBatch") -> Sequence[Any]: ...


class UndecodedItems(Sequence[Any]):
    """In the place of `decode_block`, for a block of which few items are looked at. Each look decodes one."""

    def __init__(self, lines: bytes, short_numbers: bool = False) -> None:
        self._lines = split_lines(lines)

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, place: Any) -> Any:
        lines = self._lines[place]
        return UndecodedItems(b"".join(lines)) if isinstance(lines, list) else decode(lines)


class StoredList(PartedList):
    def __init__(self, store: Store, segments: Iterable[Segment | None], columns: Columns | None = None) -> None:
        self.store, self.columns = store, columns
        self.segments = [segment for segment in segments if segment and segment.count]
        self.size = sum(segment.size for segment in self.segments)
        self._count = sum(segment.count for segment in self.segments)

    def __len__(self) -> int:
        return self._count

    def __bool__(self) -> bool:
        return self._count > 0

    def exceeds(self, size: int) -> bool:
        return self.size > size or (self.has_batches and super().exceeds(size))

    @property
    def has_batches(self) -> bool:
        """Whether any of its items are kept as columns."""
        return any(segment.frame_bytes for segment in self.segments)

    @property
    def short_numbers(self) -> bool:
        return all(segment.short_numbers for segment in self.segments)

    def blocks(self) -> Iterator[list[Any]]:
        return self.between(0, self._count)

    def between(self, start: int, stop: int) -> Iterator[list[Any]]:
        return self.decoded(start, stop, decode_block)

    def decoded(self, start: int, stop: int, decode: Callable[[bytes, bool], _Block]) -> Iterator[_Block]:
        """As `between`, with a function in the place of `decode_block`."""
        for segment in self.segments:
            if start < segment.count and start < stop:
                # Of wide records, so few would make a block that its own costs showed.
                size = self.store.limits.block_bytes * (4 if segment.size > _WIDE_BYTES * segment.count else 1)
                position = start if segment.frame_bytes else 0
                for part in self._cut(segment, size, position, keeps_batches=isinstance(decode, BlockDecoder)):
                    if not isinstance(part, bytes):
                        block = cast(_Block, cast(BlockDecoder, decode).of_batch(part))
                    elif position < start and position + (count := part.count(b"\n")) <= start:
                        position += count
                        continue
                    else:
                        block = decode(part, segment.short_numbers)
                    first, position = position, position + len(block)
                    is_whole = start <= first and position <= stop
                    yield block if is_whole else cast(_Block, block[max(start - first, 0) : stop - first])
                    if position >= stop:
                        return
            start, stop = max(start - segment.count, 0), stop - segment.count

    def lines(self) -> Iterator[bytes]:
        for segment in self.segments:
            yield from self._read(segment, MB // 4)

    def parts(self) -> Iterator[Part]:
        for segment in self.segments:
            yield from self._parts(segment)

    def copy_to(self, stream: BinaryIO) -> None:
        """Writes the list as JSON Lines. From one local file to another, they need not pass through this process."""
        is_file = isinstance(stream, BufferedWriter) and isinstance(stream.raw, FileIO) and stream.seekable()
        is_local = is_file and isinstance(self.store, LocalStore)
        for segment in self.segments:
            path = self.store.address(segment.key)
            is_lines = not (segment.source or segment.frame_bytes)
            if not (is_lines and is_local and copy_in_kernel(path, segment.size, stream)):
                size = 0
                for lines in side_by_side(lines_in, self._parts(segment)):
                    stream.write(lines)
                    size += len(lines)
                if is_file:
                    start_writeback(stream, stream.tell() - size, size)

    def precomputed(self, key: str) -> Any:
        if not self.segments:
            return None
        if all(key in segment.folds for segment in self.segments):
            return [segment.folds[key] for segment in self.segments]
        if all(key in segment.lists for segment in self.segments):
            return StoredList(self.store, (segment.lists[key] for segment in self.segments))
        return None

    def _parts(self, segment: Segment) -> Iterator[Part]:
        return self._frames(segment) if segment.frame_bytes else self._lines(segment, MB // 4)

    def _read(self, segment: Segment, size: int) -> Iterator[bytes]:
        return map(lines_in, self._cut(segment, size))

    def _cut(self, segment: Segment, size: int, start: int = 0, keeps_batches: bool = False) -> Iterator[Part]:
        """The items in parts of about this size. Only in a file of frames can they `start` after the first."""
        if not segment.frame_bytes:
            yield from self._lines(segment, size)
            return
        for part in self._frames(segment, start):
            if keeps_batches and not isinstance(part, bytes):
                # Few of their fields are decoded, so more of them fit the cache.
                step = max(min(8 * size * len(part) // part.size, _MOST_ROWS), 1)
                yield from (part.slice(first, first + step) for first in range(0, len(part), step))
                continue
            yield from cut_lines(lines_in(part), size)

    def _frames(self, segment: Segment, start: int = 0) -> Iterator[Part]:
        left = segment.count
        if file := self.store.open(segment.key):
            with self.store.guard(), file:
                while left and len(head := file.read(FRAME.size)) == FRAME.size:
                    count, schema_size, body_size = FRAME.unpack(head)
                    if count <= start:
                        file.seek(schema_size + body_size, SEEK_CUR)
                    else:
                        schema, body = file.read(schema_size), file.read(body_size)
                        if len(body) < body_size:
                            break
                        yield _part(schema, body, start)
                    start, left = max(start - count, 0), left - count
        if left:
            raise self.store.missing(segment.key)

    def _lines(self, segment: Segment, size: int) -> Iterator[bytes]:
        left = segment.size
        if segment.source:
            for lines in self._selected(segment, segment.source, size):
                left -= len(lines)
                yield lines
        elif file := self.store.open(segment.key):
            with self.store.guard(), file:
                while (lines := file.read(size) + file.readline()).endswith(b"\n"):
                    left -= len(lines)
                    yield lines
        if left:
            raise self.store.missing(segment.key)

    def _selected(self, segment: Segment, source: Segment, size: int) -> Iterator[bytes]:
        flags = BytesIO(self.store.get(segment.key) or b"")
        for lines in map(split_lines, self._read(source, size)):
            if kept := b"".join(compress(lines, flags.read(len(lines)))):
                yield kept
