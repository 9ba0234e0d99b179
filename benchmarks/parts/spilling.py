"""A whole-list stage on ten times the records may take 13 times as long, and must stay under 600 MB at both sizes."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Bench, Row, call, check_agreement, ours, row
from benchmarks.parts.lists import MOST_MB, RECORDS, SALES, files, join, sort
from benchmarks.pipelines import Json, reading, stage


def _distinct(customers: Path) -> list[Json]:
    return [stage("work", "distinct", items=SALES, key="customer", keep={"max": "price"})]


def _aggregate(customers: Path) -> list[Json]:
    metrics = {"sales": "count()", "revenue": "sum(price)"}
    return [stage("work", "aggregate", items=SALES, group_by={"number": "number"}, metrics=metrics)]


def _growth(title: str, stages: Callable[[Path], list[Json]], field: str, query: str, bench: Bench) -> Iterator[Row]:
    """The answer is the output's length and a field of its last record, which `query` must agree with."""
    result = ["{{length(stages.work.output)}}", f"{{{{not_null(stages.work.output[-1].{field}, '')}}}}"]
    count, measures = bench.size(RECORDS), []
    for size, repeat in ((count, 2), (10 * count, 1)):
        sales, customers = files(bench, size)
        measures += bench.measure(ours(reading(*stages(customers), result=result), source=sales), repeat=repeat)
        check_agreement([measures[-1], *bench.measure(call("peers.lists:answer", query, sales, customers), repeat=1)])
    small, large = measures
    met = large.seconds <= 13 * small.seconds and max(small.mb or 0, large.mb or 0) < MOST_MB
    target = f"at most 13x the time, under {MOST_MB} MB"
    yield row(f"{title}, {10 * count:,} records", large, f"Itself, on {count:,}", small, target, met)


_LAST_SORTED = "SELECT count(*), arg_max(number, (price, number)) FROM sales"
_LAST_JOINED = """
    SELECT total, coalesce(name, '')
    FROM (SELECT count(*) AS total, arg_max(customer, number) AS customer FROM sales)
    LEFT JOIN customers USING (customer)
"""
_LAST_KEPT = (
    "SELECT count(*), max(kept) FROM (SELECT arg_max(number, (price, -number)) AS kept FROM sales GROUP BY customer)"
)
_LAST_GROUP = "SELECT count(*), arg_max(price, number) FROM sales"

CASES = {
    "sort": partial(_growth, "Sort", sort, "number", _LAST_SORTED),
    "join": partial(_growth, "Join", join, "buyer.name", _LAST_JOINED),
    "distinct": partial(_growth, "Distinct", _distinct, "number", _LAST_KEPT),
    "aggregate": partial(_growth, "Aggregate into as many groups", _aggregate, "revenue", _LAST_GROUP),
}
