"""The JSON of a value that may hold long lists, without holding them."""

from collections.abc import Iterator
from typing import Any, NoReturn

from airflow_batch.values import Encoder, LazyList, encode


class _NotPlainError(Exception):
    pass


def _refuse(value: Any) -> NoReturn:
    raise _NotPlainError if isinstance(value, LazyList) else TypeError(f"JSON cannot hold {type(value).__name__}")


_plain_encoder = Encoder(_refuse)


def plain_json(value: Any) -> bytes | None:
    """The value's JSON, or None if there is a `LazyList` in it."""
    try:
        return _plain_encoder.encode(value)
    except _NotPlainError:
        return None


def json_pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, LazyList):
        opening = b"["
        for lines in filter(None, value.lines()):
            yield opening + lines[:-1].replace(b"\n", b",")
            opening = b","
        yield b"[]" if opening == b"[" else b"]"
    elif (text := plain_json(value)) is not None:
        yield text
    elif isinstance(value, dict):
        for position, (key, member) in enumerate(value.items()):
            yield (b"," if position else b"{") + encode(key) + b":"
            yield from json_pieces(member)
        yield b"}"
    else:
        for position, member in enumerate(value):
            yield b"," if position else b"["
            yield from json_pieces(member)
        yield b"]"


def json_within(value: Any, size: int) -> bytes | None:
    """The value's JSON, or None if it takes more than `size` bytes."""
    pieces = []
    for piece in json_pieces(value):
        if (size := size - len(piece)) < 0:
            return None
        pieces.append(piece)
    return b"".join(pieces)
