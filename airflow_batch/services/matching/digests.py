"""The digests by which items are told apart: one of an item's key, and one of its content."""

from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from hashlib import md5
from typing import Any

import msgspec

from airflow_batch.lists.stored import cut_lines, split_lines
from airflow_batch.services.matching.tables import Tables, in_batches, line_array
from airflow_batch.values import Encoder, Number, decode_lines, exact_number

KeyLines = Callable[[list[Any]], bytes]
"""Gives the keys of some items as JSON Lines, with equal lines for equal keys, and null for an item without a key."""

_PIECE_BYTES = 16 * 1024
_sorted = Encoder(order="sorted")


def key_digest(key_json: bytes) -> str:
    """A key's digest, as a literal of SQL."""
    return f"'{md5(key_json, usedforsecurity=False).hexdigest()}'::UUID"


def digests(tables: Tables, lines: Iterable[bytes], key: KeyLines | None, only: Iterable[int] | None = None) -> str:
    """A table of `idx`, `key` and `content` for the items in these JSON Lines, or `only` for those rising indices.

    Content is equal whatever the order of an object's fields and the spelling of a number. Without a `key`, an item's
    content is its key, and `numbered` can then tell equal items apart.
    """
    import pyarrow as pa

    def pieces() -> Iterator[tuple[bytes, ...]]:
        for indices, piece in _chosen(lines, only):
            items, is_respelt = _decode_plainly(piece)
            keys = key(decode_lines(piece) if is_respelt else items) if key else b""
            yield _sorted.encode_lines(items), keys, indices

    def batches() -> Iterator[dict[str, Any]]:
        stop = 0
        for contents, keys, indices in in_batches(pieces(), 3):
            content = line_array(contents)
            rising = pa.arange(stop, stop := stop + len(content))
            idx = rising if only is None else line_array(indices).cast(pa.string()).cast(pa.int64())
            yield {"idx": idx, "content": content} | ({"key": line_array(keys)} if key else {})

    key_column = "nullif(key, 'null'::BLOB)" if key else "content"
    return tables.load(batches(), f"idx, md5({key_column})::UUID AS key, md5(content)::UUID AS content")


def line_table(tables: Tables, lines: Iterable[bytes], columns: str = "idx, item") -> str:
    """A table of these `columns`, made from each line's `idx` and its JSON, the `item`. Nothing is decoded."""
    import pyarrow as pa

    def batches() -> Iterator[dict[str, Any]]:
        stop = 0
        for (pieces,) in in_batches(((piece,) for piece in lines), 1):
            yield {"idx": pa.arange(stop, stop := stop + len(items := line_array(pieces))), "item": items}

    return tables.load(batches(), columns)


def numbered(table: str, order: str = "idx") -> str:
    """A query for the table's rows, in which the second and later rows of one `key` have keys of their own."""
    return f"""(
        SELECT * EXCLUDE (turn) REPLACE (CASE WHEN turn = 1 THEN key ELSE md5(key || ':' || turn)::UUID END AS key)
        FROM (SELECT *, row_number() OVER (PARTITION BY key ORDER BY {order}) AS turn FROM {table}))"""


def _chosen(lines: Iterable[bytes], only: Iterable[int] | None) -> Iterator[tuple[bytes, bytes]]:
    """Small pieces of the lines, which decode within the CPU's cache, each with its indices as lines of text."""
    wanted, start = iter(only or ()), 0
    upcoming = next(wanted, None)
    for piece in lines:
        if only is None:
            yield from ((b"", some) for some in cut_lines(piece, _PIECE_BYTES))
            continue
        if upcoming is None:
            return
        parts_at, indices = split_lines(piece), []
        while upcoming is not None and upcoming < start + len(parts_at):
            indices.append(upcoming)
            upcoming = next(wanted, None)
        yield b"".join(b"%d\n" % index for index in indices), b"".join(parts_at[index - start] for index in indices)
        start += len(parts_at)


def _decode_plainly(lines: bytes) -> tuple[list[Any], bool]:
    """The items with each number in its plainest spelling, such as 10 for 10.0, and whether that has changed any."""
    is_respelt = False

    def plainest(text: str) -> Number:
        nonlocal is_respelt
        number = exact_number(text)
        if type(number) is float and number.is_integer():
            is_respelt = True
            return int(Decimal(text))
        if type(number) is Decimal and text.endswith("0"):
            is_respelt = True
            return exact_number(f"{number:f}".rstrip("0").rstrip("."))
        return number

    return msgspec.json.Decoder(float_hook=plainest).decode_lines(lines), is_respelt
