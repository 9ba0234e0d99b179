"""Finding one record of a finished run, by its key and by its text."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import Bench, BenchError, Command, Row, call, faster, ours, row
from benchmarks.pipelines import loop, reading, transform

PIPELINE = {
    "name": "orders",
    **reading(*loop(transform("value", "value"), key="id"), result="{{stages.work.stats.succeeded}}"),
}
RUN_ID = "searched"


@contextmanager
def finished_run(bench: Bench) -> Iterator[Path]:
    command = ours(PIPELINE, source=bench.file("items.jsonl", bench.size(10_000_000)))
    command.arguments += ["--run-id", RUN_ID]
    command.run(folder := bench.folder(), bench.verbose)
    yield folder


def _last_key(bench: Bench) -> str:
    return f"PROD{bench.size(10_000_000) - 1:08}"


def _show(bench: Bench, by: str) -> Command:
    folder, program = bench.server(finished_run), Path(sys.executable).with_name("airflow-batch")
    run = [str(folder / "bench.pipeline.json"), "--run-id", RUN_ID, "--work-dir", str(folder / "store")]
    return Command([str(program), "show", *run, "--stage", "work", "--find", _last_key(bench), "--by", by, "--json"])


def key(bench: Bench) -> Iterator[Row]:
    by_key, by_text = bench.race(_show(bench, "key"), _show(bench, "text"))
    case = f"`show` finds a key among {bench.size(10_000_000):,} records, start-up included"
    yield row(case, by_key, "Itself, by text", by_text, "under 1 s", by_key.seconds < 1)


def text(bench: Bench) -> Iterator[Row]:
    source = bench.file("items.jsonl", count := bench.size(10_000_000))
    us, plain = bench.measure(_show(bench, "text"), call("peers.search:index_of_text", source, _last_key(bench)))
    if us.answer["index"] != plain.answer:
        raise BenchError(f"The contenders disagree: {us.answer} and {plain.answer}")
    note = "Ours also looks through results and errors"
    yield faster(f"`show` finds text among {count:,} records", us, "Python, line by line", plain, 1, note)


CASES = {"key": key, "text": text}
