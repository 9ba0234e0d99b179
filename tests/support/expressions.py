"""Lists in blocks, exact comparison, and random expressions, for the tests of the expression language."""

import json
from decimal import Decimal
from itertools import compress, cycle

from airflow_batch.expressions import ExpressionError
from airflow_batch.values import LazyList


class Blocks(LazyList):
    """A stored list that counts its passes. It can be held only if that is allowed."""

    def __init__(self, items, sizes=(2,), *, holdable=True, pushdowns=None):
        self.items, self.sizes, self.holdable, self.pushdowns = items, sizes, holdable, pushdowns or {}
        self.passes = 0

    def blocks(self):
        self.passes += 1
        start = 0
        for size in cycle(self.sizes):
            if start >= len(self.items):
                return
            yield self.items[start : start + size]
            start += size

    def __len__(self):
        return len(self.items)

    def held(self, holder, alternative=""):
        assert self.holdable, f"{holder} held the list"
        return super().held(holder, alternative)

    def precomputed(self, key):
        return self.pushdowns.get(key)


def made_by(pushdown, block):
    made = pushdown.apply(block)
    return list(compress(block, made)) if getattr(pushdown, "is_filter", False) else made


def exact(value):
    """JSON text, in which true, 1 and 1.0 all differ."""
    return json.dumps(value, default=lambda part: repr(part) if isinstance(part, Decimal) else list(part))


def outcome(function, *arguments):
    """The exact result, or the error with its message."""
    try:
        return exact(function(*arguments))
    except ExpressionError as error:
        return type(error), str(error)


def random_value(random, depth=3, scalars=(None, True, False, 0, 1, 2, -3, 0.5, 2.0, "", "a", "b")):
    kind = random.random() if depth else 1
    if kind < 0.3:
        return {key: random_value(random, depth - 1, scalars) for key in "abc" if random.random() < 0.8}
    if kind < 0.5:
        return [random_value(random, depth - 1, scalars) for _ in range(random.randrange(5))]
    if kind < 0.65:
        return [random.choice([2, 3, -3, 0.5]) for _ in range(random.randrange(5))]
    return random.choice(scalars)


def _forms(text):
    return [form.strip() for form in text.split(";")]


STANDARD = _forms("""
    (X).a; (X).b.c; (X)[0]; (X)[-1]; (X)[2]; (X)[*]; (X)[*].a; (X)[]; (X)[].b; (X).*; (X)[?X]; (X)[?X].a; (X)[*].[X];
    to_array(X)[1:]; to_array(X)[:-1]; to_array(X)[::2]; to_array(X)[::-1]; X | X; X | X;
    (X) || (X); (X) && (X); (!(X)); [X, X];
    {a: X, b: X}; (X).{a: X}; (X) == (X); (X) != (X); (X) < (X); (X) >= (X); length(X); type(X); not_null(X, X);
    to_array(X); abs(X); sum(X); avg(X); min(X); max(X); sort(X); reverse(X); keys(X); values(X); map(&X, X);
    merge(X, {c: X}); starts_with(X, X); join('-', X); floor(X)
""")
# In standard JMESPath, a key cannot be a list.
STANDARD += [f"{name}_by(X, &[X] | [?type(@) != 'array'] | [0])" for name in ("sort", "min", "max")]
EXTENDED = STANDARD + _forms("""
    (X) + (X); (X) / (X); (X) % (X); -(X); if(X, X, X); contains(X, X); unique(X); unique_by(X, &X); to_string(X);
    group_by(X, &X); index_by(X, &X); get(X, X); from_items(X); items(X); concat(X, X); round(X, X); to_number(X);
    split(X, X); replace(X, X, X, X); trim(X, X); omit(X, X); matches(X, X); from_json(X); date_add(X, X);
    sort_by(X, &X); min_by(X, &X); max_by(X, &X); sort_by(X, &[X, X]);
    (X)[?@ > $.b]; (X | @)[1:]; (X | @)[::-1].a; (X) * (X); extract(X, X); from_base64(X); add_months(X, X);
    parse_date(X, X); format_date(X, X); date_diff(X, X); sum((X)[*].a); max((X)[?X].a); length((X)[?X]); $.a | X
""")


def random_expression(random, forms, depth=3):
    if depth == 0 or random.random() < 0.15:
        return random.choice(["a", "a", "a", "b", "c", "@", "@", "`2`", "`0`", "'a'", "`null`", "`true`", "`[2, 0.5]`"])
    first, *rest = random.choice(forms).split("X")
    return first + "".join(random_expression(random, forms, random.randrange(depth)) + piece for piece in rest)
