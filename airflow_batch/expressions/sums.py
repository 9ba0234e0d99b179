"""Exact sums, which depend neither on the order of the numbers nor on how they were cut into blocks."""

from collections.abc import Iterable
from decimal import Decimal
from functools import reduce
from itertools import chain
from math import fsum, hypot, sqrt
from typing import Any

import msgspec

from airflow_batch.expressions.arithmetic import EXACT, LARGEST, ROUNDER, UNROUNDED, fractional, nearest_quotient
from airflow_batch.expressions.errors import InvalidTypeError, InvalidValueError, described
from airflow_batch.expressions.streams import Array, Block, reading
from airflow_batch.values import NUMBERS, Number, blocks_of, encode

Total = list[Any]
"""`[count, sum]`, as JSON: the sum is an integer if all the numbers were, and otherwise the text of a `Decimal`."""

_SCALES = (1e8, 1e6, 1e4, 1e2)
_decimals = msgspec.json.Decoder(list[Decimal]).decode


class _Integers(msgspec.Struct, array_like=True):
    values: list[int]


def _are_integers(values: Block) -> bool:
    """msgspec checks types twice as fast as any builtin does, and does not take true for a number."""
    if values and type(values[0]) is not int:
        return False
    try:
        msgspec.convert([values], _Integers)
    except msgspec.ValidationError:
        return False
    return True


def _scale(numbers: Block, most_terms: int) -> float | None:
    """A power of ten that makes all the numbers whole, and keeps a sum of so many exact: see `arithmetic`."""
    if not set(map(type, numbers)) <= {int, float}:
        return None
    try:
        bound = hypot(*numbers) * sqrt(most_terms)
    except OverflowError:
        return None
    for scale in _SCALES:
        if bound * scale < EXACT:
            for number in numbers:
                if (number * scale + ROUNDER - ROUNDER) / scale != number:
                    return None
            return scale
    return None


def total(numbers: Block, name: str) -> Total:
    if _are_integers(numbers):
        return [len(numbers), sum(numbers)]
    if scale := _scale(numbers, len(numbers)):
        return [len(numbers), repr((fsum(numbers) * scale + ROUNDER - ROUNDER) / scale)]
    if not set(map(type, numbers)) <= NUMBERS:
        culprit = next(number for number in numbers if type(number) not in NUMBERS)
        raise InvalidTypeError(f"{name}() needs numbers, but got {described(culprit)}.")
    exact = chain.from_iterable(_decimals(encode(block)) for block in blocks_of(numbers))
    return [len(numbers), str(reduce(UNROUNDED.add, exact))]


def merge_totals(totals: Iterable[Total]) -> Total:
    count, whole, rest = 0, 0, None
    for more, amount in totals:
        count += more
        if type(amount) is int:
            whole += amount
        else:
            rest = UNROUNDED.add(rest or 0, Decimal(amount))
    return [count, whole if rest is None else str(UNROUNDED.add(rest, whole))]


def finish_sum(partial: Total) -> Number:
    amount: int | str = partial[1]
    if isinstance(amount, int):
        if abs(amount) <= LARGEST:
            return amount
    elif (exact := Decimal(amount)).adjusted() < 300 or exact.copy_abs() <= LARGEST:
        return fractional(exact)
    raise InvalidValueError("The sum is too large for a number.")


def finish_average(partial: Total) -> float | None:
    count, amount = partial[0], finish_sum(partial)
    if not count:
        return None
    return amount / count if isinstance(amount, int) else nearest_quotient(amount, count)


def sum_of(numbers: Array) -> Number:
    if type(numbers) is list:
        if _are_integers(numbers):
            return finish_sum([0, sum(numbers)])
        if scale := _scale(numbers, len(numbers)):
            return (fsum(numbers) * scale + ROUNDER - ROUNDER) / scale
    return finish_sum(_streamed_total(numbers, "sum"))


def average_of(numbers: Array) -> float | None:
    if type(numbers) is list and numbers and _are_integers(numbers):
        return finish_average([len(numbers), sum(numbers)])
    return finish_average(_streamed_total(numbers, "avg"))


def _streamed_total(numbers: Array, name: str) -> Total:
    with reading(numbers) as blocks:
        return merge_totals(total(block, name) for block in blocks)


def sums_of(groups: list[Block]) -> list[Any]:
    """`sum_of` each of many short lists, whose types are checked all at once."""
    numbers = list(chain.from_iterable(groups))
    if _are_integers(numbers) and max(map(abs, sums := list(map(sum, groups))), default=0) <= LARGEST:
        return sums
    if not (scale := _scale(numbers, max(map(len, groups)))):
        return list(map(sum_of, groups))
    return [
        (fsum(group) * scale + ROUNDER - ROUNDER) / scale if type(whole := sum(group)) is float else whole
        for group in groups
    ]


def averages_of(groups: list[Block]) -> list[Any]:
    """The same for `average_of`."""
    most_terms = max(map(len, groups), default=0)
    if not (scale := _scale(list(chain.from_iterable(groups)), most_terms)) or most_terms * scale >= EXACT:
        return list(map(average_of, groups))
    return [(fsum(group) * scale + ROUNDER - ROUNDER) / (len(group) * scale) if group else None for group in groups]
