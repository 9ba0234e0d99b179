"""Sorting and joining whole lists from file to file, against plain Python and against DuckDB by itself."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Bench, Row, call, ours, row
from benchmarks.peers.lists import generated
from benchmarks.pipelines import Json, file_to_file, stage

RECORDS, MOST_MB = 3_000_000, 600
SALES = "{{stages.read.output}}"


def files(bench: Bench, count: int) -> tuple[Path, Path]:
    return generated(bench.cache, "sales", count), generated(bench.cache, "customers", count // 3)


def sort(customers: Path) -> list[Json]:
    return [stage("work", "sort", items=SALES, by=["price"])]


def join(customers: Path) -> list[Json]:
    config = {"left": SALES, "right": "{{stages.customers.output}}", "on": "customer", "as": "buyer"}
    return [stage("customers", "read_file", path=str(customers)), stage("work", "join", **config)]


def _race(name: str, times: int, bench: Bench) -> Iterator[Row]:
    sales, customers = files(bench, count := bench.size(RECORDS))
    stages, sources = (sort(customers), [sales]) if name == "sort" else (join(customers), [sales, customers])
    peers = [call(f"peers.lists:{name}_with_{tool}", *sources) for tool in ("json", "duckdb")]
    pipeline = ours(file_to_file(*stages), source=sales)
    bench.measure(pipeline, peers[1])
    us, python, duckdb = bench.race(pipeline, *peers, repeat=1)  # Only Python, which takes far the longest, runs once.
    case = f"Sort {count:,} records" if name == "sort" else f"Join {count:,} records to {count // 3:,}"
    met = python.seconds >= times * us.seconds and (us.mb or 0) < MOST_MB
    yield row(case, us, "Python with json", python, f"{times}x faster, under {MOST_MB} MB", met)
    yield row(case, us, "DuckDB", duckdb, "none", True, "It has no memory limit, and guesses the records' types.")


CASES = {"sort": partial(_race, "sort", 5), "join": partial(_race, "join", 3)}
