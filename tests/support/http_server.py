"""An HTTP server on loopback, whose routes a test supplies and which records what it was asked.

    with HttpServer() as server:
        server.routes["/users"] = lambda request: {"id": request.query["id"]}
        monkeypatch.setenv("AIRFLOW_CONN_API", server.connection(password="token"))

`python -m tests.support.http_server` serves from a process of its own, for benchmarks: it prints its URL, and stops
when its standard input closes.
"""

import asyncio
import inspect
import json
import sys
import threading
import time
from base64 import b64encode
from dataclasses import dataclass
from itertools import count
from typing import Any

from aiohttp import web


@dataclass
class Seen:
    method: str
    target: str
    """The path and query, as they were sent."""
    headers: Any
    body: bytes
    at: float
    client_port: int


class HttpServer:
    """A route takes aiohttp's request and returns, or awaits, a response or a JSON value.

    Any other path echoes the request, after the seconds in its `delay` parameter.
    """

    def __init__(self, tls=None):
        self.routes = {}
        self.seen = []
        self.in_flight = self.most_in_flight = 0
        self._tls = tls

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def connection(self, **fields):
        """The value for an AIRFLOW_CONN_* variable."""
        return json.dumps({"conn_type": "http", "host": self.url, **fields})

    def script(self, path, *answers):
        """Gives these answers in turn, and the last from then on. Each is a route, a status or a JSON value."""
        turns = count()

        def route(request):
            answer = answers[min(next(turns), len(answers) - 1)]
            return (
                answer(request) if callable(answer) else web.Response(status=answer) if type(answer) is int else answer
            )

        self.routes[path] = route

    def asked(self, path):
        return [seen for seen in self.seen if seen.target.partition("?")[0] == path]

    async def _start(self):
        server = web.Server(self._handle, access_log=None, handler_cancellation=True, request_factory=self._request)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self._tls, backlog=1024).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"

    def _request(self, *arguments):
        return web.BaseRequest(*arguments, self._loop, client_max_size=64 << 20)

    async def _handle(self, request):
        port = request.transport.get_extra_info("peername")[1]
        body = await request.read()
        self.seen.append(Seen(request.method, request.raw_path, request.headers, body, time.monotonic(), port))
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            answer = self.routes.get(request.path, echo)(request)
            answer = await answer if inspect.isawaitable(answer) else answer
        finally:
            self.in_flight -= 1
        return answer if isinstance(answer, web.StreamResponse) else web.json_response(answer)


class OAuth:
    """Gives a server a token endpoint, `/token`, and a route that needs a token, `/private`.

    A token stops working after `uses` requests.
    """

    client, secret = "the-client", "the-client-secret"

    def __init__(self, server, uses=sys.maxsize, expires_in=3600):
        self.issued = {}
        """Each token, and the uses that it has left."""
        self._uses, self._expires_in = uses, expires_in
        self.connection = server.connection(login=self.client, password=self.secret, extra={"token_url": "/token"})
        server.routes |= {"/token": self._token, "/private": self._private}

    def _token(self, request):
        if (
            request.headers.get("Authorization")
            != "Basic " + b64encode(f"{self.client}:{self.secret}".encode()).decode()
        ):
            return web.json_response({"error": "invalid_client"}, status=401)
        token = f"access-token-{len(self.issued):04}"
        self.issued[token] = self._uses
        return {"access_token": token, "token_type": "Bearer", "expires_in": self._expires_in}

    def _private(self, request):
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if not self.issued.get(token):
            return web.Response(status=401, text=f"{token} has expired")
        self.issued[token] -= 1
        return echo(request)


async def echo(request):
    if delay := float(request.query.get("delay", 0)):
        await asyncio.sleep(delay)
    return {
        "method": request.method,
        "path": request.path,
        "query": dict(request.query),
        "headers": {name.lower(): value for name, value in request.headers.items()},
        "body": await request.text(),
    }


def reply(status=200, headers=None, **arguments):
    """A route that always gives this answer. The other arguments are those of `web.Response`."""
    return lambda request: web.Response(status=status, headers=headers, **arguments)


def hang_up(request):
    """A route that drops the connection."""
    request.transport.abort()
    return web.Response()


if __name__ == "__main__":
    with HttpServer() as server:
        print(server.url, flush=True)
        sys.stdin.read()
