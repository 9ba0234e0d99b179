"""What is said of one record: the stages that ran for it, its way through a run, and how long the run took."""

import sqlite3
from random import Random

import pytest

from airflow_batch.engine.search.finding import Search, records_of
from airflow_batch.engine.state.commits import StageCommits
from airflow_batch.engine.state.journal import Commit, RangeState
from airflow_batch.engine.state.plans import Plan
from airflow_batch.stats import Counts
from tests.support.running import loop, python, redrive, run, stage, stored_run, transform


def way(record):
    return [(each.of, each.index, each.outcome) for each in record.way or [record]]


def find(folder, text):
    search, cursor, found = Search(stored_run(folder), text), None, []
    while True:
        step = search.by_text(cursor, 100)
        found += step.records
        if (cursor := step.cursor) is None:
            return search.followed(found)


@pytest.mark.parametrize("bulk", [None, {"size": 3}], ids=["singly", "in bulk"])
def test_a_success_names_the_stages_that_ran_even_after_a_redrive(tmp_path, bulk):
    bad = {4}

    def check(n):
        if n in bad:
            raise ValueError(n)
        return n

    body = [
        python("check", check),
        python("even", lambda n: n, when="record.value % 2 == 0", **({"bulk": bulk} if bulk else {})),
        transform("third", "@", when="record.value % 3 == 0"),
        transform("mourn", "@", accept="only_failures"),
    ]
    pipeline = {"stages": loop(*body, max_failed_records=-1, block_size=3)}
    run(pipeline, tmp_path, {"items": list(range(8))})
    bad.clear()
    redrive(pipeline, tmp_path)
    expected = [["check", *["even"] * (n % 2 == 0), *["third"] * (n % 3 == 0)] for n in range(8)]
    records = records_of(stored_run(tmp_path), "each").at(list(range(8)))
    assert [(record.ran, record.stage) for record in records] == [(each, each[-1]) for each in expected]


@pytest.mark.parametrize("seed", range(3))
def test_a_record_is_followed_through_loops_and_a_sort(tmp_path, seed):
    random = Random(seed)
    fates = [random.choice(["broken", "filtered", "unpriced", "unsent", "sent", "sent"]) for _ in range(24)]
    lines = ["{" * (fate == "broken") + f'{{"id": "SO-{n:02}", "fate": "{fate}"}}\n' for n, fate in enumerate(fates)]
    price = [
        stage("keep", "filter", {"condition": "record.value.fate != 'filtered'"}),
        python(
            "priced",
            lambda order: {
                "order": order["id"][3:],
                "ok": order["fate"] == "sent",
                "x": 1 // (order["fate"] != "unpriced"),
            },
        ),
    ]
    stages = [
        stage("read", "read_file", {"path": "a.jsonl", "max_failed_records": -1}),
        *loop(*price, id="price", items="{{stages.read.output}}", key="id", max_failed_records=-1, block_size=5),
        *loop(
            python("send", lambda order: 1 / order["ok"]),
            id="ship",
            items="{{reverse(stages.price.output)}}",
            max_failed_records=-1,
        ),
    ]
    run({"stages": stages}, tmp_path, files={"a.jsonl": "".join(lines)})
    read = [n for n, fate in enumerate(fates) if fate != "broken"]
    shipped = [n for n in reversed(read) if fates[n].endswith("sent")]
    for n in read:
        outcome = {"filtered": "filtered", "unpriced": "failed"}.get(fates[n], "succeeded")
        expected = [("read", n, "succeeded"), ("price", read.index(n), outcome)]
        if n in shipped:
            expected.append(("ship", shipped.index(n), "succeeded" if fates[n] == "sent" else "failed"))
            assert list(map(way, find(tmp_path, f'"order": "{n:02}"'))) == [expected]
        [found] = Search(stored_run(tmp_path), f"SO-{n:02}").by_key()
        assert (way(found), found.outcome) == (expected, expected[-1][2])
        assert list(map(way, find(tmp_path, f"so-{n:02}"))) == [expected]


def test_a_way_ends_where_values_do_not_tell(tmp_path):
    first = loop(python("same", lambda n: {"ok": True}), id="first")
    second = loop(transform("again", "@"), id="second", items="{{stages.first.output[:1]}}")
    run({"stages": [*first, *second]}, tmp_path, {"items": [777, 888]})
    assert list(map(way, find(tmp_path, "888"))) == [[("first", 1, "succeeded")]]


def test_a_row_that_a_load_refuses_is_traced_to_its_file(tmp_path):
    (database := sqlite3.connect(tmp_path / "a.db")).execute("create table t (n integer check (n > 0))")
    database.close()
    config = {"data": "{{stages.read.output}}", "sqlite": str(tmp_path / "a.db"), "table": "t", "max_failed_records": 1}
    stages = [stage("read", "read_file", {"path": "a.jsonl"}), stage("load", "write_table", config)]
    run({"stages": stages}, tmp_path, files={"a.jsonl": '{"n": 1}\n{"n": -777}\n'})
    assert list(map(way, find(tmp_path, "777"))) == [[("read", 1, "succeeded"), ("load", 1, "failed")]]


def test_elapsed_time_leaves_out_the_waits():
    def commit(since, at):
        return Commit(0, 0, Counts(), at, since)

    redriven = RangeState(1, [commit(5000, 5002)], [[commit(110, 113), commit(113, 114)]])
    assert StageCommits(None, Plan("", "", 100), [redriven, RangeState(0, [commit(112, 116)])]).elapsed == 8
