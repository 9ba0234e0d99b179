"""What `remember` and `ordered_by` cost, against the same loop without them."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench, Command, Measure, Row, call, ours, row
from benchmarks.pipelines import loop, reading, stage, transform

_DONE = "{{stages.work.stats.succeeded}}"
_BODY = transform("price", "merge(@, {gross: value * 2})")
PLAIN = reading(*loop(_BODY), result=_DONE)
REMEMBERING = {"name": "remembering", **reading(*loop(_BODY, key="id", remember=True), result=_DONE)}
_WAITING = "import asyncio\n\nasync def call(item):\n    await asyncio.sleep({seconds})\n    return 1\n"


@dataclass
class _WithMemory:
    """A command that finds the memory which an earlier run has left in `store`."""

    command: Command
    store: Path

    def run(self, folder: Path, verbose: bool) -> Measure:
        shutil.copytree(self.store, folder / "store", ignore=shutil.ignore_patterns("runs", "claims"))
        return self.command.run(folder, verbose)


def _first_run(bench: Bench) -> tuple[Measure, Path]:
    """The run that fills the memory, and the store that it leaves."""
    folder = bench.folder()
    first = ours(REMEMBERING, source=bench.file("items.jsonl", bench.size(10_000_000))).run(folder, verbose=False)
    shutil.rmtree(folder / "store" / "runs")
    return first, folder / "store"


def _remembering(bench: Bench, source: Path) -> _WithMemory:
    return _WithMemory(ours(REMEMBERING, source=source), bench.once(_first_run)[1])


def _changed(bench: Bench, count: int, every: int) -> Path:
    path = bench.folder() / "changed.jsonl"
    with bench.file("items.jsonl", bench.size(10_000_000)).open("rb") as lines, path.open("wb") as out:
        for number, line in enumerate(islice(lines, count)):
            out.write(line if number % every else line.replace(b"Widget", b"Gadget"))
    return path


def snapshot(bench: Bench) -> Iterator[Row]:
    source = _changed(bench, count := bench.size(10_000_000), every=100)
    us, plain = bench.measure(_remembering(bench, source), ours(PLAIN, source=source), repeat=2)
    met = us.answer == -(-count // 100) and us.seconds <= 2.5 * plain.seconds and (us.mb or 0) < 600
    case = f"A snapshot of {count:,} records, 1% changed"
    yield row(case, us, "A plain pass", plain, "at most 2.5x the time; under 600 MB", met)
    first, _ = bench.once(_first_run)
    yield row(f"The first snapshot of {count:,} records", first, "A plain pass", plain, "30 s", first.seconds <= 30)


def few(bench: Bench) -> Iterator[Row]:
    source = _changed(bench, 100, every=1)
    us, plain = bench.race(_remembering(bench, source), ours(PLAIN, source=source))
    case = f"100 records against a memory of {bench.size(10_000_000):,}"
    yield row(case, us, "Without a memory", plain, "under 3 s more", us.seconds < plain.seconds + 3)


def runs(bench: Bench) -> Iterator[Row]:
    count = bench.size(1000)
    (found,) = bench.measure(call("timed:run_after_run", count), repeat=1)
    early, late = (Measure(each["seconds"]) for each in found.answer)
    sizes = [each["bytes"] for each in found.answer]
    met = late.seconds <= 1.5 * early.seconds and sizes[1] <= 1.5 * sizes[0]
    note = f"The memory takes {sizes[1]:,} bytes, against {sizes[0]:,}."
    yield row(f"Run {count:,} over 1,000 keys", late, "An early run", early, "at most 1.5x time and size", met, note)


def _waiting(source: Path, seconds: float, **config: Any) -> Command:
    stages = loop(stage("call", "python", callable="waiting:call"), max_parallel=200, **config)
    pipeline = reading(*stages, result={"seconds": "{{stages.work.stats.elapsed_seconds}}", "answer": _DONE})
    return ours(pipeline, source=source, files={"waiting.py": _WAITING.format(seconds=seconds)}, times_itself=True)


def ordered(bench: Bench) -> Iterator[Row]:
    source = bench.file("orders.jsonl", count := bench.size(50_000))
    us, unordered = bench.race(_waiting(source, 0.02, ordered_by="shop"), _waiting(source, 0.02), repeat=2)
    share = unordered.seconds / us.seconds
    case = f"`ordered_by` over 1,000 keys, {count:,} calls of 20 ms"
    yield row(case, us, "Unordered", unordered, "80% of its rate", share >= 0.8, f"{share:.0%}")


def hot_key(bench: Bench) -> Iterator[Row]:
    source = bench.file("orders.jsonl", count := bench.size(400_000))
    keys = ("if(number % 2 == 0, 'hot', shop)", "shop")
    us, even = bench.race(*(_waiting(source, 0, ordered_by=key) for key in keys), repeat=1)
    met = (us.mb or 0) <= 1.1 * (even.mb or 0)
    yield row(f"One key holds half of {count:,} records", us, "1,000 even keys", even, "at most 1.1x the memory", met)


CASES = {"snapshot": snapshot, "few": few, "runs": runs, "ordered": ordered, "hot": hot_key}
