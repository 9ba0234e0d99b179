import pytest

from airflow_batch.services.http import errors, pages
from tests.services.direct import default_retry, request, requests
from tests.support.http_server import reply

PAGINATE = {"items": lambda page: page["body"].get("items"), "next": lambda page: page["body"].get("next")}
BUSY = reply(429, {"Retry-After": "0"})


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
    server.script("/", {"items": ["the-secret"], "next": "?token=the-secret"}, {"items": []})
    assert request(conn_id=connect(server.connection(password="the-secret")), paginate=PAGINATE) == ["***"]
    assert server.seen[1].target == "/?token=the-secret"
