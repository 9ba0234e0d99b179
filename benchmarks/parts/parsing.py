"""Filling a DagBag in a fresh process: from pipelines, from dag-factory's YAML, and as one task does."""

import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import yaml

from benchmarks.harness import PEERS, ROOT, Bench, Command, Row, call, faster, row
from benchmarks.pipelines import TUTORIAL

DAGS = 200
_DAG_FACTORY_LOADER = """# Airflow DAGs, from YAML.
from pathlib import Path

from dagfactory import load_yaml_dags

load_yaml_dags(globals(), dags_folder=str(Path(__file__).parent))
"""


def _pipelines(bench: Bench, count: int) -> Path:
    folder = bench.folder()
    (folder / "loader.py").write_text((ROOT / "dags/batch_pipelines.py").read_text())
    for number in range(count):
        # Each has an expression of its own, so that no cache can serve them all.
        text = json.dumps(TUTORIAL | {"name": f"dag-{number}"}, indent=2).replace("total_items", f"total_{number}")
        text = text.replace("processed_at", f"at_{number}").replace("is_high_value", f"is_high_{number}")
        (folder / f"dag-{number}.pipeline.json").write_text(text)
    return folder


def _yaml_files(bench: Bench, count: int, tasks_each: int) -> Path:
    folder = bench.folder()
    (folder / "loader.py").write_text(_DAG_FACTORY_LOADER)
    tasks = {
        f"task-{number}": {
            "operator": "airflow.providers.standard.operators.python.PythonOperator",
            "python_callable": "benchmarks.peers.loops.handler",
            "dependencies": [],
        }
        for number in range(tasks_each)
    }
    for before, after in pairwise(tasks):
        tasks[after]["dependencies"] = [before]
    params = {name: schema["default"] for name, schema in TUTORIAL["input"]["properties"].items()}
    dag = {"description": TUTORIAL["description"], "schedule": None, "params": params, "tasks": tasks}
    for number in range(count):
        (folder / f"dag-{number}.yaml").write_text(yaml.safe_dump({f"dag-{number}": dag}))
    return folder


def _parse(folder: Path, **env: str) -> Command:
    return call("timed:dag_bag", folder, env={"AIRFLOW__CORE__DAGS_FOLDER": str(folder), **env}, times_itself=True)


def dag_bag(bench: Bench) -> Iterator[Row]:
    pipelines = _parse(_pipelines(bench, count := bench.size(DAGS)))
    tasks = bench.measure(pipelines)[0].answer["dag-0"]
    us, them = bench.race(pipelines, _parse(_yaml_files(bench, count, tasks), PYTHONPATH=f"{ROOT}:{PEERS}"))
    yield faster(f"Parse {count} DAGs of {tasks} tasks", us, "dag-factory", them, 2)


def in_task(bench: Bench) -> Iterator[Row]:
    count = bench.size(DAGS)
    parses = (_parse(_pipelines(bench, files), _AIRFLOW_PARSING_CONTEXT_DAG_ID="dag-0") for files in (count, 1))
    many, one = bench.race(*parses)
    case, met = f"A task's own parse, among {count} files", many.seconds <= 1.1 * one.seconds
    yield row(case, many, "Itself, with one file", one, "at most 1.1x the time", met)


CASES = {"dagbag": dag_bag, "task": in_task}
