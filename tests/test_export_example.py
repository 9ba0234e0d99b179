"""dags/export-download.pipeline.json, against an API that exports in the background."""

import io
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from airflow_batch.engine.runners.local import LocalRunner, open_run
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import load_pipeline
from airflow_batch.store import open_store
from tests.support.http_server import HttpServer, reply
from tests.support.running import plain

DAGS = Path(__file__).parents[1] / "dags"
DONE = {"state": "done", "download_url": "/exports/e-1/file"}


@pytest.fixture
def api(monkeypatch):
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as members:
        members.write(DAGS / "data" / "orders.csv", "orders.csv")
        members.writestr("README.txt", "An export of orders.")
    with HttpServer() as api, HttpServer() as storage:
        monkeypatch.setenv("AIRFLOW_CONN_SHOP_API", api.connection(password="the-token"))
        api.script("/exports", {"id": "e-1", "state": "queued"})
        api.routes["/exports/e-1/file"] = reply(302, {"Location": f"{storage.url}/e-1.zip?signature=abc"})
        storage.routes["/e-1.zip"] = reply(body=archive.getvalue(), content_type="application/zip")
        yield api


def run(folder):
    pipeline, store = load_pipeline(DAGS / "export-download.pipeline.json"), open_store(str(folder), create=True)
    opened = open_run(store, pipeline, "test", {"database": str(folder / "shop.db")}, restart=True)
    return plain(LocalRunner(opened).finish())


def test_the_export_is_polled_and_loaded_and_a_second_run_adds_no_row(api, tmp_path):
    api.script("/exports/e-1", {"state": "running"}, DONE)

    assert run(tmp_path) == {"table": "exported_orders", "count": 6}
    assert (len(api.asked("/exports")), len(api.asked("/exports/e-1"))) == (1, 2)
    run(tmp_path)
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        loaded = database.execute('SELECT count(*), min("order"), sum(quantity * price) FROM exported_orders')
        assert loaded.fetchone() == (6, "0001", pytest.approx(623.75))


def test_a_failed_export_fails_the_run_at_once(api, tmp_path):
    api.script("/exports/e-1", {"state": "failed"})

    with pytest.raises(BatchError, match="download_url"):
        run(tmp_path)
