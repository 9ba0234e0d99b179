"""sort, distinct and join, held to the functions that do the same in memory."""

import json
from decimal import Decimal
from random import Random

import pytest

from airflow_batch.errors import BatchError
from airflow_batch.expressions import search
from airflow_batch.expressions.operators import equal
from airflow_batch.values import LazyList, decode_lines, encode
from tests.support.expressions import Blocks
from tests.support.running import loop, run, stage
from tests.support.spilling import run_stage, spilling

NUMBERS = [0, -0.0, 2, 2.0, 10, -3, 0.1, 1e22, 10**22, 1e-7, 2**53, 2**53 + 1, -(2**53) - 1, 10**400, -(10**400)]
NUMBERS += map(Decimal, ["0.10000000000000000001", "0.100000000000000000010", "0.09999999999999999999", "-1e-400"])
TEXTS = ["", "a", "a\0", "a\0b", "ab", "B", "é", "\uffff", "😀", "10", "2.0", "null", "line\nbreak", "long " * 30]
TEXTS += ["2026-01-01T12:00:00Z", "2026-01-01T13:00:00+01:00", "2026-01-01T12:30:00+02:00", "2026-01-01T12:00:00.5Z"]
OTHERS = [True, False, [1, "a"], [1.0, "a"], ["a", 1], {"a": 1, "b": [2]}, {"b": [2.0], "a": 1}, {}, 1]

both_ways = pytest.mark.parametrize("forced", [False, True], ids=["in memory", "spilled"])
seeds = pytest.mark.parametrize("seed", range(8))


def records(random, count, **choices):
    fields = {name: random.sample(values, min(len(values), 12)) for name, values in choices.items()}
    return [{"n": n} | {name: random.choice(values) for name, values in fields.items()} for n in range(count)]


def check(component, config, expected, forced, **lists):
    with spilling(forced) as queries:
        output = run_stage(component, config, **{name: Blocks(items, [1, 9, 0, 4]) for name, items in lists.items()})
    assert (encode(output), bool(queries)) == (encode(expected), forced)


def ordered(items, key, descending):
    """`sort_by`, with nulls last. Reversing before and after it keeps ties in their order."""
    step = -1 if descending else 1
    present = [item for item in items if item[key] is not None]
    return search(f"sort_by(@, &{key})", present[::step])[::step] + [item for item in items if item[key] is None]


@both_ways
@seeds
def test_sort_agrees_with_sort_by(seed, forced):
    random = Random(seed)
    items = records(random, 80, a=[*NUMBERS, None], b=[*TEXTS, None], c=[1, 2.5, None])
    terms = [(key, random.random() < 0.5) for key in random.sample("abc", random.randint(1, 3))]
    by = [{"desc": key} if descending else key for key, descending in terms]
    if seed % 2:
        terms = [(key, terms[0][1]) for key, _ in terms]
        as_list = f"[{', '.join(key for key, _ in terms)}]"
        by = [{"desc": as_list} if terms[0][1] else as_list]
    expected = items
    for key, descending in reversed(terms):
        expected = ordered(expected, key, descending)
    check("sort", {"by": by}, expected, forced, items=items)


@both_ways
@pytest.mark.parametrize("by", ["@", "[@]"])
@pytest.mark.parametrize("values", [NUMBERS, TEXTS], ids=["numbers", "texts"])
def test_every_value_finds_its_place(values, by, forced):
    check("sort", {"by": [by]}, search("sort(@)", values[::-1]), forced, items=values[::-1])


@both_ways
@seeds
def test_distinct_agrees_with_unique_by(seed, forced):
    random = Random(seed)
    items = records(random, 80, a=NUMBERS + TEXTS + OTHERS + [None] * 5, b=[1, 1.0, None], c=[*TEXTS, None])
    keep = ["first", "last", {"max": "c"}, {"min": "c"}][seed % 4]
    key = ["a", "[a, b]"][seed // 4]
    best_first = (
        ordered(items, "c", "max" in keep) if isinstance(keep, dict) else items[:: 1 if keep == "first" else -1]
    )
    kept = search(f"[unique_by(@, &{key}), [?{key} == `null`]][].n", best_first)
    check("distinct", {"key": key, "keep": keep}, [item for item in items if item["n"] in kept], forced, items=items)


@both_ways
def test_distinct_compares_whole_items_by_default(forced):
    items = (NUMBERS + TEXTS + OTHERS) * 2
    check("distinct", {}, search("unique(@)", items), forced, items=items)


@both_ways
@seeds
def test_join_agrees_with_a_search_for_each_item(seed, forced):
    random = Random(seed)
    how, many = [("left", False), ("left", True), ("inner", seed > 3), ("anti", False)][seed % 4]
    keys = random.sample(NUMBERS, 6) + random.sample(TEXTS, 4) + [True, None]
    left, right = (records(random, count, a=keys, b=[1, 1.0, 2, None]) for count in (60, 30))
    on = random.choice([["a"], ["a", "b"]])
    if not many and how != "anti":
        right = search(f"unique_by(@, &[{', '.join(on)}])", right)
    expected = []
    for item in left:
        found = [other for other in right if all(item[k] is not None and equal(item[k], other[k]) for k in on)]
        if how == "anti":
            expected += [] if found else [item]
        elif found or how == "left":
            expected.append(item | {"m": found if many else next(iter(found), None)})
    config = {"on": "a" if on == ["a"] else "[a, b]", "how": how} | ({} if how == "anti" else {"as": "m", "many": many})
    check("join", config, expected, forced, left=left, right=right)


class Lines(LazyList):
    def __init__(self, text):
        self._text = text

    def lines(self):
        yield self._text

    def blocks(self):
        yield decode_lines(self._text)


@both_ways
@pytest.mark.parametrize(
    ("line", "joined"),
    [
        (b'{ "k" :\r1 } \r', {"k": 1, "m": {"k": 1}}),
        (b"{ }", {"m": None}),
        (b'{"m": 0, "k": 1}', {"m": {"k": 1}, "k": 1}),
        (b'{"\\u006b": 1}', {"k": 1, "m": {"k": 1}}),
    ],
)
def test_a_match_is_added_however_the_item_is_spelt(line, joined, forced):
    with spilling(forced):
        output = run_stage("join", {"on": "k", "as": "m"}, left=Lines(b'{"k":2}\n%b\n' % line), right=[{"k": 1}])
    assert encode(output) == encode([{"k": 2, "m": None}, joined])


@both_ways
def test_empty_lists_and_repeats_that_nothing_matches_are_no_mistakes(forced):
    join = {"on": "k", "as": "m"}
    with spilling(forced):
        assert run_stage("sort", {"by": ["k"]}, items=[]) == run_stage("distinct", {"key": "k"}, items=[]) == []
        assert run_stage("join", join, left=[], right=[{"k": 1}]) == []
        for right in ([], [{"k": 2}, {"k": 2}]):
            assert run_stage("join", join, left=[{"k": 1}], right=right) == [{"k": 1, "m": None}]


JOIN = {"on": "k", "as": "m"}


@both_ways
@pytest.mark.parametrize(
    ("component", "config", "first", "second", "message"),
    [
        (
            "sort",
            {"by": ["k"]},
            [{"k": 1}] * 3 + [{"k": "2"}],
            None,
            r'by\[0\] cannot compare the number 1 with .* "2"',
        ),
        ("sort", {"by": ["[k]"]}, [{"k": 1}, {"k": True}], None, "cannot compare the number 1 with"),
        ("sort", {"by": ["k"]}, [{"k": [1]}, {"k": [1, 2]}], None, "must have one length"),
        ("sort", {"by": ["@"]}, [{"k": 1}], None, "Name a field"),
        ("sort", {"by": ["k", "cty"]}, [{"k": 1, "city": 2}], None, r"by\[1\]: no item has the key cty. .*'city'"),
        ("sort", {"by": ["k + 1"]}, [{"k": 1}] * 3 + [{"k": "a"}], None, r"by\[0\]: \+ needs two numbers"),
        ("distinct", {"key": "[k, j]"}, [{"k": 1}], None, "key: no item has the key j"),
        ("distinct", {"keep": {"max": "at"}}, [{"k": 1}], None, "keep.max: no item has the key at"),
        ("join", JOIN, [{"k": 1}], [{"j": 1}], "on, in the right side: no item has the key k"),
        ("join", JOIN, [{"k": 1}], [{"k": 1}, {"k": 1.0}], "has the key 1. Set many"),
        ("join", JOIN, [{"k": 1}, {"k": "2"}], [{"k": 1}], 'left side has the string "2" .* the number 1'),
        ("join", JOIN, [{"k": [1, "2"]}], [{"k": [1, 2]}], 'left side has the string "2" .* the number 2'),
        ("join", JOIN, [{"k": [1, 2]}], [{"k": 1}], "must have the same length"),
        ("join", {"on": "@", "as": "m"}, [1], [1], "only to an object, but the left side has the number 1"),
    ],
)
def test_data_that_does_not_fit(component, config, first, second, message, forced):
    lists = {"items": Blocks(first)} if second is None else {"left": Blocks(first), "right": Blocks(second)}
    with spilling(forced), pytest.raises(BatchError, match=message):
        run_stage(component, config, **lists)


@pytest.mark.parametrize(
    ("component", "config", "message"),
    [
        ("sort", {"by": []}, "by"),
        ("sort", {"by": [{"asc": "a"}]}, 'Must be an expression, or {"desc"'),
        ("sort", {"by": ["a", {"desc": "b +"}]}, r"by\[1\].desc"),
        ("distinct", {"keep": "latest"}, 'Must be "first", "last"'),
        ("distinct", {"keep": {"max": "a", "min": "b"}}, 'Must be "first", "last"'),
        ("join", {"as": "m", "left_on": "a"}, "needs `on`, or both"),
        ("join", {"as": "m", "on": "a", "right_on": "a"}, "both sides already"),
        ("join", {"on": "a"}, "needs `as`"),
        ("join", {"on": "a", "as": "m", "how": "anti"}, "takes no `as`"),
    ],
)
def test_mistakes_in_the_config(component, config, message):
    with pytest.raises(BatchError, match=message):
        run_stage(component, config, **dict.fromkeys(["left", "right"] if component == "join" else ["items"], ()))


def test_in_a_loop_with_templates_and_without_duckdb(tmp_path):
    join = {"left": "{{record.value}}", "right": "{{input.names}}", "on": "k", "as": "m"}
    body = loop(
        stage("d", "distinct", {"items": "{{record.value}}"}),
        stage("s", "sort", {"items": "{{record.value}}", "by": ["k * (1 - 2 * {{context.index}})"]}),
        stage("j", "join", join),
    )
    given = {"items": [[{"k": 2}, {"k": 1}, {"k": 2}]] * 2, "names": [{"k": 1, "v": "a"}, {"k": 2, "v": "b"}]}
    with spilling(forced=False) as queries:
        result = run({"stages": body, "result": "{{stages.each.output[*][*].m.v}}"}, tmp_path, input=given)
    assert (result, queries) == ([["a", "b"], ["b", "a"]], [])


@both_ways
def test_records_come_back_as_they_came(tmp_path, forced):
    lines = ['{"k": 2, "price": 1.10, "big": 1E+2}', '{"k": 1,   "text": "\\u00e9"}']
    lines += [json.dumps({"k": 3, "long": "x" * 70_000})]
    stages = [
        stage("read", "read_file", {"path": "a.jsonl"}),
        stage("d", "distinct", {"items": "{{stages.read.output}}"}),
        stage("s", "sort", {"items": "{{stages.d.output}}", "by": [{"desc": "k"}]}),
        stage("save", "write_file", {"data": "{{stages.s.output}}", "path": "b.jsonl"}),
    ]
    with spilling(forced):
        run({"stages": stages}, tmp_path, files={"a.jsonl": "\n".join(lines * 2)})
    assert (tmp_path / "b.jsonl").read_text().splitlines() == [lines[2], lines[0], lines[1]]


def test_long_numbers_keep_their_digits_through_stored_lists(tmp_path):
    lines = [f'{{"k": 0.1000000000000000000{digit}, "pad": "{"x" * 70_000}"}}' for digit in (2, 1)]
    stages = [
        stage("read", "read_file", {"path": "a.jsonl"}),
        stage("s", "sort", {"items": "{{stages.read.output}}", "by": ["k"]}),
    ]
    pipeline = {"stages": stages, "result": "{{stages.s.output[*].to_string(k)}}"}
    assert run(pipeline, tmp_path, files={"a.jsonl": "\n".join(lines)}) == [f"0.1000000000000000000{d}" for d in (1, 2)]


def test_a_table_keeps_its_types_and_a_match_becomes_a_struct(tmp_path):
    from pyarrow.parquet import read_schema

    stages = [
        stage("read", "read_file", {"path": "a.csv", "columns": {"day": "date"}}),
        stage("d", "distinct", {"items": "{{stages.read.output}}"}),
        stage("s", "sort", {"items": "{{stages.d.output}}", "by": ["day"]}),
        stage("j", "join", {"left": "{{stages.s.output}}", "right": "{{stages.d.output}}", "on": "day", "as": "m"}),
        stage("save", "write_file", {"data": "{{stages.j.output}}", "path": "a.parquet"}),
    ]
    run({"stages": stages}, tmp_path, files={"a.csv": "day\n2026-01-02\n2026-01-01\n"})
    assert list(map(str, read_schema(tmp_path / "a.parquet").types)) == ["date32[day]", "struct<day: string>"]
