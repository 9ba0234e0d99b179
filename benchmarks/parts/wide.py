"""Other shapes of work from the command line, each against a plain Python loop, and at a quarter of its size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import data
from benchmarks.harness import Bench, Command, Row, call, ours, row
from benchmarks.peers.loops import ORDER_SCHEMA
from benchmarks.pipelines import Json, file_to_file, loop, stage, transform
from benchmarks.results import duration

MOST_GROWTH = 4.8
"""For four times the input: the same fifth to spare as in the `growth` part."""
_READ_TIMES = {"parquet": 2.5}
_WRITE_TIMES = {"csv": 2.5, "tsv": 2.5, "parquet": 2.5}


@dataclass
class Case:
    title: str
    count: int
    """Meant to keep the peer busy for 3 to 8 seconds."""
    pipeline: Json
    peer: Callable[[Path], Command]
    source: str = "orders.jsonl"
    times: float = 1
    """How many times as fast as the peer it must be."""

    def __call__(self, bench: Bench) -> Iterator[Row]:
        quarter = bench.size(self.count // 4)
        source, smaller = (bench.file(self.source, count) for count in (4 * quarter, quarter))
        us, them = bench.race(ours(self.pipeline, source=source), self.peer(source))
        [small] = bench.measure(ours(self.pipeline, source=smaller))
        growth = us.seconds / small.seconds
        met = self.times * us.seconds <= them.seconds and growth <= MOST_GROWTH
        note = f"{duration(small.seconds)} for a quarter: {growth:.1f}-fold"
        target = "no slower, linear" if self.times == 1 else f"{self.times:g}x faster, linear"
        yield row(f"{self.title}, {4 * quarter:,} records", us, "Python loop", them, target, met, note)


def _loop(name: str, *more: object) -> Callable[[Path], Command]:
    return lambda source: call("peers.loops:run", name, source, *more)


def _lookup(bench: Bench) -> Iterator[Row]:
    shops = bench.file("shops.jsonl", data.SHOPS)
    add_city = transform("city", "merge(@, {city: get(index_by({{stages.shops.output}}, &shop), shop).city})")
    pipeline = file_to_file(stage("shops", "read_file", path=str(shops)), *loop(add_city))
    return Case("A lookup per record", 800_000, pipeline, _loop("cities", shops))(bench)


def _groups(title: str, key: str, times: float = 1) -> Case:
    metrics = {"orders": "count()", "revenue": "sum(price * quantity)", "dearest": "max(price)"}
    work = stage("work", "aggregate", items="{{stages.read.output}}", group_by={key: key}, metrics=metrics)
    return Case(title, 2_000_000, file_to_file(work), _loop("groups", key), times=times)


def _convert(name: str, source: Path) -> Command:
    return call("peers.formats:convert", source, f"out/{name}")


def _formats(sizes: dict[str, tuple[int, int]]) -> Iterator[tuple[str, Case]]:
    """Each format is read into JSON Lines, and written from it."""
    for kind, (to_read, to_write) in sizes.items():
        numbers = {"number": "integer", "price": "number", "quantity": "integer"}
        reader = file_to_file(columns=numbers) if kind in ("csv", "tsv") else file_to_file()
        short, name = kind.rpartition(".")[2], f"result.{kind}"
        peer = partial(_convert, "result.jsonl")
        writer, peer_writer = file_to_file(name=name), partial(_convert, name)
        yield f"read-{short}", Case(f"Read .{kind}", to_read, reader, peer, f"orders.{kind}", _READ_TIMES.get(kind, 1))
        yield f"write-{short}", Case(f"Write .{kind}", to_write, writer, peer_writer, times=_WRITE_TIMES.get(kind, 1))


_TOTAL = transform("total", "merge(@, {total: price * quantity})")
_TOTALS = file_to_file(*loop(_TOTAL))
_FLATTEN = transform(
    "flatten",
    "{number: number, city: customer.address.city, total: sum(map(&price * quantity, lines)), "
    "bulky: lines[?quantity > 4].product.id}",
)
_FIVE_STAGES = loop(
    stage("ordered", "filter", condition="item.quantity > 0"),
    _TOTAL,
    transform("tier", "merge(@, {tier: if(total >= 1000, 'gold', 'plain')})"),
    transform("label", "merge(@, {label: concat(upper(country), '-', number)})"),
    transform("pick", "{label: label, total: total, tier: tier}"),
)
_VARIABLES = loop(
    stage("add", "variable_set", name="balance", value="{{context.balance + context.item.price}}"),
    stage("count", "variable_set", name="units", value="{{context.units + context.item.quantity}}"),
    transform("show", "{number: number, balance: {{context.balance}}, units: {{context.units}} }"),
    parallel=False,
    variables={"balance": 0, "units": 0},
)
_FAILING = [
    *loop(transform("divide", "{number: number, unit_price: price / quantity}"), break_on_error=False),
    stage(
        "rejects",
        "write_file",
        data="{{ stages.work.failures[*].{index: index, item: item} }}",
        path="{{input.target}}/rejects.jsonl",
    ),
]
_VALIDATE = loop(stage("check", "schema_validate", schema=ORDER_SCHEMA))
_HANDLER = loop(stage("handle", "python", callable="benchmarks.peers.loops:handler"))

CASES = {
    "fields": Case("200 fields", 60_000, _TOTALS, _loop("totals"), "wide.jsonl", times=4),
    "nested": Case("Nested", 360_000, file_to_file(*loop(_FLATTEN)), _loop("flatten"), "nested.jsonl", times=3),
    "large": Case("100 KB each", 3_200, _TOTALS, _loop("totals"), "large.jsonl"),
    "stages": Case("A five-stage loop", 1_000_000, file_to_file(*_FIVE_STAGES), _loop("five_steps")),
    "variables": Case("A sequential loop with variables", 1_000_000, file_to_file(*_VARIABLES), _loop("balances")),
    "failures": Case("10% failing", 1_000_000, file_to_file(*_FAILING), _loop("unit_prices")),
    "lookup": _lookup,
    "aggregate-few": _groups("aggregate into 10 groups", "country"),
    "aggregate-many": _groups("aggregate into a million groups", "customer", 3),
    "validate": Case("schema_validate", 800_000, file_to_file(*_VALIDATE), _loop("validated")),
    "handler": Case("A Python handler", 800_000, file_to_file(*_HANDLER), _loop("handled"), times=3),
    **dict(
        _formats(
            {
                "json": (1_000_000, 1_000_000),
                "jsonl.gz": (800_000, 800_000),
                "jsonl.zst": (800_000, 800_000),
                "csv": (800_000, 2_000_000),
                "tsv": (800_000, 2_000_000),
                "parquet": (2_000_000, 2_000_000),
                "xlsx": (400_000, 100_000),
            }
        )
    ),
}
