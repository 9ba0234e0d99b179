"""What the `operator` stage costs for each record, on the command line."""

from collections.abc import Iterator

from benchmarks.harness import Bench, Command, Measure, Row, call, ours, row
from benchmarks.pipelines import loop, reading, stage

ECHO = stage("echo", "operator", args={"value": "{{context.index}}"}, **{"class": "benchmarks.peers.operators:Echo"})
PIPELINE = reading(*loop(ECHO, parallel=False), result="{{stages.work.stats.succeeded}}")


def _sizes(bench: Bench) -> tuple[int, int]:
    return (few := bench.size(10_000)), 10 * few


def _ours(bench: Bench, count: int) -> Command:
    return ours(PIPELINE, source=bench.file("items.jsonl", count))


def cost(bench: Bench) -> Iterator[Row]:
    """The time of a further record, which leaves out the import of Airflow."""
    few, many = _sizes(bench)
    small, large = (bench.race(_ours(bench, n), call("peers.operators:bare", n), repeat=1) for n in (few, many))
    us, them = (Measure(max(b.seconds - a.seconds, 1e-6) / (many - few)) for a, b in zip(small, large, strict=True))
    met = us.seconds - them.seconds < 0.0005
    yield row(
        "One record of an operator that does nothing", us, "Building it in a loop", them, "under 0.5 ms more", met
    )


def memory(bench: Bench) -> Iterator[Row]:
    few, many = _sizes(bench)
    small, large = bench.measure(_ours(bench, few), _ours(bench, many), repeat=1)
    met = large.mb <= 1.1 * small.mb
    yield row(f"An operator for {many:,} records", large, f"Itself, on {few:,}", small, "at most 1.1x the memory", met)


CASES = {"cost": cost, "memory": memory}
