"""What Airflow's DAG processor makes of a dags folder."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
from airflow.dag_processing.dagbag import BundleDagBag, DagBag
from airflow.sdk import DAG, Asset, CronDataIntervalTimetable, TaskGroup
from airflow.serialization.serialized_objects import DagSerialization, LazyDeserializedDAG
from airflow.timetables.base import TimeRestriction
from airflow.timetables.simple import ContinuousTimetable

from airflow_batch import DAG_TAG, FilterOperator, ForEachOperator, JsonTransformOperator
from airflow_batch.errors import BatchError
from airflow_batch.factory.broken import INVALID_TAG, problems_of
from airflow_batch.operators.sources import local_cache
from airflow_batch.pipeline import find_pipelines
from airflow_batch.store import open_store
from tests.support.airflow import ROOT
from tests.support.running import loop, stage

COPY = stage("copy", "json_transform")
PLAIN = {"stages": [COPY]}
LOADER = (ROOT / "dags" / "batch_pipelines.py").read_text()


@pytest.fixture
def parse(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setattr(sys, "path", [*sys.path])

    def parse(files, loader="batch_pipelines.py"):
        for name, content in files.items():
            path = tmp_path / (name if "." in name else f"{name}.pipeline.json")
            path.parent.mkdir(parents=True, exist_ok=True)
            text = json.dumps(content) if isinstance(content, dict) else content
            path.write_bytes(text.encode() if isinstance(text, str) else text)
        if loader.endswith(".py"):
            (tmp_path / loader).write_text(LOADER)
        bag = BundleDagBag(tmp_path / loader, bundle_path=tmp_path, bundle_name="dags-folder")
        assert bag.import_errors == {}
        for dag in bag.dags.values():
            DagSerialization.from_dict(DagSerialization.to_dict(dag))
        return bag.dags

    return parse


def test_all_the_examples_load():
    bag = DagBag(ROOT / "dags")

    assert bag.import_errors == {}
    assert len(bag.dags) == len(find_pipelines(ROOT / "dags")) + 1
    assert [dag.dag_id for dag in bag.dags.values() if INVALID_TAG in dag.tags] == []


def test_a_loop_is_a_group_whose_last_task_has_its_id(parse):
    each, member = loop(COPY, parallel=True, max_parallel=3)
    each["airflow"] = {"pool": "api", "queue": "big", "outlets": ["done"], "execution_timeout": "15m"}
    dag = parse({"p": {"stages": [each, member, stage("next", "json_transform", depends_on=["each"])]}})["p"]

    assert {task.task_id: task.upstream_task_ids for task in dag.tasks} == {
        "start": set(),
        "each.split": {"start"},
        "each.ranges": {"each.split"},
        "each.ended": {"each.ranges"},
        "each": {"each.split", "each.ended"},
        "next": {"each"},
        "result": {"next"},
    }
    ranges, collect = dag.get_task("each.ranges"), dag.get_task("each")
    assert (ranges.task_type, ranges.pool, ranges.max_active_tis_per_dagrun) == ("ForEachOperator", "api", 3)
    assert (ranges.execution_timeout, ranges.retries, ranges.outlets) == (timedelta(minutes=15), 2, [])
    assert (collect.queue, collect.pool, collect.outlets) == ("big", "api", [Asset("done")])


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


def test_the_second_continuous_run_has_a_logical_date_of_its_own(parse):
    dag = parse({"p": {**PLAIN, "schedule": "@continuous"}})["p"]
    after = partial(ContinuousTimetable().next_dagrun_info, restriction=TimeRestriction(dag.start_date, None, False))

    first = after(last_automated_data_interval=None)

    assert after(last_automated_data_interval=first.data_interval).logical_date > first.logical_date


def test_a_task_is_named_after_its_component(parse):
    stages = [
        COPY,
        stage("keep", "filter", {"items": [], "condition": "item"}),
        stage("log", "logger", {"message": "x"}),
    ]
    dag = parse({"p": {"stages": [*stages, *loop(stage("t", "json_transform"))]}})["p"]

    assert [type(dag.get_task(name)) for name in ("copy", "keep")] == [JsonTransformOperator, FilterOperator]
    assert [dag.get_task(name).operator_name for name in ("log", "each")] == ["logger", "foreach"]
    assert dag.get_task("result").upstream_task_ids == {"copy", "keep", "log", "each"}


def test_one_task_takes_the_default_arguments(parse):
    dag = parse({"p": {"tasks": "one", "stages": loop(COPY), "airflow": {"default_args": {"pool": "api"}}}})["p"]

    assert [(task.task_id, task.task_type, task.pool) for task in dag.tasks] == [("result", "PipelineOperator", "api")]


def test_a_hand_written_loop_finds_its_dag_and_group():
    with DAG("by-hand") as dag, TaskGroup("outer") as outer:
        ForEachOperator.over("a", items=[1], handler=abs)
    ForEachOperator.over("b", items=[1], handler=abs, dag=dag)
    ForEachOperator.over("c", items=[1], handler=abs, task_group=outer)

    assert {"batch_start", "outer.a", "outer.a.split", "b", "b.ranges", "outer.c"} < set(dag.task_ids)
    assert dag.tags == {DAG_TAG}
    with pytest.raises(TypeError, match="needs a DAG"):
        ForEachOperator.over("d", items=[1], handler=abs)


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

    assert (dags["bad"].tags, dags["bad"].task_ids) == ({INVALID_TAG, DAG_TAG}, ["result"])
    assert explanation in dags["bad"].doc_md
    assert dags["good"].task_ids == ["start", "copy", "result"]


NIGHTLY = {"name": "nightly", "schedule": "@daily", "airflow": {"on_failure_callback": "alerts:page"}, **PLAIN}
TYPOS = {
    "a component": json.dumps(NIGHTLY).replace("json_transform", "json_transfrom"),
    "the syntax": json.dumps(NIGHTLY)[:-3],
    "before the name": json.dumps(NIGHTLY).replace('"name"', 'name"'),
    "the schedule": json.dumps(NIGHTLY).replace("@daily", "@dialy"),
    "an emptied file": "",
}


@pytest.mark.parametrize("typo", TYPOS)
def test_a_file_that_breaks_keeps_its_tasks_schedule_and_alerts_but_starts_no_run(parse, typo):
    good = parse({"p": NIGHTLY})["nightly"]

    [(dag_id, dag)] = parse({"p": TYPOS[typo]}).items()

    assert (dag_id, dag.task_ids, dag.timetable) == ("nightly", good.task_ids, good.timetable)
    assert dag.on_failure_callback == good.on_failure_callback
    problems = problems_of({"tags": [{"name": tag} for tag in dag.tags], "doc_md": dag.doc_md})
    assert problems.startswith("p.pipeline.json")
    with pytest.raises(BatchError, match="must be mended") as refusal:
        dag.get_task("start").definition.to_pin(open_store())
    assert problems in str(refusal.value)
    assert INVALID_TAG not in parse({"p": NIGHTLY})["nightly"].tags


def test_a_broken_file_fails_on_the_schedule_that_it_states(parse):
    broken = {**NIGHTLY, "stages": [stage("a", "fliter")]}

    dag = parse({"p": broken})["nightly"]
    assert (dag.task_ids, dag.timetable) == (["result"], CronDataIntervalTimetable("@daily", "UTC"))
    assert dag.on_failure_callback

    parse({"p": NIGHTLY})
    dag = parse({"p": {**broken, "schedule": "@hourly"}})["nightly"]
    assert (dag.task_ids, dag.timetable) == (["start", "copy", "result"], CronDataIntervalTimetable("@hourly", "UTC"))


@pytest.mark.parametrize("typo", TYPOS)
def test_a_worker_on_another_machine_finds_the_source_that_a_run_pinned(parse, monkeypatch, typo):
    parse({"p": NIGHTLY})["nightly"].get_task("start").definition.to_pin(open_store(create=True))
    shutil.rmtree(local_cache().location)
    monkeypatch.setenv("_AIRFLOW_PARSING_CONTEXT_DAG_ID", "nightly")

    monkeypatch.setenv("_AIRFLOW_PARSING_CONTEXT_TASK_ID", "copy")
    assert parse({"p": TYPOS[typo]})["nightly"].get_task("copy").task_type == "JsonTransformOperator"
    monkeypatch.setenv("_AIRFLOW_PARSING_CONTEXT_TASK_ID", "newer")
    assert parse({})["nightly"].get_task("newer").task_type == "InvalidPipelineOperator"


def test_a_stage_may_name_the_executor_of_its_own_team(tmp_path):
    local = "airflow.dag_processing.bundles.local.LocalDagBundle"
    bundles = [
        {"name": team, "classpath": local, "kwargs": {"path": str(tmp_path / team)}, "team_name": team} for team in "ab"
    ]
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "loader.py").write_text(LOADER)
    for name in ("ours", "theirs"):
        pipeline = {"stages": [{**COPY, "airflow": {"executor": name}}]}
        (tmp_path / "a" / f"{name}.pipeline.json").write_text(json.dumps(pipeline))
    env = {
        "AIRFLOW__CORE__MULTI_TEAM": "true",
        "AIRFLOW__CORE__EXECUTOR": "LocalExecutor;a=ours:LocalExecutor;b=theirs:LocalExecutor",
        "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST": json.dumps(bundles),
    }
    program = f"""
from airflow.dag_processing.dagbag import BundleDagBag
bag = BundleDagBag("{tmp_path}/a/loader.py", bundle_path="{tmp_path}/a", bundle_name="a")
assert bag.import_errors == {{}}, bag.import_errors
assert bag.dags["ours"].get_task("copy").executor == "ours"
assert "Unknown executor" in bag.dags["theirs"].doc_md
"""
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | env, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr


def test_a_zipped_loader_finds_its_pipelines_and_follows_the_archive(parse):
    def zipped(files):
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            for name, text in {"zipped_loader.py": LOADER, **files}.items():
                archive.writestr(name, text)
        return parse({"team.zip": content.getvalue()}, loader="team.zip")

    plain = json.dumps(PLAIN)
    dags = zipped({"a.pipeline.json": plain, "sub/b.pipeline.json": plain, "sub/rows.csv": "n", "../out.txt": ""})
    assert sorted(dags) == ["a", "b"]
    assert (dags["b"].source.with_name("rows.csv").read_text(), dags["b"].source.read_text()) == ("n", plain)
    assert list(Path(local_cache().location).rglob("out.txt")) == []

    dags = zipped({"a.pipeline.json": json.dumps({**PLAIN, "description": "Edited."})})
    assert {name: dag.description for name, dag in dags.items()} == {"a": "Edited."}


def test_the_ignore_file_at_the_top_of_a_bundle_counts(parse):
    files = {"team/kept": PLAIN, "team/drafts/a": PLAIN, ".airflowignore": "team/drafts/\n"}

    assert list(parse(files, loader="team/loader.py")) == ["kept"]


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


def test_a_yaml_file_is_a_dag_that_follows_the_files_which_it_includes(parse):
    outer = "stages:\n  - {id: inner, component: include, config: {path: part.yaml}}\n"
    part = "stages:\n  - {id: t, component: json_transform, config: {expression: %s}}\n"

    first = parse({"p.pipeline.yaml": outer, "part.yaml": part % "a", "other": PLAIN})["p"]
    second = parse({"part.yaml": part % "b"})["p"]
    assert LazyDeserializedDAG.from_dag(first).hash != LazyDeserializedDAG.from_dag(second).hash

    dags = parse({"part.yaml": "stages: ["})
    assert [name for name, dag in dags.items() if INVALID_TAG in dag.tags] == ["p"]
    assert dags["p"].task_ids == second.task_ids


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


def test_assets_in_default_args_belong_to_the_first_and_the_last_task(parse):
    defaults = {"outlets": ["done"], "inlets": ["source"]}
    keys = {"stages": loop(COPY), "airflow": {"default_args": defaults}, "publish": [{"asset": "batch"}]}
    for dag in parse({"many": keys, "one": {**keys, "tasks": "one"}}).values():
        assert {task.task_id: task.outlets for task in dag.tasks if task.outlets} == {
            "result": [Asset("batch"), Asset("done")]
        }
        assert [task for task in dag.tasks if task.inlets] == dag.roots
        assert dag.default_args.keys().isdisjoint(defaults)


def test_only_the_last_task_of_an_include_has_its_outlets(parse):
    part = stage("part", "include", {"path": "part.json"}, airflow={"outlets": ["done"], "pool": "p"})
    dag = parse({"p": {"stages": [part]}, "part.json": PLAIN})["p"]

    assert [task.task_id for task in dag.tasks if task.outlets] == ["part"]
    assert dag.get_task("part__copy").pool == "p"


def test_a_schedule_finds_an_asset_by_its_name_or_its_uri(parse):
    whole = {"name": "orders", "uri": "file:///orders"}
    schedules = {"a-name": "orders", "a-uri": "file:///orders", "whole": whole, "foreign": "other"}
    files = {name: {**PLAIN, "schedule": {"assets": [asset]}} for name, asset in schedules.items()}
    dags = parse(files | {"producer": {**PLAIN, "publish": [{"asset": whole}]}})
    conditions = {name: dags[name].timetable.asset_condition.objects[0] for name in schedules}

    assert [conditions[name] for name in ("a-name", "a-uri", "whole")] == [Asset(**whole)] * 3
    assert conditions["foreign"].objects == (Asset("other"), Asset.ref(name="other"))


def test_airflows_private_names_are_used_only_in_compat_modules():
    private = re.compile(r"^\s*(from|import) airflow[\w.]*\.(_\w|execution_time|definitions|serialization)", re.M)
    files = (ROOT / "airflow_batch").rglob("*.py")

    assert {path.name for path in files if private.search(path.read_text())} == {"compat.py"}
