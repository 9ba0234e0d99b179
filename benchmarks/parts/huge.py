"""The tutorial over 100 million records, in flat memory and linear time. It needs some 55 GB of disk space."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Bench, BenchError, Command, Measure, Row, call, ours, row
from benchmarks.pipelines import FILES

_COPIES = 100
_ROOM = 8.5
"""For each byte of the source: itself, the work store and the two files that are written."""


class _Summary(Command):
    """Keeps only its answer. To compare the files would take several times as long as to write them."""

    def run(self, folder: Path, verbose: bool) -> Measure:
        measure = super().run(folder, verbose)
        for path in (folder / "out").iterdir():
            path.unlink()
        return measure


def tutorial(bench: Bench) -> Iterator[Row]:
    source = bench.file("items.jsonl", count := bench.size(1_000_000))
    if shutil.disk_usage(bench.cache).free < (needed := _ROOM * _COPIES * source.stat().st_size):
        raise BenchError(f"It needs {needed / 1e9:.0f} GB in {bench.cache}. Give --data a folder that has them.")
    [expected] = bench.measure(call("peers.tutorial:with_json", source), repeat=1)
    small, large = (_repeated(bench, source, copies, expected) for copies in (_COPIES // 10, _COPIES))
    more = (large.mb or 0) - (small.mb or 0)
    met = large.seconds <= 12 * small.seconds and more <= 30
    case, peer = f"Tutorial, {_COPIES * count:,} records", f"Itself, on {_COPIES // 10 * count:,}"
    yield row(case, large, peer, small, "at most 12x the time, 30 MB more", met, f"{more:+.0f} MB")


def _repeated(bench: Bench, source: Path, copies: int, of_one: Measure) -> Measure:
    """A run over so many copies of the source, whose summary follows from that of one."""
    path, lines = bench.folder() / source.name, source.read_bytes()
    with path.open("wb") as file:
        file.writelines([lines] * copies)
    [measure] = bench.measure(_Summary(**vars(ours(FILES, source=path))), repeat=1)
    path.unlink()
    expected = {name: value if name == "average_value" else copies * value for name, value in of_one.answer.items()}
    if measure.answer != expected:
        raise BenchError(f"The summary is {measure.answer}, but should be {expected}.")
    return measure


CASES = {"tutorial": tutorial}
