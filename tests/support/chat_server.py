"""A server on loopback that speaks the chat completions protocol, and the manual's recipe that calls it.

`python -m tests.support.chat_server` serves from a process of its own, for benchmarks: it prints its URL, and stops
when its standard input closes. There, `/arrivals` returns and forgets the times at which `/ping` was asked.
"""

import asyncio
import json
import re
import sys
import time
from pathlib import Path

from aiohttp import web

PATH = "/v1/chat/completions"
LATENCY = 0.05
USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


def recipe() -> str:
    manual = (Path(__file__).parents[2] / "docs/guards.md").read_text()
    return str(re.findall(r"```yaml file=classify.pipeline.yaml\n(.*?)```", manual, re.S)[0])


def completion(request: dict[str, object], content: str) -> dict[str, object]:
    choice = {"index": 0, "message": {"role": "assistant", "content": content}, "finish_reason": "stop"}
    facts = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": request["model"]}
    return {**facts, "choices": [choice], "usage": USAGE}


def label(text: str) -> dict[str, object]:
    return {"topic": "billing" if "invoice" in text else "other", "urgent": "!" in text}


async def _chat(request: web.Request) -> web.Response:
    asked = await request.json()
    await asyncio.sleep(LATENCY)
    # Curator first asks for a person, to learn whether the server gives structured answers.
    is_probe = "age" in asked.get("response_format", {}).get("json_schema", {}).get("schema", {}).get("properties", {})
    answer = {"name": "Ada", "age": 36} if is_probe else label(json.dumps(asked["messages"][-1:]))
    return web.json_response(completion(asked, json.dumps(answer)))


async def _serve() -> None:
    times: list[float] = []

    async def ping(request: web.Request) -> web.Response:
        times.append(time.monotonic())
        return web.json_response(1)

    async def arrivals(request: web.Request) -> web.Response:
        response = web.json_response(times)
        times.clear()
        return response

    app = web.Application()
    app.add_routes([web.post(PATH, _chat), web.get("/ping", ping), web.get("/arrivals", arrivals)])
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(_serve())
