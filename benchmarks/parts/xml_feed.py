"""Reading XML: against a hand-written `iterparse` loop, and in flat memory up to 1 GB, or `--scale` times that."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from random import Random

from benchmarks import data
from benchmarks.harness import Bench, Row, call, faster, ours, row
from benchmarks.pipelines import file_to_file, reading

MB = 1024 * 1024
_OPTIONS = {"pointer": "/feed/order", "lists": ["tag"]}
_ORDER = """  <order number="{number}">
    <customer>{customer}</customer>
    <shop>{shop}</shop>
    <country>{country}</country>
    <price currency="EUR">{price}</price>
    <quantity>{quantity}</quantity>
    <tag>new</tag>
    <tag>nuts &amp; bolts</tag>
  </order>
"""


def _feed(bench: Bench, size: int) -> Path:
    path = bench.cache / f"{size}-feed.xml"
    if not path.exists():
        random, numbers = Random(7), count()
        with (draft := path.with_suffix(".draft")).open("w", encoding="ascii") as file:
            written = file.write('<?xml version="1.0" encoding="UTF-8"?>\n<feed>\n')
            while written < size:
                written += file.write(_ORDER.format_map(data.order(next(numbers), random)))
            file.write("</feed>\n")
        draft.rename(path)
    return path


def _speed(bench: Bench) -> Iterator[Row]:
    source = _feed(bench, size := bench.size(100 * MB))
    peer = call("peers.formats:convert_feed", source, "out/result.jsonl")
    us, them = bench.race(ours(file_to_file(**_OPTIONS), source=source), peer, repeat=2)
    yield faster(f"XML to JSON Lines, {size / MB:,.0f} MB", us, "lxml's iterparse", them, 1)


def _memory(bench: Bench) -> Iterator[Row]:
    size, pipeline = bench.size(1024 * MB), reading(result="{{length(stages.read.output)}}", **_OPTIONS)
    small, large = bench.measure(*(ours(pipeline, source=_feed(bench, each)) for each in (size // 10, size)), repeat=1)
    more = (large.mb or 0) - (small.mb or 0)
    met = large.seconds <= 12 * small.seconds and more <= 30
    target = "at most 12x the time, 30 MB more"
    yield row(f"Read XML, {size / MB:,.0f} MB", large, "Itself, on a tenth", small, target, met, f"{more:+.0f} MB")


CASES = {"speed": _speed, "memory": _memory}
