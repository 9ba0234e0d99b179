import json

import pytest

from airflow_batch.engine.runners.local import LocalRunner, open_run
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import InvalidPipelineError, load_pipeline
from airflow_batch.store import open_store
from tests.support.running import lay_out, loop, plain, python, redrive, report, run, stage, transform

NET = {
    "input": {"required": ["gross"], "properties": {"gross": {"type": "number"}, "rate": {"default": 0.25}}},
    "stages": [transform("net", "gross / (1 + rate)")],
}


def include(id="inc", path="net.json", given=None, **keys):
    return stage(id, "include", {"path": path, "input": {"gross": 10} if given is None else given}, **keys)


def files(**documents):
    return {f"{name}.json": json.dumps(document) for name, document in {"net": NET, **documents}.items()}


LINES = {
    "stages": [
        stage("total", "json_transform", {"data": "{{ stages | each.output }}", "expression": "sum(@)"}),
        *loop(
            stage("price", "json_transform", {"data": "{{ context.item * input.order.rate }}"}),
            include("net", given={"gross": "{{ record.value }}"}),
            items="{{ input.order.lines }}",
            on_complete=["count"],
        ),
        stage("count", "json_transform", {"data": "{{ stages.each.stats.total }}"}),
        stage("big", "filter", {"items": "{{ stages.each.output }}", "condition": "item > input.order.rate * 4"}),
    ],
    "result": {"total": "{{ stages.total.output }}", "n": "{{ stages.count.output }}", "big": "{{stages.big.output}}"},
}
ORDERS = [{"rate": 1, "lines": [5, 10]}, {"rate": 2, "lines": [5]}]
TOTALS = [{"total": 12, "n": 2, "big": [8]}, {"total": 8, "n": 1, "big": []}]


@pytest.mark.parametrize("given", [{"order": "{{ context.item }}"}, "{{ {order: record.value} }}"])
def test_a_file_with_loops_and_includes_gives_the_same_alone_outside_a_loop_and_in_one(tmp_path, given):
    once = include("once", "lines.json", {"order": "{{ stages.first.output }}"})
    pipeline = {
        "stages": [transform("first", "items[0]"), once, *loop(include(path="lines.json", given=given))],
        "result": ["{{ stages.once.output }}", "{{ stages.each.output }}"],
    }

    assert run(LINES, tmp_path, {"order": ORDERS[0]}, files()) == TOTALS[0]
    assert run(pipeline, tmp_path, {"items": ORDERS}, files(lines=LINES)) == [TOTALS[0], TOTALS]


def test_when_into_and_a_wrong_input_in_a_loop(tmp_path):
    each = include(given={"gross": "{{ record.value.sum }}"}, when="record.value.sum != null", into="net")
    items = [{"sum": 10}, {"sum": None}, {"sum": "ten"}]

    result = run({"stages": loop(each, break_on_error=False)}, tmp_path, {"items": items}, files())

    assert result == [{"sum": 10, "net": 8}, {"sum": None}]
    assert 'gross: "ten" is not of type "number"' in report(tmp_path)["failures"][0]["message"]


def test_failed_records_may_enter_but_stop_at_a_further_error(tmp_path):
    seen = []
    rescue = {"stages": [transform("a", "10 / n"), python("b", seen.append, depends_on=["a"])]}
    each = include(path="rescue.json", given={"n": "{{ record.value }}"}, accept="only_failures")
    stages = loop(transform("check", "@ / (@ * (@ - 5))"), each, break_on_error=False)

    run({"stages": stages}, tmp_path, {"items": [0, 5, 6]}, files(rescue=rescue))

    assert seen == [2]


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_skipped_include_sets_nothing_up(tmp_path, in_loop):
    missing = {"stages": [stage("call", "http_request", {"conn_id": "nowhere"})]}
    skipped = include(path="missing.json", given={}, when="input.on")

    result = run({"stages": loop(skipped, items=[1]) if in_loop else [skipped]}, tmp_path, {}, files(missing=missing))

    assert result == ([1] if in_loop else None)


def test_an_include_completes_a_loop_that_failed(tmp_path):
    seen = []
    tell = {"stages": [transform("a", "failed"), python("b", seen.append, depends_on=["a"])]}
    after = include(path="tell.json", given={"failed": "{{ stages.each.stats.failed }}"})
    stages = [*loop(transform("t", "1 / @"), items=[0], on_complete=["inc"]), after]

    with pytest.raises(BatchError, match="zero"):
        run({"stages": stages}, tmp_path, files=files(tell=tell))

    assert seen == [1]


def test_a_value_that_is_the_same_for_all_records_stays_a_constant(tmp_path):
    class Scale:
        def __init__(self, by):
            self.process = lambda number: number * by

    scale = {"stages": [python("scale", Scale, {"init": {"by": "{{ input.by }}"}, "data": "{{ input.n }}"})]}
    each = include(path="scale.json", given={"by": "{{ stages.by.output }}", "n": "{{ record.value }}"})
    stages = [transform("by", "3"), *loop(each, items=[1, 2])]

    assert run({"stages": stages}, tmp_path, files=files(scale=scale)) == [3, 6]


def test_the_file_is_pinned_with_the_run_and_a_redrive_takes_the_edit(tmp_path):
    pipeline, store = {"stages": [include()]}, open_store(str(tmp_path / "work"), create=True)
    before = lay_out(pipeline, tmp_path, files())
    open_run(store, before, "test", {})
    edited = files(net=json.loads(json.dumps(NET).replace("0.25", "1")))
    after = lay_out(pipeline, tmp_path, edited)
    (tmp_path / "net.json").unlink()

    assert after.digest != before.digest
    assert plain(LocalRunner(open_run(store, after, "test", {})).finish()) == 8
    assert redrive(pipeline, tmp_path, edited) == 5


def doubling(depth):
    return {f"f{n}": {"stages": [include(id, f"f{n + 1}.json", {}) for id in "abcd"]} for n in range(depth)}


@pytest.mark.parametrize(
    ("stages", "documents", "words"),
    [
        ([include(given={"gros": 1})], {}, "stages[0].config.input.gros: net.json declares no input 'gros'. Did you"),
        ([include(given={})], {}, "requires the input 'gross'"),
        ([include(given={"gross": "x"})], {}, 'is not of type "number"'),
        ([include(path="none.json")], {}, "none.json: Cannot read the file"),
        ([include(path="{{input.a}}")], {}, "not a template"),
        ([include(retry={})], {}, "Move it into that file"),
        ([include()], {"net": {"stages": [transform("t", "a +")]}}, "net.json, line 1: stages[0].config.expression"),
        ([include()], {"net": {"stages": [include(path="./test.pipeline.json")]}}, "form a cycle"),
        ([include()], {"net": {**NET, "watermark": {"initial": 0, "next": 1}}}, "has a watermark"),
        ([include(), transform("inc__net", "@")], {}, "'inc__net', which another stage has"),
        ([include(path="f0.json", given={})], {**doubling(7), "f7": {"stages": NET["stages"]}}, "over 1,000 stages"),
    ],
)
def test_problems(tmp_path, stages, documents, words):
    with pytest.raises(InvalidPipelineError) as caught:
        lay_out({"stages": stages}, tmp_path, files(**documents))

    assert words in str(caught.value)


def test_a_broken_file_harms_only_its_includers(tmp_path):
    with pytest.raises(InvalidPipelineError) as caught:
        lay_out(
            {"name": "mine", "stages": [include()]}, tmp_path, {"net.json": "{", "b.pipeline.json": json.dumps(NET)}
        )

    assert caught.value.name == "mine"
    assert load_pipeline(tmp_path / "b.pipeline.json").stages
