"""Sorts a list, and picks one item for each key, which sorting brings together."""

from collections.abc import Generator, Iterator, Sequence
from itertools import chain, compress
from operator import ne

from airflow_batch.expressions.streams import Array
from airflow_batch.services.spilling.items import ItemKey, keyed_lines, lines_of
from airflow_batch.services.spilling.keys import NULL, Order, canonical
from airflow_batch.services.spilling.queries import Batch, Key, Relation, sorted_lines, split_lines, tagged, untagged
from airflow_batch.services.spilling.scratch import Spool
from airflow_batch.values import decode_lines, encode_lines


def sort(items: Array, by: Sequence[tuple[ItemKey, bool]]) -> Generator[bytes, None, None]:
    """The items' lines in the order of the keys, each of which comes with whether it descends."""
    keys, orders = [key for key, _ in by], [Order(key.name, descending) for key, descending in by]
    for key in keys:
        key.check(items)

    def batches() -> Iterator[Batch]:
        for lines, values in keyed_lines(items, keys):
            yield Batch([*chain.from_iterable(map(Order.columns, orders, values))], lines)

    return sorted_lines(Relation([key for order in orders for key in order.keys], batches))


def distinct(items: Array, key: ItemKey, rank: ItemKey | None, descending: bool) -> Generator[bytes, None, None]:
    """The lines of the item that comes first for each key, in input order.

    Items with one key are ordered by `rank`, or else by their positions. Only positions go through the two sorts, so
    the items themselves are never spilled.
    """
    keys = [key, rank] if rank else [key]
    order = Order(keys[-1].name, descending)
    for each in keys:
        each.check(items)

    def by_key() -> Iterator[Batch]:
        start = 0
        for _, (values, *ranks) in keyed_lines(items, keys):
            positions = list(range(start, start := start + len(values)))
            forms = canonical(values)
            lines = tagged(forms, split_lines(encode_lines(positions)))
            yield Batch([forms, *(order.columns(ranks[0]) if ranks else [positions])], lines)

    with Spool() as kept:
        ranked = Relation([Key(), *(order.keys if rank else [Key("int64", descending)])], by_key)
        kept.fill(_firsts(sorted_lines(ranked)))
        in_order = Relation([Key("int64")], lambda: (Batch([decode_lines(lines)], lines) for lines in kept.lines()))
        yield from _lines_at(items, chain.from_iterable(map(decode_lines, sorted_lines(in_order))))


def _firsts(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """The first line with each tag, and every line whose tag is null."""
    last = b""
    for chunk in chunks:
        tags, lines = untagged(chunk)
        are_kept = map(ne, tags, [last, *tags])
        if NULL in tags:
            are_kept = map(lambda is_new, tag: is_new or tag == NULL, are_kept, tags)
        yield b"\n".join([*compress(lines, are_kept), b""])
        last = tags[-1]


def _lines_at(items: Array, positions: Iterator[int]) -> Iterator[bytes]:
    """The lines at these positions, which ascend."""
    stop, wanted = 0, next(positions, None)
    for chunk in lines_of(items):
        lines, kept = split_lines(chunk), []
        start, stop = stop, stop + len(lines)
        while wanted is not None and wanted < stop:
            kept.append(lines[wanted - start])
            wanted = next(positions, None)
        yield b"\n".join([*kept, b""])
