"""Random expressions on random data."""

import copy
import json
import math
from fractions import Fraction

import jmespath
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_batch.expressions import (
    ExpressionError,
    InvalidTypeError,
    apply,
    bind,
    compile_expression,
    evaluate,
    fold_pushdowns,
    list_pushdown,
    literal,
    parse_expression,
    search,
    struct,
)
from tests.support.expressions import (
    EXTENDED,
    STANDARD,
    Blocks,
    exact,
    made_by,
    outcome,
    random_expression,
    random_value,
)

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
randoms = st.randoms(use_true_random=True)


def random_root(random, **options):
    rows = [random_value(random, 2, **options) for _ in range(random.randrange(7))]
    if random.random() < 0.5:
        rows = [{"a": random.choice([2, 3, 0.5, -3]), "b": row} for row in rows]
    return {"a": rows, "b": random_value(random, **options), "c": random_value(random, **options)}


@seeded
@given(randoms)
def test_standard_expressions_agree_with_jmespath(random):
    for _ in range(25):
        # Without 0 and 1, which jmespath takes for false and true inside arrays and objects.
        text = random_expression(random, STANDARD).replace("`0`", "`3`")
        data = random_root(random, scalars=(None, True, False, 2, -3, 0.5, 2.0, "", "a", "b"))
        try:
            expected = exact(jmespath.search(text, data))
        except (jmespath.exceptions.JMESPathTypeError, TypeError, ValueError):
            expected = None
        for actual in (outcome(search, text, data), outcome(compile_expression(text), data)):
            assert actual == expected if expected else actual[0] is InvalidTypeError, (text, data)


@seeded
@given(randoms)
def test_blocks_never_change_a_result_or_an_error(random):
    def stored(value):
        if isinstance(value, dict):
            return {key: stored(member) for key, member in value.items()}
        return Blocks(value, [random.randint(1, 4), random.randint(0, 3)]) if isinstance(value, list) else value

    for _ in range(25):
        text, data = random_expression(random, EXTENDED), random_root(random)
        before, function = copy.deepcopy(data), compile_expression(text)
        assert outcome(search, text, stored(data)) == outcome(search, text, data), (text, data)
        assert outcome(function, stored(data)) == outcome(function, data), (text, data)
        assert exact(data) == exact(before)


def tapped(tree_over, items, size):
    """The list as the engine leaves it, with whatever taps succeeded while it was written."""
    placeholder, blocks = Blocks(None), list(Blocks(items, [size]).blocks())
    tree, results = tree_over(placeholder), {}
    for pushdown in filter(None, [list_pushdown(tree, placeholder), *fold_pushdowns(tree, placeholder)]):
        try:
            parts = json.loads(json.dumps([made_by(pushdown, block) for block in blocks]))
        except ExpressionError:
            continue
        if hasattr(pushdown, "merge"):
            results[pushdown.key] = [pushdown.merge(parts[:2]), *parts[2:]]
        else:
            results[pushdown.key] = Blocks([item for part in parts for item in part])
    assert placeholder.passes == 0
    return Blocks(items, [size], pushdowns=results)


@seeded
@given(randoms)
def test_taps_never_change_a_result_or_an_error(random):
    for _ in range(12):
        chains = ["a", "a[*].a", "a[*].b[]", "a[?X]", "a[?X].a", "map(&X, a)", "a[?X] | [*].a"]
        chains = [random_expression(random, [form], 1) if "X" in form else form for form in random.sample(chains, 2)]
        folds = [f"{random.choice(['sum', 'avg', 'min', 'max', 'length'])}({chain})" for chain in chains]
        text = random.choice([chains[0], folds[0], f"[{', '.join(folds)}]", f"{chains[0]} | [length(@), min(@)]"])
        data = random_root(random)

        def tree_over(items, text=text, data=data):
            return bind(apply(parse_expression(text), literal(data | {"a": items})), struct({}))

        stored = tapped(tree_over, data["a"], random.randint(1, 3))
        assert outcome(evaluate, tree_over(stored)) == outcome(evaluate, tree_over(data["a"])), (text, data)


@seeded
@given(st.integers(-(10**7), 10**7), st.integers(0, 5), st.integers(0, 4))
def test_round_goes_by_the_written_digits(mantissa, decimals, digits):
    written = Fraction(mantissa, 10**decimals)
    expected = Fraction(math.floor(abs(written) * 10**digits + Fraction(1, 2)), 10**digits)
    assert search(f"round(@, {digits})", float(written)) == pytest.approx(
        math.copysign(expected, mantissa), abs=0, rel=0
    )


@seeded
@given(randoms)
def test_any_text_is_an_expression_or_an_expression_error(random):
    pieces = [*"[]{}()*.,:|&!<>=-+/%$@`'\"?\\ 01a", "{{", "}}", "[?", "[]", "stages.", "true", "1.5", "1e", "abs(", "é"]
    for _ in range(60):
        text = "".join(random.choices(pieces, k=random.randrange(8)))
        result = outcome(search, text, {"a": [1, 2]})
        assert isinstance(result, str) or result[1]
