"""Aggregates into more groups than memory holds: a sort brings each group's values together."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack
from itertools import chain, count, groupby, islice, repeat
from operator import itemgetter
from typing import Any

from airflow_batch.expressions.aggregation import Aggregation
from airflow_batch.expressions.streams import Array, Block
from airflow_batch.services.spilling.keys import NULL, canonical
from airflow_batch.services.spilling.queries import Batch, Key, Relation, sorted_lines, split_lines, tagged, untagged
from airflow_batch.services.spilling.scratch import Spool
from airflow_batch.values import decode_lines, encode_lines


def aggregate(aggregation: Aggregation, items: Array, *scope_values: Any) -> Generator[bytes, None, None]:
    """The lines of the rows that `Aggregation.rows` would give."""

    def by_key() -> Iterator[Batch]:
        numbers = count()  # These ascend with the first appearance of each group.
        for keys, buffers in aggregation.parts(items, *scope_values):
            forms = canonical(keys)
            parts = encode_lines(list(zip(keys, buffers, numbers, strict=False)))
            yield Batch([forms], tagged(forms, split_lines(parts)))

    with ExitStack() as stack:
        # A single group may have more distinct values than memory holds, so each such metric gets a sort of its own.
        counts = {}
        for name in aggregation.distinct_metrics:
            spool = stack.enter_context(Spool())
            counts[name] = iter(spool.fill(_distinct_counts(aggregation, name, items, scope_values)))
        rows = stack.enter_context(Spool())
        rows.fill(_numbered_rows(aggregation, sorted_lines(Relation([Key()], by_key)), counts))

        def by_appearance() -> Iterator[Batch]:
            for numbers, lines in map(untagged, rows.lines()):
                yield Batch([list(map(int, numbers))], b"\n".join([*lines, b""]))

        yield from sorted_lines(Relation([Key("int64")], by_appearance))


def _numbered_rows(
    aggregation: Aggregation, chunks: Iterator[bytes], counts: dict[str, Iterator[int]]
) -> Iterator[bytes]:
    def parts() -> Iterator[Iterator[tuple[bytes, Block]]]:
        for forms, lines in map(untagged, chunks):
            yield zip(forms, decode_lines(b"\n".join(lines)), strict=True)

    for numbers, rows in aggregation.merged(parts(), counts):
        yield tagged(split_lines(encode_lines(numbers)), split_lines(encode_lines(rows)))


def _distinct_counts(
    aggregation: Aggregation, name: str, items: Array, scope_values: tuple[Any, ...]
) -> Iterator[bytes]:
    """A line for each group, in the order of their canonical keys, with its number of distinct values."""

    def batches() -> Iterator[Batch]:
        for keys, buffers in aggregation.parts(items, *scope_values):
            values = aggregation.values_of(name, buffers)
            groups = list(chain.from_iterable(map(repeat, canonical(keys), map(len, values))))
            forms = canonical(list(chain.from_iterable(values)))
            yield Batch([groups, forms], tagged(groups, forms))

    chunks = sorted_lines(Relation([Key(), Key()], batches))
    pairs = map(itemgetter(0), groupby(chain.from_iterable(zip(*untagged(chunk), strict=True) for chunk in chunks)))
    counts = (sum(form != NULL for _, form in group) for _, group in groupby(pairs, itemgetter(0)))
    while block := list(islice(counts, 4096)):
        yield encode_lines(block)
