"""Retries, timeouts, and the limits on calls."""

import asyncio
import threading
import time

import pytest

from airflow_batch.engine.calls.pacing import Share
from airflow_batch.errors import BatchError
from tests.support.running import loop, python, report, run, stage


def as_async(function):
    async def call(value):
        return function(value)

    return call


@pytest.mark.parametrize("form", [lambda function: function, as_async], ids=["sync", "async"])
@pytest.mark.parametrize(("on", "calls"), [(None, "abbbccc"), (["OSError"], "abbbccc"), (["KeyError"], "abc")])
def test_each_record_is_retried_alone(form, on, calls, tmp_path):
    seen = []

    def flaky(item):
        seen.append(item)
        if item == "c" or (item == "b" and seen.count(item) < 3):
            raise ConnectionError("down")
        return item

    stages = loop(python("call", form(flaky), retry={"delay": 0, "on": on}), break_on_error=False)
    assert run({"stages": stages}, tmp_path, {"items": list("abc")}) == (["a", "b"] if len(calls) > 3 else ["a"])
    assert "".join(seen) == calls


def test_pauses_grow_by_the_backoff_outside_a_loop_too(tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", (pauses := []).append)
    monkeypatch.setattr("airflow_batch.retries.JITTER", 0)
    call = python("call", lambda: 1 / 0, retry={"attempts": 4, "delay": "2s", "backoff": 3})
    with pytest.raises(BatchError, match="ZeroDivisionError"):
        run({"stages": [call]}, tmp_path)
    assert pauses == [2, 6, 18]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_that_hangs_times_out_and_fails_alone(is_async, tmp_path):
    released = threading.Event()

    async def hang_async(n):
        return n or await asyncio.sleep(3600)

    call = python("call", hang_async if is_async else lambda n: n or released.wait(), timeout="400ms")
    result = run({"stages": loop(call, max_failed_records=1)}, tmp_path, {"items": [1, 0, 2]})
    released.set()
    assert result == [1, 2]
    assert [(each["index"], each["type"]) for each in report(tmp_path)["failures"]] == [(1, "TimeoutError")]


@pytest.mark.parametrize("is_async", [False, True])
def test_max_parallel_calls_are_in_flight_at_once(is_async, tmp_path):
    meeting = asyncio.Barrier(4) if is_async else threading.Barrier(4)

    async def meet_async(n):
        await meeting.wait()
        return n

    call = python("call", meet_async if is_async else lambda n: (meeting.wait(), n)[1], timeout=30)
    assert run({"stages": loop(call, parallel=True, max_parallel=4)}, tmp_path, {"items": [*range(20)]}) == [*range(20)]


def timed(n):
    started = time.time()
    time.sleep(0.01)
    return [started, time.time()]


@pytest.mark.parametrize("per_task", ["auto", 5])
def test_max_parallel_holds_over_all_tasks(per_task, tmp_path):
    stages = loop(python("call", timed), parallel=True, max_parallel=5, items_per_task=per_task)
    spans = run({"stages": stages}, tmp_path, {"items": [*range(60)]}, workers=3)
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) <= 5


@pytest.mark.parametrize(("parallel", "per_task"), [(True, "auto"), (True, 2), (False, 2)])
def test_a_rate_limit_holds_over_all_tasks(parallel, per_task, tmp_path):
    stages = loop(python("call", timed, rate_limit="50/s"), parallel=parallel, items_per_task=per_task)
    before = time.time()
    starts = sorted(start for start, _ in run({"stages": stages}, tmp_path, {"items": [*range(21)]}, workers=3))
    # A call may be late, so only how early it is can be checked. Two tasks may share a turn.
    assert all(start - before >= (number - 3) / 50 for number, start in enumerate(starts))


def test_retries_take_their_turn_under_the_rate_limit(tmp_path):
    moments = [time.time()]
    call = python("call", lambda n: moments.append(time.time()) or 1 / 0, rate_limit="20/s", retry={"delay": 0})
    with pytest.raises(BatchError):
        run({"stages": loop(call)}, tmp_path, {"items": [1]})
    assert len(moments) == 4
    assert moments[-1] - moments[0] >= 0.1


@pytest.mark.parametrize("limit", [1, 5, 16, 64])
def test_shares_add_up_to_no_more_than_the_limit(limit):
    for tasks in range(1, 20):
        for at_once in range(1, min(tasks, limit) + 1):
            shares = sorted(Share(number, tasks, at_once).of(limit) for number in range(tasks))
            assert limit - at_once < sum(shares[-at_once:]) <= limit


@pytest.mark.parametrize(("retry", "longest"), [({}, 300), ({"max_delay": "10s"}, 10), ({"delay": "1h"}, 3600)])
def test_pauses_are_capped_and_have_jitter(retry, longest, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", (pauses := []).append)
    with pytest.raises(BatchError, match="ZeroDivisionError"):
        run({"stages": [python("call", lambda: 1 / 0, retry={"attempts": 2000, **retry})]}, tmp_path)
    assert (len(pauses), max(pauses)) == (1999, longest)
    assert "delay" in retry or 1 < pauses[0] <= 1.25


def test_a_misspelt_name_of_the_user_s_own_error_is_pointed_out(tmp_path):
    class QuotaExceededError(Exception):
        pass

    def call():
        raise QuotaExceededError

    with pytest.raises(BatchError, match=r"retry\.on names 'QuotaExcededError'"):
        run({"stages": [python("call", call, retry={"on": ["QuotaExcededError"]})]}, tmp_path)


def test_the_timeout_ends_a_regular_expression(tmp_path):
    slow = stage("match", "json_transform", {"expression": "matches(@, '^(a|aa)+$')"}, timeout="100ms")
    assert run({"stages": loop(slow, max_failed_records=1)}, tmp_path, {"items": ["a" * 80 + "!", "aa"]}) == [True]
    assert "0.1 s" in report(tmp_path)["failures"][0]["message"]


def test_the_progress_names_the_record_and_the_stage_that_hang(tmp_path, limits, caplog):
    caplog.set_level("INFO")
    limits(progress_seconds=0.002)

    def hang(name):
        while name == "b" and "at record 1: \"b\", in stage 'hang'" not in caplog.text:
            time.sleep(0.005)

    assert (
        run({"stages": loop(python("first", str), python("hang", hang))}, tmp_path, {"items": ["a", "b"]}) == [None] * 2
    )
