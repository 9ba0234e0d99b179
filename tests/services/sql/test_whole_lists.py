"""`delete_missing`, `replace` and `scd2`, which take a list for the whole truth."""

from datetime import UTC, datetime
from random import Random

import pytest

from airflow_batch.errors import BatchError
from airflow_batch.removals import TooManyRemovalsError
from tests.support.databases import ON_EVERY_KIND, on, slow
from tests.support.running import run, stage


def ids(*numbers):
    return [{"id": number} for number in numbers]


def day(number):
    return f"2026-01-{number:02}T02:00:00.250000+02:00"


def history(db, columns="id, v"):
    """The versions, with their times as days of the month."""
    rows = db.rows(f"SELECT {columns}, valid_from, valid_to FROM t")
    return sorted(((*row[:-2], *(time and int(time[8:10]) for time in row[-2:])) for row in rows), key=repr)


@ON_EVERY_KIND
def test_random_lists_leave_what_a_model_does(db, write):
    random, versions, mirror, today = Random(db.driver), [], {}, 1
    for step in range(14):
        today += random.random() < 0.6  # Otherwise it is a redrive, with another list.
        keys = [(random.choice("aAb"), random.randrange(3)) for _ in range(random.randrange(1, 12))]
        data = [{"shop": shop, "id": id, "v": random.choice(["x", "X", "x ", None])} for shop, id in keys]
        latest, deletes = {(row["shop"], row["id"]): row["v"] for row in data}, step % 3 > 0
        config = {"key": ["shop", "id"], "delete_missing": deletes, "max_removed_percent": 100}

        gone = mirror.keys() - latest.keys() if deletes else set()
        mirror = {key: value for key, value in (mirror | latest).items() if key not in gone}
        versions = [(*row, None if end == today else end) for *row, end in versions if row[-1] != today]
        before = {(shop, id): value for shop, id, value, _, end in versions if end is None}
        kept = {key for key, value in before.items() if key in mirror and mirror[key] == value}
        versions = [(*row, end or (None if tuple(row[:2]) in kept else today)) for *row, end in versions]
        versions += [(*key, value, today, None) for key, value in mirror.items() if key not in kept]

        outputs = write(data, table="m", **config).output, write(data, mode="scd2", as_of=day(today), **config).output
        assert [output.get("deleted", 0) for output in outputs] == [len(gone)] * 2
        assert {(shop, id): value for shop, id, value in db.rows("SELECT shop, id, v FROM m")} == mirror
        assert history(db, "shop, id, v") == sorted(versions, key=repr)


@ON_EVERY_KIND
def test_a_key_that_comes_again_in_a_later_batch_makes_no_version(db, write):
    data = [{"id": 0, "v": "early"}, *({"id": id, "v": "a"} for id in range(2000, -1, -1))]
    for number in (1, 2):
        write(data, key="id", mode="scd2", as_of=day(number), blocks_per_batch=1)
    assert history(db) == sorted(((id, "a", 1, None) for id in range(2001)), key=repr)
    write([{"id": 0, "v": "b"}], key="id", mode="scd2", as_of=day(3))
    with pytest.raises(BatchError, match=r"stands for 2026-01-02.* already has history up to 2026-01-03"):
        write(data, key="id", mode="scd2", as_of=day(2))


@on("psycopg", *slow("mysqlclient", "duckdb"))
@pytest.mark.parametrize("kind", ["timestamp(0)", "date"])
def test_history_in_the_users_own_table(db, write, kind):
    db(f"CREATE TABLE t (id int, v decimal(6, 2), doc json, Valid_From {kind} NULL, valid_to {kind} NULL)")
    for number, value in [(1, 10), (2, 10.0), (3, "10.00"), (4, 11), (4, 12)]:
        write([{"id": 1, "v": value, "doc": {"a": 1}}], key="id", mode="scd2", as_of=day(number))
    assert history(db) == [(1, 10, 1, 4), (1, 12, 4, None)]


@on("psycopg")
def test_a_refused_row_keeps_its_current_version(db, write):
    db("CREATE TABLE t (n serial, id int, v int CHECK (v > 0), valid_from timestamptz, valid_to timestamptz)")
    db("CREATE UNIQUE INDEX ON t (id) WHERE valid_to IS NULL")
    write([{"id": id, "v": 1} for id in range(3)], key="id", mode="scd2", as_of=day(1))
    data = [{"id": 0, "v": -1}, {"id": 1, "v": 2}]
    write(data, key="id", mode="scd2", as_of=day(2), delete_missing=True, max_failed_records=1)
    assert history(db) == [(0, 1, 1, None), (1, 1, 1, 2), (1, 2, 2, None), (2, 1, 1, None)]
    assert db.rows("SELECT max(valid_from) FROM t") == [("2026-01-02T00:00:00.250000+00:00",)]


@on("sqlite")
def test_tables_and_records_that_cannot_keep_history(db, write):
    write(ids(1), key="id")
    with pytest.raises(BatchError, match="t has no columns 'valid_from', 'valid_to'"):
        write(ids(1), key="id", mode="scd2")
    write([{"id": 1, "valid_from": "a", "valid_to": None}], key="id")
    with pytest.raises(BatchError, match="cannot hold two versions"):
        write(ids(1), key="id", mode="scd2")
    with pytest.raises(BatchError, match="fills 'Valid_To' itself"):
        write([{"id": 1, "Valid_To": 1}], key="id", mode="scd2", table="new")


@on("sqlite", "psycopg", *slow("mysqlclient"))
def test_nothing_is_deleted_for_a_list_with_a_gap(db, write):
    db("CREATE TABLE t (id int PRIMARY KEY, email varchar(9) UNIQUE CHECK (email <> 'bad'))")
    write([{"id": 1, "email": "a"}, {"id": 2, "email": "b"}], key="id")
    config = {"key": "id", "delete_missing": True, "max_failed_records": 1}
    bad = [{"id": 3, "email": "bad"}, {"id": None}, "text", *ids(2**40) * (db.driver != "sqlite")]
    for record in bad:
        report = write([{"id": 1, "email": "c"}, record], **config)
        assert (report.output, len(report.failures), db.ids()) == ({"table": "t", "count": 1, "deleted": 0}, 1, [1, 2])
    assert (write(ids(1), left_out=1, **config).output["deleted"], db.ids()) == (0, [1, 2])
    # A new row may take a unique value from one that has vanished.
    assert (write([{"id": "4", "email": "b"}], **config).output["deleted"], db.rows()) == (2, [(4, "b")])


@on("sqlite", *slow("psycopg", "mysqlclient", "duckdb"))
@pytest.mark.parametrize(
    "config", [{"delete_missing": True}, {"delete_missing": True, "mode": "scd2"}, {"mode": "replace"}]
)
def test_nothing_is_emptied_by_accident(db, write, config):
    def current():
        return len(db("SELECT id FROM t" + " WHERE valid_to IS NULL" * (config.get("mode") == "scd2")))

    def load(data, **more):
        write(data, key="id", **config, **more)
        return current()

    assert load(ids(*range(100))) == 100
    limit = {} if "delete_missing" in config else {"max_removed_percent": 50}
    for data, more, message in [
        ([], {}, "all 100 rows of t"),
        ([], {"max_removed_percent": 99}, "all 100 rows of t"),
        (ids(*range(49)), limit, "51 of the 100 rows of t"),
        (ids(*range(49)) * 3, limit, "51 of the 100 rows of t"),
    ]:
        with pytest.raises(TooManyRemovalsError, match=message):
            load(data, **more)
        assert current() == 100
    assert load(ids(*range(50)), **limit) == 50
    assert load(ids(*range(11)), max_removed_percent=80) == 11
    assert load(ids(0), **limit) == 1  # Ten may always go.
    assert load([], max_removed_percent=100) == 0
    assert load([]) == 0


@on("sqlite")
def test_a_replace_whose_rows_all_fail_changes_nothing(db, write):
    write(ids(1), key="id")
    with pytest.raises(TooManyRemovalsError):
        write(ids(None), key="id", mode="replace", max_failed_records=-1)
    assert db.ids() == [1]


def test_a_pipeline_gives_the_time_and_tells_of_a_bad_line(tmp_path):
    def load(text, **more):
        config = {"sqlite": "a.db", "table": "t", "key": "id", "mode": "scd2", "delete_missing": True}
        stages = [
            stage("read", "read_file", {"path": "t.jsonl", "max_failed_records": 1}),
            stage("load", "write_table", {**config, "data": "{{stages.read.output}}", **more}),
            stage("check", "sql", {"sqlite": "a.db", "query": "SELECT * FROM t"}, depends_on=["load"]),
        ]
        result = "{{[stages.check.output, run.started_at]}}"
        return run({"stages": stages, "result": result}, tmp_path, files={"t.jsonl": text})

    rows, started_at = load('{"id": 1}\n{"id": 2}\n')
    assert datetime.fromisoformat(rows[0]["valid_from"]) == datetime.fromisoformat(started_at).astimezone(UTC)
    assert load('{"id": 1}\n{"id": 2\n')[0] == rows
    for config, message in [
        ({"key": []}, "scd2 needs `key`"),
        ({"mode": "append"}, 'not with "append"'),
        ({"delete_missing": False, "max_removed_percent": 10}, "this stage has neither"),
    ]:
        with pytest.raises(BatchError, match=message):
            load("", **config)
