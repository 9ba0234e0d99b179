"""Numbers keep their digits, and arithmetic agrees with Python's `decimal`."""

import math
import operator
from decimal import ROUND_HALF_UP, Decimal, localcontext
from fractions import Fraction
from random import Random

import pytest

from airflow_batch.expressions import InvalidValueError, compile_expression, search
from airflow_batch.expressions.sums import averages_of, sums_of
from airflow_batch.values import decode, decode_lines, encode, exact_number
from tests.support.expressions import Blocks

LONG = Decimal("12345678901234567.89")


def spelling(random):
    """Mostly amounts, and also numbers around each size at which a fast path ends."""
    digits = random.choice([1, 2, 3, 4, 5, 7, 9, 11, 13, 14, 15, 16, 17, 25])
    places = random.choice([0, 0, 1, 2, 2, 2, 3, 4, 5, 6, 7, 9, 15, 20])
    return f"{Decimal(random.randrange(-(10**digits), 10**digits)).scaleb(-places):f}"


def assert_is(number, expected):
    """It has this value, and is a `Decimal` only if it must be."""
    assert Decimal(encode(number).decode()) == expected
    assert type(number) is not Decimal or Decimal(repr(float(number))) != number
    assert encode(number) != b"-0.0"


def remainder(left, right):
    return left - right * math.floor(Fraction(left) / Fraction(right))


@pytest.mark.parametrize(
    ("symbol", "compute"), [("+", operator.add), ("-", operator.sub), ("*", operator.mul), ("%", remainder)]
)
def test_operators_agree_with_decimal(symbol, compute):
    random, function = Random(symbol), compile_expression(f"[0] {symbol} @[1]")
    for _ in range(8000):
        texts = spelling(random), spelling(random)
        numbers = list(map(exact_number, texts))
        if symbol != "%" or numbers[1]:
            result = function(numbers)
            with localcontext(prec=100):
                assert_is(result, compute(*map(Decimal, texts)))
            assert type(result) is int or float in map(type, numbers) or Decimal in map(type, numbers)


def test_a_quotient_is_the_nearest_float():
    random, function = Random(1), compile_expression("[0] / @[1]")
    for _ in range(8000):
        left, right = spelling(random), spelling(random)
        if Fraction(right):
            assert function([exact_number(left), exact_number(right)]) == float(Fraction(left) / Fraction(right))


def test_round_agrees_with_decimal():
    random, function = Random(2), compile_expression("round([0], @[1])")
    for _ in range(12_000):
        text, places = spelling(random), random.randrange(-2, 8)
        if "." in text and random.random() < 0.6:
            text, places = text + random.choice(["5", "5", "4999999", "5000001"]), len(text.partition(".")[2])
        with localcontext(prec=100):
            expected = Decimal(text).quantize(Decimal(1).scaleb(-places), ROUND_HALF_UP)
        assert_is(function([exact_number(text), places]), expected)


def test_sums_and_averages_agree_with_decimal_however_they_are_cut():
    random, function = Random(3), compile_expression("[sum(@), avg(@)]")
    for _ in range(1500):
        scale = 10 ** random.randrange(1, 17)
        amounts = [f"{Decimal(random.randrange(-scale, scale)) / 100:f}" for _ in range(random.randrange(1, 12))]
        texts = amounts + [spelling(random) for _ in range(random.choice([0, 0, 1, 3]))]
        numbers = list(map(exact_number, texts))
        with localcontext(prec=100):
            expected = sum(map(Decimal, texts))
        by_group = sums_of([numbers, []])[0], averages_of([numbers, []])[0]
        for total, mean in (function(numbers), function(Blocks(numbers, [random.randint(1, 5)])), by_group):
            assert_is(total, expected)
            assert mean == float(Fraction(expected) / len(texts))


def test_json_keeps_every_digit_in_short_texts_and_in_long_ones():
    random = Random(4)
    for _ in range(1500):
        text = spelling(random) + random.choice(["", "", "e5", "E-9", "e-330"])
        padded = b'"%b"\n%b\n' % (b"x" * 300, text.encode())
        for number in (decode(text.encode()), decode_lines(padded)[1], exact_number(text)):
            assert Decimal(encode(number).decode()) == Decimal(text)
            assert type(number) is not Decimal or Decimal(repr(float(number))) != number


@pytest.mark.parametrize("number", ["nan", "1e400", "1e-5000", "9" * 4001, "1,5", Decimal("Infinity")])
def test_what_is_no_number(number):
    with pytest.raises(ValueError, match=r"number|literal|convert"):
        exact_number(number)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[0.1 + 0.2, 1.1 * 1.1, 1 - 0.9, 0.3 % 0.1, 0.3 / 0.1]", [0.3, 1.21, 0.1, 0, 3]),
        ("round(1.5 * 0.15, 2)", 0.23),
        ("sum([19.99, 5.01, -25.00])", 0),
        (
            "[abs(-n), -(-n), to_number('12345678901234567.89'), from_json(to_string(n)), 12345678901234567.89]",
            [LONG] * 5,
        ),
        ("[floor(n), ceil(n), floor(1e23)]", [12345678901234567, 12345678901234568, 10**23]),
        ("abs(-1.2345678901234567890123456789012345)", Decimal("1.2345678901234567890123456789012345")),
        (
            "[type(n), concat('=', n), n == n + 0, n == n + 0.01, n && 'yes']",
            ["number", f"={LONG}", True, False, "yes"],
        ),
        ("[0.10000000000000000001 > 0.1, 0.29999999999999999999 < 0.3]", [True, True]),
        ("sort([0.10000000000000000001, 0.1, 0])", [0, 0.1, Decimal("0.10000000000000000001")]),
        ("max([0.1, 0.10000000000000000001])", Decimal("0.10000000000000000001")),
        ("keys(group_by([n, 12345678901234567.890], &@))", [str(LONG)]),
    ],
)
def test_examples(text, expected):
    assert search(text, {"n": LONG}) == compile_expression(text)({"n": LONG}) == expected


def test_compounding_does_not_lengthen_a_number_without_end():
    grow, amount = compile_expression("@ * 1.0001"), 100
    for _ in range(1000):
        amount = grow(amount)
    assert len(amount.as_tuple().digits) <= 100
    assert float(amount) == pytest.approx(100 * 1.0001**1000)


@pytest.mark.parametrize("text", ["1e308 * 10", "1e308 + 1e308", "1e308 / 0.1", "sum([1e308, 1e308])"])
def test_a_result_beyond_floats_is_refused(text):
    with pytest.raises(InvalidValueError, match="too large"):
        search(text, {})
