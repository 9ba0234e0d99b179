import json
import sqlite3
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from airflow_batch.components.base import UNCHANGED
from airflow_batch.services.sql import errors
from tests.services.direct import Collected, default_retry
from tests.support.databases import ON_POSTGRES, on

INSERT = "INSERT INTO t (id, name) VALUES (:id, :name)"


@pytest.fixture(autouse=True)
def table(request):
    if "db" in request.fixturenames:
        request.getfixturevalue("db")("CREATE TABLE t (id bigint PRIMARY KEY, name text NOT NULL)")


def people(*ids):
    return [{"id": number, "name": f"n{number}"} for number in ids]


def test_rows_and_statements_without_them(db):
    assert db("SELECT * FROM t") == []
    assert db(INSERT, id=1, name="n1", unused=0) is UNCHANGED
    assert db(f"{INSERT} RETURNING *;", id=2, name="n2") == people(2)
    assert db("-- all\nWITH c AS (SELECT * FROM t) SELECT * FROM c ORDER BY id; -- of them") == people(1, 2)


def test_any_text_survives_as_a_value_and_as_a_literal(db):
    @settings(derandomize=True, max_examples=25, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.sampled_from([*"':\\\"%?$; \né", ":a", "::", "--", "/*", "%s", "%(a)s", "$$"])).map("".join))
    def check(text):
        literal = (text.replace("\\", "\\\\") if db.is_mysql else text).replace("'", "''")
        query = f"SELECT '{literal}' AS \":b\", :a AS bound /* it's :c */ WHERE '{literal}' IN :list -- :d"
        if db.driver == "mysql-connector-python" and "%(a)s" in text:
            with pytest.raises(errors.SqlError, match="Give it as a parameter"):
                db(query, a=text, list=[])
        else:
            assert db(query, a=text, list=["x", text]) == [{":b": text, "bound": text}]

    check()


def test_lists_and_objects(db):
    db.stage(INSERT, bulk=True)([*people(1, 2), {"id": 3, "name": {"a": [1]}}, {"id": 4, "name": ["b"]}])
    assert db("SELECT name FROM t WHERE id IN :ids ORDER BY id", ids=[3, 4]) == [
        {"name": '{"a":[1]}'},
        {"name": '["b"]'},
    ]
    assert db("SELECT id FROM t WHERE name in ( :names )", names=[]) == []
    assert db("SELECT id FROM t WHERE id NOT IN(:a) AND id IN (:b, :c)", a=1, b=1, c=2) == [{"id": 2}]
    db.stage("DELETE FROM t WHERE id IN :ids", bulk=True)([{"ids": [1, 2]}, {"ids": [4]}])
    assert db.ids() == [3]


@ON_POSTGRES
def test_casts_arrays_and_types(db):
    query = """SELECT :n::int + 1 AS n, :list::jsonb AS json, CAST(:list AS text[]) AS texts,
        2.5 = ANY(:numbers) AS found, 1.10 AS money, date '2026-01-02' AS day, 'hi'::bytea AS bytes"""
    assert db(query, n="1", list=['a"b', None], numbers=[1, 2.5]) == [
        {"n": 2, "json": ['a"b', None], "texts": ['a"b', None], "found": True}
        | {"money": 1.1, "day": "2026-01-02", "bytes": "aGk="}
    ]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT :name, :nam", "uses :nam, which params does not give"),
        ("SELECT id, name, id FROM t", "more than one column named 'id'"),
        ("SELECT * FROM nowhere WHERE a = :name", "nowhere"),
        ("DELETE FROM t; DELETE FROM t", "more than one statement"),
        ("INSERT INTO t VALUES (:huge, :name)", "too large|[Oo]ut of range"),
    ],
)
def test_errors_are_plain(db, query, message):
    with pytest.raises(errors.SqlError, match=message) as caught:
        db(query, name="private", huge=2**70)
    assert not isinstance(caught.value, ConnectionError)
    assert not any(noise in str(caught.value) for noise in ("sqlalche.me", "[SQL", "private", "\n"))


@pytest.mark.parametrize("query", [INSERT, f"{INSERT} RETURNING id", f"WITH c AS (SELECT 1) {INSERT}"])
def test_a_group_is_one_transaction(db, query, caplog):
    if db.is_mysql and query.startswith("WITH"):
        pytest.skip("MariaDB has no WITH before INSERT")
    insert = db.stage(query, bulk=True)
    insert(people(1))
    with pytest.raises(errors.SqlConstraintError):
        insert(people(2, 3, 1, 4))
    insert(people(5))
    assert db.ids() == [1, 5]
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []


@on("sqlite", "psycopg", "psycopg2")
def test_a_group_has_one_row_for_each_record(db):
    assert db.stage(f"{INSERT} ON CONFLICT DO NOTHING RETURNING id", bulk=True)(people(1, 1, 2)) == [
        {"id": 1},
        None,
        {"id": 2},
    ]
    with pytest.raises(errors.SqlError, match="one row for a record"):
        db.stage("SELECT * FROM t", bulk=True)([{}])


def test_parallel_calls(db):
    insert = db.stage(INSERT, concurrency=8)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda person: insert(**person), people(*range(100))))
    assert db.ids() == list(range(100))


@on("sqlite", "psycopg", "psycopg2")
def test_rows_arrive_before_the_query_has_ended(db):
    class Enough(Exception):
        pass

    class Impatient(Collected):
        def extend(self, rows):
            raise Enough(rows[0])

    endless = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c) SELECT n FROM c"
    with pytest.raises(Enough, match="'n': 1"):
        db.stage(endless, new_list=Impatient, timeout=5)()


def test_a_call_that_runs_out_of_time_is_stopped(db):
    endless = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n <> :stop) SELECT max(n) FROM c"
    if db.is_mysql:
        endless = "SELECT :stop + sleep(IF(:stop, 0, 60))"
    insert = db.stage(f"INSERT INTO t VALUES (({endless}), 'late')", timeout=0.3)
    with pytest.raises(TimeoutError, match="rolled back"):
        insert(stop=0)
    insert(stop=3)
    assert db.ids() == [3]


def test_a_call_that_ends_late_is_not_committed(db):
    class Slow(Collected):
        def extend(self, rows):
            time.sleep(0.25)

    with pytest.raises(TimeoutError):
        db.stage(f"{INSERT} RETURNING id", new_list=Slow, timeout=0.2)(id=1, name="late")
    assert db.ids() == []


@ON_POSTGRES
def test_an_outage_and_what_follows(db, postgres):
    insert = db.stage(INSERT)
    insert(id=1, name="")
    with pytest.raises(ConnectionError, match="was lost") as lost:
        db("INSERT INTO t SELECT 9, pg_terminate_backend(pg_backend_pid())")
    assert (lost.value.repeatable, lost.value.unreachable) == (True, False)
    postgres.stop()
    try:
        with pytest.raises(ConnectionError, match="Cannot connect to 'test'") as refused:
            insert(id=2, name="")
        assert (refused.value.repeatable, refused.value.unreachable) == (True, True)
    finally:
        postgres.start()
    insert(id=3, name="")
    assert db.ids() == [1, 3]


@on("psycopg")
def test_a_wrong_password_is_not_shown(db, postgres, connect):
    connect(postgres.connection(password=(password := "not-" + "the-password")))
    with pytest.raises(ConnectionError, match="authentication failed") as caught:
        db("SELECT 1")
    assert password not in "".join(traceback.format_exception(caught.value))


@on("psycopg")
def test_a_connections_extras_count(db, postgres, connect, tmp_path):
    connect(postgres.connection(extra={"sslmode": "require"}))
    with pytest.raises(ConnectionError, match="SSL was required"):
        db("SELECT 1")
    connect(postgres.connection(extra={"sqlalchemy_query": {"application_name": "mine"}, "cursor": "dictcursor"}))
    assert db("SHOW application_name") == [{"application_name": "mine"}]
    with closing(sqlite3.connect(tmp_path / "test.db")) as file:
        file.execute("CREATE TABLE t (id, name)")
    connect(json.dumps({"conn_type": "sqlite", "host": str(tmp_path / "test.db"), "extra": {"mode": "ro"}}))
    with pytest.raises(errors.SqlUnavailableError, match="readonly"):
        db(INSERT, id=1, name="")


@ON_POSTGRES
def test_a_value_that_json_cannot_hold_is_placed(db):
    with pytest.raises(errors.SqlError, match="NaN, which is in the column 'ratio'"):
        db("SELECT 'NaN'::float AS ratio")


@ON_POSTGRES
def test_the_loser_of_a_deadlock_is_tried_again(db, postgres, connect):
    connect(postgres.connection(extra={"options": "-c deadlock_timeout=50ms"}))
    lock = db.stage("SELECT pg_advisory_xact_lock(:id), pg_sleep(0.2)", bulk=True, concurrency=2)
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(lock, group) for group in (people(1, 2), people(2, 1))]
    [error] = filter(None, (call.exception() for call in calls))
    assert isinstance(error, errors.SqlConflictError)
    assert [default_retry(error, attempts) is None for attempts in (1, 5)] == [False, True]


@ON_POSTGRES
def test_a_commit_whose_answer_is_lost_is_not_repeatable(db):
    db("""CREATE FUNCTION die() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM pg_terminate_backend(pg_backend_pid()); RETURN NEW; END $$""")
    db("CREATE CONSTRAINT TRIGGER die AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION die()")
    with pytest.raises(ConnectionError, match="may have taken effect") as caught:
        db(INSERT, id=1, name="")
    assert not caught.value.repeatable


@on("sqlite")
def test_a_commit_that_a_reader_blocks_is_rolled_back(db, tmp_path):
    insert = db.stage(INSERT, timeout=0.3)
    with closing(sqlite3.connect(tmp_path / "test.db", isolation_level=None)) as reader:
        reader.executescript("BEGIN; SELECT * FROM t;")
        with pytest.raises(errors.SqlError) as caught:
            insert(id=1, name="")
    insert(id=2, name="")
    assert (caught.value.repeatable, db.ids()) == (True, [2])


@pytest.mark.parametrize("change", [":name", "'100%'", "coalesce(:name, '%')"])
def test_a_groups_upsert_is_that_of_its_rows_one_by_one(db, change):
    query = (
        f"{INSERT} {'ON DUPLICATE KEY UPDATE' if db.is_mysql else 'ON CONFLICT (id) DO UPDATE SET'} name = {change};"
    )
    db("CREATE TABLE u (id bigint PRIMARY KEY, name text)")
    together, alone = db.stage(query, bulk=True), db.stage(query.replace("INTO t", "INTO u"))
    random = Random(1)
    names = ["", "a", "NULL", '"{,}\\', "%s\n", "é\x01", ["x"], *([5, 2.5] if change == ":name" else [])]
    for _ in range(15):
        together(group := [{"id": random.randrange(20), "name": random.choice(names)} for _ in range(3)])
        for params in group:
            alone(**params)
    assert db.rows() == db.rows("SELECT * FROM u ORDER BY 1")


@ON_POSTGRES
def test_a_group_is_one_insert_that_keeps_types_and_digits(db):
    db("""CREATE TABLE u (id int, day date, price numeric(16, 2), code char(3), tags text[], doc jsonb, ok boolean,
        note text, command text DEFAULT current_query())""")
    query = """INSERT INTO u (id, day, price, code, tags, doc, ok, note)
        VALUES (:id, :day, :price, :code, :tags::text[], :doc, :ok, '5%')"""
    row = {"id": 1, "day": "2026-01-31", "price": 12345678901234.56, "code": "abc", "tags": ["a b"], "doc": {"a": 1}}
    db.stage(query, bulk=True)([row | {"ok": True}, dict.fromkeys([*row, "ok"])])
    db(query, **row, ok=True)
    first, nulls, single = db("SELECT * FROM u")
    assert ["unnest" in each.pop("command") for each in (first, nulls, single)] == [True, True, False]
    assert first == single == row | {"ok": True, "note": "5%"}
    assert set(nulls.values()) == {None, "5%"}


@on("psycopg")
def test_a_group_cuts_no_text_to_fit_a_domain(db):
    db("CREATE DOMAIN code AS varchar(3)")
    db("CREATE TABLE u (code code)")
    with pytest.raises(errors.SqlValueError, match="too long"):
        db.stage("INSERT INTO u VALUES (:code)", bulk=True)([{"code": "abc"}, {"code": "abcd"}])


@on("psycopg")
@pytest.mark.parametrize("driver_is_known", [True, False])
def test_each_new_connection_logs_in_through_the_hook(db, postgres, connect, monkeypatch, driver_is_known):
    tokens = []

    def get_iam_token(hook, connection):
        tokens.append(postgres.password)
        return connection.login, postgres.password, connection.port

    monkeypatch.setattr("airflow.providers.postgres.hooks.postgres.PostgresHook.get_iam_token", get_iam_token)
    if not driver_is_known:
        monkeypatch.setattr("airflow_batch.services.sql.engines._SCHEMES", {})
    connect(postgres.connection(password=None, extra={"iam": True}))
    session = db.stage("SELECT pg_backend_pid() AS id")
    [first], issued = session(), len(tokens)
    postgres.execute(f"SELECT pg_terminate_backend({first['id']}, 60000)")
    assert session() != [first]
    assert len(tokens) == issued + 1
