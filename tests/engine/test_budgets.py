"""A stage's `budget`."""

import asyncio
import threading
from pathlib import Path

import pytest

from airflow_batch import BatchProcessor
from airflow_batch.engine.runners.processor import BatchFailedError
from airflow_batch.engine.status import stage_status
from airflow_batch.errors import BatchError, Interrupted
from airflow_batch.store.remote import RemoteStore
from tests.support.http_server import HttpServer, OAuth
from tests.support.running import RUN_ID, loop, python, redrive, report, run, stage, stored_run


def paid(folder: Path):
    """A handler that notes its calls in a file, so that several processes can; and a function that lists them."""

    def call(n):
        with (folder / "calls").open("a") as file:
            file.write(f"{n}\n")
        return {"n": n, "cost": 0.1}

    (folder / "calls").touch()
    return call, lambda: sorted(map(int, (folder / "calls").read_text().split()))


@pytest.mark.parametrize(
    ("config", "workers"),
    [({}, 1), ({"items_per_task": 7}, 1), ({"parallel": True}, 1), ({"parallel": True, "items_per_task": 10}, 3)],
)
def test_a_budget_is_used_to_its_last_call_and_a_raised_one_goes_on(config, workers, tmp_path):
    call, calls = paid(tmp_path)

    def pipeline(budget):
        return {"stages": loop(python("pay", call, budget=budget), **config), "result": "{{ stages.each.stats.spent }}"}

    with pytest.raises(BatchError, match=r"Loop 'each' failed\. Stage 'pay' has spent its budget: 17 of 17 calls"):
        run(pipeline(17), tmp_path, {"items": [*range(30)]}, workers=workers)
    stats = report(tmp_path)["stats"]
    assert (len(calls()), stats["succeeded"], stats["failed"], stats["unprocessed"]) == (17, 17, 0, 13)
    with pytest.raises(BatchError, match="17 of 17 calls"):
        redrive(pipeline(17), tmp_path, workers=workers)
    assert redrive(pipeline(30), tmp_path, workers=workers) == {"pay": 30}
    assert calls() == [*range(30)]
    assert str(stage_status(stored_run(tmp_path), "each").spending["pay"]) == "30 of 30 calls"


def test_costs_add_up_exactly_and_those_of_failed_expectations_count(tmp_path):
    call, calls = paid(tmp_path)
    keys = {"expect": "attempt.number > 1", "retry": {"delay": 0}, "budget": {"limit": 0.7, "cost": "output.cost"}}
    with pytest.raises(BatchError, match=r"0\.7 of 0\.7\."):
        run({"stages": loop(python("pay", call, **keys))}, tmp_path, {"items": [*range(9)]})
    stats = report(tmp_path)["stats"]
    assert (calls(), stats["spent"], stats["failed"]) == ([0, 0, 1, 1, 2, 2, 3], {"pay": 0.7}, 0)


@pytest.mark.parametrize("is_async", [False, True])
def test_calls_in_flight_finish_and_are_kept(is_async, tmp_path):
    calls, meeting = [], asyncio.Barrier(3) if is_async else threading.Barrier(3)

    def call(n):
        calls.append(n)
        if len(calls) <= 3:
            meeting.wait(30)
        return n

    async def call_async(n):
        calls.append(n)
        if len(calls) <= 3:
            await meeting.wait()
        return n

    def pipeline(budget):
        return {"stages": loop(python("pay", call_async if is_async else call, budget=budget), parallel=True)}

    with pytest.raises(BatchError, match="budget"):
        run(pipeline(3), tmp_path, {"items": [*range(20)]})
    assert report(tmp_path)["stats"]["succeeded"] == 3
    assert redrive(pipeline(20), tmp_path) == sorted(calls) == [*range(20)]


@pytest.mark.parametrize("cost", ["output.tokens", "-1", "output.n + 'x'"])
@pytest.mark.parametrize("records", [1, 5])
def test_a_cost_that_cannot_be_told_stops_the_loop_and_loses_no_answer(cost, records, tmp_path):
    call, calls = paid(tmp_path)

    def pipeline(cost):
        return {"stages": loop(python("pay", call, budget={"limit": 9, "cost": cost}), break_on_error=False)}

    with pytest.raises(BatchError, match="cannot keep to its budget"):
        run(pipeline(cost), tmp_path, {"items": [*range(records)]})
    assert calls() == [0]
    redrive(pipeline("output.cost"), tmp_path)
    assert calls() == [*range(records)]


def test_records_that_need_no_call_are_not_held_up_by_a_spent_budget(tmp_path):
    stages = loop(python("pay", abs, budget=2, when="record.value < 0"), items_per_task=1)
    assert run({"stages": stages}, tmp_path, {"items": [-1, -2, 3, 4]}) == [1, 2, 3, 4]


def test_the_parts_of_a_split_group_that_were_sent_are_kept(tmp_path):
    sent = []

    def send(group):
        assert 3 not in group
        sent.extend(group)

    def pipeline(budget):
        keys = {"bulk": {"size": 4, "isolate": True}, "budget": budget}
        return {"stages": loop(python("send", send, **keys), break_on_error=False)}

    with pytest.raises(BatchError, match="budget"):
        run(pipeline(2), tmp_path, {"items": [0, 1, 2, 3]})
    redrive(pipeline(9), tmp_path)
    assert sent == [0, 1, 2]


def test_a_nested_loop_has_one_budget_for_the_run(tmp_path):
    call, calls = paid(tmp_path)

    def pipeline(budget):
        names = {"item_variable": "n", "index_variable": "i"}
        inner = loop(python("pay", call, budget=budget), id="inner", items="{{ record.value }}", **names)
        return {"stages": [*loop(inner[0]), inner[1]], "result": "{{ stages.each.stats.spent.pay }}"}

    with pytest.raises(BatchError, match="3 of 3 calls"):
        run(pipeline(3), tmp_path, {"items": [[0, 1], [2, 3], [4]]})
    assert (redrive(pipeline(5), tmp_path), calls()) == (5, [*range(5)])


def test_polls_pages_and_repeated_requests_count_and_logins_do_not(tmp_path, monkeypatch):
    with HttpServer() as server:
        monkeypatch.setenv("AIRFLOW_CONN_API", OAuth(server).connection)
        pages = ({"rows": [1], "next": 2, "cost": 10}, {"rows": [2], "cost": 100})
        for budget, spent in ((4, 4), ({"limit": 500, "cost": "output.body.cost"}, 111)):
            server.script("/job", 429, {"cost": 1}, *pages)
            config = {"conn_id": "api", "url": "/job", "until": "body.rows", "every": 0.001}
            config["paginate"] = {"items": "body.rows", "next": "body.next && {page: body.next}"}
            stages = loop(stage("job", "http_request", config, budget=budget))
            assert run({"stages": stages}, tmp_path, {"items": [1]}) == [[1, 2]]
            assert report(tmp_path)["stats"]["spent"] == {"job": spent}


def test_endless_polling_ends_with_the_budget(tmp_path):
    with HttpServer() as server:
        poll = stage("poll", "http_request", {"url": server.url, "until": "body.never", "every": 0.001}, budget=5)
        with pytest.raises(BatchError, match="5 of 5 calls"):
            run({"stages": loop(poll)}, tmp_path, {"items": [1]})
        assert len(server.seen) == 5


def test_a_batch_in_memory_keeps_to_its_budget():
    with pytest.raises(BatchFailedError, match="budget") as failure:
        BatchProcessor().register([4, 5, 6], abs, budget={"limit": 9, "cost": "output"}).process()
    result = failure.value.result
    assert [each.status for each in result] == ["succeeded", "succeeded", "unprocessed"]
    assert result.stats["spent"] == {"handler": 9}


def test_a_call_that_a_signal_cuts_off_counts_as_much_as_the_earlier_ones(tmp_path):
    def call(n):
        if n == 2 and not is_resumed:
            raise Interrupted
        return 5

    pipeline, is_resumed = {"stages": loop(python("pay", call, budget={"limit": 99, "cost": "output"}))}, False
    with pytest.raises(Interrupted):
        run(pipeline, tmp_path, {"items": [0, 1, 2]}, run_id=RUN_ID)
    is_resumed = True
    run(pipeline, tmp_path, run_id=RUN_ID)
    assert report(tmp_path)["stats"]["spent"]["pay"] >= 20


@pytest.mark.parametrize("config", [{"parallel": True}, {"parallel": True, "ordered_by": "@ % 3"}, {}])
def test_a_loop_that_remembers_goes_on_from_run_to_run_with_a_new_budget(config, tmp_path):
    call, calls = paid(tmp_path)
    stages, given = loop(python("pay", call, budget=7), key="@", remember=True, **config), {"items": [*range(20)]}
    for day in ("monday", "tuesday"):
        with pytest.raises(BatchError, match="7 of 7 calls"):
            run({"stages": stages}, tmp_path, given, run_id=day)
    run({"stages": stages}, tmp_path, given, run_id="wednesday")
    assert calls() == [*range(20)]


def test_successes_after_a_record_that_the_budget_stopped_are_counted_and_kept(tmp_path):
    calls, have_passed = [], threading.Semaphore(0)

    def call(n):
        calls.append(n)
        if calls.count(0) == 1 and n == 0:
            assert have_passed.acquire(timeout=30) and have_passed.acquire(timeout=30)  # noqa: PT018
            raise ValueError("Ask again.")
        have_passed.release()
        return n

    def pipeline(budget):
        return {"stages": loop(python("pay", call, budget=budget, retry={"delay": 0}), parallel=True)}

    with pytest.raises(BatchError, match="budget"):
        run(pipeline(3), tmp_path, {"items": [0, 1, 2]})
    stats = report(tmp_path)["stats"]
    assert (stats["succeeded"], stats["unprocessed"]) == (2, 1)
    assert (redrive(pipeline(4), tmp_path), sorted(calls)) == ([0, 1, 2], [0, 0, 1, 2])


@pytest.mark.slow
def test_a_budget_and_a_shared_rate_hold_on_a_bucket(s3, tmp_path):
    call, calls = paid(tmp_path)
    pay = python("pay", call, budget=17, rate_limit={"rate": "200/s", "shared": "vendor"})
    pipeline, store = {"stages": loop(pay, parallel=True, items_per_task=10)}, RemoteStore(s3.url("work"), s3.conn_id)
    with pytest.raises(BatchError, match="17 of 17 calls"):
        run(pipeline, tmp_path, {"items": [*range(30)]}, workers=2, store=store)
    assert len(calls()) == 17
