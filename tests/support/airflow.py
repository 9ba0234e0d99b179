"""A running Airflow with a dags folder of its own, which tests drop files into."""

import json
import os
import shutil
import sys
import threading
from pathlib import Path

from dev.local_airflow import LocalAirflow

ROOT = Path(__file__).parents[2]
PYTHON = os.environ.get("TEST_AIRFLOW_PYTHON", sys.executable)
"""`make test-versions` points this at environments with other versions of Airflow."""
QUICK = {
    "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "true",
    "AIRFLOW__CORE__MIN_SERIALIZED_DAG_UPDATE_INTERVAL": "0",
    "AIRFLOW__CORE__PARALLELISM": "4",
    # Parsing all the time would take one of the cores, so `drop` asks for it.
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    "AIRFLOW__DAG_PROCESSOR__REFRESH_INTERVAL": "3",
    "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "0.3",
    # On a busy machine, a worker often sees that its task has ended only at the next heartbeat.
    "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "1",
    "AIRFLOW__BATCH__RANGES": "2",
    "PRELOAD_AIRFLOW_BATCH": "yes",
}
ANCHOR = {"stages": [{"id": "it", "component": "json_transform"}]}


class TestAirflow(LocalAirflow):
    """Not started yet: use it as a context manager."""

    __test__ = False

    def __init__(self, folder, env=None, prefix=""):
        (dags := folder / "dags").mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / "dags" / "batch_pipelines.py", dags)
        super().__init__(folder / "home", dags, env=QUICK | (env or {}), prefix=prefix, python=PYTHON)
        self._anchors, self._anchoring = 0, threading.Lock()
        self.write("anchor", ANCHOR)

    def write(self, name, pipeline, files=None):
        """Puts a pipeline, and the files beside it, in a folder of its own. Returns that folder."""
        text = pipeline if isinstance(pipeline, str) else json.dumps(pipeline)
        for file, content in {**(files or {}), f"{name}.pipeline.json": text}.items():
            (path := self.dags / name / file).parent.mkdir(parents=True, exist_ok=True)
            (draft := path.with_name(f".{path.name}")).write_text(content, encoding="utf-8")
            draft.replace(path)  # Airflow may be reading it.
        return self.dags / name

    def parse(self):
        """Has the loader parsed again, and waits for that."""
        # A parse that is under way may have missed the latest files, so wait for one that has seen a new anchor.
        with self._anchoring:
            self._anchors = mark = self._anchors + 1
            self.write("anchor", {**ANCHOR, "description": str(mark)})

        def parsed():
            anchor = self.dag("anchor")
            if not (is_parsed := int(anchor["description"] or 0) >= mark):
                self.api.put(f"/parseDagFile/{anchor['file_token']}")
            return is_parsed

        self.until("the loader to be parsed", parsed, pause=1)

    def drop(self, name, pipeline, files=None):
        folder = self.write(name, pipeline, files)
        self.parse()
        return folder
