"""Puts a results file into performance.md, and draws images/performance.svg.

The page chooses its rows: a table goes between `<!-- benchmarks: CASE CASE ... -->` and `<!-- /benchmarks -->`. The
word `machine` in place of the cases stands for the hardware and the versions. A table is left as it is unless all of
its cases have been measured.
"""

import argparse
import json
import re
from pathlib import Path

from benchmarks.chart import chart
from benchmarks.harness import ROOT
from benchmarks.results import Json, table

HEADLINES = {
    "On Airflow": ("airflow.items", "airflow.chunks", "airflow.chunks-in-one", "airflow.json", "airflow.json-in-one"),
    "From the command line": ("cli.json", "cli.polars", "cli.csv", "tables.upsert"),
}


_BLOCK = re.compile(r"<!-- benchmarks: (.+?) -->.*?<!-- /benchmarks -->", re.DOTALL)


def _rewritten(block: re.Match[str], cases: Json) -> str:
    names = block[1].split()
    if names == ["machine"]:
        text = "\n\n".join(dict.fromkeys(case["machine"] for case in cases.values()))
    elif missing := [name for name in names if name not in cases]:
        print(f"A table was left as it is, as these were not measured: {' '.join(missing)}")
        return block[0]
    else:
        text = table([row for name in names for row in cases[name]["rows"]], without=("Target", "Met"))
    return f"<!-- benchmarks: {block[1]} -->\n\n{text}\n\n<!-- /benchmarks -->"


def report(results: Path, docs: Path) -> None:
    cases = json.loads(results.read_text())
    rows = [row for case in cases.values() for row in case["rows"]]
    if scaled := sorted({row["id"] for row in rows if row["scale"] != 1}):
        raise SystemExit(f"The page is for full size, but these were run with --scale: {' '.join(scaled)}")
    path = docs / "performance.md"
    path.write_text(_BLOCK.sub(lambda block: _rewritten(block, cases), path.read_text()))
    (docs / "images").mkdir(exist_ok=True)
    sections = {
        title: [cases[name]["rows"][0] for name in names if name in cases] for title, names in HEADLINES.items()
    }
    (docs / "images/performance.svg").write_text(chart({title: rows for title, rows in sections.items() if rows}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, metavar="FILE", help="what `python -m benchmarks --json` wrote")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs", metavar="DIR", help="the folder of the page")
    report(**vars(parser.parse_args()))
