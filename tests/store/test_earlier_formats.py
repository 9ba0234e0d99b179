"""A run that an earlier release stored can still be shown and redriven."""

import shutil
from pathlib import Path

import pytest

from airflow_batch.engine.runners.local import LocalRunner, redriven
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
