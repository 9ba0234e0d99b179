"""How long the Batch page and a key's history take in a store of many runs, without the answers of Airflow's API.

One pipeline has all its runs. Each of the others is a copy of its index and of one run, which is all that the page
reads of a pipeline. So the store is made in a minute, and not in hours.
"""

import json
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from airflow_batch.engine.runners.local import LocalRunner, open_run
from airflow_batch.engine.search.history import History
from airflow_batch.pipeline import parse_pipeline
from airflow_batch.store import key_part, open_store
from benchmarks.bucket import bucket
from benchmarks.harness import Bench, Row, call, row

_KEYS_PER_RUN = 1000
_PIPELINE = {
    "name": "pipeline-0",
    "stages": [
        {"id": "each", "component": "foreach", "config": {"items": "{{input.ids}}", "key": "@", "loop_stages": ["it"]}},
        {"id": "it", "component": "json_transform"},
    ],
}


def _names(count: int) -> list[str]:
    return [f"pipeline-{number}" for number in range(count)]


def _store(bench: Bench) -> Path:
    store = open_store(str(folder := bench.folder()), create=True)
    pipeline = parse_pipeline(json.dumps(_PIPELINE), folder / "many.pipeline.json")
    for number in range(bench.size(500)):  # Each key is in ten runs in a row.
        ids = [f"SO-{number * _KEYS_PER_RUN // 10 + place}" for place in range(_KEYS_PER_RUN)]
        LocalRunner(open_run(store, pipeline, f"run-{number}", {"ids": ids})).finish()
    first, *others = map(key_part, _names(bench.size(200)))
    for other in others:
        shutil.copytree(folder / "index" / first, folder / "index" / other, ignore=shutil.ignore_patterns("keys*"))
        (folder / "runs" / other).mkdir()
        shutil.copy(next(folder.glob(f"runs/{first}/*/pin.json")), folder / "runs" / other)
    return folder


def upload(folder: str, url: str) -> None:
    store = open_store(url)
    for key in (source := open_store(folder)).sizes("index") | source.sizes("runs"):
        store.put(key, source.get(key) or b"")


def look(what: str, location: str, pipelines: str) -> dict[str, Any]:
    """The second of two looks is timed, as an API server has its modules imported and its connections open."""
    from airflow_batch.ui.pipelines import pipeline_rows
    from airflow_batch.ui.rest import Dag

    for _ in range(2):
        started, store = time.perf_counter(), open_store(location)
        if what == "page":
            found = len(pipeline_rows(store, [Dag(name) for name in _names(int(pipelines))], []))
        else:
            history = History(store, "pipeline-0")
            history.look_up(f"SO-{_KEYS_PER_RUN - 1}", with_skipped=False)
            found = len(history.events(0, 10)) + len(history.last_sent())
    assert found > 1
    return {"seconds": time.perf_counter() - started, "answer": found}


def looks(is_on_s3: bool, bench: Bench) -> Iterator[Row]:
    location, environment, pipelines = str(bench.once(_store)), dict[str, str](), bench.size(200)
    if is_on_s3:
        environment = bench.server(bucket)
        call("parts.overview:upload", location, location := "s3://bench/many", env=environment).run(
            bench.folder(), False
        )
    place, most = ("S3 on loopback", 3) if is_on_s3 else ("a folder", 1)
    for what, case in (("page", "The Batch page"), ("history", "A key's history")):
        [measure] = bench.measure(
            call("parts.overview:look", what, location, pipelines, env=environment, times_itself=True), repeat=1
        )
        case = f"{case}: {pipelines} pipelines of {bench.size(500)} runs, in {place}"
        yield row(case, measure, "", None, f"under {most} s", measure.seconds < most)


CASES = {"folder": partial(looks, False), "s3": partial(looks, True)}
