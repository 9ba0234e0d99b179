from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from decimal import Decimal

import pytest

from airflow_batch.columns import Column
from airflow_batch.errors import BatchError
from airflow_batch.services.sql import errors
from tests.services.direct import Collected
from tests.support.databases import ON_MYSQL, on, slow
from tests.support.mariadb import MariaDB
from tests.support.running import loop, run, stage


@on("mysqlclient")
def test_the_hooks_own_login_is_used(db, mariadb, connect):
    connect(mariadb.connection(extra={"cursor": "DictCursor"}))
    assert db("SELECT 1 AS one") == [{"one": 1}]
    connect(mariadb.connection(extra={"ssl_mode": "VERIFY_IDENTITY", "ssl": {"cipher": "AES256-SHA"}}))
    with pytest.raises(errors.SqlUnavailableError, match=r"SSL|TLS"):
        db("SELECT 1")


@ON_MYSQL
def test_a_bulk_upsert_is_one_statement_and_keeps_its_percent_signs(db):
    db("CREATE TABLE t (id int PRIMARY KEY, name text, month text)")
    query = """INSERT INTO t (id, name) VALUES (:id, :name)
        ON DUPLICATE KEY UPDATE name = :name, month = date_format('2026-01-31', '%Y-%m')"""
    count = db.stage("SHOW GLOBAL STATUS LIKE 'Com_insert'")
    before = int(count()[0]["Value"])
    db.stage(query, bulk=True)([{"id": 1, "name": "a"}, {"id": 2, "name": "b"}, {"id": 1, "name": "c"}])
    assert db.rows() == [(1, "c", "2026-01"), (2, "b", None)]
    assert int(count()[0]["Value"]) == before + 1
    assert db("SELECT date_format(:at, '%i:%s') AS a", at="2026-01-31 09:30:05") == [{"a": "30:05"}]


@ON_MYSQL
@pytest.mark.parametrize("table", ["kept", "audited"])
def test_what_was_not_rolled_back_is_not_sent_again(db, tmp_path, table):
    db("CREATE TABLE kept (id int CHECK (id > 0)) ENGINE = MyISAM")
    db("CREATE TABLE audited (id int CHECK (id > 0))")
    db("CREATE TRIGGER audit AFTER INSERT ON audited FOR EACH ROW INSERT INTO kept VALUES (NEW.id)")
    config = {"conn_id": "test", "query": f"INSERT INTO {table} VALUES (:id)", "params": {"id": "{{context.item}}"}}
    stages = loop(stage("insert", "sql", config, bulk={"size": 4}), max_failed_records=-1)
    failures = run({"stages": stages, "result": "{{stages.each.failures}}"}, tmp_path, {"items": [1, 2, 3, -1, 5]})
    assert db.rows("SELECT * FROM kept") == [(1,), (2,), (3,), (5,)]
    assert ["cannot undo" in failure["message"] for failure in failures] == [True] * 4


@ON_MYSQL
def test_errors_have_their_classes(db, mariadb):
    db("CREATE TABLE t (id int PRIMARY KEY CHECK (id > 0))")
    with pytest.raises(errors.SqlConstraintError) as caught:
        db("INSERT INTO t VALUES (-1)")
    assert not caught.value.partly_applied
    with closing(mariadb.connect()) as other:
        other.cursor().execute("INSERT INTO t VALUES (1)")
        with pytest.raises(errors.SqlTimeoutError) as caught:
            db("SET STATEMENT innodb_lock_wait_timeout = 0 FOR INSERT INTO t VALUES (1)")
        assert caught.value.repeatable
    mariadb.administer("SET GLOBAL read_only = 1")
    try:
        with pytest.raises(errors.SqlUnavailableError, match="read-only") as caught:
            db("INSERT INTO t VALUES (1)")
        assert caught.value.repeatable
    finally:
        mariadb.administer("SET GLOBAL read_only = 0")
    with pytest.raises(errors.SqlUnavailableError, match="killed"):
        db("KILL connection_id()")


@ON_MYSQL
def test_the_loser_of_a_deadlock_may_be_tried_again(db):
    db("CREATE TABLE t (id int PRIMARY KEY, n int)")
    db("INSERT INTO t VALUES (1, 0), (2, 0)")
    update = db.stage("UPDATE t SET n = n + 1 + sleep(0.3) WHERE id = :id", bulk=True, concurrency=2)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(update, [[{"id": 0}]] * 2))
        calls = [pool.submit(update, [{"id": id} for id in ids]) for ids in ((1, 2), (2, 1))]
    [error] = filter(None, (call.exception() for call in calls))
    assert (type(error), error.repeatable, db.rows()) == (errors.SqlConflictError, True, [(1, 1), (2, 1)])


@ON_MYSQL
def test_types(db):
    class Typed(Collected):
        def finish(self, columns=None):
            return list(self), columns

    db("CREATE TABLE t (clock time(2), length time, bits bit(12), doc json, price decimal(30, 10), tags set('a', 'b'))")
    price = Decimal("12345678901234567890.0123456789")
    db("INSERT INTO t VALUES ('09:30:00.25', '-25:00:01', 300, :doc, :price, 'a,b')", doc={"a": [1]}, price=price)
    [row], columns = db.stage("SELECT * FROM t", new_list=Typed)()
    assert list(row.values()) == ["09:30:00.250000", "-25:00:01", 300, {"a": [1]}, price, "a,b"]
    assert [column.type for column in columns.values()] == ["time", "string", "integer", "json", "decimal", "string"]
    assert columns["price"] == (Column("decimal", 30, 10) if db.driver == "mysqlclient" else Column("decimal"))


@ON_MYSQL
@pytest.mark.parametrize("bulk", [False, True])
def test_a_time_with_a_zone_is_converted_only_for_a_column_of_times(db, bulk):
    db("CREATE TABLE t (`wall` datetime(6), instant timestamp(6) NULL, note text)")
    insert = db.stage("INSERT INTO t (`wall`, instant, note) VALUES (:at, :at, :at)", bulk=bulk)
    times = ["2026-01-31T09:30:00.25Z", "2026-01-31T12:00:00+02:00", "2026-01-31 15:00:00"]
    for params in [[{"at": at} for at in times]] if bulk else [{"at": at} for at in times]:
        insert(params) if bulk else insert(**params)
    assert db.rows() == [  # The server's zone is +03:00.
        ("2026-01-31T09:30:00.250000", "2026-01-31T12:30:00.250000+03:00", times[0]),
        ("2026-01-31T10:00:00", "2026-01-31T13:00:00+03:00", times[1]),
        ("2026-01-31T15:00:00", "2026-01-31T15:00:00+03:00", times[2]),
    ]
    for condition in ("wall = :at", ":at = t.wall", "t.instant BETWEEN :at AND :at", "wall IN :at", "note = :at"):
        assert db(f"SELECT note FROM t WHERE {condition}", at=times[1]) == [{"note": times[1]}]


@ON_MYSQL
def test_rows_arrive_before_the_query_has_ended(db):
    class Enough(Exception):
        pass

    class Impatient(Collected):
        def extend(self, rows):
            raise Enough(rows[0]["seq"])

    # A driver that buffers would meet the error in the last row first.
    query = "SELECT seq, repeat('x', 50), exp(IF(seq = 3000, 1000, 0)) FROM seq_1_to_3000"
    with pytest.raises(Enough, match="1"):
        db.stage(query, new_list=Impatient)()


@on("mysqlclient")
@pytest.mark.parametrize("extra", [{"ssl_mode": "REQUIRED"}, {"ssl": {"cipher": "AES256-SHA"}}])
def test_a_server_without_tls_is_refused_if_the_connection_asks_for_it(db, mariadb, connect, extra):
    connect(mariadb.connection(extra=extra))
    with pytest.raises(BatchError, match="TLS"):
        db("CREATE TABLE t (id int)")
    assert mariadb.execute("SHOW TABLES") == []


@ON_MYSQL
def test_a_date_that_does_not_exist_is_read_as_its_text(db, mariadb):
    mariadb.execute("CREATE TABLE t (day date, at datetime)")
    mariadb.execute("INSERT INTO t VALUES ('0000-00-00', '0000-00-00'), ('2026-03-00', '2026-00-01 09:30:00')")
    assert db.rows() == [(None, None), ("2026-03-00", "2026-00-01T09:30:00")]


@pytest.mark.slow
@on("mysqlclient")
def test_a_timestamp_is_copied_as_its_instant_to_a_server_in_another_zone_with_tls(db, mariadb, connect, write, caplog):
    table = "CREATE TABLE t (id int PRIMARY KEY, at timestamp(6) NULL, loaded datetime DEFAULT now())"
    # Around both changes of Berlin's clocks in 2026. The last but one is the second 02:30 of that night.
    seconds = [86_400, 1774745999, 1774746000, 1792886399, 1792888200, 1792891800, 1792893600]
    mariadb.execute(table)
    mariadb.execute(f"INSERT INTO t (id, at) VALUES {', '.join(f'({n}, from_unixtime({n}.5))' for n in seconds)}")
    rows = db("SELECT id, at FROM t ORDER BY id")
    assert rows[0]["at"] == "1970-01-02T03:00:00.500000+03:00"
    with MariaDB(zone="Europe/Berlin", tls=True) as berlin:
        berlin.execute(table)
        connect(berlin.connection(extra={"ssl_mode": "REQUIRED"}))
        write(rows[:5], key="id")
        assert berlin.execute("SELECT max(timestampdiff(MINUTE, loaded, now())) < 30 FROM t") == [(1,)]
        write([*rows, {"id": 1782856800, "at": "2026-07-01T00:00:00.5"}], key="id")
        assert berlin.execute("SELECT DISTINCT unix_timestamp(at) - id FROM t") == [(0.5,)]
        shifts = {row["id"]: datetime.fromisoformat(row["at"]).timestamp() - row["id"] for row in db("SELECT * FROM t")}
    assert {id: shift for id, shift in shifts.items() if shift != 0.5} == {1792891800: -3599.5}
    assert "an hour that the session's time zone repeats" in caplog.text


@on(*slow("mysqlclient"))
def test_widening_keeps_what_the_user_has_added_to_a_column(db, write):
    write([{"id": 1, "price": 20}], key="id")
    db("ALTER TABLE t ALTER price SET DEFAULT 7")
    write([{"id": 2, "price": 19.99}], key="id")
    write([{"id": 3}], key="id")
    assert db.rows() == [(1, 20), (2, 19.99), (3, 7)]
