import io
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from airflow_batch.engine.recovery.retention import remove
from airflow_batch.engine.state.outcomes import Attempt
from airflow_batch.factory.broken import INVALID_TAG
from airflow_batch.factory.documentation import problems_docs
from airflow_batch.store.local import LocalStore
from tests.support.running import handlers, loop, stage, stored_run

INVERT = stage("invert", "json_transform", {"expression": "1 / @"})
COUNT = stage("count", "json_transform", {"data": "{{stages.each.output}}", "expression": "length(@)"})
ITEMS = {"items": [1, 0, 2, 4]}
LOOP_TASKS = ["each.split", "each.ranges", "each"]


def tolerant(tab):
    tab.run([*loop(INVERT, max_failed_records=-1), COUNT], ITEMS)


def test_a_finished_run(tab):
    tolerant(tab)
    status = tab.get("status")
    each = status["stages"][0]["status"]
    assert [(view["task_id"], view["component"]) for view in status["stages"]] == [
        ("each", "foreach"),
        ("count", "json_transform"),
    ]
    assert (each["state"], each["total"], each["fraction"]) == ("succeeded", 4, 1)
    assert each["counts"] == {"succeeded": 3, "failed": 1, "filtered": 0, "skipped": 0}
    assert [(group["stage"], group["count"], group["index"]) for group in each["errors"]] == [("invert", 1, 1)]
    assert status["has_result"]
    assert tab.get("result")["json"] == "3"


def test_a_store_on_s3(tab, use_store, s3):
    use_store(s3.url("work"), s3.conn_id)
    tolerant(tab)
    assert s3.listing()
    assert tab.stages()["each"]["counts"]["failed"] == 1
    assert json.loads(tab.http.get("stages/each/failures.jsonl").text)["item"] == 0
    assert [each["item"] for each in tab.get("stages/each/records", outcome="succeeded")["records"]] == ["1", "2", "4"]
    assert [each["index"] for each in tab.get("search", text="0.25")["records"]] == [3]


def test_a_killed_stage_is_alive_only_while_airflow_says_so(tab, tmp_path):
    tolerant(tab)
    run = stored_run(tmp_path)
    run.store.delete(f"{Attempt.latest(run.store, run.stage_folder('each')).folder}/outcome.json")
    tab.set("running", {"each": None, "count": None, "result": None})
    assert [each["state"] for each in tab.stages().values()] == ["running", "waiting"]
    tab.set("failed", {})
    each, count = tab.stages().values()
    assert (each["state"], each["running"], each["seconds_left"], count["state"]) == ("failed", [], None, "not_run")
    assert "cut off" in each["error"]


def test_what_was_cleared_is_not_shown_as_done(tab):
    tolerant(tab)
    tab.set("queued", {"count": None, "result": None})
    assert [(each["state"], each["has_output"]) for each in tab.stages().values()] == [
        ("succeeded", True),
        ("waiting", False),
    ]
    assert not tab.get("status")["has_result"]


CHARGE = """
import pathlib
from tests.support.running import handlers

class Charge:
    def prepare(self):
        if pathlib.Path(__file__).with_name("down").exists():
            raise RuntimeError("no connection")

    def process(self, n):
        return handlers.charge(n)
"""


def charging(tab, monkeypatch, **keys):
    """Of 40 records, each fourth fails."""
    monkeypatch.setattr(handlers, "charge", lambda n: 1 / (n % 4), raising=False)
    body = stage("charge", "python", {"callable": "charging:Charge"})
    each = loop(body, items="{{stages.rows.output}}", max_failed_records=-1, block_size=3, items_per_task=20)
    rows = stage("rows", "read_file", {"path": "rows.json"})
    tab.run([rows, *each], files={"charging.py": CHARGE, "rows.json": json.dumps(list(range(40)))}, **keys)


@pytest.mark.parametrize("files", [{}, {"rows.json": json.dumps([41, *range(1, 40)])}], ids=["same", "mended"])
def test_successes_never_fall_during_a_retry(tab, monkeypatch, files):
    charging(tab, monkeypatch)
    seen = []

    def charge(n):
        each, page = tab.stages()["each"], tab.get("stages/each/records", outcome="succeeded")
        assert (each["state"], each["errors"], page["total"]) == ("running", [], each["counts"]["succeeded"])
        seen.append(page["total"])

    handlers.charge = charge
    tab.set("running", {"each": None})
    tab.run_again(files)
    assert (len(seen), seen[0], sorted(seen)) == (10, 30, seen)
    assert seen[-1] >= 38


def test_a_retry_that_cannot_start_leaves_the_counts_and_the_failures(tab, monkeypatch):
    charging(tab, monkeypatch)
    before = tab.stages()["each"]
    tab.run_again({"down": ""})
    tab.set("failed", {"each": "failed", "result": "failed"})
    after = tab.stages()["each"]
    assert "no connection" in after["error"]
    assert (after["counts"], after["errors"]) == (before["counts"], before["errors"])
    assert tab.get("stages/each/failures")["total"] == after["counts"]["failed"] == 10


def test_a_retry_on_a_paused_dag_keeps_its_failures_in_view(tab):
    tolerant(tab)
    tab.dag["is_paused"] = True
    tab.set("queued", dict.fromkeys(["each.split", "each", "count", "result"]))
    each = tab.stages()["each"]
    assert (tab.get("status")["is_paused"], each["state"], each["counts"]["failed"]) == (True, "waiting", 1)
    assert len(each["errors"]) == 1


@pytest.mark.parametrize("tasks", ["per_stage", "one"])
def test_a_wrong_input_shows_its_reason_and_is_not_retried(tab, tasks):
    tab.run(loop(INVERT), {"items": 5}, schema={"properties": {"items": {"type": "array"}}}, tasks=tasks)
    status = tab.get("status")
    assert (status["notice"], status["log"]) == ("This run did not start", next(iter(tab.tasks)))
    assert "items" in status["error"]
    assert "trigger a new one" in tab.redrive().text
    assert not tab.cleared


def test_a_number_that_airflow_cannot_send_is_named(tab):
    tab.tasks, tab.state, tab.conf = {"start": ["StartOperator", "queued"]}, "running", {"a": [1, {"b": 10**22}]}
    assert "the number at conf.a[1].b needs more than 64 bits" in tab.get("status")["error"]


def test_a_broken_file_refuses_a_retry_until_it_is_mended(tab):
    tolerant(tab)
    tab.dag |= {"tags": [{"name": INVALID_TAG}], "doc_md": problems_docs("line 3: no such key")}
    assert "line 3: no such key" in tab.redrive().json()["detail"]
    tab.dag["tags"] = []
    assert tab.redrive().status_code == 200


def test_a_run_that_failed_on_a_broken_file_is_retried_once_that_is_mended(tab):
    tab.tasks, tab.state = {"result": ["InvalidPipelineOperator", "failed"]}, "failed"
    tab.errors["result"] = "line 3: no such key"
    assert tab.get("status")["error"] == "line 3: no such key"
    assert tab.redrive().json() == {"stages": ["result"]}


def test_each_stage_names_the_log_that_says_most(tab):
    tolerant(tab)
    assert [(view["log"], view["ranges_task"]) for view in tab.get("status")["stages"]] == [
        ("each", "each.ranges"),
        ("count", None),
    ]
    tab.set("failed", {"each.split": "failed", "each": "failed", "count": "upstream_failed"})
    assert [view["log"] for view in tab.get("status")["stages"]] == ["each.split", None]


def test_a_run_in_one_task(tab):
    tab.run([*loop(INVERT), COUNT], ITEMS, tasks="one")
    tab.set("failed", {"result": "failed"})
    for _ in range(2):
        views = tab.get("status")["stages"]
        assert [(view["status"]["state"], view["log"]) for view in views] == [
            ("failed", "result"),
            ("not_run", "result"),
        ]
        assert tab.redrive().json() == {"stages": ["each"]}
        assert tab.cleared.pop()["task_ids"] == ["result"]
        tab.run_again()

    tab.run([*loop(INVERT), COUNT], {"items": [1]}, tasks="one")
    tab.set("success", {"result": "success"})
    assert tab.get("status")["has_result"]
    assert tab.redrive().status_code == 409  # A clear would start it afresh.


def test_other_dags_and_runs_without_records_get_a_sentence(tab, tmp_path, use_store):
    tolerant(tab)
    remove(stored_run(tmp_path))
    assert "cleaned" in tab.get("status")["notice"]
    assert tab.http.get("result").status_code == 404
    use_store(tmp_path / "elsewhere")
    assert "cannot reach the work store" in tab.get("status")["notice"]
    tab.set("queued", {"start": None})
    assert "about to start" in tab.get("status")["notice"]

    use_store(tmp_path / "test.pipeline.json")
    answer = tab.http.get("status")
    assert answer.status_code == 503
    assert "cannot reach the work store" in answer.text
    assert str(tmp_path) not in answer.text
    tab.tasks = {"start": ["EmptyOperator", "success"]}
    assert "no batch stages" in tab.get("status")["notice"]


def test_redrive_clears_what_is_unsettled_and_never_the_start(tab):
    tolerant(tab)
    assert tab.redrive().json() == {"stages": ["each"]}
    (cleared,) = tab.cleared
    assert cleared["task_ids"] == LOOP_TASKS
    assert (cleared["include_downstream"], cleared["run_on_latest_version"], cleared["dry_run"]) == (True, True, False)


def test_redrive_of_a_failed_loop(tab):
    tab.run([*loop(INVERT), COUNT], ITEMS)
    tab.set("failed", {"each": "failed", "count": "upstream_failed", "result": "failed"})
    assert "max_failed_records" in tab.stages()["each"]["error"]
    assert tab.redrive().json() == {"stages": ["each"]}
    assert tab.cleared[0]["task_ids"] == [*LOOP_TASKS, "count"]


def test_redrive_of_a_failed_result(tab):
    tab.run(loop(INVERT), {"items": [1]}, result="{{stages.each.output[5]}}")
    tab.set("failed", {"result": "failed"})
    assert "result" in tab.get("status")["error"]
    assert tab.redrive().json() == {"stages": ["result"]}


def test_the_start_is_cleared_only_if_no_work_would_be_dropped(tab, tmp_path):
    tolerant(tab)
    tab.set("failed", {"start": "failed"})
    assert tab.redrive().status_code == 409
    remove(stored_run(tmp_path))
    tab.redrive()
    assert [each["task_ids"] for each in tab.cleared] == [["start"]]


def test_a_hand_written_loop_is_found_by_its_tasks(tab, tmp_path):
    tab.run(loop(INVERT, id="group__each", max_failed_records=-1), ITEMS)
    run = stored_run(tmp_path)
    run.manifest.path, run.manifest.stages = None, {}
    run.store.save(f"{run.home}/pin.json", run.manifest)
    tab.tasks = {
        "batch_start": ["StartOperator", "success"],
        "group.each.split": ["SplitOperator", "success"],
        "group.each": ["CollectOperator", "success"],
        "other.split": ["SplitOperator", "skipped"],
        "other": ["CollectOperator", "skipped"],
    }
    assert {name: each["state"] for name, each in tab.stages().items()} == {
        "group.each": "succeeded",
        "other": "not_run",
    }
    tab.redrive()
    assert tab.cleared[0]["task_ids"] == [f"group.{task}" for task in LOOP_TASKS]


@pytest.mark.parametrize(("sets", "status"), [(True, 409), (False, 200)])
def test_a_green_loop_that_sets_variables_is_refused(tab, sets, status):
    body = [INVERT, stage("keep", "variable_set", {"name": "last", "value": "{{record.value}}"})][: 1 + sets]
    tab.run(loop(*body, max_failed_records=-1, variables={"last": 0}), ITEMS)
    answer = tab.redrive()
    assert (answer.status_code, "sets variables" in answer.text, not tab.cleared) == (status, sets, sets)


def test_redrive_is_refused(tab):
    tolerant(tab)
    assert tab.http.post("redrive", data={"from": "a form"}).status_code == 403
    assert tab.http.post("redrive", json={}, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    tab.may_clear = False
    assert tab.redrive().status_code == 403
    tab.may_clear, tab.state = True, "running"
    assert tab.redrive().status_code == 409
    tab.state = "success"
    tab.run(loop(INVERT), {"items": [1]})
    assert tab.redrive().status_code == 409
    assert not tab.cleared


def test_opening_reads_no_more_of_a_big_run_than_of_a_small_one(tab, monkeypatch):
    reads = Counter()

    class CountedFile(io.FileIO):
        def readinto(self, buffer):
            reads["bytes"] += (size := super().readinto(buffer))
            return size

        def readall(self):
            reads["bytes"] += len(data := super().readall())
            return data

    def counted_open(store, key):
        reads["operations"] += 1
        return io.BufferedReader(CountedFile(path)) if (path := Path(store.address(key))).exists() else None

    def counted_names(store, folder, names=LocalStore.names):
        reads["operations"] += 1
        return names(store, folder)

    def cost(records):
        rows = "".join(f'{{"n": {n % 100}, "note": "{"x" * 80}"}}\n' for n in range(records))
        body = stage("invert", "json_transform", {"expression": "{n: 1 / n, note: note}"})
        each = loop(body, items="{{stages.rows.output}}", max_failed_records=-1)
        tab.run([stage("rows", "read_file", {"path": "rows.jsonl"}), *each], files={"rows.jsonl": rows})
        reads.clear()
        with monkeypatch.context() as patch:
            patch.setattr(LocalStore, "open", counted_open)
            patch.setattr(LocalStore, "names", counted_names)
            assert tab.stages()["each"]["counts"]["failed"] == records // 100
            assert tab.get("result")["count"] == records - records // 100
        return reads.copy()

    small, big = cost(1_000), cost(200_000)
    assert big["operations"] == small["operations"]
    assert big["bytes"] < 1.5 * small["bytes"] < 100_000


def test_the_plugin_adds_nothing_to_a_task(tmp_path):
    script = (
        "import sys, airflow.plugins_manager; before = set(sys.modules); import airflow_batch.plugin;"
        "print(*sorted(set(sys.modules) - before))"
    )
    done = subprocess.run([sys.executable, "-c", script], env={"AIRFLOW_HOME": str(tmp_path)}, capture_output=True)
    for_the_note = {"airflow_batch.notes", "airflow.listeners", "airflow._shared.listeners"}
    assert set(done.stdout.decode().splitlines()[-1].split()) <= {
        "airflow_batch",
        "airflow_batch.plugin",
        *for_the_note,
    }
