import gzip
import json
import pickle
import shutil
import ssl
import subprocess
from decimal import Decimal

import pytest

from airflow_batch.components.base import Traits
from airflow_batch.connections import ConnectionSetupError
from airflow_batch.errors import LimitError
from airflow_batch.retries import RetryPolicy
from airflow_batch.services.http import errors, routes
from tests.services.direct import default_retry, request, requests
from tests.support.http_server import HttpServer, hang_up, reply

LATIN_XML = '<?xml version="1.0" encoding="ISO-8859-1"?>'


def failure(**config):
    [error] = requests([config])
    assert isinstance(error, errors.HttpError | LimitError)
    return error


def test_a_request_and_its_output(server):
    output = request(url=f"{server.url}/a?x=1", params={"y": "é&"}, headers={"X-N": 5, "X-No": None}, body={"a": [1]})
    assert output["status_code"] == 200
    assert output["headers"]["content-type"].startswith("application/json")
    sent = output["body"]
    assert (sent["method"], sent["query"], sent["body"]) == ("POST", {"x": "1", "y": "é&"}, '{"a":[1]}')
    assert (sent["headers"]["x-n"], sent["headers"]["content-type"]) == ("5", "application/json")
    assert "x-no" not in sent["headers"]


@pytest.mark.parametrize(
    ("kind", "body", "sent"),
    [
        (None, "text", '"text"'),
        (None, False, "false"),
        ("text/csv", "a,b", "a,b"),
        ("application/x-www-form-urlencoded", {"a": "b&c"}, "a=b%26c"),
        (
            "application/x-www-form-urlencoded",
            {"metadata": {"plan": "gold", "no": None}, "items": [{"id": 7, "tags": [True]}], "to": [1, 2]},
            "metadata%5Bplan%5D=gold&items%5B0%5D%5Bid%5D=7&items%5B0%5D%5Btags%5D%5B0%5D=true&to=1&to=2",
        ),
    ],
)
def test_request_bodies(server, kind, body, sent):
    assert request(url=server.url, method="put", headers={"Content-Type": kind}, body=body)["body"]["body"] == sent


@pytest.mark.parametrize(
    ("kind", "content", "body"),
    [
        ("application/problem+json", b'\xef\xbb\xbf{"n":123456789012345678901}', {"n": 123456789012345678901}),
        ("application/json; charset=latin-1", b'"\xe9"', "é"),
        ("application/json", b"", None),
        ("application/x-ndjson", b"1\n2\n", "1\n2\n"),
        ("text/plain", b"123", "123"),
        ("image/png", b"\x89PNG", "iVBORw=="),
        ("text/csv; charset=windows-1252", b"caf\xe9", "café"),
        ("text/csv", b"caf\xe9", "Y2Fm6Q=="),
        ("text/plain; charset=binary", b"a", "YQ=="),
        ("text/xml", f"{LATIN_XML}<a>é</a>".encode("latin-1"), f"{LATIN_XML}<a>é</a>"),
        ("application/atom+xml", "<a>é</a>".encode("utf-16"), "<a>é</a>"),
        ("application/pdf; charset=utf-8", b"%PDF\xe2", "JVBERuI="),
        ("application/pdf; charset=iso-8859-1", b"%PDF\xe2", "JVBERuI="),
        ("image/svg+xml", b"<svg/>", "<svg/>"),
        ("", b"\xff\xfe\x00", "//4A"),
        ("", b"fine", "fine"),
    ],
)
def test_response_bodies(server, kind, content, body):
    server.routes["/"] = reply(body=content, headers={"Content-Type": kind})
    assert request(url=server.url)["body"] == body


def test_long_decimals_keep_their_digits_both_ways(server):
    amount = Decimal("12345678901234567.8901")
    server.routes["/"] = reply(body=b"[%b]" % str(amount).encode(), content_type="application/json")
    assert request(url=server.url, body=[amount], params={"n": amount})["body"] == [amount]
    assert (server.seen[0].target, server.seen[0].body) == (f"/?n={amount}", f"[{amount}]".encode())


@pytest.mark.parametrize("content", [b'{"a": ', b"NaN", b'"\xff"', b"[" * 100_000])
def test_invalid_json_is_a_clear_error(server, content):
    server.routes["/"] = reply(body=content, content_type="application/json")
    with pytest.raises(errors.HttpResponseError, match="its body is not valid application/json"):
        request(url=server.url)


def test_limits_of_nesting_and_of_size_after_decompression(server):
    server.routes["/deep"] = reply(body=b"[" * 300 + b"]" * 300, content_type="application/json")
    server.routes["/large"] = reply(body=gzip.compress(bytes(33 << 20), 1), headers={"Content-Encoding": "gzip"})
    assert "nested more than 200" in str(failure(url=f"{server.url}/deep"))
    assert "larger than 32 MB" in str(failure(url=f"{server.url}/large"))


@pytest.mark.parametrize("headers", [{"X": "a\r\nY: b"}, {"X": "\0"}, {"X: y\r\nZ": "a"}, {"Content-Length": 0}])
def test_a_header_cannot_add_another(server, headers):
    assert isinstance(failure(url=server.url, headers=headers), errors.HttpRequestError)
    assert server.seen == []


def test_records_share_a_connection_but_no_cookies(server):
    server.routes["/"] = reply(headers={"Set-Cookie": "session=1"})
    requests([{"url": server.url.replace("127.0.0.1", "localhost")}] * 3)
    assert len({seen.client_port for seen in server.seen}) == 1
    assert [seen.headers.get("Cookie") for seen in server.seen] == [None] * 3


def test_a_status_error_quotes_the_body_but_not_the_query(server):
    server.routes["/x"] = reply(404, text="no such\n  user")
    assert str(failure(url=f"{server.url}/x?key=1")) == f"GET {server.url}/x answered 404 Not Found: no such user"
    assert request(url=f"{server.url}/x", ok_statuses=[404])["status_code"] == 404


@pytest.mark.parametrize(
    ("method", "answer", "is_outage", "delays"),
    [
        ("GET", 503, True, [1, 2, None]),
        ("PUT", 502, True, [1, 2, None]),
        ("POST", 503, True, [None] * 3),
        ("GET", 500, False, [None] * 3),
        ("GET", 400, False, [None] * 3),
        ("GET", hang_up, True, [1, 2, None]),
        ("POST", hang_up, True, [None] * 3),
    ],
)
def test_the_default_retry_policy(server, method, answer, is_outage, delays):
    server.script("/", answer)
    error = pickle.loads(pickle.dumps(failure(url=server.url, method=method)))
    assert isinstance(error, ConnectionError) == is_outage
    assert [default_retry(error, attempts) for attempts in (1, 2, 3)] == delays


@pytest.mark.parametrize(
    ("text", "wait", "delay"),
    [("7", 7, 7), ("Wed, 21 Oct 2015 07:28:09 GMT", 9, 9), ("soon", None, 1), ("-1", None, 1), ("86400", None, None)],
)
def test_retry_after(server, text, wait, delay):
    server.routes["/"] = reply(502, {"Retry-After": text, "Date": "Wed, 21 Oct 2015 07:28:00 GMT"})
    error = failure(url=server.url)
    assert (error.retry_after, default_retry(error, 1)) == (wait, delay)


@pytest.mark.parametrize("answer", [503, hang_up])
@pytest.mark.parametrize(("key", "repeatable"), [("abc", True), (None, False)])
def test_a_post_is_repeatable_with_an_idempotency_key(server, answer, key, repeatable):
    server.script("/", answer)
    error = failure(url=server.url, body=1, headers={"Idempotency-Key": key})
    assert (error.repeatable, error.unreachable) == (repeatable, False)


@pytest.mark.parametrize(
    ("status", "is_repeated"), [(400, False), (404, False), (501, False), (408, True), (409, True), (500, True)]
)
def test_retry_repeats_a_permanent_error_only_if_it_names_it(server, status, is_repeated):
    server.script("/", status)
    error = failure(url=server.url)
    assert RetryPolicy(3, 0).covers(error) == is_repeated
    assert RetryPolicy(3, 0, on=["HttpStatusError"]).covers(error)


@pytest.mark.parametrize(("method", "effects"), [("POST", False), ("GET", True)])
def test_the_stages_effects_decide_over_its_method(server, method, effects):
    server.script("/", 503)
    [error] = requests([{"url": server.url, "method": method}], traits=Traits(effects=effects))
    assert error.repeatable is not effects


def test_a_server_that_is_gone():
    with HttpServer() as server:
        pass
    error = failure(url=server.url, method="POST")
    assert (isinstance(error, ConnectionError), error.unreachable, error.repeatable) == (True, True, True)
    assert "Cannot connect" in str(error)


def test_a_hung_call_times_out(server):
    with pytest.raises(TimeoutError, match=r"timed out after 0\.05 s"):
        request(url=f"{server.url}/?delay=60", timeout="50ms")


@pytest.mark.parametrize(("status", "method", "body"), [(307, "POST", "[1]"), (303, "GET", "")])
def test_a_redirected_post(server, status, method, body):
    server.routes["/old"] = reply(status, {"Location": "new"})
    sent = request(url=f"{server.url}/old", body=[1])["body"]
    assert (sent["method"], sent["path"], sent["body"]) == (method, "/new", body)


def test_a_post_is_neither_turned_into_a_get_nor_repeated_for_its_result(server):
    server.routes |= {"/moved": reply(301, {"Location": "/"}), "/done": reply(303, {"Location": "/"}), "/": reply(503)}
    assert "loses its body" in str(failure(url=f"{server.url}/moved", body=1))
    assert default_retry(failure(url=f"{server.url}/done", body=1), 1) is None


def test_redirects_end(server):
    server.routes["/"] = reply(302, {"Location": "/"})
    assert "more than 10 times" in str(failure(url=server.url))


def test_a_connections_proxy(server, elsewhere, connect):
    request(conn_id=connect(server.connection(extra={"proxy": elsewhere.url})), url="/x")
    assert (server.seen, elsewhere.seen[0].headers["Host"]) == ([], f"127.0.0.1:{server.port}")


def test_a_connections_timeout_is_the_default(server, connect):
    conn_id = connect(f"{server.url}?timeout=0.05")
    assert "after 0.05 s" in str(failure(conn_id=conn_id, url="/?delay=60"))
    assert request(conn_id=conn_id, url="/?delay=0.1", timeout=30)["status_code"] == 200


def test_a_connection_may_limit_redirects(server, connect):
    server.routes["/"] = reply(302, {"Location": "/"})
    output = request(conn_id=connect(f"{server.url}?allow_redirects=False"))
    assert (output["status_code"], output["headers"]["location"], len(server.seen)) == (302, "/", 1)
    assert "more than 2 times" in str(failure(conn_id=connect(server.connection(extra={"max_redirects": 2}))))


@pytest.mark.parametrize("trust_env", [True, False])
def test_the_environments_proxy(server, elsewhere, connect, monkeypatch, trust_env):
    monkeypatch.setenv("http_proxy", elsewhere.url)
    monkeypatch.setenv("no_proxy", "nothing.test")
    routes._environment_proxy.cache_clear()  # An earlier test's server may have had the same port.
    try:
        request(conn_id=connect(server.connection(extra={"trust_env": trust_env})))
    finally:
        routes._environment_proxy.cache_clear()
    assert (len(elsewhere.seen), len(server.seen)) == (trust_env, not trust_env)


@pytest.fixture
def secure(tmp_path):
    """A server whose certificate is the file `cert`."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    command = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test"
    extension = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", *command.split(), *extension], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with HttpServer(tls) as server:
        yield server


def test_certificates_are_verified(secure, tmp_path, connect):
    assert "CERTIFICATE_VERIFY_FAILED" in str(failure(conn_id=connect(secure.connection())))
    assert request(conn_id=connect(secure.connection(extra={"verify": False})))["status_code"] == 200
    fields = {"conn_type": "https", "host": "127.0.0.1", "port": secure.port}
    trusting = json.dumps({**fields, "extra": {"verify": str(tmp_path / "cert")}})
    assert request(conn_id=connect(trusting))["status_code"] == 200


def test_the_environments_certificates(secure, tmp_path, connect, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "cert"))
    assert request(url=secure.url)["status_code"] == request(conn_id=connect(secure.connection()))["status_code"] == 200
    assert "CERTIFICATE_VERIFY_FAILED" in str(failure(conn_id=connect(secure.connection(extra={"trust_env": False}))))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "absent"))
    with pytest.raises(ConnectionSetupError, match="absent, which REQUESTS_CA_BUNDLE"):
        request(url=secure.url)


def test_a_key_cannot_name_another_field_of_a_form(server):
    with pytest.raises(errors.HttpRequestError, match="would be read as another field"):
        request(url=server.url, headers={"Content-Type": "application/x-www-form-urlencoded"}, body={"a": {"b][c": 1}})
    assert server.seen == []


def test_a_stage_timeout_lengthens_that_of_its_requests(server, connect):
    config = {"conn_id": connect(server.connection(extra={"timeout": 0.05})), "params": {"delay": 0.2}}
    assert isinstance(requests([config])[0], errors.HttpTimeoutError)
    assert requests([config], timeout=60)[0]["status_code"] == 200
    assert isinstance(requests([config | {"timeout": 0.05}], timeout=60)[0], errors.HttpTimeoutError)
