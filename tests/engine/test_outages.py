"""A service that is down pauses the loop, and a record that keeps failing fails alone."""

import asyncio
import threading
import time

import pytest

from airflow_batch import BatchFailedError, BatchProcessor
from airflow_batch.engine.state.plans import latest_plan
from airflow_batch.engine.state.progress import read_progress
from airflow_batch.errors import BatchError, ServiceError
from tests.engine.rig import Service, stats
from tests.support.http_server import HttpServer, reply
from tests.support.running import loop, python, redrive, report, run, stage, stored_run

NUMBERS = list(range(40))
ITEMS = {"items": NUMBERS}
REPEATS = {"retry": {"attempts": 2, "delay": 0}}


@pytest.fixture(autouse=True)
def _short_pauses(limits):
    limits(first_probe_seconds=0.002, longest_probe_seconds=0.01, outage_poll_seconds=0.002)


class Flaky:
    """Goes down once it has answered `after` calls, and is back after `calls` more have failed."""

    def __init__(self, after=10, calls=60, poison=(), error=ConnectionError):
        self.after, self.calls, self.poison, self.error = after, calls, set(poison), error
        self.answered, self.failed, self._lock = [], [], threading.Lock()

    def __call__(self, value):
        with self._lock:
            if len(self.answered) >= self.after and self.calls > 0:
                self.calls -= 1
            elif isinstance(value, list) or value not in self.poison:
                self.answered.append(value)
                return value
            self.failed.append(value)
            raise self.error("down")


def as_async(service):
    async def call(value):
        await asyncio.sleep(0)
        return service(value)

    return call


@pytest.mark.parametrize("form", [lambda service: service, as_async], ids=["sync", "async"])
@pytest.mark.parametrize("keys", [REPEATS, {"effects": False}], ids=["retry", "no effects"])
@pytest.mark.parametrize("config", [{}, {"parallel": True, "max_parallel": 4}, {"block_size": 3}], ids=str)
def test_an_outage_fails_no_record_of_calls_that_may_be_repeated(form, keys, config, tmp_path, caplog):
    caplog.set_level("INFO")
    service, before, after = Flaky(), Service(), Service()
    stages = loop(python("before", before), python("call", form(service), **keys), python("after", after), **config)
    assert run({"stages": stages}, tmp_path, ITEMS) == NUMBERS
    order = sorted if config.get("parallel") else list
    assert order(before.calls) == order(service.answered) == order(after.calls) == NUMBERS
    assert "seems to be down" in caplog.text
    assert "is back" in caplog.text


@pytest.mark.parametrize("calls", range(1, 30, 3))
def test_a_tolerant_sequential_loop_keeps_its_order_wherever_an_outage_ends(calls, tmp_path):
    service, after = Flaky(calls=calls), Service()
    stages = loop(python("call", service, **REPEATS), python("after", after), break_on_error=False)
    result = run({"stages": stages}, tmp_path, ITEMS)
    assert result == service.answered == after.calls == sorted(result)
    assert sorted(result + [each["item"] for each in report(tmp_path)["failures"]]) == NUMBERS


@pytest.mark.parametrize("slow", [13, 14])
def test_a_record_that_is_slow_to_reach_the_paused_stage_is_not_overtaken(slow, tmp_path):
    def before(value):
        time.sleep(0.2 if value == slow else 0)  # Many probes fail in this time.
        return value

    service = Flaky(calls=20)
    stages = loop(python("before", before, effects=False), python("call", service, **REPEATS), break_on_error=False)
    assert run({"stages": stages}, tmp_path, ITEMS) == service.answered == sorted(service.answered)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("poison", [{0}, {7}, {39}, {38, 39}, {5, 6, 7, 8, 9, 10}], ids=str)
@pytest.mark.parametrize("keys", [REPEATS, {"effects": False}, {}], ids=["retry", "no effects", "effects"])
def test_a_record_that_keeps_failing_while_others_succeed_fails_alone(parallel, poison, keys, tmp_path):
    service, rejects = Flaky(calls=0, poison=poison), Service()
    stages = loop(
        python("call", service, **keys),
        python("reject", rejects, accept="only_failures"),
        break_on_error=False,
        parallel=parallel,
        max_parallel=3,
    )
    assert run({"stages": stages}, tmp_path, ITEMS) == [n for n in NUMBERS if n not in poison]
    assert {each["item"] for each in report(tmp_path)["failures"]} == set(rejects.calls) == poison


def test_a_loop_that_tolerates_nothing_stops_at_the_record_that_fails(tmp_path):
    after = Service()
    stages = loop(python("call", Flaky(calls=0, poison=[7]), effects=False), python("after", after))
    with pytest.raises(BatchError, match="max_failed_records"):
        run({"stages": stages}, tmp_path, ITEMS)
    assert (report(tmp_path)["stats"], after.calls) == (stats(7, 1, unprocessed=32), NUMBERS[:7])


def test_a_record_that_no_other_may_overtake_fails_after_a_while(tmp_path, limits):
    limits(lone_record_seconds=0.05)
    service = Flaky(calls=0, poison=[7])
    with pytest.raises(BatchError, match="max_failed_records"):
        run({"stages": loop(python("call", service, **REPEATS))}, tmp_path, ITEMS)
    assert (service.answered, set(service.failed)) == (NUMBERS[:7], {7})


def test_a_call_that_may_have_arrived_costs_one_record_for_each_probe(tmp_path):
    service = Flaky(calls=8)
    run({"stages": loop(python("call", service), break_on_error=False)}, tmp_path, ITEMS)
    assert service.failed == list(range(10, 18))
    assert report(tmp_path)["stats"] == stats(32, 8)


@pytest.mark.parametrize("parallel", [False, True])
def test_after_the_timeout_the_records_are_unprocessed_and_a_redrive_runs_them(parallel, tmp_path):
    service = Flaky(calls=10**9)
    config = {"outage_timeout": "100ms", "break_on_error": False, "parallel": parallel}
    with pytest.raises(BatchError, match=r"stayed down for 0\.1 s"):
        run(pipeline := {"stages": loop(python("call", service, **REPEATS), **config)}, tmp_path, ITEMS)
    assert report(tmp_path)["failures"] == []
    service.calls = 0
    assert redrive(pipeline, tmp_path) == sorted(service.answered) == NUMBERS


def test_a_service_that_has_never_answered_gets_less_time(tmp_path, limits):
    limits(first_contact_seconds=0.05)
    with pytest.raises(BatchError, match="has not answered in this run"):
        run({"stages": loop(python("call", Flaky(0, 10**9), **REPEATS))}, tmp_path, ITEMS)


def test_a_timeout_of_0_never_pauses(tmp_path):
    stages = loop(python("call", Flaky(calls=20), effects=False), break_on_error=False, outage_timeout=0)
    run({"stages": stages}, tmp_path, ITEMS)
    assert report(tmp_path)["stats"] == stats(20, 20)


class UnreachableError(ServiceError, ConnectionError):
    repeatable = unreachable = True


@pytest.mark.parametrize("parallel", [False, True])
def test_bulk_groups_wait_out_an_outage(parallel, tmp_path):
    service = Flaky(after=2, calls=20, error=UnreachableError)
    stages = loop(python("call", service, bulk={"size": 5, "isolate": True}), parallel=parallel, max_parallel=3)
    assert run({"stages": stages}, tmp_path, ITEMS) == NUMBERS
    assert sorted(service.answered) == [NUMBERS[start : start + 5] for start in range(0, 40, 5)]


def test_a_nested_loop_waits_out_an_outage(tmp_path):
    service = Flaky(after=5)
    inner = loop(python("call", service, **REPEATS), id="inner", items="{{context.row}}", index_variable="place")
    outer = stage("each", "foreach", {"items": "{{input.items}}", "loop_stages": ["inner"], "item_variable": "row"})
    rows = [[n, n + 1] for n in range(0, 40, 2)]
    assert run({"stages": [outer, *inner]}, tmp_path, {"items": rows}) == rows
    assert service.answered == NUMBERS


def test_a_pause_shows_in_the_progress(tmp_path, limits):
    limits(progress_seconds=0.01)
    seen = []

    def call(n):
        if n >= 3 and not seen:
            stored = stored_run(tmp_path)
            progress = read_progress(stored.store, latest_plan(stored.store, stored.stage_folder("each")))[0]
            seen.extend([(progress.pause, progress.current_stage)] if progress.pause else [])
            raise ConnectionError("refused")
        return n

    run({"stages": loop(python("call", call, **REPEATS))}, tmp_path, ITEMS)
    assert seen[0][0].endswith("the service of 'call' is down: refused")
    assert seen[0][1] == "call"


def test_batch_processor_keeps_what_was_done_before_an_outage():
    processor = BatchProcessor().register(NUMBERS, Flaky(calls=10**9), outage_timeout="50ms", **REPEATS)
    with pytest.raises(BatchFailedError, match="stayed down") as caught:
        processor.process()
    assert (caught.value.result.successes, caught.value.result.failures) == (NUMBERS[:10], [])


@pytest.mark.parametrize(
    ("method", "headers"), [("GET", {}), ("PUT", {}), ("POST", {"Idempotency-Key": "{{record.key}}"})]
)
def test_idempotent_requests_ride_out_a_gateway_that_is_down(method, headers, tmp_path, monkeypatch):
    monkeypatch.setattr("airflow_batch.services.http.errors.HttpError.first_delay", 0)
    with HttpServer() as server:
        server.script("/", *[{}] * 10, *[reply(502)] * 60, {})
        call = stage("call", "http_request", {"url": f"{server.url}/", "method": method, "headers": headers})
        run({"stages": loop(call, parallel=True, max_parallel=4)}, tmp_path, ITEMS)
    assert report(tmp_path)["stats"] == stats(40)


@pytest.mark.parametrize("has_connection", [False, True])
def test_a_service_that_an_earlier_run_has_reached_gets_the_whole_timeout(
    has_connection, tmp_path, monkeypatch, limits
):
    limits(first_contact_seconds=0)

    def call(server, path, run_id):
        monkeypatch.setenv("AIRFLOW_CONN_SHOP", server.connection())
        place = {"conn_id": "shop", "url": path} if has_connection else {"url": "{{input.base}}" + path}
        get = {"id": "get", "component": "http_request", "config": place, "retry": {"attempts": 1}}
        pipeline = {"stages": loop(get), "result": "{{stages.each.stats}}"}
        return run(pipeline, tmp_path, {"items": [1] * 5, "base": server.url}, run_id=run_id)["succeeded"]

    with HttpServer() as known, HttpServer() as unknown:
        for server in (known, unknown):
            server.script("/orders/1", *[502] * 8, 200)
        assert call(known, "/customers/{{record.value}}", "first") == 5
        assert call(known, "/orders/{{record.value}}", "second") == 5
        with pytest.raises(BatchError, match="has not answered in this run"):
            call(unknown, "/orders/{{record.value}}", "third")
