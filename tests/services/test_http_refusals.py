"""Failures that come with status 200."""

import pytest

from airflow_batch.services.http import errors
from tests.services.direct import default_retry, request, requests

NOT_OK = {"ok": False, "error": "channel_not_found"}
ERRORS = {"errors": [{"message": "Throttled"}]}
QUERY = {"query": "query($after: String) { orders(after: $after) { id } }"}
WITH_FALLBACK = {"items": "body.items || `[]`", "next": "body.next"}


@pytest.mark.parametrize(
    ("body", "config", "message"),
    [
        (NOT_OK, {}, '"ok": false.*channel_not_found'),
        (ERRORS, {"body": QUERY}, "GraphQL errors.*Throttled"),
        (ERRORS | {"data": {"orders": []}}, {"body": {"query": "# All\n{orders {id}}"}}, "Throttled"),
        (ERRORS, {"params": QUERY}, "Throttled"),
        (ERRORS, {"body": {"extensions": {"persistedQuery": {"sha256Hash": "ab"}}}}, "Throttled"),
        (ERRORS, {"body": "{orders {id}}", "headers": {"Content-Type": "application/graphql"}}, "Throttled"),
    ],
)
def test_a_body_that_reports_a_failure_is_one(server, body, config, message):
    server.script("/", body)
    with pytest.raises(errors.HttpStatusError, match=f"answered 200, but with .*{message}") as caught:
        request(url=server.url, **config)
    assert default_retry(caught.value, 1) is None
    assert requests([{"url": server.url, **config}], expects=True)[0]["body"] == body


@pytest.mark.parametrize(
    ("body", "sent"),
    [
        ({"ok": 0}, None),
        ({"result": {"ok": False}}, None),
        ([NOT_OK], None),
        ({"data": {}, "errors": []}, QUERY),
        (ERRORS, {"query": "SELECT 1"}),
        (ERRORS, {"query": '{"match": "a"}'}),
        (ERRORS, {"query": {"match": "a"}}),
    ],
)
def test_other_bodies_are_data(server, body, sent):
    server.script("/", body)
    assert request(url=server.url, body=sent)["body"] == body


@pytest.mark.parametrize(
    ("page", "kind"),
    [(NOT_OK, errors.HttpStatusError), (ERRORS, errors.HttpStatusError), ({"error": "x"}, errors.HttpPagingError)],
)
def test_a_later_page_that_fails_does_not_end_the_paging(server, page, kind):
    server.script("/", {"items": [1], "next": "?p=2"}, page)
    with pytest.raises(kind):
        request(url=server.url, body=QUERY, paginate=WITH_FALLBACK)


def test_expect_sees_each_page_in_place_of_that_check(server):
    server.script("/", {"items": [1], "next": "?p=2"}, NOT_OK)
    pages = []
    assert requests([{"url": server.url, "paginate": WITH_FALLBACK}], expects=True, check=pages.append) == [[1]]
    assert [page["body"] for page in pages] == [{"items": [1], "next": "?p=2"}, NOT_OK]


def test_a_failure_ends_a_wait_unless_that_is_for_ok_itself(server):
    server.script("/", NOT_OK, NOT_OK, {"ok": True})
    with pytest.raises(errors.HttpStatusError):
        request(url=server.url, until="body.state == 'done'", every=0.001)
    assert request(url=server.url, until="body.ok", every=0.001)["body"] == {"ok": True}


def test_a_failure_does_not_replace_a_file(server, tmp_path):
    server.script("/", NOT_OK)
    (path := tmp_path / "export.csv").write_text("old")
    with pytest.raises(errors.HttpStatusError, match="channel_not_found"):
        request(url=server.url, save_to=str(path))
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("export.csv", "old")]


def test_a_mutation_that_was_partly_carried_out_is_not_split_and_sent_again(server):
    server.script("/", ERRORS | {"data": {"a": {"id": 1}, "b": None}}, ERRORS | {"data": None})
    outcomes = requests([{"url": server.url, "body": {"query": "mutation { a: add {id} b: add {id} }"}}] * 2)
    assert [error.partly_applied for error in outcomes] == [True, False]


def test_the_message_holds_no_secret(server, connect):
    server.script("/", {"ok": False, "error": "x" * 270 + "hunter2-is-wrong"})
    [error] = requests([{"conn_id": connect(server.connection(password="hunter2-is-wrong"))}])
    assert "hunt" not in str(error)
