"""Expressions over stored lists, and taps."""

import subprocess
import sys

import pytest

from airflow_batch.errors import LimitError
from airflow_batch.expressions import (
    InvalidTypeError,
    bind,
    compile_expression,
    evaluate,
    fold_pushdowns,
    list_pushdown,
    literal,
    parse_condition,
    search,
    struct,
    variable,
)
from airflow_batch.values import LazyList
from tests.support.expressions import Blocks, exact

ROWS = [{"v": n, "tags": [n, -n]} for n in range(10)]
SUMMARY = "[length(rows), sum(rows[*].v), avg(rows[*].v), max(rows[?v < $.limit].v), length(rows[].tags[])]"


def bound(text, rows, limit=5):
    scope = {"rows": literal(rows), "limit": literal(limit), "later": variable("later"), "other": literal(Blocks([1]))}
    return bind(parse_condition(text), struct(scope))


@pytest.mark.parametrize(
    "text",
    [
        *("length(@)", "[$[3], $[-1], $[10], $[-11]]", "[2:9:3]", "[-4:-1].v", "[5:2]"),
        *("[?v > 2].tags[]", "[@, [0, 1], @][]", "map(&v * 2, @)", "contains([*].v, 1)", "[min([*].v), avg([*].v)]"),
        *("max_by(@, &v % 4)", "@ && type(@)", "![?v > 9]", "not_null(null, @)", "@ == [*]", "to_array(@)[1]"),
    ],
)
def test_what_streams_never_holds_the_list(text):
    for compute in (lambda rows: search(text, rows), compile_expression(text)):
        assert exact(compute(Blocks(ROWS, [3], holdable=False))) == exact(compute(ROWS))


@pytest.mark.parametrize("text", ["[*].v", "[?v > 2]", "[1:]", "[].tags[]", "map(&v, @)"])
def test_a_projection_is_lazy(text):
    rows = Blocks(ROWS)
    assert isinstance(search(text, rows), LazyList)
    assert rows.passes == 0


@pytest.mark.parametrize("use", ["[0]", "type(@)", "@ && 1", "[:1]", "contains(@, 1)", "{a: @, b: 1}.b", "[*] | [0]"])
def test_an_error_late_in_a_projection_is_not_missed(use):
    with pytest.raises(InvalidTypeError, match='"x"'):
        search(f"map(&abs(@), @) | {use}", Blocks([1, 2, 3, "x"], [1]))


@pytest.mark.parametrize(("text", "advice"), [("group_by(@, &v)", "aggregate"), ("sort_by(@, &v)", "max_by")])
def test_what_cannot_stream_names_the_alternative(text, advice):
    class Huge(Blocks):
        def exceeds(self, size):
            return True

    with pytest.raises(LimitError, match=advice):
        search(text, Huge(ROWS))


@pytest.mark.parametrize(
    ("text", "result"), [(SUMMARY, [10, 45, 4.5, 4, 20]), ("rows[*].v | [sum(@), min(@), length(@)]", [45, 0, 10])]
)
def test_folds_share_a_pass(text, result):
    rows = Blocks(ROWS)
    assert (evaluate(bound(text, rows)), rows.passes) == (result, 1)


def test_tapped_folds_need_no_pass():
    text, placeholder = SUMMARY, Blocks(None)
    pushdowns = fold_pushdowns(bound(f"[later, {text}]", placeholder), placeholder)
    assert len(pushdowns) == 4
    rows = Blocks(
        ROWS, pushdowns={pushdown.key: [pushdown.apply(ROWS[:3]), pushdown.apply(ROWS[3:])] for pushdown in pushdowns}
    )
    assert (evaluate(bound(text, rows)), rows.passes) == ([10, 45, 4.5, 4, 20], 0)


def test_a_tapped_list_is_the_result():
    text, placeholder = "rows[?v < $.limit] | [*].v", Blocks(None)
    pushdown = list_pushdown(bound(text, placeholder), placeholder)
    finished = Blocks(pushdown.apply(ROWS))
    rows = Blocks(ROWS, pushdowns={pushdown.key: finished})
    assert evaluate(bound(text, rows)) is finished
    assert list(finished) == [0, 1, 2, 3, 4]
    assert list(evaluate(bound(text, rows, limit=2))) == [0, 1]


@pytest.mark.parametrize(
    "text", ["rows[?v > $.later]", "rows[?t < now()]", "rows[1:]", "rows[?contains($.other, v)]", "other[*]", "[rows]"]
)
def test_what_cannot_be_tapped(text):
    placeholder = Blocks(None)
    assert list_pushdown(bound(text, placeholder), placeholder) is None
    assert fold_pushdowns(bound(f"length({text})", placeholder), placeholder) == []


def test_keys_are_the_same_in_another_process():
    script = """
from airflow_batch.expressions import *
from airflow_batch.values import LazyList
rows = type("Rows", (LazyList,), {"blocks": None})()
print(list_pushdown(bind(parse_condition("rows[?a > 1].{b: b[*].c}"), struct({"rows": literal(rows)})), rows).key)
"""
    placeholder = Blocks(None)
    key = list_pushdown(bound("rows[?a > 1].{b: b[*].c}", placeholder), placeholder).key
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == key
