"""An include costs what its stages would written out, and `try` takes no longer on a larger source."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Bench, Command, Row, ours, row
from benchmarks.pipelines import CSV_CONVERSION, file_to_file, loop, stage, transform

_PRICING = [transform("net", "value * 2 + fee"), {**transform("line", "{net: @, big: @ > 500}"), "depends_on": ["net"]}]
_SHARED = {"input": {"properties": {"value": {"type": "number"}, "fee": {"default": 3}}}, "stages": _PRICING}


def include(bench: Bench) -> Iterator[Row]:
    source = bench.file("items.jsonl", count := bench.size(5_000_000))
    included = stage("price", "include", path="shared.json", input={"value": "{{record.value.value}}"})
    us, written_out = bench.race(
        ours(file_to_file(*loop(included)), source=source, files={"shared.json": json.dumps(_SHARED)}),
        ours(file_to_file(*loop(transform("net", "value * 2 + 3"), _PRICING[1])), source=source),
    )
    share = us.seconds / written_out.seconds - 1
    case = f"An include in a loop, {count:,} records"
    yield row(case, us, "Its stages written out", written_out, "under 10% more", share < 0.1, f"{share:+.1%}")


def trial(bench: Bench) -> Iterator[Row]:
    count = bench.size(10_000_000)
    large, small = bench.measure(*(_trying(bench.file("items.csv", size)) for size in (count, count // 1000 + 20)))
    case, met = f"`try` on a CSV file of {count:,} rows", large.seconds <= 1.2 * small.seconds
    yield row(case, large, "Itself, on a thousandth", small, "at most 1.2x the time", met)


def _trying(source: Path) -> Command:
    program = str(Path(sys.executable).with_name("airflow-batch"))
    arguments = [program, "try", "bench.pipeline.json", "--set", f"source={source}", "--set", "target=out"]
    # What it prints is for people, and is no answer to compare.
    return Command(["/bin/sh", "-c", '"$@" >&2', "sh", *arguments], {"bench.pipeline.json": json.dumps(CSV_CONVERSION)})


CASES = {"include": include, "try": trial}
