"""A loop's `key`: what identifies each of its items."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

from airflow_batch.errors import BatchError
from airflow_batch.values import Encoder, LazyList, preview


class NullKeyError(BatchError):
    """A record's key is null, or cannot be computed."""


class DuplicateKeyError(BatchError):
    """Two of a loop's items have one key."""

    @classmethod
    def of(cls, key: Any, first: int, second: int) -> "DuplicateKeyError":
        return cls(
            f"Records {first} and {second} have the same key, {preview(key)}. "
            "Add to the `key` what tells them apart, or keep one of each with a `distinct` stage. "
            "See docs/memory.md#keys."
        )


def key_of(item: Any, formula: Callable[[Any], Any]) -> Any:
    """The item's key, in a form whose JSON is the same for equal keys. Raises `NullKeyError` if it has none."""
    try:
        key = formula(item)
    except BatchError as error:
        raise NullKeyError(f"The record's key cannot be computed: {error}") from None
    if key is None or (type(key) is list and all(part is None for part in key)):
        raise NullKeyError("The record's key is null.")
    return canonical_key(key)


def canonical_key(key: Any) -> Any:
    """1.0 is the same key as 1."""
    if type(key) is float and key.is_integer():
        return int(key)
    if type(key) is dict:
        return {name: canonical_key(part) for name, part in key.items()}
    return list(map(canonical_key, key)) if type(key) is list else key


def content_digest(value: Any) -> str:
    """The same for equal values, whatever the order of their fields."""
    return sha256(canonical_json(value)).hexdigest()[:24]


def _stand_in(value: Any) -> Any:
    return list(map(content_digest, value.blocks())) if isinstance(value, LazyList) else None


_sorted = Encoder(_stand_in, order="sorted")
canonical_json, canonical_lines = _sorted.encode, _sorted.encode_lines
