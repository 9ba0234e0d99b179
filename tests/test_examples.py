"""The pipelines in dags/. `tests/live` runs the tutorial and the hand-written DAG on a scheduler."""

import csv
import hashlib
import json
import sqlite3
from itertools import count
from pathlib import Path

import pyarrow.parquet
import pytest

from airflow_batch.engine.runners.local import LocalRunner, open_run
from airflow_batch.pipeline import load_pipeline
from airflow_batch.store import open_store
from tests.support.example_services import CONTACTS, CUSTOMERS, serve_crm
from tests.support.http_server import HttpServer
from tests.support.postgres import Postgres
from tests.support.running import plain

DAGS = Path(__file__).parents[1] / "dags"
SUMMARY = {"total_items": 8, "high_value_count": 4, "total_value": 2502, "high_value_total": 2196}


@pytest.fixture
def run(tmp_path):
    days = count(1)

    def run(name, **given):
        pipeline = load_pipeline(next(DAGS.glob(f"{name}.pipeline.*")))
        opened = open_run(open_store(str(tmp_path / "work"), create=True), pipeline, f"day-{next(days)}", given)
        return plain(LocalRunner(opened).finish())

    return run


def lines(written):
    return Path(written["path"]).read_text().splitlines()


def test_the_tutorial(run):
    assert run("batch-processing")["summary"] == {**SUMMARY, "average_value": 312.75}


def test_the_tutorial_over_files(run):
    result = run("batch-processing-files")

    assert result["summary"] == {**SUMMARY, "average_value": 312.75}
    assert [json.loads(line)["index"] for line in lines(result["files"][1])] == [0, 3, 5, 6]


def test_sales_report(run):
    result = run("sales-report")

    assert result["by_country"][0] == {"country": "DE", "orders": 3, "revenue": 135.25}
    assert json.loads(lines(result["converted"])[0])["order"] == "0001"


def test_supplier_feed(run):
    result = run("supplier-feed")

    assert [row["stage"] for row in csv.DictReader(lines(result["rejects"]))] == ["feed", *["validate"] * 2, "load"]
    assert result["loaded"][0] == {"category": "Fasteners", "products": 2, "dearest": 0.12}
    stored = sqlite3.connect(Path(result["rejects"]["path"]).with_name("products.db")).execute(
        "SELECT sku FROM products"
    )
    assert sorted(sku for (sku,) in stored) == ["A-100", "A-101", "B-200", "C-301"]


def test_running_total(run):
    assert [line["balance"] for line in run("running-total")["statement"]] == [120, 75, 385, 372.5]


def test_shipping_notices(run, tmp_path):
    assert len(run("shipping-notices")) == 6
    assert next(tmp_path.rglob("notices.txt")).read_text().splitlines()[5] == "Order 0006 is on its way to DE."


def test_file_checksums(run):
    first = hashlib.sha256((DAGS / "data" / "countries.csv").read_bytes()).hexdigest()

    assert run("file-checksums")[0] == {"name": "countries.csv", "sha256": first}


def test_hourly_orders_copies_only_what_is_new(run, tmp_path):
    source, given = tmp_path / "orders.csv", {"database": str(tmp_path / "shop.db")}
    # One order is new, one shares the watermark's time, and one has arrived late.
    times = {"0007": "05T09:00", "0008": "04T10:20", "0009": "04T09:50"}
    added = "".join(f"{order},2026-03-{time}:00Z,NO,2,10\n" for order, time in times.items())
    copied = []
    for more in ("", "", added):
        source.write_text((DAGS / "data" / "orders.csv").read_text() + more)
        copied.append(run("hourly-orders", **given, source=str(source))["copied"])

    assert copied == [6, 0, 3]
    assert sqlite3.connect(given["database"]).execute("SELECT count(*), sum(total) FROM orders").fetchone() == (
        9,
        683.75,
    )


@pytest.fixture
def crm(monkeypatch):
    with HttpServer() as server:
        serve_crm(server)
        for name in ("CRM", "ALERTS"):
            monkeypatch.setenv(f"AIRFLOW_CONN_{name}", server.connection())
        yield server


def test_enrich_customers(run, crm):
    rows = pyarrow.parquet.read_table(run("enrich-customers")["path"]).to_pylist()

    assert len(rows) == len(CUSTOMERS)
    assert rows[:2] == [{"id": 0, "score": 0, "country": "Germany"}, {"id": 1, "score": 10, "country": "Norway"}]


def test_route_events_and_refund_report_share_their_conversion(run, tmp_path, monkeypatch):
    with HttpServer() as payments:
        payments.routes["/eu/refunds"] = lambda request: {}
        monkeypatch.setenv("AIRFLOW_CONN_PAYMENTS", payments.connection())

        assert run("route-events") == {"routed": 5, "rejected": ["e4"]}

    orders = sqlite3.connect(next(tmp_path.rglob("shop.db"))).execute("SELECT * FROM orders").fetchall()
    assert orders == [("e1", 120), ("e5", 45.54)]
    assert [json.loads(seen.body)["euros"] for seen in payments.seen] == [17, 9.2]
    assert [path.name for path in tmp_path.rglob("signups/*")] == ["e3.json"]
    assert run("refund-report") == {"euros": 26.2}


def test_nightly_crm_sync(run, crm, monkeypatch):
    with Postgres() as postgres:
        monkeypatch.setenv("AIRFLOW_CONN_SHOP", postgres.connection())
        postgres.execute(CONTACTS)

        first, second = run("nightly-crm-sync"), run("nightly-crm-sync")

        assert (first["succeeded"], first["failed"]) == (495, 5)
        assert (second["succeeded"], second["skipped"], second["failed"]) == (0, 495, 5)
        assert postgres.execute("SELECT count(*), min(reason) FROM dead_letters") == [(5, "not an address")]
    alerts = [json.loads(seen.body)["text"] for seen in crm.seen if seen.method == "POST"]
    assert alerts == [f"5 of 500 contacts failed to sync in run day-{day}." for day in (1, 2)]
