import json
import sqlite3
from contextlib import closing

import pytest

from airflow_batch.components.base import Placement
from airflow_batch.components.builtin.sql import Sql
from tests.support.postgres import Postgres
from tests.support.running import loop, run, stage

OUTCOME = {"stats": "{{stages.each.stats}}", "failures": "{{stages.each.failures}}"}


@pytest.fixture(scope="module")
def running_postgres():
    with Postgres() as postgres:
        yield postgres


@pytest.fixture
def postgres(running_postgres, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_DB", running_postgres.connection())
    running_postgres.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return running_postgres


@pytest.fixture
def sqlite(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_DB", json.dumps({"conn_type": "sqlite", "host": str(tmp_path / "shop.db")}))
    with closing(sqlite3.connect(tmp_path / "shop.db", isolation_level=None)) as connection:
        yield connection


def sql(id, query, params=None, **keys):
    return stage(id, "sql", {"conn_id": "db", "query": query, "params": params or {}}, **keys)


@pytest.mark.parametrize(
    ("query", "params", "message"),
    [
        ("SELECT * FROM t WHERE a = '{{input.a}}'", {}, "params"),
        ("SELECT * FROM {{ ds }}", {}, "cannot hold a template"),
        ("SELECT :name, :id", {"nme": 1, "id": 1}, "uses :name, which params does not give. Did you mean 'nme'?"),
        ("SELECT * FROM t WHERE a LIKE '%:a%'", {"a": 1}, "Inside quotes"),
        ("SELECT '{{1,2},{3,4}}'::int[], '{{a},{b}}', '12:30:00', :a::text", {"a": 1, "spare": 2}, ""),
        ("SELECT :a", "{{record.value}}", ""),
    ],
)
def test_problems(query, params, message):
    found = Sql.problems({"conn_id": "db", "query": query, "params": params}, Placement())
    assert [message in text for _, text in found] == [True] * bool(message)


def test_the_example(sqlite, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_SHOP", f"sqlite:///{tmp_path}/shop.db")
    sqlite.execute("CREATE TABLE orders (id, total, country)")
    sqlite.execute("INSERT INTO orders VALUES (1, 100, 'DE'), (2, 99, 'DE'), (3, 100, 'US')")
    assert run({"stages": Sql.example["stages"]}, tmp_path, Sql.example["input"]) == [{"id": 1, "total": 100}]


def test_a_statement_without_rows_leaves_the_value_alone(sqlite, tmp_path):
    sqlite.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, name)")
    insert = sql("insert", "INSERT INTO t (name) VALUES (:name)", "{{record.value}}")
    find = sql("find", "SELECT * FROM t WHERE name = :name", "{{record.value}}", bulk={"size": 5, "results": "@"})
    output = run({"stages": loop(insert, find)}, tmp_path, {"items": [{"name": "a"}, {"name": "b"}]})
    assert output == [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]


@pytest.mark.parametrize("keys", [{}, {"bulk": {"size": 7}}])
def test_sqlite_under_a_parallel_loop_in_several_tasks(sqlite, tmp_path, keys):
    sqlite.execute("CREATE TABLE t (n CHECK (n <> 13))")
    insert = sql("insert", "INSERT INTO t VALUES (:n)", {"n": "{{context.item}}"}, **keys)
    stages = loop(insert, parallel=True, items_per_task=50, max_failed_records=1)
    outcome = run({"stages": stages, "result": OUTCOME}, tmp_path, {"items": list(range(200))}, workers=2)
    assert [(failure["item"], failure["type"]) for failure in outcome["failures"]] == [(13, "SqlConstraintError")]
    assert sqlite.execute("SELECT count(*), count(DISTINCT n) FROM t").fetchall() == [(199, 199)]


def test_ten_bad_rows_among_a_hundred_thousand(postgres, tmp_path):
    postgres.execute("CREATE TABLE t (id int, amount int CHECK (amount >= 0))")
    read = sql(
        "read", "SELECT n AS id, CASE WHEN n % 9973 = 0 THEN -1 ELSE n END AS amount FROM generate_series(1, 100000) n"
    )
    insert = sql("insert", "INSERT INTO t VALUES (:id, :amount)", "{{record.value}}", bulk={"size": 200})
    each = loop(insert, items="{{stages.read.output}}", parallel=True, max_parallel=4, max_failed_records=10)
    outcome = run({"stages": [read, *each], "result": OUTCOME}, tmp_path, workers=2)
    assert postgres.execute("SELECT count(*), count(DISTINCT id) FROM t") == [(99_990, 99_990)]
    assert [failure["item"]["id"] for failure in outcome["failures"]] == list(range(9973, 100_000, 9973))
    assert all("t_amount_check" in failure["message"] for failure in outcome["failures"])
    assert outcome["stats"]["succeeded"] == 99_990


@pytest.mark.parametrize("keys", [{}, {"retry": {"delay": 0, "on": ["ConnectionError"]}}])
def test_groups_that_an_outage_rolled_back_are_sent_again_whole(postgres, tmp_path, keys):
    # The server drops the second and third calls. A sequence counts them, since no rollback undoes it.
    postgres.execute(
        """CREATE TABLE t (id int); CREATE SEQUENCE calls;
        CREATE FUNCTION count_call() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF coalesce(current_setting('test.counted', true), '') = '' THEN
                PERFORM set_config('test.counted', 'yes', true);
                IF nextval('calls') IN (2, 3) THEN PERFORM pg_terminate_backend(pg_backend_pid()); END IF;
            END IF;
            RETURN NEW;
        END $$;
        CREATE TRIGGER count_call BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION count_call()"""
    )
    insert = sql("insert", "INSERT INTO t VALUES (:id)", {"id": "{{context.item}}"}, bulk={"size": 100}, **keys)
    stages = loop(insert, max_failed_records=-1)
    outcome = run({"stages": stages, "result": OUTCOME}, tmp_path, {"items": list(range(400))})
    assert outcome["failures"] == []
    assert postgres.execute("SELECT count(*), (SELECT last_value FROM calls) FROM t") == [(400, 6)]


def test_a_call_that_timed_out_stores_nothing(postgres, tmp_path):
    postgres.execute("CREATE TABLE t (pause float)")
    query = "INSERT INTO t SELECT :pause FROM pg_sleep(:pause)"
    insert = sql("insert", query, {"pause": "{{context.item}}"}, timeout="500ms")
    outcome = run({"stages": loop(insert, max_failed_records=1), "result": OUTCOME}, tmp_path, {"items": [0.6, 0.2]})
    assert [failure["item"] for failure in outcome["failures"]] == [0.6]
    assert postgres.execute("SELECT * FROM t") == [(0.2,)]
