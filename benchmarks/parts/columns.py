"""Everyday jobs on tables against Polars and DuckDB: first those that were tuned, and then other shapes and sizes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.harness import Bench, Command, Measure, Row, call, faster, ours, row
from benchmarks.parts import lists
from benchmarks.peers import columns
from benchmarks.peers.lists import generated
from benchmarks.pipelines import Json, file_to_file, loop, stage, transform

RECORDS, MOST_MB = 3_000_000, 300
_READ = "{{stages.read.output}}"
_TYPES = {"number": "integer", "shop": "string", "price": "number", "quantity": "integer", "day": "date"}
_TIDY = (
    "{name: lower(trim(name)), domain: split(email, '@')[1], order: extract(note, '([0-9]+)'), "
    "month: format_date(at, '%m/%Y')}"
)
_CONDITION = "contains(['de', 'fr', 'gb'], item.country) && item.quantity >= 5"
_METRICS = {"orders": "count()", "revenue": "sum(price)"}
JOBS: dict[str, list[Json]] = {
    "convert": [],
    "select": [stage("work", "filter", items=_READ, condition=_CONDITION)],
    "sums": [stage("work", "aggregate", items=_READ, group_by={"shop": "shop"}, metrics=_METRICS)],
    "totals": loop(transform("total", "merge(@, {total: price * quantity})")),
    "texts": loop(transform("tidy", _TIDY)),
    "sort": [stage("work", "sort", items=_READ, by=["price"])],
}


class _Digested(Command):
    """Its answer is DuckDB's digest of its output, which Python would take far longer to read than the job takes."""

    def run(self, folder: Path, verbose: bool) -> Measure:
        measure = super().run(folder, verbose)
        [output] = (folder / "out").iterdir()
        measure.answer = columns.digest(output)
        output.unlink()
        return measure


def _race(bench: Bench, *contenders: Command, repeat: int = 3) -> list[Measure]:
    return bench.race(*(_Digested(**vars(each)) for each in contenders), repeat=repeat)


@dataclass
class Case:
    title: str
    job: str
    source: str
    target: str
    """The extension of the file that is written."""
    times: float | None = None
    """How many times the peer's time it may take."""
    count: int = RECORDS
    config: Json = field(default_factory=dict)

    def __call__(self, bench: Bench) -> Iterator[Row]:
        source = columns.generated(bench.cache, self.source, count := bench.size(self.count))
        name, config, more = f"result.{self.target}", self.config, []
        if self.source.endswith(".csv"):
            config = {"columns": _TYPES} | config
        if self.job == "join":
            more = [columns.generated(bench.cache, "customers.parquet", count // 3)]
        pipeline = file_to_file(*(lists.join(*more) if more else JOBS[self.job]), name=name, **config)
        peer = call(f"peers.columns:{self.job}", source, name, *more)
        us, them = _race(bench, ours(pipeline, source=source), peer, repeat=3 if self.times else 2)
        tool, target, met = "DuckDB" if self.job in ("sort", "join") else "Polars", "none", True
        if self.times:
            target = f"at most {self.times:g}x the time, under {MOST_MB} MB"
            met = us.seconds <= self.times * them.seconds and (us.mb or 0) < MOST_MB
        yield row(f"{self.title}, {count:,} records", us, tool, them, target, met)


def _lines(job: str, bench: Bench) -> Iterator[Row]:
    sales, customers = lists.files(bench, count := bench.size(RECORDS))
    stages, sources = (lists.sort(customers), [sales]) if job == "sort" else (lists.join(customers), [sales, customers])
    peer = call(f"peers.lists:{job}_with_duckdb", *sources)
    us, them = _race(bench, ours(file_to_file(*stages), source=sales), peer, repeat=2)
    met = us.seconds <= 2.5 * them.seconds
    yield row(f"{job.title()} JSON Lines, {count:,} records", us, "DuckDB", them, "at most 2.5x the time", met)


def _short_join(bench: Bench) -> Iterator[Row]:
    sales = generated(bench.cache, "sales", count := bench.size(2_000_000))
    customers = generated(bench.cache, "customers", others := bench.size(600_000))
    pipeline = ours(file_to_file(*lists.join(customers)), source=sales)
    us, them = _race(bench, pipeline, call("peers.lists:join_with_json", sales, customers), repeat=1)
    yield faster(f"Join {count:,} short records to {others:,}", us, "Python with json", them, 3)


def _growth(bench: Bench) -> Iterator[Row]:
    pipeline, count = file_to_file(*JOBS["sort"], name="result.parquet"), bench.size(RECORDS)
    sources = [columns.generated(bench.cache, "orders.parquet", size) for size in (count, 10 * count)]
    small, large = bench.measure(*(_Digested(**vars(ours(pipeline, source=each))) for each in sources), repeat=1)
    met = large.seconds <= 13 * small.seconds
    yield row(
        f"Sort Parquet, {10 * count:,} records", large, f"Itself, on {count:,}", small, "at most 13x the time", met
    )


CASES = {
    "convert": Case("CSV with declared types to Parquet", "convert", "orders.csv", "parquet", 1),
    "filter-csv": Case("Filter CSV to CSV", "select", "orders.csv", "csv", 2.5),
    "filter-parquet": Case("Filter Parquet to Parquet", "select", "orders.parquet", "parquet", 2.5),
    "sums": Case("Sum Parquet by group", "sums", "orders.parquet", "parquet", 3),
    "texts": Case("Text and date functions in a loop", "texts", "people.jsonl", "jsonl", 3),
    "sort": Case("Sort Parquet", "sort", "orders.parquet", "parquet", 1.5),
    "join": Case("Join Parquet to a third as many", "join", "orders.parquet", "parquet", 1.5),
    "lines-sort": lambda bench: _lines("sort", bench),
    "lines-join": lambda bench: _lines("join", bench),
    "short-join": _short_join,
    "growth": _growth,
    "other-loop": Case("A loop adds a column to Parquet", "totals", "orders.parquet", "parquet"),
    "other-narrow": Case("Filter 2 columns of Parquet", "select", "narrow.parquet", "parquet"),
    "other-wide": Case("Filter 100 columns of CSV", "select", "wide.csv", "csv", count=300_000),
    "other-nulls": Case("Sum CSV with nulls by group", "sums", "nulls.csv", "parquet"),
    "other-text": Case("Filter CSV with long, quoted text", "select", "text.csv", "csv", count=200_000),
    "other-decimals": Case("Filter Parquet with decimals", "select", "decimals.parquet", "parquet"),
    "other-nested": Case("Filter Parquet with nested columns", "select", "nested.parquet", "parquet", count=1_000_000),
    "other-flawed": Case(
        "CSV with 1 bad row in 1,000 to Parquet", "convert", "flawed.csv", "parquet", config={"max_failed_records": -1}
    ),
    "other-small-csv": Case("Filter CSV to CSV", "select", "orders.csv", "csv", count=1000),
    "other-small-parquet": Case("Sum Parquet by group", "sums", "orders.parquet", "parquet", count=1000),
}
