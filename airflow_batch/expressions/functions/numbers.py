"""Functions of numbers."""

import math
from decimal import Decimal
from functools import partial

from airflow_batch.expressions.arithmetic import LARGEST, ROUNDER, UNROUNDED, fractional
from airflow_batch.expressions.errors import InvalidValueError
from airflow_batch.expressions.folds import extreme
from airflow_batch.expressions.functions.declaration import declare, function, whole_number
from airflow_batch.expressions.sums import average_of, sum_of
from airflow_batch.values import Number, as_decimal

_POWERS_OF_TEN = [float(10**digits) for digits in range(16)]


@function("abs(number: number) -> number", ("abs(-3)", 3))
def absolute(number: Number) -> Number:
    """The number without its sign."""
    return number.copy_abs() if isinstance(number, Decimal) else abs(number)


@function("ceil(number: number) -> number", ("ceil(1.2)", 2))
def ceil(number: Number) -> int:
    """The number rounded up."""
    return math.ceil(number if -1e15 < number < 1e15 else as_decimal(number))


@function("floor(number: number) -> number", ("floor(1.8)", 1))
def floor(number: Number) -> int:
    """The number rounded down."""
    return math.floor(number if -1e15 < number < 1e15 else as_decimal(number))


declare(
    "sum(numbers: array[number]) -> number",
    "The exact sum, or 0 for no numbers.",
    ("sum([0.1, 0.2, 0.3])", 0.6),
    implementation=sum_of,
    streams=True,
)
declare(
    "avg(numbers: array[number]) -> number | null",
    "The float nearest to the mean, or null for no numbers.",
    ("avg([1, 2])", 1.5),
    implementation=average_of,
    streams=True,
)
declare(
    "min(values: array[number] | array[string]) -> number | string | null",
    "The least value, or null for none. Times with a zone are ordered by instant.",
    ("min([3, 1, 2])", 1),
    implementation=partial(extreme, min),
    streams=True,
)
declare(
    "max(values: array[number] | array[string]) -> number | string | null",
    "The greatest value, or null for none. Times with a zone are ordered by instant.",
    ("max(['2026-01-31', '2026-02-01'])", "2026-02-01"),
    implementation=partial(extreme, max),
    streams=True,
)


@function(
    "round(number: number, digits?: number) -> number",
    ("round(2.675, 2)", 2.68),
    ("round(-2.5)", -3),
    ("round(1250, -2)", 1300),
)
def rounded(number: Number, digits: Number = 0) -> Number:
    """The number to so many decimal places (by default none). A half, as the number is written, goes away from zero."""
    if type(number) is float and type(digits) is int and 0 <= digits <= 15:
        scale = _POWERS_OF_TEN[digits]
        if -1e11 < (scaled := number * scale) < 1e11:
            units = scaled + ROUNDER - ROUNDER
            if abs(scaled - units) > 0.499:  # Only near a half can the error in scaling change the outcome.
                half = math.floor(scaled) + 0.5
                is_above = number > half / scale or (number == half / scale and number > 0)
                units = half + 0.5 if is_above else half - 0.5
            return units / scale if digits else int(units)
    places = whole_number(digits, "round(): digits", -308, 324)
    if type(number) is int and places >= 0:
        return number
    result = UNROUNDED.quantize(as_decimal(number), Decimal(f"1e{-places}"))
    if result.adjusted() > 300 and result.copy_abs() > LARGEST:
        raise InvalidValueError("round(): the result is too large for a number.")
    return fractional(result) if places > 0 else int(result)
