"""Runs on CeleryExecutor, with PostgreSQL as Airflow's database and S3 as the work store."""

import json
import re
from collections import Counter, defaultdict, namedtuple

import pytest

from airflow_batch import records
from airflow_batch.store import key_part
from tests.support.http_server import HttpServer
from tests.support.postgres import Postgres
from tests.support.recipes import Services, deploy, supplier_snapshot
from tests.support.running import loop, stage

pytestmark = pytest.mark.slow

TOTAL = 200_000
HANDLER = """
import os
import time


class Ledger:
    def __init__(self, ledger, brake):
        self.file = os.open(ledger, os.O_WRONLY | os.O_APPEND)
        self.brake, self.worker = brake, os.path.basename(os.environ["AIRFLOW_HOME"])

    def process(self, order):
        if os.path.exists(self.brake):
            time.sleep(0.01)
        os.write(self.file, f"{order['id']} {self.worker} {time.time()}\\n".encode())
        return {"id": order["id"], "double": 2 * order["id"]}
"""
Effect = namedtuple("Effect", "record worker time")

# What XCom would refuse, interpret or change. In JSON text, so that comparing also sees key order and types.
AWKWARD = json.dumps(
    [
        {"text": "a\0b", "\0": 1},
        {"__classname__": "decimal.Decimal", "__version__": 1, "__data__": "1.5"},
        {"__type": "datetime", "__var": 0},
        {"large": 2**70, "small": -(2**70)},
        {"float": 1e300},
        {"zebra": 1, "apple": 2, "b": 3},
    ]
)
HAND_WRITTEN = """
import json

from airflow.sdk import dag, task
from airflow.sdk.exceptions import AirflowSkipException

from airflow_batch import FilterOperator, ForEachOperator, JsonTransformOperator, records


@dag
def by_hand():
    @task
    def as_text(value):
        return json.dumps(list(records(value)))

    @task
    def skip():
        raise AirflowSkipException

    made = JsonTransformOperator(task_id="made", data=AWKWARD, expression="from_json(@)")
    kept = FilterOperator(task_id="kept", items=made.output, condition="true")
    looped = ForEachOperator.over("looped", items=kept.output, handler=dict, items_per_task=100)
    as_text(JsonTransformOperator(task_id="last", data=looped.output).output)

    texts = ['{"zebra": 1, "apple": 2}', "null", '"a\\\\u0000b"']
    each = JsonTransformOperator.partial(task_id="each", expression="from_json(@)").expand(data=texts)
    ordered = JsonTransformOperator(task_id="ordered", data=texts[0], expression="from_json(@)")
    skipped = skip() >> JsonTransformOperator(task_id="skipped", data=1)
    joined = {"each": each.output, "ordered": ordered.output, "skipped": skipped.output}
    JsonTransformOperator(task_id="joined", data=joined, expression="to_string(@)", trigger_rule="none_failed")


by_hand()
""".replace("AWKWARD", repr(AWKWARD))


def succeeds(run):
    assert run.wait() == "success", run.log()
    return run


def effects_in(ledger):
    lines = (line.split() for line in ledger.read_text().split("\n")[:-1])
    return [Effect(int(record), worker, float(time)) for record, worker, time in lines]


def commits_by_range(bucket):
    return Counter(match[1] for key in bucket.listing() if (match := re.search(r"/stages/(each-.*)/commits/", key)))


def test_a_run_survives_the_loss_of_a_worker(cluster, tmp_path):
    # With the brake on, a range would take minutes, so the kill cannot come too late.
    ledger, brake, bucket = tmp_path / "ledger", tmp_path / "brake", cluster.bucket
    ledger.touch()
    brake.touch()
    bucket.put("orders.jsonl", "".join(f'{{"id": {number}}}\n' for number in range(TOTAL)))
    login = {"conn_id": bucket.conn_id}
    book = stage("book", "python", {"callable": "ledger:Ledger", "init": {"ledger": str(ledger), "brake": str(brake)}})
    stages = [
        stage("orders", "read_file", {"path": bucket.url("orders.jsonl"), **login}),
        *loop(book, items="{{stages.orders.output}}", parallel=True, max_parallel=4),
        stage("save", "write_file", {"data": "{{stages.each.output}}", "path": bucket.url("out.jsonl"), **login}),
    ]
    cluster.drop("load", {"stages": stages, "result": "{{stages.each.stats}}"}, {"ledger.py": HANDLER})
    run = cluster.trigger("load")

    def both_ranges_have_checkpoints():
        assert run.get()["state"] != "failed", run.log()
        return sum(commits >= 5 for commits in commits_by_range(bucket).values()) == 2

    cluster.until("checkpoints", both_ranges_have_checkpoints, pause=1)
    cluster.stop("worker-1", grace=0)
    brake.unlink()
    try:
        succeeds(run)
    finally:
        cluster.start_worker("worker-1")

    results = list(map(json.loads, bucket.get("out.jsonl").splitlines()))
    assert results == [{"id": number, "double": 2 * number} for number in range(TOTAL)]
    assert run.xcom().items() >= {"total": TOTAL, "succeeded": TOTAL, "failed": 0, "unprocessed": 0}.items()
    assert sorted(task["try_number"] for task in run.tasks("each.ranges")) == [1, 2]

    by_worker = defaultdict(list)
    for effect in effects_in(ledger):
        by_worker[effect.worker].append(effect)
    dead, survivor = ({effect.record for effect in by_worker[name]} for name in ("worker-1", "worker-2"))
    assert dead | survivor == set(range(TOTAL))
    assert len(dead) + len(survivor) == sum(map(len, by_worker.values())), "A worker repeated its own effects"
    repeated = [effect.time for effect in by_worker["worker-1"] if effect.record in survivor]
    assert len(repeated) < len(dead) / 2
    # A second between checkpoints, and the time that a busy machine takes to upload one.
    assert max(repeated, default=0) - min(repeated, default=0) < 3


def test_a_memory_on_s3_lasts_from_day_to_day(cluster, tmp_path):
    with HttpServer() as api, Postgres() as database:
        services = Services(api, database, tmp_path)
        runs = deploy(cluster, services, {"supplier-snapshot": "per_stage"})

        supplier_snapshot(runs["supplier-snapshot"], services)

    assert any(key.startswith(f"work/memory/{key_part('supplier-snapshot')}/") for key in cluster.bucket.listing())


def test_a_worker_that_does_not_share_the_store_names_the_setting(cluster):
    cluster.start_worker("stray", queue="stray", env={"AIRFLOW__BATCH__WORK_STORE": ""})
    try:
        cluster.drop("apart", {"stages": [stage("it", "json_transform", {"data": 1}, airflow={"queue": "stray"})]})
        run = cluster.trigger("apart")
        assert run.wait() == "failed"
    finally:
        cluster.stop("stray")
    assert "[batch] work_store" in run.log("it")
    assert str(cluster.home.with_name("stray") / "batch") in run.log("it")


def test_awkward_data_passes_between_stages(cluster):
    stages = [
        stage("made", "json_transform", {"data": AWKWARD, "expression": "from_json(@)"}),
        *loop(stage("same", "json_transform"), items="{{stages.made.output}}", items_per_task=100),
    ]
    cluster.drop("awkward", {"stages": stages, "result": "{{stages.each.output}}"})
    assert json.dumps(list(records(succeeds(cluster.trigger("awkward")).xcom()))) == AWKWARD


@pytest.fixture(scope="module")
def hand_written(cluster):
    (cluster.dags / "by_hand.py").write_text(HAND_WRITTEN)
    return succeeds(cluster.trigger("by_hand"))


def test_awkward_data_passes_between_operators(hand_written):
    assert hand_written.xcom("as_text") == AWKWARD


def test_mapped_results_keep_their_places_and_key_order(hand_written):
    ordered = {"zebra": 1, "apple": 2}
    expected = {"each": [ordered, None, "a\0b"], "ordered": ordered, "skipped": None}
    assert json.dumps(json.loads(hand_written.xcom("joined"))) == json.dumps(expected)


def test_nul_in_a_pipeline_harms_no_dag(cluster):
    schema = {"properties": {"text": {"type": "string", "default": "a\0b", "description": "c\0d", "title": "e\0f"}}}
    stages = [stage("it", "json_transform", {"data": "{{input.text}}"}, description="g\0h")]
    cluster.write("nul", {"description": "i\0j", "input": schema, "stages": stages, "result": ["{{stages.it.output}}"]})
    cluster.write("nul-tag", {"tags": ["k\0l"], "stages": [stage("it", "json_transform")]})
    cluster.drop("neighbour", {"description": "Unharmed", "stages": [stage("it", "json_transform")]})

    assert cluster.dag("neighbour")["description"] == "Unharmed"
    assert r"cannot store \u0000 in a tag" in cluster.dag("nul-tag")["description"]
    assert cluster.request("GET", "/importErrors")["import_errors"] == []
    assert list(records(succeeds(cluster.trigger("nul")).xcom())) == ["a\0b"]
