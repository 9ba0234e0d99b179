"""Rows as a table, and the file that collects them with the machine that they were measured on."""

import json
import platform
import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import psutil

from airflow_batch.settings import cores
from benchmarks.harness import PEERS

Json = dict[str, Any]
PARTS = (
    *("cli", "airflow", "expressions", "parsing", "wide", "prices", "xml_feed", "growth", "lists", "spilling"),
    *("tables", "slow_tables", "services", "http_limits", "http_transfers", "checkpoints", "memory", "search"),
    *("authoring", "guards", "columns", "operators", "expand", "queues", "overview", "huge"),
)
ONLY_BY_NAME = ("huge",)
"""The parts that take too much time or disk space to run by default."""
_PACKAGES = ("airflow-batch", "apache-airflow", "polars", "jmespath", "dag-factory", "aws-lambda-powertools")


def duration(seconds: float) -> str:
    unit, size = next((each for each in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)) if seconds >= each[1]), ("ns", 1e-9))
    return f"{_figure(seconds / size)} {unit}"


def _figure(number: float) -> str:
    return f"{number:,.{0 if number >= 100 else 1 if number >= 10 else 2}f}"


def ratio(row: Json) -> str:
    if row["peer_seconds"] is None:
        return ""
    times = row["peer_seconds"] / row["seconds"]
    return f"{_figure(times)}x faster" if times >= 1 else f"{_figure(1 / times)}x the time"


def cells(row: Json) -> dict[str, str]:
    no_time = "fails" if row["peer"] else ""
    return {
        "Case": row["case"],
        "Peer": row["peer"],
        "Our time": duration(row["seconds"]),
        "Its time": no_time if row["peer_seconds"] is None else duration(row["peer_seconds"]),
        "Ratio": ratio(row),
        "Target": row["target"],
        "Met": "yes" if row["met"] else "**no**",
        "Our MB": f"{row['mb']:,.0f}" if row["mb"] else "",
        "Its MB": f"{row['peer_mb']:,.0f}" if row["peer_mb"] else "",
        "Note": row["note"].replace("|", r"\|"),
    }


def table(rows: list[Json], without: tuple[str, ...] = ()) -> str:
    """Markdown that also reads well in a terminal, without the columns that are named or empty."""
    body = [{name: cell for name, cell in cells(row).items() if name not in without} for row in rows]
    widths = {name: max(len(name), *(len(line[name]) for line in body)) for name in body[0]}
    widths = {name: width for name, width in widths.items() if any(line[name] for line in body)}
    lines = [{name: name for name in widths}, {name: "-" * width for name, width in widths.items()}, *body]
    return "\n".join(f"| {' | '.join(line[name].ljust(width) for name, width in widths.items())} |" for line in lines)


def machine() -> str:
    model = re.search(r"Model name:\s*(\w.*)", subprocess.run(["lscpu"], capture_output=True, text=True).stdout)
    processor = f"{model[1]}, {platform.machine()}" if model else platform.machine()
    hardware = f"{cores()} cores ({processor}), {psutil.virtual_memory().total / 2**30:.0f} GB of memory"
    installed = {each.name.replace("_", "-"): each.version for each in distributions(path=[*sys.path, str(PEERS)])}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    return f"{hardware}, {platform.system()}. Python {platform.python_version()}, {versions}."


def merge(path: Path, rows: list[Json]) -> None:
    """The rows of one case take the place of its earlier ones."""
    cases = json.loads(path.read_text()) if path.exists() else {}
    cases[rows[0]["id"]] = {"machine": machine(), "rows": rows}
    path.write_text(json.dumps(cases, indent=1) + "\n")
