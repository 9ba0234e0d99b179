"""Functions that make objects and take them apart."""

import re
from typing import Any

from airflow_batch.expressions.errors import InvalidTypeError, described
from airflow_batch.expressions.functions.declaration import Keys, declare, function
from airflow_batch.values import NUMBERS, LazyList, as_decimal, encode, to_text

_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]*[1-9])?")

declare("keys(object: object) -> array", "The object's keys.", ("keys({a: 1, b: 2})", ["a", "b"]), inline="[*{}]")
declare(
    "values(object: object) -> array", "The object's values.", ("values({a: 1, b: 2})", [1, 2]), inline="[*{}.values()]"
)
declare(
    "merge(...objects: object) -> object",
    "One object with the keys of all. Where they share a key, the last wins.",
    ("merge({a: 1, b: 2}, {b: 3})", {"a": 1, "b": 3}),
)


def _key(value: Any, name: str) -> str:
    """A string, a number or a list as an object's key. 7 and 7.0 are both "7"."""
    if type(value) is str:
        return value
    if type(value) is int:
        return str(value)
    if type(value) in NUMBERS:
        if value == int(value):
            return str(int(as_decimal(value)))
        return to_text(value) if type(value) is float else to_text(value).rstrip("0")
    if isinstance(value, list | LazyList):
        parts = value.held("A key") if isinstance(value, LazyList) else value
        return f"[{','.join([_key_part(part, name) for part in parts])}]"
    raise InvalidTypeError(f"{name}() needs keys that are strings, numbers or lists, but got {described(value)}.")


def _key_part(value: Any, name: str) -> str:
    """A value within a key that is a list. There too, a number and the text that spells it are the same."""
    if value is None or type(value) is bool or (type(value) is str and not _PLAIN_NUMBER.fullmatch(value)):
        return encode(value).decode()
    return _key(value, name)


@function(
    "get(object: object | null, key: string | number | array | null) -> any",
    ("get({a: 1}, 'a')", 1),
    ("""get({"7": 'seven'}, 7)""", "seven"),
    ("get(index_by([{a: 1, b: 'x', n: 5}], &[a, b]), [1, 'x']).n", 5),
)
def get(owner: dict[str, Any] | None, key: Any) -> Any:
    """The value under a key that is computed, or null. A number finds the key that spells it."""
    if owner is None or key is None:
        return None
    return owner.get(key if type(key) is str else str(key) if type(key) is int else _key(key, "get"))


@function("omit(object: object, ...names: string) -> object", ("omit({a: 1, b: 2, c: 3}, 'a', 'c')", {"b": 2}))
def omit(owner: dict[str, Any], *names: str) -> dict[str, Any]:
    """The object without these keys."""
    rest = owner.copy()
    for name in names:
        rest.pop(name, None)
    return rest


@function("items(object: object) -> array", ("items({a: 1})", [["a", 1]]))
def items(owner: dict[str, Any]) -> list[Any]:
    """The object's `[key, value]` pairs."""
    return list(map(list, owner.items()))


@function("from_items(pairs: array[array]) -> object", ("from_items([['a', 1], [7, 2]])", {"a": 1, "7": 2}))
def from_items(pairs: list[Any]) -> dict[str, Any]:
    """The object with these `[key, value]` pairs. Where they share a key, the last wins."""
    for pair in pairs:
        if not isinstance(pair, list | LazyList) or len(pair) != 2:
            raise InvalidTypeError(f"from_items() needs [key, value] pairs, but got {described(pair)}.")
    return {_key(key, "from_items"): value for key, value in pairs}


@function(
    "index_by(list: array, key: expression) -> object",
    ("index_by([{id: 7, v: 'a'}, {id: 7, v: 'b'}], &id)", {"7": {"id": 7, "v": "b"}}),
    alternative="Use the join component, which takes lists of any length",
)
def index_by(records: list[Any], keys_of: Keys) -> dict[str, Any]:
    """A table for `get`: the last item with each key. Items whose key is null are left out."""
    pairs = zip(keys_of(records), records, strict=True)
    return {key if type(key) is str else _key(key, "index_by"): item for key, item in pairs if key is not None}


@function(
    "group_by(list: array, key: expression) -> object",
    ("group_by(['ab', 'c', 'de'], &length(@))", {"2": ["ab", "de"], "1": ["c"]}),
    alternative="Use the aggregate component, which takes a list of any length",
)
def group_by(records: list[Any], keys_of: Keys) -> dict[str, Any]:
    """The items with each key. Items whose key is null are left out."""
    groups: dict[str, list[Any]] = {}
    for key, item in zip(keys_of(records), records, strict=True):
        if key is not None:
            groups.setdefault(key if type(key) is str else _key(key, "group_by"), []).append(item)
    return groups
