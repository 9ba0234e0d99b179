"""The benchmarks still run, and their contenders still agree. Nothing here is about speed."""

import json
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest

from benchmarks import harness, report, results
from benchmarks.pipelines import FILES
from tests.support.postgres import find_binaries

pytestmark = pytest.mark.slow
NEEDS = {
    "cli": "polars",
    "columns": "polars",
    "services": "aws_lambda_powertools",
    "tables": "dlt",
    "slow_tables": "dlt",
}


@pytest.mark.parametrize("part", [part for part in results.PARTS if part not in ("airflow", "expand")])
def test_all_contenders_agree(part, tmp_path):
    if part in NEEDS and not find_spec(NEEDS[part]):
        pytest.skip(f"{NEEDS[part]} is not installed: it comes with the extra `bench`")
    if part == "parsing" and not harness.PEERS.exists():
        pytest.skip("dag-factory is not installed: `make bench` does that")
    if part == "guards" and not all((harness.ROOT / ".venv" / peer).exists() for peer in ("curator", "daft")):
        pytest.skip("Curator and Daft are not installed: `make bench` does that")
    if part in ("services", "tables", "slow_tables") and not find_binaries():
        pytest.skip("PostgreSQL is not installed")
    options = ["--scale=0.001", "--repeat=1", f"--data={tmp_path}", f"--json={tmp_path / 'rows.json'}"]
    command = [sys.executable, "-m", "benchmarks", part, *options]
    done = subprocess.run(command, cwd=harness.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    cases = import_module(f"benchmarks.parts.{part}").CASES
    assert list(json.loads((tmp_path / "rows.json").read_text())) == [f"{part}.{case}" for case in cases]
    assert not list(tmp_path.glob("run-*"))


@pytest.mark.parametrize(("right", "wrong"), [("avg(all", "max(all"), ("processed: `true`", "processed: 1")])
def test_a_wrong_result_or_file_is_caught(right, wrong, tmp_path):
    pipeline = json.loads(json.dumps(FILES).replace(right, wrong))
    with harness.Bench(tmp_path, repeat=1) as bench:
        source = bench.file("items.jsonl", 20)
        with pytest.raises(harness.BenchError, match="disagree"):
            bench.race(harness.ours(pipeline, source=source), harness.call("peers.tutorial:with_json", source))


def test_the_report_rewrites_only_its_own_blocks(tmp_path):
    row = harness.faster("<Tutorial>", harness.Measure(1), "Python", harness.Measure(4), 5)
    case = {"machine": "An abacus.", "rows": [{"id": "cli.json", "scale": 1, **vars(row)}]}
    (rows := tmp_path / "rows.json").write_text(json.dumps({"cli.json": case}))
    (page := tmp_path / "performance.md").write_text(
        "Above\n<!-- benchmarks: cli.json -->stale<!-- /benchmarks -->\nBelow\n"
        "<!-- benchmarks: machine --><!-- /benchmarks --><!-- benchmarks: cli.csv -->kept<!-- /benchmarks -->"
    )
    report.report(rows, tmp_path)
    text = page.read_text()
    assert all(each in text for each in ("Above", "Below", "An abacus.", "4.00x faster", "kept"))
    assert not any(each in text for each in ("stale", "Target", "**no**"))
    assert "<Tutorial>" in ElementTree.parse(tmp_path / "images/performance.svg").getroot().itertext()
    report.report(rows, tmp_path)
    assert page.read_text() == text
