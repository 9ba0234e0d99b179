"""What a redrive makes of files that were moved, mended or rewritten, and of stages that were edited."""

import pytest

from airflow_batch.engine.runners.catch_up import catch_up
from airflow_batch.engine.runners.local import LocalRunner
from airflow_batch.errors import BatchError
from tests.engine.rig import Service, Tasks
from tests.support.running import loop, python, redrive, report, run, stage, transform

pytestmark = pytest.mark.usefixtures("small_sizes")


def lines(*values):
    return "".join(f"{value}\n" for value in values)


def reading(service, *later, **config):
    read = stage("read", "read_file", {"path": "in/*.jsonl", "max_failed_records": 2, **config})
    each = loop(python("call", service), items="{{stages.read.output}}", max_failed_records=1)
    return {"stages": [read, *each, *later], "result": "{{stages.each.output}}"}


@pytest.mark.parametrize("workers", [1, 2])
def test_files_that_were_moved_away_keep_their_records(workers, tmp_path):
    a, c = list(range(1000, 1100)), list(range(3000, 3040))
    files = {"in/a.jsonl": lines(*a[:50], "{", *a[50:]), "in/b.jsonl": lines(-1, 2), "in/c.jsonl": lines(*c)}
    run(pipeline := reading(service := Service(-1, -2)), tmp_path, files=files, workers=workers)
    (tmp_path / "in/a.jsonl").unlink()
    assert redrive(pipeline, tmp_path, files={"in/b.jsonl": lines(-2, 2, 3)}, workers=workers) == [*a, 2, 3, *c]
    (tmp_path / "in/c.jsonl").unlink()
    service.calls.clear()
    assert redrive(pipeline, tmp_path, files={"in/b.jsonl": lines(1, 2, 3, 4)}) == [*a, 1, 2, 3, 4, *c]
    assert service.calls == [1, 4]
    assert [(each["index"], each["line"]) for each in report(tmp_path, "read")["failures"]] == [(50, 51)]


def test_an_edited_reader_whose_file_is_gone_is_refused(tmp_path):
    run(reading(service := Service(-1)), tmp_path, files={"in/a.jsonl": lines(1), "in/b.jsonl": lines(-1)})
    (tmp_path / "in/a.jsonl").unlink()
    with pytest.raises(BatchError, match=r"a\.jsonl has been moved"):
        redrive(reading(service, encoding="latin-1"), tmp_path)


def test_a_source_that_the_run_itself_rewrote_is_used_as_it_was_first_read(tmp_path):
    rewrite = stage("rewrite", "write_file", {"data": [9], "path": "in/last.jsonl"}, depends_on=["each"])
    pipeline = reading(service := Service(2, 5), rewrite)
    pipeline["stages"][1]["config"]["max_failed_records"] = 2
    run(pipeline, tmp_path, files={"in/last.jsonl": lines(1, 2, 3), "in/other.jsonl": lines(5)})
    service.refuses = {5}
    assert redrive(pipeline, tmp_path) == [1, 2, 3]
    assert redrive(pipeline, tmp_path, files={"in/other.jsonl": lines(66)}) == [1, 2, 3, 66]


def clear_only_the_loop(tasks):
    tasks.clear()
    run = tasks.run()
    catch_up(run, run.pipeline.upstream(run.stage("each")), LocalRunner(run).run_stage)
    tasks.collect()


def test_a_mended_file_is_read_even_if_only_the_failed_task_is_cleared(tmp_path):
    tasks = Tasks(reading(service := Service(-1, -2)), tmp_path, files={"in/a.jsonl": lines(1, -1, -2)})
    tasks.whole("read")
    assert tasks.whole().error
    (tmp_path / "in/a.jsonl").write_text(lines(1, 2, 3))
    clear_only_the_loop(tasks)
    assert (tasks.finish(), service.calls) == ([1, 2, 3], [1, -1, -2, 2, 3])


def test_a_result_never_mixes_two_versions_of_the_file(tmp_path):
    def pipeline(rate, formula, **keys):
        return {
            "stages": [python("rate", service, {"data": rate}, **keys), *loop(transform("t", formula), items=[1, 0])]
        }

    service = Service()
    tasks = Tasks(pipeline(2, "{{stages.rate.output}} / @"), tmp_path)
    tasks.single("rate"), tasks.whole()
    tasks.edit(pipeline(3, "{{stages.rate.output}} * @"))
    clear_only_the_loop(tasks)
    assert tasks.finish() == [3, 0]
    tasks.edit(pipeline(3, "{{stages.rate.output}} * @", timeout=60, retry={"attempts": 2}))
    clear_only_the_loop(tasks)
    assert service.calls == [2, 3]


def test_calls_without_effects_are_made_again_only_for_an_edit_of_their_own(tmp_path):
    def pipeline(items, formula="@"):
        return {"stages": loop(python("call", service, effects=False), transform("t", formula), items=items)}

    service = Service()
    run(pipeline([1, 2]), tmp_path)
    assert (redrive(pipeline([2, 3]), tmp_path), service.calls) == ([2, 3], [1, 2, 3])
    assert (redrive(pipeline([2, 3], "-@"), tmp_path), service.calls[3:]) == ([-2, -3], [2, 3])


def test_a_reader_keeps_moved_files_when_a_loop_before_it_runs_again_to_the_same_end(tmp_path):
    check = loop(python("check", Service(2)), items=[1, 2], max_failed_records=1)
    read = stage("read", "read_file", {"path": "*.jsonl", "missing_ok": True}, depends_on=["each"])
    pipeline = {"stages": [*check, read], "result": "{{stages.read.output}}"}
    assert run(pipeline, tmp_path, files={"a.jsonl": "7\n"}) == [7]
    (tmp_path / "a.jsonl").unlink()
    assert redrive(pipeline, tmp_path) == [7]
