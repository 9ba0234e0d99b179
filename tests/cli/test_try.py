import json
import sqlite3

import pytest
from typer.testing import CliRunner

from airflow_batch.cli.commands import application
from airflow_batch.cli.times import schedule_at
from airflow_batch.components.registry import component_names
from tests.support.brokers import RedisQueue
from tests.support.http_server import HttpServer
from tests.support.postgres import Postgres
from tests.support.redis import redis_server
from tests.support.running import CommandLine, lay_out, loop, python, run, stage, transform

ROWS = "id,total\n" + "".join(f"{number},{number * 10}\n" for number in range(1, 31))
READ = stage("read", "read_file", {"path": "rows.csv", "columns": {"id": "integer", "total": "integer"}})
ALL = "{{ stages.read.output }}"


@pytest.fixture
def tried(tmp_path, monkeypatch):
    monkeypatch.setattr("airflow_batch.cli.testing.commands._set_up_process", lambda: None)

    def tried(stages, *options, files=None, status=0, **keys):
        path = lay_out({"stages": stages, **keys}, tmp_path, {"rows.csv": ROWS, **(files or {})}).path
        done = CliRunner().invoke(application(), ["try", str(path), "--work-dir", str(tmp_path / "work"), *options])
        assert done.exit_code == status, (done.output, done.exception)
        return [" ".join(line.split()) for line in done.stdout.splitlines()]

    return tried


def post(id, body="{{ record.value }}", **keys):
    return stage(id, "http_request", {"conn_id": "absent", "url": f"/{id}", "body": body}, **keys)


def test_each_record_is_shown_on_its_way(tried):
    stages = loop(
        stage("large", "filter", {"condition": "item.total > 10"}),
        transform("share", "total / (id - 3)", into="share"),
        post("send", "{{ record.value.share }}"),
        items=ALL,
        max_failed_records=1,
    )

    assert tried([READ, *stages], "--limit", "4")[4:] == [
        "each (foreach) 4 records: 1 filtered, 2 succeeded, 1 failed",
        '#0 {"id": 1, "total": 10}',
        "large filtered out",
        '#1 {"id": 2, "total": 20}',
        "large passed",
        "share -20.0",
        'send would send {"url": "/send", "conn_id": "absent", "body": -20.0}',
        '#2 {"id": 3, "total": 30}',
        "large passed",
        "share failed InvalidValueError: 30 / 0 is a division by zero.",
        '#3 {"id": 4, "total": 40}',
        "large passed",
        "share 40.0",
        'send would send {..., "body": 40.0}',
        "",
        "result unknown needs the output of send",
        "Nothing was changed. Calls withheld: 2 of send.",
    ]


def test_it_stops_where_an_output_is_needed_and_a_mock_takes_it_further(tried):
    stages = [
        *loop(
            post("charge", into="charge"),
            transform("twice", "n * 2", into="twice"),
            post("mail", "{{ record.value.charge.body.id }}"),
            items=[{"n": 1}],
        ),
        transform("count", "length(@)", depends_on=["each"]),
    ]
    test = {"tests": [{"name": "it is paid", "mocks": {"charge": {"output": {"body": {"id": "c1"}}}}}]}

    without, mocked = tried(stages), tried(stages, "--test", "paid", files={"test.test.json": json.dumps(test)})

    assert without[3:6] == [
        "twice 2",
        "mail stopped needs the output of charge",
        "count (json_transform) stopped needs the output of charge",
    ]
    assert without[-1].startswith("To go further, mock charge")
    assert 'mail would send {"url": "/mail", "conn_id": "absent", "body": "c1"}' in mocked


def test_nested_loops_and_bulk_groups(tried):
    inner = loop(post("line", "{{ records }}", bulk={"size": 2}), id="lines", items="{{ record.value }}")
    stages = [*loop(inner[0], items=[[1, 2, 3, 4], [5], [6], [7]]), inner[1], transform("n", "@", depends_on=["each"])]

    shown = tried(stages, "--limit", "3")

    assert shown[0] == "each (foreach) 3 of 4 records: 3 succeeded"
    assert [line.partition('"body": ')[2] for line in shown if "would send" in line] == [
        "[1, 2]}",
        "[3]}",
        "[5]}",
        "[6]}",
    ]
    assert "result [[1, 2, 3], [5], [6]]" in shown


def test_a_run_that_would_fail_is_told_and_all_records_are_still_shown(tried):
    shown = tried(loop(transform("t", "1 / @"), items=[0, 1]), status=1)

    assert {"t 1.0", "A run would stop here: 1 failed, and this loop allows 0.", "A run would fail."} <= set(shown)


def test_a_record_that_fails_before_any_stage_is_shown(tried):
    shown = tried(loop(transform("t", "id"), items=[{"id": 1}, {"id": None}], key="id"), status=1)

    assert shown[0] == "each (foreach) 2 records: 1 succeeded, 1 failed"
    assert any(line.startswith("#1 failed") and "key" in line for line in shown)


def test_a_blocked_record_counts_as_failed(tried):
    stages = transform("t", "1 / n"), post("dead", accept="only_failures")
    config = {"parallel": True, "ordered_by": "k", "max_failed_records": 2}

    shown = tried(loop(*stages, items=[{"k": 1, "n": 0}, {"k": 1, "n": 1}, {"k": 2, "n": 1}], **config))

    assert shown[0] == "each (foreach) 3 records: 2 failed, 1 succeeded"
    assert any(line.startswith("failed Record 0 has the same ordered_by") for line in shown)


def test_sources_are_read_no_further_than_the_sample(tried):
    def endless():
        yield from range(10**12)

    forever = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"
    with HttpServer() as server:
        server.routes["/"] = lambda request: {"items": [1, 2], "next": {"page": len(server.seen)}}
        stages = [
            stage("api", "http_request", {"url": server.url, "paginate": {"items": "body.items", "next": "body.next"}}),
            stage("query", "sql", {"sqlite": "none.db", "query": forever}),
            python("own", endless, effects=False),
            stage("file", "read_file", {"path": "*.jsonl"}),
        ]
        shown = tried(stages, "--limit", "3", files={"a.jsonl": "1\n2\n", "b.jsonl": "3\n4\nbroken\n"})

    assert (sum(line.endswith("the first 3 items") for line in shown), len(server.seen)) == (4, 2)


def test_the_real_watermark_is_read(tried, tmp_path):
    stages, keys = [stage("t", "json_transform", {"data": "{{ run.watermark + 1 }}"})], {}
    keys["watermark"] = {"initial": 0, "next": "{{ stages.t.output }}"}
    run({"stages": stages, **keys}, tmp_path)

    assert [tried(stages, **keys)[-2] for _ in range(2)] == ["watermark is 1, and its `next` for this sample is 2"] * 2


@pytest.mark.parametrize(
    ("schedule", "date", "interval"),
    [
        (None, "2026-03-29", ("2026-03-28T23:00:00Z", "2026-03-28T23:00:00Z")),
        ("@daily", "2026-03-29", ("2026-03-28T23:00:00Z", "2026-03-29T22:00:00Z")),
        ("@quarterly", "2026-01-01", ("2025-12-31T23:00:00Z", "2026-03-31T22:00:00Z")),
        ({"every": "15m"}, "2026-03-29T06:00Z", ("2026-03-29T06:00:00Z", "2026-03-29T06:15:00Z")),
    ],
)
def test_a_logical_date_starts_the_interval(tmp_path, schedule, date, interval):
    pipeline = lay_out({"stages": [transform("t", "@")], "schedule": schedule, "timezone": "Europe/Berlin"}, tmp_path)

    found = schedule_at(date, pipeline)

    assert (found.logical_date, found.data_interval_start, found.data_interval_end) == (interval[0], *interval)


def test_run_takes_a_logical_date_and_keeps_it(tmp_path):
    lay_out(
        {"stages": [stage("t", "json_transform", {"data": "{{ run.data_interval_end }}"})], "schedule": "@daily"},
        tmp_path,
    )
    command, arguments = CommandLine(tmp_path), ("run", "test.pipeline.json", "--run-id", "a", "--logical-date")

    assert command(*arguments, "2026-01-31")[0] == '"2026-02-01T00:00:00Z"\n'
    assert "another logical date" in command(*arguments, "2026-02-01", status=2)[1]


BASH = "airflow.providers.standard.operators.bash:BashOperator"
HANDLER = """from pathlib import Path
def touch(record):
    Path(__file__).with_name("touched").write_text("x")
def pure(record):
    return record
"""


def remembering(items):
    config = {"key": "id", "remember": {"removals": True, "max_removed_percent": 100}}
    return loop(stage("note", "logger", {"message": "{{ record.change }}"}), id="new", items=items, **config)


def every_component(url):
    """Stages of each component, outside a loop and in one, that would all leave a trace if they could."""
    insert = {"query": "INSERT INTO rows VALUES (:id)", "params": {"id": "{{ context.item.id }}"}}
    in_loop = [
        stage("valid", "schema_validate", {"schema": {"type": "object"}}),
        stage("say", "logger", {"message": "{{ input.token }}"}),
        stage("count", "variable_set", {"name": "n", "value": "{{ context.n + 1 }}"}),
        stage("pure", "python", {"callable": "own:pure"}, effects=False),
        stage("touch", "python", {"callable": "own:touch"}, into="touched"),
        stage("get", "http_request", {"url": f"{url}/get"}, into="got"),
        stage("delete", "http_request", {"url": f"{url}/a", "method": "DELETE", "body": "{{ input.token }}"}, into="x"),
        stage("insert", "sql", {"sqlite": "shop.db", **insert}),
        stage("write", "write_file", {"path": "out/{{ context.index }}.json", "data": 1}, into="written"),
        stage("shared", "include", {"path": "shared.json"}),
    ]
    return [
        READ,
        *loop(*in_loop, items=ALL, variables={"n": 0}),
        *loop(stage("bulk", "sql", {"conn_id": "pg", **insert}, bulk={"size": 5}), id="load", items=ALL),
        stage("select", "sql", {"sqlite": "shop.db", "query": "SELECT * FROM rows"}),
        stage("missing", "sql", {"sqlite": "new/missing.db", "query": "SELECT 1"}),
        stage("rows", "sql", {"conn_id": "pg", "query": "SELECT * FROM generate_series(1, 100000)"}),
        stage("purge", "sql", {"conn_id": "pg", "query": "WITH gone AS (DELETE FROM rows RETURNING id) TABLE gone"}),
        stage("download", "http_request", {"url": f"{url}/get", "save_to": "saved.json"}),
        stage("list", "list_files", {"path": "*.csv"}),
        stage("save", "write_file", {"path": "rows.csv", "data": ALL}, effects=False),
        stage("move", "move_file", {"from": "rows.csv", "to": "done/"}),
        stage("few", "filter", {"items": ALL, "condition": "index < 2"}),
        stage("sum", "aggregate", {"items": ALL, "metrics": {"total": "sum(total)"}}),
        stage("sort", "sort", {"items": ALL, "by": [{"desc": "total"}]}),
        stage("distinct", "distinct", {"items": ALL, "key": "id"}),
        stage("join", "join", {"left": ALL, "right": ALL, "on": "id", "as": "same"}),
        stage("split", "write_file", {"path": "by/{{ item.id }}.csv", "data": ALL}),
        stage("table", "write_table", {"conn_id": "pg", "table": "rows", "mode": "replace", "data": ALL}),
        stage("local", "write_table", {"sqlite": "shop.db", "table": "more", "data": ALL}),
        stage("bash", "operator", {"class": BASH, "args": {"bash_command": "touch touched", "cwd": "."}}),
        stage("take", "read_queue", {"queue": "redis://orders", "conn_id": "broker"}),
        stage("inbox", "read_file", {"path": "rows.csv", "archive": "done"}),
        stage("ask", "approval", {"subject": "May it go on?"}),
        *remembering(ALL),
        transform("last", "`1`"),
    ]


def test_it_leaves_every_server_database_file_and_the_work_store_as_they_were(tmp_path):
    def snapshot():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    with HttpServer() as server, Postgres() as postgres, redis_server() as broker:
        server.routes["/get"] = lambda request: {}
        (stream := RedisQueue(broker).client).xadd("orders", {"data": "1"})
        postgres.execute("CREATE TABLE rows AS SELECT 0 AS id")
        sqlite3.connect(tmp_path / "shop.db").execute("CREATE TABLE rows (id)").connection.close()
        files = {"rows.csv": ROWS, "own.py": HANDLER, "shared.json": json.dumps({"stages": [post("in", 1)]})}
        keys = {"input": {"properties": {"token": {"writeOnly": True}}}, "watermark": {"initial": 0, "next": 2}}
        command, stages = CommandLine(tmp_path), every_component(server.url)
        command.environment |= {"AIRFLOW_CONN_PG": postgres.connection(), "AIRFLOW_CONN_BROKER": broker}
        lay_out(
            {"stages": remembering([{"id": 1, "total": 10}, {"id": 9}]), "watermark": {"initial": 0, "next": 1}},
            tmp_path,
            files,
        )
        command("run", "test.pipeline.json")
        lay_out({"stages": stages, **keys}, tmp_path)
        before = snapshot()

        out, err = command("try", "test.pipeline.json", "--limit", "2", "--set", "token=hunter2-hunter2")

        assert (snapshot(), stream.xinfo_groups("orders")) == (before, [])
        assert [seen.method for seen in server.seen] == ["GET", "GET"]
        assert postgres.execute("SELECT * FROM rows") == [(0,)]
    assert "new (foreach)  2 records: 1 succeeded, 1 done by an earlier run" in out
    assert {each["component"] for each in stages} == set(component_names()), "Add the new component above."
    assert "2 of touch, 2 of delete, 2 of insert, 2 of write, 2 of shared__in, 1 of bulk" in out
    assert ("stopped" in out, "hunter2" in out + err, "watermark  is 1," in out) == (False, False, True)


def test_a_record_that_a_budget_stops_is_not_called_filtered(tried):
    ask = stage("ask", "python", {"callable": "json:dumps"}, effects=False, budget=1)

    assert "ask stopped the budget is spent" in tried([READ, *loop(ask, items=ALL)], "--limit", "2", status=1)
