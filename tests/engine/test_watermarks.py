import pytest

from airflow_batch.engine.recovery.owners import scope_digest
from airflow_batch.engine.recovery.retention import remove
from airflow_batch.engine.runners.local import LocalRunner, open_run
from airflow_batch.engine.state.manifest import Schedule
from airflow_batch.engine.state.watermarks import read_watermark, write_watermark
from airflow_batch.errors import BatchError
from airflow_batch.store import open_store
from tests.engine.rig import Service, Tasks
from tests.support.running import lay_out, loop, python, redrive, run, stage, stored_run


def sync(service, watermark=None, **config):
    new = stage("new", "filter", {"items": "{{input.items}}", "condition": "item > run.watermark"})
    config = {"items": "{{stages.new.output}}", "max_failed_records": 1, **config}
    return {
        "watermark": {"initial": 0, "next": "{{max(stages.new.output)}}", "scope": "all", **(watermark or {})},
        "stages": [new, *loop(python("call", service), **config)],
    }


def watermark(folder):
    return read_watermark(open_store(str(folder / "work")), "test", 0, scope_digest("all")).value


def test_each_run_takes_what_is_new(tmp_path):
    for items, new in [([1, 2], [1, 2]), ([1, 2], []), ([1, 2, 3], [3])]:
        assert run(sync(Service()), tmp_path, {"items": items}, run_id=f"run-{len(items)}-{len(new)}") == new
        assert watermark(tmp_path) == max(items)


def test_failed_records_hold_it_until_they_are_redriven(tmp_path):
    run(pipeline := sync(service := Service(2)), tmp_path, {"items": [1, 2, 3]})
    assert watermark(tmp_path) == 0
    service.mend()
    redrive(pipeline, tmp_path)
    assert watermark(tmp_path) == 3


def test_it_may_advance_on_failures_but_not_after_a_failed_run(tmp_path):
    pipeline = sync(Service(2, 4, 5), {"advance_on_failures": True})
    run(pipeline, tmp_path, {"items": [1, 2, 3]}, run_id="first")
    with pytest.raises(BatchError):
        run(pipeline, tmp_path, {"items": [4, 5, 6]})
    assert watermark(tmp_path) == 3


def test_an_old_run_keeps_its_own_and_cannot_rewind_it(tmp_path):
    run(pipeline := sync(service := Service(2), key="@"), tmp_path, {"items": [1, 2]}, run_id="old")
    service.mend()
    run(pipeline, tmp_path, {"items": [1, 2, 3]}, run_id="new")
    assert redrive(pipeline, tmp_path, run_id="old") == [1]
    assert watermark(tmp_path) == 3


@pytest.mark.parametrize("is_backfill", [False, True])
def test_neither_a_backfill_nor_a_run_during_which_it_was_set_moves_it(is_backfill, tmp_path):
    tasks = Tasks(sync(Service()), tmp_path, {"items": [1]}, schedule=Schedule(is_backfill=is_backfill))
    if not is_backfill:
        write_watermark(tasks.run().store, "test", 0, scope_digest("all"))
    tasks.single("new")
    tasks.whole()
    assert (tasks.finish(), watermark(tmp_path)) == ([1], 0)


def test_a_malformed_line_holds_it(tmp_path):
    read = stage("read", "read_file", {"path": "a.jsonl", "max_failed_records": 1})
    run({"watermark": {"initial": 0, "next": 1}, "stages": [read]}, tmp_path, files={"a.jsonl": "1\n{\n"})
    assert watermark(tmp_path) == 0


def test_a_failure_that_a_nested_loop_tolerated_holds_it_even_after_the_items_change(tmp_path):
    def pipeline(items):
        inner = loop(python("call", Service(2)), id="inner", items="{{context.row}}", max_failed_records=1)
        outer = stage("each", "foreach", {"items": items, "loop_stages": ["inner"], "item_variable": "row"})
        inner[0]["config"]["index_variable"] = "place"
        return {"watermark": {"initial": 0, "next": 1}, "stages": [outer, *inner]}

    run(pipeline([[1, 2]]), tmp_path)
    assert redrive(pipeline([[1, 2], [3]]), tmp_path) == [[1], [3]]
    assert watermark(tmp_path) == 0


def test_a_next_that_fails_fails_the_run(tmp_path):
    with pytest.raises(BatchError, match="next watermark failed"):
        run(sync(Service(), {"next": "{{stages.new.output[5]}}"}), tmp_path, {"items": [1]})
    assert watermark(tmp_path) == 0


def test_a_restart_keeps_its_watermark_and_never_moves_it_back(tmp_path):
    pipeline = sync(Service(), key="@")
    run(pipeline, tmp_path, {"items": [1, 2, 3]})
    assert (run(pipeline, tmp_path, {"items": [1, 2]}), watermark(tmp_path)) == ([1, 2], 3)
    assert (run(pipeline, tmp_path, {"items": [1, 2, 4]}), watermark(tmp_path)) == ([1, 2, 4], 4)
    run(pipeline, tmp_path, {"items": [5]}, run_id="later")
    assert (run(pipeline, tmp_path, {"items": [1, 9]}), watermark(tmp_path)) == ([1, 9], 5)


@pytest.mark.parametrize("is_cleaned", [False, True])
def test_runs_that_a_failure_holds_back_take_over_the_successes(is_cleaned, tmp_path):
    sent = []

    def send(item, key):
        sent.append((item, key))
        return 10 * service(item)

    service, pipeline = Service(2), sync(None)
    pipeline["stages"][-1] = python("call", send, {"args": {"item": "{{record.value}}", "key": "{{record.key}}"}})
    for day, items in enumerate([[1, 2, 3, 3], [1, 2, 3, 3, 4], [1, 2, 3, 3, 4, 5]]):
        assert run(pipeline, tmp_path, {"items": items}, run_id=f"day-{day}") == [10 * n for n in items if n != 2]
        if is_cleaned:
            remove(stored_run(tmp_path, f"day-{day}"))
    service.refuses = set()
    assert run(pipeline, tmp_path, {"items": items}, run_id="last") == [10 * n for n in items]
    assert ([item for item, _ in sent], len(set(sent))) == ([1, 2, 3, 3, 2, 4, 2, 5, 2], 6)
    if not is_cleaned:
        with pytest.raises(BatchError, match=r"run 'last' is newer.*`key`"):
            redrive(pipeline, tmp_path, run_id="day-0")
        assert (stored_run(tmp_path, "day-0").end().succeeded, len(sent)) == (True, 9)
        for run_id in ("day-0", "day-1", "day-2", "last"):
            remove(stored_run(tmp_path, run_id))
    assert (watermark(tmp_path), list((tmp_path / "work/takeovers").rglob("*.parquet"))) == (5, [])


def test_a_row_that_was_updated_meanwhile_is_not_taken_over(tmp_path):
    service = Service("bad")
    new = stage("new", "filter", {"items": "{{input.items}}", "condition": "item.at > run.watermark"})
    call = python("call", service, {"data": "{{record.value.name}}"})
    pipeline = {
        "watermark": {"initial": 0, "next": "{{max(stages.new.output[*].at)}}", "scope": "all"},
        "stages": [new, *loop(call, items="{{stages.new.output}}", key="id", max_failed_records=1)],
    }
    for at, name in [(1, "old"), (2, "new")]:
        run(
            pipeline,
            tmp_path,
            {"items": [{"id": 1, "at": at, "name": name}, {"id": 2, "at": 1, "name": "bad"}]},
            run_id=name,
        )
    assert service.calls == ["old", "bad", "new", "bad"]


def test_another_input_needs_a_scope_which_gives_the_watermark_to_its_owner(tmp_path):
    def regional(**watermark):
        rows = stage("rows", "json_transform", {"data": ["{{input.region}}", "{{run.watermark}}"]})
        return {"watermark": {"initial": 0, "next": "{{run.watermark + 1}}", **watermark}, "stages": [rows]}

    run(regional(), tmp_path, {"region": "eu", "unused": 1}, run_id="1")
    assert run(regional(), tmp_path, {"region": "eu", "unused": 2}, run_id="2") == ["eu", 1]
    with pytest.raises(BatchError, match=r"input\.region.*watermark\.scope"):
        run(regional(), tmp_path, {"region": "us"}, run_id="3")
    scoped = regional(scope="{{input.region}}")
    results = [run(scoped, tmp_path, {"region": region}, run_id=f"s{n}") for n, region in enumerate(["us", "eu"] * 2)]
    assert results == [["us", 0], ["eu", 2], ["us", 1], ["eu", 3]]


@pytest.mark.parametrize("state", ["never begun", "cut off", "failed"])
def test_a_run_with_undone_work_fails_and_names_the_stage_whatever_its_tasks_say(state, tmp_path):
    tasks = Tasks(sync(Service(2, 3), items_per_task=1), tmp_path, {"items": [1, 2, 3]})
    tasks.single("new")
    if state == "cut off":
        tasks.split(), tasks.range(0)
    elif state == "failed":
        tasks.whole()
    with pytest.raises(BatchError, match="'each'"):
        tasks.finish()
    assert watermark(tmp_path) == 0


def test_an_old_run_may_not_load_its_rows_over_those_of_a_later_one(tmp_path):
    loads = []

    def load(rows):
        if not loads:
            loads.append("refused")
            raise ValueError("refused")
        loads.append(list(rows))

    pipeline = sync(Service())
    pipeline["stages"][1:] = [python("load", load, {"data": "{{stages.new.output}}"})]
    with pytest.raises(BatchError, match="refused"):
        run(pipeline, tmp_path, {"items": [1]})
    run(pipeline, tmp_path, {"items": [1, 2]}, run_id="later")
    with pytest.raises(BatchError, match="run 'later' is newer"):
        redrive(pipeline, tmp_path)
    assert loads == ["refused", [1, 2]]
    with pytest.raises(BatchError, match="run 'later' is newer"):
        run(pipeline, tmp_path, {"items": [1]})
    pipeline["stages"][0] = python("new", lambda last: [n for n in [1, 2] if n > last], {"data": "{{run.watermark}}"})
    pipeline["stages"][0]["effects"] = False
    run(pipeline, tmp_path)  # This restart reads its rows anew, as from a database.
    assert (loads[2:], watermark(tmp_path)) == ([[1, 2]], 2)


@pytest.mark.parametrize(("items", "warns"), [([1], True), ([], False)])
def test_a_next_that_is_null_despite_rows_is_pointed_out(items, warns, tmp_path, caplog):
    run(sync(Service(), {"next": "{{max(stages.new.output[*].updated)}}"}), tmp_path, {"items": items})
    assert ("misspelt" in caplog.text) == warns


def test_an_old_run_does_not_move_it_past_what_it_has_left_to_a_newer_one(tmp_path):
    pipeline = sync(service := Service(2), key="@")
    run(pipeline, tmp_path, {"items": [1, 2]}, run_id="monday")
    run(pipeline, tmp_path, {"items": [1, 2, 3, 4]}, run_id="tuesday")
    service.mend()
    assert (redrive(pipeline, tmp_path, run_id="monday"), watermark(tmp_path)) == ([1], 0)
    assert (redrive(pipeline, tmp_path, run_id="tuesday"), watermark(tmp_path)) == ([1, 2, 3, 4], 4)
    result = run(pipeline, tmp_path, {"items": [1, 2, 3, 4, 5]}, run_id="wednesday")
    assert (result, service.calls) == ([5], [2, 5])


def test_a_loop_that_had_not_begun_is_refused_the_records_that_a_later_run_has_done(tmp_path):
    pipeline = sync(service := Service())
    Tasks(pipeline, tmp_path, {"items": [1, 2]}).single("new")
    run(pipeline, tmp_path, {"items": [1, 2, 3]}, run_id="later")
    with pytest.raises(BatchError, match="run 'later' is newer"):
        redrive(pipeline, tmp_path)
    assert service.calls == [1, 2, 3]


def statuses(service):
    """The loop's items have no time, so a row that changes back is the same item again."""
    new = stage("new", "filter", {"items": "{{input.items}}", "condition": "item.at > run.watermark"})
    return {
        "watermark": {"initial": 0, "next": "{{max(stages.new.output[*].at)}}", "scope": "all"},
        "stages": [new, *loop(python("call", service), items="{{stages.new.output[*].status}}", max_failed_records=1)],
    }


def rows(**times):
    return {"items": [{"status": status, "at": at} for status, at in times.items()]}


def test_a_redrive_leaves_it_to_a_newer_run_that_has_not_reached_its_loop(tmp_path):
    pipeline = sync(service := Service(2))
    pipeline["stages"].insert(0, python("check", check := Service("down"), {"data": "{{input.state}}"}))
    pipeline["stages"][1]["depends_on"] = ["check"]
    run(pipeline, tmp_path, {"items": [1, 2], "state": "up"}, run_id="old")
    with pytest.raises(BatchError):
        run(pipeline, tmp_path, {"items": [1, 2, 3], "state": "down"}, run_id="new")
    service.mend()
    check.mend()

    redrive(pipeline, tmp_path, run_id="old")
    assert watermark(tmp_path) == 0
    redrive(pipeline, tmp_path, run_id="new")
    assert (service.calls, watermark(tmp_path)) == ([2, 3], 3)


def test_a_late_run_leaves_it_to_a_newer_run_that_has_not_reached_its_loop(tmp_path):
    pipeline = sync(service := Service())
    pipeline["stages"].insert(0, python("check", check := Service("down"), {"data": "{{input.state}}"}))
    pipeline["stages"][1]["depends_on"] = ["check"]

    def run_for(day, **given):
        schedule = Schedule(*[f"2026-01-0{day}T00:00:00Z"] * 3)
        store = open_store(str(tmp_path / "work"), create=True)
        LocalRunner(open_run(store, lay_out(pipeline, tmp_path), f"day-{day}", given, schedule=schedule)).finish()

    with pytest.raises(BatchError):
        run_for(3, items=[1, 2, 3], state="down")
    run_for(1, items=[1], state="up")
    run_for(2, items=[1, 2], state="up")
    assert watermark(tmp_path) == 0
    check.mend()

    redrive(pipeline, tmp_path, run_id="day-3")
    assert (service.calls, watermark(tmp_path)) == ([1, 2, 3], 3)


def test_a_row_that_changes_back_is_sent_again(tmp_path):
    pipeline = statuses(service := Service("bad"))
    run(pipeline, tmp_path, rows(bad=1, same=2, active=3), run_id="monday")
    run(pipeline, tmp_path, rows(bad=1, same=2, paused=4), run_id="tuesday")
    run(pipeline, tmp_path, rows(bad=1, same=2, active=5), run_id="wednesday")
    assert [each for each in service.calls if each != "bad"] == ["same", "active", "paused", "active"]


@pytest.mark.parametrize("selections", [[2], [0, 2], [2, 3, 4]], ids=str)
def test_successes_hold_while_runs_select_only_some_of_the_rows(selections, tmp_path):
    """So it goes when a query gains a LIMIT after a failure."""
    run(pipeline := sync(service := Service(2)), tmp_path, {"items": [1, 2, 3, 4, 5]}, run_id="all")
    service.mend()
    for last in selections:
        run(pipeline, tmp_path, {"items": list(range(1, last + 1))}, run_id=f"up-to-{last}")
        assert watermark(tmp_path) == last
    assert run(pipeline, tmp_path, {"items": [1, 2, 3, 4, 5, 6]}, run_id="rest") == list(range(last + 1, 7))
    assert service.calls == [2, 6]


def test_a_success_that_the_watermark_has_passed_is_not_taken_over(tmp_path):
    pipeline = statuses(service := Service("bad"))
    run(pipeline, tmp_path, rows(bad=1, active=2, other=3), run_id="monday")
    service.mend()
    run(pipeline, tmp_path, rows(bad=1, active=2), run_id="tuesday")
    run(pipeline, tmp_path, rows(other=3, active=4), run_id="wednesday")
    assert service.calls == ["bad", "active"]


def test_a_row_that_was_mended_for_an_older_run_is_taken_over(tmp_path):
    pipeline = sync(service := Service(2, 4), max_failed_records=2, key="@")
    pipeline["stages"][0]["config"]["items"] = "{{stages.read.output}}"
    pipeline["stages"].insert(0, stage("read", "read_file", {"path": "rows.json"}))
    run(pipeline, tmp_path, files={"rows.json": "[1, 2, 4]"}, run_id="monday")
    run(pipeline, tmp_path, run_id="tuesday")
    (tmp_path / "rows.json").write_text("[1, 3, 4]")
    redrive(pipeline, tmp_path, run_id="monday")
    run(pipeline, tmp_path, files={"rows.json": "[1, 3, 4, 5, 6]"}, run_id="wednesday")
    assert [each for each in service.calls if each not in service.refuses] == [1, 3, 5, 6]
