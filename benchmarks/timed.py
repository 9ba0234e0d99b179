"""Contenders that time themselves, because starting a process would drown what is being compared."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.peers.formats import Record, read

INSERT = "INSERT INTO items (id, name, value) VALUES (:id, :name, :value)"
IN_FLIGHT = 64


def _timed(work: Callable[[], Any], answer: Callable[[Any], Any] = lambda done: done) -> Record:
    started = time.perf_counter()
    done = work()
    return {"seconds": time.perf_counter() - started, "answer": answer(done)}


def dag_bag(folder: str) -> Record:
    """Airflow itself is imported by now, as it is in the processes that the DAG processor and the executor fork."""
    from airflow.dag_processing.dagbag import DagBag

    def contents(bag: DagBag) -> dict[str, int]:
        if bag.import_errors:
            raise RuntimeError(bag.import_errors)
        return {dag_id: len(dag.tasks) for dag_id, dag in bag.dags.items()}

    return _timed(lambda: DagBag(folder), contents)


def aiohttp_workers(source: str, url: str) -> Record:
    import asyncio

    import aiohttp

    items = read(source)

    async def worker(session: aiohttp.ClientSession) -> int:
        total = 0
        for item in items:
            async with session.get(url, params={"value": item["value"]}, raise_for_status=True) as response:
                total += int((await response.json())["query"]["value"])
        return total

    async def fetch_all() -> int:
        async with aiohttp.ClientSession() as session:
            return sum(await asyncio.gather(*(worker(session) for _ in range(IN_FLIGHT))))

    return _timed(lambda: asyncio.run(fetch_all()))


def psycopg_commits(source: str, url: str) -> Record:
    import psycopg

    def insert_all() -> None:
        with psycopg.connect(url, autocommit=True) as connection, connection.cursor() as cursor:
            for item in read(source):
                cursor.execute("INSERT INTO items (id, name, value) VALUES (%(id)s, %(name)s, %(value)s)", item)

    return _timed(insert_all)


def _handler(record: Any) -> int:
    return len(record["body"])


def _processing(count: str, process: Callable[[list[Record]], Any], answer: Callable[[Any], int]) -> Record:
    messages = [{"messageId": str(number), "body": f"message {number}"} for number in range(int(count))]
    process(messages[:8])  # Whatever is imported on first use.
    return _timed(lambda: process(messages), answer)


def our_processor(count: str) -> Record:
    from airflow_batch import BatchProcessor

    def process(messages: list[Record]) -> Any:
        return BatchProcessor().register(messages, _handler).process()

    return _processing(count, process, lambda done: sum(done.successes))


def powertools_processor(count: str) -> Record:
    from aws_lambda_powertools.utilities.batch import BatchProcessor, EventType

    def process(messages: list[Record]) -> Any:
        with BatchProcessor(EventType.SQS)(messages, _handler) as processor:
            return processor.process()

    return _processing(count, process, lambda done: sum(result for _, result, _ in done))


def run_after_run(count: str) -> list[dict[str, float]]:
    """A loop's time and its memory's size, early and late in so many runs that each change a tenth of the keys."""
    from airflow_batch.engine.runners.local import LocalRunner, open_run
    from airflow_batch.pipeline import build_pipeline
    from airflow_batch.store import open_store
    from benchmarks.pipelines import loop, transform

    stages = loop(transform("same", "@"), items="{{input.items}}", key="id", remember=True)
    pipeline, store = build_pipeline({"stages": stages}, Path("daily.pipeline.json")), open_store("store", create=True)
    figures = []
    for day in range(int(count)):
        items = [{"id": key, "version": (day + key) // 10} for key in range(1000)]
        started = time.perf_counter()
        LocalRunner(open_run(store, pipeline, f"day-{day}", {"items": items})).finish()
        figures.append({"seconds": time.perf_counter() - started, "bytes": sum(store.sizes("memory").values())})
    return [min(some, key=lambda each: each["seconds"]) for some in (figures[2:12], figures[-10:])]
