"""Pipeline files and hand-written DAGs on a running scheduler."""

import json
import re
import shutil
from datetime import datetime, timedelta
from itertools import pairwise

import pytest

from airflow_batch import records
from airflow_batch.settings import settings
from dev.local_airflow import DagRun
from tests.support.airflow import ROOT
from tests.support.running import loop, stage

COPY = stage("copy", "json_transform")
HANDLERS = """
import os, pathlib

def note_and_die_once(item):
    here = pathlib.Path(__file__).parent
    if item == "b" and not (here / "died").exists():
        (here / "died").touch()
        os.kill(os.getpid(), 9)
    with (here / "notes").open("a") as notes:
        notes.write(item)

def fail_once():
    if not (tried := pathlib.Path(__file__).with_name("tried")).exists():
        tried.touch()
        raise OSError("not yet")
    return "second time"

def alert(context):
    pathlib.Path(__file__).with_name("alerted").write_text(context["ti"].task_id)

def numbers(count):
    yield from range(count)
"""
HAND_WRITTEN = """
from airflow.sdk import dag, task, task_group
from airflow_batch import FilterOperator, ForEachOperator, JsonTransformOperator, records

@dag(params={"least": 50_000})
def large():
    @task
    def fetch():
        return [{"n": n, "text": "{{ 7*7 }}"} for n in range(30_000)]

    @task
    def last(value):
        *_, final = records(value)
        return final

    @task_group
    def work(items):
        stages = [{"id": "t", "component": "json_transform", "config": {"expression": "merge(@, {n: n * 2})"}}]
        return ForEachOperator.over("double", items=items, loop_stages=stages, parallel=True).output

    kept = FilterOperator(task_id="kept", items=work(fetch()), condition="item.n >= input.least")
    JsonTransformOperator(task_id="count", data={"kept": kept.output}, expression="length(kept)")
    last(kept.output)
    mapped = JsonTransformOperator.partial(task_id="mapped", expression="a").expand(data=[{"a": 1}, {}, {"a": 3}])
    JsonTransformOperator(task_id="joined", data=mapped.output)

large()
"""
PIPELINES = {
    "ordered": {
        "stages": loop(stage("note", "python", {"callable": "handlers:note_and_die_once"}), items=["a", "b", "c", "d"]),
        "airflow": {"default_args": {"retry_delay": "2s"}},
    },
    "timed": {
        "schedule": {"every": "1h"},
        "stages": [stage("when", "json_transform", {"data": "{{run}}"}, airflow={"outlets": ["hourly"]})],
    },
    "follower": {"schedule": {"assets": ["hourly"]}, "stages": [COPY]},
    "many": {
        "stages": [
            stage("make", "python", {"callable": "handlers:numbers", "args": {"count": 5000}}),
            # The pool does not exist, so the plan is made and its tasks never start.
            {**loop(COPY, items="{{stages.make.output}}", items_per_task=1)[0], "airflow": {"pool": "none"}},
            COPY,
        ]
    },
    "waiting": {"stages": [stage("read", "read_file", {"path": "late.jsonl", "wait": "5m"})]},
    "retried": {
        "stages": [
            stage("flaky", "python", {"callable": "handlers:fail_once"}, airflow={"retries": 1, "retry_delay": 0}),
            stage("bad", "json_transform", {"expression": "1 / 0"}, airflow={"on_failure_callback": "handlers:alert"}),
        ]
    },
    "form": {
        "input": {"properties": {"note": {"type": "string"}, "n": {"type": "integer", "default": 3}}},
        "stages": [COPY],
    },
    "cut-off": {
        "stages": [
            stage("small", "read_file", {"path": "cut.json"}),
            # With arguments for its mapped tasks, even a small source is read by one.
            stage("mapped", "read_file", {"path": "cut.json"}, airflow={"priority_weight": 2}),
        ]
    },
    "broken": '{"stages": [{"id": "a", "component": "fliter"}]}',
}


@pytest.fixture(scope="module")
def runs(airflow):
    for name, pipeline in PIPELINES.items():
        airflow.write(name, pipeline, {"handlers.py": HANDLERS, "cut.json": "[1, 2"})
    for example in ("batch-processing.pipeline.json", "hand_written.py"):
        shutil.copy(ROOT / "dags" / example, airflow.dags)
    (airflow.dags / "large.py").write_text(HAND_WRITTEN)
    airflow.parse()
    airflow.unpause("follower")
    airflow.unpause("timed")
    names = ["batch-processing", "ordered", "waiting", "retried", "cut-off", "broken", "hand_written", "large"]
    return {name: airflow.trigger(name) for name in names}


def first_run(airflow, dag_id):
    found = airflow.until("a run", lambda: airflow.request("GET", f"/dags/{dag_id}/dagRuns")["dag_runs"])
    return DagRun(airflow, dag_id, found[0]["dag_run_id"])


def test_the_tutorial_has_a_named_task_for_each_item_in_order(airflow, runs):
    run = runs["batch-processing"]

    assert run.wait() == "success"
    assert list(run.xcom()["summary"].values()) == [8, 4, 2502, 2196, 312.75]
    assert run.xcom("process-items") == run.xcom()["processed_items"]
    assert '"average_value": 312.75' in run.log("result")
    tasks = run.tasks("process-items.ranges")
    assert [task["rendered_map_index"] for task in tasks] == [f"PROD00{n}" for n in range(1, 9)]
    assert all(earlier["end_date"] <= later["start_date"] for earlier, later in pairwise(tasks))


def test_the_code_tab_shows_the_json(airflow, runs):
    source = airflow.request("GET", "/dagSources/batch-processing", headers={"Accept": "application/json"})

    assert json.loads(source["content"])["name"] == "batch-processing"


def test_order_holds_when_an_item_is_killed_and_retried(airflow, runs):
    run = runs["ordered"]

    assert run.wait() == "success"
    assert (airflow.dags / "ordered" / "notes").read_text() == "abcd"
    assert run.tasks("each.ranges")[1]["try_number"] > 1


def test_a_schedule_fires_by_itself_for_the_period_that_ended_and_an_asset_sets_off_another(airflow, runs):
    run = first_run(airflow, "timed")

    assert run.wait() == "success"
    start, end = (datetime.fromisoformat(run.xcom()[f"data_interval_{side}"]) for side in ("start", "end"))
    assert end - start == timedelta(hours=1)
    assert end <= datetime.fromisoformat(run.xcom()["started_at"])
    assert first_run(airflow, "follower").wait() == "success"


def test_a_waiting_reader_frees_its_worker(airflow, runs):
    run = runs["waiting"]
    airflow.until("a pause", lambda: run.tasks("read.split")[0]["state"] == "up_for_reschedule")

    (draft := airflow.dags / "waiting" / "draft").write_text("1\n2\n")
    draft.rename(draft.with_name("late.jsonl"))

    assert run.wait() == "success"
    assert run.xcom("read") == [1, 2]


def test_a_stage_retries_errors_only_if_asked_and_calls_its_callback(airflow, runs):
    run = runs["retried"]

    assert run.wait() == "failed"
    assert run.xcom("flaky") == "second time"
    assert run.tasks("bad")[0]["try_number"] == 1
    assert (airflow.dags / "retried" / "alerted").read_text() == "bad"
    assert "Stage 'bad' failed" in run.log("result")


def test_the_result_gives_the_reason_why_a_range_broke_off(runs):
    run = runs["cut-off"]

    assert run.wait() == "failed"
    for name in ("small", "mapped"):
        assert re.search(f"Stage '{name}' failed: .*cut.json", run.log("result"))
    assert [task["state"] for task in run.tasks("mapped.ranges")] == ["failed"]


def test_records_are_counted_in_the_metrics(airflow, runs, metrics):
    assert runs["batch-processing"].wait() == "success"

    ours = [line for line in metrics() if line.startswith("airflow.batch.records.succeeded,")]
    counts = [
        line.rpartition(":")[2] for line in ours if "dag_id=batch-processing" in line and "stage=process-" in line
    ]
    assert counts == ["1|c"] * 8


def test_a_broken_file_is_a_dag_that_explains_itself(airflow, runs):
    assert runs["broken"].wait() == "failed"
    assert "Did you mean 'filter'?" in runs["broken"].log("result")
    assert "broken.pipeline.json, line 1" in airflow.dag("broken")["doc_md"]
    assert airflow.request("GET", "/importErrors")["import_errors"] == []


def test_an_empty_form_field_is_no_input_and_a_misspelt_one_is_refused(airflow, runs):
    empty, misspelt = airflow.trigger("form", {"note": None, "n": 4}), airflow.trigger("form", {"nte": "x"})

    assert (empty.wait(), empty.xcom()) == ("success", {"n": 4})
    assert misspelt.wait() == "failed"
    assert "Did you mean 'note'?" in misspelt.log("result")


def test_the_hand_written_example(runs):
    run = runs["hand_written"]

    assert run.wait() == "success"
    assert run.xcom("total") == 960
    assert [task["rendered_map_index"] for task in run.tasks("double.ranges")] == [f"order {n}" for n in range(1, 6)]
    assert [run.xcom("ids", index) for index in range(5)] == [1, 2, 3, 4, 5]


def test_long_lists_pass_between_operators_as_references(airflow, runs, monkeypatch):
    run = runs["large"]

    assert run.wait() == "success", run.log()
    assert run.xcom("count") == 5000
    assert run.xcom("last") == {"n": 59_998, "text": "{{ 7*7 }}"}
    assert run.xcom("joined") == [1, None, 3]
    reference = run.xcom("work.double")
    assert len(json.dumps(reference)) < 1000
    monkeypatch.setattr("airflow_batch.store.settings", lambda: type(settings())(work_store=f"{airflow.home}/batch"))
    assert sum(1 for _ in records(reference)) == reference["count"] == 30_000


def test_5000_items_at_one_to_a_task_stay_within_the_map_limit(airflow, runs):
    run = airflow.trigger("many")
    try:
        labels = airflow.until("the plan", lambda: run.xcom("each.split"))
    finally:
        airflow.request("PATCH", run.path, json={"state": "failed"})

    assert (len(labels), labels[0], labels[-1]) == (1000, "0-4", "4995-4999")
