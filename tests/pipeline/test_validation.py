# ruff: noqa: E501
import json
from copy import deepcopy
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_batch.expressions import references
from airflow_batch.pipeline import InvalidPipelineError, build_pipeline, parse_pipeline, pipeline_schema
from airflow_batch.schemas import Schema
from tests.support.running import stage as use

CASES = [
    case for file in sorted(Path(__file__).parents[1].glob("cases/*.json")) for case in json.loads(file.read_text())
]
VALID = [case["pipeline"] for case in CASES if case.get("exit") != 2 and isinstance(case["pipeline"], dict)]
VALID = [document for document in VALID if '"include"' not in json.dumps(document)]  # Those need their files.


def stage(id, data=1, **keys):
    return use(id, "json_transform", {"data": data}, **keys)


def loop(id, *members, keys=None, **config):
    return use(id, "foreach", {"items": [1], "loop_stages": list(members), **config}, **(keys or {}))


def setter(id="set", name="n"):
    return use(id, "variable_set", {"name": name, "value": 1})


def parse(*stages, **keys):
    return parse_pipeline(json.dumps({"stages": stages, **keys}, indent=1), "p.pipeline.json")


def problems(*stages, **keys):
    with pytest.raises(InvalidPipelineError) as caught:
        parse(*stages, **keys)
    return caught.value.problems


BULK = {"size": 2}
DECLARED = {"properties": {"limit": {"type": "integer"}}}

# Each has one mistake, which must give one problem: its path, words of its message, the stages, and other keys.
MISTAKES = [
    ("input.limit", "is a JSON Schema", [stage("a")], {"input": {"limit": 5}}),
    ("stages[1].config.items", 'write "{{ stages.a.output }}"', [stage("a"), loop("l", "b", items="stages.a.output"), stage("b")]),
    ("stages[0].when", "Write &&.", [stage("a", when="input.a and input.b")]),
    *(("stages[1].config.data", 'write "{{ stages.a.output }}"', [stage("a"), stage("b", text)]) for text in ("stages.a.output", "${stages.a.output}", "{ stages.a.output }", "$.stages.a.output", {"x": "stages.a.output"})),
    ("result", 'write "{{ input.limit }}"', [stage("a")], {"input": DECLARED, "result": "input.limit"}),
    ("stages[1].config.expression", "Write {{ stages.a.output }}", [stage("a"), use("b", "json_transform", {"expression": "length(stages.a.output)"})]),
    ("stages[1].config.expression", "Write {{ context.item.id }}", [loop("l", "a"), use("a", "json_transform", {"expression": "{id: context.item.id}"})]),
    ("stages[0].config.expression", "Write {{ input.limit }}", [use("a", "json_transform", {"data": [], "expression": "[?n > input.limit]"})], {"input": DECLARED}),
    ("stages[1].config.data", "Write $.input.limit", [stage("a"), stage("b", "{{stages.a.output[?n > input.limit]}}")], {"input": DECLARED}),
    ("stages[0].config.paginate.next", "Did you mean body.cursor?", [use("a", "http_request", {"conn_id": "c", "paginate": {"items": "body", "next": "{after: cursor}"}})]),
    ("stages[0].config.retry", "Move it out of config", [use("a", "json_transform", {"retry": {}})]),
    ("stages[0].retry", "Its keys: attempts", [stage("a", retry=3)]),
    ("stages[0].config.loop_stages[0]", "give its id here", [loop("l", stage("a"))]),
    ("stages[0].config.callable", 'write "jobs:run"', [use("a", "python", {"callable": "jobs.py:run"})]),
    ("stages[0].confg", "Did you mean 'config'?", [{"id": "a", "component": "foreach", "confg": {}}]),
    ("stages[0].config.itmes", "Did you mean 'items'?", [use("l", "foreach", {"itmes": [], "loop_stages": ["a"]}), stage("a")]),
    ("stages[0].config.loop_stage", "'loop_stages'", [use("l", "foreach", {"items": [], "loop_stage": ["a"]}), stage("a", "{{context.item}}", accept="all")]),
    ("stages[0].config.item_varible", "'item_variable'", [loop("l", "a", item_varible="x"), stage("a", "{{context.x}}")]),
    ("stages[0].component", "Did you mean 'foreach'?", [loop("l", "a") | {"component": "for_each"}, stage("a", "{{record.value}}")]),
    ("stages[0].config.loop_stages[0]", "Did you mean 'price'?", [loop("l", "prise"), stage("price", "{{context.item}}")]),
    ("stages[0].config.loop_stages", "at least one", [loop("l")]),
    ("stages[0].config.loop_stages", "Must be a list", [loop("l", loop_stages="a"), stage("a", "{{context.item}}")]),
    ("stages[0].config.items", "Must be a list", [loop("l", "a", items={}), stage("a")]),
    ("stages[0].config.parallel", "Remove the quotes", [loop("l", "a", parallel="true"), stage("a")]),
    ("stages[0].config.parallel", "template", [loop("l", "a", parallel="{{input.p}}"), stage("a")]),
    ("stages[0].config.block_size", "a whole number or 'auto'", [loop("l", "a", block_size="big"), stage("a")]),
    ("stages[0].config.variables", "template", [loop("l", "a", variables="{{input.v}}"), stage("a", "{{context.n}}")]),
    ("stages[0]", "'id' is required", [{"component": "json_transform"}, stage("b", "{{stages.a.output}}")]),
    ("stages[0].id", "only letters", [stage("a b"), stage("b", depends_on=["a b"])]),
    ("stages[0]", "must be an object", ["a"]),
    ("stages", "at least 1 item", []),
    ("stages[1].id", "taken by stages[0]", [stage("a"), stage("a")]),
    ("stages[0].retry.atempts", "Did you mean 'attempts'?", [stage("a", retry={"atempts": 2})]),
    ("stages[0].timeout", "not a duration", [stage("a", timeout="soon")]),
    ("stages[0].timeout", "leave it out", [stage("a", timeout=0)]),
    ("stages[1].accept", "Did you mean 'only_failures'?", [loop("l", "a"), stage("a", accept="only_failure")]),
    ("stages[0].config.data.x[1]", "Did you mean 'input'?", [stage("a", {"x": ["{{run.id}}", "{{inputs.a}}"]})]),
    ("stages[0].config.data.y", "length", [stage("a", {"x": "{{run.id}}", "y": "{{lenght(input)}}"})]),
    ("stages[1].config.data", "Did you mean context.item?", [loop("l", "a"), stage("a", "{{item.id}}")]),
    ("stages[0].config.condition", "Did you mean item.value?", [use("f", "filter", {"items": [], "condition": "value > 0"})]),
    ("stages[0].when", "Did you mean 'limit'?", [stage("a", when="input.limt")], {"input": DECLARED}),
    ("stages[0].config.data", "Did you mean 'started_at'?", [stage("a", "{{run.started}}")]),
    ("stages[0].config.data", "no watermark", [stage("a", "{{run.watermark}}")]),
    ("stages[0].config.data", "followed by an id", [stage("a", "{{keys(stages)}}")]),
    ("stages[0].config.data", "start at a root", [stage("a", "{{@}}")]),
    ("stages[0].config.data", "only in a loop", [stage("a", "{{record.value}}")]),
    ("stages[0].config.data", "itself", [stage("a", "{{stages.a.output}}")]),
    ("stages[1].config.data", "stages.a.stats does not exist", [stage("a"), stage("b", "{{stages.a.stats}}")]),
    ("result", "Did you mean 'succeeded'?", [loop("l", "a"), stage("a")], {"result": "{{stages.l.stats.succeded}}"}),
    ("result", "stages.l.output", [loop("l", "a"), stage("a")], {"result": "{{stages.a.output}}"}),
    ("watermark.next", "Unknown stage 'b'", [stage("a")], {"watermark": {"initial": 0, "next": "{{stages.b.output}}"}}),
    ("stages[1].config.data", "Did you mean 'value'?", [loop("l", "a"), stage("a", "{{record.valeu}}")]),
    ("stages[1].config.data", "only in a stage with `bulk`", [loop("l", "a"), stage("a", "{{records}}")]),
    ("stages[1].config.data", "has not ended", [loop("l", "a"), stage("a", "{{stages.l.output}}")]),
    ("stages[1].config.data", "runs after 'a'", [loop("l", "a", "b"), stage("a", "{{stages.b.output}}"), stage("b")]),
    ("stages[0].config.items", "only in a loop", [loop("l", "a", items="{{context.item}}"), stage("a")]),
    ("stages[0].config.label", "Did you mean 'item'?", [loop("l", "a", label="{{context.itm}}"), stage("a")]),
    ("stages[2].depends_on[0]", "outside that loop", [loop("l", "a"), stage("a"), stage("b", depends_on=["a"])]),
    ("stages[0]", "a needs b needs c needs a", [stage(x, depends_on=[y]) for x, y in ("ab", "bc", "ca")]),
    ("stages[0]", "l needs end needs l", [loop("l", "a", on_complete=["end"]), stage("a", "{{stages.end.output}}"), stage("end")]),
    ("stages[1].config.loop_stages[0]", "already belongs", [loop("l", "a"), loop("m", "a"), stage("a")]),
    ("stages[1].config.loop_stages[0]", "contain itself", [loop("l", "m"), loop("m", "l")]),
    ("stages[0].rate_limit", "only for a loop's", [stage("a", rate_limit="1/s")]),
    ("stages[0].rate_limit", "one of this loop's loop_stages", [loop("l", "a", keys={"rate_limit": "1/s"}), stage("a")]),
    ("stages[0].bulk", "only for a loop's", [stage("a", "{{records}}", bulk=BULK)]),
    ("stages[1].rate_limit", "not a rate", [loop("l", "a"), stage("a", rate_limit="0/s")]),
    ("stages[1].airflow", "Move this to 'l'", [loop("l", "a"), stage("a", airflow={"pool": "x"})]),
    ("stages[0].retry", "the loop's stages", [loop("l", "a", keys={"retry": {}}), stage("a")]),
    ("stages[1].timeout", "the loop's stages", [loop("l", "m"), loop("m", "a", keys={"timeout": 1}), stage("a")]),
    ("stages[1].accept", "max_failed_records", [loop("l", "a"), stage("a", accept="all")]),
    ("stages[0].config.break_on_error", "Remove one", [loop("l", "a", break_on_error=False, max_failed_records=3), stage("a")]),
    ("stages[0].config.variables", "two meanings", [loop("l", "a", variables={"item": 1}), stage("a")]),
    ("stages[1].config.path", "each record would replace", [loop("l", "w"), use("w", "write_file", {"data": [], "path": "a.json"})]),
    ("stages[0].component", "only be in a loop", [setter()]),
    ("stages[1].bulk", "size, max_bytes", [loop("l", "a"), stage("a", bulk={})]),
    ("stages[1].bulk.sise", "'size'", [loop("l", "a"), stage("a", "{{records}}", bulk={"sise": 1})]),
    ("stages[1].bulk.error", "results", [loop("l", "a"), stage("a", bulk=BULK | {"error": "e"})]),
    ("stages[1].bulk", "one record at a time", [loop("l", "m"), loop("m", "a", keys={"bulk": BULK}), stage("a")]),
    ("stages[1].config.items", "one record at a time", [loop("l", "f"), use("f", "filter", {"condition": "item"}, bulk=BULK)]),
    ("stages[1].config.data", "no context.item", [loop("l", "a"), stage("a", "{{context.item}}", bulk=BULK)]),
    ("stages[2].config.data", "no stages.a", [loop("l", "a", "b"), stage("a"), stage("b", "{{stages.a.output}}", bulk=BULK)]),
    ("stages[1].when", "for each record", [loop("l", "a"), stage("a", when="records", bulk=BULK)]),
    ("stages[1].config.name", "Did you mean 'total'?", [loop("l", "set", variables={"total": 0}), setter(name="totl")]),
    ("stages[1].config.name", "parallel", [loop("l", "set", variables={"n": 0}, parallel=True), setter()]),
    ("stages[1].config.name", "after 'b'", [loop("l", "set", "b", variables={"n": 0}, max_failed_records=1), setter(), stage("b", bulk=BULK)]),
    ("stages[0].config.schema", "Did you mean 'string'?", [use("v", "schema_validate", {"schema": {"type": "str"}})]),
    ("input.properties.a.type", "Did you mean 'integer'?", [stage("a")], {"input": {"properties": {"a": {"type": "intger"}}}}),
    ("input.properties.a.default", "integer", [stage("a")], {"input": {"properties": {"a": {"type": "integer", "default": "1"}}}}),
    ("input.propertes", "Did you mean 'properties'?", [stage("a")], {"input": {"propertes": {}}}),
    ("input.items", 'under "properties"', [stage("a")], {"input": {"items": {"type": "array"}}}),
    ("input.properties.a.defualt", "Did you mean 'default'?", [stage("a")], {"input": {"properties": {"a": {"defualt": 1}}}}),
    ("input.type", "always an object", [stage("a")], {"input": {"type": "array"}}),
    ("output.required", "array", [stage("a")], {"output": {"required": True}}),
    ("input.properties.limit", "default", [stage("a")], {"schedule": "@daily", "input": DECLARED | {"required": ["limit"]}}),
    ("schedule", "Did you mean '@daily'?", [stage("a")], {"schedule": "daily"}),
    ("schedule", "not a cron", [stage("a")], {"schedule": "61 * * * *"}),
    ("schedule", "not a cron", [stage("a")], {"schedule": "0 0 30 2 *"}),
    ("schedule", "a string or an object", [stage("a")], {"schedule": 5}),
    ("schedule.evry", "Did you mean 'every'?", [stage("a")], {"schedule": {"evry": "1m"}}),
    ("schedule.asets", "Did you mean 'assets'?", [stage("a")], {"schedule": {"asets": ["x"]}}),
    ("schedule.every", "not a duration", [stage("a")], {"schedule": {"every": "often"}}),
    ("schedule.assets", "at least 1", [stage("a")], {"schedule": {"assets": []}}),
    ("timezone", "Did you mean 'Europe/Paris'?", [stage("a")], {"timezone": "Europe/Pariss"}),
    ("start_date", "ISO 8601", [stage("a")], {"start_date": "01/02/2026", "catchup": True}),
    ("end_date", "before", [stage("a")], {"start_date": "2026-02-01", "end_date": "2026-01-01T00:00Z"}),
    ("catchup", "start_date", [stage("a")], {"schedule": "@daily", "catchup": True}),
]  # fmt: skip


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: f"{mistake[0]} {mistake[1]}")
def test_one_mistake_is_one_problem(mistake):
    path, words, stages, *keys = mistake
    found = problems(*stages, **dict(*keys))
    assert [problem.path for problem in found] == [path], "\n".join(map(str, found))
    assert words in str(found[0])


def test_every_problem_is_listed_with_its_line():
    text = """{
      "nmae": "x",
      "stages": [
        {"id": "a", "component": "fliter"},
        {"id": "b", "id": "b", "component": "json_transform", "config": {
          "data": ["{{ stages.c.output }}",
                   "{{ 1 + }}"]}}]}"""
    with pytest.raises(InvalidPipelineError) as caught:
        parse_pipeline(text, "p.pipeline.json")
    assert [problem.line for problem in caught.value.problems] == [2, 4, 5, 6, 7]
    assert str(caught.value).startswith("p.pipeline.json, line 2: nmae: Unknown key 'nmae'. Did you mean 'name'?\n")


def test_stages_follow_what_they_and_their_loop_stages_need():
    pipeline = parse(
        stage("last", "{{stages.each.output}}"),
        loop("each", "inner", on_complete=["first-end", "second-end"]),
        loop("inner", "leaf", on_complete=["after-inner"]),
        stage("leaf", "{{stages.lookup.output}}", depends_on=["inner", "each"]),
        stage("after-inner", ["{{stages.inner.stats}}", "{{context.item}}"], depends_on=["other"]),
        stage("second-end"),
        stage("first-end"),
        stage("lookup"),
        stage("other"),
    )
    assert [(each.id, each.needs, each.completes) for each in pipeline.stages.values()] == [
        ("lookup", set(), None),
        ("other", set(), None),
        ("each", {"lookup", "other"}, None),
        ("last", {"each"}, None),
        ("first-end", {"each"}, "each"),
        ("second-end", {"each", "first-end"}, "each"),
    ]
    family = [(each.id, each.placement.in_loop) for each in pipeline.stages["each"].family()]
    assert family == [("each", False), ("inner", True), ("leaf", True), ("after-inner", True)]
    assert pipeline.stages["each"].on_complete[0] is pipeline.stages["first-end"]
    assert list(references(pipeline.result)) == [("stages", "other", "output")]


def test_data_defaults_to_what_is_current():
    def bare(id, **keys):
        return use(id, "json_transform", {}, **keys)

    pipeline = parse(
        bare("1st"), bare("b", depends_on=["1st"]), bare("c", depends_on=["1st", "b"]),
        loop("l", "d", "e"), bare("d"), bare("e", bulk=BULK),
    )  # fmt: skip
    stages = [member for each in pipeline.stages.values() for member in each.family() if not member.loop_stages]
    assert [path for each in stages for path in references(each.trees["data"])] == [
        ("input",),
        ("stages", "1st", "output"),
        ("input",),
        ("record", "value"),
        ("records",),
    ]


def test_what_may_stand_in_loops():
    query = {"conn_id": "db", "query": "insert into t values (:a)", "params": {"a": "{{record.value}}"}}
    pipeline = parse(
        loop("outer", "inner", item_variable="order", label="{{context.order}}", max_failed_records="{{input.n}}"),
        loop("inner", "send", "store", keys={"accept": "all"}, items_per_task="{{input.n}}"),
        stage("send", ["{{context.order}}", "{{records}}"], bulk=BULK, when="context.item", rate_limit="100/10m"),
        use("store", "sql", query, bulk=BULK),
    )
    outer, inner, send, _ = pipeline.stages["outer"].family()
    assert ("context", "order") not in references(outer.argument)
    assert inner.placement.in_loop
    assert send.calls_per_second == pytest.approx(1 / 6)


def test_a_handler_may_be_an_object_and_is_never_imported():
    for handler in (len, "no_such_module:handle"):
        pipeline = build_pipeline({"stages": [use("p", "python", {"callable": handler})]}, "dag.py")
        assert pipeline.stages["p"].spec.config["callable"] is handler
    with pytest.raises(InvalidPipelineError, match=r"^dag.py: stages\[0\].config: The key 'callable' is required.$"):
        build_pipeline({"stages": [use("p", "python", {})]}, "dag.py")


def test_limits():
    assert len(parse(*(stage(f"s{n}", depends_on=[f"s{n - 1}"][:n]) for n in range(1000))).stages) == 1000
    assert "1,000 stages" in str(*problems(*(stage(f"s{n}") for n in range(1001))))
    assert parse(*(loop(f"s{n}", f"s{n + 1}") for n in range(8)), stage("s8"))
    assert "nested more than 8" in str(*problems(*(loop(f"s{n}", f"s{n + 1}") for n in range(999)), stage("s999")))
    assert len(problems(stage("a"), **{f"key{n}": 1 for n in range(5000)})) == 101


def test_the_schema_takes_valid_files_and_refuses_wrong_ones():
    schema = Schema(pipeline_schema())
    tutorials = [
        json.loads(file.read_text()) for file in Path(__file__).parents[3].glob("shared/tutorial/*.pipeline.json")
    ]
    for document in [*VALID, *tutorials, {"stages": [loop("l", "a", block_size="{{input.n}}"), stage("a")]}]:
        assert build_pipeline(document, "p").stages
        assert list(schema.violations(document)) == []
    for wrong in (loop("l", "a", paralel=True), loop("l", "a", parallel="{{input.p}}"), use("a", "fliter", {})):
        assert not schema.accepts({"stages": [wrong]})


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


ODD = st.sampled_from(
    [None, True, 0, -1, 1.5, "", "each", "t", "{{", "{{ input.x }}", "foreach", [], [[]], ["t"], {}, {"": {}}]
)


@settings(derandomize=True, max_examples=600, deadline=None, database=None)
@given(st.sampled_from(VALID), st.lists(st.tuples(st.integers(0, 999), ODD | st.just(...)), min_size=1, max_size=3))
def test_a_damaged_pipeline_is_valid_or_explained(document, edits):
    document = deepcopy(document)
    for position, value in edits:
        if found := list(places(document)):
            container, key = found[position % len(found)]
            if value is ...:
                del container[key]
            else:
                container[key] = deepcopy(value)
    text = json.dumps(document, indent=1)
    try:
        lines = [1] if parse_pipeline(text, "p").stages else []
    except InvalidPipelineError as error:
        lines = [problem.line for problem in error.problems]
    assert lines
    assert all(1 <= line <= text.count("\n") + 1 for line in lines)


@pytest.mark.parametrize(
    "config",
    [
        {"data": "{{ 'input.limit' }}"},
        {"data": "input.csv"},
        {"data": "stages.other.output"},
        {"data": "{{ input.csv[?n > $.input.limit] }}"},
        {"expression": "[@.input.limit, job.input.limit, input.other, run.id, record.value, {{ input.limit }}]"},
        {"data": {"input": "{{ input }}"}, "expression": "input.limit"},
    ],
)
def test_text_and_fields_that_only_resemble_a_root_are_valid(config):
    assert parse(use("a", "json_transform", config), input={"properties": {"limit": {}, "csv": {}}}).stages
