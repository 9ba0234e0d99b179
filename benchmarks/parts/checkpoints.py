"""What checkpoints cost the tutorial over files."""

from collections.abc import Iterator

from benchmarks.harness import Bench, Command, Row, ours, row
from benchmarks.pipelines import FILES, loop, reading, stage

_FLAKY = """
import itertools, time

calls, began = itertools.count(), []

def call(item):
    if next(calls) > {after}:
        began.append(time.time())
        if time.time() < began[0] + {seconds}:
            raise ConnectionError("down")
"""


def cost(bench: Bench) -> Iterator[Row]:
    source = bench.file("items.jsonl", count := bench.size(10_000_000))
    us, without = bench.race(
        ours(FILES, source=source), ours(FILES, source=source, launcher="benchmarks.without_checkpoints")
    )
    share = us.seconds / without.seconds - 1
    case = f"Tutorial, {count:,} records"
    yield row(case, us, "Itself, without checkpoints", without, "under 5% more", share < 0.05, f"{share:+.1%}")


def outage(bench: Bench) -> Iterator[Row]:
    source, seconds = bench.file("items.jsonl", count := bench.size(5000)), 40 * min(bench.scale, 1)

    def calling(down: float) -> Command:
        call = {**stage("call", "python", callable="flaky:call"), "effects": False}
        pipeline = reading(*loop(call, break_on_error=False), result="{{stages.work.stats.failed}}")
        return ours(pipeline, source=source, files={"flaky.py": _FLAKY.format(after=count // 10, seconds=down)})

    us, undisturbed = bench.measure(calling(seconds), calling(0), repeat=1)
    case = f"An outage of {seconds:g} s among {count:,} calls"
    yield row(case, us, "No outage", undisturbed, "no record fails", us.answer == 0)


CASES = {"cost": cost, "outage": outage}
