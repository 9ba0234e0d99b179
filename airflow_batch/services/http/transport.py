"""Sends one request and reads its response, over kept-alive connections."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from functools import lru_cache

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from airflow_batch.errors import BatchError, LimitError, ServiceError
from airflow_batch.services.http.download import Download
from airflow_batch.services.http.errors import HttpConnectionError, HttpError, HttpTimeoutError
from airflow_batch.services.http.messages import Request, Response
from airflow_batch.services.http.multipart import Multipart
from airflow_batch.services.http.routes import Route
from airflow_batch.settings import MB, settings

_KEEP_ALIVE = 4
"""Seconds. Many servers close an idle connection after 5, and a POST that meets that moment cannot be repeated."""
_NEVER_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)


class Transport:
    """Lives on one event loop."""

    def __init__(self) -> None:
        self._limit_mb = settings().max_record_mb
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE),
            cookie_jar=aiohttp.DummyCookieJar(),
            max_field_size=64 * 1024,
        )

    async def close(self) -> None:
        await self._session.close()

    async def send(self, request: Request, credentials: Mapping[str, str], route: Route) -> Response:
        """The request's timeout covers it all. But while a file goes up or down, it only limits each silence."""
        origin, limit, answer = request.url.origin, asyncio.timeout(request.timeout), None
        upload = _Upload(request.content, limit, request.timeout) if isinstance(request.content, Multipart) else None
        try:
            try:
                async with limit:
                    answer = await self._session.request(
                        request.method,
                        URL(request.url.text, encoded=True),
                        headers={**credentials, **request.headers},
                        data=upload or request.content,
                        allow_redirects=False,
                        ssl=route.tls(origin),
                        timeout=_connect_timeout(request.timeout),
                        proxy=route.proxy(origin),
                    )
                    response = _head(request, answer)
                    if (download := _download_of(response)) is None:
                        response.content = await self._read(answer, request)
                        return response
            except (aiohttp.ClientError, OSError) as cause:
                raise (upload and upload.file_error) or _failure(request, cause) from None
            finally:
                if upload:
                    upload.limit = None
            response.saved = await _save(download, answer, request)
            return response
        finally:
            if answer is not None:
                answer.release()

    async def _read(self, answer: aiohttp.ClientResponse, request: Request) -> bytes:
        chunks, room = [], self._limit_mb * MB
        while chunk := await answer.content.readany():
            chunks.append(chunk)
            if (room := room - len(chunk)) < 0:
                raise LimitError(
                    f"The response to {request} is larger than {self._limit_mb} MB. "
                    "Use `paginate` or `save_to`, or raise [batch] max_record_mb."
                )
        return b"".join(chunks)


class _Upload(aiohttp.Payload):
    """Each block that the server takes gives the request its whole timeout again."""

    def __init__(self, multipart: Multipart, limit: asyncio.Timeout, timeout: float) -> None:
        super().__init__(multipart)
        self._multipart, self._size, self._timeout = multipart, multipart.size, timeout
        self.limit: asyncio.Timeout | None = limit
        self.file_error: BatchError | None = None
        """aiohttp reports whatever goes wrong in `write` as a lost connection."""

    async def write(self, writer: AbstractStreamWriter) -> None:
        try:
            async with aclosing(self._multipart.blocks()) as blocks:
                async for block in blocks:
                    if self.limit and not self.limit.expired():
                        self.limit.reschedule(asyncio.get_running_loop().time() + self._timeout)
                    await writer.write(block)
        except BatchError as error:
            self.file_error = error
            raise

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        raise TypeError("An upload is only streamed")


def _head(request: Request, answer: aiohttp.ClientResponse) -> Response:
    headers: dict[str, str] = {}
    for raw_name, raw_value in answer.raw_headers:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode(errors="replace")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    reason = answer.reason or ""
    return Response(request, answer.status, reason if reason.isascii() else "", headers)


def _download_of(response: Response) -> Download | None:
    """Where the body goes, unless it is an error's, or says that the file is not ready."""
    if (download := response.request.download) is None or not 200 <= response.status < 300:
        return None
    head = {"status_code": response.status, "headers": response.headers, "body": None}
    return download if download.condition is None or download.condition(head) else None


async def _save(download: Download, answer: aiohttp.ClientResponse, request: Request) -> dict[str, object]:
    async def chunks() -> AsyncIterator[bytes]:
        while True:
            try:
                async with asyncio.timeout(request.timeout):
                    chunk = await answer.content.readany()
            except (aiohttp.ClientError, OSError) as cause:
                raise _failure(request, cause) from None
            if not chunk:
                return
            yield chunk

    try:
        return await download.save(chunks(), answer.content_length)
    except ServiceError as error:
        request.mark_as_done(error)
        raise


@lru_cache(maxsize=16)
def _connect_timeout(timeout: float) -> aiohttp.ClientTimeout:
    """It ends a little before the request's own, so that a request that never left is known as such."""
    return aiohttp.ClientTimeout(connect=0.9 * timeout, ceil_threshold=math.inf)


def _failure(request: Request, cause: Exception) -> HttpError:
    error: HttpError
    if isinstance(cause, aiohttp.ConnectionTimeoutError):
        error = HttpTimeoutError(f"{request} timed out: no connection was made within {request.timeout:g} s.")
    elif isinstance(cause, TimeoutError):
        error = HttpTimeoutError(f"{request} timed out after {request.timeout:g} s.")
    else:
        error = HttpConnectionError(f"{request} failed: {_describe(cause)}")
    error.unreachable = isinstance(cause, _NEVER_CONNECTED)
    error.repeatable = error.unreachable or request.is_idempotent
    if isinstance(cause, aiohttp.ClientSSLError):
        error.attempts = 1  # A certificate is not mended within seconds.
    return error


def _describe(error: Exception) -> str:
    """aiohttp's own texts may quote the query, the proxy's login, or a stretch of what the server sent."""
    match error:
        case aiohttp.ClientConnectorError():
            return str(error).replace(" ssl:default", "")
        case aiohttp.ClientHttpProxyError():
            return f"the proxy answered {error.status}."
        case aiohttp.ClientResponseError():
            return "the answer is not valid HTTP."
        case aiohttp.ClientPayloadError():
            return "the response was cut off or damaged."
        case aiohttp.InvalidURL():
            return "its address, or the proxy's, is not valid."
        case _:
            return "the connection was lost."
