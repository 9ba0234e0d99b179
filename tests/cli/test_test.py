import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from airflow_batch.cli.commands import application
from airflow_batch.cli.testing.differences import differences
from airflow_batch.pipeline import find_pipelines
from tests.support.running import CommandLine, lay_out, loop, python, stage, transform

DAGS = Path(__file__).parents[2] / "dags"
CHARGE = stage("charge", "http_request", {"conn_id": "pay", "body": "{{ record.value }}"})
ORDERS = loop(CHARGE, items="{{ input.orders }}", break_on_error=False)
TWO = {"orders": [{"id": 1}, {"id": 2}]}


@pytest.fixture
def tested(tmp_path):
    def tested(stages, *tests, files=None, status=0, options=(), **keys):
        document = {"tests": [{"name": f"case {number}", **test} for number, test in enumerate(tests)]}
        lay_out({"stages": stages, **keys}, tmp_path, {"test.test.json": json.dumps(document), **(files or {})})
        done = CliRunner().invoke(application(), ["test", str(tmp_path), *options])
        assert done.exit_code == status, (done.output, done.exception)
        return done.stdout.replace(f"{tmp_path}/", "")

    return tested


def test_the_examples_that_need_connections_have_tests_that_pass():
    needy = [path for path in find_pipelines(DAGS) if "needs-connections" in path.read_text()]

    done = CliRunner().invoke(application(), ["test", *map(str, needy)])

    assert (done.exit_code, done.stdout.count("PASSED") >= len(needy) >= 3) == (0, True), done.output


def test_init_writes_a_test_that_passes(tmp_path):
    command = CommandLine(tmp_path)
    command("init", "dags")

    assert "2 passed" in command("test", "dags")[0]


def test_the_first_mock_that_holds_answers_and_calls_are_listed(tested):
    mocks = [{"when": "record.value.id == 2", "error": "card declined"}, {"output": {"body": {"ok": True}}}]
    that = ["stages.each.stats.failed == 1", "calls.charge[*].body.id == [1, 2]"]

    out = tested(
        ORDERS, {"input": TWO, "mocks": {"charge": mocks}, "expect": {"result": [{"body": "<any>"}], "that": that}}
    )

    assert out.startswith("test.test.json::case 0 PASSED\n\n1 passed in ")


def test_failures_say_where_and_reach_the_junit_file(tested, tmp_path):
    given = {"input": TWO, "mocks": {"charge": {"output": {"id": "{{ record.value.id }}", "odd": "\x01"}}}}
    wrong = {"result": [{"id": 1, "odd": "<any>"}, {"id": "2"}], "that": "input && length(calls.charge) == 3"}

    out = tested(
        ORDERS,
        given | {"expect": wrong},
        given | {"expect": {"error": "declined"}},
        given,
        status=1,
        options=["--junit", str(tmp_path / "reports" / "junit.xml")],
    )

    assert 'E   result[1].id: expected "2", got 2\nE   result[1].odd: not expected' in out
    assert "is false: it compares 2 with 3" in out
    assert "Expected the run to fail with 'declined', but it succeeded" in out
    assert "2 failed, 1 passed" in out
    suite = ElementTree.parse(tmp_path / "reports" / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("3", "2")
    assert [case.find("failure") is None for case in suite] == [False, False, True]


@pytest.mark.parametrize(
    "reaching",
    [
        CHARGE,
        stage("charge", "http_request", {"url": "http://127.0.0.1:9/"}),
        stage("charge", "sql", {"conn_id": "shop", "query": "SELECT 1"}),
        stage("charge", "read_file", {"path": "{{ 's3' }}://bucket/a.csv"}),
    ],
)
def test_a_call_without_a_mock_fails_the_test_even_where_failures_are_tolerated(tested, reaching):
    stages = loop(reaching, items=[1], break_on_error=False, fail_if_all_fail=False)

    assert "has no mock" in tested(stages, {}, status=1)


def test_a_call_that_no_mock_answers_fails_the_test(tested):
    out = tested(ORDERS, {"input": TWO, "mocks": {"charge": {"when": "config.body.id == 1"}}}, status=1)

    assert 'No mock of stage \'charge\' answers the call {"conn_id":"pay","body":{"id":2}}' in out


def test_files_are_written_moved_and_read_in_a_scratch_folder(tested, tmp_path):
    stages = [
        stage("read", "read_file", {"path": "in/*.csv"}),
        stage("copy", "write_file", {"path": "in/b.csv", "data": "{{ stages.read.output }}"}),
        stage("move", "move_file", {"from": "in/a.csv", "to": f"{tmp_path}/done/"}, depends_on=["copy"]),
        stage("table", "sql", {"sqlite": "shop.db", "query": "CREATE TABLE t (a)"}),
        stage("list", "list_files", {"path": "in/*"}, depends_on=["move"]),
    ]
    expect = {"result": ["in/b.csv"], "files": {"in/b.csv": ["id", "1"], "done/a.csv": ["id", "1"], "in/a.csv": None}}

    tested(
        stages,
        {"expect": expect},
        {"expect": expect},
        files={"in/a.csv": "id\n1\n"},
        result="{{stages.list.output[*].path}}",
    )

    assert {path.name for path in tmp_path.rglob("*")} == {"in", "a.csv", "test.pipeline.json", "test.test.json"}


def test_a_file_for_each_distinct_path_is_written_to_the_scratch_folder_too(tested, tmp_path):
    split = stage("split", "write_file", {"path": "by/{{ item.k }}.csv", "data": [{"k": "a"}, {"k": "b"}]})
    expect = {"that": "result.files[*].path == ['by/a.csv', 'by/b.csv']", "files": {"by/b.csv": ["k", "b"]}}

    tested([split], {"expect": expect})

    assert not (tmp_path / "by").exists()


def test_handlers_run_and_retries_and_rate_limits_do_not_wait(tested):
    slow = {"retry": {"attempts": 3, "delay": "1d", "on": ["BusyError"]}, "rate_limit": "1/d"}
    mocks = {"charge": [{"times": 2, "error": "later", "error_type": "BusyError"}, {"output": 20}]}
    stages = loop(CHARGE | slow, python("own", lambda number: number + 1), items=[1, 2])

    tested(stages, {"mocks": mocks, "expect": {"result": [21, 21], "that": "length(calls.charge) == 4"}})


def test_vars_the_watermark_and_the_date_are_the_tests_own(tested, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_TIER", "of this machine")
    data = ["{{ var.region }}", "{{ not_null(var.tier, 0) }}", "{{ run.watermark }}", "{{ run.logical_date }}"]
    given = {"vars": {"region": "eu"}, "watermark": 5, "logical_date": "2026-01-31"}

    tested(
        [stage("t", "json_transform", {"data": data})],
        given | {"expect": {"result": ["eu", 0, 5, "2026-01-31T00:00:00Z"], "that": "watermark == 6"}},
        {"expect": {"error": "no Variable 'region'"}},
        watermark={"initial": 0, "next": "{{ run.watermark + 1 }}"},
    )


@pytest.mark.parametrize("in_loop", [False, True])
def test_an_include_is_mocked_whole_or_by_its_stages(tested, in_loop):
    shared = {"stages": [stage("ask", "http_request", {"conn_id": "a"}), transform("t", "body", depends_on=["ask"])]}
    include = stage("inc", "include", {"path": "shared.json", "input": {"n": 1}})
    expect = {"result": [7] if in_loop else 7}

    tested(
        loop(include, items=[1]) if in_loop else [include],
        {"mocks": {"inc": {"output": 7}}, "expect": expect | {"that": "calls.inc[0].input.n == 1"}},
        {"mocks": {"inc__ask": {"output": {"body": 7}}}, "expect": expect},
        files={"shared.json": json.dumps(shared), "shared.test.yaml": "tests: [{name: alone, mocks: {ask: {}}}]"},
    )


@pytest.mark.parametrize(
    ("test", "words"),
    [
        ({"expct": {}}, "line 1: tests[0].expct: Unknown key 'expct'. Did you mean 'expect'?"),
        ({"mocks": {"charg": []}}, "Did you mean 'charge'?"),
        ({"mocks": {"charge": {"outpt": 1}}}, "Did you mean 'output'?"),
        ({"mocks": {"charge": {"when": "recrod.value"}}}, "Did you mean 'record'?"),
        ({"expect": {"that": ["!calls.charge"]}}, "Unknown mocked stage 'charge'"),
        ({"vars": {"a": "b"}}, "reads no Variable 'a'"),
    ],
)
def test_a_mistake_in_a_test_file_is_no_pass(tested, test, words):
    assert words in tested(ORDERS, test, status=2)


def test_differences():
    assert differences([1, 1.0, 0.1, "<any>"], [1.0, 1, 0.1, None], ("result",)) == []
    assert differences({"a": [1, 2], "b": 1}, {"a": [True]}, ("result",)) == [
        "result.a: expected 2 items, got 1",
        "result.a[0]: expected 1, got true",
        "result.a[1]: missing, expected 2",
        "result.b: missing, expected 1",
    ]
    assert differences("x" * 500 + "a", "x" * 500 + "b", ("result",))[0].endswith('xb"')
