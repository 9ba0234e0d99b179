"""What differs between Airflow's versions. `make test-versions` runs this on the oldest and the newest."""

import json
import shutil
import zipfile
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from airflow_batch.pipeline import find_pipelines, load_pipeline, pipeline_name
from tests.support.airflow import ROOT, TestAirflow
from tests.support.running import loop, stage
from tests.support.scenes import tab
from tests.ui.conftest import PATIENCE, browser  # noqa: F401

pytestmark = pytest.mark.slow

SHOP = """
import os, pathlib
from airflow.sdk import Variable

def ship(order):
    if order == 2 and not pathlib.Path(Variable.get("folder"), "mended").exists():
        raise ValueError("The postcode is missing.")
    return order
"""
SHIP = stage("ship", "python", {"callable": "shop:ship"})
SHIPPING = {"stages": loop(SHIP, items=list(range(40)), parallel=True, items_per_task=20, max_failed_records=1)}


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    """Unlike those of the other tests, its tasks each import the package themselves."""
    airflow = TestAirflow(tmp_path_factory.mktemp("airflow"), {"PRELOAD_AIRFLOW_BATCH": ""})
    for example in ("batch-processing.pipeline.json", "hand_written.py"):
        shutil.copy(ROOT / "dags" / example, airflow.dags)
    airflow.write("one", {**SHIPPING, "tasks": "one"}, {"shop.py": SHOP})
    airflow.write("broken", '{"stages": [{"id": "a", "component": "fliter"}]}')
    (airflow.dags / "foreign.py").write_text(
        "from airflow.sdk import DAG, task\nwith DAG('foreign'): task(lambda: 1, task_id='t')()"
    )
    with zipfile.ZipFile(airflow.dags / "team.zip", "w") as archive:
        archive.write(ROOT / "dags" / "batch_pipelines.py", "team_loader.py")
        archive.writestr("shipping/zipped.pipeline.json", json.dumps(SHIPPING))
        archive.writestr("shipping/shop.py", SHOP)
    with airflow:
        airflow.request("POST", "/variables", json={"key": "folder", "value": str(airflow.home)})
        yield airflow


@pytest.fixture(scope="module")
def runs(airflow):
    return {
        name: airflow.trigger(name)
        for name in ("batch-processing", "hand_written", "one", "zipped", "broken", "foreign")
    }


def test_the_tutorial_and_a_hand_written_dag_run(airflow, runs):
    tutorial, by_hand = runs["batch-processing"], runs["hand_written"]

    assert tutorial.wait() == "success", tutorial.log()
    assert list(tutorial.xcom()["summary"].values()) == [8, 4, 2502, 2196, 312.75]
    assert (by_hand.wait(), by_hand.xcom("total")) == ("success", 960)
    assert airflow.request("GET", "/importErrors")["import_errors"] == []


def test_the_file_is_shown_with_its_dag(airflow, runs):
    code = airflow.request("GET", "/dagSources/batch-processing", headers={"Accept": "application/json"})["content"]
    text = (airflow.dags / "batch-processing.pipeline.json").read_text().rstrip()

    assert (text in code) != (text in airflow.dag("batch-processing")["doc_md"])


def test_a_broken_file_explains_itself(runs):
    assert runs["broken"].wait() == "failed"
    assert "Did you mean 'filter'?" in runs["broken"].log("result")


def test_the_tab_is_on_our_dags_and_from_3_4_on_no_others(airflow, runs, browser):  # noqa: F811
    page = browser.new_page(viewport={"width": 1800, "height": 1000})
    page.set_default_timeout(PATIENCE)
    page.context.add_cookies([{"name": "_token", "value": airflow.token("admin"), "url": airflow.url}])

    def tab_of(run):
        assert run.wait() == "success"
        with page.expect_response("**/api/v2/plugins*"):
            page.goto(f"{airflow.url}/dags/{run.dag_id}/runs/{quote(run.run_id)}/details")
        page.locator(f"a[href*='/{run.dag_id}/runs/'][href$='/code']").wait_for()
        page.wait_for_load_state("networkidle")
        return page.locator("a[href$='/plugin/batch']")

    expect(tab_of(runs["one"])).to_be_visible()
    expect(tab_of(runs["hand_written"])).to_be_visible()
    is_on_all_dags = airflow.request("GET", "/version")["version"].startswith(("3.2", "3.3"))
    expect(tab_of(runs["foreign"])).to_be_visible(visible=is_on_all_dags)
    page.close()


def test_each_examples_page_and_form_load(airflow, browser):  # noqa: F811
    shutil.copytree(ROOT / "dags", airflow.dags, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    airflow.parse()
    examples = {pipeline_name(path): load_pipeline(path) for path in find_pipelines(ROOT / "dags")}
    page = browser.new_page(viewport={"width": 1500, "height": 1000})
    page.set_default_timeout(PATIENCE)
    page.context.add_cookies([{"name": "_token", "value": airflow.token("admin"), "url": airflow.url}])

    for name, pipeline in examples.items():
        # These are what the DAG's page and its form are made from.
        details = airflow.dag(name)
        assert details["params"].keys() == (pipeline.spec.input or {}).get("properties", {}).keys()
        assert "invalid-pipeline" not in [tag["name"] for tag in details["tags"]], details["doc_md"]
        assert airflow.request("GET", f"/dags/{name}/tasks")["tasks"]
        assert airflow.request("GET", f"{airflow.url}/ui/structure/structure_data", params={"dag_id": name})["nodes"]
    for name in ("order-batches", "batch-notices", "payout"):
        page.goto(f"{airflow.url}/dags/{name}")
        page.get_by_test_id("trigger-dag-button").click()
        expect(page.get_by_role("dialog").get_by_role("button", name="Trigger", exact=True)).to_be_enabled()
    page.close()


def test_the_tab_shows_a_run_of_either_layout_and_redrives_it(airflow, runs):
    both = runs["zipped"], runs["one"]
    for run in both:
        assert run.wait() == "success", run.log()
        assert "<html" in tab(run, "").text
        [each] = tab(run, "status").json()["stages"]
        assert (each["status"]["counts"]["succeeded"], each["status"]["counts"]["failed"]) == (39, 1)
        assert "The postcode is missing." in tab(run, "stages/each/failures.csv").text

    (airflow.home / "mended").touch()
    for run in both:
        tab(run, "redrive", "POST", json={}).raise_for_status()

    for run in both:
        assert run.wait() == "success", run.log()
        assert run.xcom() == list(range(40))
        assert tab(run, "result.jsonl").text.split() == [str(number) for number in range(40)]
