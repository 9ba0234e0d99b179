"""Joins two lists by key, in the order of the left one.

The right side is first condensed into one match for each key. A join can then never multiply its rows, however the
keys are spread. Of the left side only the keys take part: its items are read again to have their matches added.
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import compress, groupby, repeat
from operator import itemgetter, not_
from typing import Any, Literal

import msgspec

from airflow_batch.errors import BatchError, LimitError
from airflow_batch.expressions.errors import InvalidTypeError, described
from airflow_batch.expressions.streams import Array, Block
from airflow_batch.services.spilling.items import ItemKey, keyed_lines, lines_of
from airflow_batch.services.spilling.keys import NULL, canonical
from airflow_batch.services.spilling.queries import (
    Batch,
    Key,
    Relation,
    query_lines,
    sorted_lines,
    split_lines,
    tagged,
    untagged,
    weight_of,
)
from airflow_batch.services.spilling.scratch import CHUNK_BYTES, Spool, spill_memory
from airflow_batch.settings import MB, settings
from airflow_batch.values import LazyList, decode, decode_lines, encode, encode_lines, kind_of, preview

How = Literal["left", "inner", "anti"]
_Pairs = Generator[tuple[list[bytes], list[bytes]], None, None]
"""The left side's lines and the match of each, a few at a time, since either may be large."""

# What stands in the place of a match's JSON.
_NO_MATCH, _SEVERAL, _TOO_LARGE = b"", b"!several", b"!large"
_LOOK_UP = """
    SELECT coalesce(matches.piece, '\\x0A'::BLOB) FROM wanted LEFT JOIN matches ON wanted.key0 = matches.key0
    ORDER BY wanted.position, matches.position
"""
_CLOSING_BRACE = ord("}")


class JoinError(BatchError):
    """The two sides of a join do not fit together."""


class _Side:
    """One of the lists, and an example of each kind of value that its keys have had."""

    def __init__(self, items: Array, key: ItemKey) -> None:
        key.check(items)
        self.items, self.key = items, key
        self.examples: dict[tuple[int, ...], dict[str, Any]] = {}
        """By the place within a key that is a list, and then by kind."""

    def chunks(self) -> Iterator[tuple[bytes, list[bytes]]]:
        """The lines, and their keys in canonical form. A list with a null in it counts as null, as in SQL."""
        for lines, (values,) in keyed_lines(self.items, [self.key]):
            if self._note(values, ()):
                values = [None if type(value) is list and None in value else value for value in values]
            yield lines, canonical(values)

    def _note(self, values: Block, place: tuple[int, ...]) -> bool:
        """Keeps the examples, and says whether there are lists among the values."""
        by_type = dict(zip(map(type, values), values, strict=True))
        by_type.pop(type(None), None)
        for value in by_type.values():
            self.examples.setdefault(place, {}).setdefault(_kind(value), value)
        if list in by_type and not place:
            lists = values if len(by_type) == 1 and None not in values else [v for v in values if type(v) is list]
            for number, column in enumerate(zip(*lists, strict=False)):
                self._note(list(column), (number,))
        return list in by_type


def _kind(value: Any) -> str:
    return f"array of {len(value)}" if isinstance(value, list | LazyList) else kind_of(value)


@dataclass(frozen=True)
class Joiner:
    how: How
    many: bool
    name: str
    """The key under which the match is added."""

    def lines(self, left: Array, left_key: ItemKey, right: Array, right_key: ItemKey) -> Generator[bytes, None, None]:
        ours, theirs = _Side(left, left_key), _Side(right, right_key)
        with Spool() as matches:
            matches.fill(self._condensed(sorted_lines(Relation([Key()], lambda: self._right_batches(theirs)))))
            look_up = _in_memory if weight_of(matches.size, matches.count) <= spill_memory() // 2 else _in_database
            with closing(look_up(ours, matches)) as chunks:
                for lines, found in chunks:
                    yield self.joined(lines, found, left_key)
        _check_comparable(ours, theirs)

    def _right_batches(self, side: _Side) -> Iterator[Batch]:
        for lines, keys in side.chunks():
            items = [b"true"] * len(keys) if self.how == "anti" else split_lines(lines)
            if NULL in keys:
                are_kept = [key != NULL for key in keys]
                keys, items = list(compress(keys, are_kept)), list(compress(items, are_kept))
            if keys:
                yield Batch([keys], tagged(keys, items))

    def _condensed(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """One line for each key, from tagged items in the order of their keys."""
        last_key, last_items = b"", _Matches(self)
        for chunk in chunks:
            keys, items = untagged(chunk)
            if not self.many and keys[0] != last_key and len(set(keys)) == len(keys):  # Keys are usually unique.
                done_keys, done = [last_key, *keys[:-1]], [last_items.json(), *items[:-1]]
                last_key, last_items = keys[-1], _Matches(self, items[-1])
            else:
                done_keys, done = [], []
                for key, pairs in groupby(zip(keys, items, strict=True), itemgetter(0)):
                    if key != last_key:
                        done_keys.append(last_key)
                        done.append(last_items.json())
                        last_key, last_items = key, _Matches(self)
                    last_items.add([item for _, item in pairs])
            yield tagged(done_keys, done)
        yield tagged([last_key], [last_items.json()])

    def joined(self, lines: list[bytes], found: list[bytes], key: ItemKey) -> bytes:
        """The output for these lines of the left side, given the JSON of each one's match, which may be empty."""
        if self.how == "anti":
            return b"\n".join([*compress(lines, map(not_, found)), b""])
        if (marker := _TOO_LARGE if self.many else _SEVERAL) in found:
            raise self._refusal(marker, key.values([decode(lines[found.index(marker)])])[0])
        if not all(found):
            if self.how == "inner":
                lines, found = list(compress(lines, found)), list(filter(None, found))
            else:
                nothing = b"[]" if self.many else b"null"
                found = [match or nothing for match in found]
        return _with_member(lines, self.name, found)

    def _refusal(self, marker: bytes, key: Any) -> BatchError:
        if marker == _TOO_LARGE:
            return LimitError(
                f"The matches of the key {preview(key)} exceed a record's limit of {settings().max_record_mb} MB. "
                "Swap the sides, or aggregate the right side first; or raise [batch] max_record_mb."
            )
        return JoinError(
            f"More than one item of the right side has the key {preview(key)}. Set many to true to get them all as a "
            "list, or keep one of them with a distinct stage."
        )


class _Matches:
    """The right side's items with one key. It holds no more of them than the output will."""

    def __init__(self, join: Joiner, *items: bytes) -> None:
        self._join, self._items, self._count, self._size = join, list(items), len(items), 0

    def add(self, items: list[bytes]) -> None:
        self._count += len(items)
        if not self._join.many:
            self._items = items[:1]
        elif self._size <= settings().max_record_mb * MB:
            self._size += sum(map(len, items))
            self._items += items

    def json(self) -> bytes:
        if not self._count:
            return _NO_MATCH
        if self._join.many:
            return b"[%b]" % b",".join(self._items) if self._size <= settings().max_record_mb * MB else _TOO_LARGE
        return self._items[0] if self._count == 1 or self._join.how == "anti" else _SEVERAL


def _in_memory(left: _Side, matches: Spool) -> _Pairs:
    table: dict[bytes, bytes] = {}
    for chunk in matches.lines():
        table.update(zip(*untagged(chunk), strict=True))
    step = 16 * CHUNK_BYTES // max(map(len, [b" ", *table.values()])) + 1
    for chunk, keys in left.chunks():
        lines, found = split_lines(chunk), list(map(table.get, keys, repeat(_NO_MATCH)))
        for start in range(0, len(lines), step):
            yield lines[start : start + step], found[start : start + step]


def _in_database(left: _Side, matches: Spool) -> _Pairs:
    def match_batches() -> Iterator[Batch]:
        for keys, items in map(untagged, matches.lines()):
            yield Batch([keys], b"\n".join([*items, b""]))

    wanted = Relation([Key()], lambda: (Batch([keys], None) for _, keys in left.chunks()))
    with closing(query_lines(_LOOK_UP, {"wanted": wanted, "matches": Relation([Key()], match_batches)})) as chunks:
        found: list[bytes] = []
        for lines in map(split_lines, lines_of(left.items)):
            while lines:
                found = found or split_lines(next(chunks))
                count = min(len(lines), len(found))
                yield lines[:count], found[:count]
                del lines[:count], found[:count]


def _check_comparable(left: _Side, right: _Side) -> None:
    """Keys of different kinds never match, so such a join would only look as if nothing had a match."""
    for place in left.examples.keys() & right.examples.keys():
        ours, theirs = left.examples[place], right.examples[place]
        for kind, value in ours.items():
            for other_kind, other in theirs.items():
                if {kind, other_kind} == {"string", "number"} and not (kind in theirs and other_kind in ours):
                    advice = "to_number() converts text to a number, and to_string() does the reverse."
                elif "array" in kind + other_kind and ours.keys().isdisjoint(theirs):
                    advice = "Keys that are lists must have the same length on both sides."
                else:
                    continue
                raise InvalidTypeError(
                    f"The left side has {described(value)} in its key where the right side has {described(other)}, "
                    f"and those can never match. {advice}"
                )


def _with_member(lines: list[bytes], name: str, values: list[bytes]) -> bytes:
    """The objects of these lines, each with one more member. Their text is extended where that is sure to be right."""
    label, text = encode(name), b"\n".join([*lines, b""])
    heads = [line[:-1] for line in lines if line[-1] == _CLOSING_BRACE]
    if heads and len(heads) == len(lines) and text.rfind(label) < 0 and _have_members(heads):
        pieces = [b"", b",%b:" % label, b"", b"}\n"] * len(values)
        pieces[0::4], pieces[2::4] = heads, values
        return b"".join(pieces)
    items = decode_lines(text)
    for item, value in zip(items, values, strict=True):
        if type(item) is not dict:
            raise JoinError(f"A match can be added only to an object, but the left side has {described(item)}.")
        item[name] = msgspec.Raw(value)
    return encode_lines(items)


def _have_members(heads: list[bytes]) -> bool:
    """Whether none of these objects, which lack their closing brace, is empty. White space sorts before a quote."""
    return min(heads) >= b'{"' or all(b'"' in head for head in heads)
