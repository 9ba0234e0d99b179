"""`expect`, `attempt` and `run.previous`."""

import pytest

from airflow_batch import BatchProcessor
from airflow_batch.engine.recovery.retention import remove
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import InvalidPipelineError
from tests.support.http_server import HttpServer
from tests.support.running import lay_out, loop, python, redrive, report, run, stage, stored_run, transform

TWICE = {"attempts": 2, "delay": 0}


def messages(folder):
    return {each["index"]: each["message"] for each in report(folder)["failures"]}


@pytest.mark.parametrize(
    ("expect", "message"),
    [
        (
            "output.n >= input.least",
            "The expectation `output.n >= input.least` does not hold, as it compares 1 with 2. "
            "It read output.n = 1, input.least = 2.",
        ),
        ("output.n > 5 || output.n == record.value", "as it compares 1 with {"),
        ("contains(`[2]`, output.n)", "does not hold. It read output.n = 1."),
        ("output == null || output.n > 1", "It read output.n = 1."),
        ("length(output.n) > 0", "cannot be evaluated: "),
        (["output.n > 0", "output.m"], "`output.m` does not hold. It read output.m = null."),
        ({"schema": {"required": ["m"]}}, "`output` does not fit the expected schema: m: is required."),
        ({"schema": {}, "of": "from_json('{')"}, "cannot be evaluated"),
    ],
)
def test_a_failed_expectation_says_what_it_read(expect, message, tmp_path):
    stages = loop(transform("check", "@", expect=expect), break_on_error=False, fail_if_all_fail=False)
    assert run({"stages": stages}, tmp_path, {"items": [{"n": 1}], "least": 2}) == []
    assert message in messages(tmp_path)[0]


@pytest.mark.parametrize(
    "checked",
    [
        transform("it", "@"),
        transform("it", "@", budget=9),
        transform("it", "@", bulk={"size": 1, "results": "@"}) | {"expect": "output[0] > 0 && records[0] > 0"},
        stage("it", "filter", {"condition": "item != 7"}),
        stage("it", "variable_set", {"name": "last", "value": "{{ record.value }}"}),
        stage("it", "python", {"callable": "builtins:int"}),
    ],
    ids=["computed", "computed as a call", "bulk", "gate", "assignment", "call"],
)
def test_no_later_stage_sees_what_failed_in_any_kind_of_stage(checked, tmp_path):
    seen = []
    after = python("after", lambda value: seen.append(value) or value)
    stages = loop({"expect": "output > 0"} | checked, after, break_on_error=False, variables={"last": 0})
    assert run({"stages": stages}, tmp_path, {"items": [1, -1, 2]}) == seen == [1, 2]
    assert [(each["index"], each["type"]) for each in report(tmp_path)["failures"]] == [(1, "ExpectationError")]


def test_a_stage_that_takes_failed_records_sees_the_value_from_before(tmp_path):
    seen = []
    after = python(
        "after",
        lambda **given: seen.append(given),
        {"args": {"v": "{{record.value}}", "o": "{{stages.it.output}}"}},
        accept="all",
    )
    stages = loop(transform("it", "@ * 10", expect="output > 0"), after, break_on_error=False)
    run({"stages": stages}, tmp_path, {"items": [1, -1]})
    assert seen == [{"v": 10, "o": 10}, {"v": -1, "o": None}]


def test_a_long_list_is_checked_like_a_short_one(tmp_path):
    items = [{"n": n, "text": "x" * 50} for n in range(3000)]
    stages = loop(transform("it", "merge(@, {m: n + 1})", expect="output.m != 7"), break_on_error=False)
    stages[0]["expect"] = ["stats.failed == 1", {"schema": {"items": {"required": ["m"]}}}, "length(output) == 0"]
    with pytest.raises(BatchError, match=r"compares 2999 with 0\. It read output = a list of 2,999 items"):
        run({"stages": stages}, tmp_path, {"items": items})


def test_a_loop_that_fails_its_expectation_has_no_output_and_is_redriven_without_calls(tmp_path):
    calls, seen = [], []
    stages = loop(python("call", lambda n: calls.append(n) or n), on_complete=["after"])
    stages += [python("after", seen.append, {"data": ["{{ stages.each.output }}", "{{ stages.each.stats.total }}"]})]
    stages[0]["expect"] = "stats.total > 2"
    with pytest.raises(BatchError, match=r"Stage 'each' failed: The expectation `stats\.total > 2`"):
        run({"stages": stages}, tmp_path, {"items": [1, 2]})
    stages[0]["expect"] = "stats.total > 1"
    assert redrive({"stages": stages}, tmp_path) == calls == [1, 2]
    assert seen == [[None, 2], [[1, 2], 2]]


def test_a_nested_loop_fails_its_outer_record(tmp_path):
    inner = loop(transform("same", "@"), id="inner", items="{{ record.value }}", item_variable="n", index_variable="i")
    inner[0]["expect"] = "sum(output) == 3 && stats.total == length(record.value)"
    stages = [*loop(inner[0], break_on_error=False), inner[1]]
    assert run({"stages": stages}, tmp_path, {"items": [[1, 2], [4], [3]]}) == [[1, 2], [3]]
    assert list(messages(tmp_path)) == [1]


def test_an_include_and_its_stages_have_expectations(tmp_path):
    inner = '{"stages": [{"id": "a", "component": "json_transform", "config": {"data": "{{ input.n }}"}, '
    files = {"inner.pipeline.json": inner + '"expect": "output == input.n && output != 1"}]}'}
    included = stage("inc", "include", {"path": "inner.pipeline.json", "input": {"n": "{{ record.value }}"}})
    stages = loop(included | {"expect": "output != 2"}, break_on_error=False)
    assert run({"stages": stages}, tmp_path, {"items": [1, 2, 3]}, files) == [3]
    assert [each["stage"] for each in report(tmp_path)["failures"]] == ["inc__a", "inc"]


def test_a_corrected_file_passes_in_a_redrive(tmp_path):
    pipeline = {"stages": [stage("read", "read_file", {"path": "a.jsonl"}, expect="stats.total > 1")]}
    with pytest.raises(BatchError, match="compares 1 with 1"):
        run(pipeline, tmp_path, files={"a.jsonl": "1\n"})
    assert redrive(pipeline, tmp_path, {"a.jsonl": "1\n2\n"}) == [1, 2]


def test_a_group_with_effects_is_not_split_for_an_expectation(tmp_path):
    calls = []
    send = python(
        "send", lambda group: calls.append(group) or 0, bulk={"size": 4, "isolate": True}, expect="output > 0"
    )
    with pytest.raises(BatchError):
        run({"stages": loop(send)}, tmp_path, {"items": [1, 2, 3, 4]})
    assert calls == [[1, 2, 3, 4]]


@pytest.mark.parametrize("place", ["outside", "in a loop", "bulk"])
def test_the_config_is_filled_in_anew_for_each_attempt(place, tmp_path):
    seen = []
    keys = {"retry": {"attempts": 5, "delay": 0}, "expect": "output >= 3 && attempt.number == output"}
    keys |= {"bulk": {"size": 9}} if place == "bulk" else {}
    ask = python("ask", lambda given: seen.append(given) or given["number"], {"data": "{{ attempt }}"}, **keys)
    run({"stages": [ask] if place == "outside" else loop(ask)}, tmp_path, {"items": [1]})
    assert [each["number"] for each in seen] == [1, 2, 3]
    assert seen[0]["error"] is None
    assert "It read output = 2, attempt.number = 2." in seen[2]["error"]


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_computed_stage_has_attempts_too(in_loop, tmp_path):
    count = transform("count", "{{ attempt.number }} * 10", retry=TWICE, expect="output == 20")
    assert run({"stages": loop(count) if in_loop else [count]}, tmp_path, {"items": [1]}) in (20, [20])


def test_without_retry_a_call_that_fails_its_expectation_is_made_once():
    calls = []
    batch = BatchProcessor().register([1, -1], lambda n: calls.append(n) or n, expect="output > 0").process()
    assert (calls, batch.successes, type(batch[1].error).__name__) == ([1, -1], [1], "ExpectationError")


def test_each_page_is_checked(tmp_path):
    with HttpServer() as server:
        server.script("/", {"rows": [1], "next": 2}, {"rows": [], "ok": False}, {"rows": [1], "next": 2}, {"rows": [2]})
        config = {"url": server.url, "paginate": {"items": "body.rows", "next": "body.next && {page: body.next}"}}
        pages = stage("pages", "http_request", config, expect="length(output.body.rows) > 0", retry=TWICE)
        assert run({"stages": [pages]}, tmp_path) == [1, 2]
        assert len(server.seen) == 4


@pytest.mark.parametrize(
    ("stages", "problem"),
    [
        ([transform("a", "@", expect="outpt > 1")], "Did you mean 'output'"),
        ([transform("a", "@", expect=["output", "stats.total > 1"])], r"expect\[1\].*has no stats"),
        ([transform("a", "@", expect={"schema": {"type": "int"}})], r"expect\.schema\.type.*'integer'"),
        ([transform("a", "@", expect={"shema": {}})], "Did you mean 'schema'"),
        ([transform("a", "@", expect=3)], "expect"),
        ([loop(transform("a", "@"))[0] | {"expect": "stats.faild == 0"}, transform("a", "@")], "'failed'"),
        ([transform("a", "{{ attempt.number }}")], "only in a stage with `retry`"),
        ([transform("a", "{{ attempt.count }}", retry={})], "attempt.count does not exist"),
        ([transform("a", "@", retry={}, when="attempt.number > 1")], "only in a stage's config"),
        ([stage("a", "read_file", {"path": "{{ attempt.number }}.csv"}, retry={})], "fills in its config once"),
        ([transform("a", "{{ run.previous.stats.b.total }}")], "'b'"),
        ([transform("a", "{{ run.previous.total }}")], "run.previous.total does not exist"),
        ([transform("a", "@", budget=3)], "only for a loop's stages"),
        (loop(transform("a", "@", budget=-1)), "budget"),
        (loop(transform("a", "@", budget={"limit": 2.5})), "number of calls"),
        (loop(transform("a", "@", budget={"limit": 2, "cost": "usage.tokens"})), "Did you mean output.usage"),
        (loop(stage("a", "filter", {"condition": "item"}, budget=1)), "makes none"),
        (loop(transform("a", "@", rate_limit={"rate": "fast", "shared": "x"})), "is not a rate"),
        (loop(transform("a", "@", rate_limit={"rate": "1/s"})), "'shared' is required"),
    ],
)
def test_mistakes_in_guards_are_found_before_a_run(stages, problem, tmp_path):
    with pytest.raises(InvalidPipelineError, match=f"(?s){problem}"):
        lay_out({"stages": stages}, tmp_path)


DAILY = {
    "stages": [
        stage(
            "read",
            "read_file",
            {"path": "a.jsonl"},
            expect="run.previous == null || stats.total >= 0.8 * run.previous.stats.read.total",
        )
    ],
    "result": "{{ [run.previous.id, run.previous.stats.read.total] }}",
}


def day(folder, run_id, rows):
    return run(DAILY, folder, files={"a.jsonl": "1\n" * rows}, run_id=run_id)


def test_the_previous_run_is_the_last_that_succeeded_and_outlives_clean(tmp_path):
    assert day(tmp_path, "monday", 10) == [None, None]
    remove(stored_run(tmp_path, "monday"))
    with pytest.raises(BatchError, match="compares 7 with 8"):
        day(tmp_path, "tuesday", 7)
    assert day(tmp_path, "wednesday", 8) == ["monday", 10]
    # A redrive keeps what it had pinned, and does not take the place of a later run.
    lenient = DAILY | {"stages": [stage("read", "read_file", {"path": "a.jsonl"})]}
    assert redrive(lenient, tmp_path, run_id="tuesday") == ["monday", 10]
    assert day(tmp_path, "thursday", 8) == ["wednesday", 8]


def test_a_restarted_run_is_not_its_own_previous_one(tmp_path):
    day(tmp_path, "monday", 10)
    assert day(tmp_path, None, 9) == day(tmp_path, None, 8) == ["monday", 10]


def test_a_success_that_a_redrive_takes_back_does_not_count(tmp_path):
    day(tmp_path, "monday", 10)
    day(tmp_path, "tuesday", 10)
    with pytest.raises(BatchError):
        redrive(DAILY, tmp_path, {"a.jsonl": "1\n"}, run_id="tuesday")
    assert day(tmp_path, "wednesday", 10) == ["monday", 10]
