"""A list's lines together with their keys. Of each item, only the fields that the keys read are decoded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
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
from airflow_batch.values import LazyList, blocks_of, decode_lines, encode_lines, lines_decoder


@dataclass(frozen=True)
class ItemKey:
    """An expression whose root is the item."""

    name: str
    """Its place in the config, for messages."""
    expression: Tree
    fields: frozenset[str] | None
    """The item's fields that it reads, or None if it reads the item whole."""
    of_block: Callable[[Block], Block]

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
    paths = list(references(expression, ROOT))
    fields = None if () in paths else frozenset(path[0] for path in paths)
    unbound = ItemKey(name, expression, fields, list)
    block = Tree("block", (literal(True), apply(expression, local(item := Symbol()))), True, (item,))
    return invoke(lambda formula: replace(unbound, of_block=formula), quote(Tree("each", (local(ROOT), block))))


def columns_of(items: Array) -> Columns | None:
    return items.columns if isinstance(items, LazyList) else None


def has_short_numbers(items: Array) -> bool:
    """Whether floats are known to hold all the numbers of a list, which saves searching it for long ones."""
    return isinstance(items, StoredList) and items.short_numbers


def lines_of(items: Array) -> Iterator[bytes]:
    return filter(None, items.lines() if isinstance(items, LazyList) else map(encode_lines, blocks_of(items)))


def keyed_lines(items: Array, keys: Sequence[ItemKey]) -> Iterator[tuple[bytes, list[Block]]]:
    """Chunk by chunk, the items as JSON Lines, and each key's values for them."""
    if isinstance(items, LazyList):
        fields = frozenset().union(*(key.fields or () for key in keys))
        is_whole = any(key.fields is None for key in keys)
        decode = decode_lines if is_whole else _decoder(fields, has_short_numbers(items))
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
