"""Sends one request and reads its response, over kept-alive connections."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import aclosing
from functools import lru_cache, partial

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from airflow_batch.errors import BatchError, LimitError
from airflow_batch.services.http import codings
from airflow_batch.services.http.errors import HttpConnectionError, HttpError, HttpTimeoutError
from airflow_batch.services.http.messages import Request, Response
from airflow_batch.services.http.multipart import Multipart
from airflow_batch.services.http.routes import Route
from airflow_batch.settings import MB, settings

_KEEP_ALIVE = 4
"""Seconds. Many servers close an idle connection after 5, and a POST that meets that moment cannot be repeated."""
_DOWNLOAD_BUFFER = MB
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
        receiver = request.receiver
        is_raw = receiver is not None and receiver.download.stays_compressed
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
                        auto_decompress=not is_raw,
                        read_bufsize=_DOWNLOAD_BUFFER if receiver else None,
                        middlewares=(partial(_noting_loss, request.on_lost_answer),) if request.on_lost_answer else (),
                    )
                    response = _head(request, answer)
                    if not (receiver and receiver.takes(response)):
                        # A part of some other file than the one that was begun is of no use, and may be large.
                        if not (receiver and response.status == 206 and "if-range" in request.headers):
                            response.content = await self._read(
                                answer, request, is_raw and codings.is_gzip(response.headers)
                            )
                        return response
            except (aiohttp.ClientError, OSError) as cause:
                raise (upload and upload.file_error) or _failure(request, cause) from None
            finally:
                if upload:
                    upload.limit = None
            await receiver.receive(response, _chunks(answer, request))
            response.is_received = True
            return response
        finally:
            if answer is not None:
                answer.release()

    async def _read(self, answer: aiohttp.ClientResponse, request: Request, unpacks: bool) -> bytes:
        chunks, room, gunzip = [], self._limit_mb * MB, codings.Gunzip() if unpacks else None
        while chunk := await answer.content.readany():
            blocks: Iterable[bytes] = gunzip.of([chunk]) if gunzip else (chunk,)
            for block in blocks:
                chunks.append(block)
                if (room := room - len(block)) < 0:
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


async def _chunks(answer: aiohttp.ClientResponse, request: Request) -> AsyncIterator[bytes]:
    """The body as it arrives. Unlike `readany`, `readchunk` joins nothing, which would copy each byte once more."""
    if answer.connection and (wire := answer.connection.transport) and hasattr(wire, "max_size"):
        wire.max_size = (
            _DOWNLOAD_BUFFER  # By default asyncio reads 256 KB at a time, which takes more turns of the loop.
        )
    while not answer.content.at_eof():
        try:
            async with asyncio.timeout(request.timeout):
                chunk, _ = await answer.content.readchunk()
        except (aiohttp.ClientError, OSError) as cause:
            raise _failure(request, cause) from None
        yield chunk


async def _noting_loss(
    note: Callable[[], None], request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp sends a GET again by itself if its connection is dropped, which only a middleware gets to see."""
    try:
        return await send(request)
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        if not isinstance(error, _NEVER_CONNECTED):
            note()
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
