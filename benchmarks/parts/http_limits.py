"""A loop without `rate_limit` against servers whose limits it is not told."""

import json
from collections.abc import Iterator
from functools import partial
from urllib.request import ProxyHandler, build_opener

from benchmarks import http_server
from benchmarks.harness import Bench, Measure, Row, ours, row
from benchmarks.pipelines import loop, reading, stage

_RESULT = {"seconds": "{{stages.work.stats.elapsed_seconds}}", "answer": "{{stages.work.stats.failed}}"}


def limited(kind: str, states_wait: bool, tasks: int, bench: Bench) -> Iterator[Row]:
    source, url = bench.file("items.jsonl", count := bench.size(2_000)), bench.server(http_server.started)
    params = {"kind": kind, "retry_after": states_wait or None}
    fetch = stage("fetch", "http_request", url=f"{url}/limited", params=params)
    stages = loop(fetch, items_per_task=-(-count // tasks), max_failed_records=-1)
    [us] = bench.measure(ours(reading(*stages, result=_RESULT), source=source, times_itself=True), repeat=1)
    with build_opener(ProxyHandler({})).open(f"{url}/counts") as answer:
        counts = json.load(answer)
    at_the_limit = Measure(count / http_server.LIMITS[kind]().rate)
    reached, refused = at_the_limit.seconds / us.seconds, counts["refused"] / sum(counts.values())
    case = f"{count:,} requests from {'one task' if tasks == 1 else 'two tasks'}; the server takes {kind}"
    yield row(
        case + ", and sends Retry-After" * states_wait,
        us,
        "The limit",
        at_the_limit,
        "75% of it, under 15% refused, none failed",
        reached >= 0.75 and refused < 0.15 and not us.answer,
        f"{reached:.0%} of it, {refused:.0%} refused, {us.answer} failed",
    )


_BUCKET, _WINDOW, _IN_FLIGHT = http_server.LIMITS
CASES = {
    "rate": partial(limited, _BUCKET, False, 1),
    "shared_rate": partial(limited, _BUCKET, True, 2),
    "shared_window": partial(limited, _WINDOW, True, 2),
    "in_flight": partial(limited, _IN_FLIGHT, True, 1),
    "shared_in_flight": partial(limited, _IN_FLIGHT, False, 2),
}
