"""Whole DAG runs with LocalExecutor and the scheduler's default settings, against the usual ways to write them."""

import timeit
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks.harness import Bench, Measure, Row, check_agreement, faster, row
from benchmarks.on_airflow import ONE_TASK, Dag, RunFailedError, start_airflow
from benchmarks.peers import columns
from dev.local_airflow import AirflowError

PEERS = {
    "expand-items": ".expand() per item",
    "expand-chunks": ".expand() over 4 chunks",
    "one-task-json": "One task with json",
    "one-task-jmespath": "One task with jmespath.search",
    "task-loops": "@task loops",
}
FILES, ONE = "batch-processing-files", ONE_TASK["name"]
IN_ONE = 'Tutorial with "tasks": "one"'


def _warm(bench: Bench, dag_id: str, count: int, limit: float = 1800) -> Dag:
    """The contender, after a run of 12 items that is not counted."""
    airflow = bench.server(start_airflow)
    bench.measure(Dag(airflow, dag_id, bench.file("items.jsonl", 12)), repeat=1)
    return Dag(airflow, dag_id, bench.file("items.jsonl", count), limit)


@dataclass
class Case:
    title: str
    count: int
    dag_id: str
    peer: str
    times: float | None
    """How much faster we are to be. Without it, the run only has to work."""
    repeat: int = 3

    def __call__(self, bench: Bench) -> Iterator[Row]:
        count = bench.size(self.count)
        us, them = bench.race(_warm(bench, self.dag_id, count), _warm(bench, self.peer, count), repeat=self.repeat)
        case, peer = f"{self.title}, {count:,} records", PEERS[self.peer]
        yield faster(case, us, peer, them, self.times) if self.times else row(case, us, peer, them, "works", True)


def million(bench: Bench) -> Iterator[Row]:
    count = bench.size(1_000_000)
    us, _ = bench.race(_warm(bench, FILES, count), _warm(bench, "one-task-json", count), repeat=1)
    peer, note = _warm(bench, "expand-chunks", count, limit=300), ""
    them: Measure | None = None
    try:
        [them] = bench.measure(peer, repeat=1)
    except (RunFailedError, AirflowError) as error:
        note = str(error).splitlines()[0]
    else:
        check_agreement([us, them])
    yield row(f"Tutorial, {count:,} records", us, PEERS["expand-chunks"], them, "works", True, note)


def table(dag_id: str, title: str, bench: Bench) -> Iterator[Row]:
    airflow, count = bench.server(start_airflow), bench.size(3_000_000)
    few, many = (columns.generated(bench.cache, "orders.parquet", size) for size in (1000, count))
    bench.measure(Dag(airflow, dag_id, few), Dag(airflow, "table-with-polars", few), repeat=1)
    us, them = bench.race(Dag(airflow, dag_id, many), Dag(airflow, "table-with-polars", many), repeat=1)
    yield row(f"Filter Parquet to Parquet{title}, {count:,} records", us, "One task with Polars", them, "works", True)


def tab(bench: Bench) -> Iterator[Row]:
    airflow, count = bench.server(start_airflow), bench.size(10_000_000)

    def opening(records: int) -> Measure:
        run = airflow.trigger("failing", {"source": str(bench.file("items.jsonl", records))})
        if run.wait() != "success":
            raise RunFailedError(run.log("result"))
        page = f"{airflow.url}/batch{run.path.replace('dagRuns', 'runs')}"

        def load() -> None:
            for part in ("/", "/status", "/result"):
                airflow.api.get(page + part, follow_redirects=True).raise_for_status()

        return Measure(min(timeit.repeat(load, number=1, repeat=10)))

    small, large = opening(1000), opening(count)
    case, met = f"Open the Batch tab, {count:,} records, 1% failed", large.seconds <= 2 * small.seconds
    yield row(case, large, "Itself, on 1,000", small, "at most 2x the time", met)


# Each case with one task follows that of the default layout, whose peer it shares and does not run again.
CASES = {
    "eight": Case("Tutorial as run input, sequential", 8, "batch-processing", "expand-items", None),
    "few": Case("Tutorial", 8, FILES, "expand-items", None),
    "few-in-one": Case(IN_ONE, 8, ONE, "expand-items", 1),
    "items": Case("Tutorial", 1000, FILES, "expand-items", 20, repeat=1),
    "items-in-one": Case(IN_ONE, 1000, ONE, "expand-items", 80),
    "input": Case("Tutorial as run input", 1000, "batch-processing-parallel", "expand-items", 15, repeat=1),
    "chunks": Case("Tutorial", 100_000, FILES, "expand-chunks", 1.3),
    "chunks-in-one": Case(IN_ONE, 100_000, ONE, "expand-chunks", 4),
    "upstream": Case("ForEachOperator.over an upstream task", 100_000, "upstream", "expand-chunks", None),
    "operators": Case("Three operators in a hand-written DAG", 100_000, "operators", "task-loops", 1),
    "json": Case("Tutorial", 10_000_000, FILES, "one-task-json", 2.5, repeat=1),
    "json-in-one": Case(IN_ONE, 10_000_000, ONE, "one-task-json", 4, repeat=1),
    "jmespath": Case("Tutorial", 10_000_000, FILES, "one-task-jmespath", 8, repeat=1),
    "table-tasks": partial(table, "table", ""),
    "table-in-one": partial(table, "table-in-one-task", ', with "tasks": "one"'),
    "tab": tab,
    "million": million,  # Last, because its peer may take Airflow down with it.
}
