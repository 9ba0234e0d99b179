"""The extensions to JMESPath, its limits, and its messages."""

import pickle
import time
from datetime import UTC, datetime

import pytest

from airflow_batch.expressions import (
    FUNCTIONS,
    ArityError,
    ExpressionLimitError,
    ExpressionSyntaxError,
    InvalidTypeError,
    InvalidValueError,
    UnknownFunctionError,
    compile_expression,
    parse_expression,
    search,
)
from airflow_batch.expressions.functions import strings
from tests.support.expressions import exact

DATA = {
    "a": 7,
    "b": 2,
    "one": 1,
    "yes": True,
    "true": "field",
    "a-b": "hyphen",
    "text": "7",
    "huge": 10**400,
    "item": {"flag": False, "null": 1},
    "rows": [{"v": 1}, {"v": 2}, {"v": 3}, {}, 5],
    "stages": {"read-2": {"output": 4}, "1st": {"output": 5}},
}


def both(text, data=DATA):
    """The result, which is the same whether the data is known to the compiler or not."""
    result = exact(search(text, data))
    assert exact(compile_expression(text)(data)) == result
    return result


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_examples(function):
    assert function.doc
    assert function.examples
    for text, result in function.examples:
        assert both(text, {}) == exact(result)


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("[true, false, null, 19.5, -2, 1e3]", [True, False, None, 19.5, -2, 1000.0]),
        ('["true", item.null, {true: 1}]', ["field", 1, {"true": 1}]),
        ("[yes == 1, one == true, one == 1.0, [one, 1] == [yes, 1], yes == one]", [False, False, True, False, False]),
        ("[0 && 'zero is true', !0, 0.0 || 1]", ["zero is true", False, 0.0]),
        ("[a + b * 3, (a + b) * 3, a - b - 1, a / b, a % b, -a % 3, - -a, a -1]", [13, 27, 4, 3.5, 1, 2, 7, 6]),
        ("a*b > 13 && a - 1 == 6", True),
        ("rows[0].v*2 + length(rows[*])*rows[-1]", 27),
        ('["a-b", stages.read-2.output - 1, $.stages.1st.output]', ["hyphen", 3, 5]),
        ("rows[?v >= $.b].v | [@, $.a]", [[2, 3], 7]),
        ("rows[?v > avg($.rows[*].v)].v", [3]),
        ("[!item.flag, !item.flag == true, !rows[?v > 5]]", [True, True, True]),
        ("['b' > 'a', text < '8', nothing < 1, yes > 0, rows > 1]", [True, True, None, None, None]),
        ("if(b == 0, a / 0, 'safe')", "safe"),
        ("[contains([1, 2], true), contains([yes], 1), contains([[1.0, 2]], [1, 2])]", [False, False, True]),
        ("unique([1, true, 1.0, {a: 1, b: 2}, {b: 2, a: 1}, null, null])", [1, True, {"a": 1, "b": 2}, None]),
        ("[get(index_by(rows, &v), 2.0), get(nothing, 'a'), get(item, nothing)]", [{"v": 2}, None, None]),
        ("keys(group_by(rows, &v))", ["1", "2", "3"]),
        ("[round(0.5), round(1.005, 2), round(-0.001, 2), round(7, 2), round(1e21, 2)]", [1, 1.01, 0.0, 7, 1e21]),
        ("[split('', ''), split('abcd', '', 2), split('a,b', ',', 0)]", [[], ["a", "b", "cd"], ["a,b"]]),
        ("map(&to_number(@), ['007', '1e2', 'nan', '1e999', '1_0', true])", [7, 100.0, None, None, None, None]),
        ("date_add('2026-01-01T01:00:00+01:00', 0.5)", "2026-01-01T00:00:00.500000Z"),
        ("date_add('2026-01-01', '90m')", "2026-01-01T01:30:00Z"),
        ("sum([1e308, 1e308, -1e308])", 1e308),
    ],
)
def test_extensions(text, result):
    assert both(text) == exact(result)


@pytest.mark.parametrize(
    ("text", "kind", "mention"),
    [
        ("a-b", ExpressionSyntaxError, 'a - b to subtract, or "a-b"'),
        ("item.stages.a-b", ExpressionSyntaxError, "ambiguous"),
        ("a = 1", ExpressionSyntaxError, "write =="),
        ("rows.[0]", ExpressionSyntaxError, "no dot"),
        ("not_null(a b)", ExpressionSyntaxError, "expected ','"),
        ("", ExpressionSyntaxError, "ends too soon"),
        ("`NaN`", ExpressionSyntaxError, "NaN"),
        ("1e999", ExpressionSyntaxError, "not a number"),
        ("a == '{{input.want}}'", ExpressionSyntaxError, "Write {{input.want}}."),
        ("a == 'id-{{ input.n }}'", ExpressionSyntaxError, "concat('id-', {{ input.n }})"),
        ("a || lenght(@)", UnknownFunctionError, "Did you mean 'length'?\n  a || lenght(@)\n       ^"),
        ("split(a)", ArityError, "separator: string"),
        ("abs(&a)", InvalidTypeError, "&expression"),
        ("text > a", InvalidTypeError, 'the string "7" with the number 7'),
        ("text + 1", InvalidTypeError, '"7"'),
        ("yes * 2", InvalidTypeError, "boolean true"),
        ("-text", InvalidTypeError, '"7"'),
        ("upper(a)", InvalidTypeError, "upper(): text must be a string, but is the number 7"),
        ("merge(item, a)", InvalidTypeError, "the number 7"),
        ("sum([1, yes])", InvalidTypeError, "boolean true"),
        ("index_by(rows, &@)", InvalidTypeError, '{"v":1}'),
        ("{bad: abs(text), good: 1}.good", InvalidTypeError, "abs"),
        ("a / 0", InvalidValueError, "7 / 0 is a division by zero"),
        ("a % 0.0", InvalidValueError, "division by zero"),
        ("1e308 * a", InvalidValueError, "too large"),
        ("huge * 0.5", InvalidValueError, "too large"),
        ("avg([huge, 0.5])", InvalidValueError, "too large"),
        ("a" + " | @ * @" * 40, InvalidValueError, "too large"),
        ("round(a, 0.5)", InvalidValueError, "whole number"),
        ("matches(text, '(')", InvalidValueError, "not a regular expression"),
        ("from_json('{')", InvalidValueError, "cannot read"),
        ("parse_date(text, '%Y-%m')", InvalidValueError, '"7"'),
        ("format_date(text, '%Y')", InvalidValueError, "ISO 8601"),
        ("date_add('9999-12-31', '2d')", InvalidValueError, "cannot add"),
        ("date_add('2026-01-01', 'soon')", InvalidValueError, "not a duration"),
        (f"from_json('{'[' * 300}{']' * 300}')", ExpressionLimitError, "nested"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_errors(text, kind, mention):
    for evaluate in (search, lambda text, data: compile_expression(text)(data)):
        with pytest.raises(kind) as caught:
            evaluate(text, DATA)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert type(copy) is kind
        assert mention in str(copy)


@pytest.mark.parametrize(
    "text",
    ["(" * 5000 + "a" + ")" * 5000, "a" + " + 1" * 5000, "a" + ".b" * 5000, "a" + "[]" * 5000, f"'{'x' * 100_001}'"],
    ids=["brackets", "sums", "fields", "flattening", "length"],
)
def test_what_is_past_the_limits_is_refused(text):
    with pytest.raises(ExpressionLimitError):
        parse_expression(text)


def test_what_is_within_the_limits_compiles():
    nested = 1
    for _ in range(45):
        nested = [nested]
    assert both("@" + "[*]" * 45, nested) == exact(nested)
    assert both("abs(" * 95 + "a" + ")" * 95) == "7"
    assert both("".join(f"if(a == {n}, {n}, " for n in range(90)) + "null" + ")" * 90) == "7"
    assert both(" || ".join(f"a == {n}" for n in range(2000, 0, -1))) == "true"
    assert both("@" + " | {a: !@, b: @}" * 45 + " | b" + ".b" * 44 + ".a") == "7"


@pytest.mark.parametrize("text", ["replace(@, 'a', @)", "join(@, split(@, ''))", f"concat({', '.join('@' * 11)})"])
def test_text_cannot_grow_without_bound(text, monkeypatch):
    monkeypatch.setattr(strings, "MAX_TEXT", 1000)
    with pytest.raises(ExpressionLimitError):
        search(text, "a" * 100)


@pytest.mark.parametrize(
    "text", ["__class__", "') or 1/0 or ('", '"""\n\\', "{0}{}", "\0\r\u2028", "_type", "get", "%s", "#", "東京"]
)
def test_names_and_literals_that_look_like_code_stay_data(text):
    name = exact(text)
    value = f"`{name}`"
    expression = f"[*].[{name}, merge(@, {{{name}: {value}}}), {name} == {value}, starts_with({name}, {value})]"
    assert both(expression, [{text: text}]) == exact([[text, {text: text}, True, True]])


def test_now_follows_the_clock():
    now, seen = compile_expression("now()"), set()
    while len(seen) < 2:
        before = datetime.now(UTC)
        seen.add(text := now(None))
        assert (before - datetime.fromisoformat(text)).total_seconds() < 1.01
        assert datetime.fromisoformat(text) <= datetime.now(UTC)
        time.sleep(0.05)
