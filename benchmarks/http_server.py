"""A server with unstated limits and large files. It prints its URL, and stops when its standard input closes.

/limited?kind=...  applies the limit of that name, and /counts returns and forgets what it has seen.
/download?mb=...   sends so many megabytes, and /upload counts what it is sent.
"""

import asyncio
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from aiohttp import web

from benchmarks.harness import ROOT, Bench, BenchError
from tests.support.limits import FixedWindow, InFlight, TokenBucket

LATENCY = 0.05
LIMITS: dict[str, Callable[[], Any]] = {
    "80 a second, in bursts of 8": lambda: TokenBucket(80, 8),  # type: ignore[no-untyped-call]
    "80 in each second": lambda: FixedWindow(80),  # type: ignore[no-untyped-call]
    "4 in flight": lambda: InFlight(4, LATENCY),  # type: ignore[no-untyped-call]
}


@contextmanager
def started(bench: Bench, module: str = "benchmarks.http_server") -> Iterator[str]:
    command = [sys.executable, "-m", module]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        if not (url := server.stdout and server.stdout.readline().strip()):
            raise BenchError("The HTTP server did not start.")
        yield url


class _Limited:
    def __init__(self) -> None:
        self._limit: Any = None
        self._counts: Counter[str] = Counter()

    async def answer(self, request: web.Request) -> web.Response:
        self._limit = self._limit or LIMITS[request.query["kind"]]()
        if not self._limit.admits(time.monotonic(), self._counts["in_flight"]):
            self._counts["refused"] += 1
            return web.Response(status=429, headers={"Retry-After": "1"} if "retry_after" in request.query else None)
        self._counts.update(["accepted", "in_flight"])
        await asyncio.sleep(LATENCY)
        self._counts["in_flight"] -= 1
        return web.json_response(1)

    async def counts(self, request: web.Request) -> web.Response:
        counts, self._counts, self._limit = self._counts, Counter(), None
        return web.json_response({name: counts[name] for name in ("accepted", "refused")})


async def _download(request: web.Request) -> web.StreamResponse:
    block, count = random.Random(0).randbytes(1 << 20), int(request.query["mb"])
    response = web.StreamResponse(headers={"Content-Length": str(count * len(block))})
    await response.prepare(request)
    for _ in range(count):
        await response.write(block)
    return response


async def _upload(request: web.Request) -> web.Response:
    size = 0
    async for chunk in request.content.iter_any():
        size += len(chunk)
    return web.json_response({"mb": size >> 20})


async def _serve() -> None:
    app, limited = web.Application(), _Limited()
    routes = {"/limited": limited.answer, "/counts": limited.counts, "/download": _download, "/upload": _upload}
    app.add_routes(web.route("*", path, handler) for path, handler in routes.items())
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(_serve())
