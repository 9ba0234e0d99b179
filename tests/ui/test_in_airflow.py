"""The tab in Chromium, in a running Airflow that has a login, per-DAG permissions, a URL prefix and a store on S3."""

import json
import re
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import boto3
import httpx
import pytest
from playwright.sync_api import expect

from airflow_batch.ui.dag_routes import dag_router
from airflow_batch.ui.routes import router
from dev.local_airflow import DagRun
from tests.support.airflow import TestAirflow
from tests.support.running import CommandLine, loop, stage
from tests.support.s3 import KEYS, REGION, s3_environment
from tests.ui.conftest import PATIENCE

pytestmark = pytest.mark.slow

ROUTES = [(method, route.path) for route in [*router.routes, *dag_router.routes] for method in route.methods]
HTML = "<img src=x onerror=document.title='run'><b>bold</b>"
BIG = 2**64 + 1
SHIP = stage("ship", "python", {"callable": "shop:ship"})
PIPELINE = {
    "input": {"properties": {"count": {"type": "integer", "default": 20}}},
    "stages": [
        stage("orders", "python", {"callable": "shop:orders", "args": {"count": "{{input.count}}"}}),
        *loop(SHIP, items="{{stages.orders.output}}", max_failed_records=-1, block_size=5),
    ],
    "result": {"shipped": "{{length(stages.each.output)}}"},
}
SHOP = f"""
import pathlib, time

HERE = pathlib.Path(__file__).parent

def orders(count):
    return [{{"n": n, "id": {BIG}, "note": {HTML!r}}} for n in range(count)]

def ship(order):
    while order["n"] in (15, 30) and not (HERE / f"pass-{{order['n']}}").exists():
        time.sleep(0.05)
    if order["n"] < 12 and not (HERE / "mended").exists():
        raise ValueError(order["note"])
    with open(HERE / "shipped", "a") as log:
        print(order["n"], file=log)
    return order
"""
PERMISSIONS = """
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager

class PerDag(SimpleAuthManager):
    def is_authorized_dag(self, *, method, user, access_entity=None, details=None):
        if user.username == "clerk" and details and details.id not in (None, "refunds"):
            return False
        if user.username == "auditor" and access_entity == DagAccessEntity.XCOM:
            return False
        return super().is_authorized_dag(method=method, user=user, access_entity=access_entity, details=details)
"""
INVERT = stage("invert", "json_transform", {"expression": "1 / @"})
SMALL = {
    "tasks": "one",
    "input": {"properties": {"items": {"type": "array", "minItems": 1, "default": [1, 0, 777]}}},
    "stages": loop(INVERT, max_failed_records=-1),
}
ALERT = stage("alert", "write_file", {"data": "{{run.failed}}", "path": "alert.json"})
ALERTING = {
    "input": SMALL["input"],
    "stages": [*loop(INVERT, key="@", max_failed_records=1), ALERT],
    "on_failed_records": ["alert"],
}
BY_HAND = """
from airflow.sdk import DAG
from airflow_batch import ForEachOperator

def invert(item):
    return 1 / item["n"]

with DAG("by-hand"):
    ForEachOperator.over("each", items=[{"n": 1}, {"n": 0}], handler=invert, key="n", max_failed_records=1)
"""


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, s3_endpoint):
    boto3.client("s3", endpoint_url=s3_endpoint, region_name=REGION, **KEYS).create_bucket(Bucket="tab")
    (folder := tmp_path_factory.mktemp("airflow")).joinpath("permissions.py").write_text(PERMISSIONS)
    environment = s3_environment(s3_endpoint, "store") | {
        "AIRFLOW__BATCH__WORK_STORE": "s3://tab/work",
        "AIRFLOW__BATCH__WORK_STORE_CONN_ID": "store",
        "AIRFLOW__CORE__AUTH_MANAGER": "permissions.PerDag",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin,viewer:viewer,clerk:user,auditor:viewer",
        "PYTHONPATH": str(folder),
    }
    airflow = TestAirflow(folder, environment, prefix="/team/airflow")
    airflow.write("shop", PIPELINE, {"shop.py": SHOP})
    airflow.write("refunds", SMALL)
    airflow.write("salaries", SMALL)
    airflow.write("alerting", ALERTING)
    (airflow.dags / "by_hand.py").write_text(BY_HAND)
    with airflow:
        airflow.unpause("shop")
        yield airflow


@pytest.fixture
def sign_in(airflow, browser):
    def sign_in(user):
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        page.set_default_timeout(PATIENCE)
        page.goto(f"{airflow.url}/")
        page.locator("input[name=username]").fill(user)
        page.locator("input[name=password]").fill(airflow.password(user))
        page.keyboard.press("Enter")
        expect(page.get_by_role("link", name="Dags", exact=True).first).to_be_visible()
        return page

    yield sign_in
    for context in browser.contexts:
        context.close()


def test_watch_a_run_and_redrive_it(airflow, sign_in):
    folder, page, faults, requested = airflow.dags / "shop", sign_in("admin"), [], []
    page.on("console", lambda line: line.type == "error" and "/batch/" in line.location["url"] and faults.append(line))
    page.on("request", lambda request: request.frame.parent_frame and requested.append(request.url))
    page.goto(f"{airflow.url}/dags/shop")
    page.get_by_test_id("trigger-dag-button").click()
    form = page.get_by_role("dialog")
    form.get_by_role("spinbutton").fill("40")
    form.get_by_role("button", name="Trigger", exact=True).click()
    page.locator("a[href$='/plugin/batch']").click()
    run = DagRun(airflow, "shop", airflow.request("GET", "/dags/shop/dagRuns")["dag_runs"][0]["dag_run_id"])

    tab = page.frame_locator("iframe[title=Batch]")
    bar, retry = tab.get_by_role("progressbar", name="each"), tab.get_by_role("button", name="Retry failed records")
    expect(bar).to_have_attribute("aria-valuenow", "37")
    expect(tab.get_by_role("list", name="Running ranges")).to_contain_text('at record 15, in ship{"n":15,')
    expect(retry).to_have_count(0)
    (group := tab.get_by_role("button", name="12 ValueError in ship")).focus()
    (folder / "pass-15").touch()
    expect(bar).to_have_attribute("aria-valuenow", "75")
    expect(group).to_be_focused()
    page.keyboard.press("Enter")
    (folder / "pass-30").touch()

    records = tab.get_by_role("region", name="Failed records")
    expect(records.get_by_role("cell", name="Log of record").filter(has_text=HTML)).to_have_count(10)
    expect(records).to_contain_text(str(BIG))
    expect(records.locator("img, b")).to_have_count(0)
    expect(tab.get_by_role("heading", level=1)).to_have_text("Succeeded, with 12 failed records")
    tab.get_by_role("button", name="Next page").press("Enter")
    expect(tab.get_by_role("navigation")).to_contain_text("11–12 of 12")
    expect(tab.get_by_role("button", name="Next page")).to_be_focused()
    with page.expect_download() as download:
        tab.get_by_role("link", name="Download CSV").first.click()
    assert len(Path(download.value.path()).read_text().splitlines()) == 13
    page.emulate_media(color_scheme="dark")
    expect(tab.locator("html")).to_have_class("dark")

    viewer = sign_in("viewer")
    viewer.goto(page.url)
    expect(viewer.frame_locator("iframe").get_by_role("button", name="Retry failed records")).to_be_disabled()
    assert viewer.request.post(f"{airflow.url}/batch/dags/shop/runs/{run.run_id}/redrive", data={}).status == 403
    viewer.close()

    tab.get_by_role("searchbox").fill('"n":39')
    page.keyboard.press("Enter")
    expect(tab.get_by_role("region", name="Records found")).to_contain_text("succeeded")
    tab.get_by_role("link", name="Log of record 11").click()
    expect(page).to_have_url(re.compile(r"/team/airflow/dags/shop/runs/[^/]+/tasks/each.ranges/mapped/0$"))
    expect(page.get_by_text("failed in 'ship'").first).to_be_visible()
    page.go_back()
    expect(tab.get_by_role("searchbox")).to_have_value('"n":39')
    assert run.get()["note"] == "12 failed records. The Batch tab has the details."

    (folder / "mended").touch()
    airflow.request("PATCH", "/dags/shop", json={"is_paused": True})
    retry.click()
    expect(tab.get_by_role("dialog")).to_contain_text("This DAG is paused")
    tab.get_by_role("dialog").get_by_role("button", name="Retry").click()
    expect(tab.get_by_role("heading", level=1)).to_have_text("Waiting, as the DAG is paused")
    expect(group).to_be_visible()
    airflow.unpause("shop")
    expect(tab.get_by_role("region", name="The run's result")).to_contain_text('"shipped": 40')
    expect(tab.get_by_role("heading", level=1)).to_have_text("Succeeded")
    expect(retry).to_have_count(0)
    assert sorted(map(int, (folder / "shipped").read_text().split())) == list(range(40))
    assert [task["try_number"] for task in run.tasks() if task["task_id"] in ("start", "orders")] == [1, 1]
    (logged,) = airflow.request("GET", "/eventLogs", params={"event": "post_clear_task_instances"})["event_logs"]
    assert (logged["owner"], run.get()["note"]) == ("admin", None)
    assert not faults
    assert all(url.startswith(f"{airflow.url}/batch/") for url in requested)


def test_a_user_sees_and_retries_only_the_dags_that_are_theirs(airflow):
    runs = {name: airflow.trigger(name) for name in ("refunds", "salaries")}
    assert [run.wait() for run in runs.values()] == ["success", "success"]
    tokens = {user: airflow.token(user) for user in ("clerk", "auditor")}

    def ask(user, name, method, path, dag_id=None):
        names = {"dag_id": dag_id or name, "run_id": quote(runs[name].run_id), "stage_id": "each", "format": "csv"}
        # A query that names the clerk's own DAG must not stand in for the one in the path.
        query = {"text": "777", "key": "777", "outcome": "failed", "dag_id": "refunds"}
        url, headers = f"{airflow.url}/batch{path.format(**names)}", {"Authorization": f"Bearer {tokens[user]}"}
        return httpx.request(method, url, params=query, headers=headers, json={}, trust_env=False, timeout=60)

    for method, path in sorted(ROUTES):
        assert ask("clerk", "salaries", method, path).status_code == 403, path
        assert ask("auditor", "refunds", method, path).status_code == 403, path
        assert "777" not in ask("clerk", "salaries", method, path, dag_id="~").text, path
        assert ask("clerk", "refunds", method, path).status_code == 200, path
    listed = {user: ask(user, "refunds", "GET", "/pipelines").json()["pipelines"] for user in tokens}
    assert ([each["dag_id"] for each in listed["clerk"]], listed["auditor"]) == (["refunds"], [])
    assert runs["refunds"].wait() == "success"
    assert [run.tasks()[0]["try_number"] for run in runs.values()] == [2, 1]
    (found,) = ask("clerk", "refunds", "GET", f"{router.prefix}/search").json()["records"]
    assert (found["index"], found["outcome"]) == (2, "succeeded")


def test_from_the_batch_page_to_a_record(airflow, sign_in, s3_endpoint, tmp_path):
    by_hand, alerting = airflow.trigger("by-hand"), airflow.trigger("alerting", {"items": [0, 5, "x"]})
    airflow.request("PATCH", f"{by_hand.path}?update_mask=note", json={"note": "Mine"})
    assert (by_hand.wait(), alerting.wait()) == ("success", "failed")
    assert (by_hand.get()["note"], alerting.get()["note"]) == (
        "Mine",
        "2 failed records. The Batch tab has the details.",
    )
    alert = json.loads((airflow.dags / "alerting" / "alert.json").read_text())
    page = sign_in("admin")
    tab = page.frame_locator("iframe[title=Batch]")
    page.goto(alert.pop("url"))
    expect(tab.get_by_role("heading", level=1)).to_have_text("Failed in each, with 2 failed records")
    assert alert == {"count": 2, "stages": {"each": 2}}

    page.locator("a[href$='/plugin/batch-pipelines']").click()
    expect(tab.get_by_role("row").nth(1)).to_contain_text("alerting")
    expect(tab.get_by_role("row").filter(has_text="by-hand")).to_contain_text("Failed records")
    tab.get_by_role("link", name="by-hand", exact=True).click()
    tab.get_by_role("searchbox", name="The history of a key").fill("0")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(r"/team/airflow/dags/by-hand/plugin/batch-runs#key=0$"))
    page.reload()
    tab.get_by_role("region", name="History").get_by_role("link").click()
    expect(tab.get_by_role("region", name="Records found")).to_contain_text("ZeroDivisionError")

    with closing(CommandLine(tmp_path)) as cli:
        cli.environment |= s3_environment(s3_endpoint, "store") | {"AIRFLOW__BATCH__WORK_STORE_CONN_ID": "store"}
        cli("clean", "--older-than", "0s", "--work-dir", "s3://tab/work")
    page.go_back()
    expect(tab.get_by_role("region", name="Runs")).to_contain_text("none stored")
    tab.get_by_role("region", name="Runs").get_by_role("link").click()
    expect(tab.get_by_text("This run's records have been cleaned")).to_be_visible()


def test_a_wrong_input_is_explained(airflow):
    run = airflow.trigger("salaries", {"itemz": [1]})
    assert run.wait() == "failed"
    status = airflow.request("GET", f"{airflow.url}/batch/dags/salaries/runs/{quote(run.run_id)}/status")
    assert "Did you mean 'items'?" in status["error"]
    assert "trigger a new one" in status["redrive"]["refusal"]


def test_without_a_login_every_route_refuses(airflow):
    for method, path in [*ROUTES, ("GET", "/"), ("GET", "/pipelines"), ("GET", "/static/main.js")]:
        url = f"{airflow.url}/batch{re.sub('{.*?}', 'csv', path)}"
        assert httpx.request(method, url, json={}, trust_env=False).status_code == 401, url
