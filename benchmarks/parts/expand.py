"""An operator for each record on a running Airflow, beside `.expand()` of the same operator.

`.expand()` would take most of an hour over our number of records, so each side's whole run is divided by its own.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from benchmarks.harness import ENVIRONMENT, ROOT, Bench, BenchError, Measure, Row, faster, row
from benchmarks.on_airflow import Dag
from benchmarks.pipelines import Json, loop, reading, stage
from dev.local_airflow import LocalAirflow

EXPANDED = """
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG, task

from benchmarks.peers import formats
from benchmarks.peers.operators import Echo


@task
def numbers(as_env, params):
    count = sum(1 for _ in formats.read(params["source"]))
    return [{"N": str(number)} if as_env else number for number in range(count)]


@task
def result(outputs):
    return sum(map(int, outputs[:]))


with DAG("expand-bash"):
    result(BashOperator.partial(task_id="op", bash_command='echo "$N"').expand(env=numbers(True)).output)

with DAG("expand-wait"):
    result(Echo.partial(task_id="op", seconds=0.02).expand(value=numbers(False)).output)
"""
INDEX = "{{context.index}}"


def _pipeline(target: str, args: Json, **config: object) -> Json:
    each = stage("op", "operator", args=args, **{"class": target})
    return reading(*loop(each, **config), result="{{sum(stages.work.output[*].to_number(@))}}")


PIPELINES = {
    "bash": _pipeline(
        "airflow.providers.standard.operators.bash:BashOperator", {"bash_command": 'echo "$N"', "env": {"N": INDEX}}
    ),
    "wait": _pipeline("benchmarks.peers.operators:Echo", {"value": INDEX, "seconds": 0.02}),
    "deferred": _pipeline(
        "benchmarks.peers.operators:Later", {"value": INDEX, "seconds": 10}, max_parallel=5000, items_per_task=5000
    ),
}


@contextmanager
def _airflow(bench: Bench) -> Iterator[LocalAirflow]:
    (dags := (folder := bench.folder()) / "dags").mkdir()
    shutil.copy(ROOT / "dags/batch_pipelines.py", dags)
    (dags / "expanded.py").write_text(EXPANDED)
    for name, pipeline in PIPELINES.items():
        (dags / f"{name}.pipeline.json").write_text(json.dumps(pipeline))
    with LocalAirflow(folder / "home", dags, env=ENVIRONMENT) as airflow:
        yield airflow


def _run(bench: Bench, dag_id: str, count: int) -> Measure:
    [measure] = bench.measure(Dag(bench.server(_airflow), dag_id, bench.file("items.jsonl", count)), repeat=1)
    if measure.answer != sum(range(count)):
        raise BenchError(f"{dag_id} gave {measure.answer} for {count} records.")
    return measure


@dataclass
class Case:
    title: str
    dag_id: str
    times: float

    def __call__(self, bench: Bench) -> Iterator[Row]:
        counts = {self.dag_id: bench.size(5000), f"expand-{self.dag_id}": bench.size(120)}
        us, them = (Measure((run := _run(bench, *each)).seconds / each[1], run.mb) for each in counts.items())
        note = "Whole runs of {:,} and {:,} records.".format(*counts.values())
        yield faster(f"{self.title}, for each record", us, ".expand()", them, self.times, note)


def deferred(bench: Bench) -> Iterator[Row]:
    us = _run(bench, "deferred", count := bench.size(5000))
    yield row(f"{count:,} deferred waits of 10 s in one task", us, "", None, "under 400 MB", us.mb < 400)


CASES = {"bash": Case("BashOperator", "bash", 20), "wait": Case("An operator that waits 20 ms", "wait", 50)}
CASES["deferred"] = deferred
