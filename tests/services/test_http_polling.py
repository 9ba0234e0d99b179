import pytest

from airflow_batch.components.base import StageState
from airflow_batch.errors import NotReadyError
from airflow_batch.services.http import errors
from airflow_batch.store import open_store
from tests.services.direct import request, requests
from tests.support.http_server import reply

PENDING, DONE = {"state": "running"}, {"state": "done", "items": [1]}


@pytest.fixture
def poll(server):
    return {"url": server.url, "until": "body.state == 'done'", "every": "1ms"}


def test_a_request_is_repeated_through_an_outage_until_the_condition_holds(server, poll):
    server.script("/", PENDING, reply(502, {"Retry-After": "0"}), PENDING, DONE)
    assert (request(**poll)["body"], len(server.seen)) == (DONE, 4)


def test_giving_up_shows_the_last_answer_and_is_no_outage(server, poll):
    server.script("/", PENDING)
    with pytest.raises(errors.HttpNotReadyError, match=r'Gave up after waiting for 0.05 s.*"running"') as caught:
        request(**poll, give_up_after="50ms")
    assert not isinstance(caught.value, ConnectionError | TimeoutError)


def test_an_error_ends_the_wait(server, poll):
    server.script("/", PENDING, 404)
    with pytest.raises(errors.HttpStatusError, match="404"):
        request(**poll)


def test_pages_start_once_the_condition_holds(server, poll):
    server.script("/", PENDING, DONE | {"next": "?p=2"}, {"items": [2]})
    assert request(**poll, paginate={"items": "body.items", "next": "body.next"}) == [1, 2]


def test_outside_a_loop_only_a_short_wait_keeps_the_worker(server, poll, tmp_path):
    state = StageState(open_store(str(tmp_path), create=True), "stage")
    server.script("/", PENDING, DONE, PENDING, PENDING, DONE)
    [short], [long], [resumed], [last] = (
        requests([poll | {"every": every}], state=state) for every in ("1ms", "1m", "1ms", "1ms")
    )
    assert (type(long), long.patience, long.interval) == (NotReadyError, 3600, 60)
    assert type(resumed) is NotReadyError
    assert short["body"] == last["body"] == DONE
