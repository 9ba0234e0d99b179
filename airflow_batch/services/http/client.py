"""One stage's HTTP calls in one task: logins, redirects, polls and pages."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import msgspec

from airflow_batch.errors import BatchError, ServiceError
from airflow_batch.retries import with_retries
from airflow_batch.services.http import media
from airflow_batch.services.http.endpoint import Endpoint
from airflow_batch.services.http.errors import HttpResponseError
from airflow_batch.services.http.messages import Request, Response
from airflow_batch.services.http.pages import Pages
from airflow_batch.services.http.polling import Polling
from airflow_batch.services.http.refusals import check_body
from airflow_batch.services.http.resuming import Transfer
from airflow_batch.services.http.throttle import Throttle
from airflow_batch.services.http.transport import Transport
from airflow_batch.services.secrets import MASK, is_sensitive
from airflow_batch.values import decode, to_text

_MAX_TOKENS = 3
"""For one request. Under load, a new token may have been replaced again by the time that it is used."""
_REDIRECTS = (301, 302, 303, 307, 308)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Guards:
    """What a stage's `expect` and `budget` ask of the responses that the engine does not see."""

    expects: bool = False
    """The stage has `expect`, so a body that reports a failure is left to that."""
    check_page: Callable[[Any], None] = lambda page: None
    charge_poll: Callable[[Any], None] = lambda answer: None


class Client:
    """Makes one stage's calls.

    `pace` waits for the stage's rate limit. The caller has done so for each call's first request. It is given False
    for a request that has had a turn already. `stage_timeout` is the time that the engine gives to one call.
    """

    def __init__(self, pace: Callable[..., Awaitable[None]], stage_timeout: float | None, guards: Guards) -> None:
        self._pace, self._guards = pace, guards
        self._endpoints: dict[str | None, Endpoint] = {}
        self._said: set[str] = set()

        # Limits mostly go by login. The cache is bounded, since each record may name another host.
        @lru_cache(maxsize=1024)
        def throttle(conn_id: str | None, origin: str) -> Throttle:
            return Throttle(origin, pace, stage_timeout / 2 if stage_timeout else None)

        self._throttle = throttle

    async def prepare(self) -> None:
        self._transport = Transport()

    async def clean(self) -> None:
        if hasattr(self, "_transport"):
            await self._transport.close()

    def endpoint(self, conn_id: str | None) -> Endpoint:
        if conn_id not in self._endpoints:
            self._endpoints[conn_id] = Endpoint.of(conn_id)
        return self._endpoints[conn_id]

    async def call(
        self, endpoint: Endpoint, request: Request, ok: Collection[int], polling: Polling | None
    ) -> dict[str, Any]:
        """The response as `{status_code, headers, body}`."""
        with _masking_errors(endpoint):
            response = await self._fetch_when_ready(endpoint, request, ok, polling)
            output = self._masked(endpoint, self._output(endpoint, response))
            self._check_body(endpoint, response, output["body"])
            return output

    async def paginate(
        self,
        endpoint: Endpoint,
        request: Request,
        ok: Collection[int],
        polling: Polling | None,
        pages: Pages,
        collect: Callable[[list[Any]], None],
    ) -> None:
        """Hands the items of each page to `collect`."""
        with _masking_errors(endpoint):
            response = await self._fetch_when_ready(endpoint, request, ok, polling)
            while True:
                page = self._output(endpoint, response)
                masked = self._masked(endpoint, page)
                self._check_body(endpoint, response, masked["body"])
                self._guards.check_page(masked)
                collect(pages.items(masked))
                # The masked page goes first, as errors quote it. But a link may need the token that it carries.
                if (lead := pages.lead(masked)) is None:
                    return
                request = pages.turn(response.request, lead if masked is page else pages.lead(page) or lead)
                response = await self._fetch_further(endpoint, request, ok)

    async def _fetch_when_ready(
        self, endpoint: Endpoint, request: Request, ok: Collection[int], polling: Polling | None
    ) -> Response:
        response = await self._fetch(endpoint, request, ok)
        while polling and not polling.holds(output := self._masked(endpoint, self._output(endpoint, response))):
            self._guards.charge_poll(output)
            self._check_body(endpoint, response, output["body"], polling.awaited)
            body = endpoint.secrets.mask_message(to_text(output["body"]))
            situation = f"`until` does not hold for {request}, which answered {response.status}: {body:.200}"
            self._say_once(logging.INFO, "Waiting, as %s", endpoint.secrets.mask_message(situation))
            await polling.pause(situation)
            response = await self._fetch_further(endpoint, request, ok)
        return response

    async def _fetch_further(self, endpoint: Endpoint, request: Request, ok: Collection[int]) -> Response:
        """A later page or poll. It is retried by itself, since the requests before it need no repeating."""

        async def fetch() -> Response:
            await self._pace()
            try:
                return await self._fetch(endpoint, request, ok)
            except ServiceError as error:
                if request.on_lost_answer and not error.unreachable:
                    request.on_lost_answer()
                raise

        try:
            return await with_retries(fetch, None, asyncio.sleep)
        except ServiceError as error:
            error.attempts = 1
            request.mark_as_done(error)
            raise

    async def _fetch(self, endpoint: Endpoint, request: Request, ok: Collection[int]) -> Response:
        """The accepted response that a request leads to."""
        first, at_home = request, True
        try:
            for _ in range(endpoint.max_redirects + 1):
                send = partial(self._send, endpoint, ok, at_home)
                if request.download:
                    transfer = Transfer(request.download, send, self._pace, partial(self._check_file, endpoint))
                    response = await transfer.run(request)
                else:
                    response = await send(request)
                if 200 <= response.status < 300 or response.status in ok:
                    return response
                if response.status in _REDIRECTS and not endpoint.follows_redirects:
                    return response
                if (redirected := _redirected(response)) is None:
                    refusal = response.error(endpoint.secrets)
                    if response.pushes_back:
                        refusal.attempts = 1  # The throttle has made all the attempts that are worth making.
                    raise refusal
                request = redirected
                if not (at_home := at_home and request.url.origin == first.url.origin):
                    request = _for_another_host(endpoint, request)
                await self._pace()
        except ServiceError as error:
            if request.method != first.method:
                first.mark_as_done(error)  # The POST went through. Only the fetching of its result failed.
            raise
        raise HttpResponseError(f"{first} was redirected more than {endpoint.max_redirects} times.")

    async def _send(self, endpoint: Endpoint, ok: Collection[int], at_home: bool, request: Request) -> Response:
        exchange = partial(self._send_logged_in if at_home else self._send_abroad, endpoint, request)
        return await self._throttle(endpoint.conn_id, request.url.origin).send(exchange, ok)

    async def _send_abroad(self, endpoint: Endpoint, request: Request) -> Response:
        return await self._transport.send(request, {}, replace(endpoint.route, own_tls=None))

    async def _send_logged_in(self, endpoint: Endpoint, request: Request) -> Response:
        if (tokens := endpoint.tokens) is None:
            return await self._transport.send(request, endpoint.headers, endpoint.route)
        for attempt in range(_MAX_TOKENS):
            # Calls that waited for a token take a new turn, or they would all leave at once when it arrives.
            needs_turn = attempt or tokens.is_due
            token = await tokens.current(self._transport, endpoint.route, request.timeout)
            if needs_turn:
                await self._pace(bool(attempt))
            credentials = {**endpoint.headers, "authorization": f"Bearer {token}"}
            response = await self._transport.send(request, credentials, endpoint.route)
            if response.status != 401:
                tokens.accepted(token)
                break
            if not tokens.rejected(token):
                break
        return response

    def _check_body(self, endpoint: Endpoint, response: Response, body: Any, ignored: Collection[str] = ()) -> None:
        if not self._guards.expects:
            check_body(response, body, endpoint.secrets, ignored)

    def _check_file(self, endpoint: Endpoint, response: Response, content: bytes) -> None:
        """An API that reports a failure with status 200 does so in place of a file too."""
        if media.is_json(response.headers.get("content-type", "").lower()):
            with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
                self._check_body(endpoint, response, decode(content))

    def _output(self, endpoint: Endpoint, response: Response) -> dict[str, Any]:
        output = response.output(endpoint.secrets)
        if response.is_invalid_text:
            self._say_once(logging.WARNING, "A response is not valid text in its charset, so its body is base64.")
        return output

    def _masked(self, endpoint: Endpoint, output: dict[str, Any]) -> dict[str, Any]:
        if endpoint.base and "set-cookie" in output["headers"]:
            output["headers"]["set-cookie"] = MASK  # A session that the login opened is as good as the login.
        masked: dict[str, Any] = endpoint.secrets.mask_data(output)
        if masked is not output:
            self._say_once(logging.WARNING, "A response holds a credential. The output has %s in its place.", MASK)
        return masked

    def _say_once(self, level: int, message: str, *arguments: object) -> None:
        if message not in self._said:
            self._said.add(message)
            log.log(level, message, *arguments)


@contextmanager
def _masking_errors(endpoint: Endpoint) -> Iterator[None]:
    try:
        yield
    except BatchError as error:
        error.args = tuple(endpoint.secrets.mask_message(part) if type(part) is str else part for part in error.args)
        raise


def _redirected(response: Response) -> Request | None:
    """The request that a redirect asks for. Browsers turn a POST into a GET on 301 and 302, which loses the write."""
    request, status, location = response.request, response.status, response.headers.get("location")
    if location and (status in (307, 308) or (status in _REDIRECTS and request.method in ("GET", "HEAD"))):
        return replace(request, url=request.url.follow(location))
    if location and status == 303:
        headers = {name: value for name, value in request.headers.items() if name != "content-type"}
        return Request("GET", request.url.follow(location), headers, request.timeout, download=request.download)
    return None


def _for_another_host(endpoint: Endpoint, request: Request) -> Request:
    if endpoint.secrets.are_in(request.url.text):
        raise HttpResponseError(f"A redirect to {request.url.origin} is not followed, since its URL holds a secret.")
    headers = {name: value for name, value in request.headers.items() if not is_sensitive(name) and name != "host"}
    return replace(request, headers=headers)
