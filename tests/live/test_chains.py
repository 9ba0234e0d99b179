"""Chains of pipelines, approvals and alerts on a running Airflow. `make test-versions` runs this on other versions."""

import re
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from dev.local_airflow import DagRun
from tests.support.running import loop, stage
from tests.support.scenes import Scene, Stories, effect
from tests.ui.conftest import PATIENCE, browser  # noqa: F401

pytestmark = pytest.mark.slow

story = Stories()
BOTH = ("per_stage", "one")
COPY = stage("copy", "json_transform")
READ = stage("read", "read_file", {"path": "in.jsonl"})
EACH = loop(effect(), items="{{stages.read.output}}", items_per_task=100)
CALLBACKS = """
import pathlib

def alert(context):
    with pathlib.Path(__file__).with_name("alerts").open("a") as alerts:
        print(context["ti"].task_id, file=alerts)

def tell(pin):
    print("The pin is", pin)
    return pin + 1
"""


def version(airflow):
    return airflow.request("GET", "/version")["version"][:3]


def events_of(airflow, dag_id):
    """The task and the extra of each update that a DAG has made."""
    found = airflow.request("GET", "/assets/events", params={"source_dag_id": dag_id, "order_by": "timestamp"})
    return [(event["source_task_id"], event["extra"]) for event in found["asset_events"]]


def runs_of(airflow, dag_id):
    found = airflow.request("GET", f"/dags/{dag_id}/dagRuns", params={"order_by": "id"})["dag_runs"]
    return [DagRun(airflow, dag_id, each["dag_run_id"]) for each in found]


def states(run):
    return {task["task_id"]: task["state"] for task in run.tasks()}


@pytest.fixture
def page(airflow, browser):  # noqa: F811
    page = browser.new_page(viewport={"width": 1500, "height": 1400})
    page.set_default_timeout(PATIENCE)
    page.context.add_cookies([{"name": "_token", "value": airflow.token("admin"), "url": airflow.url}])
    yield page
    page.close()


@pytest.fixture(scope="module", autouse=True)
def triggerer(airflow):
    if is_needed := version(airflow) == "3.2":
        airflow.spawn("triggerer", ["triggerer", "--skip-serve-logs"])
    yield
    if is_needed:
        airflow.stop("triggerer")


@story(*BOTH)
def a_run_publishes_once_it_has_succeeded(airflow, name, tasks):
    keys = {
        "publish": [{"asset": f"{name}-done", "extra": {"sent": "{{stages.each.stats.succeeded}}"}}],
        "airflow": {"default_args": {"outlets": [f"{name}-too"], "inlets": [f"{name}-source"]}},
    }
    stages = loop(effect(), items=[0, 1, 2], items_per_task=9, max_failed_records=1)
    scene = Scene(airflow, name, stages, refuse=["effects-1", "effects-2"], tasks=tasks, **keys)

    def updates():
        return sorted((task, extra.get("sent", 0)) for task, extra in events_of(airflow, name))

    assert (scene.run.wait(), updates()) == ("failed", [])
    scene.mend()
    assert (scene.press_retry(), updates()) == ("success", [("result", 0), ("result", 3)])
    if tasks == "per_stage":
        assert (scene.clear("result"), len(updates())) == ("success", 2)
        assert (scene.clear("each"), len(updates())) == ("success", 4)
    else:
        assert "Kept from before: no stage. To run now: each." in scene.run.log("result")


@story("per_stage")
def a_stage_updates_its_outlets_whenever_it_has_worked(airflow, name, tasks):
    def stages(data):
        return [
            stage("write", "write_file", {"data": data, "path": "out.json"}, airflow={"outlets": [f"{name}-file"]}),
            stage("never", "json_transform", when=False, depends_on=["write"], airflow={"outlets": [f"{name}-not"]}),
        ]

    scene = Scene(airflow, name, stages([1]))
    assert (scene.run.wait(), events_of(airflow, name)) == ("success", [("write", {})])

    scene.edit(stages([1, 2]))
    assert scene.clear("never") == "success"
    assert [task for task, _ in events_of(airflow, name)] == ["write", "never"]
    assert re.search(
        r"Stage 'write' \(write_file\) succeeded in [\d.]+ s: 2 rows to .*out.json", scene.run.log("never")
    )


@story("one")
def producers_that_come_while_a_run_is_going_are_not_left_waiting(airflow, name, tasks):
    stages = loop(effect(), items="{{run.events[*].extra.n}}")
    scene = Scene(airflow, name, stages, files={"hold-1": ""}, tasks=tasks, schedule={"assets": [name]})
    assert (scene.run.wait(), scene.run.xcom()) == ("success", []), "a run that no asset has started"
    [asset] = airflow.request("GET", "/assets", params={"name_pattern": name})["assets"]

    def update(number):
        airflow.request("POST", "/assets/events", json={"asset_id": asset["id"], "extra": {"n": number}})

    def processed(count):
        scene.wait_for_effects(count)
        return [number for run in runs_of(airflow, name) if run.wait() == "success" for number in run.xcom()]

    update(1)
    airflow.until("its run", lambda: len(runs_of(airflow, name)) == 2)
    update(2)
    update(3)
    scene.mend()
    assert processed(3) == [1, 2, 3]
    update(4)
    assert processed(4) == [1, 2, 3, 4]
    runs_of(airflow, name)[2].clear()
    assert processed(5) == [1, 2, 3, 4], "a run that starts afresh has the same events"


@story("per_stage")
def one_failure_is_one_alert(airflow, name, tasks):
    alerts = {"default_args": {"on_failure_callback": "callbacks:alert"}}
    stages = [READ, *loop(effect(), items="{{stages.read.output}}", parallel=True)]
    scene = Scene(airflow, name, stages, files={"callbacks.py": CALLBACKS}, refuse=["effects-1"], airflow=alerts)

    assert scene.run.wait() == "failed"
    behind = {state for task, state in states(scene.run).items() if task not in ("start", "read.split", "result")}
    assert (behind, (scene.folder / "alerts").read_text().split()) == ({"upstream_failed"}, ["read.split"])
    assert [each["status"]["state"] for each in scene.tab("status").json()["stages"]] == ["failed", "not_run"]

    (scene.folder / "in.jsonl").write_text("0\n1\n")
    assert scene.clear(only_failed=True) == "failed"
    assert (scene.folder / "alerts").read_text().split() == ["read.split", "each"]


@story("per_stage")
def a_cleared_task_runs_its_mended_record(airflow, name, tasks):
    stages = [READ, *loop(effect(), items="{{stages.read.output}}")]
    scene = Scene(airflow, name, stages, files={"in.jsonl": "0\n1\n"}, refuse=["effects-1"])
    assert scene.run.wait() == "failed"

    (scene.folder / "in.jsonl").write_text("0\n11\n")

    assert (scene.clear(("each.ranges", 1)), scene.effects()) == ("success", [0, 11])
    assert [task["state"] for task in scene.run.tasks("each.ranges")] == ["success", "success"]


@story("one")
def a_backfill_changes_the_input_until_there_are_effects(airflow, name, tasks):
    keys = {"schedule": "@daily", "timezone": "Europe/Oslo", "start_date": "2020-07-01", "end_date": "2020-07-03"}
    path = "{{input.shop}}-{{format_date(run.data_interval_start, '%Y-%m-%d')}}.jsonl"
    stages = [stage("read", "read_file", {"path": path}), *EACH]
    files = {"b-2020-07-02.jsonl": "0\n1\n", "c-2020-07-02.jsonl": "5\n"}
    schema = {"properties": {"shop": {"type": "string", "default": "a"}}}
    scene = Scene(airflow, name, [COPY], files=files, refuse=["effects-1"], tasks=tasks)
    scene.run.wait()
    scene.edit(stages, input=schema, **keys)

    def backfill(**conf):
        day = dict.fromkeys(("from_date", "to_date"), "2020-07-02T00:00:00+02:00")
        body = {"dag_id": name, **day, "reprocess_behavior": "failed", "dag_run_conf": conf}
        made = airflow.request("POST", "/backfills", json=body)
        scene.run = next(run for run in runs_of(airflow, name) if run.get()["run_type"] == "backfill")
        state = scene.run.wait()
        airflow.api.put(f"/backfills/{made['id']}/cancel")  # The scheduler would take half a minute to close it.
        return state, scene.effects()

    assert backfill(shop="a") == ("failed", [])
    assert backfill(shop="b") == ("failed", [0])
    scene.mend()
    assert backfill(shop="c") == ("failed", [0])
    assert "The run's conf has changed (shop), but stage 'each'" in scene.run.log()
    assert backfill(shop="b") == ("success", [0, 1])


def review(**keys):
    config = {"subject": "Send {{length(stages.read.output)}}?", "body": "**First:** {{stages.read.output[0]}}"}
    return stage("review", "approval", config | keys.pop("config", {}), **keys)


def request_of(run):
    """Waits until the run asks, and until the scheduler has seen the end of the try that asked.

    If an answer came sooner, the scheduler would take that end for the death of the next try.
    """

    def has_ended():
        log = (run.airflow.home / "scheduler.log").read_text(errors="replace")
        ended = log.rfind(f"TaskInstance Finished: dag_id={run.dag_id}, task_id=review, run_id={run.run_id}")
        return ended > log.rfind(f"{run.dag_id}.review {run.run_id} [scheduled]")

    run.airflow.until("a request", lambda: states(run)["review"] in ("awaiting_input", "deferred"))
    run.airflow.until("the end of the try", has_ended)
    return run.get("/taskInstances/review/-1/hitlDetails")


def answer(run, option, user="admin"):
    request_of(run)
    headers = {"Authorization": f"Bearer {run.airflow.token(user)}"}
    path, body = f"{run.path}/taskInstances/review/-1/hitlDetails", {"chosen_options": [option], "params_input": {}}
    return run.airflow.api.patch(path, json=body, headers=headers).status_code


@story("per_stage")
def an_approval_holds_for_what_was_asked(airflow, name, tasks):
    send = stage("send", "python", {"callable": "handlers:effect", "args": {"item": 7, "name": "effects"}})
    stages = [READ, review(), {**send, "depends_on": ["review"]}]
    scene = Scene(airflow, name, stages, files={"in.jsonl": "1\n"}, refuse=["effects-7"])
    assert (answer(scene.run, "Approve"), scene.run.wait()) == (200, "failed")
    first = scene.run.xcom("review")

    assert (scene.clear("review"), scene.run.xcom("review")) == ("failed", first), "it has not asked again"

    scene.mend()
    (scene.folder / "in.jsonl").write_text("1\n2\n")
    assert (scene.clear("send"), scene.effects()) == ("failed", [])
    assert "clear the task 'review'" in scene.run.log("send")

    scene.run.clear("review")
    if version(airflow) in ("3.2", "3.3"):
        assert scene.run.wait() == "failed"
        assert "Airflow would show the first one again: 'Send 1?'" in scene.run.log("review")
        airflow.request("DELETE", f"{scene.run.path}/taskInstances/review")
        body = {"dag_run_id": scene.run.run_id, "dry_run": False, "only_failed": True, "run_on_latest_version": True}
        airflow.request("POST", f"/dags/{name}/clearTaskInstances", json=body)
    assert request_of(scene.run)["subject"] == "Send 2?"
    assert (answer(scene.run, "Approve"), scene.run.wait(), scene.effects()) == (200, "success", [7])


@story("per_stage")
def an_approval_is_for_its_approvers_and_times_out(airflow, name, tasks):
    small = stage("small", "approval", {"subject": "Not asked"}, when=False)
    late = stage("late", "approval", {"subject": "In time?"}, timeout="1s")
    stages = [READ, small, late, review(config={"approvers": ["treasurer"]})]
    scene = Scene(airflow, name, stages, files={"in.jsonl": "1\n"}, airflow={"default_args": {"retries": 5}})

    assert answer(scene.run, "Approve") == 403
    airflow.until("the timeout", lambda: states(scene.run)["late"] == "failed")
    assert "Nobody answered within its timeout" in scene.run.xcom("late", key="error")
    # The number of tries would not tell, as a busy scheduler spends one if a task resumes so soon after it has paused.
    assert scene.run.log("late").count("Nobody answered") == 1, "a timeout is not retried"
    airflow.until("the skipped approval", lambda: states(scene.run)["small"] == "success")
    airflow.request("PATCH", scene.run.path, json={"state": "failed"})


@pytest.mark.parametrize("case", story.cases)
def test_story(airflow, request, case):
    story.check(case, airflow, request.session)


def test_two_quick_producers_have_each_batch_processed_once(airflow, page):
    write = stage("write", "write_file", {"data": "{{input.items}}", "path": "{{run.output_dir}}/batch.jsonl"})
    asset = {"name": "batches", "uri": "file:///batches"}
    publish = [{"asset": asset, "extra": {"path": "{{stages.write.output.path}}"}}]
    airflow.write("producer", {"tasks": "one", "stages": [write], "publish": publish})
    stages = [stage("read", "read_file", {"path": "{{run.events[*].extra.path}}"})]
    for name, known_as in (("by-name", "batches"), ("by-uri", "file:///batches")):
        keys = {
            "schedule": {"assets": [known_as]},
            "result": {"events": "{{run.events}}", "read": "{{stages.read.output}}"},
        }
        airflow.write(name, {"tasks": "one", "stages": stages, **keys})
    airflow.parse()
    for name in ("by-name", "by-uri"):
        airflow.unpause(name)

    producers = [airflow.trigger("producer", {"items": items}) for items in ([1, 2], [3])]

    assert [run.wait() for run in producers] == ["success", "success"]
    for name in ("by-name", "by-uri"):

        def results(name=name):
            found = [run.xcom() for run in runs_of(airflow, name) if run.wait() == "success"]
            return found if sum(len(each["events"]) for each in found) >= 2 else None

        found = airflow.until("both batches", results, timeout=90)
        events = [event for each in found for event in each["events"]]
        assert sorted(item for each in found for item in each["read"]) == [1, 2, 3]
        assert {(each["asset"], each["dag_id"], each["run_id"]) for each in events} == {
            ("batches", "producer", run.run_id) for run in producers
        }
    page.goto(f"{airflow.url}/assets")
    expect(page.get_by_role("row").filter(has_text="batches")).to_contain_text(["2 Dags"])


def test_a_person_rejects_and_then_approves(airflow, page):
    text = "[click](http://127.0.0.1/) <b>*x*</b>"
    stages = [READ, review(config={"approvers": ["admin"]})]
    schema = {"properties": {"note": {"default": "x"}}}
    scene = Scene(airflow, "reviewed", stages, files={"in.jsonl": f'"{text}"\n'}, input=schema)

    def press(option):
        assert request_of(scene.run)["params"] == {}
        page.goto(f"{airflow.url}/dags/reviewed/runs/{quote(scene.run.run_id)}/tasks/review/required_actions")
        expect(page.get_by_text("Send 1?").first).to_be_visible()
        expect(page.locator("p", has=page.locator("strong", has_text="First:"))).to_have_text(f"First: {text}")
        page.get_by_role("button", name=option, exact=True).click()
        return scene.run.wait()

    assert press("Reject") == "failed"
    assert "admin rejected it at" in scene.run.log("result")
    scene.tab("redrive", "POST", json={}).raise_for_status()
    assert (press("Approve"), scene.run.xcom()["by"]) == ("success", "admin")


def test_the_form_takes_empty_fields_and_hides_secrets(airflow, page):
    fields = {
        "blank": {"type": "string", "default": ""},
        "text": {"type": "string", "default": "usual"},
        "lines": {"type": "array", "items": {"type": "string"}, "default": ["a"]},
        "count": {"type": "integer", "default": 3},
        "numbers": {"default": [1, 2]},
        "pin": {"type": "integer", "writeOnly": True},
    }
    stages = [stage("tell", "python", {"callable": "callbacks:tell", "args": {"pin": "{{input.pin}}"}})]
    result = {name: f"{{{{input.{name}}}}}" for name in fields} | {"pin": "{{stages.tell.output}}"}
    keys = {"input": {"properties": fields}, "airflow": {"default_args": {"outlets": ["formed"]}}, "result": result}
    airflow.drop("filled", {"tasks": "one", "stages": stages, **keys}, {"callbacks.py": CALLBACKS})
    airflow.unpause("filled")

    page.goto(f"{airflow.url}/dags/filled")
    page.get_by_test_id("trigger-dag-button").click()
    form = page.get_by_role("dialog")
    for name in ("text", "lines", "count"):
        form.locator(f":is(input, textarea)[name=element_{name}]").fill("")
    (pin := form.locator("input[name=element_pin]")).fill("73519286")
    if version(airflow) == "3.2":  # It has no hidden field, and fetches its editor of JSON from the internet.
        expect(form.locator("#element_numbers")).to_have_text("Loading...")
        numbers = [1, 2]
    else:
        expect(pin).to_have_attribute("type", "password")
        form.locator(".view-line, .cm-line").filter(has_text=re.compile(r"^\s*2$")).first.click()
        page.keyboard.press("End")
        page.keyboard.type("5")
        page.wait_for_timeout(2000)  # The editor hands its text to the form after a pause.
        numbers = [1, 25]
    form.get_by_role("button", name="Trigger", exact=True).click()

    [run] = airflow.until("the run", lambda: runs_of(airflow, "filled"))
    assert run.wait() == "success", run.log()
    assert run.xcom() == {"blank": "", "text": "usual", "lines": ["a"], "count": 3, "numbers": numbers, "pin": 73519287}
    assert "The pin is ***" in run.log()
    assert "73519286" not in (airflow.home / "scheduler.log").read_text()
