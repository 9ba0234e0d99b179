"""Puts a results file into performance.md, and draws images/performance.svg.

Each part's table goes between `<!-- benchmarks:PART -->` and `<!-- /benchmarks:PART -->`, and the hardware and
versions between the same for `machine`. A pair of markers that the page lacks is added at its end.
"""

import argparse
import json
from pathlib import Path

from benchmarks.chart import chart
from benchmarks.harness import ROOT
from benchmarks.results import PARTS, table

HEADLINES = {
    "On Airflow": ("airflow.items", "airflow.chunks", "airflow.chunks-in-one", "airflow.json", "airflow.json-in-one"),
    "From the command line": ("cli.json", "cli.polars", "cli.csv", "tables.upsert"),
}


def with_block(page: str, name: str, text: str) -> str:
    start, end = f"<!-- benchmarks:{name} -->", f"<!-- /benchmarks:{name} -->"
    before, started, rest = page.partition(start)
    _, ended, after = rest.partition(end)
    if started and not ended:
        raise SystemExit(f"The page has {start} but no {end} after it.")
    block = f"{start}\n\n{text}\n\n{end}"
    return before + block + after if started else f"{page}\n{block}\n"


def report(results: Path, docs: Path) -> None:
    cases = json.loads(results.read_text())
    rows = [row for case in cases.values() for row in case["rows"]]
    if scaled := sorted({row["id"] for row in rows if row["scale"] != 1}):
        raise SystemExit(f"The targets are for full size, but these were run with --scale: {' '.join(scaled)}")
    path = docs / "performance.md"
    page = path.read_text() if path.exists() else "# Performance\n"
    page = with_block(page, "machine", "\n\n".join(dict.fromkeys(case["machine"] for case in cases.values())))
    for part in PARTS:
        if of_part := [row for row in rows if row["id"].startswith(f"{part}.")]:
            page = with_block(page, part, table(of_part))
    (docs / "images").mkdir(parents=True, exist_ok=True)
    path.write_text(page)
    sections = {
        title: [cases[name]["rows"][0] for name in names if name in cases] for title, names in HEADLINES.items()
    }
    (docs / "images/performance.svg").write_text(chart({title: rows for title, rows in sections.items() if rows}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, metavar="FILE", help="what `python -m benchmarks --json` wrote")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs", metavar="DIR", help="the folder of the page")
    report(**vars(parser.parse_args()))
