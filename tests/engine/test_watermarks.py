import pytest

from airflow_batch.engine.state.manifest import Schedule
from airflow_batch.engine.state.watermarks import read_watermark, write_watermark
from airflow_batch.errors import BatchError
from airflow_batch.store import open_store
from tests.engine.rig import Service, Tasks
from tests.support.running import loop, python, redrive, run, stage


def sync(service, watermark=None, **config):
    new = stage("new", "filter", {"items": "{{input.items}}", "condition": "item > run.watermark"})
    config = {"items": "{{stages.new.output}}", "max_failed_records": 1, **config}
    return {
        "watermark": {"initial": 0, "next": "{{max(stages.new.output)}}", "scope": "all", **(watermark or {})},
        "stages": [new, *loop(python("call", service), **config)],
    }


def watermark(folder):
    return read_watermark(open_store(str(folder / "work")), "test", 0, "all").value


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
    run(pipeline := sync(service := Service(2)), tmp_path, {"items": [1, 2]}, run_id="old")
    service.mend()
    run(pipeline, tmp_path, {"items": [1, 2, 3]}, run_id="new")
    assert redrive(pipeline, tmp_path, run_id="old") == [1, 2]
    assert watermark(tmp_path) == 3


@pytest.mark.parametrize("is_backfill", [False, True])
def test_neither_a_backfill_nor_a_run_during_which_it_was_set_moves_it(is_backfill, tmp_path):
    tasks = Tasks(sync(Service()), tmp_path, {"items": [1]}, schedule=Schedule(is_backfill=is_backfill))
    if not is_backfill:
        write_watermark(tasks.run().store, "test", 0, "all")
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
