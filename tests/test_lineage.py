"""What OpenLineage's own listener reports of our tasks."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.airflow import ROOT
from tests.support.postgres import Postgres
from tests.support.running import loop, stage

PROVIDER = ROOT / ".venv" / "lineage"
"""The provider is kept apart, as it is a plugin that every task of every test would import."""
LAYOUTS = ("per_stage", "one")
RUN = """
from airflow.dag_processing.dagbag import DagBag
for dag in DagBag().dags.values():
    assert dag.test(run_conf={"day": "monday"}).state == "success"
"""


@pytest.mark.slow
@pytest.mark.skipif(not PROVIDER.exists(), reason="`make test-slow` installs OpenLineage's provider")
def test_files_and_tables_are_reported_in_both_layouts(tmp_path, s3):
    (dags := tmp_path / "dags").mkdir()
    shutil.copy(ROOT / "dags" / "batch_pipelines.py", dags)
    s3.put("in/a.jsonl", b'{"id": 1, "region": "north"}\n')
    orders = "{{ stages.read.output }}"
    copy = "INSERT INTO audit.seen SELECT id FROM orders WHERE id = :id"
    stages = [
        stage("read", "read_file", {"path": f"s3://{s3.conn_id}@{s3.name}/in/*.jsonl"}),
        stage("load", "write_table", {"data": orders, "conn_id": "db", "table": "orders", "key": "id"}),
        stage("local", "write_table", {"data": orders, "sqlite": "shop.db", "table": "orders", "key": "id"}),
        stage("parts", "write_file", {"data": orders, "path": "out/{{ input.day }}/{{ item.region }}.csv"}),
        stage("never", "write_file", {"data": orders, "path": "never.csv"}, when="input.day == 'sunday'"),
        *loop(
            stage("note", "sql", {"conn_id": "db", "query": copy, "params": {"id": "{{ context.item }}"}}), items=[1]
        ),
    ]
    stages[5]["depends_on"] = ["load"]
    for layout in LAYOUTS:
        (dags / f"{layout}.pipeline.json").write_text(json.dumps({"stages": stages, "tasks": layout}))
    transport = {"type": "file", "log_file_path": str(tmp_path / "events.jsonl"), "append": True}
    with Postgres() as postgres:
        postgres.execute("CREATE SCHEMA audit; CREATE TABLE audit.seen (id int)")
        env = os.environ | {"AIRFLOW_HOME": str(tmp_path), "AIRFLOW_CONN_DB": postgres.connection()}
        env |= {"PYTHONPATH": str(PROVIDER), "AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps(transport)}
        for command in ([Path(sys.executable).with_name("airflow"), "db", "migrate"], [sys.executable, "-c", RUN]):
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]

    reported = {
        event["job"]["name"]: {(side, each["namespace"], each["name"]) for side in sides for each in event[side]}
        for event in map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines())
        if event["eventType"] == "COMPLETE" and (sides := [side for side in ("inputs", "outputs") if event.get(side)])
    }
    database = f"postgres://127.0.0.1:{postgres.port}"
    by_stage = {
        "read": {("inputs", f"s3://{s3.name}", "in")},
        "load": {("outputs", database, "postgres.public.orders")},
        "local": {("outputs", f"sqlite://{dags}/shop.db", "orders")},
        "parts": {("outputs", "file", f"{dags}/out/monday")},
        "each": {("inputs", database, "postgres.public.orders"), ("outputs", database, "postgres.audit.seen")},
    }
    expected = {f"per_stage.{name}": datasets for name, datasets in by_stage.items()}
    assert reported == {**expected, "one.result": set().union(*by_stage.values())}


@pytest.mark.slow
def test_a_dag_imports_neither_lineage_nor_the_operators_that_it_names(tmp_path):
    config = {"class": "airflow.providers.standard.operators.bash:BashOperator", "args": {"bash_command": "true"}}
    (tmp_path / "it.pipeline.json").write_text(json.dumps({"stages": [stage("op", "operator", config)]}))
    (loader := tmp_path / "loader.py").write_text(
        "import sys\nfrom airflow_batch import load_dags\nload_dags(found := globals())\n"
        "assert any('op' in getattr(each, 'task_dict', ()) for each in list(found.values()))\n"
        "names = ('openlineage', 'operators.lineage', 'operators.bash', 'services.operators')\n"
        "assert not [module for module in sys.modules if any(name in module for name in names)]\n"
    )
    done = subprocess.run([sys.executable, loader], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
