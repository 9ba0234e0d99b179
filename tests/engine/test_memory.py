"""`remember`: each run does only what has changed."""

import time
from decimal import Decimal
from itertools import count

import pytest

from airflow_batch.engine.recovery.memories import forget
from airflow_batch.engine.recovery.retention import remove
from airflow_batch.errors import BatchError
from airflow_batch.store import open_store
from tests.engine.rig import Service
from tests.support.running import loop, python, redrive, report, run, stage, stored_run


class Days:
    """Runs one pipeline day after day, on items given as `id=value`."""

    def __init__(self, folder, remember=True, **config):
        self.folder, self.refuses, self.later = folder, set(), Service()
        self.remember, self.config, self._numbers = remember, {"key": "id", **config}, count()
        self.sent, self.keys, self.seen_later = [], [], []

    def send(self, item, change, key, to):
        self.sent.append(f"{change} {item['id']}={item['value']}")
        self.keys.append(key)
        if item["id"] in self.refuses:
            raise ValueError("refused")
        return f"{item['id']}{item['value']}"

    @property
    def pipeline(self):
        args = {"item": "{{record.value}}", "change": "{{record.change}}", "key": "{{record.key}}"}
        call = python("call", self.send, {"args": {**args, "to": "{{not_null(input.to, 'crm')}}"}})
        config = {"remember": self.remember, "break_on_error": False, "fail_if_all_fail": False, **self.config}
        later = python("later", self.later, {"data": "go"}, depends_on=["each"])
        return {"stages": [*loop(call, **config), later], "result": "{{stages.each.output}}"}

    def run(self, input=None, run_id=None, **values):
        self.sent, self.keys, self.last = [], [], run_id or f"day-{next(self._numbers)}"
        items = [{"id": name, "value": value} for name, value in values.items()]
        return run(self.pipeline, self.folder, {"items": items, **(input or {})}, run_id=self.last)

    def redrive(self, run_id):
        self.sent = []
        return redrive(self.pipeline, self.folder, run_id=run_id)


def test_a_snapshot_sends_what_was_added_changed_and_removed(tmp_path):
    days = Days(tmp_path, {"removals": True})
    assert (days.run(a=1, b=1, c=1), days.sent) == (["a1", "b1", "c1"], ["added a=1", "added b=1", "added c=1"])
    assert (days.run(d=1, b=2, c=1), days.sent) == (["d1", "b2", "a1"], ["added d=1", "changed b=2", "removed a=1"])
    assert report(tmp_path, run_id=days.last)["stats"] == {
        "total": 4,
        "succeeded": 3,
        "failed": 0,
        "filtered": 0,
        "skipped": 1,
        "unprocessed": 0,
    }
    assert (days.run(d=1, b=2, c=1), days.sent) == ([], [])
    assert (days.run(a=1, b=1, c=1, d=1), days.sent) == (["a1", "b1"], ["added a=1", "changed b=1"])


def test_the_order_of_fields_is_no_change_and_seen_ignores_all_changes(tmp_path):
    days = Days(tmp_path)
    days.run(a={"x": 1, "y": 2})
    assert days.run(a={"y": 2, "x": 1}) == []
    days.remember = {"skip": "seen"}
    assert days.run(a=5, b=5) == ["b5"]


def test_a_version_keeps_its_record_key_until_it_has_succeeded(tmp_path):
    days, keys = Days(tmp_path, {"removals": True}), []
    for refuses, values in [
        ("a", {"a": 1}),
        ("a", {"a": 1}),
        ("", {"a": 1}),
        ("", {"a": 2}),
        ("", {"a": 1}),
        ("a", {}),
        ("", {}),
        ("", {"a": 1}),
    ]:
        days.refuses = set(refuses)
        days.run(**values, z=0)
        keys.append(days.keys[0])
    assert [keys.index(key) for key in keys] == [0, 0, 0, 3, 4, 5, 5, 7]


def test_results_are_taken_over_until_a_run_that_held_them_has_succeeded(tmp_path):
    days = Days(tmp_path, {"removals": True})
    days.run(a=1, b=1)
    days.later.refuses = {"go"}
    with pytest.raises(BatchError):
        days.run(b=2, c=1)
    remove(stored_run(tmp_path, days.last))
    days.later.mend()
    assert (days.run(b=2, c=1, d=1), days.sent) == (["b2", "c1", "d1", "a1"], ["added d=1"])
    assert days.run(b=2, c=1, d=1) == []


def test_results_make_a_cache(tmp_path):
    days = Days(tmp_path, {"results": True})
    days.run(a=1, b=1)
    for _ in range(2):
        assert days.run(c=1, b=1, a=2) == ["c1", "b1", "a2"]
    assert (days.sent, report(tmp_path, run_id=days.last)["stats"]["skipped"]) == ([], 3)


def test_a_record_is_remembered_only_for_so_long(tmp_path, monkeypatch):
    days = Days(tmp_path, {"for": "1h"})
    days.run(a=1)
    assert days.run(a=1) == []
    monkeypatch.setattr("time.time", lambda now=time.time: now() + 3601)
    assert (days.run(a=1), days.sent) == (["a1"], ["added a=1"])


@pytest.mark.parametrize(
    ("size", "kept", "is_refused"), [(30, 14, True), (30, 15, False), (12, 2, False), (3, 0, True)]
)
def test_a_snapshot_that_is_cut_off_removes_nothing(size, kept, is_refused, tmp_path):
    days, values = Days(tmp_path, {"removals": True}), [(f"k{n}", 1) for n in range(size)]
    days.run(**dict(values))
    if is_refused:
        with pytest.raises(BatchError, match="max_removed_percent"):
            days.run(**dict(values[:kept]))
        assert days.sent == []
        days.remember["max_removed_percent"] = 100
    assert len(days.run(**dict(values[:kept]))) == size - kept


def test_nothing_is_removed_while_the_reader_leaves_out_a_row(tmp_path):
    read = stage("read", "read_file", {"path": "a.jsonl", "max_failed_records": 1})
    change = stage("change", "json_transform", {"data": "{{record.change}} {{record.value}}"})
    pipeline = {"stages": [read, *loop(change, items="{{stages.read.output}}", key="@", remember={"removals": True})]}
    run(pipeline, tmp_path, files={"a.jsonl": "1\n2\n3\n"}, run_id="first")
    assert run(pipeline, tmp_path, files={"a.jsonl": "1\n{\n4\n"}, run_id="second") == ["added 4"]
    assert redrive(pipeline, tmp_path, files={"a.jsonl": "1\n2\n4\n"}, run_id="second") == ["added 4", "removed 3"]


@pytest.mark.parametrize("workers", [1, 2])
def test_removals_come_after_all_other_records_of_a_parallel_loop(workers, tmp_path):
    def note(change):
        with (tmp_path / "log").open("a") as log:
            log.write(f"{change}\n")

    stages = loop(
        python("call", note, {"data": "{{record.change}}"}), key="@", remember={"removals": True}, parallel=True
    )
    run({"stages": stages}, tmp_path, {"items": list(range(40))}, run_id="first")
    run({"stages": stages}, tmp_path, {"items": list(range(5, 80))}, run_id="second", workers=workers)
    assert (tmp_path / "log").read_text().split() == ["added"] * 80 + ["removed"] * 5


def test_a_redrive_never_sends_an_older_version(tmp_path):
    days = Days(tmp_path, {"removals": True})
    days.run(gone=1, z=0)
    days.refuses = {"a", "b", "gone"}
    days.run(a=1, b=1, c=1, z=0, run_id="old")
    days.refuses = {"b"}
    days.run(a=2, b=1, c=2, gone=1, z=0)
    days.refuses = set()
    assert (days.redrive("old"), days.sent) == (["c1"], [])
    assert days.run(a=2, b=1, c=2, gone=1, z=0) == ["b1"]


def test_a_redrive_of_a_green_run_keeps_its_output(tmp_path):
    days = Days(tmp_path, {"removals": True})
    days.run(x=1, z=0)
    days.refuses = {"b"}
    days.run(a=1, b=1, z=0)
    days.refuses, days.config["max_parallel"] = set(), 3
    assert (days.redrive(days.last), days.sent) == (["a1", "b1", "x1"], ["added b=1"])
    assert days.run(a=1, b=1, z=0) == []


def test_a_restart_does_again_what_that_run_had_done(tmp_path):
    days = Days(tmp_path, {"removals": True})
    days.run(a=1, b=1, c=1)
    items = {"items": [{"id": "a", "value": 1}, {"id": "b", "value": 2}, {"id": "d", "value": 1}]}
    for _ in range(2):
        days.sent = []
        run(days.pipeline, tmp_path, items)
        assert days.sent == ["changed b=2", "added d=1", "removed c=1"]


def test_another_destination_needs_a_scope_which_gives_the_memory_to_its_owner(tmp_path):
    days = Days(tmp_path)
    days.run({"to": "eu"}, a=1)
    with pytest.raises(BatchError, match=r"input\.to.*remember\.scope"):
        days.run({"to": "us"}, a=1)
    days.remember = {"scope": "{{input.to}}"}
    assert [days.run({"to": to}, a=1) for to in ("us", "eu", "us", "eu")] == [["a1"], [], [], []]


def test_another_key_is_refused_until_the_memory_is_dropped(tmp_path):
    days = Days(tmp_path)
    days.run(a=1, b=1)
    store = open_store(str(tmp_path / "work"))
    assert forget(store, "test", "each", ["a", "nothing"]) == 1
    assert days.run(a=1, b=1) == ["a1"]
    days.config["key"] = "[id]"
    with pytest.raises(BatchError, match="airflow-batch forget"):
        days.run(a=1, b=1)
    assert forget(store, "test", "each", None) == 2
    assert days.run(a=1, b=1) == ["a1", "b1"]


def test_the_memory_follows_the_keys_and_not_the_runs(tmp_path, limits):
    limits(small_layer_rows=1, rows_per_join=2)
    days, values = Days(tmp_path), {f"k{n}": 0 for n in range(60)}
    for day in range(10):
        values |= {f"k{day}": day + 1, f"k{2 * day}": day + 1}
        days.run(**values)
        assert len(days.sent) <= 2 or day == 0
        assert len(list((tmp_path / "work/memory").rglob("*.parquet"))) <= 3


def test_a_memory_on_an_object_store(tmp_path, s3):
    store, service = open_store(s3.url("work"), create=True), Service()
    pipeline = {"stages": loop(python("call", service), key="@", remember=True)}
    assert [
        run(pipeline, tmp_path, {"items": items}, run_id=str(items), store=store) for items in ([1, 2], [2, 3])
    ] == [[1, 2], [3]]


def test_a_renamed_loop_is_refused_until_the_old_memory_is_dropped(tmp_path):
    def day(loop_id, run_id):
        stages = loop(python("call", Service()), id=loop_id, key="@", remember=True)
        return run({"stages": stages}, tmp_path, {"items": [1, 2]}, run_id=run_id)

    assert day("old", "first") == [1, 2]
    with pytest.raises(BatchError, match=r"forget .* --stage old"):
        day("new", "second")
    forget(open_store(str(tmp_path / "work")), "test", "old", None)
    assert day("new", "third") == [1, 2]


@pytest.mark.parametrize("config", [{}, {"block_size": 3}, {"parallel": True, "ordered_by": "value"}], ids=str)
def test_a_few_changes_among_many_records(config, tmp_path):
    days, values = Days(tmp_path, {"removals": True}, **config), {f"k{n}": 1 for n in range(60)}
    days.run(**values)
    days.refuses = {"k31"}
    del values["k0"]
    long = Decimal("0.12345678901234567890123")
    assert days.run(**values | {"k7": 2, "k31": long, "k59": 3}) == ["k72", "k593", "k01"]
    stored = stored_run(tmp_path, days.last)
    [failure] = stored.outcome("each").member("failures", stored.store)
    assert (failure["index"], failure["item"]) == (30, {"id": "k31", "value": long})
    days.refuses = set()
    assert (len(days.redrive(days.last)), days.sent) == (4, [f"changed k31={float(long)}"])
