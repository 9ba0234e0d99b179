"""A loop that decodes only some fields of its records gives what the plain one does, whatever the records are."""

import json
import random
from decimal import Decimal
from pathlib import Path

import pytest

from airflow_batch.errors import BatchError
from airflow_batch.lists.packing import unpack
from airflow_batch.lists.partial import PartialCodec, PartialRecords
from airflow_batch.lists.streaming import json_pieces
from airflow_batch.values import decode, decode_lines
from tests.support.running import loop, redrive, run, stage, stored_run, transform

pytestmark = pytest.mark.usefixtures("small_sizes")

VALUES = ["0", "1", "2", "3", "7", "1.50", "-2.5e0", "0.12345678901234567890123", "123456789012345678901234"]
ODD_VALUES = ["null", "true", '"x"', '"}\\n{ é%b"', "{}", '{"a": {"n": 1}}', "[1, {}]"]
ODD_KEYS = ['"a"', '"\\u0061"', '"n"', '"é"', '"item"', '"read0"', '"added0"']
ODD_LINES = ["{}", "{ }", "{\t}", "null", "7", '"{}"', '[{"a":1}]', '{"a":1 }', '  {"b":2}  ']

STAGES = [
    lambda id: transform(id, "merge(@, {n: a * 2, index: {{context.index}} })"),
    lambda id: transform(id, "merge(@, {ratio: `6` / b, nested: {a: a, list: [c]}})"),
    lambda id: transform(id, "merge(@, {is_big: a >= 2, text: '{\n{'})"),
    lambda id: transform(id, "merge(@, {fixed: 1})"),
    lambda id: transform(id, "merge(@, `{}`)"),
    lambda id: transform(id, 'merge(@, {"ü": "é", deep: c.a.n, again: n})'),
    lambda id: transform(id, "merge(@, {first: {{context.item.a}} })"),
    lambda id: transform(id, "merge(@, {long: a + `0.00000000000000000001`})"),
    lambda id: stage(id, "json_transform", {"data": "{{context.item}}", "expression": "merge(@, {twice: a * 2})"}),
    lambda id: transform(id, "a + b", into="sum"),
    lambda id: transform(id, "{a: a, b: b, n: n}"),
    lambda id: stage(id, "include", {"path": "shared.json", "input": {"n": "{{record.value.a}}"}}, into="shared"),
    lambda id: stage(id, "include", {"path": "shared.json", "input": {"n": "{{record.value.b}}"}}),
    lambda id: stage(id, "filter", {"condition": "item.a != 2"}),
    lambda id: stage(id, "filter", {"condition": "item.b"}, when="record.value.a == 1"),
    lambda id: stage(id, "variable_set", {"name": "last", "value": "{{record.value.b}}"}),
]
RARE_STAGES = [
    lambda id: transform(id, "merge(@, {a: b})"),
    lambda id: transform(id, "merge(@, {b: b, size: length(@)})"),
    lambda id: transform(id, 'merge(@, {"q\\"": a})'),
    lambda id: transform(id, "merge(@, {mistake: item.a})"),
    lambda id: transform(id, 'merge(@, {typo: nope, same: a == "b"})'),
    lambda id: transform(id, "merge(@, {before: {{not_null(context.item.n, 'none')}} })"),
    lambda id: transform(id, "merge(@, {earlier: {{stages.s0.output}} })" if id != "s0" else "@"),
    lambda id: transform(id, "merge(@, {maybe: 1})", when="record.value.a == 1"),
    lambda id: transform(id, "merge(@, {mended: 1})", accept="all"),
]
SHARED = {"input": {"properties": {"n": {"type": "number"}}}, "stages": [transform("half", "n / 2")]}
QUESTIONS = [
    *("length(@)", "sum([*].a)", "max([*].n)", "[*].b", "[?a == `1`]", "[?is_big]", "length([?b])", "avg([?b].a)"),
    "[*].{a: a, n: n}",
]
RARE_QUESTIONS = ["[?a] | [?b]", "sum(@)", "[]", "[*].keys(@)"]


def pick(chance, usual, rare):
    """The rare ones mostly need whole records, so that the loop takes the plain path."""
    return chance.choice(rare if chance.random() < 0.08 else usual)


def line(chance, oddness):
    if chance.random() < oddness:
        return chance.choice(ODD_LINES)
    keys = [key for key in ('"a"', '"b"', '"c"') if chance.random() >= oddness]
    keys += [chance.choice(ODD_KEYS) for _ in range(3) if chance.random() < oddness]
    comma, colon = chance.choice([(",", ":"), (", ", ": ")])
    members = (key + colon + chance.choice(ODD_VALUES if chance.random() < oddness else VALUES) for key in keys)
    return "{" + comma.join(members) + "}"


def case(chance):
    if chance.random() < 0.2:
        name, rows = "in.csv", ["a,b,c", *(",".join(chance.choices("0123", k=3)) for _ in range(40))]
    else:
        oddness = chance.choice([0, 0.03, 0.15])
        name, rows = "in.jsonl", [line(chance, oddness) for _ in range(40)]
    columns = {"columns": {"a": "integer", "b": "integer", "c": "string"}} if name == "in.csv" else {}
    makers = dict.fromkeys(pick(chance, STAGES, RARE_STAGES) for _ in range(chance.randint(1, 3)))
    body = [make(f"s{number}") for number, make in enumerate(makers)]
    is_parallel = all(each["component"] != "variable_set" for each in body)
    settings = {"parallel": True, "items_per_task": chance.choice([13, 40])} if is_parallel else {}
    stops = chance.random() < 0.15 and not any("accept" in each for each in body)
    settings |= {"break_on_error": stops, "variables": {"last": 0}}
    questions = [pick(chance, QUESTIONS, RARE_QUESTIONS) for _ in range(2)]
    stages = [
        stage("read", "read_file", {"path": name, **columns}),
        *loop(*body, items="{{stages.read.output}}", **settings),
        stage("kept", "filter", {"items": "{{stages.each.output}}", "condition": "item.b != 3"}),
        *(
            stage(id, "json_transform", {"data": f"{{{{stages.{of}.output}}}}", "expression": question})
            for id, of, question in zip(("asked", "asked_again"), ("each", "kept"), questions, strict=True)
        ),
    ]
    return {"stages": stages}, {name: "\n".join(rows) + "\n", "shared.json": json.dumps(SHARED)}


def observed(folder, attempt):
    """All that a user can see of the run, with each object's keys in order and each number's type."""
    seen = []
    try:
        attempt()
    except BatchError as error:
        seen.append(str(error))
    stored = stored_run(folder)
    for stage_id in ("each", "kept", "asked", "asked_again"):
        for member in ("output", "failures", "variables"):
            if (outcome := stored.outcome(stage_id)) and member in outcome.report:
                value = decode(b"".join(json_pieces(unpack(outcome.report[member], stored.store))))
                seen.append(f"{stage_id}.{member} = {value!r}")
    return [each.replace(str(folder), "") for each in seen]


def history(folder, pipeline, files):
    """The run, and then its redrive after an edit that mends some failures."""
    mended = json.loads(json.dumps(pipeline).replace("`6` / b", "`6` / (b + 1)"))
    first = observed(folder, lambda: run(pipeline, folder, files=files))
    return first, observed(folder, lambda: redrive(mended, folder))


@pytest.fixture
def blocks(monkeypatch):
    """For each block that a loop has tried to decode in part, whether it fitted."""
    fitted, original = [], PartialCodec.__call__

    def spy(*arguments):
        fitted.append(isinstance(block := original(*arguments), PartialRecords))
        return block

    monkeypatch.setattr(PartialCodec, "__call__", spy)
    return fitted


@pytest.mark.parametrize("seed", range(40))
def test_any_loop_gives_what_the_plain_path_does(seed, tmp_path, monkeypatch):
    pipeline, files = case(random.Random(seed))
    found = history(tmp_path / "partial", pipeline, files)
    monkeypatch.setattr("airflow_batch.engine.stages.loop_range.partial_loop", lambda body, pushdowns: None)
    assert found == history(tmp_path / "plain", pipeline, files)
    assert any(each.startswith("each.output") for each in found[0])


def written(folder, body, lines, *more):
    stages = [
        stage("read", "read_file", {"path": "in.jsonl"}),
        *loop(*body, items="{{stages.read.output}}", break_on_error=False),
        stage("write", "write_file", {"data": "{{stages.each.output}}", "path": "out.jsonl"}),
        *more,
    ]
    result = run({"stages": stages}, folder, files={"in.jsonl": "".join(f"{each}\n" for each in lines)})
    return (folder / "out.jsonl").read_bytes(), result


def test_keys_are_appended_to_the_records_own_text_and_pushdowns_see_both(tmp_path, blocks):
    body = [transform("t", "merge(@, {twice: a * 2})"), stage("f", "filter", {"condition": "item.twice != 2"})]
    total = {"data": "{{stages.each.output}}", "expression": "[sum([*].twice), sum([?twice > `0`].b)]"}
    lines = [f'{{"a": {n}, "b": 1.50}}' for n in range(4)]
    text, result = written(tmp_path, body, lines, stage("total", "json_transform", total))
    assert text == b'{"a": 0, "b": 1.50,"twice":0}\n{"a": 2, "b": 1.50,"twice":4}\n{"a": 3, "b": 1.50,"twice":6}\n'
    assert (result, set(blocks)) == ([10, 3], {True})


@pytest.mark.parametrize("odd", ["{}", "{ }", '{"n":0,"z":1}', '{"\\u006e":null}', '{ "a":1}'])
def test_a_record_that_does_not_fit_takes_the_plain_path(odd, tmp_path, blocks):
    lines = [*['{"a":0.12345678901234567890123}'] * 4, odd]
    text, _ = written(tmp_path, [transform("t", "merge(@, {n: a})")], lines)
    long = Decimal("0.12345678901234567890123")
    assert decode_lines(text)[:4] == [{"a": long, "n": long}] * 4
    record = json.loads(odd)
    assert text.splitlines()[4].decode() == json.dumps(record | {"n": record.get("a")}, separators=(",", ":"))
    assert set(blocks) == {True, False}


@pytest.mark.parametrize("folder", ["dags", "benchmarks"])
def test_the_tutorial_decodes_in_part(folder, tmp_path, blocks):
    pipeline = json.loads((Path(__file__).parents[2] / folder / "batch-processing-files.pipeline.json").read_text())
    files = {"in.jsonl": "".join(f'{{"id": "P{n}", "value": {100 * n}}}\n' for n in range(5))}
    run(pipeline, tmp_path, {"source": "in.jsonl", "target": "out"}, files)
    assert [each["id"] for each in decode_lines((tmp_path / "out/high-value.jsonl").read_bytes())] == ["P2", "P3", "P4"]
    assert set(blocks) == {True}
