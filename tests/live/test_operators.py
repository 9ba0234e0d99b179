"""The providers' operators within real tasks. `make test-versions` runs this on the oldest and the newest Airflow."""

import json
import os
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest

from dev.local_airflow import DagRun
from tests.support.http_server import HttpServer
from tests.support.operators import BASH, HTTP, ITEM, S3_COPY, S3_HOOK, S3_KEY, SFTP, SQL, TRIGGER, method, operator
from tests.support.running import loop, stage

pytestmark = pytest.mark.slow

OPS = """
import os, pathlib, signal
from airflow.sdk import BaseOperator, Variable, get_current_context

HERE = pathlib.Path(__file__).parent

class Greet(BaseOperator):
    def __init__(self, name, **kwargs):
        super().__init__(**kwargs)
        self.name = name

    def execute(self, context):
        get_current_context()["ti"].xcom_push("name", self.name)
        return [Variable.get("greeting"), context["ti"].xcom_pull(key="name"), context["dag"].dag_id]

def crash_once(value):
    if not (HERE / "crashed").exists():
        (HERE / "crashed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return value
"""
BY_HAND = """
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG
from airflow_batch import ForEachOperator

with DAG("over-operator", default_args={"output_processor": int}):
    args = {"bash_command": 'echo "$N"', "env": {"N": "{{ context.item }}"}}
    ForEachOperator.over("echo", items=list(range(300)), operator=BashOperator, args=args, items_per_task=300)
"""
IN_PROCESS = """
from airflow.sdk import DAG, Variable
from airflow_batch import ForEachOperator

with DAG("in-process"):
    ForEachOperator.over("read", items=["local"] * 30, handler=lambda key: Variable.get(key), parallel=True)
"""
CHILD = """
from airflow.sdk import DAG, task

with DAG("operators-child"):
    task(lambda params: 1 / params["n"], task_id="divide")()
"""


def connect(airflow, conn_id, value):
    fields = json.loads(value)
    fields["extra"] = json.dumps(fields.get("extra", {}))
    airflow.request("POST", "/connections", json={"connection_id": conn_id, **fields})
    return conn_id


def test_the_providers_operators_and_a_hook_share_one_parallel_loop(airflow, s3, sftp, tmp_path):
    names = [f"n{number}" for number in range(12)]
    for name in names:
        s3.put(name, name.encode())
        (tmp_path / name).write_text(name)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.execute("CREATE TABLE seen (name text)")
    airflow.request("POST", "/variables", json={"key": "greeting", "value": "hello"})
    aws = {"aws_conn_id": connect(airflow, "op_s3", os.environ[f"AIRFLOW_CONN_{s3.conn_id.upper()}"])}
    shop = connect(airflow, "op_shop", json.dumps({"conn_type": "sqlite", "host": str(tmp_path / "shop.db")}))
    put = {
        "ssh_conn_id": connect(airflow, "op_sftp", sftp.connection(no_host_key_check=True)),
        "local_filepath": f"{tmp_path}/{ITEM}",
    }
    with HttpServer() as server:
        server.routes["/name"] = lambda request: request.query["name"]
        get = {"http_conn_id": connect(airflow, "op_api", server.connection()), "endpoint": "name", "method": "GET"}
        copy = s3.url(f"copies/{ITEM}")
        stages = [
            operator(HTTP, {**get, "data": {"name": ITEM}}, id="get"),
            operator(HTTP, {**get, "data": {"name": ITEM}, "deferrable": True}, id="deferred"),
            operator(SQL, {"conn_id": shop, "sql": "INSERT INTO seen VALUES (?)", "parameters": [ITEM]}, id="insert"),
            operator(S3_KEY, {**aws, "bucket_key": s3.url(ITEM)}, id="poked"),
            # The last record's copy is what the others wait for.
            operator(S3_COPY, {**aws, "source_bucket_key": s3.url(ITEM), "dest_bucket_key": copy}, id="copy"),
            operator(S3_KEY, {**aws, "bucket_key": s3.url("copies/n11"), "deferrable": True, "poke_interval": 0.5}),
            method(S3_HOOK, "read_key", aws, {"key": copy}, id="read"),
            operator(SFTP, {**put, "remote_filepath": f"/{ITEM}"}, id="put"),
            operator("ops:Greet", {"name": ITEM}, id="greet"),
        ]
        outputs = [f"{{{{ stages.{name}.output }}}}" for name in ("get", "deferred", "read", "greet")]
        stages.append(stage("all", "json_transform", {"data": outputs}))
        pipeline = {"stages": loop(*stages, items=names, parallel=True, items_per_task=12), "tasks": "one"}
        airflow.drop("providers", pipeline, {"ops.py": OPS})
        run = airflow.trigger("providers")
        assert run.wait() == "success", run.log()

    assert run.xcom() == [[f'"{name}"', f'"{name}"', name, ["hello", name, "providers"]] for name in names]
    assert sftp.listing() == sorted(names)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        assert sorted(name for (name,) in database.execute("SELECT name FROM seen")) == sorted(names)
    assert run.xcom(key="name") is None
    assert "outside of the Task Runner" not in run.log()


def test_over_takes_an_operator_and_its_log_stays_short(airflow):
    (airflow.dags / "over_operator.py").write_text(BY_HAND)
    run = airflow.trigger("over-operator")

    assert run.wait() == "success", run.log()
    assert run.xcom("echo") == list(range(300))
    assert run.log("echo.ranges").count("Running command") == 1


def test_dags_test_finds_variables_from_many_threads(airflow):
    airflow.request("POST", "/variables", json={"key": "local", "value": "here"})
    (airflow.dags / "in_process.py").write_text(IN_PROCESS)
    airflow.dag("in-process")
    command = [airflow.python, "-m", "airflow", "dags", "test", "in-process"]
    done = subprocess.run(command, env=airflow.env, capture_output=True, text=True)

    assert "30 succeeded, 0 failed" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]


def test_each_record_starts_one_run_through_a_crash_and_a_redrive(airflow):
    (airflow.dags / "operators_child.py").write_text(CHILD)
    airflow.dag("operators-child")
    airflow.unpause("operators-child")
    args = {"trigger_dag_id": "{{ context.item.dag }}", "conf": {"n": "{{ context.item.n }}"}}
    start = operator(TRIGGER, {**args, "wait_for_completion": True, "poke_interval": 1})
    crash = stage("crash", "python", {"callable": "ops:crash_once"})
    items = [{"dag": "operators-child", "n": 1}, {"dag": "operators-child", "n": 0}, {"dag": "absent", "n": 1}]
    stages = loop(start, crash, items=items, parallel=True, items_per_task=3, max_failed_records=2)
    result = "{{ [stages.each.output, stages.each.failures[*].type] }}"
    airflow.drop("parent", {"stages": stages, "result": result, "tasks": "one"}, {"ops.py": OPS})

    def children():
        found = airflow.request("GET", "/dags/operators-child/dagRuns")["dag_runs"]
        return {each["conf"]["n"]: each["dag_run_id"] for each in found} | {"count": len(found)}

    run = airflow.trigger("parent")
    assert run.wait() == "success", run.log()
    started = children()
    assert run.xcom() == [[started[1]], ["DagRunFailedError", "AirflowFailException"]]
    assert "There is no DAG 'absent'." in run.log()

    airflow.request("PATCH", DagRun(airflow, "operators-child", started[0]).path, json={"state": "success"})
    run.clear()
    assert run.wait() == "success", run.log()
    assert run.xcom()[0] == [started[1], started[0]]
    assert children() == {**started, "count": 2}


def test_sigterm_reaches_the_operators_on_kill(airflow, tmp_path):
    script = (
        "trap 'touch killed; exit 1' TERM; [ -e killed ] && exit; echo $PPID > draft; mv draft pid; sleep 99 & wait"
    )
    bash = operator(BASH, {"bash_command": script, "cwd": str(tmp_path)})
    airflow.drop("stopped", {"stages": loop(bash, items=[1])})
    run = airflow.trigger("stopped")

    os.kill(
        int(airflow.until("the command", lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())),
        signal.SIGTERM,
    )

    airflow.until("on_kill", (tmp_path / "killed").exists)
    assert run.wait() == "success", run.log()
