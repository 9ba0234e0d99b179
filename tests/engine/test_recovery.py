"""Resuming, redriving and clearing."""

import threading
import time

import pytest

from airflow_batch.components.builtin.read_file import ReadFile
from airflow_batch.engine.runners.local import open_run
from airflow_batch.errors import BatchError, Interrupted
from airflow_batch.pipeline import InvalidInputError
from tests.engine.rig import Killed, Service, Tasks, WatchedStore, stats
from tests.support.running import RUN_ID, lay_out, loop, python, redrive, report, run, stage, stored_run, transform

NUMBERS = list(range(6))
ITEMS = {"items": NUMBERS}
ADD = stage("add", "variable_set", {"name": "total", "value": "{{context.total + context.item}}"})


def calling(service, **config):
    return {"stages": loop(python("call", service), **config)}


def fail(pipeline, folder, input=ITEMS, **arguments):
    with pytest.raises(BatchError, match="failed"):
        run(pipeline, folder, input, **arguments)


@pytest.mark.parametrize("per_task", ["auto", 1, 4])
@pytest.mark.parametrize("parallel", [False, True])
def test_a_redrive_runs_the_failed_and_the_unprocessed(per_task, parallel, tmp_path, caplog):
    caplog.set_level("INFO")
    pipeline = calling(service := Service(2), items_per_task=per_task, parallel=parallel)
    fail(pipeline, tmp_path)
    succeeded = set(service.calls) - {2}
    service.mend()
    assert redrive(pipeline, tmp_path) == NUMBERS
    assert sorted(service.calls) == sorted(set(NUMBERS) - succeeded)
    assert "that it had done before" in caplog.text


def test_a_redriven_record_starts_at_its_first_stage(tmp_path):
    first, second = Service(), Service(1)
    pipeline = {"stages": loop(python("first", first), python("second", second), max_failed_records=1)}
    assert run(pipeline, tmp_path, ITEMS) == [0, 2, 3, 4, 5]
    first.mend(), second.mend()
    assert redrive(pipeline, tmp_path) == NUMBERS
    assert first.calls == second.calls == [1]
    assert report(tmp_path)["failures"] == []


def test_only_a_restart_repeats_effects(tmp_path):
    pipeline = calling(service := Service())
    run(pipeline, tmp_path, ITEMS)
    assert run(pipeline, tmp_path, run_id=RUN_ID) == redrive(pipeline, tmp_path) == NUMBERS
    assert service.calls == NUMBERS
    run(pipeline, tmp_path, ITEMS)
    assert service.calls == NUMBERS * 2


def test_another_input_is_refused(tmp_path):
    run(pipeline := calling(Service()), tmp_path, ITEMS)
    with pytest.raises(InvalidInputError, match="--restart"):
        run(pipeline, tmp_path, {"items": [1]}, run_id=RUN_ID)


def test_a_redrive_that_stops_early_still_has_the_later_successes(tmp_path):
    service = Service(1, 3)
    run(calling(service, max_failed_records=2), tmp_path, ITEMS)
    for _ in range(2):
        with pytest.raises(BatchError):
            redrive(calling(service), tmp_path)
        found = report(tmp_path)
        assert (found["output"], found["stats"]) == ([0, 2, 4, 5], stats(4, 1, unprocessed=1))
    service.mend()
    assert redrive(calling(service), tmp_path) == NUMBERS
    assert service.calls == [1, 3]


def test_work_without_effects_follows_an_edit_and_work_with_effects_is_kept(tmp_path):
    def pipeline(factor):
        pure = loop(transform("scale", f"@ * {factor}"), id="pure")
        effects = loop(python("call", service), transform("after", f"@ * {factor}"), max_failed_records=1)
        return {"stages": pure + effects, "result": ["{{stages.pure.output}}", "{{stages.each.output}}"]}

    service = Service(2)
    run(pipeline(10), tmp_path, {"items": [1, 2, 3]})
    service.mend()
    assert redrive(pipeline(100), tmp_path) == [[100, 200, 300], [10, 200, 30]]


def test_a_loop_that_gains_its_first_effects_has_them_for_every_record(tmp_path):
    run({"stages": loop(transform("t", "@"))}, tmp_path, ITEMS)
    redrive({"stages": loop(transform("t", "@"), python("call", service := Service()))}, tmp_path)
    assert service.calls == NUMBERS


def test_a_single_stage_with_effects_runs_again_only_after_what_it_depends_on(tmp_path):
    before, service, after = Service(), Service(1), []
    stages = [
        python("before", before, {"data": 7}),
        *loop(python("call", service), max_failed_records=1),
        python("after", after.append, {"data": "{{length(stages.each.output)}}"}),
    ]
    run({"stages": stages}, tmp_path, ITEMS)
    service.mend()
    redrive({"stages": stages}, tmp_path)
    assert (before.calls, after) == ([7], [5, 6])


@pytest.mark.usefixtures("small_sizes")
@pytest.mark.parametrize("per_task", ["auto", 3])
def test_a_later_loop_knows_its_items_by_their_content(per_task, tmp_path):
    first, sent = Service(0, 3, 17), []

    def send(item, key):
        sent.append((item, key))
        return [item, key]

    args = {"args": {"item": "{{record.value}}", "key": "{{record.key}}"}}
    stages = [
        *loop(python("call", first), transform("twins", "@ % 10"), id="first", break_on_error=False),
        *loop(python("send", send, args), items="{{stages.first.output}}", items_per_task=per_task),
    ]
    run({"stages": stages}, tmp_path, {"items": list(range(30))})
    for refused, new in [({17}, [0, 3]), (set(), [7])]:
        first.refuses, count = refused, len(sent)
        result = redrive({"stages": stages}, tmp_path)
        assert sorted(item for item, _ in sent[count:]) == new
    assert [item for item, _ in result] == [n % 10 for n in range(30)]
    assert sorted(map(tuple, result)) == sorted(sent)
    assert len({key for _, key in sent}) == 30


def test_items_that_vanish_and_come_back_are_still_known(tmp_path):
    service = Service()
    run(calling(service, items=["a", "b"]), tmp_path)
    for items in (["b"], ["c", "b"], [], ["a", "a", "b", "c"]):
        assert redrive(calling(service, items=items), tmp_path) == items
    assert service.calls == ["a", "b", "c", "a"]


@pytest.mark.parametrize("items", [NUMBERS, [*NUMBERS, 6]])
def test_results_that_were_not_kept_are_not_made_up(items, tmp_path):
    run(calling(Service(), collect_results=False), tmp_path, ITEMS)
    with pytest.raises(BatchError, match="collect_results was false"):
        redrive(calling(Service(), items=items), tmp_path)


def test_a_key_is_the_same_over_retry_resume_and_redrive_and_new_in_a_new_run(tmp_path):
    keys, mishaps = [], [OSError, Interrupted, OSError, OSError]

    def call(item, key):
        keys.append(key)
        if item == "b" and mishaps:
            raise mishaps.pop(0)

    args = {"args": {"item": "{{record.value}}", "key": "{{record.key}}"}}
    pipeline = {"stages": loop(python("call", call, args, retry={"attempts": 2, "delay": 0}), items=["b", "a"])}
    with pytest.raises(Interrupted):
        run(pipeline, tmp_path)
    fail(pipeline, tmp_path, None, run_id=RUN_ID)
    pipeline["stages"][0]["config"]["items"] = ["a", "b"]
    redrive(pipeline, tmp_path)
    assert keys[:4] + keys[5:] == [keys[0]] * 5
    run(pipeline, tmp_path)
    assert len(set(keys)) == 4


def test_variables_go_on_where_a_failed_loop_stopped(tmp_path):
    service = Service(3)
    pipeline = {"stages": loop(ADD, python("call", service), variables={"total": 0}, items_per_task=2)}
    fail(pipeline, tmp_path)
    assert report(tmp_path)["variables"] == {"total": 3}
    service.mend()
    redrive(pipeline, tmp_path)
    assert (report(tmp_path)["variables"], service.calls) == ({"total": 15}, [3, 4, 5])


@pytest.mark.parametrize("fails_in", ["bulk", "after"])
def test_variables_set_ahead_of_a_bulk_stage_count_each_record_once(fails_in, tmp_path):
    services = {"bulk": Service(), "after": Service(), fails_in: Service(2)}
    count = stage("count", "variable_set", {"name": "count", "value": "{{context.count + 1}}"})
    stages = loop(
        ADD,
        stage("skip", "filter", {"condition": "item != 3"}),
        python("bulk", lambda group: list(map(services["bulk"], group)), bulk={"size": 5, "isolate": True}),
        python("after", services["after"]),
        count,
        stage("show", "json_transform", {"data": "{{context.total}}"}),
        variables={"total": 0, "count": 0},
    )
    fail({"stages": stages}, tmp_path)
    found = report(tmp_path)
    assert (found["variables"], found["stats"]) == ({"total": 1, "count": 2}, stats(2, 1, unprocessed=3))
    services[fails_in].mend()
    assert redrive({"stages": stages}, tmp_path) == [0, 1, 3, 10, 15]
    assert report(tmp_path)["variables"] == {"total": 15, "count": 5}


def test_a_green_loop_that_sets_variables_cannot_be_redriven(tmp_path):
    pipeline = {"stages": loop(python("call", Service(1)), ADD, variables={"total": 0}, max_failed_records=1)}
    run(pipeline, tmp_path, ITEMS)
    with pytest.raises(BatchError, match="sets variables"):
        redrive(pipeline, tmp_path)
    assert stored_run(tmp_path).end().succeeded


def test_a_renamed_loop_with_effects_is_refused_and_a_renamed_stage_in_it_is_not(tmp_path):
    fail(calling(service := Service(4)), tmp_path)
    service.mend()
    with pytest.raises(BatchError, match="Give it its id back"):
        redrive(calling(service, id="other"), tmp_path)
    assert redrive({"stages": loop(python("renamed", service))}, tmp_path) == NUMBERS
    assert service.calls == [4, 5]


def test_an_edit_waits_for_a_redrive(tmp_path):
    tasks = Tasks({"stages": loop(transform("t", "@ + 1"))}, tmp_path, {"items": [1]})
    tasks.edit(edited := {"stages": loop(transform("t", "@ + 2"))})
    assert run(edited, tmp_path, run_id=RUN_ID) == [2]
    assert redrive(edited, tmp_path) == [3]


def test_a_redrive_that_died_as_it_began_is_resumed_with_the_edited_file(tmp_path):
    tasks = Tasks({"stages": loop(transform("t", "@ + 1"))}, tmp_path, {"items": [1]})
    tasks.whole()
    tasks.edit(edited := {"stages": loop(transform("t", "@ + 2"))})
    tasks.clear()
    assert run(edited, tmp_path, run_id=RUN_ID) == [3]


def test_a_stage_that_the_run_did_not_pin_says_so(tmp_path):
    tasks = Tasks(calling(Service()), tmp_path, ITEMS)
    tasks.edit(calling(Service(), id="other"))
    with pytest.raises(BatchError, match=r"was not in test\.pipeline\.json"):
        tasks.split("other")


def test_a_redrive_keeps_the_start_time(tmp_path):
    pipeline = {**calling(Service()), "result": "{{run.started_at}}"}
    assert run(pipeline, tmp_path, ITEMS) == redrive(pipeline, tmp_path)


def test_a_slow_record_does_not_keep_others_from_being_committed(tmp_path, checkpoint_every):
    checkpoint_every(0.0005)
    calls, others_done, dead = [], threading.Event(), threading.Event()

    def call(n):
        calls.append(n)
        time.sleep(0.001)
        if n == 39:
            others_done.set()
        if n == 0 and not dead.is_set():
            assert others_done.wait(30)
            dead.set()
            raise Killed
        return n

    def before(number, key):
        if dead.is_set():
            raise Killed

    pipeline = calling(call, items=list(range(40)), parallel=True, max_parallel=2)
    with pytest.raises(Killed):
        run(pipeline, tmp_path, store=WatchedStore(tmp_path, before))
    calls.clear()
    assert run(pipeline, tmp_path, run_id=RUN_ID) == list(range(40))
    assert sorted(calls) in ([0], [0, 39])


def test_a_store_that_is_slower_than_the_checkpoints_still_leaves_time_for_records(tmp_path, checkpoint_every):
    checkpoint_every(0.002)

    def before(number, key):
        assert number < 500
        time.sleep(0.003 if "/commits/" in key else 0)

    pipeline = calling(lambda n: time.sleep(0.003) or n)
    assert run(pipeline, tmp_path, ITEMS, store=WatchedStore(tmp_path, before)) == NUMBERS


def test_a_signal_commits_what_is_done(tmp_path):
    calls = []

    def call(n):
        calls.append(n)
        if calls == [0, 1, 2, 3]:
            raise Interrupted
        return n

    with pytest.raises(Interrupted):
        run(calling(call), tmp_path, ITEMS)
    assert run(calling(call), tmp_path, run_id=RUN_ID) == NUMBERS
    assert calls == [0, 1, 2, 3, 3, 4, 5]


@pytest.mark.parametrize("mishap", [Interrupted, OSError])
def test_records_whose_hook_was_cut_off_are_not_committed(mishap, tmp_path):
    written, mishaps = [], [mishap]

    class Buffering:
        def prepare(self):
            self.buffer = []

        def process(self, n):
            self.buffer.append(n)

        def on_batch_pause(self):
            batch, self.buffer = self.buffer, []
            if 3 in batch and mishaps:
                raise mishaps.pop()
            written.extend(batch)

        on_batch_end = on_batch_pause

    with pytest.raises((Interrupted, BatchError)):
        run(calling(Buffering, block_size=2), tmp_path, ITEMS)
    run(calling(Buffering, block_size=2), tmp_path, run_id=RUN_ID)
    assert written == NUMBERS


class TestSources:
    @staticmethod
    def pipeline(service):
        read = stage("read", "read_file", {"path": "a.jsonl", "max_failed_records": 1})
        return {"stages": [read, *loop(python("call", service), items="{{stages.read.output}}")]}

    @pytest.mark.usefixtures("small_sizes")
    def test_a_file_that_changes_while_it_is_read_fails_the_task(self, tmp_path):
        tasks = Tasks(self.pipeline(Service()), tmp_path, files={"a.jsonl": "1000\n" * 100})
        assert len(tasks.split("read").ranges) == 2
        tasks.range(0, "read")
        (tmp_path / "a.jsonl").write_text("2000\n" * 101)
        with pytest.raises(BatchError, match=r"a\.jsonl.* changed"):
            tasks.range(1, "read")
        tasks.clear()
        tasks.range(1, "read")
        tasks.collect("read")
        assert report(tmp_path, "read")["output"] == [2000] * 101

    def test_a_redrive_reads_a_mended_file_and_runs_only_what_is_new(self, tmp_path):
        pipeline = self.pipeline(service := Service())
        assert run(pipeline, tmp_path, files={"a.jsonl": "1\n{oops\n3\n"}) == [1, 3]
        assert redrive(pipeline, tmp_path, files={"a.jsonl": "1\n2\n3\n"}) == [1, 2, 3]
        assert service.calls == [1, 3, 2]

    @pytest.mark.usefixtures("small_sizes")
    def test_a_retry_reads_on_from_the_checkpoint(self, tmp_path, monkeypatch):
        read, mishaps = ReadFile.read, [ConnectionError, None, None, ConnectionError, None]

        def flaky(*arguments):
            for chunk in read(*arguments):
                if mishaps and (mishap := mishaps.pop()):
                    raise mishap
                yield chunk

        for name in ("read", "read_batches"):
            monkeypatch.setattr(ReadFile, name, flaky)
        pipeline = {"stages": [stage("read", "read_file", {"path": "a.jsonl"}, retry={"delay": 0})]}
        assert run(pipeline, tmp_path, files={"a.jsonl": "".join(f"{n}\n" for n in range(200))}) == list(range(200))
        assert mishaps == []

    def test_a_file_that_was_read_may_be_moved_away(self, tmp_path):
        fail(pipeline := self.pipeline(service := Service(3)), tmp_path, None, files={"a.jsonl": "1\n{oops\n3\n"})
        (tmp_path / "a.jsonl").unlink()
        service.mend()
        assert redrive(pipeline, tmp_path) == [1, 3]


CLEARS = {
    "the loop": lambda tasks: tasks.whole(),
    "a failed range": lambda tasks: (tasks.range(1), tasks.collect()),
    "a green range": lambda tasks: (tasks.range(0), tasks.collect()),
    "the last range": lambda tasks: (tasks.range(2), tasks.collect()),
    "collect": lambda tasks: tasks.collect(),
    "the split": lambda tasks: (tasks.split(), tasks.collect()),
}


@pytest.mark.parametrize("rerun", CLEARS.values(), ids=CLEARS)
class TestClears:
    @pytest.mark.parametrize("limit", [0, 2])
    @pytest.mark.parametrize("parallel", [False, True])
    @pytest.mark.parametrize("items", [NUMBERS, [9, *NUMBERS]], ids=["same items", "edited items"])
    def test_with_effects(self, rerun, limit, parallel, items, tmp_path):
        service = Service(2, 5)
        config = {"items_per_task": 2, "max_failed_records": limit, "parallel": parallel}
        tasks = Tasks(calling(service, items=NUMBERS, **config), tmp_path)
        assert bool(tasks.whole().error) == (limit == 0)
        succeeded = set(service.calls) - service.refuses
        service.mend()
        tasks.edit(calling(service, items=items, **config))
        tasks.clear()
        rerun(tasks)
        assert tasks.finish() == items
        assert sorted(service.calls) == sorted(set(items) - succeeded)

    def test_without_effects_after_an_edit(self, rerun, tmp_path):
        tasks = Tasks({"stages": loop(transform("t", "`12` / (@ - 2)"), items_per_task=2)}, tmp_path, ITEMS)
        assert tasks.whole().error
        tasks.edit({"stages": loop(transform("t", "@ * 2"), items_per_task=2)})
        tasks.clear()
        rerun(tasks)
        assert tasks.finish() == [0, 2, 4, 6, 8, 10]

    def test_variables_count_each_record_once(self, rerun, tmp_path):
        service = Service(1, 4)
        stages = loop(python("call", service), ADD, variables={"total": 0}, items_per_task=2, max_failed_records=1)
        tasks = Tasks({"stages": stages}, tmp_path, ITEMS)
        assert tasks.whole().error
        service.mend()
        tasks.clear()
        rerun(tasks)
        assert report(tmp_path)["variables"] == {"total": 15}

    def test_failures_that_variables_have_passed_stay_failures(self, rerun, tmp_path):
        service = Service(2)
        stages = loop(python("call", service), ADD, variables={"total": 0}, items_per_task=2, max_failed_records=1)
        tasks = Tasks({"stages": stages}, tmp_path, ITEMS)
        tasks.whole()
        service.mend()
        tasks.clear()
        rerun(tasks)
        assert (service.calls, report(tmp_path)["variables"]) == ([], {"total": 13})


def test_a_cleared_single_stage_runs_again(tmp_path):
    tasks = Tasks({"stages": [python("once", service := Service(), {"data": 1})]}, tmp_path)
    tasks.single("once")
    tasks.clear()
    tasks.single("once")
    assert service.calls == [1, 1]


def test_a_retry_does_not_run_failed_records_again(tmp_path):
    tasks = Tasks(calling(service := Service(1), items_per_task=6), tmp_path, ITEMS)
    tasks.split()
    assert tasks.range(0).error
    assert tasks.range(0).error
    assert service.calls == [0, 1]


def test_a_sequential_range_waits_for_its_turn(tmp_path):
    tasks = Tasks(calling(service := Service(), items_per_task=2), tmp_path, ITEMS)
    tasks.split()
    assert tasks.range(2).stopped
    tasks.collect()
    assert service.calls == NUMBERS


def test_many_items_stay_within_the_map_limit(tmp_path):
    plan = Tasks(calling(Service(), items_per_task=1), tmp_path, {"items": list(range(5000))}).split()
    assert (len(plan.ranges), plan.ranges[-1].stop) == (1000, 5000)


def test_a_few_items_get_a_task_each_with_a_label(tmp_path):
    items = {"items": [{"name": "a\nb"}, {}]}
    plan = Tasks(calling(Service(), label="{{context.item.name}}"), tmp_path, items).split()
    assert [each.label for each in plan.ranges] == ["ab", "1"]


def test_invalid_input_does_not_drop_a_run(tmp_path):
    run(pipeline := {**calling(Service()), "input": {"properties": {"items": {"type": "array"}}}}, tmp_path, ITEMS)
    with pytest.raises(InvalidInputError):
        open_run(stored_run(tmp_path).store, lay_out(pipeline, tmp_path), RUN_ID, {"items": 1}, restart=True)
    assert report(tmp_path)["output"] == NUMBERS
