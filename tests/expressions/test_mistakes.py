"""Likely mistakes that JMESPath would answer with null, and what is known of a table's columns."""

import pytest

from airflow_batch.columns import Column
from airflow_batch.expressions import (
    ExpressionLimitError,
    ExpressionSyntaxError,
    InvalidTypeError,
    MissingPathError,
    apply,
    bind,
    check_columns,
    compile_expression,
    evaluate,
    fold_pushdowns,
    list_pushdown,
    literal,
    parse_condition,
    parse_expression,
    require_key,
    search,
    struct,
    with_time_limit,
)
from airflow_batch.values import decode, encode
from tests.support.expressions import Blocks, made_by

COLUMNS = {"id": Column("string"), "country": Column("string"), "n": Column("integer"), "any": Column()}
ROWS = [{"id": "1", "country": "DE", "n": 5, "any": "7"}, {"id": "2", "country": "FR", "n": 3, "any": "n/a"}]


def table(rows=ROWS, **options):
    items = Blocks(rows, **options)
    items.columns = COLUMNS
    return items


def plain(text, data):
    return decode(encode(search(text, data)))


@pytest.mark.parametrize(
    "text",
    [
        "rows[*].contry",
        "rows[?contry == 'DE']",
        "rows[?n == 1 || contry == 'DE']",
        "rows[0].contry",
        "rows[?n > 1] | [1:] | [*].{c: contry}",
        "length(rows[?!contry])",
        "map(&contry, rows)",
        "sort_by(rows, &n)[-1].contry",
        "unique_by(rows, &[id, contry])",
        "max_by(rows, &n).contry",
        "get(index_by(rows, &id), '1').contry",
        "values(group_by(rows, &id))[*][0].contry",
        "{all: rows, one: rows[0]} | all[].contry",
        "[rows, rows][].contry",
        "not_null(rows[?contry == 'DE'] | [0].id, 'none')",
    ],
)
def test_a_field_that_is_no_column(text):
    with pytest.raises(MissingPathError, match=r"no column 'contry'\. Did you mean 'country'"):
        plain(text, {"rows": table()})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("rows[*].not_null(note, 'none')", ["none", "none"]),
        ("map(&to_number(note) || n, rows)", [5, 3]),
        ("rows[*].merge(@, {note: n}) | [*].note", [5, 3]),
        ("rows[?n > 9] | [0].note", None),
        ("rows[?id == '1' && n == 5 && n != '' && id != null].n", [5]),
        ("rows[?any == 8 || id == country].n", []),
        ("rows[?to_number(id) == 1].n", [5]),
        ("rows[?contains(['1', 2], id)].n", [5]),
    ],
)
def test_what_is_no_mistake_in_a_table(text, expected):
    assert plain(text, {"rows": table()}) == expected


@pytest.mark.parametrize(
    "condition",
    ["id == 1", "2 != id", "id == $.one", "id == n", "n == id", "n == '5'", "any == 7", "contains([1, 2], id)"],
)
def test_text_never_equals_a_number_in_silence(condition):
    with pytest.raises(InvalidTypeError, match=r"The column '\w+' holds (text|numbers), so it never equals"):
        plain(f"rows[?{condition}]", {"rows": table(), "one": 1})


def test_a_row_that_is_a_variable_is_checked_too():
    function = compile_expression("id == to_number(any)", COLUMNS)
    assert function(ROWS[1]) is False
    with pytest.raises(InvalidTypeError, match="The column 'id' holds text"):
        function(ROWS[0])
    with pytest.raises(MissingPathError, match="for the text, write 'paid'"):
        check_columns(parse_expression('country == "paid"'), COLUMNS)


@pytest.mark.parametrize(
    "text", ["@", "[?n > 4]", "[?n > 9]", "[1:]", "[1:1]", "[::-1]", "sort_by(@, &n)", "unique_by(@, &id)[?n > 0]"]
)
def test_rows_that_are_passed_on_keep_their_columns(text):
    assert search(text, table()).columns == COLUMNS
    assert search(f"{{a: [1, {text}]}}", table())["a"][1].columns == COLUMNS


@pytest.mark.parametrize("text", ["[*].{id: id}", "[*].merge(@, {n: 'x'})", "map(&get(index_by($, &id), country), @)"])
def test_other_lists_have_none(text):
    assert search(text, table()).columns is None


def test_pushdowns_are_used_on_a_table_and_hide_no_mistake():
    def written(text):
        def over(items):
            return bind(apply(parse_expression(text), literal(items)), struct({}))

        tree = over(unwritten := Blocks(None))
        results = {fold.key: [fold.apply(ROWS)] for fold in fold_pushdowns(tree, unwritten)}
        if pushdown := list_pushdown(tree, unwritten):
            results[pushdown.key] = Blocks(made_by(pushdown, ROWS))
        assert results
        return over(items := table(pushdowns=results)), items

    tree, items = written("[?country == 'DE']")
    assert (list(result := evaluate(tree)), result.columns, items.passes) == (ROWS[:1], COLUMNS, 0)
    tree, items = written("sum([?id != '1'].n)")
    assert (evaluate(tree), items.passes) == (3, 0)
    for text in ("[?contry == 'DE']", "length([?id == 1])"):
        with pytest.raises((MissingPathError, InvalidTypeError), match="column"):
            encode(evaluate(written(text)[0]))


ORDERS = [{"type": "order", "price": 2, "tags": ["new"]}, {"type": "refund", "price": 1, "tags": []}]


@pytest.mark.parametrize(
    ("text", "data", "message"),
    [
        ("item.price", ORDERS[0], "write price for item.price"),
        ("[?item.price > 1]", ORDERS, "write price for item.price"),
        ('[?type == "order"]', ORDERS, "for the text, write 'order'"),
        ('"order" != type', ORDERS[0], "for the text, write 'order'"),
        ('[?contains(tags, "new")]', ORDERS, "for the text, write 'new'"),
        ("unique_by(@, &Type)", ORDERS, r"unique_by\(\): no item has the key Type. Did you mean 'type'"),
        ("group_by(@, &[type, prise])", ORDERS, "no item has the key prise. Did you mean 'price'"),
        ("index_by(@, &a.ID)", [{"a": {"id": 1}}], "no item has the key a.ID. Did you mean 'id'"),
    ],
)
def test_mistakes_in_any_data(text, data, message):
    for function in (lambda root: search(text, root), compile_expression(text)):
        with pytest.raises(MissingPathError, match=message):
            function(data)


@pytest.mark.parametrize(
    ("text", "data", "expected"),
    [
        ("[*].[item.id]", [{"item": {"id": 1}, "id": 2}, {"item": None, "id": 3}, {}], [[1], [None], [None]]),
        ("@.item.price", ORDERS[0], None),
        ('[?"unit price" == price]', ORDERS, []),
        ("[?\"kind\" == 'kind']", ORDERS, []),
        ("length(unique_by(@, &a))", [{}, {"a": None}], 1),
        ("group_by(@, &a)", [], {}),
        ("keys(group_by(@, &[a, b]))", [{"a": 1, "b": "x"}, {"a": 1.0, "b": "x"}, {"a": "1"}], ['[1,"x"]', "[1,null]"]),
    ],
)
def test_what_is_no_mistake_in_any_data(text, data, expected):
    assert search(text, data) == compile_expression(text)(data) == expected


def test_a_stage_id_follows_calls_only_in_a_condition():
    scope = literal({"calls": {"send-refund": [7]}})
    assert evaluate(bind(parse_condition("calls.send-refund[0]"), scope)) == 7
    with pytest.raises(ExpressionSyntaxError, match="ambiguous"):
        parse_expression("calls.total-calls.missed")


def test_a_key_is_sought_only_until_it_is_found():
    def blocks():
        yield [{"sku": 1}]
        raise AssertionError("read too far")

    (items := Blocks(None)).blocks = blocks
    require_key(items, parse_expression("sku"), "key")
    with pytest.raises(MissingPathError, match="key: no item has the key SKU"):
        require_key(Blocks([{"sku": 1}] * 5), parse_expression("SKU"), "key")


@pytest.mark.parametrize("step", ["[@, @]", "{a: [a, a]}", "[*].[@, @]", "map(&{a: @, b: @}, @)", "to_string([@, @])"])
def test_a_value_that_keeps_doubling_meets_a_limit(step):
    data = {"a": "x" * 100_000} if step.startswith("{") else ["x" * 100_000]
    with pytest.raises(ExpressionLimitError, match="limit of 256 MB"):
        search(" | ".join([step] * 40), data)
    assert search(" | ".join([step] * 6), data)


def test_a_search_that_backtracks_ends_at_the_time_limit():
    function = compile_expression(with_time_limit(parse_expression("[?matches(@, '^(a|aa)+$')]"), 0.05))
    assert function(["aa", "b"]) == ["aa"]
    with pytest.raises(ExpressionLimitError, match=r"matches\(\) timed out after 0.05 s"):
        function(["a" * 80 + "!"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[s[:3], s[-2:], s[::-1], s[9:]]", ["SKU", "é7", "7é-UKS", ""]),
        ("s[:3].lower(@)", "sku"),
        ("[s, s][*].{a: @[:1]}", [{"a": "S"}, {"a": "S"}]),
        ("s[:3] | [*]", None),
        ("[extract(s, '[0-9]'), extract(s, '(x)?S'), extract(s, '(?P<a>x)?S')]", ["7", None, {"a": None}]),
        ("from_base64(to_base64(s))", "SKU-é7"),
    ],
)
def test_parts_of_text(text, expected):
    assert search(text, {"s": "SKU-é7"}) == compile_expression(text)({"s": "SKU-é7"}) == expected
