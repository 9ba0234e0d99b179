"""Downloads that break off, and those that are compressed."""

import asyncio
import gzip
import random

import pytest
import zstandard
from aiohttp import web

from airflow_batch.services.http import download, errors, resuming
from tests.services.direct import default_retry, request, requests
from tests.support.http_server import hang_up, reply

OLD, NEW = (random.Random(seed).randbytes(300_000) for seed in (1, 2))
ETAG, DATE = {"ETag": '"old"'}, {"Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
GZIP = {"Content-Encoding": "gzip"}


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    monkeypatch.setattr(resuming, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(download, "_BLOCK", 50_000)


def serves(content, headers, *, breaks_after=None, stalls=False, ignores_if_range=False, most=None):
    """A route that knows ranges, and drops the connection once it has sent so many bytes."""

    async def route(request):
        is_same = ignores_if_range or request.headers.get("If-Range") in headers.values()
        start = request.http_range.start if is_same else None
        body, further = content if start is None else content[start:][:most], {}
        if start is not None:
            further = {"Content-Range": f"bytes {start}-{start + len(body) - 1}/{len(content)}"}
        response = web.StreamResponse(status=206 if further else 200, headers=headers | further)
        response.content_length = len(body)
        await response.prepare(request)
        await response.write(body[:breaks_after])
        if breaks_after is not None and breaks_after < len(body):
            await asyncio.sleep(60 if stalls else 0.02)
            request.transport.abort()
        return response

    return route


def starts(server):
    return [int(seen.headers.get("Range", "bytes=0-")[6:-1]) for seen in server.seen]


@pytest.mark.parametrize("version", [ETAG, DATE])
@pytest.mark.parametrize("trouble", [{"breaks_after": 40_000}, {"most": 40_000}])
def test_a_download_goes_on_where_it_broke_off_for_as_long_as_it_gets_further(server, tmp_path, version, trouble):
    server.script("/", serves(OLD, version, breaks_after=40_000), 502, hang_up, serves(OLD, version, **trouble))
    output = request(url=server.url, save_to=str(path := tmp_path / "file"), until="status_code == 200")
    assert (output["status_code"], output["body"]["size"], path.read_bytes()) == (200, len(OLD), OLD)
    assert starts(server) == sorted(starts(server))
    assert 0 not in starts(server)[1:]


def test_it_goes_on_after_a_silence_and_behind_a_redirect(server, elsewhere, tmp_path):
    server.routes["/"] = reply(303, {"Location": elsewhere.url})
    elsewhere.script("/", serves(OLD, ETAG, breaks_after=100_000, stalls=True), serves(OLD, ETAG))
    request(url=server.url, body={}, save_to=str(path := tmp_path / "file"), timeout=0.5)
    assert (path.read_bytes(), len(server.seen), starts(elsewhere)) == (OLD, 1, [0, 100_000])


def test_a_file_that_has_changed_is_taken_whole(server, tmp_path):
    server.script("/", serves(OLD, ETAG, breaks_after=100_000), serves(NEW, {"ETag": '"new"'}))
    output = request(url=server.url, save_to=str(path := tmp_path / "file"))
    assert (output["headers"]["etag"], path.read_bytes(), list(tmp_path.iterdir())) == ('"new"', NEW, [path])


@pytest.mark.parametrize(
    ("headers", "then", "asked"),
    [
        ({}, 500, 1),
        ({"ETag": 'W/"old"'}, 500, 1),
        ({"Last-Modified": "Fri, 01 Jan 2100 00:00:00 GMT"}, 500, 1),
        (ETAG | {"Accept-Ranges": "none"}, 500, 1),
        (ETAG, serves(NEW, {"ETag": '"new"'}, ignores_if_range=True), 2),
        (DATE, serves(NEW + b"more", DATE), 2),
        (ETAG, 403, 2),
        (ETAG, 416, 2),
    ],
)
def test_otherwise_the_next_attempt_starts_over(server, tmp_path, headers, then, asked):
    server.script("/", serves(OLD, headers, breaks_after=100_000), then)
    [error] = requests([{"url": server.url, "save_to": str(tmp_path / "file")}])
    assert isinstance(error, errors.HttpConnectionError)
    assert (len(server.seen), list(tmp_path.iterdir()), bool(default_retry(error, 1))) == (asked, [], True)


def test_a_download_that_gets_no_further_fails(server, tmp_path):
    server.script("/", serves(OLD, ETAG, breaks_after=100_000), serves(OLD, ETAG, breaks_after=0))
    [error] = requests([{"url": server.url, "save_to": str(tmp_path / "file")}])
    assert isinstance(error, errors.HttpConnectionError)
    assert (len(server.seen), list(tmp_path.iterdir())) == (4, [])


PACKED, ZSTD = gzip.compress(OLD), zstandard.compress(OLD)


@pytest.mark.parametrize(
    ("name", "sent", "headers", "saved"),
    [
        ("a.csv.gz", PACKED, GZIP, PACKED),
        ("a.TGZ", PACKED, GZIP, PACKED),
        ("a.csv.gz", PACKED, {}, PACKED),
        ("a.csv.gz", gzip.compress(PACKED), GZIP, PACKED),
        ("a.csv.zst", ZSTD, {"Content-Encoding": "zstd"}, ZSTD),
        ("a.csv.zst", gzip.compress(ZSTD[:9]) + gzip.compress(ZSTD[9:]), GZIP, ZSTD),
        ("a.csv", PACKED, GZIP, OLD),
    ],
    ids=range(7),
)
def test_a_file_is_compressed_just_as_its_name_says(server, tmp_path, name, sent, headers, saved):
    server.routes["/"] = serves(sent, headers | ETAG, breaks_after=None if name == "a.csv" else 200_000)
    assert request(url=server.url, save_to=str(tmp_path / name))["body"]["size"] == len(saved)
    assert (tmp_path / name).read_bytes() == saved


def test_what_was_unpacked_on_the_way_is_not_resumed(server, tmp_path):
    server.routes["/"] = serves(PACKED, GZIP | ETAG, breaks_after=200_000)
    with pytest.raises(errors.HttpConnectionError):
        request(url=server.url, save_to=str(tmp_path / "a.csv"))
    assert starts(server) == [0]


def test_an_error_in_place_of_a_compressed_file_is_readable(server, tmp_path):
    server.routes["/"] = reply(404, GZIP, body=gzip.compress(b"No such export"))
    with pytest.raises(errors.HttpStatusError, match="No such export"):
        request(url=server.url, save_to=str(tmp_path / "a.csv.gz"))
