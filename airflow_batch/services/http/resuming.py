"""One download's requests: the first, and one for the rest of the file whenever the connection breaks."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from email.utils import parsedate_to_datetime

from airflow_batch.errors import TRANSIENT_ERRORS, ServiceError
from airflow_batch.services.http.download import Download, PartialFile
from airflow_batch.services.http.errors import HttpConnectionError, HttpError, HttpStatusError
from airflow_batch.services.http.messages import Request, Response

PAUSES = (0.0, 1.0, 2.0, 4.0, 8.0, 15.0)
"""Before each request for the rest of a file. They start over whenever the download gets further than it was."""

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")

log = logging.getLogger(__name__)


class Transfer:
    """A download from one URL. It sends requests with `send`, and the transport hands it their responses' bodies.

    `pace` waits for the stage's rate limit. `check` sees the content of a short file, and refuses it by raising.
    """

    def __init__(
        self,
        download: Download,
        send: Callable[[Request], Awaitable[Response]],
        pace: Callable[[], Awaitable[None]],
        check: Callable[[Response, bytes], None],
    ) -> None:
        self.download, self._send, self._pace, self._check = download, send, pace, check
        self._file: PartialFile | None = None
        self._first: Response | None = None
        """The response with which the file began."""

    async def run(self, request: Request) -> Response:
        """The request's response. If that is the file, it is `saved`."""
        request = replace(request, receiver=self)
        if self.download.stays_compressed:
            request.headers = {"accept-encoding": "gzip", **request.headers}
        try:
            try:
                response = await self._send(request)
            except TRANSIENT_ERRORS as error:
                await self._resume(request, error)
            if not (self._file and self._first):
                return response
            if (content := self._file.short_content) is not None:
                self._check(self._first, content)
            self._first.saved, self._file = await self._file.finish(), None
            return self._first
        except ServiceError as error:
            if self._file and not isinstance(error, HttpStatusError):
                request.mark_as_done(error)
            raise
        finally:
            if self._file:
                await self._file.discard()

    def takes(self, response: Response) -> bool:
        """Whether the body is the file's, and is not an error's or says that the file is not ready."""
        if not 200 <= response.status < 300:
            return False
        if self._first and response.status != 200:
            return response.status == 206 and self._continues(response)
        head = {"status_code": response.status, "headers": response.headers, "body": None}
        return self.download.condition is None or self.download.condition(head)

    async def receive(self, response: Response, chunks: AsyncIterator[bytes]) -> None:
        if not (self._file and response.status == 206):
            # A server that sends the whole file again has no ranges, or has a new file.
            stale, self._file, self._first = self._file, PartialFile(self.download, response.headers), response
            if stale:
                await stale.discard()
            self.download.check_size(int(response.headers.get("content-length", 0)))
        await self._file.extend(chunks)
        if response is not self._first and self._file.received < _range_of(response)[1]:
            raise HttpConnectionError(f"{response.request} failed: the server sent only a part of the file.")

    async def _resume(self, request: Request, error: Exception) -> None:
        """Gets the rest of the file after an `error`, or raises."""
        furthest, pauses = 0, iter(PAUSES)
        while self._file and isinstance(error, HttpError) and (version := self._version()):
            if self._file.received > furthest:
                furthest, pauses = self._file.received, iter(PAUSES)
            if (pause := next(pauses, None)) is None:
                error.attempts = 1  # It has had more attempts than any other call gets.
                break
            log.info(
                "The download of %s broke off after %d bytes, and goes on from there.",
                request.url.origin,
                self._file.received,
            )
            await asyncio.sleep(pause)
            await self._pace()
            rest = {"range": f"bytes={self._file.received}-", "if-range": version}
            try:
                response = await self._send(replace(request, headers=request.headers | rest))
            except TRANSIENT_ERRORS as again:
                error = again
                continue
            if response.is_received:
                return
            if response.status not in (502, 503, 504):
                break  # The file has changed, or its link has expired. A new call starts from the beginning.
        raise error

    def _version(self) -> str | None:
        """What tells the server that the rest must be of the very same file. None if it cannot be asked for."""
        assert self._first
        request, headers = self._first.request, self._first.headers
        is_encoded = headers.get("content-encoding", "identity") != "identity"
        if request.method != "GET" or self._first.status != 200 or headers.get("accept-ranges") == "none":
            return None
        if tag := headers.get("etag"):
            # Ranges count the bytes as they are sent, which are not known once aiohttp has unpacked them.
            return None if tag.startswith("W/") or (is_encoded and not self.download.stays_compressed) else tag
        with suppress(KeyError, ValueError, TypeError):
            # A file that was changed within the second of the response may change again under the same date.
            if not is_encoded and parsedate_to_datetime(headers["last-modified"]) < parsedate_to_datetime(
                headers["date"]
            ):
                return headers["last-modified"]
        return None

    def _continues(self, part: Response) -> bool:
        """Whether a part is the rest of the same file. Some servers ignore If-Range, so that is not left to them."""
        assert self._first
        assert self._file
        first, (start, total) = self._first.headers, _range_of(part)
        same = ("etag" if "etag" in first else "last-modified", "content-encoding")
        return (
            start == self._file.received
            and total == int(first.get("content-length", total))
            and all(part.headers.get(name) == first.get(name) for name in same)
        )


def _range_of(part: Response) -> tuple[int, int]:
    """Where a part starts and the size of the whole file, or -1 for both."""
    found = _CONTENT_RANGE.fullmatch(part.headers.get("content-range", ""))
    return (int(found[1]), int(found[2])) if found else (-1, -1)
