"""Decimal arithmetic: each number stands for its spelling, so 1.1 + 2.2 is 3.3.

`Decimal` defines the results, but is slow. So a float with few decimal places is first scaled to a whole number of
millionths or the like, on which the arithmetic of floats is exact. That is valid if scaling back gives the same float,
and all whole numbers stay below `EXACT`: a float tells any two numbers of 15 digits apart.
"""

import sys
from collections.abc import Callable
from decimal import MAX_PREC, ROUND_HALF_UP, Context, Decimal
from typing import Any

from airflow_batch.expressions.errors import InvalidTypeError, InvalidValueError, described
from airflow_batch.values import MAX_DIGITS, NUMBERS, Number, as_decimal, exact_number, preview

PRODUCT_DIGITS = 100
"""A product is rounded to so many digits, or compounding would lengthen a number without end."""
UNROUNDED = Context(MAX_PREC, ROUND_HALF_UP)
LARGEST = int(sys.float_info.max)
"""Integers are held to the range of floats too, or repeated squaring would fill the memory."""
EXACT = 1e15
ROUNDER = 1.5 * 2**52
"""Adding this and taking it away rounds a float to a whole number, several times as fast as `round` does."""

_PRODUCTS = Context(PRODUCT_DIGITS, Emin=PRODUCT_DIGITS - MAX_DIGITS)
_MOST_FLOAT_DIGITS = 17
_SHORT = frozenset({int, float})


def fractional(number: Decimal) -> Number:
    """A result of numbers that were not all integers: a float, unless that would lose digits."""
    number = number.normalize(UNROUNDED)
    text = str(number)
    if "." in text and "E" not in text and len(text.lstrip("-0.")) > _MOST_FLOAT_DIGITS + len("."):
        return number
    if repr(nearest := float(text)) == text or as_decimal(nearest) == number:
        return nearest + 0.0  # There is no use for a negative zero.
    return exact_number(number)


def nearest_quotient(left: Number, right: Number) -> float:
    (a, b), (c, d) = as_decimal(left).as_integer_ratio(), as_decimal(right).as_integer_ratio()
    return a * d / (b * c) + 0.0


def _remainder(left: Decimal, right: Decimal) -> Decimal:
    rest = UNROUNDED.remainder(left, right)
    return UNROUNDED.add(rest, right) if rest and rest.is_signed() != right.is_signed() else rest


_DECIMAL_OPERATIONS: dict[str, Callable[[Decimal, Decimal], Decimal]] = {
    "+": UNROUNDED.add,
    "-": UNROUNDED.subtract,
    "*": _PRODUCTS.multiply,
    "%": _remainder,
}


def _calculate(symbol: str, left: Any, right: Any) -> Number:
    """The general case, and every error."""
    if type(left) not in NUMBERS or type(right) not in NUMBERS:
        hint = " concat() joins text, and to_number() converts it." if str in (type(left), type(right)) else ""
        raise InvalidTypeError(f"{symbol} needs two numbers, not {described(left)} and {described(right)}.{hint}")
    if symbol in "/%" and not right:
        raise InvalidValueError(f"{preview(left)} {symbol} {right} is a division by zero.")
    try:
        if symbol == "/":
            return nearest_quotient(left, right)
        result = _DECIMAL_OPERATIONS[symbol](as_decimal(left), as_decimal(right))
        if result.adjusted() < 300 or result.copy_abs() <= LARGEST:
            return int(result) if type(left) is type(right) is int else fractional(result)
    except OverflowError:
        pass
    raise InvalidValueError(f"{preview(left, 40)} {symbol} {preview(right, 40)} is too large for a number.")


def add(left: Any, right: Any) -> Any:
    if type(left) is int and type(right) is int:
        if abs(result := left + right) <= LARGEST:
            return result
    elif type(left) in _SHORT and type(right) in _SHORT and abs(left) < 5e8 and abs(right) < 5e8:
        a, b = left * 1e6 + ROUNDER - ROUNDER, right * 1e6 + ROUNDER - ROUNDER
        if a / 1e6 == left and b / 1e6 == right:
            return (a + b) / 1e6
    return _calculate("+", left, right)


def subtract(left: Any, right: Any) -> Any:
    if type(left) is int and type(right) is int:
        if abs(result := left - right) <= LARGEST:
            return result
    elif type(left) in _SHORT and type(right) in _SHORT and abs(left) < 5e8 and abs(right) < 5e8:
        a, b = left * 1e6 + ROUNDER - ROUNDER, right * 1e6 + ROUNDER - ROUNDER
        if a / 1e6 == left and b / 1e6 == right:
            return (a - b) / 1e6
    return _calculate("-", left, right)


def multiply(left: Any, right: Any) -> Any:
    if type(left) is float:
        if type(right) is float:
            a, b = left * 1e4 + ROUNDER - ROUNDER, right * 1e4 + ROUNDER - ROUNDER
            if a / 1e4 == left and b / 1e4 == right and abs(units := a * b) < EXACT:
                return units / 1e8 + 0.0
        elif type(right) is int and abs(right) < 1_000_000_000:
            a = left * 1e6 + ROUNDER - ROUNDER
            if a / 1e6 == left and abs(units := a * right) < EXACT:
                return units / 1e6 + 0.0
    elif type(left) is int:
        if type(right) is int:
            if abs(result := left * right) <= LARGEST:
                return result
        elif type(right) is float and abs(left) < 1_000_000_000:
            b = right * 1e6 + ROUNDER - ROUNDER
            if b / 1e6 == right and abs(units := left * b) < EXACT:
                return units / 1e6 + 0.0
    return _calculate("*", left, right)


def divide(left: Any, right: Any) -> Any:
    if type(left) is int and type(right) is int:
        if right and abs(left) <= LARGEST:
            return left / right + 0.0
    elif type(left) in _SHORT and type(right) in _SHORT and abs(left) < 1e9 and 0 < abs(right) < 1e9:
        a, b = left * 1e6 + ROUNDER - ROUNDER, right * 1e6 + ROUNDER - ROUNDER
        if a / 1e6 == left and b / 1e6 == right:
            return a / b + 0.0
    return _calculate("/", left, right)


def modulo(left: Any, right: Any) -> Any:
    if type(left) is int and type(right) is int and right:
        return left % right
    return _calculate("%", left, right)


def negate(number: Any) -> Any:
    if type(number) not in NUMBERS:
        raise InvalidTypeError(f"- needs a number, not {described(number)}.")
    return number.copy_negate() if type(number) is Decimal else 0 - number


ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": add,
    "-": subtract,
    "*": multiply,
    "/": divide,
    "%": modulo,
    "negate": negate,
}
