"""Pipelines with effects on a running Airflow, and stories about them that run side by side."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from tests.support.running import stage

HANDLERS = """
import ctypes, os, pathlib, time

HERE = pathlib.Path(__file__).parent

def numbers(count):
    yield from range(count)

def effect(item, name, pause=0):
    while (HERE / f"hold-{item}").exists():
        time.sleep(0.05)
    if (HERE / f"refuse-{name}-{item}").exists():
        raise ValueError(f"{item} is refused")
    if (HERE / f"segfault-{item}").exists():
        ctypes.string_at(0)
    if (HERE / f"exit-{item}").exists():
        os._exit(0)
    time.sleep(pause)
    with (HERE / name).open("a") as effects:
        effects.write(f"{item} {os.getpid()}\\n")
    return item
"""
SOON = {"default_args": {"retry_delay": "1s"}}
_AT_ONCE = 8


def effect(name="effects", **args):
    return stage(
        name, "python", {"callable": "handlers:effect", "args": {"item": "{{record.value}}", "name": name, **args}}
    )


class Scene:
    """A pipeline in the dags folder, a run of it, and what its handler has done."""

    def __init__(self, airflow, name, stages, /, refuse=(), files=None, conf=None, run_id=None, **keys):
        self.airflow, self.name, self.keys, self.folder = airflow, name, keys, airflow.dags / name
        self.edit(stages, {"handlers.py": HANDLERS, **(files or {})} | {f"refuse-{each}": "" for each in refuse})
        self.run = airflow.trigger(name, conf, run_id)

    def edit(self, stages, files=None, **keys):
        self.airflow.drop(self.name, {"stages": stages, "airflow": SOON, **self.keys, **keys}, files)

    def mend(self):
        for obstacle in [*self.folder.glob("refuse-*"), *self.folder.glob("hold-*")]:
            obstacle.unlink()

    def lines(self, name="effects"):
        path = self.folder / name
        return [tuple(map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []

    def effects(self, name="effects"):
        return sorted(item for item, _ in self.lines(name))

    def wait_for_effects(self, count):
        self.airflow.until("effects", lambda: len(self.lines()) >= count, pause=0.05)

    def clear(self, *tasks, **options):
        self.run.clear(*tasks, **options)
        return self.run.wait()

    def tab(self, path, method="GET", **arguments):
        return tab(self.run, path, method, **arguments)

    def press_retry(self):
        self.tab("redrive", "POST", json={}).raise_for_status()
        return self.run.wait()


def tab(run, path, method="GET", **arguments):
    """The answer of one of the Batch tab's routes."""
    url = f"{run.airflow.url}/batch/dags/{run.dag_id}/runs/{quote(run.run_id, safe='')}/{path}"
    return run.airflow.api.request(method, url, **arguments)


class Stories:
    """Tests that spend their time waiting for the scheduler, and so are all begun when the first is asked for."""

    def __init__(self):
        self.cases = []
        self._outcomes = {}

    def __call__(self, *layouts):
        """Declares a story, which is given Airflow, a name for its pipeline, and each of these values of `tasks`."""

        def declare(story):
            for layout in layouts:
                self.cases.append(pytest.param((story, layout), id=f"{story.__name__}-{layout}"))
            return story

        return declare

    def check(self, case, airflow, session):
        if not self._outcomes:
            pool, declared = ThreadPoolExecutor(_AT_ONCE), [each.values[0] for each in self.cases]
            selected = [item.callspec.params.get("case") for item in session.items if hasattr(item, "callspec")]
            for story, layout in (each for each in declared if each in selected):
                name = f"{story.__name__[:40]}-{layout}"
                self._outcomes[story, layout] = pool.submit(story, airflow, name, layout)
            pool.shutdown(wait=False)
        self._outcomes[case].result()
