"""Crashes and clears on a running scheduler."""

import os
import signal
from collections import Counter

import pytest

from dev.local_airflow import COMPONENTS
from tests.support.running import loop, stage
from tests.support.scenes import Scene, effect

pytestmark = pytest.mark.slow


def long_loop(count=600, **airflow):
    make = stage("make", "python", {"callable": "handlers:numbers", "args": {"count": count}})
    each, member = loop(effect(pause=0.01), items="{{stages.make.output}}")
    return [make, {**each, "airflow": airflow}, member]


def assert_whole(scene, most_repeated, count=600):
    assert scene.run.wait() == "success", scene.run.log()
    assert scene.run.xcom() == list(range(count))
    assert set(scene.effects()) == set(range(count))
    assert len(scene.effects()) - count <= most_repeated


@pytest.mark.parametrize(("how", "most_repeated"), [(signal.SIGKILL, 130), (signal.SIGTERM, 1)])
def test_a_task_that_is_killed_in_mid_range_goes_on_from_its_checkpoint(airflow, how, most_repeated):
    scene = Scene(airflow, f"killed-{how.name}", long_loop())
    scene.wait_for_effects(300)

    os.kill(scene.lines()[-1][1], how)

    assert_whole(scene, most_repeated)  # A second is at most 100 records.
    assert scene.run.tasks("each.ranges")[0]["try_number"] == 2


def test_a_task_that_times_out_commits_what_it_has_done(airflow):
    scene = Scene(airflow, "timed-out", long_loop(execution_timeout="3.5s", retries=5))

    assert_whole(scene, most_repeated=5)
    assert scene.run.tasks("each.ranges")[0]["try_number"] > 1


def test_a_run_survives_a_crash_of_the_scheduler_and_its_tasks(airflow):
    scene = Scene(airflow, "restarted", long_loop())
    scene.wait_for_effects(300)

    airflow.stop("scheduler", grace=0)
    # By default, the new scheduler would take five minutes to give up on the old one's tasks.
    impatient = {"ORPHANED_TASKS_CHECK_INTERVAL": "2", "SCHEDULER_HEALTH_CHECK_THRESHOLD": "10"}
    settings = {f"AIRFLOW__SCHEDULER__{name}": value for name, value in impatient.items()}
    airflow.spawn("scheduler", COMPONENTS["scheduler"], settings)
    try:
        assert_whole(scene, most_repeated=130)
    finally:  # On a busy machine this scheduler would take itself for dead, and reset the tasks of later tests.
        airflow.stop("scheduler")
        airflow.spawn("scheduler", COMPONENTS["scheduler"])


def test_each_kind_of_clear_repeats_no_success_until_the_whole_run_is_cleared(airflow):
    stages = loop(effect(), items=[0, 1, 2, 3, 4, 5], items_per_task=2)
    scene = Scene(airflow, "cleared", stages, refuse=["effects-3"])
    assert (scene.run.wait(), scene.effects()) == ("failed", [0, 1, 2])

    assert (scene.clear(("each.ranges", 1)), scene.effects()) == ("failed", [0, 1, 2])
    scene.mend()
    # This leaves out the range that was skipped after the failure.
    assert (scene.clear(only_failed=True), scene.effects()) == ("success", [0, 1, 2, 3, 4, 5])
    assert scene.run.xcom() == [0, 1, 2, 3, 4, 5]

    assert (scene.clear("each.split"), scene.effects()) == ("success", [0, 1, 2, 3, 4, 5])
    assert "keeps" in scene.run.log("each.ranges")
    assert (scene.clear("start", downstream=False), scene.effects()) == ("success", [0, 1, 2, 3, 4, 5])

    assert scene.clear() == "success"
    assert Counter(scene.effects()) == dict.fromkeys(range(6), 2)


def test_a_green_run_is_redriven_and_a_later_loop_knows_what_it_has_done(airflow):
    first = loop(effect("first"), id="a", items=list(range(20)), break_on_error=False)
    second = loop(effect("second"), id="b", items="{{stages.a.output}}")
    watermark = {"initial": 0, "next": "{{max(stages.b.output)}}"}
    scene = Scene(airflow, "green", first + second, refuse=["first-4"], watermark=watermark)
    assert scene.run.wait() == "success"
    assert "stays where it is" in scene.run.log("result")

    scene.mend()

    assert scene.clear("a.split") == "success"
    assert scene.effects("first") == scene.effects("second") == scene.run.xcom() == list(range(20))
    assert "moves from 0 to 19" in scene.run.log("result")


def test_a_clear_takes_on_the_edited_file_and_never_mixes_old_results_with_new(airflow):
    def dividing(expression):
        return loop(stage("t", "json_transform", {"expression": expression}), items=[1, 0, 3])

    scene = Scene(airflow, "edited", dividing("12 / @"))
    assert scene.run.wait() == "failed"

    scene.edit(dividing("12 / (@ + 1)"))

    assert (scene.clear(only_failed=True), scene.run.xcom()) == ("success", [6, 12, 3])


def test_an_edit_waits_for_the_next_run(airflow):
    after = stage("after", "json_transform", {"data": "old"}, depends_on=["each"])
    scene = Scene(airflow, "pinned", [*long_loop(1000), after])
    scene.wait_for_effects(1)

    path = scene.folder / "pinned.pipeline.json"
    path.write_text(path.read_text().replace('"old"', '"new"'))

    assert (scene.run.wait(), scene.run.xcom()) == ("success", "old")


def test_a_renamed_loop_is_refused_rather_than_repeated(airflow):
    scene = Scene(airflow, "renamed", loop(effect(), items=[0, 1], items_per_task=2), refuse=["effects-1"])
    assert scene.run.wait() == "failed"

    scene.mend()
    scene.edit(loop(effect(), id="other", items=[0, 1], items_per_task=2))

    assert (scene.clear("result"), scene.effects()) == ("failed", [0])
    assert "Give it its id back" in scene.run.log()
