"""`key` and `ordered_by`, and how a redrive matches items that have changed."""

import random
import sqlite3
import threading
import time

import pytest

from airflow_batch import BatchProcessor
from airflow_batch.engine.loop.blocks import RecordBlock
from airflow_batch.engine.loop.ordering import KeyOrder
from airflow_batch.engine.state.plans import LoopPlan, latest_plan
from airflow_batch.errors import BatchError
from tests.engine.rig import Tasks
from tests.support.running import loop, python, redrive, report, run, stage, stored_run, transform


class Orders:
    """Refuses a row whose amount is negative."""

    def __init__(self):
        self.calls = []

    def __call__(self, row):
        self.calls.append(row)
        if float(row["amount"]) < 0:
            raise ValueError("negative")
        return row["amount"]


def plan_of(folder):
    stored = stored_run(folder)
    return latest_plan(stored.store, stored.stage_folder("each"), LoopPlan)


def from_csv(service, columns=None, **config):
    read = stage("read", "read_file", {"path": "a.csv", **({"columns": columns} if columns else {})})
    return {
        "stages": [read, *loop(python("call", service), items="{{stages.read.output}}", break_on_error=False, **config)]
    }


CSV = {"a.csv": "id,amount\n1,10\n2,-1\n3,30\n"}


def test_items_in_another_shape_are_refused_until_a_key_tells_them(tmp_path):
    run(from_csv(service := Orders()), tmp_path, files=CSV)
    service.calls.clear()
    typed = {"id": "integer", "amount": "number"}
    with pytest.raises(BatchError, match=r"2 that had succeeded are gone, and 3 are new.*`key`.*restart"):
        redrive(from_csv(service, typed), tmp_path)
    with pytest.raises(BatchError, match=r"to_string\(id\)"):
        redrive(from_csv(service, typed, key="id"), tmp_path)
    assert service.calls == []
    mended = {"a.csv": CSV["a.csv"].replace("-1", "20")}
    assert redrive(from_csv(service, typed, key="to_string(id)"), tmp_path, files=mended) == ["10", 20, "30"]
    assert service.calls == [{"id": 2, "amount": 20}]


def test_a_mended_row_needs_no_key_and_a_deleted_one_is_counted(tmp_path, caplog):
    run(pipeline := from_csv(service := Orders()), tmp_path, files={"a.csv": CSV["a.csv"] + "4,-2\n"})
    assert redrive(pipeline, tmp_path, files={"a.csv": CSV["a.csv"].replace("-1", "20")}) == ["10", "20", "30"]
    assert (len(service.calls), "drops 1 record" in plan_of(tmp_path).notes[-1]) == (5, True)
    assert "drops 1 record" in caplog.text


@pytest.mark.parametrize("key", ["id", "[id, 'shop']"])
def test_keys_are_checked_before_any_record_runs(key, tmp_path):
    items = [{"id": 1, "amount": 1}, {"id": 2.5, "amount": 1}, {"id": 1.0, "amount": 1}]
    with pytest.raises(BatchError, match="Records 0 and 2 have the same key"):
        run({"stages": loop(python("call", service := Orders()), key=key)}, tmp_path, {"items": items})
    assert service.calls == []


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_record_without_a_key_fails_alone_and_says_why(is_nested, tmp_path):
    stages = loop(
        transform("t", "id"),
        id="keyed",
        items=[{"id": "a"}, {"id": 5}, {"id": ""}],
        key="upper(id) || null",
        break_on_error=False,
    )
    stages.append(stage("show", "json_transform", {"data": "{{stages.keyed.failures[*].[index, type, message]}}"}))
    if is_nested:
        names = {"item_variable": "row", "index_variable": "place"}
        stages.append(stage("each", "foreach", {"items": [0], "loop_stages": ["keyed", "show"], **names}))
    result = run({"stages": stages}, tmp_path)
    (first, second) = result[0] if is_nested else result
    assert (first[:2], second) == ([1, "NullKeyError"], [2, "NullKeyError", "The record's key is null."])
    assert "upper()" in first[2]


class TestSelect:
    @pytest.fixture
    def execute(self, tmp_path):
        def execute(script):
            with sqlite3.connect(tmp_path / "shop.db") as database:
                database.executescript(script)

        execute("create table t (id, amount); insert into t values (1, 10), (2, -1), (3, -1), (4, 40)")
        return execute

    @staticmethod
    def pipeline(service, query="select * from t", **config):
        return {
            "watermark": {"initial": 0, "next": "{{max(stages.read.output[*].id)}}"},
            "stages": [
                stage("read", "sql", {"sqlite": "shop.db", "query": query}),
                stage("wanted", "filter", {"items": "{{stages.read.output}}", "condition": "item.id > 0"}),
                *loop(python("call", service), items="{{stages.wanted.output}}", break_on_error=False, **config),
            ],
        }

    def test_with_a_key_the_failed_records_alone_are_read_afresh(self, execute, tmp_path):
        run(pipeline := self.pipeline(service := Orders(), key="id"), tmp_path)
        execute("update t set amount = 11 where id < 3; insert into t values (5, 50)")
        assert redrive(pipeline, tmp_path) == [10, 11, 40]
        execute("delete from t where id = 3")
        assert redrive(pipeline, tmp_path) == redrive(pipeline, tmp_path) == [10, 11, 40]
        assert [row["id"] for row in service.calls] == [1, 2, 3, 4, 2, 3]
        assert "drops 1 record" in plan_of(tmp_path).notes[-1]
        assert "at 4" in stored_run(tmp_path).end().watermark

    def test_a_clear_of_one_task_reads_them_afresh_too(self, execute, tmp_path):
        tasks = Tasks(self.pipeline(Orders(), key="id"), tmp_path)
        tasks.single("read"), tasks.single("wanted"), tasks.whole()
        execute("update t set amount = 5 where amount < 0")
        tasks.clear()
        tasks.range(1), tasks.collect()
        assert tasks.finish() == [10, 5, 5, 40]

    def test_an_edited_select_runs_again(self, execute, tmp_path):
        run(self.pipeline(service := Orders()), tmp_path)
        assert redrive(self.pipeline(service, "select id, abs(amount) as amount from t"), tmp_path) == [10, 1, 1, 40]
        assert len(service.calls) == 6


@pytest.mark.parametrize("seed", range(8))
def test_records_with_equal_values_keep_their_order_through_failures_and_redrives(seed, tmp_path, limits):
    chance = random.Random(seed)
    limits(window_blocks=chance.choice([1, 128]))
    events = [{"n": n, "who": chance.choice("aaabcdef")} for n in range(120)]
    refused, applied, busy, lock = set(chance.sample(range(120), 3)), [], set(), threading.Lock()

    def apply(event):
        with lock:
            assert event["who"] not in busy
            busy.add(event["who"])
        time.sleep(0.0003)
        busy.remove(event["who"])
        if event["n"] in refused:
            raise ValueError("refused")
        applied.append(event)
        return event["n"]

    body = [python("apply", apply)]
    if chance.random() < 0.4:
        body.append(python("store", lambda group: None, bulk={"size": 4}))
    config = {"parallel": True, "ordered_by": "who", "break_on_error": False, "block_size": chance.choice(["auto", 7])}
    result = run(pipeline := {"stages": loop(*body, **config)}, tmp_path, {"items": events})
    first = {who: min([n for n in refused if events[n]["who"] == who], default=120) for who in "abcdef"}
    assert result == [each["n"] for each in events if each["n"] < first[each["who"]]]
    assert {each["index"] for each in report(tmp_path)["failures"] if each["type"] != "BlockedError"} == set(
        first.values()
    ) - {120}
    refused.clear()
    assert redrive(pipeline, tmp_path) == list(range(120))
    assert sorted(applied, key=lambda each: each["who"]) == sorted(events, key=lambda each: each["who"])


def test_different_values_run_side_by_side():
    meeting = threading.Barrier(3, timeout=30)
    processor = BatchProcessor().register(
        "aaabbbccc", lambda who: meeting.wait() * 0 or who, parallel=True, ordered_by="@"
    )
    assert processor.process().successes == list("aaabbbccc")


@pytest.mark.parametrize("field", ["key", "ordered_by"])
def test_a_template_is_told_to_be_an_expression(field, tmp_path):
    stages = loop(transform("t", "@"), parallel=True, **{field: "{{ context.item.id }}"})
    with pytest.raises(BatchError, match=f'not a template. For the item\'s field id, write "{field}": "id"'):
        run({"stages": stages}, tmp_path, {"items": []})


@pytest.mark.parametrize(("values", "reads_on"), [("ab" * 600, False), ("a" * 1200, True), ("a" * 1100 + "bb", True)])
def test_reading_ahead_stops_for_a_busy_value_unless_the_records_are_sorted(values, reads_on):
    order = KeyOrder(str)
    for start in range(0, len(values), 200):
        order.add(RecordBlock(start, values[start : start + 200]))
    assert order.is_backed_up is not reads_on
    while ready := order.take():
        order.finish(*ready)
    assert not order.is_backed_up
