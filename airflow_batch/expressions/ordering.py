"""The order of values: numbers as they are written, times with a zone by instant, and other text by code point."""

from decimal import Decimal
from typing import Any

from airflow_batch.dates import instant, zoned
from airflow_batch.expressions.errors import InvalidTypeError, described
from airflow_batch.values import NUMBERS, LazyList, as_decimal, kind_of

_TEXT, _SHORT_NUMBERS = {str}, {int, float}


class _LongNumber(Decimal):
    """Python compares a `Decimal` with a float's binary value, which is not the number as it is written."""

    def __lt__(self, other: Any) -> bool:
        return super().__lt__(as_decimal(other) if type(other) is float else other)

    def __gt__(self, other: Any) -> bool:
        return super().__gt__(as_decimal(other) if type(other) is float else other)

    def __eq__(self, other: object) -> bool:
        return type(other) is not float and super().__eq__(other)

    __hash__ = Decimal.__hash__

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other


def sort_key(value: Any) -> Any:
    """What Python can compare in the place of a number or a text. It is of the same kind."""
    if type(value) is str:
        return instant(value)
    return _LongNumber(value) if type(value) is Decimal else value


def sort_keys(values: list[Any], name: str) -> list[Any]:
    """The `sort_key` of values that must be all numbers or all strings. This is `values` itself if none differs."""
    kinds = set(map(type, values))
    if kinds == _TEXT:
        return list(map(instant, values)) if ":" in "".join(values) else values
    if kinds <= NUMBERS:
        return list(map(sort_key, values)) if Decimal in kinds else values
    allowed = _TEXT if type(values[0]) is str else NUMBERS
    position, culprit = next(pair for pair in enumerate(values) if type(pair[1]) not in allowed)
    among = f" among {kind_of(values[0])}s" if position else ""
    raise InvalidTypeError(f"{name}() needs all numbers or all strings, but got {described(culprit)}{among}.")


def compound_keys(keys: list[Any], name: str) -> list[Any]:
    """`keys_within` for keys that may all be lists, which are ordered by their first values, and so on."""
    if not (keys and isinstance(keys[0], list | LazyList)):
        return keys_within(keys, name)
    for key in keys:
        if not isinstance(key, list | LazyList) or len(key) != len(keys[0]):
            raise InvalidTypeError(
                f"{name}() needs keys of one shape, but got {described(keys[0])} and {described(key)}."
            )
    columns = [compound_keys(list(column), name) for column in zip(*keys, strict=True)]
    return list(zip(*columns, strict=True)) if columns else [()] * len(keys)


def keys_within(values: list[Any], name: str) -> list[Any]:
    """Like `sort_keys`, but the keys may be compared only with each other, which often saves making any."""
    kinds = set(map(type, values))
    if kinds <= _SHORT_NUMBERS or (kinds == _TEXT and _are_spelt_alike(values)):
        return values
    return sort_keys(values, name)


def comparable_texts(left: str, right: str) -> tuple[str, str]:
    """The instants of two times with a zone. Any other two texts, of six characters or more, stay as they are."""
    is_one_zone = left[-1] == right[-1] == "Z" or (left[-6:] == right[-6:] and left[-6] in "+-")
    # The two characters are the marks before the hour and before the fraction.
    if is_one_zone and len(left) == len(right) and left[10:20:9] == right[10:20:9]:
        return left, right
    # `instant` gives back the very same text unless that is a time with a zone.
    if (first := instant(left)) is not left and (second := instant(right)) is not right:
        return first, second
    return left, right


def _are_spelt_alike(texts: list[str]) -> bool:
    """Whether these are times with one offset and one layout, whose order as text is that of their instants."""
    if len(texts) < 10 or not (match := zoned(first := texts[0])) or len(set(map(len, texts))) > 1:
        return False
    width, joined = len(first), "".join(texts)
    zone = range(match.end(max(group for group in range(1, 5) if match[group])), width)
    separators = [place for place in range(zone.start) if not first[place].isdigit()]
    return all(joined[place::width] == first[place] * len(texts) for place in (*separators, *zone))
