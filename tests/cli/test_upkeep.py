"""`watermark`, `clean` and the retention setting."""

import json
from contextlib import closing

import pytest

from airflow_batch.engine.runners.local import open_run, redriven
from airflow_batch.store import open_store
from tests.support.running import CommandLine, lay_out, run, stage, stored_run, transform

FILE = "test.pipeline.json"
PIPELINE = {
    "watermark": {"initial": 1, "next": "{{run.watermark + 1}}"},
    "stages": [stage("save", "write_file", {"data": [1], "path": "{{run.output_dir}}/out.json"})],
}


@pytest.fixture
def cli(tmp_path):
    with closing(CommandLine(tmp_path)) as command_line:
        command_line.environment["AIRFLOW__BATCH__WORK_STORE"] = str(tmp_path / "work")
        yield command_line


@pytest.fixture
def runs(tmp_path):
    """Lays out runs of each kind, and tells which are left."""
    for run_id in ("old", "redriven", "recent"):
        run(PIPELINE, tmp_path, run_id=run_id)
    store, pipeline = open_store(str(tmp_path / "work")), lay_out(PIPELINE, tmp_path)
    for run_id in ("old", "redriven"):
        end = tmp_path / "work" / stored_run(tmp_path, run_id).home / "end.json"
        end.write_text(json.dumps(json.loads(end.read_text()) | {"at": 0}))
    redriven(stored_run(tmp_path, "redriven"), pipeline)
    open_run(store, pipeline, "running", None)
    return lambda: {name for name in ("old", "redriven", "recent", "running") if stored_run(tmp_path, name)}


def test_watermark_shows_and_sets(cli):
    run(PIPELINE, cli.folder)
    assert cli("watermark", FILE)[0] == "2\n"
    assert cli("watermark", FILE, "40")[0] == "40\n"
    assert "is not JSON" in cli("watermark", FILE, "forty", status=2)[1]
    assert run({**PIPELINE, "result": "{{run.watermark}}"}, cli.folder, run_id="next") == 40


def test_a_watermark_that_is_text_stays_text(cli):
    lay_out({**PIPELINE, "watermark": {"initial": "2020", "next": "x"}}, cli.folder)
    assert cli("watermark", FILE, "2026")[0] == '"2026"\n'


def test_clean_spares_recent_and_running_runs_watermarks_and_outputs(cli, runs):
    assert "Would remove 1 run," in cli("clean", "--older-than", "30d", "--dry-run")[0]
    assert "old" in runs()
    assert "test  old" in cli("clean", "--older-than", "30d")[0]
    assert runs() == {"redriven", "recent", "running"}
    assert len(list(cli.folder.glob("work/runs/*/*"))) == 3
    cli("clean", "--older-than", "0s", "--unfinished")
    assert runs() == set()
    assert cli("watermark", FILE)[0] == "4\n"
    assert len(list(cli.folder.glob("work/outputs/**/out.json"))) == 3


def test_clean_refuses_what_is_no_duration(cli):
    assert "--older-than" in cli("clean", "--older-than", "soon", status=2)[1]


@pytest.mark.parametrize(("expression", "status"), [("@", 0), ("`1` / `0`", 1)])
def test_each_run_that_ends_applies_the_retention(expression, status, cli, runs):
    lay_out({"stages": [transform("t", expression)]}, cli.folder)
    cli.environment["AIRFLOW__BATCH__RETENTION"] = "30d"
    cli("run", FILE, status=status)
    assert runs() == {"redriven", "recent", "running"}
