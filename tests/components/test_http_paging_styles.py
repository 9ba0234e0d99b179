"""Runs each row of the manual's table of APIs against a server that pages in that API's manner."""

import json
import re
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.http_server import HttpServer
from tests.support.running import run, stage

MANUAL = (Path(__file__).parents[2] / "docs" / "http.md").read_text()
CONFIGS = {name: json.loads(config) for name, config in re.findall(r"^\| ([\w ]+).* \| `(\{.*\})` \|$", MANUAL, re.M)}
SIZE = 3


def stripe(request, items):
    ids = [item["id"] for item in items]
    start = ids.index(request.query["starting_after"]) + 1 if "starting_after" in request.query else 0
    return {"object": "list", "url": "/list", "has_more": start + SIZE < len(items), "data": items[start:][:SIZE]}


def github(request, items):
    page, last = int(request.query.get("page", 1)), -(-len(items) // SIZE)
    pages = ({"prev": page - 1, "first": 1} if page > 1 else {}) | (
        {"next": page + 1, "last": last} if page < last else {}
    )
    links = ", ".join(f'<{request.url.update_query(page=number)}>; rel="{name}"' for name, number in pages.items())
    return web.json_response(items[(page - 1) * SIZE :][:SIZE], headers={"Link": links} if links else None)


def salesforce(request, items):
    start = 0 if "q" in request.query else int(request.path.removeprefix("/query/01g-"))
    more = {"nextRecordsUrl": f"/query/01g-{start + SIZE}"} if start + SIZE < len(items) else {}
    return {"totalSize": len(items), "done": not more, **more, "records": items[start:][:SIZE]}


def jira(request, items):
    start = int(request.query.get("startAt", 0))
    return {"startAt": start, "maxResults": SIZE, "total": len(items), "issues": items[start:][:SIZE]}


def bare_array(request, items):
    return items[(int(request.query.get("page", 1)) - 1) * SIZE :][:SIZE]


def cursor(request, items):
    start = int(request.query.get("cursor", 0))
    return {"items": items[start:][:SIZE], "next_cursor": str(start + SIZE) if start + SIZE < len(items) else ""}


def scroll(request, items):
    """The server keeps the position, so it takes what it sends out of `items`."""
    page, items[:SIZE] = items[:SIZE], []
    return {"data": page, "scroll_param": "the-token"}


async def graphql(request, items):
    sent = await request.json()
    assert "$after" in sent["query"]
    start = int(sent.get("variables", {}).get("after", 0))
    info = {"hasNextPage": start + SIZE < len(items), "endCursor": str(start + SIZE)}
    return {"data": {"orders": {"nodes": items[start:][:SIZE], "pageInfo": info}}}


SERVERS = {
    "Stripe": stripe,
    "GitHub": github,
    "Salesforce": salesforce,
    "Jira": jira,
    "A bare array": bare_array,
    "A cursor": cursor,
    "One scroll token for all pages": scroll,
    "GraphQL": graphql,
}


def test_the_table_has_a_row_for_each_server():
    assert CONFIGS.keys() == SERVERS.keys()


@pytest.mark.parametrize("total", [0, 2, 2 * SIZE, 2 * SIZE + 1])
@pytest.mark.parametrize("name", SERVERS)
def test_one_stage_reads_all_pages(name, total, tmp_path):
    items = [{"id": f"item-{number}"} for number in range(total)]
    served = list(items)
    with HttpServer() as server:
        paths = ["/list", *(f"/query/01g-{start}" for start in range(total))]
        server.routes = dict.fromkeys(paths, lambda request: SERVERS[name](request, served))
        read = stage("read", "http_request", {"url": f"{server.url}/list", **CONFIGS[name]})
        assert run({"stages": [read]}, tmp_path) == items
