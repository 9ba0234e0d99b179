"""A stage's output as it travels through XCom: plain JSON where that is small and safe, and a reference otherwise."""

from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain
from typing import Any

from airflow_batch.errors import BatchError
from airflow_batch.limits import Limits
from airflow_batch.lists.packing import Packed, pack, unpack
from airflow_batch.lists.streaming import json_within
from airflow_batch.store import Store, open_store
from airflow_batch.values import FLOAT_DECODER, LazyList, decode, encode_lines, kind_of, preview

MARK = "$airflow_batch"
# Airflow's serializer refuses or interprets these keys, and would turn a user's data into an object.
_RESERVED_KEYS = frozenset({MARK, "__classname__", "__id__", "__type", "__var", "__version__", "__data__", "__cache__"})


def inline_xcom(value: Any) -> dict[str, Any] | None:
    """The exact form of a value that is small enough to need no store."""
    text = json_within(value, Limits().inline_bytes)
    return None if text is None else {MARK: "json", "json": text.decode()}


def exact_xcom(value: Any, store: Store, folder: str) -> dict[str, Any]:
    """A form that `resolve` turns back into the very same value, key order included."""
    if inline := inline_xcom(value):
        return inline
    packed = pack(value, store, folder)
    store.save(key := f"{folder}/value-{packed.digest}.json", packed)
    value = unpack(packed, store)
    count = {"count": len(value)} if isinstance(value, list | LazyList) else {}
    return {MARK: "stored", "key": key, **count, "preview": preview(value, 200)}


def readable_xcom(exact: dict[str, Any]) -> Any:
    """The plain value, if XCom can hold it. Like a handler, the task that reads it gets floats for long numbers."""
    with suppress(ValueError):  # A number is too large for any float.
        if exact[MARK] == "json" and survives_xcom(value := FLOAT_DECODER.decode(exact["json"])):
            return value
    return exact


def resolve(value: Any) -> Any:
    """The value that an XCom stands for. In it, a long list is read from the work store as it is iterated."""
    if not (isinstance(value, dict) and MARK in value):
        return value
    if value[MARK] == "json":
        return decode(value["json"])
    store = open_store()
    return unpack(store.require(value["key"], Packed), store)


def records(value: Any, *, exact: bool = False) -> Iterator[Any]:
    """Iterates a stage's list from its XCom, be that the list itself or a reference to one of any length.

    A number with more digits than a float holds is the nearest float. With `exact`, a reference gives a `Decimal`.
    """
    if not isinstance(items := resolve(value), list | LazyList):
        raise BatchError(f"records() needs a list or a reference to one, but got {kind_of(items)}: {preview(items)}")
    if exact or items is value:
        return iter(items)
    if isinstance(items, list):
        return iter(FLOAT_DECODER.decode_lines(encode_lines(items)))
    return chain.from_iterable(map(FLOAT_DECODER.decode_lines, items.lines()))


def survives_xcom(value: Any) -> bool:
    if isinstance(value, dict):
        return _RESERVED_KEYS.isdisjoint(value) and all(map(survives_xcom, [*value, *value.values()]))
    if isinstance(value, list):
        return all(map(survives_xcom, value))
    if isinstance(value, str):
        return "\0" not in value
    if isinstance(value, Decimal):
        return False
    # PostgreSQL gives a float such as 1e300 back as an integer.
    return not isinstance(value, int | float) or -(2**63) <= value < 2**63
