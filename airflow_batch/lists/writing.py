"""Writing a stored list, and on the way computing what later stages will ask of it."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress, islice
from typing import Any

from msgspec import structs

from airflow_batch.columns import Columns
from airflow_batch.errors import BatchError, StoreError
from airflow_batch.expressions.pushdown import FoldPushdown, ListPushdown
from airflow_batch.lists.stored import BLOCK_BYTES, Segment, StoredList, split_lines
from airflow_batch.settings import MB
from airflow_batch.store import PendingFile, Store
from airflow_batch.values import (
    EXACT_DECODER,
    FLOAT_DECODER,
    LazyList,
    decode_lines,
    encode_block,
    floats_suffice,
)

INLINE_BYTES = 64 * 1024
"""A list up to this size travels as a plain value."""
SEGMENT_BYTES = 64 * MB
"""Bounds what a reader must skip to reach an item."""
_SPARSE = 4
"""A filter that keeps less than one item in so many has them copied, or its readers would mostly read to skip."""


@dataclass(frozen=True)
class Pushdowns:
    """What to compute from a list's blocks while they are still in memory."""

    folds: Sequence[FoldPushdown] = ()
    lists: Sequence[tuple[ListPushdown, "Pushdowns"]] = ()

    def __bool__(self) -> bool:
        return bool(self.folds or self.lists)


NO_PUSHDOWNS = Pushdowns()


class SegmentWriter:
    """A pushdown that fails is dropped: the stage that it stands in for then does the work, and reports the error."""

    def __init__(
        self, store: Store, folder: str, pushdowns: Pushdowns = NO_PUSHDOWNS, *, durable: bool = False
    ) -> None:
        self.count = self.size = 0
        self._store, self._durable = store, durable
        self._stem = f"{folder}/{os.urandom(8).hex()}"
        self._pending: PendingFile | None = None
        self._short_numbers, self._keeps_flags = True, False
        self._folds: dict[str, tuple[FoldPushdown, list[Any]]] = {
            pushdown.key: (pushdown, []) for pushdown in pushdowns.folds
        }
        self._lists: dict[str, tuple[ListPushdown, SegmentWriter]] = {
            pushdown.key: (pushdown, (_FilterWriter if pushdown.is_filter else SegmentWriter)(store, folder, further))
            for pushdown, further in pushdowns.lists
        }

    def add(self, block: list[Any], encode: Callable[[list[Any]], tuple[bytes, bool]] = encode_block) -> None:
        """`encode` is the last to see the items, so it may change them."""
        if block:
            self._push_down(block)
            lines, short_numbers = encode(block)
            self._write(lines, len(block), short_numbers)

    def add_lines(self, lines: bytes, count: int, short_numbers: bool = False) -> None:
        """`short_numbers` promises that floats hold all the numbers, which saves searching for long ones."""
        if count:
            short_numbers = short_numbers or floats_suffice(lines)
            if self._folds or self._lists:
                self._push_down((FLOAT_DECODER if short_numbers else EXACT_DECODER).decode_lines(lines))
            self._write(lines, count, short_numbers)

    def finish(self, source: Segment | None = None) -> Segment:
        """`source` is the segment that a pushdown's writer was fed from."""
        if self._pending:
            self._pending.publish()
            self._pending = None
        folds = {}
        for key, (pushdown, partials) in self._folds.items():
            with suppress(BatchError):
                folds[key] = pushdown.merge(partials or [pushdown.apply([])])
        segment = Segment(self._key, self.count, self.size, short_numbers=self._short_numbers)
        segment.source = source if self._keeps_flags else None
        lists = {key: writer.finish(segment) for key, (_, writer) in self._lists.items()}
        return structs.replace(segment, folds=folds, lists=lists)

    def discard(self) -> None:
        if self._pending:
            with suppress(StoreError):
                self._pending.discard()
        for _, writer in self._lists.values():
            writer.discard()

    @property
    def _key(self) -> str:
        return f"{self._stem}.{'flags' if self._keeps_flags else 'jsonl'}"

    def _filters(self) -> list["_FilterWriter"]:
        return [writer for _, writer in self._lists.values() if isinstance(writer, _FilterWriter)]

    def _write(self, lines: bytes, count: int, short_numbers: bool) -> None:
        self._store_bytes(lines, count, len(lines), short_numbers)
        if filters := self._filters():
            each_line = split_lines(lines)
            for writer in filters:
                writer.write_kept(each_line, short_numbers)

    def _store_bytes(self, data: bytes, count: int, size: int, short_numbers: bool) -> None:
        if self._pending is None:
            self._pending = self._store.create(self._key, durable=self._durable)
        self._pending.write(data)
        self.count += count
        self.size += size
        self._short_numbers &= short_numbers

    def _push_down(self, block: list[Any]) -> None:
        for key, (fold, partials) in list(self._folds.items()):
            try:
                partials.append(fold.apply(block))
            except BatchError:
                del self._folds[key]
        for key, (pushdown, writer) in list(self._lists.items()):
            try:
                if isinstance(writer, _FilterWriter):
                    writer.keep(block, pushdown.apply(block))
                else:
                    writer.add(pushdown.apply(block))
            except BatchError:
                self._lists.pop(key)[1].discard()


class _FilterWriter(SegmentWriter):
    """Writes what a filter keeps of another writer's items: as flags, or as a copy if they are few.

    For each block, `keep` is given its items and then `write_kept` its lines, so nothing is encoded twice.
    """

    _flags = b""
    _skipped = 0
    """How many items came before the first block of which any was kept."""

    def keep(self, block: list[Any], flags: list[bool]) -> None:
        self._flags = bytes(flags)
        if kept := list(compress(block, flags)):
            self._push_down(kept)

    def write_kept(self, lines: list[bytes], short_numbers: bool) -> None:
        kept, flags = list(compress(lines, self._flags)), self._flags
        if not self.count:
            if not kept:
                self._skipped += len(lines)
                return
            self._keeps_flags = _SPARSE * len(kept) >= self._skipped + len(lines)
            flags = bytes(self._skipped * self._keeps_flags) + flags
        data = flags if self._keeps_flags else b"".join(kept)
        self._store_bytes(data, len(kept), sum(map(len, kept)), short_numbers)
        for writer in self._filters() if kept else ():
            writer.write_kept(kept, short_numbers)


class ListWriter:
    """Builds a list of any length, which moves to the work store once it is large."""

    def __init__(self, store: Store, folder: str, *, may_inline: bool = True) -> None:
        self._store, self._folder, self._room = store, folder, INLINE_BYTES if may_inline else -1
        self._small: list[bytes] = []
        self._segments: list[Segment] = []
        self._writer: SegmentWriter | None = None
        self._block_length = 8

    def extend(self, items: Iterable[Any]) -> None:
        if isinstance(items, LazyList):
            self._extend_lazily(items)
            return
        remaining = iter(items)
        while block := list(islice(remaining, self._block_length)):
            lines, short_numbers = encode_block(block)
            self.add_lines(lines, len(block), short_numbers)
            # Items may be bytes or megabytes each, so learn from them how many make a block.
            self._block_length = min(max(len(block) * BLOCK_BYTES // len(lines), 1), 2 * self._block_length, 1024)

    def _extend_lazily(self, items: LazyList) -> None:
        if type(items).lines is LazyList.lines:  # It has no JSON at hand.
            for block in filter(None, items.blocks()):
                lines, short_numbers = encode_block(block)
                self.add_lines(lines, len(block), short_numbers)
            return
        for lines in items.lines():
            self.add_lines(lines, lines.count(b"\n"), isinstance(items, StoredList) and items.short_numbers)

    def finish(self, columns: Columns | None = None) -> list[Any] | StoredList:
        """A list with `columns` is stored however short it is, since a plain list could not carry them."""
        if columns is None and self._room >= 0:
            return decode_lines(b"".join(self._small))
        if self._small:
            self._room = -1
            self.add_lines(b"", 0)
        return StoredList(self._store, [*self._segments, self._writer.finish() if self._writer else None], columns)

    def add_lines(self, lines: bytes, count: int, short_numbers: bool = False) -> None:
        """Adds `count` items that are JSON Lines already. See `SegmentWriter.add_lines`."""
        self._room -= len(lines)
        if self._room >= 0:
            self._small.append(lines)
            return
        if self._small:
            count += sum(earlier.count(b"\n") for earlier in self._small)
            lines, self._small, short_numbers = b"".join([*self._small, lines]), [], False
        self._writer = self._writer or SegmentWriter(self._store, self._folder)
        self._writer.add_lines(lines, count, short_numbers)
        if self._writer.size >= SEGMENT_BYTES:
            self._segments.append(self._writer.finish())
            self._writer = None


def stored(items: Iterable[Any], store: Store, folder: str) -> StoredList:
    """The items as a stored list, written below `folder` unless they are one already."""
    if isinstance(items, StoredList):
        return items
    writer = ListWriter(store, folder, may_inline=False)
    writer.extend(items)
    written = writer.finish(items.columns if isinstance(items, LazyList) else None)
    assert isinstance(written, StoredList)
    return written
