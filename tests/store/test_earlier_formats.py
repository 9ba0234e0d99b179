"""A run that an earlier release stored can still be shown and redriven."""

import shutil
from pathlib import Path

import pytest

from airflow_batch.engine.runners.local import LocalRunner, open_run, redriven
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.watermarks import read_watermark
from airflow_batch.engine.status import stage_status
from airflow_batch.pipeline import load_pipeline
from airflow_batch.store import FORMAT_VERSION, open_store


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_failed_run_is_redriven(version, tmp_path, capsys):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / f"store-v{version}", tmp_path, dirs_exist_ok=True)
    store = open_store(str(tmp_path / "work"))
    stored = StoredRun.find(store, "orders", "failed")
    status = stage_status(stored, "each")
    assert (status.state, status.total, str(status.counts)) == ("failed", 7, "3 succeeded, 1 failed, 1 filtered")

    result = LocalRunner(redriven(stored, load_pipeline(tmp_path / "orders.pipeline.json"))).finish()
    assert [order["id"] for order in result] == [2, 3, 4, 5, 6, 7]
    assert capsys.readouterr().out.split() == ["5", "6", "7"]
    assert status.errors[0].message == f"refused {result[3]['key']}"
    assert read_watermark(store, "orders", 0).value == 7


@pytest.fixture
def interrupted(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "store-v1-interrupted", tmp_path, dirs_exist_ok=True)
    return open_store(str(tmp_path / "work"), create=True), load_pipeline(tmp_path / "parcels.pipeline.json")


def test_a_finished_run_of_format_1_has_nothing_left_to_do(interrupted, capsys):
    store, pipeline = interrupted
    expected = {"labels": ["1 front", "1 back", "2 front", "2 back"], "weight": 2}
    assert LocalRunner(open_run(store, pipeline, "finished", None)).finish() == expected
    assert LocalRunner(redriven(StoredRun.find(store, "parcels", "finished"), pipeline)).finish() == expected
    assert (capsys.readouterr().out, read_watermark(store, "parcels", 0).value) == ("", 2)


def test_a_killed_run_of_format_1_goes_on_with_the_same_keys_and_so_does_its_watermark(interrupted, tmp_path, capsys):
    store, pipeline = interrupted
    result = LocalRunner(open_run(store, pipeline, "killed", None)).finish()
    assert result == {"labels": [f"{n} {side}" for n in range(3, 7) for side in ("front", "back")], "weight": 10}
    calls = capsys.readouterr().out.splitlines()
    assert (calls[:2], len(calls)) == ((tmp_path / "calls-in-flight.txt").read_text().splitlines(), 4)

    with (tmp_path / "parcels.csv").open("a") as file:
        file.write("7,1\n")
    assert LocalRunner(open_run(store, pipeline, "next", None)).finish()["labels"] == ["7 front", "7 back"]
