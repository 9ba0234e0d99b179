"""One stage's HTTP calls in one task: logins, redirects and pages."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from airflow_batch.errors import BatchError
from airflow_batch.retries import with_retries
from airflow_batch.services.http.endpoint import Endpoint
from airflow_batch.services.http.errors import HttpError, HttpResponseError
from airflow_batch.services.http.messages import Request, Response
from airflow_batch.services.http.pages import Pages
from airflow_batch.services.http.transport import Route, Transport
from airflow_batch.services.secrets import MASK, is_sensitive

MAX_REDIRECTS = 10
_MAX_TOKENS = 3
"""For one request. Under load, a new token may have been replaced again by the time that it is used."""

log = logging.getLogger(__name__)


class Client:
    """`pace` waits for the stage's rate limit. The caller has done so for each call's first request."""

    def __init__(self, pace: Callable[[], Awaitable[None]]) -> None:
        self._pace = pace
        self._endpoints: dict[str | None, Endpoint] = {None: Endpoint()}
        self._has_masked = False

    async def prepare(self) -> None:
        self._transport = Transport()

    async def clean(self) -> None:
        if hasattr(self, "_transport"):
            await self._transport.close()

    def endpoint(self, conn_id: str | None) -> Endpoint:
        if conn_id not in self._endpoints:
            self._endpoints[conn_id] = Endpoint.of(str(conn_id))
        return self._endpoints[conn_id]

    async def call(self, endpoint: Endpoint, request: Request, ok: Collection[int]) -> dict[str, Any]:
        """The response as `{status_code, headers, body}`."""
        with _masking_errors(endpoint):
            response = await self._fetch(endpoint, request, ok)
            return self._masked(endpoint, response.output(endpoint.secrets))

    async def paginate(
        self,
        endpoint: Endpoint,
        request: Request,
        ok: Collection[int],
        formulas: Mapping[str, Callable[[Any], Any]],
        collect: Callable[[list[Any]], None],
    ) -> None:
        """Hands the items of each page to `collect`."""
        pages = Pages(request.url, formulas)
        with _masking_errors(endpoint):
            response = await self._fetch(endpoint, request, ok)
            while True:
                page = response.output(endpoint.secrets)
                masked = self._masked(endpoint, page)
                collect(pages.items(masked))
                # The masked page goes first, as errors quote it. But a link may need the token that it carries.
                if (lead := pages.lead(masked)) is None:
                    return
                request = replace(request, url=pages.turn(response.request.url, pages.lead(page) or lead))
                response = await self._fetch_later_page(endpoint, request, ok)

    async def _fetch_later_page(self, endpoint: Endpoint, request: Request, ok: Collection[int]) -> Response:
        async def fetch() -> Response:
            await self._pace()
            return await self._fetch(endpoint, request, ok)

        try:
            return await with_retries(fetch, None, asyncio.sleep)
        except HttpError as error:
            error.attempts = 1  # It has had its attempts, and the earlier pages need no more.
            _after_an_effect(request, error)
            raise

    async def _fetch(self, endpoint: Endpoint, request: Request, ok: Collection[int]) -> Response:
        """The accepted response that a request leads to."""
        first, at_home = request, True
        try:
            for _ in range(MAX_REDIRECTS + 1):
                if at_home:
                    response = await self._send_logged_in(endpoint, request)
                else:
                    response = await self._transport.send(request, {}, Route(proxies=endpoint.route.proxies))
                if 200 <= response.status < 300 or response.status in ok:
                    return response
                if (redirected := _redirected(response)) is None:
                    raise response.error(endpoint.secrets)
                request = redirected
                if not (at_home := at_home and request.url.origin == first.url.origin):
                    request = _for_another_host(endpoint, request)
                await self._pace()
        except HttpError as error:
            if request.method != first.method:
                _after_an_effect(first, error)  # The POST went through. Only the fetching of its result failed.
            raise
        raise HttpResponseError(f"{first} was redirected more than {MAX_REDIRECTS} times.")

    async def _send_logged_in(self, endpoint: Endpoint, request: Request) -> Response:
        if (tokens := endpoint.tokens) is None:
            return await self._transport.send(request, endpoint.headers, endpoint.route)
        for attempt in range(_MAX_TOKENS):
            # Calls that waited for a token take a new turn, or they would all leave at once when it arrives.
            needs_turn = attempt or tokens.is_due
            token = await tokens.current(self._transport, endpoint.route, request.timeout)
            if needs_turn:
                await self._pace()
            credentials = {**endpoint.headers, "authorization": f"Bearer {token}"}
            response = await self._transport.send(request, credentials, endpoint.route)
            if response.status != 401:
                tokens.accepted(token)
                break
            if not tokens.rejected(token):
                break
        return response

    def _masked(self, endpoint: Endpoint, output: dict[str, Any]) -> dict[str, Any]:
        if endpoint.base and "set-cookie" in output["headers"]:
            output["headers"]["set-cookie"] = MASK  # A session that the login opened is as good as the login.
        masked: dict[str, Any] = endpoint.secrets.mask_data(output)
        if masked is not output and not self._has_masked:
            self._has_masked = True
            log.warning("A response holds a secret of its connection. The output has %s in its place.", MASK)
        return masked


@contextmanager
def _masking_errors(endpoint: Endpoint) -> Iterator[None]:
    try:
        yield
    except BatchError as error:
        error.args = tuple(endpoint.secrets.mask_message(part) if type(part) is str else part for part in error.args)
        raise


def _after_an_effect(done: Request, error: HttpError) -> None:
    """Marks an error that came after the request `done` was carried out, since a new call would send that again."""
    if not done.is_idempotent:
        error.repeatable = error.unreachable = False


def _redirected(response: Response) -> Request | None:
    """The request that a redirect asks for. Browsers turn a POST into a GET on 301 and 302, which loses the write."""
    request, status, location = response.request, response.status, response.headers.get("location")
    if location and (status in (307, 308) or (status in (301, 302, 303) and request.method in ("GET", "HEAD"))):
        return replace(request, url=request.url.follow(location))
    if location and status == 303:
        headers = {name: value for name, value in request.headers.items() if name != "content-type"}
        return Request("GET", request.url.follow(location), headers, None, request.timeout)
    return None


def _for_another_host(endpoint: Endpoint, request: Request) -> Request:
    if endpoint.secrets.mask_data(request.url.text) != request.url.text:
        raise HttpResponseError(f"A redirect to {request.url.origin} is not followed, since its URL holds a secret.")
    headers = {name: value for name, value in request.headers.items() if not is_sensitive(name) and name != "host"}
    return replace(request, headers=headers)
