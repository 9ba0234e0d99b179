"""A DAG run as a contender: timed by its own start and end, on one Airflow that all of them share."""

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest.mock import patch

import httpx
import psutil

from airflow_batch.xcom import resolve
from benchmarks.harness import ENVIRONMENT, ROOT, Bench, BenchError, Measure
from benchmarks.parts.columns import JOBS
from benchmarks.peers import formats
from benchmarks.pipelines import FAILING, FILES, TUTORIAL, file_to_file
from dev.local_airflow import DagRun, LocalAirflow

ONE_TASK = {**FILES, "name": "files-in-one-task", "tasks": "one"}
TABLE = {**file_to_file(*JOBS["select"], name="result.parquet"), "name": "table"}
TABLE_IN_ONE = {**TABLE, "name": "table-in-one-task", "tasks": "one"}


class RunFailedError(BenchError):
    pass


@contextmanager
def start_airflow(bench: Bench) -> Iterator[LocalAirflow]:
    folder = bench.folder()
    dags = shutil.copytree(ROOT / "benchmarks/dags", folder / "dags")
    shutil.copy(ROOT / "dags/batch_pipelines.py", dags)
    parallel = deepcopy(TUTORIAL)
    parallel["name"] += "-parallel"
    parallel["stages"][0]["config"]["parallel"] = True
    for pipeline in (FILES, ONE_TASK, TUTORIAL, FAILING, parallel, TABLE, TABLE_IN_ONE):
        (dags / f"{pipeline['name']}.pipeline.json").write_text(json.dumps(pipeline))
    with LocalAirflow(folder / "home", dags, env=ENVIRONMENT) as airflow:
        yield airflow


@dataclass
class Dag:
    airflow: LocalAirflow = field(repr=False)
    dag_id: str
    source: Path
    limit: float = 1800

    def run(self, folder: Path, verbose: bool) -> Measure:
        # The tutorial takes its items as the run's input and returns its lists, where the others use files.
        inline = self.dag_id.startswith(TUTORIAL["name"]) and self.dag_id != FILES["name"]
        paths = {"source": str(self.source), "target": str(folder / "out")}
        run = self.airflow.trigger(self.dag_id, {"items": list(formats.read(str(self.source)))} if inline else paths)
        if verbose:
            print(f"  {self.dag_id} {run.run_id} on {self.source}, in {self.airflow.home}", file=sys.stderr)
        seconds, mb = self._watch(run)
        with patch.dict(os.environ, AIRFLOW_HOME=str(self.airflow.home)):
            answer = resolve(run.xcom())
            if inline:
                formats.write(answer["processed_items"], f"{paths['target']}/processed.jsonl")
                formats.write(answer["high_value_items"], f"{paths['target']}/high-value.jsonl")
                answer = answer["summary"]
        if not verbose:
            self.airflow.request("DELETE", run.path)
            shutil.rmtree(self.airflow.home / "batch", ignore_errors=True)
        return Measure(seconds, mb, answer)

    def _watch(self, run: DagRun) -> tuple[float, float]:
        deadline, mb = time.monotonic() + self.limit, 0.0
        while not (state := _ended(run)):
            self.airflow.check()
            if time.monotonic() > deadline:
                with suppress(httpx.TransportError):
                    self.airflow.request("PATCH", run.path, json={"state": "failed"})
                raise RunFailedError(f"{self.dag_id} was still running after {self.limit:g} s")
            for _ in range(8):  # Asking Airflow costs it more than looking at its processes does.
                mb = max([mb, *self._peaks()])
                time.sleep(0.25)
        seconds = (
            datetime.fromisoformat(state["end_date"]) - datetime.fromisoformat(state["start_date"])
        ).total_seconds()
        if state["state"] == "failed":
            raise RunFailedError(f"{self.dag_id} failed after {seconds:.0f} s, {_cause(run)}")
        return seconds, mb

    def _peaks(self) -> Iterator[float]:
        """In MB, of the tasks: the processes below the executor's workers, which are below the scheduler."""
        scheduler = psutil.Process(self.airflow.processes["scheduler"].pid)
        for process in scheduler.children(recursive=True):
            with suppress(psutil.Error, OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if process.ppid() != scheduler.pid and (peak := re.search(r"VmHWM:\s*(\d+)", status)):
                    yield int(peak[1]) / 1024


def _ended(run: DagRun) -> Any:
    with suppress(httpx.TransportError):  # Large XComs can keep the API server from answering.
        return state if (state := run.get())["state"] in ("success", "failed") else None
    return None


def _cause(run: DagRun) -> str:
    failed: list[Any] = run.get("/taskInstances", state="failed")["task_instances"]
    if not failed:
        return "with no failed task"
    lines = run.log(task_id := failed[0]["task_id"]).splitlines() or ["it left no log"]
    errors = [line for line in lines if "Error" in line or "exception" in line]
    return f"in the task {task_id}: {(errors or lines)[-1]:.300}"
