"""What Airflow's DAG processor makes of a dags folder."""

import json
import shutil
import subprocess
import sys
from datetime import timedelta

import pytest
from airflow.dag_processing.dagbag import DagBag
from airflow.sdk import Asset, CronDataIntervalTimetable
from airflow.serialization.serialized_objects import DagSerialization, LazyDeserializedDAG

from airflow_batch.factory.broken import INVALID_TAG
from tests.support.airflow import ROOT
from tests.support.running import loop, stage

COPY = stage("copy", "json_transform")
PLAIN = {"stages": [COPY]}


@pytest.fixture
def parse(tmp_path):
    def parse(files):
        for name, content in files.items():
            path = tmp_path / (name if "." in name else f"{name}.pipeline.json")
            path.parent.mkdir(exist_ok=True)
            text = json.dumps(content) if isinstance(content, dict) else content
            path.write_bytes(text.encode() if isinstance(text, str) else text)
        bag = DagBag(shutil.copy(ROOT / "dags" / "batch_pipelines.py", tmp_path), bundle_path=tmp_path)
        assert bag.import_errors == {}
        for dag in bag.dags.values():
            DagSerialization.from_dict(DagSerialization.to_dict(dag))
        return bag.dags

    return parse


def test_all_the_examples_load():
    bag = DagBag(ROOT / "dags")

    assert bag.import_errors == {}
    assert len(bag.dags) == len(list((ROOT / "dags").glob("*.pipeline.json"))) + 1
    assert [dag.dag_id for dag in bag.dags.values() if INVALID_TAG in dag.tags] == []


def test_a_loop_is_a_group_whose_last_task_has_its_id(parse):
    each, member = loop(COPY, parallel=True, max_parallel=3)
    each["airflow"] = {"pool": "api", "queue": "big", "outlets": ["done"], "execution_timeout": "15m"}
    dag = parse({"p": {"stages": [each, member, stage("next", "json_transform", depends_on=["each"])]}})["p"]

    assert {task.task_id: task.upstream_task_ids for task in dag.tasks} == {
        "start": set(),
        "each.split": {"start"},
        "each.ranges": {"each.split"},
        "each": {"each.split", "each.ranges"},
        "next": {"each"},
        "result": {"start", "each", "next"},
    }
    ranges, collect = dag.get_task("each.ranges"), dag.get_task("each")
    assert (ranges.task_type, ranges.pool, ranges.max_active_tis_per_dagrun) == ("ForEachOperator", "api", 3)
    assert (ranges.execution_timeout, ranges.retries, ranges.outlets) == (timedelta(minutes=15), 2, [])
    assert (collect.queue, collect.pool, collect.outlets) == ("big", "default_pool", [Asset("done")])


def test_stages_may_be_called_start_and_result(parse):
    dag = parse({"p": {"stages": [stage(name, "json_transform") for name in ("start", "result")]}})["p"]

    assert sorted(dag.task_ids) == ["pipeline.result", "pipeline.start", "result", "start"]


def test_cron_has_a_time_zone_and_one_run_at_a_time(parse):
    dag = parse({"p": {**PLAIN, "schedule": "30 2 * * *", "timezone": "Asia/Tokyo", "start_date": "2026-01-01"}})["p"]

    assert dag.timetable == CronDataIntervalTimetable("30 2 * * *", "Asia/Tokyo")
    assert (dag.start_date.isoformat(), dag.max_active_runs, dag.catchup) == ("2025-12-31T15:00:00+00:00", 1, False)


@pytest.mark.parametrize("schedule", ["@daily", "@once", "@continuous", {"every": "15m"}, {"assets": ["s3://a/b"]}])
def test_each_kind_of_schedule(parse, schedule):
    dag = parse({"p": {**PLAIN, "schedule": schedule}})["p"]

    assert INVALID_TAG not in dag.tags
    assert type(dag.timetable).__name__ != "NullTimetable"


def test_the_trigger_form_is_typed(parse):
    properties = {
        "name": {"type": "string", "description": "Whose."},
        "size": {"type": "integer", "minimum": 1, "default": 3},
        "mode": {"type": "string", "enum": ["a", "b"]},
        "anything": {"type": "array"},
        "odd": {"type": "object", "default": {"__classname__": "x"}},
    }
    params = parse({"p": {**PLAIN, "input": {"properties": properties, "required": ["name"]}}})["p"].params
    schemas = {name: params.get_param(name).schema for name in properties}

    assert (schemas["name"], params.get_param("name").description) == ({"type": "string"}, "Whose.")
    assert (schemas["size"], params["size"]) == ({"type": "integer", "minimum": 1}, 3)
    assert schemas["mode"] == {"type": ["string", "null"], "enum": ["a", "b", None]}
    assert "number" in schemas["anything"]["items"]["type"]
    assert params["odd"] is None, "the run's first task fills in a default that Airflow cannot store"


@pytest.mark.parametrize(
    ("content", "explanation"),
    [
        ('{"stages": [', "line 1"),
        (b"\xff\xfe{\0", "UTF-8"),
        ({"stages": [stage("a", "json_transform", {"data": "{{stages.a.output}}"})]}, "depend on itself"),
        ({**PLAIN, "airflow": {"max_active_rnus": 1}}, "max_active_rnus"),
        ({**PLAIN, "airflow": {"max_active_runs": "many"}}, "many"),
        ({**PLAIN, "airflow": {"on_failure_callback": "alert"}}, "module:name"),
        ({**PLAIN, "tags": ["x" * 200]}, "tag"),
        ({"stages": [{**COPY, "airflow": {"pol": "a"}}]}, "stage 'copy'"),
        ({"stages": [{**COPY, "airflow": {"executor": "NoSuchExecutor"}}]}, "NoSuchExecutor"),
        ({"stages": [{**COPY, "airflow": {"execution_timeout": "soon"}}]}, "not a duration"),
        ({"stages": [{**COPY, "airflow": {"pool": {"a": 1}}}]}, "pool"),
    ],
)
def test_a_broken_file_explains_itself_and_harms_no_other(parse, content, explanation):
    dags = parse({"bad": content, "good": PLAIN})

    assert (dags["bad"].tags, dags["bad"].task_ids) == ({INVALID_TAG}, ["result"])
    assert explanation in dags["bad"].doc_md
    assert dags["good"].task_ids == ["start", "copy", "result"]


def test_two_files_with_one_name_are_reported(parse):
    named = {**PLAIN, "name": "sync"}
    dags = parse({"a": named, "sub/b": named})
    assert "a.pipeline.json and sub/b.pipeline.json have the same name" in dags["sync"].doc_md

    dags = parse({"sync": named})
    assert INVALID_TAG not in dags["sync"].tags, "a copy does not stop the file that is called after the DAG"
    assert sum(INVALID_TAG in dag.tags for dag in dags.values()) == 2


def test_ignored_and_hidden_files_are_left_out(parse):
    files = {"kept": PLAIN, "drafts/a": PLAIN, ".airflowignore": "drafts/\n", ".#kept.pipeline.json": "lock"}

    assert list(parse(files)) == ["kept"]


@pytest.mark.parametrize("file", ["wanted", "sub/another-name"])
def test_a_task_builds_only_its_own_dag(parse, monkeypatch, file):
    monkeypatch.setenv("_AIRFLOW_PARSING_CONTEXT_DAG_ID", "wanted")

    assert list(parse({file: {**PLAIN, "name": "wanted"}, "other": PLAIN})) == ["wanted"]


def test_the_dag_gets_a_new_version_when_the_file_changes_and_only_then(parse):
    def version(expression):
        stages = loop(stage("t", "json_transform", {"expression": expression}))
        return LazyDeserializedDAG.from_dag(parse({"p": {"stages": stages}})["p"]).hash

    assert version("a") == version("a") != version("b")


def test_parsing_imports_no_handler(parse):
    python = stage("a", "python", {"callable": "explosive:run"}, airflow={"on_failure_callback": "explosive:alert"})
    dag = parse({"p": {"stages": [python]}, "explosive.py": "raise SystemExit"})["p"]

    assert INVALID_TAG not in dag.tags


def test_it_is_a_plugin_and_a_provider_with_settings():
    program = """
from airflow.configuration import conf
from airflow.plugins_manager import get_plugin_info
from airflow.providers_manager import ProvidersManager
ProvidersManager().initialize_providers_configuration()
assert "airflow-batch" in ProvidersManager().providers
assert "airflow_batch" in [plugin["name"] for plugin in get_plugin_info()]
assert conf.getint("batch", "max_list_mb") == 256
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)

    assert done.returncode == 0, done.stderr
