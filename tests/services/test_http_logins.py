import json
import traceback
from base64 import b64decode, b64encode
from urllib.parse import parse_qsl, quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_batch.connections import ConnectionSetupError
from airflow_batch.services import masking
from airflow_batch.services.http import errors
from airflow_batch.services.http.endpoint import Endpoint
from airflow_batch.services.secrets import Secrets
from tests.services.direct import default_retry, request, requests
from tests.support.http_server import OAuth, hang_up, reply

SECRET = 'pa/ss+"word"=17'
TOKEN = "Zq81kd0PLm3xVb7T"


@pytest.mark.parametrize(
    ("value", "url"),
    [
        ("http://api.test:8080", "http://api.test:8080/x"),
        ("https://api.test", "https://api.test/x"),
        ("https://api.test/v1/", "https://api.test/v1/x"),
        ("http://api.test/https", "https://api.test/x"),
        ("http://https://api.test", "https://api.test/x"),
        ('{"conn_type": "http", "host": "https://api.test/v1", "port": 8443}', "https://api.test:8443/v1/x"),
        ('{"conn_type": "http", "host": "api.test", "schema": "https"}', "https://api.test/x"),
    ],
)
def test_where_a_connection_leads(connect, value, url):
    endpoint = Endpoint.of(connect(value))
    assert [endpoint.locate(given).text for given in ("x", "/x", "//x", url)] == [url] * 4


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"host": ""}, "no host"),
        ({"extra": {"token_url": "/token"}}, "client id"),
        ({"extra": {"verify": "/no/such/file"}}, "verify"),
        ({"password": "two\nlines"}, "line break"),
        ({"extra": {"timeout": "soon"}}, "`timeout` must be"),
        ({"extra": {"trust_env": "perhaps"}}, "`trust_env` must be"),
    ],
)
def test_an_unusable_connection(server, connect, fields, cause):
    with pytest.raises(ConnectionSetupError, match=cause):
        request(conn_id=connect(server.connection(**fields)))


@pytest.mark.parametrize(
    ("fields", "name", "value"),
    [
        ({"login": "me", "password": SECRET}, "Authorization", "Basic " + b64encode(f"me:{SECRET}".encode()).decode()),
        ({"password": SECRET}, "Authorization", f"Bearer {SECRET}"),
        ({"extra": {"X-Api-Key": SECRET, "timeout": 5}}, "X-Api-Key", SECRET),
        ({"extra": {"headers": {"Authorization": f"Token {SECRET}"}}}, "Authorization", f"Token {SECRET}"),
    ],
)
def test_a_login_is_sent_and_its_echo_is_masked(server, connect, fields, name, value):
    output = request(conn_id=connect(server.connection(**fields)))
    assert server.seen[0].headers[name] == value
    assert "timeout" not in server.seen[0].headers
    assert output["body"]["headers"][name.lower()] == "***"


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"login": "me", "password": "admin"}, "admin"),
        ({"password": "production"}, "post-production"),
        ({"extra": {"X-Version": "2026-01-01"}}, "2026-01-01"),
        ({"extra": {"X-Partition-Key": "production"}}, "post-production"),
        ({"extra": {"X-Partition-Key": TOKEN}}, TOKEN),
        ({"extra": {"X-Auth-Email": "reports@example.test"}}, "reports@example.test"),
        ({"password": SECRET, "schema": f"accounts/{TOKEN}"}, TOKEN),
        ({"schema": "customer-accounts"}, "/customer-accounts/7"),
    ],
)
def test_ordinary_data_is_not_masked(server, connect, fields, text):
    server.script("/x", [text])
    assert request(conn_id=connect(server.connection(**fields)), url=f"{server.url}/x")["body"] == [text]


@pytest.mark.parametrize("name", ["apikey", "X-RapidAPI-Key", "Ocp-Apim-Subscription-Key", "PRIVATE-TOKEN", "Cookie"])
def test_the_usual_names_of_credentials(server, connect, name):
    output = request(conn_id=connect(server.connection(extra={name: TOKEN})))
    assert output["body"]["headers"][name.lower()] == "***"


def test_what_may_be_a_secret_is_masked_in_errors(server, connect):
    server.routes["/"] = reply(400, text="production, admin")
    [error] = requests([{"conn_id": connect(server.connection(password="admin", extra={"X-Odd-Key": "production"}))}])
    assert str(error).endswith(": ***, ***")


@pytest.mark.parametrize("answer", [reply(404, text=f"no hook {TOKEN}"), hang_up, reply(302, {"Location": "?again"})])
def test_a_webhooks_path_is_in_no_error(server, connect, answer):
    server.routes[f"/hooks/T1/{TOKEN}"] = answer
    [error] = requests([{"conn_id": connect(f"{server.url}/hooks/T1/{TOKEN}")}])
    assert f"GET {server.url}/*** " in str(error)
    assert TOKEN not in "".join(traceback.format_exception(error))


def test_a_webhooks_path_is_in_no_output(server, connect):
    assert request(conn_id=connect(f"{server.url}/hooks/{TOKEN}"), body={})["body"]["path"] == "/hooks/***"


def test_the_path_of_an_unusable_connection_is_not_quoted(connect):
    with pytest.raises(ConnectionSetupError, match="no valid host") as caught:
        Endpoint.of(connect(json.dumps({"conn_type": "http", "host": f"https://a b/{TOKEN}"})))
    assert TOKEN not in str(caught.value)


def test_a_version_in_the_path_is_shown(server, connect):
    server.script("/api/v2/x", 404)
    [error] = requests([{"conn_id": connect(f"{server.url}/api/v2"), "url": "x"}])
    assert f"{server.url}/api/v2/x" in str(error)


def test_a_secret_input_is_masked_like_a_credential(server, monkeypatch):
    monkeypatch.setattr(masking._concealed, "texts", [TOKEN])
    assert request(url=server.url, params={"key": TOKEN})["body"]["query"] == {"key": "***"}


@pytest.mark.parametrize(
    "answer",
    [
        reply(400, text=f"bad token {SECRET}"),
        reply(400, text="x" * 295 + SECRET),
        reply(400, text='{"echo": "' + "".join(f"\\u{ord(letter):04x}" for letter in SECRET) + '"}'),
        reply(503, text=quote(SECRET, safe="")),
        reply(400, reason=SECRET),
        reply(200, text=json.dumps([SECRET])[:-1], content_type="application/json"),
    ],
)
def test_no_secret_is_in_an_error(server, connect, answer):
    server.routes["/"] = answer
    [error] = requests([{"conn_id": connect(server.connection(password=SECRET))}])
    text = "".join(traceback.format_exception(error))
    assert "***" in text
    assert not any(part in text for part in ("pa/ss", "pa%2F", "\\u0070"))


def test_no_secret_is_in_headers_or_bytes(server, connect):
    server.routes["/"] = reply(headers={"X-Echo": SECRET, "Set-Cookie": "session=1"}, body=b"\xff" + SECRET.encode())
    output = request(conn_id=connect(server.connection(password=SECRET)))
    assert (output["headers"]["x-echo"], output["headers"]["set-cookie"]) == ("***", "***")
    assert b64decode(output["body"]) == b"\xff***"


@settings(derandomize=True)
@given(st.text(st.characters(codec="utf-8", exclude_characters="*"), min_size=16), st.text())
def test_masking_finds_any_secret(secret, around):
    [(key, [value])] = Secrets(secret).mask_data({secret: [around + secret + around]}).items()
    assert secret not in key + value


def test_a_login_stays_on_its_origin(server, elsewhere, connect):
    conn_id = connect(server.connection(password=SECRET, extra={"X-Tenant": "acme"}))
    with pytest.raises(errors.HttpRequestError, match="goes nowhere else"):
        request(conn_id=conn_id, url=elsewhere.url)
    server.routes["/near"] = reply(302, {"Location": "/far"})
    server.routes["/far"] = reply(302, {"Location": f"{elsewhere.url}/file"})
    elsewhere.routes["/file"] = reply(302, {"Location": f"{server.url}/back"})
    request(conn_id=conn_id, url="/near", headers={"X-Api-Key": "the stage's"})
    logins = [{"Authorization", "X-Tenant", "X-Api-Key"} for _ in range(2)] + [set(), set()]
    assert [{name for name in logins[0] if name in seen.headers} for seen in server.seen + elsewhere.seen] == logins


def test_a_redirect_cannot_carry_a_secret_away(server, elsewhere, connect):
    server.routes["/"] = reply(302, {"Location": f"{elsewhere.url}/?token={quote(SECRET)}"})
    with pytest.raises(errors.HttpResponseError, match="holds a secret"):
        request(conn_id=connect(server.connection(password=SECRET)))
    assert elsewhere.seen == []


def test_each_record_may_have_its_own_connection(server, elsewhere, connect):
    ids = connect(server.connection(password="one"), "a"), connect(elsewhere.connection(password="two"), "b")
    requests([{"conn_id": conn_id} for conn_id in ids])
    assert [seen.headers["Authorization"] for seen in server.seen + elsewhere.seen] == ["Bearer one", "Bearer two"]


def test_calls_share_one_token_and_one_refresh(server, connect):
    oauth, turns = OAuth(server, uses=12), []

    async def pace(is_new=True):
        turns.append(1)

    outputs = requests([{"conn_id": connect(oauth.connection), "url": "/private"}] * 20, together=True, pace=pace)
    assert [output["body"]["headers"]["authorization"] for output in outputs] == ["***"] * 20
    assert (len(oauth.issued), len(turns)) == (2, len(server.asked("/private")))
    assert server.asked("/token")[0].body == b"grant_type=client_credentials"


def test_a_token_is_replaced_before_it_expires(server, connect):
    oauth = OAuth(server, expires_in="0.05")
    requests([{"conn_id": connect(oauth.connection), "url": "/private?delay=0.06"}] * 2)
    assert (len(oauth.issued), len(server.asked("/private"))) == (2, 2)


def test_a_lasting_401_does_not_log_in_for_every_record(server, connect):
    oauth = OAuth(server, uses=0)
    outcomes = requests([{"conn_id": connect(oauth.connection), "url": "/private"}] * 10)
    assert {str(error).partition(" answered ")[2] for error in outcomes} == {"401 Unauthorized: *** has expired"}
    assert len(oauth.issued) == 2


def test_a_wrong_client_secret_is_tried_once(server, connect):
    conn_id = connect(OAuth(server).connection.replace(OAuth.secret, "wrong-secret"))
    outcomes = requests([{"conn_id": conn_id, "url": "/private"}] * 5, together=True)
    assert all(isinstance(error, errors.HttpLoginError) and "invalid_client" in str(error) for error in outcomes)
    assert len(server.seen) == 1


def test_an_outage_of_the_token_endpoint_is_retried_even_for_a_post(server, elsewhere, connect):
    elsewhere.script("/token", 503, {"access_token": "the-new-token"})
    extra = {"token_url": f"{elsewhere.url}/token", "client_auth": "body", "scope": ["read", "write"]}
    conn_id = connect(server.connection(login="me", password=SECRET, extra=extra))
    error, output = requests([{"conn_id": conn_id, "body": 1}] * 2)
    assert (default_retry(error, 1), output["status_code"]) == (1, 200)
    fields = {"grant_type": "client_credentials", "client_id": "me", "client_secret": SECRET, "scope": "read write"}
    assert dict(parse_qsl(elsewhere.seen[0].body.decode())) == fields
    assert server.seen[0].headers["Authorization"] == "Bearer the-new-token"


@pytest.mark.parametrize("grant", [{"token": "the-new-token"}, ["the-new-token"], {"access_token": "the-new-token\n"}])
def test_a_grant_that_cannot_be_read_is_not_quoted(server, connect, grant):
    conn_id = connect(OAuth(server).connection)
    server.script("/token", grant)
    with pytest.raises(errors.HttpLoginError, match=r"no usable access_token\.$"):
        request(conn_id=conn_id)
