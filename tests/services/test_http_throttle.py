"""Push-back. The pace is tested on a simulated clock, so the figures are the same on every machine."""

import asyncio
import random
import time
from email.utils import formatdate
from itertools import count

import pytest

from airflow_batch.services.http import errors, throttle
from airflow_batch.services.http.messages import Request, Response
from airflow_batch.services.http.throttle import Throttle
from airflow_batch.services.http.urls import Url
from airflow_batch.services.http.waits import stated_wait
from tests.services.direct import default_retry, request, requests
from tests.support.http_server import reply
from tests.support.limits import FixedWindow, InFlight, SlidingWindow, TokenBucket, simulate

GET = Request("GET", Url.parse("http://api.test"), {}, 30)


async def unpaced(is_new):
    pass


class Server:
    """`admits(now, in_flight)` decides on each request, which then takes about `latency` seconds."""

    def __init__(self, admits, latency=0.02, retry_after=None):
        self.arrivals, self.refused, self.in_flight = [], 0, 0
        self._admits, self._latency, self._random = admits, latency, random.Random(0)
        self._headers = {"retry-after": str(retry_after)} if retry_after else {}

    async def exchange(self):
        await asyncio.sleep(0.002)
        self.arrivals.append(now := asyncio.get_running_loop().time())
        if not self._admits(now, self.in_flight):
            self.refused += 1
            return Response(GET, 429, "", self._headers)
        self.in_flight += 1
        await asyncio.sleep(self._latency * self._random.uniform(0.7, 1.3))
        self.in_flight -= 1
        return Response(GET, 200, "", {})


def serve(server, records, tasks=1, workers=16, pace=unpaced, stagger=0.15):
    """Returns the seconds that it took, and the records that failed. Each task starts a little after the last."""
    statuses = []

    async def task(number):
        await asyncio.sleep(stagger * number)
        gate, left = Throttle("api", pace), iter(range(records // tasks))

        async def worker():
            statuses.extend([(await gate.send(server.exchange)).status for _ in left])

        await asyncio.gather(*(worker() for _ in range(workers // tasks)))

    async def stage():
        await asyncio.gather(*map(task, range(tasks)))
        return asyncio.get_running_loop().time()

    return simulate(stage()), records - statuses.count(200)


LIMITS = {
    "a deep bucket": lambda: (TokenBucket(80, 80), 0.01, 16),
    "a shallow bucket": lambda: (TokenBucket(80, 8), 0.01, 16),
    "a bucket with slow calls": lambda: (TokenBucket(80, 8), 0.3, 64),
    "a fixed window": lambda: (FixedWindow(80), 0.01, 16),
    "a sliding window": lambda: (SlidingWindow(80), 0.02, 16),
    "a window of a minute": lambda: (FixedWindow(300, 60), 0.05, 16),
    "4 in flight": lambda: (InFlight(4, 0.05), 0.05, 16),
    "10 in flight": lambda: (InFlight(10, 0.1), 0.1, 64),
}


@pytest.mark.parametrize("tasks", [1, 2])
@pytest.mark.parametrize("retry_after", [None, 1])
@pytest.mark.parametrize("name", LIMITS)
def test_an_unstated_limit_is_found(name, retry_after, tasks):
    limit, latency, workers = LIMITS[name]()
    server = Server(limit.admits, latency, retry_after)
    seconds, failed = serve(server, 2000, tasks, workers)
    assert failed == 0
    assert 2000 / seconds >= 0.75 * limit.rate
    assert server.refused < 0.15 * len(server.arrivals)


@pytest.mark.parametrize("places", [1, 4])
def test_a_task_that_starts_late_is_not_shut_out(places):
    server = Server(InFlight(places, 2).admits, latency=2)
    assert serve(server, 400 * places, tasks=2, stagger=60)[1] == 0


def test_a_server_without_limits_is_never_waited_for():
    assert serve(Server(lambda *_: True, latency=0), 1600) == (pytest.approx(100 * 0.002), 0)


def test_stray_refusals_do_not_slow_the_stage():
    turns = count(1)
    seconds, failed = serve(Server(lambda *_: next(turns) % 10), 1600)
    assert (failed, seconds < 1.5 * serve(Server(lambda *_: True), 1600)[0]) == (0, True)


def test_the_stage_speeds_up_again_once_a_limit_is_lifted():
    limit = TokenBucket(20, 5)
    server = Server(lambda now, in_flight: now > 10 or limit.admits(now, in_flight))
    seconds, _ = serve(server, 4000)
    assert sum(moment > seconds - 1 for moment in server.arrivals) > 600


def test_a_long_wait_holds_up_every_request():
    server = Server(lambda now, _: not 1 < now < 1.01, retry_after=600)
    assert serve(server, 1000)[1] == 0
    assert [moment for moment in server.arrivals if 1.02 < moment < 601] == []


def test_a_repeated_request_takes_a_new_turn_under_the_rate_limit():
    turns, server = [], Server(TokenBucket(80, 8).admits)

    async def pace(is_new):
        turns.append(is_new)

    serve(server, 200, pace=pace)
    assert sum(turns) == server.refused > 0


@pytest.mark.parametrize(("retry_after", "least", "most"), [(None, 130, 140), (1, 130, 140), (1800, 3600, 3610)])
def test_push_back_that_does_not_end_is_given_up(retry_after, least, most):
    server = Server(lambda *_: False, retry_after=retry_after)
    seconds, failed = serve(server, 1)
    assert (failed, least <= seconds < most, len(server.arrivals) < 50) == (1, True, True)


def test_a_request_that_is_always_refused_fails_alone():
    async def stage():
        gate, good, bad = Throttle("api", unpaced), Server(lambda *_: True), Server(lambda *_: False)
        lone, statuses = asyncio.create_task(gate.send(bad.exchange)), set()
        while not lone.done():
            statuses.add((await gate.send(good.exchange)).status)
        return lone.result().status, statuses

    assert simulate(stage()) == (429, {200})


NOW = 1_800_000_000


@pytest.mark.parametrize(
    ("status", "headers", "wait"),
    [
        (403, {"retry-after": "60"}, 60),
        (403, {"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(NOW + 90)}, 89.5),
        (403, {"x-ratelimit-remaining": "4999", "x-ratelimit-reset": str(NOW + 90)}, None),
        (403, {"x-ratelimit-reset": str(NOW + 90)}, None),
        (429, {"x-ratelimit-reset": f"{NOW + 2}000", "date": formatdate(NOW)}, 1.5),
        (429, {"x-rate-limit-reset": str(NOW - 490), "date": formatdate(NOW - 500)}, 10),
        (429, {"ratelimit-remaining": "0", "ratelimit-reset": "7"}, 7),
        (429, {"x-ratelimit-reset": "soon"}, None),
    ],
)
def test_the_wait_that_a_server_states(monkeypatch, status, headers, wait):
    monkeypatch.setattr(time, "time", lambda: NOW + 0.5)
    assert stated_wait(status, headers) == wait


@pytest.mark.parametrize(
    ("method", "refusal"),
    [
        ("POST", reply(429)),
        ("POST", reply(403, {"Retry-After": "0"})),
        ("POST", reply(403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "1500000000"})),
        ("GET", reply(503, {"Retry-After": "0"})),
    ],
)
def test_push_back_does_not_reach_the_engine(server, method, refusal):
    server.script("/", refusal, refusal, "fine")
    assert request(url=server.url, method=method)["body"] == "fine"


@pytest.mark.parametrize("answer", [reply(503, {"Retry-After": "0"}), reply(403), reply(429, {"Retry-After": "86400"})])
def test_what_is_not_sent_again(server, answer):
    server.script("/", answer)
    [error] = requests([{"url": server.url, "method": "POST"}])
    assert (len(server.seen), default_retry(error, 1)) == (1, None)


def test_an_accepted_status_is_no_push_back(server):
    server.script("/", 429)
    assert (request(url=server.url, ok_statuses=[429])["status_code"], len(server.seen)) == (429, 1)


def test_endless_push_back_reaches_the_engine_as_an_outage(server, monkeypatch):
    monkeypatch.setattr(throttle, "FIRST_PATIENCE", 0)
    server.script("/", 429)
    [error] = requests([{"url": server.url, "method": "POST"}])
    assert (type(error), error.repeatable, default_retry(error, 1)) == (errors.HttpUnavailableError, True, None)


def test_a_wait_that_the_stages_timeout_would_cut_short_is_left_to_the_engine(server):
    server.script("/", reply(429, {"Retry-After": "600"}))
    [error] = requests([{"url": server.url, "method": "POST"}], timeout=0.1)
    assert 500 < default_retry(error, 1) <= 600
