import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_batch.services.http import errors, pages
from airflow_batch.services.http.links import next_link
from tests.services.direct import default_retry, request, requests
from tests.support.http_server import hang_up, reply

PAGINATE = {"items": "body.items", "next": "body.next"}
BUSY = reply(502, {"Retry-After": "0"})


@pytest.mark.parametrize("end", [None, "", False, {"cursor": None}, '</list?page=1>; rel="prev"'])
@pytest.mark.parametrize(
    ("lead", "target"),
    [
        ({"cursor": "a b"}, "/list?size=2&cursor=a%20b"),
        ("?page=2", "/list?page=2"),
        ('</list?page=9>; rel="last", </list?page=2>; rel="next"', "/list?page=2"),
    ],
)
def test_ways_to_name_the_next_page(server, lead, target, end):
    server.script("/list", {"items": [1, 2], "next": lead}, {"items": [3], "next": end})
    assert request(url=f"{server.url}/list", params={"size": 2}, paginate=PAGINATE) == [1, 2, 3]
    assert [seen.target for seen in server.seen] == ["/list?size=2", target]


def test_a_later_page_is_retried_alone_and_paced(server):
    turns = []

    async def pace():
        turns.append(1)

    server.script("/", {"items": [1], "next": "?p=2"}, BUSY, BUSY, {"items": [2]})
    assert requests([{"url": server.url, "paginate": PAGINATE}], pace=pace) == [[1, 2]]
    assert ([seen.target for seen in server.seen], len(turns)) == (["/"] + ["/?p=2"] * 3, 3)


def test_a_later_page_that_keeps_failing_does_not_start_over(server):
    server.script("/", {"items": [1], "next": "?p=2"}, BUSY)
    [error] = requests([{"url": server.url, "paginate": PAGINATE}])
    assert (len(server.seen), default_retry(error, 1)) == (4, None)


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ({"items": [1], "next": {"cursor": "same"}}, "page 2 leads back"),
        ({"items": [1], "next": 2}, "must yield a URL"),
        ({"data": [1]}, r'must yield a list, but yields null on page 1.*\{"data":\[1\]\}'),
    ],
)
def test_mistakes_are_named(server, page, message):
    server.script("/", page)
    with pytest.raises(errors.HttpResponseError, match=message):
        request(url=server.url, paginate=PAGINATE)


def test_empty_pages_without_end(server, monkeypatch):
    monkeypatch.setattr(pages, "MAX_EMPTY_PAGES", 5)
    server.routes["/"] = lambda request: {"items": [], "next": {"page": len(server.seen)}}
    with pytest.raises(errors.HttpResponseError, match="after 5 empty pages"):
        request(url=server.url, paginate=PAGINATE)


def test_next_stays_on_the_host(server, elsewhere):
    server.script("/", {"items": [], "next": elsewhere.url})
    with pytest.raises(errors.HttpResponseError, match="another host"):
        request(url=server.url, paginate=PAGINATE)
    assert elsewhere.seen == []


def test_a_link_keeps_its_token_and_the_items_lose_it(server, connect):
    secret = "the-secret-of-the-api"
    server.script("/", {"items": [secret], "next": f"?token={secret}"}, {"items": []})
    assert request(conn_id=connect(server.connection(password=secret)), paginate=PAGINATE) == ["***"]
    assert server.seen[1].target == f"/?token={secret}"


def test_next_sees_the_request_and_how_far_it_has_come(server):
    server.script("/", {"items": [1, 2]}, {"items": [3]}, {"items": []})
    following = "{offset: request.params.offset + 10, page: page, count: count, kind: request.params.kind}"
    paginate = {"items": "body.items", "next": f"if(body.items, {following}, null)"}
    assert request(url=f"{server.url}/?kind=a", params={"offset": 0}, paginate=paginate) == [1, 2, 3]
    assert [seen.target for seen in server.seen[1:]] == [
        "/?offset=10&page=1&count=2&kind=a",
        "/?offset=20&page=2&count=3&kind=a",
    ]


def test_an_object_is_merged_into_the_body_at_any_depth(server):
    server.script("/", {"items": [1], "end": "a"}, {"items": [2], "end": "b"}, {"items": [3], "end": None})
    paginate = {"items": "body.items", "next": "{variables: {after: body.end}}", "in": "body"}
    assert request(url=server.url, body={"q": 1, "variables": {"n": 2}}, paginate=paginate) == [1, 2, 3]
    assert [(seen.target, seen.body) for seen in server.seen] == [
        ("/", b'{"q":1,"variables":{"n":2%b}}' % after) for after in (b"", b',"after":"a"', b',"after":"b"')
    ]


def test_a_body_that_comes_round_again_is_an_error(server):
    server.script("/", {"items": [1]})
    with pytest.raises(errors.HttpPagingError, match="page 2 leads back"):
        request(url=server.url, body={}, paginate={"items": "body.items", "next": "{at: 'x'}", "in": "body"})


def test_a_server_that_ignores_the_parameter(server):
    server.script("/", [1, 2])
    with pytest.raises(errors.HttpPagingError, match="seems to ignore it"):
        request(url=server.url, paginate={"items": "body", "next": "if(body, {pgae: page + 1}, null)"})


def test_a_failed_later_page_does_not_let_a_post_start_over(server):
    server.script("/", {"items": [1], "next": "?p=2"}, reply(429, {"Retry-After": "86400"}))
    [error] = requests([{"url": server.url, "body": {}, "paginate": PAGINATE}])
    assert (len(server.seen), error.repeatable) == (2, False)


@pytest.mark.parametrize("expression", ["headers.Link", "headers.LINK", '{p: headers."X-Next-Page"}'])
def test_header_names_match_in_any_case(server, expression):
    headers = {"link": "<?p=2>; rel=next", "x-next-page": "2"}
    server.script("/", lambda _: web.json_response([1], headers=headers), [2])
    assert request(url=server.url, paginate={"items": "body", "next": expression}) == [1, 2]


@pytest.mark.parametrize(
    ("header", "target"),
    [
        ('<a>; rel="next-archive"', None),
        ('<a>; rel="next-archive", <b>; rel=next', "b"),
        ('<a>; title="a <b>"; rel="next"', "a"),
        ('<a>; title="x, <b>; rel=next"; rel="prev"', None),
        ('<a>; title="say \\"rel=next\\""; rel=last', None),
        ('<a?ids=1,2;3>;REL="last Next"', "a?ids=1,2;3"),
        ('<a>; rel="prev"; rel="next"', None),
        ("<a>; crossorigin; rel = next , <b>; rel=next", "a"),
        ("", None),
    ],
)
def test_the_link_header(header, target):
    assert next_link(header) == target


@settings(derandomize=True)
@given(st.text('<>;,="\\ relnxt'))
def test_a_title_is_never_read_as_a_link(title):
    quoted = title.replace("\\", "\\\\").replace('"', '\\"')
    assert next_link(f'<a>; title="{quoted}"; rel=prev, <b>; title="{quoted}"; rel=next') == "b"


@pytest.mark.parametrize(
    ("expression", "body", "headers", "sign"),
    [
        ("body.nxt", {"next": "?p=2"}, {}, "has no body.nxt, but it has body.next"),
        ("{c: body.next_cursor}", {"nextCursor": "c"}, {}, "it has body.nextCursor"),
        ("{c: body.cursor}", {"meta": {"cursor": "c"}}, {}, "it has body.meta.cursor"),
        ("body.link.next", {"links": {"next": "?p=2"}}, {}, "it has body.links.next"),
        ("body.more", {"@odata.nextLink": "?p=2"}, {}, "it has body.@odata.nextLink"),
        ("body.next", {}, {"Link": "<?p=2>; rel=next"}, "header Link"),
        ("headers.lnk", {}, {"Link": "<?p=2>; rel=next"}, "header Link"),
        ("{p: body.next_page}", {}, {"X-Next-Page": "2"}, "it has headers.x-next-page"),
        ("body.next", {"has_more": True}, {}, "body.has_more is true"),
        ("body.after", {"done": False}, {}, "body.done is false"),
    ],
)
def test_a_first_page_that_plainly_has_more(server, expression, body, headers, sign):
    server.script("/", lambda _: web.json_response({"items": [1], **body}, headers=headers))
    with pytest.raises(errors.HttpPagingError, match=f"would stop after the first page.*{sign}"):
        request(url=server.url, paginate={"items": "body.items", "next": expression})


@pytest.mark.parametrize(
    ("expression", "body", "headers"),
    [
        ("body.next", {"has_more": False, "previous": "?p=0"}, {"Link": "<?p=1>; rel=first"}),
        ("body.nxt", {"next": None}, {}),
        ("{t: body.nextPageToken}", {"nextSyncToken": "s", "pageToken": "t", "prevPageToken": "p"}, {}),
        ("{p: body.next_page}", {"page": 1, "per_page": 50, "last_page": 1}, {}),
        ("body.paging.next", {"paging": {"cursors": {"before": "a", "after": "b"}}}, {}),
        ("body.paging.next", {"paging": None, "next": "week"}, {}),
        ("headers.link", {"items": [{"link": "x", "next": "y", "has_more": True}]}, {}),
    ],
)
def test_a_first_page_that_is_the_only_one(server, expression, body, headers):
    body = {"items": [1], **body}
    server.script("/", lambda _: web.json_response(body, headers=headers))
    assert request(url=server.url, paginate={"items": "body.items", "next": expression}) == body["items"]


SCROLL = {"items": "body.items", "next": "if(body.done, null, {scroll: 'token'})"}


def test_one_scroll_token_may_serve_for_all_pages(server):
    pages_of_one_id = [{"items": [{"id": "pump", "at": n}, {"id": "pump", "at": -n}]} for n in range(1, 15)]
    server.script(
        "/", *pages_of_one_id[:3], {"items": []}, {"items": []}, *pages_of_one_id[3:], {"items": [], "done": 1}
    )
    assert request(url=server.url, paginate=SCROLL) == [item for page in pages_of_one_id for item in page["items"]]


@pytest.mark.parametrize(
    "items",
    [lambda n: [n % 3], lambda n: [1] if n == 1 else [], lambda n: [{"id": 1, "now": n}, {"id": 2, "now": n}]],
    ids=["a circle", "no end", "the same items at another time"],
)
def test_a_scroll_that_brings_nothing_new(server, items):
    server.routes["/"] = lambda _: {"items": items(len(server.seen))}
    with pytest.raises(errors.HttpPagingError, match="leads back"):
        request(url=server.url, paginate=SCROLL)
    assert len(server.seen) <= 12


@pytest.mark.parametrize("loss", [hang_up, BUSY])
@pytest.mark.parametrize("place", [1, 2, 3])
def test_a_scroll_starts_over_if_a_page_may_have_been_lost(server, loss, place):
    answers = [{"items": [1]}, {"items": [2]}, {"items": [3]}, {"items": [4], "done": True}]
    server.script("/", *answers[:place], loss, *answers[place:])
    [error] = requests([{"url": server.url, "paginate": SCROLL}])
    assert "a page may have been lost" in str(error)
    assert default_retry(error, 1) is not None


@pytest.mark.parametrize("items", ["body.items || `[]`", "body[*].id || `[]`", "not_null(body.items, `[]`)"])
@pytest.mark.parametrize("kind", ["application/xml", "text/html", "application/pdf"])
def test_a_fallback_makes_no_empty_page_of_text(server, items, kind):
    server.routes["/"] = reply(text="<items><item>1</item></items>", content_type=kind)
    with pytest.raises(errors.HttpPagingError, match="not a JSON object or array"):
        request(url=server.url, paginate={"items": items, "next": "body.next"})


def test_pages_of_text_may_be_read_by_a_function(server):
    server.script("/", reply(text="[1]"), reply(text="[]"))
    paginate = {"items": "from_json(body) || `[]`", "next": "if(from_json(body), {page: page + 1}, null)"}
    assert request(url=server.url, paginate=paginate) == [1]


@pytest.mark.parametrize("end", [{}, {"errors": []}, 204, reply(404, text="<p>No such page</p>")])
def test_a_fallback_still_serves_for_a_page_without_items(server, end):
    server.script("/", {"items": [1], "next": "?p=2"}, end)
    assert request(url=server.url, ok_statuses=[404], paginate=PAGINATE | {"items": "body.items || `[]`"}) == [1]
