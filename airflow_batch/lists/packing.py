"""Keeping a value whose long lists stay where they are, in the work store."""

from hashlib import sha256
from typing import Any

import msgspec

from airflow_batch.columns import Column
from airflow_batch.lists.stored import Segment, StoredList
from airflow_batch.lists.streaming import plain_json
from airflow_batch.lists.writing import ListWriter, stored
from airflow_batch.store import Store
from airflow_batch.values import LazyList, decode, encode


class Packed(msgspec.Struct, omit_defaults=True):
    json: msgspec.Raw
    """The value, with null in the place of each long list."""
    lists: list[tuple[list[str | int], list[Segment]]] = []
    """The path to each of those, and its segments."""
    columns: dict[int, dict[str, Column]] = {}
    """The columns of those that know them, by their place in `lists`."""

    @property
    def digest(self) -> str:
        lists = [(path, [segment.key for segment in segments]) for path, segments in self.lists]
        return sha256(msgspec.json.encode([self.json, lists])).hexdigest()[:24]


def pack(value: Any, store: Store, folder: str) -> Packed:
    """Writes below `folder` each list that is long and not stored yet."""
    lists: list[tuple[list[str | int], list[Segment]]] = []
    columns: dict[int, dict[str, Column]] = {}

    def without_long_lists(part: Any, path: list[str | int]) -> Any:
        if isinstance(part, LazyList):
            if not (
                isinstance(part, StoredList) and (part.columns is not None or part.exceeds(store.limits.inline_bytes))
            ):
                part = _rewritten(part, store, folder)
            if isinstance(part, list):
                return part
            if part.columns is not None:
                columns[len(lists)] = dict(part.columns)
            lists.append((path, part.segments))
            return None
        if (text := plain_json(part)) is not None:
            if isinstance(part, list) and not path and len(text) > store.limits.inline_bytes:
                return without_long_lists(stored(part, store, folder), path)
            return msgspec.Raw(text)
        if isinstance(part, dict):
            return {key: without_long_lists(member, [*path, key]) for key, member in part.items()}
        return [without_long_lists(member, [*path, position]) for position, member in enumerate(part)]

    return Packed(msgspec.Raw(encode(without_long_lists(value, []))), lists, columns)


def unpack(packed: Packed, store: Store) -> Any:
    holder = [decode(packed.json)]
    for place, (path, segments) in enumerate(packed.lists):
        parent: Any = holder
        *steps, last = [0, *path]
        for step in steps:
            parent = parent[step]
        parent[last] = StoredList(store, segments, packed.columns.get(place))
    return holder[0]


def _rewritten(items: LazyList, store: Store, folder: str) -> list[Any] | StoredList:
    writer = ListWriter(store, folder)
    writer.extend(items)
    return writer.finish(items.columns)
