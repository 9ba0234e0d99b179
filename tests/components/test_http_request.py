import asyncio
import json
import logging
from itertools import pairwise

import pytest
import zstandard
from aiohttp import web

from airflow_batch.components.base import Placement, Traits
from airflow_batch.components.builtin.http_request import HttpRequest
from airflow_batch.errors import BatchError
from airflow_batch.services.http import polling
from tests.support.http_server import HttpServer, OAuth, echo, reply
from tests.support.running import loop, run, stage

OUTCOME = {"output": "{{stages.each.output}}", "failures": "{{stages.each.failures}}"}
TOLERANT = {"max_failed_records": -1, "fail_if_all_fail": False}


@pytest.fixture
def server(monkeypatch):
    with HttpServer() as server:
        monkeypatch.setenv("AIRFLOW_CONN_API", server.connection())
        yield server


def call(url, config=None, **keys):
    return stage("call", "http_request", {"conn_id": "api", "url": url, **(config or {})}, **keys)


def each(folder, items, *stages, workers=1, **config):
    return run({"stages": loop(*stages, **config), "result": OUTCOME}, folder, {"items": items}, workers=workers)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "or a conn_id"),
        ({"url": "example.test/users"}, "or a conn_id"),
        ({"url": "ftp://example.test"}, "must start with http"),
        ({"url": "https://me:hush@example.test"}, "belongs in a connection"),
        ({"url": "{{input.base}}/users"}, ""),
        ({"url": "https://{{input.tenant}}.example.test"}, ""),
        ({"conn_id": "api"}, ""),
    ],
)
def test_problems(config, message):
    assert [message in text for _, text in HttpRequest.problems(config, Placement())] == [True] * bool(message)


PAGINATE = {"items": "body", "next": "headers.link"}


@pytest.mark.parametrize(
    ("config", "field"),
    [
        ({"every": "1s"}, "every"),
        ({"save_to": "a", "paginate": PAGINATE}, "save_to"),
        ({"files": {"a": "b"}, "paginate": PAGINATE}, "files"),
        ({"paginate": PAGINATE | {"in": "body"}}, "paginate"),
        ({"save_to": "a", "until": "body.done"}, "until"),
        ({"save_to": "a", "until": "status_code == 200"}, None),
    ],
)
def test_fields_that_do_not_go_together(config, field):
    found = HttpRequest.problems({"conn_id": "api", **config}, Placement())
    assert [name for name, _ in found] == [field] * bool(field)


@pytest.mark.parametrize(
    ("config", "effects", "idempotent"),
    [({"save_to": "a"}, True, True), ({"save_to": "a", "body": 1}, True, False), ({"files": {"a": "b"}}, True, False)],
)
def test_the_traits_of_downloads_and_uploads(config, effects, idempotent):
    assert HttpRequest.traits(config) == Traits(effects, idempotent, waits=True)


def test_each_record_polls_downloads_and_uploads_a_file_of_its_own(server, tmp_path):
    for name in "ab":
        server.script(f"/files/{name}", 202, reply(text=f"all of {name}", headers={"x-state": name}))
    until = {"until": 'headers."X-State" == {{context.item}}', "every": "1ms"}
    get = call("/files/{{context.item}}", {"save_to": "got/{{context.item}}.txt", **until})
    put = call("/", {"files": {"file": "{{record.value.body.path}}"}}) | {"id": "put"}
    outcome = each(tmp_path, ["a", "b"], get, put, parallel=True)
    assert [(tmp_path / "got" / f"{name}.txt").read_text() for name in "ab"] == ["all of a", "all of b"]
    assert 'filename="b.txt"\r\nContent-Type: text/plain\r\n\r\nall of b' in outcome["output"][1]["body"]["body"]


def test_a_value_cannot_lead_a_file_out_of_its_folder(server, tmp_path):
    for config in ({"save_to": "got/{{context.item}}"}, {"files": {"file": ["got/{{context.item}}"]}}):
        outcome = each(tmp_path, ["../test.pipeline.json"], call("/", config), **TOLERANT)
        assert ([failure["type"] for failure in outcome["failures"]], server.seen) == (["PathError"], [])


def test_a_long_wait_outside_a_loop_is_taken_up_again(server, tmp_path, monkeypatch):
    monkeypatch.setattr(polling, "SHORT_WAIT", 0)
    server.script("/", {"done": False}, {"done": False}, {"done": True})
    stages = [call("/", {"until": "body.done", "every": "10ms"})]
    assert (run({"stages": stages}, tmp_path)["body"], len(server.seen)) == ({"done": True}, 3)
    with pytest.raises(BatchError, match=r"Gave up after waiting for 0\.05 s"):
        run({"stages": [call("/", {"until": "body.dome", "every": "10ms", "give_up_after": "50ms"})]}, tmp_path)


def test_no_record_fails_against_an_unstated_limit(server, tmp_path):
    async def limited(request):
        if server.in_flight > 4:
            return web.Response(status=429)
        await asyncio.sleep(0.005)
        return await request.json()

    server.routes["/"] = limited
    config = {"parallel": True, "items_per_task": 40}
    outcome = each(tmp_path, list(range(80)), call("/", {"body": "{{context.item}}"}), workers=2, **config)
    assert [output["body"] for output in outcome["output"]] == list(range(80))


def test_a_webhooks_path_is_in_no_log_and_no_stored_file(server, tmp_path, monkeypatch, caplog):
    token = "Zq81kd0PLm3xVb7T"
    monkeypatch.setenv("AIRFLOW_CONN_API", f"{server.url}/services/{token}")
    server.script(f"/services/{token}", 404, 429, echo)
    caplog.set_level(logging.DEBUG)
    outcome = each(tmp_path, [1, 2], call("", {"body": {}}), **TOLERANT)
    assert (len(outcome["output"]), len(outcome["failures"])) == (1, 1)
    assert token not in json.dumps(outcome) + caplog.text + _stored(tmp_path).decode("latin-1")


def test_the_example(server, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_SHOP_API", server.connection())
    server.script("/customers/C-17/orders", {"orders": [1], "next_cursor": "c"}, {"orders": [2]})
    assert run({"stages": HttpRequest.example["stages"]}, tmp_path, HttpRequest.example["input"]) == [1, 2]
    assert server.seen[1].target == "/customers/C-17/orders?status=open&cursor=c"


def test_values_in_the_url_stay_values(server, tmp_path):
    outcome = each(tmp_path, ["a/b?c#", 7, "..", None], call("/users/{{context.item}}/orders"), **TOLERANT)
    assert [seen.target for seen in server.seen] == ["/users/a%2Fb%3Fc%23/orders", "/users/7/orders"]
    assert [(failure["index"], failure["type"]) for failure in outcome["failures"]] == [
        (2, "HttpRequestError"),
        (3, "HttpRequestError"),
    ]


def test_many_pages_make_one_long_list(server, tmp_path):
    def page(request):
        number = int(request.query.get("page", 1))
        return {"page": number, "pages": 50, "items": [{"n": n} for n in range((number - 1) * 1000, number * 1000)]}

    server.routes["/all"] = page
    paginate = {"items": "body.items || `[]`", "next": "if(body.page < body.pages, {page: body.page + 1}, null)"}
    stages = [stage("call", "http_request", {"url": "{{input.base}}/all", "paginate": paginate})]
    result = ["{{length(stages.call.output)}}", "{{sum(stages.call.output[*].n)}}"]
    assert run({"stages": stages, "result": result}, tmp_path, {"base": server.url}) == [50_000, sum(range(50_000))]


def test_a_bulk_api_with_errors_for_single_records(server, tmp_path):
    async def store(request):
        return [{"id": n} if n != 3 else {"error": "taken"} for n in await request.json()]

    server.routes["/bulk"] = store
    bulk = {"size": 3, "results": "body", "error": "error"}
    outcome = each(tmp_path, [1, 2, 3, 4], call("/bulk", {"body": "{{records}}"}, bulk=bulk), **TOLERANT)
    assert outcome["output"] == [{"id": 1}, {"id": 2}, {"id": 4}]
    assert [seen.body for seen in server.seen] == [b"[1,2,3]", b"[4]"]


def test_an_outage_does_not_split_a_group(server, tmp_path):
    server.script("/bulk", 503)
    bulk = {"size": 8, "isolate": True}
    outcome = each(tmp_path, list(range(8)), call("/bulk", {"body": "{{records}}"}, bulk=bulk), **TOLERANT)
    assert (len(outcome["failures"]), len(server.seen)) == (8, 1)


def test_max_parallel_holds_over_several_tasks(server, tmp_path):
    config = {"parallel": True, "max_parallel": 5, "items_per_task": 15}
    outcome = each(tmp_path, list(range(60)), call("/?delay=0.03"), workers=2, **config)
    assert len(outcome["output"]) == 60
    assert 1 < server.most_in_flight <= 5


@pytest.mark.parametrize("logs_in", [False, True])
def test_rate_limit_holds_over_several_tasks(server, tmp_path, monkeypatch, logs_in):
    if logs_in:
        monkeypatch.setenv("AIRFLOW_CONN_API", OAuth(server, uses=4).connection)
    config = {"parallel": True, "items_per_task": 10}
    outcome = each(tmp_path, list(range(30)), call("/private", rate_limit="20/s"), workers=2, **config)
    assert len(outcome["output"]) == 30
    moments = [seen.at for seen in server.asked("/private")]
    # 21 requests span a second. A busy machine may deliver the first of them late.
    assert min(last - first for first, last in zip(moments, moments[20:], strict=False)) > 0.85


@pytest.mark.parametrize("keys", [{}, {"retry": {"attempts": 2, "delay": 0}}])
def test_retry_after_is_obeyed(server, tmp_path, keys):
    server.script("/", reply(429, {"Retry-After": "0.3"}), "fine")
    outcome = each(tmp_path, [1], call("/", {"body": 1}, **keys))
    [(refused, repeated)] = pairwise(server.seen)
    assert outcome["output"][0]["body"] == "fine"
    assert repeated.at - refused.at >= 0.3


def test_an_expired_token_is_refreshed(server, tmp_path, monkeypatch):
    oauth = OAuth(server, uses=25)
    monkeypatch.setenv("AIRFLOW_CONN_API", oauth.connection)
    outcome = each(tmp_path, list(range(90)), call("/private"), parallel=True, max_parallel=8, items_per_task=90)
    assert (len(outcome["output"]), len(oauth.issued)) == (90, 4)


@pytest.mark.parametrize(("config", "keys"), [({"timeout": "300ms"}, {}), ({}, {"timeout": "300ms"})])
def test_a_hung_call_times_out_alone(server, tmp_path, config, keys):
    outcome = each(tmp_path, [0, 600, 0], call("/?delay={{context.item}}", config, **keys), **TOLERANT)
    [failure] = outcome["failures"]
    assert (len(outcome["output"]), failure["index"], "Timeout" in failure["type"]) == (2, 1, True)


def test_no_secret_is_in_a_log_a_failure_or_a_stored_file(server, tmp_path, monkeypatch, caplog, capfd):
    oauth = OAuth(server, uses=5)
    connection = json.loads(oauth.connection)
    connection["extra"]["X-Api-Key"] = "the-key-of-the-api"
    monkeypatch.setenv("AIRFLOW_CONN_API", json.dumps(connection))
    server.routes["/refuse"] = lambda request: web.Response(status=400, text=f"{request.headers} {oauth.secret}")
    server.routes["/garble"] = lambda request: web.Response(text=f"{request.headers}", content_type="application/json")
    caplog.set_level(logging.DEBUG)
    show = stage("show", "logger", {"message": "{{record.value}}"})
    outcome = each(tmp_path, ["private", "refuse", "garble"] * 8, call("/{{context.item}}"), show, **TOLERANT)
    assert (len(outcome["output"]), len(outcome["failures"])) == (8, 16)

    stored = _stored(tmp_path)
    assert b"***" in stored
    everything = json.dumps(outcome) + caplog.text + "".join(capfd.readouterr()) + stored.decode("latin-1")
    assert [secret for secret in (oauth.secret, "the-key-of-the-api", *oauth.issued) if secret in everything] == []


def _stored(folder):
    return b"".join(_unpacked(path.read_bytes()) for path in folder.rglob("*") if path.is_file())


def _unpacked(content):
    if content.startswith(zstandard.FRAME_HEADER):
        return zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress(content)
    return content
