"""Sends one request and reads its response, over kept-alive connections."""

import asyncio
import math
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from airflow_batch.errors import LimitError
from airflow_batch.services.http.errors import HttpConnectionError, HttpError, HttpTimeoutError
from airflow_batch.services.http.messages import Request, Response
from airflow_batch.settings import MB, settings

_KEEP_ALIVE = 4
"""Seconds. Many servers close an idle connection after 5, and a POST that meets that moment cannot be repeated."""
_NEVER_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)


@dataclass(frozen=True)
class Route:
    """How a server is reached. By default, through the environment's proxy, trusting the system's certificates."""

    tls: ssl.SSLContext | bool = True
    proxies: Mapping[str, str] = field(default_factory=dict)
    """By scheme."""

    def proxy(self, origin: str) -> str | None:
        return self.proxies.get(origin.partition(":")[0]) or _environment_proxy(origin)


@lru_cache(maxsize=256)
def _environment_proxy(origin: str) -> str | None:
    """aiohttp's own `trust_env` goes to a thread twice for each request, and sends the logins in ~/.netrc."""
    scheme, _, host = origin.partition("://")
    proxy = None if proxy_bypass(host) else getproxies().get(scheme)
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"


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
        try:
            async with (
                asyncio.timeout(request.timeout),
                self._session.request(
                    request.method,
                    URL(request.url.text, encoded=True),
                    headers={**credentials, **request.headers},
                    data=request.body,
                    allow_redirects=False,
                    ssl=route.tls,
                    timeout=_connect_timeout(request.timeout),
                    proxy=route.proxy(request.url.origin),
                ) as answer,
            ):
                content = await self._read(answer, request)
        except (aiohttp.ClientError, OSError) as cause:
            raise _failure(request, cause) from None
        headers: dict[str, str] = {}
        for raw_name, raw_value in answer.raw_headers:
            name, value = raw_name.decode("latin-1").lower(), raw_value.decode(errors="replace")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        reason = answer.reason or ""
        return Response(request, answer.status, reason if reason.isascii() else "", headers, content)

    async def _read(self, answer: aiohttp.ClientResponse, request: Request) -> bytes:
        chunks, room = [], self._limit_mb * MB
        while chunk := await answer.content.readany():
            chunks.append(chunk)
            if (room := room - len(chunk)) < 0:
                raise LimitError(
                    f"The response to {request} is larger than {self._limit_mb} MB. "
                    "Ask for it in pages with `paginate`, or raise [batch] max_record_mb."
                )
        return b"".join(chunks)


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
