"""Downloads and uploads."""

import asyncio
import email.policy
import gzip
import random
import tracemalloc

import pytest
from aiohttp import web

from airflow_batch.errors import LimitError
from airflow_batch.formats.files import FileError, SourceChangedError
from airflow_batch.services.http import errors
from airflow_batch.services.http.multipart import Multipart, files_to_upload
from tests.services.direct import request, requests
from tests.support.http_server import reply

CONTENT = random.Random(0).randbytes(5 << 20)


def streamed(blocks, pause=0, length=None, hangs_up=False):
    async def route(request):
        response = web.StreamResponse(headers={"Content-Length": str(length)} if length else None)
        await response.prepare(request)
        for block in blocks:
            await response.write(block)
            await asyncio.sleep(pause)
        if hangs_up:
            request.transport.abort()
        return response

    return route


def parts(seen):
    """Each part's name, file name, type and content, as the standard library reads them."""
    head = f"Content-Type: {seen.headers['Content-Type']}\r\n\r\n".encode()
    return [
        (
            part.get_param("name", header="content-disposition"),
            part.get_filename(),
            part["content-type"],
            part.get_payload(decode=True),
        )
        for part in email.message_from_bytes(head + seen.body, policy=email.policy.HTTP).iter_parts()
    ]


@pytest.mark.parametrize("content", [CONTENT, b""], ids=["large", "empty"])
def test_a_download_follows_redirects_into_a_new_folder(server, elsewhere, tmp_path, content):
    server.routes["/"] = reply(303, {"Location": f"{elsewhere.url}/file"}, text="not this")
    elsewhere.routes["/file"] = reply(body=content, content_type="application/json")
    output = request(url=server.url, body={}, save_to=str(path := tmp_path / "new" / "file.bin"))
    assert output["body"] == {"path": str(path), "size": len(content)}
    assert path.read_bytes() == content


def test_a_download_is_not_held_in_memory(server, tmp_path):
    server.routes["/"] = streamed([CONTENT[: 1 << 18]] * 256)
    tracemalloc.start()
    try:
        size = request(url=server.url, save_to=str(tmp_path / "file"))["body"]["size"]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (size, peak < 24 << 20) == (64 << 20, True)


@pytest.mark.parametrize(
    ("route", "config", "kind"),
    [
        (streamed([b"half"], length=100, hangs_up=True), {}, errors.HttpConnectionError),
        (streamed([b"half"], hangs_up=True), {}, errors.HttpConnectionError),
        (streamed([b"half"], pause=60), {"timeout": 0.1}, errors.HttpTimeoutError),
        (streamed([b"x"], pause=60, length=1 << 50), {}, LimitError),
        (
            reply(body=gzip.compress(bytes(2 << 20)), headers={"Content-Encoding": "gzip"}),
            {"max_download_mb": 1},
            LimitError,
        ),
        (reply(404, text="gone"), {}, errors.HttpStatusError),
    ],
)
def test_a_failed_download_leaves_the_old_file(server, tmp_path, route, config, kind):
    server.routes["/"] = route
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(kind):
        request(url=server.url, save_to=str(path), **config)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("file", "old")]


@pytest.mark.parametrize(("method", "repeatable"), [("GET", True), ("POST", False)])
def test_a_broken_download_is_repeated_only_where_that_is_safe(server, tmp_path, method, repeatable):
    server.routes["/"] = streamed([b"half"], pause=0.05, hangs_up=True)
    [error] = requests([{"url": server.url, "method": method, "save_to": str(tmp_path / "file")}])
    assert error.repeatable == repeatable


def test_an_accepted_error_is_not_saved(server, tmp_path):
    server.routes["/"] = reply(404, text="gone")
    assert request(url=server.url, save_to=str(tmp_path / "file"), ok_statuses=[404])["body"] == "gone"
    assert list(tmp_path.iterdir()) == []


def test_a_download_may_outlast_the_timeout_while_it_moves(server, tmp_path):
    server.routes["/"] = streamed([b"x"] * 24, pause=0.05)
    assert request(url=server.url, save_to=str(tmp_path / "file"), timeout=1)["body"]["size"] == 24


def test_a_file_that_cannot_be_written(server, tmp_path):
    with pytest.raises(FileError, match="it is a folder"):
        request(url=server.url, save_to=str(tmp_path))


def test_only_the_response_that_until_accepts_is_saved(server, tmp_path):
    path, existed = tmp_path / "file", []
    server.script("/", reply(202, text="wait"), lambda _: existed.append(path.exists()) or web.Response(text="done"))
    request(url=server.url, save_to=str(path), until="status_code == 200", every="1ms")
    assert (existed, path.read_text()) == ([False], "done")


def test_an_upload(server, tmp_path):
    server.script("/", reply(307, {"Location": "/"}), 429, "fine")
    (large := tmp_path / "a.csv.gz").write_bytes(CONTENT)
    (small := tmp_path / "é [1].csv").write_text("a,b")
    body = {"n": 5, "no": None, "tags": ["x", "y"], "meta": {"a": True}}
    assert request(url=server.url, body=body, files={"data": [str(large), str(small)]})["body"] == "fine"
    assert [seen.body for seen in server.seen] == [server.seen[0].body] * 3
    assert (server.seen[0].method, server.seen[0].headers["Content-Length"]) == ("POST", str(len(server.seen[0].body)))
    assert parts(server.seen[0]) == [
        ("n", None, None, b"5"),
        ("tags", None, None, b"x"),
        ("tags", None, None, b"y"),
        ("meta", None, "application/json", b'{"a":true}'),
        ("data", "a.csv.gz", "application/octet-stream", CONTENT),
        ("data", "é [1].csv", "text/csv", b"a,b"),
    ]


def test_an_object_as_a_multipart_form_whose_names_stay_names(server):
    request(url=server.url, headers={"Content-Type": "multipart/form-data"}, body={'a"\r\nb': "é\r\n--"})
    assert parts(server.seen[0]) == [("a%22%0D%0Ab", None, None, "é\r\n--".encode())]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"files": {"data": "/no/such/file"}}, "Cannot upload /no/such/file: there is no such file"),
        ({"files": {"data": __file__}, "body": [1]}, "must be an object of fields"),
        ({"files": {"data": __file__}, "headers": {"Content-Type": "text/csv"}}, "Leave it out"),
    ],
)
def test_an_upload_that_cannot_be_sent(server, config, message):
    [error] = requests([{"url": server.url, **config}])
    assert (message in str(error), server.seen) == (True, [])


def test_a_file_that_changes_is_never_sent_whole(server, tmp_path):
    (path := tmp_path / "file").write_text("longer")
    server.script("/", lambda _: path.write_text("short") and web.Response(status=429), "fine")
    with pytest.raises(SourceChangedError):
        request(url=server.url, files={"data": str(path)})
    assert len(server.seen) == 1


def test_an_upload_is_read_a_block_at_a_time(tmp_path):
    (tmp_path / "file").write_bytes(CONTENT)
    multipart = Multipart({}, files_to_upload({"data": "file"}, tmp_path))

    async def sizes():
        return [len(block) async for block in multipart.blocks()]

    assert (sum(found := asyncio.run(sizes())), max(found)) == (multipart.size, 1 << 20)


def test_a_file_goes_to_an_object_store_and_from_it(server, s3):
    url = f"s3://{s3.conn_id}@{s3.name}/in/file.bin"
    server.script("/", streamed([b"half"], pause=0.05, hangs_up=True), reply(body=CONTENT), "fine")
    with pytest.raises(errors.HttpConnectionError):
        request(url=server.url, save_to=url)
    assert s3.listing() == []
    assert request(url=server.url, save_to=url)["body"] == {"path": url, "size": len(CONTENT)}
    request(url=server.url, files={"data": url})
    assert parts(server.seen[2]) == [("data", "file.bin", "application/octet-stream", CONTENT)]
