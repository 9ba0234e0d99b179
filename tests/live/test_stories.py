"""What people and machines do to a run on Airflow, and that no record is lost or repeated for it."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_batch.settings import cores
from dev.local_airflow import DagRun
from tests.support.running import loop, stage
from tests.support.scenes import SOON, Scene, Stories, effect

pytestmark = pytest.mark.slow

story = Stories()
BOTH = ("per_stage", "one")
SIX = list(range(6))
MAKE = stage("make", "python", {"callable": "handlers:numbers", "args": {"count": 6}}, effects=False)
WATERMARK = {"initial": -1, "next": "{{max(stages.make.output)}}"}


def in_one_range(items=SIX, **config):
    return loop(effect(), items=items, items_per_task=100, **config)


def incremental():
    unseen = stage("unseen", "filter", {"items": "{{stages.make.output}}", "condition": "item > run.watermark"})
    return [MAKE, unseen, *in_one_range("{{stages.unseen.output}}")]


def watermark_of_next_run(scene):
    show = stage("show", "json_transform", {"data": "{{run.watermark}}"})
    scene.airflow.drop(scene.name, {"stages": [show], "watermark": {"initial": -1, "next": None}, "tasks": "one"})
    run = scene.airflow.trigger(scene.name)
    assert run.wait() == "success", run.log()
    return run.xcom()


def break_file(scene):
    path = scene.folder / f"{scene.name}.pipeline.json"
    scene.airflow.drop(scene.name, path.read_text()[:-5])
    assert "invalid-pipeline" in [tag["name"] for tag in scene.airflow.dag(scene.name)["tags"]]


@story("per_stage")
def a_timeout_and_a_clear_of_result_alone_move_no_watermark(airflow, name, tasks):
    scene = Scene(airflow, name, incremental(), files={"hold-3": ""}, watermark=WATERMARK)
    scene.wait_for_effects(3)
    scene.edit(incremental(), airflow={**SOON, "dagrun_timeout": "1s"})
    assert scene.run.wait() == "failed"
    scene.edit(incremental())

    assert scene.clear("result") == "failed"
    assert "'each'" in scene.run.xcom(key="error")
    assert watermark_of_next_run(scene) == -1


@story("per_stage")
def marking_a_failed_stage_as_a_success_moves_no_watermark(airflow, name, tasks):
    scene = Scene(airflow, name, incremental(), refuse=["effects-3"], watermark=WATERMARK)
    assert scene.run.wait() == "failed"

    airflow.request("PATCH", f"{scene.run.path}/taskInstances/each", json={"new_state": "success"})

    assert scene.clear("result") == "failed"
    assert "'each'" in scene.run.xcom(key="error")
    assert watermark_of_next_run(scene) == -1


@story(*BOTH)
def a_restart_keeps_the_watermark_that_the_run_began_with(airflow, name, tasks):
    scene = Scene(airflow, name, incremental(), watermark=WATERMARK, tasks=tasks)
    assert (scene.run.wait(), scene.run.xcom()) == ("success", SIX)

    assert (scene.clear(), scene.run.xcom()) == ("success", SIX)
    assert scene.effects() == sorted(SIX * 2)
    assert watermark_of_next_run(scene) == 5


@story(*BOTH)
def the_id_of_a_deleted_run_is_a_new_run(airflow, name, tasks):
    stages = in_one_range("{{input.items}}")
    scene = Scene(airflow, name, stages, refuse=["effects-2"], conf={"items": [1, 2]}, run_id="reused", tasks=tasks)
    assert scene.run.wait() == "failed"
    airflow.request("DELETE", scene.run.path)
    scene.mend()

    # The callback kills the first try of the run's first task, before that has done anything.
    dying = "import os\ndef once(context):\n    if context['ti'].try_number == 1:\n        os._exit(1)\n"
    default_args = {**SOON["default_args"], "on_execute_callback": "dying:once"}
    scene.edit(stages, {"dying.py": dying}, airflow={"default_args": default_args})
    scene.run = airflow.trigger(name, {"items": [7]}, "reused")

    assert (scene.run.wait(), scene.run.xcom(), scene.effects()) == ("success", [7], [1, 7])


@story(*BOTH)
def a_mended_csv_is_read_although_only_the_failed_tasks_are_cleared(airflow, name, tasks):
    read = stage("read", "read_file", {"path": "rows.csv"})
    each = loop(
        stage("n", "json_transform", {"expression": "floor(12 / to_number(n))"}),
        effect(),
        items="{{stages.read.output}}",
    )
    scene = Scene(airflow, name, [read, *each], files={"rows.csv": "n\n1\n0\n3\n"}, tasks=tasks)
    assert scene.run.wait() == "failed"

    (scene.folder / "rows.csv").write_text("n\n1\n2\n3\n")

    assert (scene.clear(only_failed=True), scene.run.xcom()) == ("success", [12, 6, 4])
    assert scene.effects() == [4, 6, 12]


@story(*BOTH)
def an_edited_earlier_stage_is_run_although_only_the_failed_tasks_are_cleared(airflow, name, tasks):
    def stages(amount, formula):
        divide = stage("divide", "json_transform", {"expression": formula})
        return [stage("base", "json_transform", {"data": amount}), *loop(divide, items=[1, 0], items_per_task=2)]

    scene = Scene(airflow, name, stages(10, "{{stages.base.output}} / @"), tasks=tasks)
    assert scene.run.wait() == "failed"

    scene.edit(stages(100, "{{stages.base.output}} / (@ + 1)"))

    assert (scene.clear(only_failed=True), scene.run.xcom()) == ("success", [50, 100])


@story(*BOTH)
def the_button_works_after_a_redrive_on_the_command_line(airflow, name, tasks):
    scene = Scene(airflow, name, in_one_range(max_failed_records=-1), refuse=["effects-1", "effects-4"], tasks=tasks)
    assert scene.run.wait() == "success"
    (scene.folder / "refuse-effects-1").unlink()
    program, file = Path(sys.executable).with_name("airflow-batch"), scene.folder / f"{name}.pipeline.json"
    for _ in range(2):
        subprocess.run([program, "redrive", file, "--run-id", scene.run.run_id], env=airflow.env, check=True)
    assert scene.effects() == [0, 1, 2, 3, 5]

    scene.mend()

    assert (scene.press_retry(), scene.run.xcom(), scene.effects()) == ("success", SIX, SIX)


@story(*BOTH)
def a_typo_spares_the_run_under_way_and_refuses_a_redrive_until_it_is_mended(airflow, name, tasks):
    stages = [*in_one_range(max_failed_records=1), stage("after", "json_transform", {"data": "{{stages.each.output}}"})]
    scene = Scene(airflow, name, stages, refuse=["effects-1"], files={"hold-3": ""}, tasks=tasks)
    scene.wait_for_effects(2)

    break_file(scene)
    (scene.folder / "hold-3").unlink()
    assert (scene.run.wait(), scene.run.xcom()) == ("success", [0, 2, 3, 4, 5])
    assert {(task["state"], task["try_number"]) for task in scene.run.tasks()} == {("success", 1)}

    scene.mend()
    refusal = scene.tab("redrive", "POST", json={})
    assert (refusal.status_code, f"{name}.pipeline.json, line 1" in refusal.text) == (409, True)
    assert scene.clear("each.split" if tasks == "per_stage" else "result") == "failed"
    assert f"{name}.pipeline.json, line 1" in scene.run.xcom(key="error")

    scene.edit(stages)
    assert (scene.press_retry(), scene.run.xcom(), scene.effects()) == ("success", SIX, SIX)


@story(*BOTH)
def a_broken_pipeline_fails_on_its_schedule_and_alerts(airflow, name, tasks):
    alert = "import pathlib\ndef page(context):\n    pathlib.Path(__file__).with_name('paged').touch()\n"
    keys = {
        "schedule": {"every": "1h"},
        "tasks": tasks,
        "airflow": {"default_args": {"on_failure_callback": "alert:page"}},
    }
    folder = airflow.drop(name, {**keys, "stages": [stage("copy", "json_transform", {"data": 1})]}, {"alert.py": alert})
    airflow.drop(name, json.dumps(keys)[:-1])

    airflow.unpause(name)

    [found] = airflow.until("a run", lambda: airflow.request("GET", f"/dags/{name}/dagRuns")["dag_runs"])
    run = DagRun(airflow, name, found["dag_run_id"])
    assert (found["run_type"], run.wait()) == ("scheduled", "failed")
    assert f"{name}.pipeline.json, line 1" in run.xcom(key="error")
    airflow.until("the alert", (folder / "paged").exists)


@story(*BOTH)
def records_that_segfault_or_exit_fail_alone(airflow, name, tasks):
    scene = Scene(
        airflow, name, in_one_range(max_failed_records=2), files={"segfault-1": "", "exit-4": ""}, tasks=tasks
    )

    assert (scene.run.wait(), scene.run.xcom()) == ("success", [0, 2, 3, 5])
    failures = map(json.loads, scene.tab("stages/each/failures.jsonl").text.splitlines())
    assert [(failure["index"], failure["type"]) for failure in failures] == [(1, "CrashError"), (4, "CrashError")]


@story(*BOTH)
def a_second_run_is_refused_while_the_first_holds_the_watermark(airflow, name, tasks):
    keys = {"watermark": WATERMARK, "tasks": tasks, "airflow": {**SOON, "max_active_runs": 2}}
    scene = Scene(airflow, name, incremental(), files={"hold-3": ""}, **keys)
    scene.wait_for_effects(3)

    second = airflow.trigger(name)
    assert second.wait() == "failed"
    assert f"Run {scene.run.run_id!r} is under way" in second.xcom(key="error")

    scene.mend()
    assert scene.run.wait() == "success"
    second.clear(only_failed=True)
    assert (second.wait(), second.xcom(), scene.effects()) == ("success", [], SIX)


@story("per_stage")
def a_stage_that_its_trigger_rule_skips_is_no_failure(airflow, name, tasks):
    alarm = stage(
        "alarm", "logger", {"message": "It failed."}, depends_on=["each"], airflow={"trigger_rule": "one_failed"}
    )
    stages = [*incremental(), alarm, stage("after", "logger", {"message": "Alerted."}, depends_on=["alarm"])]

    scene = Scene(airflow, name, stages, watermark=WATERMARK, result="{{stages.each.output}}")

    assert (scene.run.wait(), scene.run.xcom()) == ("success", SIX)
    assert [task["state"] for task in scene.run.tasks("alarm") + scene.run.tasks("after")] == ["skipped", "skipped"]
    assert watermark_of_next_run(scene) == 5


@story(*BOTH)
def a_later_run_sends_only_what_was_added_or_removed(airflow, name, tasks):
    change = stage("change", "json_transform", {"data": "{{record.change}} {{record.value}}"})
    stages = loop(effect(), change, key="@", remember={"removals": True})
    scene = Scene(airflow, name, stages, conf={"items": [1, 2, 3]}, tasks=tasks)
    assert scene.run.wait() == "success"

    later = airflow.trigger(name, {"items": [1, 3, 4]})

    assert (later.wait(), later.xcom()) == ("success", ["added 4", "removed 2"])
    assert scene.effects() == [1, 2, 2, 3, 4]


@story("one")
def a_killed_task_resumes_even_in_a_requeued_run_and_a_clear_repeats_nothing(airflow, name, tasks):
    scene = Scene(airflow, name, in_one_range(), refuse=["effects-4"], files={"hold-2": ""}, tasks=tasks)
    scene.wait_for_effects(2)

    airflow.request("PATCH", scene.run.path, json={"state": "queued"})
    airflow.until("the run", lambda: scene.run.get()["state"] == "running")
    os.kill(scene.run.tasks("result")[0]["pid"], signal.SIGTERM)
    (scene.folder / "hold-2").unlink()
    assert (scene.run.wait(), scene.effects()) == ("failed", [0, 1, 2, 3])
    assert scene.run.tasks("result")[0]["try_number"] == 2

    scene.mend()
    assert (scene.clear(), scene.run.xcom(), scene.effects()) == ("success", SIX, SIX)


@story("one")
def forked_workers_get_connections_and_variables_with_their_secrets_masked(airflow, name, tasks):
    asking = """
import os
from airflow.sdk import Connection, Variable

def ask(item):
    password = Connection.get("shop").password
    print("The password is", password)
    return [os.getpid(), password[::-1], Variable.get(f"v{item % 2}"), Variable.get("absent", default=item)]
"""
    airflow.request("POST", "/connections", json={"connection_id": "shop", "conn_type": "http", "password": "hunter22"})
    for number in range(2):
        airflow.request("POST", "/variables", json={"key": f"v{number}", "value": f"value {number}"})
    ask = stage("ask", "python", {"callable": "asking:ask"})
    stages = loop(ask, items=list(range(20)), parallel=True, max_parallel=4, items_per_task=10)

    scene = Scene(airflow, name, stages, files={"asking.py": asking}, tasks=tasks)

    assert scene.run.wait() == "success", scene.run.log()
    assert [answer[1:] for answer in scene.run.xcom()] == [["22retnuh", f"value {n % 2}", n] for n in range(20)]
    assert len({answer[0] for answer in scene.run.xcom()}) == min(2, cores())
    assert "The password is" in scene.run.log()
    assert "hunter22" not in scene.run.log()


@story("per_stage")
def result_waits_for_a_stage_that_outlasts_a_failure(airflow, name, tasks):
    slow = stage("slow", "python", {"callable": "handlers:effect", "args": {"item": 1, "name": "effects"}})
    bad = stage("bad", "json_transform", {"expression": "1 / 0"})
    last = stage("last", "json_transform", depends_on=["slow", "bad"])
    scene = Scene(airflow, name, [slow, bad, last], refuse=["effects-1"], files={"hold-1": ""})
    airflow.until("result to wait", lambda: scene.run.tasks("result")[0]["state"] == "up_for_reschedule")

    (scene.folder / "hold-1").unlink()

    assert scene.run.wait() == "failed"
    assert [f"Stage '{each}' failed" in scene.run.xcom(key="error") for each in ("slow", "bad")] == [True, True]


@story(*BOTH)
def a_secret_input_reaches_the_handler_and_no_log(airflow, name, tasks):
    tell = stage("tell", "python", {"callable": "telling:tell", "args": {"token": "{{input.token}}"}})
    telling = "def tell(token):\n    print('The token is', token)\n    return len(token)\n"
    declared = {"properties": {"token": {"type": "string", "writeOnly": True}}}

    scene = Scene(
        airflow,
        name,
        [tell],
        files={"telling.py": telling},
        conf={"token": "s3cr3t-value"},
        input=declared,
        tasks=tasks,
    )

    assert (scene.run.wait(), scene.run.xcom()) == ("success", 12)
    assert "The token is" in scene.run.log()
    assert "s3cr3t-value" not in scene.run.log()


@story("per_stage")
def pausing_and_unpausing_are_answered_while_tasks_write_to_the_database(airflow, name, tasks):
    scene = Scene(airflow, name, loop(effect(), items=SIX, parallel=True))
    answers = set()

    def pause_and_unpause():
        for is_paused in (True, False):
            answers.add(airflow.api.patch("/dags/anchor", json={"is_paused": is_paused}).status_code)
        return len(scene.effects()) == 6

    airflow.until("the loop's tasks", pause_and_unpause, pause=0.1)

    assert (answers, scene.run.wait()) == ({200}, "success")


@pytest.mark.parametrize("case", story.cases)
def test_story(airflow, request, case):
    story.check(case, airflow, request.session)
