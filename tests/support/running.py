"""Runs pipelines in the test's own process."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from airflow_batch.engine.runners.local import LocalRunner, open_run, redriven
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.lists.streaming import json_pieces
from airflow_batch.pipeline import load_pipeline
from airflow_batch.store import open_store

RUN_ID = "test"


def stage(id, component, config=None, **keys):
    return {"id": id, "component": component, "config": config or {}, **keys}


def loop(*stages, id="each", items="{{input.items}}", **config):
    """A foreach and its stages."""
    return [stage(id, "foreach", {"items": items, "loop_stages": [each["id"] for each in stages], **config}), *stages]


def lay_out(pipeline, folder, files=None):
    for name, content in {"test.pipeline.json": json.dumps(pipeline), **(files or {})}.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_pipeline(folder / "test.pipeline.json")


def plain(value):
    return json.loads(b"".join(json_pieces(value)))


def run(pipeline, folder, input=None, files=None, workers=1, run_id=None, store=None):
    """The run's result. With a `run_id`, an earlier run of that id is resumed."""
    store = store or open_store(str(folder / "work"), create=True)
    opened = open_run(store, lay_out(pipeline, folder, files), run_id or RUN_ID, input, restart=run_id is None)
    return plain(LocalRunner(opened, workers).finish())


def stored_run(folder, run_id=RUN_ID):
    return StoredRun.find(open_store(str(folder / "work")), load_pipeline(folder / "test.pipeline.json").name, run_id)


def redrive(pipeline, folder, files=None, workers=1, run_id=RUN_ID):
    edited = lay_out(pipeline, folder, files)
    return plain(LocalRunner(redriven(stored_run(folder, run_id), edited), workers).finish())


handlers = SimpleNamespace()


def python(id, target, config=None, **keys):
    """A python stage that calls a function or class of the test's own."""
    setattr(handlers, id, target)
    return stage(id, "python", {"callable": f"{__name__}:handlers.{id}", **(config or {})}, **keys)


def transform(id, expression, **keys):
    return stage(id, "json_transform", {"expression": expression}, **keys)


def report(folder, stage_id="each", run_id=RUN_ID):
    """All of `stages.ID`, even of a loop that failed, but for the time that it took."""
    stored = stored_run(folder, run_id)
    outcome = stored.outcome(stage_id)
    members = {name: plain(outcome.member(name, stored.store)) for name in outcome.report}
    members.get("stats", {}).pop("elapsed_seconds", None)
    return members


class CommandLine:
    """The real command, run in a folder that is also its AIRFLOW_HOME and holds test.pipeline.json."""

    def __init__(self, folder):
        self.folder, self._started = folder, []
        self.environment = {name: text for name, text in os.environ.items() if not name.startswith("AIRFLOW")}
        self.environment["AIRFLOW_HOME"] = str(folder)

    def start(self, *arguments, **options):
        command = [Path(sys.executable).with_name("airflow-batch"), *arguments]
        options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
        self._started.append(
            subprocess.Popen(command, cwd=self.folder, env=self.environment, text=True, process_group=0, **options)
        )
        return self._started[-1]

    def __call__(self, *arguments, status=0, input=None, **options):
        """Standard output and standard error."""
        process = self.start(*arguments, **options)
        out, err = process.communicate(input, timeout=120)
        assert (process.returncode, "Traceback" in err) == (status, False), err
        return out, err

    def close(self):
        for process in self._started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
