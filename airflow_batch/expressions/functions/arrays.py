"""Functions that search, order and thin out arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

from airflow_batch.expressions.functions.declaration import Keys, declare, function
from airflow_batch.expressions.operators import equal, identity
from airflow_batch.expressions.ordering import compound_keys, keys_within
from airflow_batch.expressions.streams import Array, project, reading

_SORT_ELSEWHERE = "Use the sort component, which takes a list of any length; or min_by or max_by for one item"
_USE_DISTINCT = "Use the distinct component, which takes a list of any length"

declare(
    "map(expression: expression, list: array) -> array",
    "The expression's value for each item. Unlike a projection, it keeps nulls.",
    ("map(&a, [{a: 1}, {b: 2}])", [1, None]),
    streams=True,
)
declare(
    "reverse(value: array | string) -> array | string",
    "The items, or the characters, from last to first.",
    ("reverse([1, 2, 3])", [3, 2, 1]),
    inline="{}[::-1]",
)


@function(
    "contains(subject: array | string, sought: any) -> boolean",
    ("contains(['a', 'b'], 'b')", True),
    ("contains('batch', 'at')", True),
    streams=True,
)
def contains(subject: Any, sought: Any) -> bool:
    """Whether an array has an item equal to the value, or a text has it as a part."""
    if type(sought) is str:
        return sought in subject
    if type(subject) is str:
        return False
    if sought is None or (type(sought) in (int, float) and sought not in (0, 1)):
        return sought in subject
    return any(equal(sought, item) for item in subject)


@function(
    "sort(values: array[number] | array[string]) -> array", ("sort([3, 1, 2])", [1, 2, 3]), alternative=_SORT_ELSEWHERE
)
def sort(values: list[Any]) -> list[Any]:
    """The values in ascending order. Times with a zone are ordered by instant."""
    keys = keys_within(values, "sort")
    return sorted(values) if keys is values else _sorted_by(values, keys)


def _sorted_by(items: list[Any], keys: list[Any]) -> list[Any]:
    # `sorted` asks for each item's key once, in order.
    return sorted(items, key=partial(next, iter(keys)))


@function(
    "sort_by(list: array, key: expression) -> array",
    ("sort_by([{n: 2}, {n: 1}], &n)", [{"n": 1}, {"n": 2}]),
    ("sort_by([{a: 1, b: 'y'}, {a: 1, b: 'x'}], &[a, b])[*].b", ["x", "y"]),
    alternative=_SORT_ELSEWHERE,
)
def sort_by(items: list[Any], keys_of: Keys) -> list[Any]:
    """The items in ascending order of a number, a string or a list of those. Equal keys keep their order."""
    return _sorted_by(items, compound_keys(keys_of(items), "sort_by"))


def _extreme_by(choose: Callable[..., Any], name: str, items: Array, keys_of: Keys) -> Any:
    if isinstance(items, list):
        keys = compound_keys(keys_of(items), name)
        return items[keys.index(choose(keys))] if items else None
    best: list[Any] = []
    # An error in computing any key comes before an error in comparing them, as with a plain list.
    with reading(project(items, keys_of, fallible=True, indexed=False)):
        for block in filter(None, items.blocks()):
            best = [_extreme_by(choose, name, best + block, keys_of)]
    return best[0] if best else None


declare(
    "min_by(list: array, key: expression) -> any",
    "The first item with the least key, or null for no items.",
    ("min_by([{n: 2}, {n: 1}], &n)", {"n": 1}),
    implementation=partial(_extreme_by, min, "min_by"),
    streams=True,
)
declare(
    "max_by(list: array, key: expression) -> any",
    "The first item with the greatest key, or null for no items.",
    ("max_by([{n: 2}, {n: 1}], &n)", {"n": 2}),
    implementation=partial(_extreme_by, max, "max_by"),
    streams=True,
)


@function("unique(list: array) -> array", ("unique([2, 1, 2, true])", [2, 1, True]), alternative=_USE_DISTINCT)
def unique(items: list[Any]) -> list[Any]:
    """The items without repeats, in order of first appearance."""
    return unique_by(items, list)


@function(
    "unique_by(list: array, key: expression) -> array",
    ("unique_by([{id: 1, v: 'a'}, {id: 1, v: 'b'}], &id)", [{"id": 1, "v": "a"}]),
    alternative=_USE_DISTINCT,
)
def unique_by(items: list[Any], keys_of: Keys) -> list[Any]:
    """The first item with each key."""
    firsts: dict[Any, Any] = {}
    for key, item in zip(keys_of(items), items, strict=True):
        firsts.setdefault(key if type(key) is str else identity(key), item)
    return list(firsts.values())
