import os
import signal
from decimal import Decimal
from itertools import count

import pytest
from sqlalchemy import Engine, event

from airflow_batch.errors import BatchError
from airflow_batch.lists import arrays
from airflow_batch.lists.batches import ColumnBatch
from airflow_batch.services.sql.dialects import Dialect
from airflow_batch.services.sql.tables.load import Load
from airflow_batch.services.sql.tables.sender import Sender
from tests.support.databases import ON_EACH_DATABASE, ON_MYSQL, ON_POSTGRES, on
from tests.support.running import loop, python, redrive, run, stage


def ids(*numbers):
    return [{"id": number} for number in numbers]


def failed(report):
    return [failure["index"] for failure in report.failures]


def test_a_table_is_made_upserted_widened_and_replaced(db, write):
    report = write([{"id": "a", "n": 1}, {"id": "A", "n": 2}, {"id": "a ", "n": 3}, {"id": "a", "n": 4}], key=["id"])
    assert (report.output, report.stats["succeeded"], report.failures) == ({"table": "t", "count": 4}, 4, [])
    write([{"id": "a", "n": 0, "x": 1}, {"id": "b", "x": 2.5}, {"id": "a", "n": 5}], key=["id"])
    assert sorted(db.rows()) == [("A", 2, None), ("a", 5, None), ("a ", 3, None), ("b", None, 2.5)]
    write([{"id": "c", "n": 1}, {"id": "c", "n": 2}], key=["id"], mode="replace")
    assert db.rows() == [("c", 2, None)]
    write([], mode="replace", max_removed_percent=100)
    assert db.rows() == []


def test_names_stay_names(db, write):
    name = "a \"b\" `c` 'd' :e 5% (f); --"
    for value in (1, 2):
        write([{name: 1, f"{name}2": value}], table=name, key=[name])
    write([{name: 2, f"{name}2": 3}], table=name, mode="append", run="one")
    write([{name: 2, f"{name}2": 3}], table=name, mode="append", run="one")
    quote = "`" if db.is_mysql else '"'
    rows = db(f"SELECT * FROM {quote}{name.replace(quote, quote * 2)}{quote} ORDER BY 1")
    assert rows == [{name: 1, f"{name}2": 2}, {name: 2, f"{name}2": 3}]
    write(ids(1), table=("public" if db.is_postgres else "batch" if db.is_mysql else "main") + ".t")
    assert db.ids() == [1]


def test_refused_rows_fail_alone(db, write):
    db("CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL CHECK (n >= 0))")
    data = [{"id": number, "n": number} for number in range(4100)]
    data[0], data[7], data[2500], data[4099] = {"id": 0, "n": -1}, "text", {"id": None, "n": 1}, {"id": 4099}
    with pytest.raises(BatchError, match=r"(?s)max_failed_records \(3\).*nothing was loaded.*record 7"):
        write(data, key=["id"], max_failed_records=3, blocks_per_batch=2)
    assert db.rows() == []
    seen = []
    report = write(
        data, key=["id"], max_failed_records=4, blocks_per_batch=2, progress=lambda *figures: seen.append(figures)
    )
    assert failed(report) == [0, 7, 2500, 4099]
    assert report.failures[0] | {"message": ""} == {
        "index": 0,
        "item": data[0],
        "stage": "load",
        "type": "SqlConstraintError",
        "message": "",
    }
    assert (report.output["count"], len(db.ids())) == (4096, 4096)
    assert seen[0] < seen[-1] == (4100, 4100)


@on("psycopg", "mysqlclient")
@pytest.mark.parametrize(
    ("kind", "fitting", "stored", "misfits"),
    [
        ("int", [2.0, "3", True], [2, 3, 1], [1.5, "2.5", "x", 2**40, [1]]),
        ("decimal(6, 2)", [1.5, "2.250", 1e2], [1.5, 2.25, 100], [1.005, "0.125", 1e-7, 12345.5, {}]),
        ("double precision", [0.1, 2**53, "1.5"], [0.1, 2**53, 1.5], [2**53 + 1, Decimal("0.12345678901234567891")]),
        ("float(24)", [0.1, 16384.5], [0.1, 16384.5], [0.123456789, 1e300]),
        ("varchar(3)", ["abc", 12, ""], ["abc", "12", ""], ["abcd", "abc ", 1234]),
        ("date", ["2026-01-31T00:00:00"], ["2026-01-31"], ["2026-01-31T09:30", "01/02/2026", "", "2026-02-30"]),
        ("time(1)", ["09:30:00.50"], ["09:30:00.500000"], ["09:30:00.25", "09:30:00+02:00"]),
        ("TIMESTAMP(0)", ["2026-01-31T01:00:00+02:00"], ["2026-01-30T23:00:00"], ["2026-01-31T01:00:00.5"]),
        ("json", [{"a": 1}, "[1]", "text", 5], [{"a": 1}, [1], "text", 5], []),
    ],
)
def test_no_value_is_cut_to_fit(db, write, kind, fitting, stored, misfits):
    db(f"CREATE TABLE t (id int, v {kind.replace('TIMESTAMP', 'datetime') if db.is_mysql else kind})")
    data = [{"id": number, "v": value} for number, value in enumerate([*fitting, *misfits])]
    assert failed(write(data, max_failed_records=-1)) == list(range(len(fitting), len(data)))
    assert [value for _, value in db.rows()] == stored
    for record in data[len(fitting) :]:  # Alone in its block, each must catch the eye by itself.
        assert failed(write([record], max_failed_records=1)) == [0]


@on("sqlite")
def test_sqlite_keeps_long_numbers_as_text_or_refuses_them(db, write):
    long = Decimal("0.12345678901234567891")
    write([{"short": 1.5, "long": long}, {"short": 2, "long": 1.5}])
    assert db.rows() == [(1.5, str(long)), (2, "1.5")]
    assert failed(write([{"short": long}, {"short": str(long)}, {"short": 2**70 + 1}], max_failed_records=3)) == [
        0,
        1,
        2,
    ]


@ON_POSTGRES
def test_postgres_arrays_identities_and_views(db, write):
    db("CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, prices numeric(4, 1)[], docs jsonb[])")
    data = [{"id": 5, "prices": [[1.5], [None]], "docs": [[1], "a"]}, {"id": 6, "prices": [1.25]}]
    assert failed(write(data, key=["id"], max_failed_records=1)) == [1]
    db("CREATE VIEW v AS SELECT * FROM t")
    write(ids(7), table="v")
    assert db.rows() == [(5, [[1.5], [None]], [[1], "a"]), (7, None, None)]
    with pytest.raises(BatchError, match="would cut the name"):
        write([{"é" * 32: 1}])


@ON_MYSQL
def test_mysql_timestamps_and_tables_without_transactions(db, write):
    db("CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, at timestamp NULL) ENGINE = MyISAM")
    with pytest.raises(BatchError, match="cannot roll back"):
        write(ids(1))
    write([{"id": 0, "at": "1970-01-01T02:01:00+02:00"}], key=["id"])
    assert db.rows("SELECT id, unix_timestamp(at) FROM t") == [(0, 60)]


def test_an_upsert_touches_only_its_own_row_and_columns(db, write):
    db("CREATE TABLE t (id int PRIMARY KEY, email varchar(9) UNIQUE, name varchar(9) NOT NULL)")
    write([{"id": 1, "email": "a", "name": "A"}, {"id": 2, "email": "b", "name": "B"}], key=["id"])
    assert failed(write([{"id": 3, "email": "a", "name": "C"}], key=["id"], max_failed_records=1)) == [0]
    partial = [{"id": 2, "email": "x"}, {"id": 4, "email": "d"}, {"id": 2, "email": "y"}]
    assert failed(write(partial, key=["id"], max_failed_records=1)) == [1]
    assert db.rows() == [(1, "a", "A"), (2, "y", "B")]


@ON_EACH_DATABASE
def test_mistakes_load_nothing(db, write):
    db("CREATE TABLE t (id int PRIMARY KEY, name text)")
    write([{"id": 1, "nme": "a"}], new_columns="ignore")
    for config, message in [
        ({"new_columns": "fail"}, "t has no column 'nme'. Did you mean 'name'?"),
        ({"key": ["Id"]}, "`key` names 'Id', which is no column of the data. Did you mean 'id'?"),
        ({"key": ["nme"]}, "t has no column 'nme'"),
        ({"key": ["id", "name"]}, "needs a primary key or a unique index"),
        ({"columns": ["id", "nam"]}, "`columns` names 'nam', which no record has"),
        ({"columns": {"id": "integer", "name": "integer"}}, "record 0: Column 'name': \"b\" is not a number"),
    ]:
        with pytest.raises(BatchError) as caught:
            write([{"id": 2, "name": "b", "nme": "b"}], **{"new_columns": "ignore", **config})
        assert message in str(caught.value)
    assert db.rows() == [(1, None)]


@ON_EACH_DATABASE
def test_declared_columns(db, write):
    data = [{"day": "31 Jan 2026", "at": "2026-01-31 09:30", "n": "1,200.5", "code": 7, "other": 0}]
    write(data, columns={"n": "number", "day": "date", "at": "date", "code": "string"})
    assert db.rows() == [(1200.5, "2026-01-31", "2026-01-31T09:30:00", "7")]


@on("psycopg", "mysqlclient")
def test_a_replace_spares_other_tables_and_is_seen_whole(db, write):
    write(ids(1), key=["id"])
    seen = []
    write(ids(2, 3), mode="replace", progress=lambda *_: seen.append(db.ids()))
    assert (seen, db.ids()) == ([[1]], [2, 3])
    db("CREATE TABLE child (id bigint, FOREIGN KEY (id) REFERENCES t (id) ON DELETE CASCADE)")
    with pytest.raises(BatchError, match="rows of child"):
        write(ids(2), mode="replace")


@ON_EACH_DATABASE
def test_an_append_adds_no_row_twice_in_one_run(db, write):
    db("CREATE TABLE t (id int, n int)")
    db("CREATE UNIQUE INDEX only_one ON t (n)")
    first = [{"id": 1}, {"id": 1}, {"id": 2, "n": 0}, {"id": 3, "n": 0}]
    for _ in range(2):
        report = write(first, run="one", max_failed_records=1)
        assert (report.output["count"], failed(report), db.ids()) == (3, [3], [1, 1, 2])
    db("DROP INDEX only_one" + " ON t" * db.is_mysql)
    grown = [{"id": 0}, {"n": 0, "id": 3}, {"n": 0, "id": 2}, *ids(1, 1, 1)]
    assert (write(grown, run="one").output["count"], db.ids()) == (6, [0, 1, 1, 1, 2, 3])
    write(ids(0), run="another")
    assert db.ids() == [0, 0, 1, 1, 1, 2, 3]
    db("DELETE FROM t")
    with pytest.raises(BatchError, match="no longer there"):
        write(grown, run="one")
    db("DROP TABLE t")
    write(ids(1), run="one")
    write(ids(1, 1), run="one")
    assert db.ids() == [1, 1]


@on("sqlite")
def test_a_redrive_appends_only_the_records_that_it_mended(db, tmp_path):
    def pipeline(bad):
        check = python("check", lambda value: {"id": value + 0 // (value != bad)}, description=str(bad))
        config = {"conn_id": "test", "table": "t", "data": "{{stages.each.output}}"}
        return {"stages": [*loop(check, max_failed_records=1), stage("load", "write_table", config)]}

    assert run(pipeline(2), tmp_path, {"items": [1, 2, 3]}) == {"table": "t", "count": 2}
    assert redrive(pipeline(None), tmp_path) == {"table": "t", "count": 3}
    assert db.ids() == [1, 2, 3]


@on("sqlite", "psycopg", "mysqlclient")
def test_any_other_database_is_loaded_through_sqlalchemy(db, write, monkeypatch):
    for dialect in Dialect.__subclasses__():
        monkeypatch.setattr(dialect, "table", Dialect.table)
    write([{"id": 1, "at": "2026-01-31"}, {"id": 2}], key=["id"], columns={"id": "integer", "at": "date"})
    write([{"id": 2, "n": 1.5}, {"id": 3, "n": 1}, {"id": 2, "n": 2.5}], key=["id"])
    for _ in range(2):
        write(ids(4), run="one")
    assert db.rows() == [(1, "2026-01-31", None), (2, None, 2.5), (3, None, 1), (4, None, None)]


def killed_at(step, work):
    """Runs `work` in a process that is killed at that step. Returns False if it had fewer steps.

    The steps are the moments before and after each statement, each commit and each file that is published.
    """
    if (child := os.fork()) == 0:
        steps = count()

        def passing(*_, **__):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        def around(function):
            return lambda *arguments: (passing(), function(*arguments), passing())[1]

        try:
            for name in ("after_cursor_execute", "commit"):
                event.listen(Engine, name, lambda *arguments: "SELECT" in str(arguments[2:3]) or passing())
            os.replace = around(os.replace)
            Sender._attempt, Load.run = around(Sender._attempt), around(Load.run)
            work()
        except BaseException:
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.slow
@ON_EACH_DATABASE
@pytest.mark.parametrize(("mode", "after"), [("append", [1, 2, 2, 3]), ("upsert", [1, 2, 3]), ("replace", [2, 3])])
def test_a_load_survives_a_kill_at_every_step(db, write, mode, after):
    key = {"key": ["id"]} if mode == "upsert" else {}
    data = [{"id": 2, "new": 1}, {"id": -1}, {"id": 3}]
    for step in count():
        db("DROP TABLE IF EXISTS t")
        db(f"CREATE TABLE t (id int {'PRIMARY KEY' * bool(key)} CHECK (id > 0))")
        db("INSERT INTO t VALUES (1), (2)")

        def attempt(step=step):
            return write(data, run=f"run-{step}", mode=mode, max_failed_records=1, **key)

        was_killed = killed_at(step, attempt)
        assert db.ids() in ([1, 2], after)
        assert (failed(attempt()), db.ids()) == ([1], after)
        if not was_killed:
            break
    assert step > 10


@ON_EACH_DATABASE
def test_an_empty_cell_is_null_where_it_cannot_be_text(db, tmp_path):
    db("CREATE TABLE t (id int PRIMARY KEY, name text, price decimal(6, 2), day date, paid boolean)")
    config = {"conn_id": "test", "table": "t", "key": ["id"], "data": "{{stages.read.output}}", "max_failed_records": 1}
    stages = [stage("read", "read_file", {"path": "t.csv"}), stage("load", "write_table", config)]
    files = {"t.csv": "id,name,price,day,paid\n1,,,,\n,x,,,\n2,b,1.50,2026-01-31,1\n"}
    assert run({"stages": stages, "result": "{{stages.load.failures[*].index}}"}, tmp_path, files=files) == [1]
    assert db.rows() == [(1, "", None, None, None), (2, "b", 1.5, "2026-01-31", True)]


def test_one_key_needs_no_list_and_must_be_among_the_columns(tmp_path):
    def load(**config):
        data = [{"id": 1, "score": 2}, {"id": 1, "score": 3}]
        config = {"data": data, "sqlite": "a.db", "table": "t", "key": "id", **config}
        check = stage("check", "sql", {"sqlite": "a.db", "query": "select * from t"}, depends_on=["load"])
        return run({"stages": [stage("load", "write_table", config), check]}, tmp_path)

    assert load() == [{"id": 1, "score": 3}]
    with pytest.raises(BatchError, match="must have the key 'id' too"):
        load(columns={"score": "number"})


@on("sqlite")
def test_a_list_of_arrow_columns_is_loaded_like_any_other(db, write):
    columns = {"id": list(range(9000)), "text": ["x" * 60] * 9000, "n": [1.5, None, -1.0] + [2.0] * 8997}
    db("CREATE TABLE t (id int, text text, n real CHECK (n > 0))")
    batch = ColumnBatch.of(list(columns), map(arrays.array_of, columns.values()))
    for _ in range(2):
        report = write(batch, run="one", max_failed_records=1)
        assert [failure["item"] for failure in report.failures] == [{"id": 2, "text": "x" * 60, "n": -1}]
    assert db.rows() == [row for row in zip(*columns.values(), strict=True) if row[0] != 2]
