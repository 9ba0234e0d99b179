"""The command line against scripts, and its start-up against Airflow's."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Bench, Command, Measure, Row, call, faster, ours, row
from benchmarks.pipelines import CSV_CONVERSION, FILES, TUTORIAL

RECORDS = 3_000_000
MOST_STORED = 3.05
"""Bytes in the work store for each byte of the source: two thirds of what a copy of each list takes."""


class _Stored(Command):
    """Its answer is the size of the work store that it leaves."""

    def run(self, folder: Path, verbose: bool) -> Measure:
        measure = super().run(folder, verbose)
        measure.answer = sum(path.stat().st_size for path in (folder / "store").rglob("*") if path.is_file())
        return measure


def _tutorial(bench: Bench, peer: str) -> tuple[str, Measure, Measure]:
    source = bench.file("items.jsonl", count := bench.size(RECORDS))
    us, them = bench.race(ours(FILES, source=source), call(f"peers.tutorial:{peer}", source))
    return f"Tutorial, {count:,} records", us, them


def python(bench: Bench) -> Iterator[Row]:
    case, us, them = _tutorial(bench, "with_json")
    yield faster(case, us, "Python with json", them, 6)


def polars(bench: Bench) -> Iterator[Row]:
    case, us, them = _tutorial(bench, "with_polars")
    met = us.seconds <= 1.5 * them.seconds and (us.mb or 0) < 100
    yield row(case, us, "Polars", them, "at most 1.5x the time, under 100 MB", met)


def csv(bench: Bench) -> Iterator[Row]:
    source = bench.file("items.csv", count := bench.size(RECORDS))
    peer = call("peers.formats:convert", source, "out/result.jsonl")
    us, them = bench.race(ours(CSV_CONVERSION, source=source), peer)
    yield faster(f"CSV to JSON Lines, {count:,} records", us, "csv.DictReader with json", them, 2)


def store(bench: Bench) -> Iterator[Row]:
    source = bench.file("items.jsonl", count := bench.size(RECORDS))
    contender = _Stored(**vars(ours(FILES, source=source)))
    with Bench(bench.cache, verbose=bench.verbose) as once:  # Runs differ by a few bytes, so they would not agree.
        [us] = once.measure(contender, repeat=1)
    times = us.answer / source.stat().st_size
    case, note = f"The tutorial's work store, {count:,} records", f"{us.answer / 2**20:,.0f} MB: {times:.2f}x"
    yield row(case, us, "", None, f"at most {MOST_STORED}x the source", times <= MOST_STORED, note)


def startup(bench: Bench) -> Iterator[Row]:
    us, them = bench.measure(
        ours(TUTORIAL | {"result": "{{stages.calculate-summary.output}}"}),
        Command([sys.executable, "-c", "import airflow.sdk"]),
    )
    yield faster("Start-up: the tutorial's 8 items", us, "import airflow.sdk", them, 3)


CASES = {"json": python, "polars": polars, "store": store, "csv": csv, "startup": startup}
