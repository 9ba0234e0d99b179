"""Where a value differs from the one that a test expects."""

from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from typing import Any

from airflow_batch.errors import plural
from airflow_batch.schemas import Location, json_path
from airflow_batch.values import kind_of, preview

ANY = "<any>"
_MOST_LISTED = 10
_WIDTH = 100


def differences(expected: Any, actual: Any, at: Location) -> list[str]:
    found = list(islice(_differences(expected, actual, at), _MOST_LISTED + 1))
    return found if len(found) <= _MOST_LISTED else [*found[:_MOST_LISTED], "and more"]


def _differences(expected: Any, actual: Any, at: Location) -> Iterator[str]:
    if expected == ANY:
        return
    if isinstance(expected, dict | list) and type(expected) is type(actual):
        if isinstance(expected, list) and len(expected) != len(actual):
            yield f"{json_path(at)}: expected {len(expected):,} {plural('item', len(expected))}, got {len(actual):,}"
        wanted, found = (dict(enumerate(each)) if isinstance(each, list) else each for each in (expected, actual))
        for step in wanted | found:
            if step not in found:
                yield f"{json_path((*at, step))}: missing, expected {preview(wanted[step], _WIDTH)}"
            elif step not in wanted:
                yield f"{json_path((*at, step))}: not expected, got {preview(found[step], _WIDTH)}"
            else:
                yield from _differences(wanted[step], found[step], (*at, step))
    elif kind_of(expected) != kind_of(actual) or _exact(expected) != _exact(actual):
        expected, actual = _from_near_the_difference(expected, actual)
        yield f"{json_path(at)}: expected {preview(expected, _WIDTH)}, got {preview(actual, _WIDTH)}"


def _exact(value: Any) -> Any:
    return Decimal(repr(value)) if isinstance(value, float) else value


def _from_near_the_difference(expected: Any, actual: Any) -> tuple[Any, Any]:
    """Two long texts with the same start would look alike in their previews."""
    if isinstance(expected, str) and isinstance(actual, str):
        pairs = enumerate(zip(expected, actual, strict=False))
        first = next((index for index, (one, other) in pairs if one != other), min(len(expected), len(actual)))
        if (start := first - _WIDTH // 3) > 0:
            return f"...{expected[start:]}", f"...{actual[start:]}"
    return expected, actual
