"""Writing a stored list, and on the way computing what later stages will ask of it."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import compress, islice
from typing import TYPE_CHECKING, Any

from msgspec import structs

from airflow_batch.columns import Columns
from airflow_batch.errors import BatchError, StoreError
from airflow_batch.expressions import Tree
from airflow_batch.expressions.fields import fields_read
from airflow_batch.expressions.pushdown import FoldPushdown, ListPushdown, per_block
from airflow_batch.expressions.streams import Projected, settled
from airflow_batch.lists.parts import Part, PartedList, lines_in
from airflow_batch.lists.stored import FRAME, Segment, StoredList, split_lines
from airflow_batch.store import PendingFile, Store
from airflow_batch.values import (
    EXACT_DECODER,
    FLOAT_DECODER,
    LazyList,
    decode_lines,
    encode_block,
    floats_suffice,
)

if TYPE_CHECKING:
    from airflow_batch.lists.batches import ColumnBatch

_BATCH_BLOCKS = 32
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
    """Writes one file of a list: as frames if its first items come as columns, and otherwise as JSON Lines.

    A pushdown that fails is dropped: the stage that it stands in for then does the work, and reports the error.
    """

    def __init__(
        self, store: Store, folder: str, pushdowns: Pushdowns = NO_PUSHDOWNS, *, durable: bool = False
    ) -> None:
        self.count = self.size = self._frame_bytes = 0
        self._store, self._durable = store, durable
        self._stem = f"{folder}/{os.urandom(8).hex()}"
        self._pending: PendingFile | None = None
        self._short_numbers, self._keeps_flags = True, False
        self._batches: list[ColumnBatch] = []
        """Small ones that wait to be written as one, since a batch has a fixed cost for each of its readers."""
        self._batches_size = 0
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
            self._write_batches()
            self._push_down(block)
            lines, short_numbers = encode(block)
            self._write(lines, len(block), short_numbers)

    def add_lines(self, lines: bytes, count: int, short_numbers: bool = False) -> None:
        """`short_numbers` promises that floats hold all the numbers, which saves searching for long ones."""
        if count:
            self._write_batches()
            short_numbers = short_numbers or floats_suffice(lines)
            if self._folds or self._lists:
                self._push_down((FLOAT_DECODER if short_numbers else EXACT_DECODER).decode_lines(lines))
            self._write(lines, count, short_numbers)

    @property
    def takes_batches(self) -> bool:
        """Whether `add_batch` would keep the columns. Once the file has begun as JSON Lines, they become lines too."""
        return not self.count or self._frame_bytes > 0

    def add_batch(self, batch: "ColumnBatch") -> None:
        if not self.takes_batches:
            self.add_lines(batch.json_lines(), len(batch), batch.short_numbers)
        elif batch:
            if self._batches and batch.arrow.schema != self._batches[0].arrow.schema:
                self._write_batches()
            self._batches.append(batch)
            self._batches_size += batch.size
            if self._batches_size >= _BATCH_BLOCKS * self._store.limits.block_bytes:
                self._write_batches()

    def finish(self, source: Segment | None = None) -> Segment:
        """`source` is the segment that a pushdown's writer was fed from."""
        self._write_batches()
        if self._pending:
            self._pending.publish()
            self._pending = None
        folds = {}
        for key, (pushdown, partials) in self._folds.items():
            with suppress(BatchError):
                folds[key] = pushdown.merge(partials or [pushdown.apply([])])
        segment = Segment(self._key, self.count, self.size, short_numbers=self._short_numbers)
        segment.frame_bytes = self._frame_bytes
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
        return f"{self._stem}.{'flags' if self._keeps_flags else 'frames' if self._frame_bytes else 'jsonl'}"

    def _filters(self) -> list["_FilterWriter"]:
        return [writer for _, writer in self._lists.values() if isinstance(writer, _FilterWriter)]

    def _write(self, lines: bytes, count: int, short_numbers: bool) -> None:
        self._store_bytes(lines, count, len(lines), short_numbers)
        if filters := self._filters():
            each_line = split_lines(lines)
            for writer in filters:
                writer.write_kept(each_line, short_numbers, may_flag=not self._frame_bytes)

    def _write_batches(self) -> None:
        if self._batches:
            batch = self._batches[0].concatenated(self._batches)
            self._batches, self._batches_size = [], 0
            self._push_down_batch(batch)
            schema, body = batch.serialized()
            # A short list's size must be exact, since it decides whether a loop decodes records, and so respells 2.50.
            is_short = self.size + batch.size <= self._store.limits.pushdown_bytes
            size = len(batch.json_lines()) if is_short else batch.size
            self._store_bytes(body, len(batch), size, batch.short_numbers, schema.to_pybytes())

    def _store_bytes(self, data: bytes, count: int, size: int, short_numbers: bool, schema: bytes = b"") -> None:
        head = b""
        if schema or (self._frame_bytes and count):
            head = FRAME.pack(count, len(schema), len(data)) + schema
            self._frame_bytes += len(head) + len(data)
        if self._pending is None:
            self._pending = self._store.create(self._key, durable=self._durable)
        if head:
            self._pending.write(head)
        self._pending.write(data)
        self.count += count
        self.size += size
        self._short_numbers &= short_numbers

    def _push_down(self, block: list[Any]) -> None:
        self._run_pushdowns(lambda pushdown: pushdown.apply(block), lambda each, to: to.keep(block, each.apply(block)))

    def _push_down_batch(self, batch: "ColumnBatch") -> None:
        from airflow_batch.lists.conditions import kept

        records = cache(batch.records)
        self._run_pushdowns(
            lambda pushdown: pushdown.apply(records(fields_read(pushdown.tree))),
            lambda pushdown, writer: writer.add_batch(kept(batch, pushdown.tree)),
        )

    def _run_pushdowns(
        self,
        result_of: Callable[[FoldPushdown | ListPushdown], Any],
        run_filter: Callable[[ListPushdown, "_FilterWriter"], None],
    ) -> None:
        for key, (fold, partials) in list(self._folds.items()):
            try:
                partials.append(result_of(fold))
            except BatchError:
                del self._folds[key]
        for key, (pushdown, writer) in list(self._lists.items()):
            try:
                if isinstance(writer, _FilterWriter):
                    run_filter(pushdown, writer)
                else:
                    writer.add(result_of(pushdown))
            except BatchError:
                self._lists.pop(key)[1].discard()


class _FilterWriter(SegmentWriter):
    """Writes what a filter keeps of another writer's items: as flags, or as a copy if they are few.

    For each block, `keep` is given its items and then `write_kept` its lines, so nothing is encoded twice.
    What it keeps of a file of frames is always copied.
    """

    _flags = b""
    _skipped = 0
    """How many items came before the first block of which any was kept."""

    def keep(self, block: list[Any], flags: list[bool]) -> None:
        self._write_batches()
        self._flags = bytes(flags)
        if kept := list(compress(block, flags)):
            self._push_down(kept)

    def write_kept(self, lines: list[bytes], short_numbers: bool, may_flag: bool) -> None:
        kept, flags = list(compress(lines, self._flags)), self._flags
        if not self.count:
            if not kept:
                self._skipped += len(lines)
                return
            self._keeps_flags = may_flag and _SPARSE * len(kept) >= self._skipped + len(lines)
            flags = bytes(self._skipped * self._keeps_flags) + flags
        data = flags if self._keeps_flags else b"".join(kept)
        self._store_bytes(data, len(kept), sum(map(len, kept)), short_numbers)
        for writer in self._filters() if kept else ():
            writer.write_kept(kept, short_numbers, may_flag=not self._frame_bytes)


class ListWriter:
    """Builds a list of any length, which moves to the work store once it is large."""

    def __init__(self, store: Store, folder: str, *, may_inline: bool = True) -> None:
        self._store, self._folder, self._room = store, folder, store.limits.inline_bytes if may_inline else -1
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
            self._block_length = min(
                max(len(block) * self._store.limits.block_bytes // len(lines), 1), 2 * self._block_length, 1024
            )

    def _extend_lazily(self, items: LazyList) -> None:
        source, flags = (isinstance(items, Projected) and items.as_filter) or (None, None)
        if isinstance(source, StoredList) and source.has_batches and flags:
            try:
                self._extend_filtered(source, flags)
            except BatchError:
                settled(items)  # With whole records at hand, the message can propose the field that was meant.
                raise
        elif type(items).lines is LazyList.lines:  # It has no JSON at hand.
            for block in filter(None, items.blocks()):
                self._add_block(block)
        else:
            for part in items.parts() if isinstance(items, PartedList) else items.lines():
                self._add_part(part, isinstance(items, StoredList) and items.short_numbers)

    def _extend_filtered(self, source: StoredList, flags: Tree) -> None:
        from airflow_batch.lists.conditions import kept

        flags_of = per_block(flags)
        for part in source.parts():
            if isinstance(part, bytes):
                self._add_block(list(compress(block := decode_lines(part), flags_of(block))))
            else:
                self._add_part(kept(part, flags).respelt())

    def _add_block(self, block: list[Any]) -> None:
        lines, short_numbers = encode_block(block)
        self.add_lines(lines, len(block), short_numbers)

    def _add_part(self, part: Part, short_numbers: bool = False) -> None:
        if isinstance(part, bytes) or part.size <= self._room:
            self.add_lines(lines := lines_in(part), lines.count(b"\n"), short_numbers)
        elif part:
            self._room = -1
            self.add_lines(b"", 0)  # This stores what was small so far.
            if self._writer and not self._writer.takes_batches:
                self._end_segment()
            self._writer = self._writer or SegmentWriter(self._store, self._folder)
            self._writer.add_batch(part)
            if self._writer.size >= self._store.limits.segment_bytes:
                self._end_segment()

    def _end_segment(self) -> None:
        if self._writer:
            self._segments.append(self._writer.finish())
        self._writer = None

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
        if self._writer.size >= self._store.limits.segment_bytes:
            self._end_segment()


def stored(items: Iterable[Any], store: Store, folder: str) -> StoredList:
    """The items as a stored list, written below `folder` unless they are one already."""
    if isinstance(items, StoredList):
        return items
    writer = ListWriter(store, folder, may_inline=False)
    writer.extend(items)
    written = writer.finish(items.columns if isinstance(items, LazyList) else None)
    assert isinstance(written, StoredList)
    return written
