"""The quick test for small numbers never vouches for one that a float would change."""

import random

from airflow_batch.formats.json_checks import has_small_numbers, hidden_flaw, outline
from airflow_batch.values import EXACT_DECODER, FLOAT_DECODER


def test_small_numbers_are_in_range_and_lose_nothing_as_floats():
    chance, small = random.Random(1), 0
    for _ in range(5000):
        whole, fraction, exponent = (chance.randrange(10 ** chance.randint(1, most)) for most in (12, 12, 3))
        tail = chance.choice(["", "e{}", "E+{}", "e-{}"]).format(exponent)
        line = f"[{chance.choice(['', '-'])}{whole}{chance.choice(['', f'.{fraction}'])}{tail}]\n".encode()
        if has_small_numbers(line):
            small += 1
            assert hidden_flaw(line, outline(line)) is None
            assert repr(FLOAT_DECODER.decode(line)) == repr(EXACT_DECODER.decode(line))
    assert 1000 < small < 4000
