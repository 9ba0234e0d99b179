"""What the operators mean. Compiled code does their common cases inline, and calls these for the rest."""

import operator
import time
from collections.abc import Hashable
from decimal import Decimal
from itertools import zip_longest
from typing import Any

from airflow_batch.errors import did_you_mean
from airflow_batch.expressions.errors import InvalidTypeError, MissingPathError, described
from airflow_batch.expressions.ordering import comparable_texts, sort_key
from airflow_batch.expressions.streams import item_at
from airflow_batch.values import NUMBERS, LazyList

SELF_KEYED = frozenset({str, int, float, Decimal, type(None)})
"""The types that Python compares and hashes as JSON does. It takes true for 1."""

_SHORTEST_TIME = len("2026-01-31T09:30Z")
_ABSENT = object()
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def is_true(value: Any) -> bool:
    """JMESPath's truth: all but null, false and what is empty. So 0 is true."""
    return bool(value) or type(value) in NUMBERS


def equal(left: Any, right: Any) -> bool:
    if type(left) in SELF_KEYED:
        return left == right and type(right) is not bool
    if type(left) is dict:
        return type(right) is dict and left.keys() == right.keys() and all(equal(left[k], right[k]) for k in left)
    if left is right or not (isinstance(left, list | LazyList) and isinstance(right, list | LazyList)):
        return left is right
    return all(equal(*pair) for pair in zip_longest(left, right, fillvalue=_ABSENT))


def identity(value: Any) -> Hashable:
    """A key that two values share if, and only if, they are equal."""
    if type(value) in SELF_KEYED:
        return value  # type: ignore[no-any-return]
    if type(value) is bool:
        return (bool, value)
    if type(value) is dict:
        return frozenset(zip(value, map(identity, value.values()), strict=True))
    return tuple(map(identity, value.held("Comparing lists") if isinstance(value, LazyList) else value))


def order(symbol: str, left: Any, right: Any) -> bool | None:
    if type(left) is str and type(right) is str:
        if len(left) >= _SHORTEST_TIME and len(right) >= _SHORTEST_TIME:
            left, right = comparable_texts(left, right)
        return bool(_ORDERINGS[symbol](left, right))
    kinds = {type(left), type(right)}
    if kinds <= NUMBERS:
        return bool(_ORDERINGS[symbol](sort_key(left), sort_key(right)))
    if kinds <= NUMBERS | {str}:
        raise InvalidTypeError(
            f"{symbol} cannot compare {described(left)} with {described(right)}. to_number() converts text."
        )
    return None


def required(owner: Any, step: str | int, owner_path: str, path: str) -> Any:
    """One step of a template that is a plain path."""
    if isinstance(step, str) and type(owner) is dict:
        if step in owner:
            return owner[step]
        problem = f"has no key {step!r}. {did_you_mean(step, owner) if len(owner) <= 100 else ''}".rstrip()
    elif isinstance(step, int) and isinstance(owner, list | LazyList):
        if (item := item_at(owner, step, _ABSENT)) is not _ABSENT:
            return item
        problem = f"has a length of {len(owner)}."
    else:
        problem = f"is {described(owner)}."
    raise MissingPathError(
        f"{path} is missing: {owner_path or 'the scope'} {problem} If it is optional, write not_null({path}, DEFAULT)."
    )


def checked_array(value: Any, name: str) -> Any:
    if not isinstance(value, list | LazyList):
        raise InvalidTypeError(f"{name} must be a list, but is {described(value)}.")
    return value


class Clock:
    """The time to the second. `text` is true until `time.monotonic()` reaches `expiry`."""

    def __init__(self) -> None:
        self.text, self.expiry = "", float("-inf")

    def tick(self) -> str:
        start, now = time.monotonic(), time.time()
        self.text = text = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now))
        self.expiry = start + 1 - now % 1
        return text
