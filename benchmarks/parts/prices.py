"""Exact price arithmetic from the command line, against a plain Python loop that gets the same cents."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Bench, Row, call, faster, ours
from benchmarks.pipelines import Json, file_to_file, loop, stage, transform

_INVOICE = transform(
    "invoice",
    "{number: number, net: price * quantity} | merge(@, {tax: round(net * 0.19, 2)}) | merge(@, {gross: net + tax})",
)
_REVENUE = stage(
    "work",
    "aggregate",
    items="{{stages.read.output}}",
    group_by={"country": "country"},
    metrics={"revenue": "sum(price * quantity)"},
)


def _race(title: str, pipeline: Json, peer: str, bench: Bench) -> Iterator[Row]:
    source = bench.file("orders.jsonl", count := bench.size(1_000_000))
    us, them = bench.race(ours(pipeline, source=source), call("peers.prices:run", peer, source))
    # The loop that most people would write is faster, but its answers differ: some are a cent out.
    [inexact] = bench.measure(call("peers.prices:run", f"{peer}_in_floats", source))
    yield faster(f"{title}, {count:,} records", us, "Python loop with Decimal", them, 1)
    yield faster(f"{title}, {count:,} records", us, "Python loop with floats", inexact, 1, "floats are not exact")


CASES = {
    "invoices": partial(_race, "Net, tax and gross", file_to_file(*loop(_INVOICE)), "invoices"),
    "revenue": partial(_race, "Revenue by country", file_to_file(_REVENUE), "revenue"),
}
