"""A list's lines together with their keys. Of each item, only the fields that the keys read are decoded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, TypedDict

import msgspec

from airflow_batch.columns import Columns
from airflow_batch.expressions import (
    ExpressionError,
    Tree,
    apply,
    check_columns,
    literal,
    quote,
    references,
    require_key,
)
from airflow_batch.expressions.streams import Array, Block
from airflow_batch.expressions.tree import ROOT, Symbol, invoke, local
from airflow_batch.lists.stored import StoredList
from airflow_batch.services.spilling.scratch import spill_memory
from airflow_batch.values import LazyList, blocks_of, decode_lines, encode_lines, lines_decoder


class UnsuitedError(Exception):
    """The keys of a list are not of one simple type, or its items are too wide, for the shortcuts in `typed`."""


@dataclass(frozen=True)
class ItemKey:
    """An expression whose root is the item."""

    name: str
    """Its place in the config, for messages."""
    expression: Tree
    fields: frozenset[str] | None
    """The item's fields that it reads, or None if it reads the item whole."""
    of_block: Callable[[Block], Block]

    @classmethod
    def of(cls, name: str, expression: Tree, of_block: Callable[[Block], Block] = list) -> "ItemKey":
        paths = list(references(expression, ROOT))
        return cls(name, expression, None if () in paths else frozenset(path[0] for path in paths), of_block)

    @cached_property
    def columns(self) -> list[str]:
        """The fields that it is made of, if it is just a field or a list of fields. Otherwise none."""
        tree = self.expression
        is_list = tree.kind == "guard" and tree.children[0].value is ROOT and tree.children[1].kind == "list"
        members = tree.children[1].children if is_list else [tree]
        are_fields = all(member.kind == "field" and member.children[0].value is ROOT for member in members)
        return [member.value for member in members] if are_fields else []

    @property
    def is_list(self) -> bool:
        """Whether it is a list of `columns`."""
        return bool(self.columns) and self.expression.kind == "guard"

    @property
    def width(self) -> int:
        return len(self.columns) or 1

    def check(self, items: Array) -> None:
        """Raises if the key is misspelt, as far as the list's columns or its items show that."""
        check_columns(self.expression, columns_of(items))
        require_key(items, self.expression, self.name)

    def values(self, block: Block) -> Block:
        try:
            return self.of_block(block)
        except ExpressionError as error:
            raise type(error)(f"{self.name}: {error}") from None


def item_key(name: str, expression: Tree) -> Tree:
    """A tree that evaluates to an `ItemKey`, in which the expression's `{{ }}` values are fixed."""
    unbound = ItemKey.of(name, expression)
    block = Tree("block", (literal(True), apply(expression, local(item := Symbol()))), True, (item,))
    return invoke(lambda formula: replace(unbound, of_block=formula), quote(Tree("each", (local(ROOT), block))))


def columns_of(items: Array) -> Columns | None:
    return items.columns if isinstance(items, LazyList) else None


def has_short_numbers(items: Array) -> bool:
    """Whether floats are known to hold all the numbers of a list, which saves searching it for long ones."""
    return isinstance(items, StoredList) and items.short_numbers


def is_large(items: Array, *, as_columns: bool = False) -> bool:
    """Whether a list is worth the tenth of a second that DuckDB takes to start. A list of batches is so sooner."""
    if not isinstance(items, StoredList) or (as_columns and not items.has_batches):
        return False
    return items.size > spill_memory() // (256 if items.has_batches else 32)


def lines_of(items: Array) -> Iterator[bytes]:
    return filter(None, items.lines() if isinstance(items, LazyList) else map(encode_lines, blocks_of(items)))


def decoder_for(items: Array, keys: Sequence[ItemKey]) -> Callable[[bytes], Block]:
    """What decodes as much of the list's lines as these keys read."""
    fields = _fields_of(keys)
    return decode_lines if fields is None else _decoder(fields, has_short_numbers(items))


def _fields_of(keys: Sequence[ItemKey]) -> frozenset[str] | None:
    is_whole = any(key.fields is None for key in keys)
    return None if is_whole else frozenset().union(*(key.fields or () for key in keys))


class Narrowed(LazyList):
    """A list whose records, where they are kept as columns, have only the fields that some keys read."""

    def __init__(self, items: StoredList, keys: Sequence[ItemKey]) -> None:
        self._items, self._fields = items, _fields_of(keys)

    def blocks(self) -> Iterator[Block]:
        # The check for a needless `item.` looks at the other fields.
        fields = None if self._fields is None or "item" in self._fields else self._fields
        for part in self._items.parts():
            yield from blocks_of(decode_lines(part) if isinstance(part, bytes) else part.records(fields))


def keyed_lines(items: Array, keys: Sequence[ItemKey]) -> Iterator[tuple[bytes, list[Block]]]:
    """Chunk by chunk, the items as JSON Lines, and each key's values for them."""
    if isinstance(items, LazyList):
        decode = decoder_for(items, keys)
        chunks = ((lines, decode(lines)) for lines in lines_of(items))
    else:
        chunks = ((encode_lines(block), block) for block in blocks_of(items))
    for lines, block in chunks:
        try:
            values = [key.values(block) for key in keys]
        except ExpressionError:  # With all the fields at hand, the message can propose the one that was meant.
            values = [key.values(decode_lines(lines)) for key in keys]
        yield lines, values


@lru_cache(maxsize=64)
def _decoder(fields: frozenset[str], short_numbers: bool) -> Callable[[bytes], Block]:
    if not all(name.isprintable() and '"' not in name and "\\" not in name for name in fields):
        return decode_lines  # msgspec compares the names of fields as they are spelt.
    kind = TypedDict("Fields", dict.fromkeys(fields, Any), total=False)  # type: ignore[misc]
    decode_fields = msgspec.json.Decoder(kind).decode_lines if short_numbers else lines_decoder(kind)

    def decode(lines: bytes) -> Block:
        with suppress(msgspec.ValidationError):  # Some item is no object.
            return decode_fields(lines)
        return decode_lines(lines)

    return decode
