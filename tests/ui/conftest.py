"""The tab over a real work store, mounted on a stand-in for Airflow's API. `test_in_airflow` has the real one."""

import shutil
import socket
import threading
from contextlib import suppress

import pytest
import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.testclient import TestClient

from airflow_batch.engine.stages.base import runner_class
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import InvalidInputError
from airflow_batch.settings import settings
from airflow_batch.store import open_store
from airflow_batch.ui.app import Tab
from airflow_batch.ui.rest import Visitor
from tests.support.running import RUN_ID, lay_out, redrive, run

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
]
PATIENCE = 60_000


class StandIn:
    def __init__(self, folder):
        self.folder, self.state, self.tasks, self.cleared, self.may_clear = folder, "success", {}, [], True
        self.dag, self.conf, self.errors = {"is_paused": False}, {}, {}
        root = self.app = FastAPI()
        self.dag_runs, self.paused, self.hidden = [], set(), set()
        """The runs that Airflow lists, the latest first, and the DAGs that are paused or not the visitor's to read."""
        root.get("/api/v2/dags")(self._dags)
        root.get("/api/v2/dags/{dag_id}/dagRuns")(self._dag_runs)
        root.get("/api/v2/dags/{dag_id}")(lambda: self.dag)
        root.get("/api/v2/dags/{dag_id}/details")(lambda: self.dag)
        root.get("/api/v2/dags/{dag_id}/dagRuns/{run_id}/taskInstances/{task_id}/xcomEntries/error")(self._error)
        root.get("/api/v2/dags/{dag_id}/dagRuns/{run_id}")(self._dag_run)
        root.get("/api/v2/dags/{dag_id}/dagRuns/{run_id}/taskInstances")(self._task_instances)
        root.post("/api/v2/dags/{dag_id}/clearTaskInstances")(self._clear)
        root.mount("/batch", Tab(signed_in=self._visitor, reader_of_dag=self._visitor))
        self.http = TestClient(root, base_url=f"http://127.0.0.1/batch/dags/test/runs/{RUN_ID}/")

    def run(self, stages, input=None, files=None, workers=1, schema=None, run_id=None, **keys):
        """Runs a pipeline, and gives it the tasks of a run that has succeeded."""
        pipeline = {"stages": stages, **keys, **({"input": schema} if schema else {})}
        self.tasks = {"start": ["StartOperator", "success"], "result": ["ResultOperator", "success"]}
        for stage in lay_out(pipeline, self.folder).stages.values():
            self.tasks[stage.id] = ["CollectOperator" if runner_class(stage).is_ranged else "StageOperator", "success"]
            if runner_class(stage).is_ranged:
                self.tasks[f"{stage.id}.split"] = ["SplitOperator", "success"]
        if keys.get("tasks") == "one":
            self.tasks = {"result": ["PipelineOperator", "success"]}
        self.pipeline, self.errors = pipeline, {}
        try:
            run(pipeline, self.folder, input, files, workers, run_id, store=open_store(create=True))
        except InvalidInputError as error:
            self.errors[first := next(iter(self.tasks))] = str(error)
            self.set("failed", dict.fromkeys(self.tasks, "upstream_failed") | {first: "failed"})
        except BatchError:
            pass

    def run_again(self, files=None):
        """What the tasks do once they have been cleared."""
        with suppress(BatchError):
            redrive(self.pipeline, self.folder, files)

    def set(self, state, tasks):
        self.state = state
        for task_id, task_state in tasks.items():
            self.tasks[task_id][1] = task_state

    def get(self, path, **params):
        return self.http.get(path, params=params).raise_for_status().json()

    def stages(self):
        return {stage["task_id"]: stage["status"] for stage in self.get("status")["stages"]}

    def redrive(self):
        return self.http.post("redrive", json={})

    def lists(self, run_id, state="success", dag_id="test", **more):
        self.dag_runs.insert(0, {"dag_id": dag_id, "dag_run_id": run_id, "state": state, **more})

    def _visitor(self):
        return Visitor("token", self.may_clear, lambda dag_ids: set(dag_ids) - self.hidden)

    def _dags(self, offset: int, last_dag_run_state: str | None = None):
        last = {run["dag_id"]: run["state"] for run in reversed(self.dag_runs)}
        names = sorted(name for name in last if last_dag_run_state in (None, last[name]))
        dags = [{"dag_id": name, "is_paused": name in self.paused} for name in names]
        return {"dags": dags[offset : offset + 3], "total_entries": len(dags)}

    def _dag_runs(self, dag_id: str, offset: int = 0, state: str | None = None):
        runs = [run for run in self.dag_runs if dag_id in ("~", run["dag_id"]) and state in (None, run["state"])]
        return {"dag_runs": runs[offset:], "total_entries": len(runs)}

    def _dag_run(self, run_id: str):
        if run_id != RUN_ID:
            raise HTTPException(404, "No such run")
        return {"state": self.state, "conf": self.conf}

    def _error(self, task_id: str):
        if task_id not in self.errors:
            raise HTTPException(404, "No such XCom")
        return {"value": self.errors[task_id]}

    def _task_instances(self, offset: int):
        tasks = [{"task_id": name, "operator": kind, "state": state} for name, (kind, state) in self.tasks.items()]
        return {"task_instances": tasks[offset : offset + 3], "total_entries": len(tasks)}

    async def _clear(self, request: Request):
        self.cleared.append(await request.json())
        return {}


@pytest.fixture
def use_store(monkeypatch):
    def use(location, conn_id=""):
        monkeypatch.setenv("AIRFLOW__BATCH__WORK_STORE", str(location))
        monkeypatch.setenv("AIRFLOW__BATCH__WORK_STORE_CONN_ID", conn_id)
        settings.cache_clear()

    yield use
    settings.cache_clear()


@pytest.fixture
def tab(tmp_path, use_store):
    use_store(tmp_path / "work")
    return StandIn(tmp_path)


@pytest.fixture
def tab_url(tab):
    """The address of the tab's page, served on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(tab.app, log_config=None, ws="none", lifespan="off"))
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/batch/dags/test/runs/{RUN_ID}/"
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not on the PATH.")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
