import codecs
import csv
import io
import json
import shutil
import threading
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.status import stage_status
from airflow_batch.store import open_store
from airflow_batch.store.local import LocalStore
from airflow_batch.ui.downloads import _csv
from airflow_batch.ui.previews import item_text, preview_of
from airflow_batch.values import LazyList
from tests.support.running import loop, stage

BIG = 2**70 + 1
HANDLERS = {
    "handlers.py": """
import pathlib, time

def check(n):
    if n % 3:
        raise (KeyError if n % 3 == 1 else ValueError)(n)

def each_its_own(n):
    raise type(f"Error{n}", (Exception,), {})

def refuse(item):
    raise ValueError("=cmd()")

def give_reason(item):
    raise ValueError(item["reason"])

def hold(n):
    while n == 4 and not pathlib.Path(__file__).with_name("go").exists():
        time.sleep(0.01)
    check(n)
"""
}


def failing(tab, handler, items, **config):
    body = stage("call", "python", {"callable": f"handlers:{handler}"})
    tab.run(loop(body, max_failed_records=-1, **config), {"items": items}, HANDLERS)


def indices(page):
    return [record["index"] for record in page["records"]]


def test_pages_of_a_group_across_ranges_and_commits(tab):
    failing(tab, "check", list(range(200)), block_size=7, items_per_task=60)
    for group, expected in [({}, [n for n in range(200) if n % 3]), ({"type": "KeyError"}, list(range(1, 200, 3)))]:
        for offset in range(0, 150, 11):
            page = tab.get("stages/each/failures", offset=offset, limit=13, **group)
            assert (page["total"], indices(page)) == (len(expected), expected[offset : offset + 13])
    assert tab.get("stages/each/failures", stage="other")["total"] == 0


def test_a_page_reads_only_its_own_commits(tab, monkeypatch):
    failing(tab, "check", list(range(600)), block_size=30)
    opened, original = [], LocalStore.open
    monkeypatch.setattr(LocalStore, "open", lambda store, key: opened.append(key) or original(store, key))
    assert indices(tab.get("stages/each/failures", type="ValueError", offset=190))[-1] == 599
    assert sum(key.endswith(".jsonl") for key in opened) == 1


def test_more_types_of_error_than_a_commit_lists(tab):
    failing(tab, "each_its_own", list(range(70)))
    assert tab.get("stages/each/failures")["total"] == 70
    assert indices(tab.get("stages/each/failures", type="Error69")) == [69]


def test_failures_and_the_current_item_while_the_loop_runs(tab, tmp_path, limits):
    limits(progress_seconds=0.02)
    seen = {}

    def watch():
        try:
            for _ in range(1000):
                threading.Event().wait(0.02)
                if (tmp_path / "work/format.json").exists():
                    tab.set("running", {"each": None})
                    if (each := tab.stages().get("each")) and [r["current_item"] for r in each["running"]] == ["4"]:
                        return seen.update(each, page=tab.get("stages/each/failures"))
        finally:
            (tmp_path / "go").touch()

    (watcher := threading.Thread(target=watch)).start()
    failing(tab, "hold", list(range(20)), block_size=2)
    watcher.join()
    assert (seen["state"], seen["fraction"], indices(seen["page"])) == ("running", 0.2, [1, 2])


def test_a_readers_failures_are_numbered_over_all_its_ranges(tab, limits):
    limits(source_bytes_per_task=1)
    reader = stage("rows", "read_file", {"path": "*.jsonl", "max_failed_records": -1})
    tab.run([reader], files={"a.jsonl": "1\n2\n{\n", "b.jsonl": "3\n[\n4\n"}, workers=2)
    assert indices(tab.get("stages/rows/failures")) == [2, 4]
    rows = csv.DictReader(io.StringIO(tab.http.get("stages/rows/failures.csv").content.decode("utf-8-sig")))
    assert [(row["index"], row["line"], row["item"]) for row in rows] == [("2", "3", "{"), ("4", "2", "[")]


def test_downloads_are_whole_and_previews_are_short(tab):
    items = [{"id": BIG}, "=1+1", "x" * 300_000]
    failing(tab, "refuse", items)
    first, _, long = (record["item"] for record in tab.get("stages/each/failures")["records"])
    assert (first, long) == (f'{{"id":{BIG}}}', "x" * 2000 + "…")
    answer = tab.http.get("stages/each/failures.jsonl")
    assert answer.headers["Content-Disposition"] == 'attachment; filename="test-each-failures.jsonl"'
    assert [json.loads(line)["item"] for line in answer.text.splitlines()] == items
    assert "1,call,ValueError,'=cmd(),,'=1+1\r\n" in tab.http.get("stages/each/failures.csv").text


def test_a_long_output(tab):
    items = [{"id": BIG + n, "name": f"=item {n}"} for n in range(5000)]
    stages = loop(stage("same", "json_transform"))
    tab.run(stages, {"items": items}, result={"all": "{{stages.each.output}}"})
    preview = tab.get("stages/each/output")
    assert (preview["count"], preview["columns"], len(preview["rows"])) == (5000, ["id", "name"], 20)
    assert preview["rows"][0] == [str(BIG), "=item 0"]
    assert tab.http.get("stages/each/output.csv").text.splitlines()[-1] == f"{BIG + 4999},'=item 4999"
    assert "… 4,980 more" in tab.get("result")["json"]
    assert tab.get("result.json") == {"all": items}
    for format in ("csv", "jsonl"):
        answer = tab.http.get(f"result.{format}")
        assert (answer.status_code, "must be a list" in answer.text) == (422, True)


def csv_rows(answer):
    assert answer.content.startswith(codecs.BOM_UTF8)
    return list(csv.reader(io.StringIO(answer.content.decode("utf-8-sig"))))


def test_each_group_has_its_own_csv_with_a_column_for_each_member_of_the_items(tab):
    reasons = ["postcode is missing", "card 17 declined", "card 4242 declined"]
    failing(tab, "give_reason", [{"city": "Köln", "type": n, "reason": reason} for n, reason in enumerate(reasons)])
    groups = tab.stages()["each"]["errors"]
    assert [(group["count"], group["message"]) for group in groups] == [(2, reasons[1]), (1, reasons[0])]
    queries = [{name: group[name] for name in ("stage", "type", "shape")} for group in groups]
    cards, postcodes = (tab.http.get("stages/each/failures.csv", params=query) for query in queries)
    header, *rows = csv_rows(cards)
    assert (header[:4], header[-3:]) == (
        ["index", "stage", "type", "message"],
        ["item.city", "item.type", "item.reason"],
    )
    assert [row[-3:] for row in rows] == [["Köln", "1", reasons[1]], ["Köln", "2", reasons[2]]]
    assert "test-each-failures-call-ValueError-card_declined-" in cards.headers["Content-Disposition"]
    assert "-postcode_is_missing-" in postcodes.headers["Content-Disposition"]


@pytest.mark.parametrize(
    ("items", "rows"),
    [
        (
            [{"a": 1, "b": 2}] * 30 + [None, {"c": 3}],
            [["a", "b", "c"], *[["1", "2", ""]] * 30, [""] * 3, ["", "", "3"]],
        ),
        ([{"a": 1}, 2, [3]], [["a", "value"], ["1", ""], ["", "2"], ["", "[3]"]]),
        ([{"a": 1, "b": 2}, {"c": 3, "d": 4}], [["a", "b", "value"], ["1", "2", ""], ["", "", '{"c":3,"d":4}']]),
        ([{}], [["value"], [""]]),
        ([], [["value"]]),
    ],
    ids=["null", "no objects", "too many keys", "no keys", "empty"],
)
def test_every_list_has_a_csv(tab, monkeypatch, items, rows):
    monkeypatch.setattr("airflow_batch.ui.tables.MOST_COLUMNS", 3)
    tab.run([stage("same", "json_transform", {"data": "{{input.items}}"})], {"items": items})
    assert csv_rows(tab.http.get("stages/same/output.csv")) == rows


def test_the_groups_of_format_1_still_open(tab, tmp_path, use_store):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "store-v1", tmp_path / "old")
    use_store(tmp_path / "old" / "work")
    (group,) = stage_status(StoredRun.find(open_store(), "orders", "failed"), "each").errors
    below = "../../../orders/runs/failed/stages/each"
    page = tab.get(f"{below}/failures", stage=group.stage, type=group.type, shape=group.shape)
    assert (page["total"], indices(page)) == (1, [group.index])
    outcomes = ("succeeded", "failed", "filtered", "unprocessed")
    assert [indices(tab.get(f"{below}/records", outcome=each)) for each in outcomes] == [[1, 2, 3], [4], [0], [5, 6]]


class Endless(LazyList):
    def blocks(self):
        while True:
            yield [{"text": "x" * 1000}] * 30


def test_a_csv_is_written_at_its_readers_pace_and_stops_with_it():
    threads = threading.active_count()
    pieces, size = _csv(Endless(), {"text": None}), 0
    tracemalloc.start()
    while size < 20_000_000:
        size += len(next(pieces))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    pieces.close()
    assert peak < 2_000_000
    assert threading.active_count() <= threads


SCALARS = st.none() | st.booleans() | st.integers() | st.text(max_size=8)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(SCALARS.map(str), inner))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(VALUES)
def test_a_short_preview_is_the_values_json(value):
    assert json.loads(item_text([value], 10**6)) == [value]
    preview = preview_of({"value": value})
    assert preview.is_whole
    assert json.loads(preview.json) == {"value": value}


@pytest.mark.parametrize(
    "value",
    ["x" * 10**6, {"x" * 10**6: 1}, [{"x" * 10**6: 1}], [{"a": [0] * 10**5}], dict.fromkeys(map(str, range(10**4)))],
    ids=["text", "key", "column", "cell", "keys"],
)
def test_a_huge_value_has_a_small_preview(value):
    preview = preview_of(value)
    assert len(repr(preview)) < 30_000
    assert not preview.is_whole


@pytest.mark.parametrize(
    "path",
    [
        "stages/%2E%2E/output",
        "stages/..%2F..%2Fresult/output",
        "stages/nothing/failures",
        "../%2E%2E/status",
        "../%2E%2E/result",
        "../../../../static/%2E%2E",
        "../../../../static/..%2Fapp.py",
    ],
)
def test_an_id_names_nothing_outside_its_run(tab, path):
    failing(tab, "check", [0])
    assert tab.http.get(str(tab.http.base_url.join(path))).status_code == 404


def test_the_page_may_load_only_its_own_files(tab):
    page = tab.http.get("")
    assert "default-src 'none'; script-src 'self';" in page.headers["Content-Security-Policy"]
    script = tab.http.get("http://127.0.0.1/batch/static/main.js")
    assert script.headers["Content-Type"].startswith("text/javascript")
