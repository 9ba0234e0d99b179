"""A rate that pipelines share, what guards cost, and the manual's recipe for a language model."""

import json
import resource
import sys
from bisect import bisect_left
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from benchmarks import http_server
from benchmarks.bucket import bucket
from benchmarks.harness import ROOT, Bench, BenchError, Command, Measure, Row, faster, ours, row
from benchmarks.pipelines import loop, reading, stage, transform
from tests.support.chat_server import LATENCY, recipe

RATE, IN_FLIGHT, TICKETS = 20, 256, 3_000
_server = partial(http_server.started, module="tests.support.chat_server")
_PROGRAM = str(Path(sys.executable).with_name("airflow-batch"))


def shared_rate(is_on_s3: bool, bench: Bench) -> Iterator[Row]:
    """The pipelines end one after another, so the others must take up what each leaves."""
    url, counts = bench.server(_server), [bench.size(count) for count in (100, 200, 300)]
    store, env = ("s3://bench/work", bench.server(bucket)) if is_on_s3 else (str(bench.folder()), {})
    ping = stage("ping", "http_request", url=f"{url}/ping") | {"rate_limit": {"rate": f"{RATE}/s", "shared": "vendor"}}

    def run(number: int) -> Measure:
        stages = loop(ping, items=[*range(counts[number])], items_per_task=-(-counts[number] // 2))
        pipeline = {"name": f"pipeline-{number}", "stages": stages, "result": None}
        arguments = [_PROGRAM, "run", "bench.pipeline.json", "--work-dir", store, "--workers", "2"]
        return Command(arguments, {"bench.pipeline.json": json.dumps(pipeline)}, env).run(folders[number], False)

    folders = [bench.folder() for _ in counts]
    with ThreadPoolExecutor(len(counts)) as pool:
        list(pool.map(run, range(len(counts))))
    with build_opener(ProxyHandler({})).open(f"{url}/arrivals") as answer:
        arrivals = json.load(answer)
    if len(arrivals) != sum(counts):
        raise BenchError(f"The server saw {len(arrivals)} requests, and not {sum(counts)}.")
    us, at_the_rate = Measure(arrivals[-1] - arrivals[0]), Measure((len(arrivals) - 1) / RATE)
    used = at_the_rate.seconds / us.seconds
    most = max(bisect_left(arrivals, moment + 2) - place for place, moment in enumerate(arrivals))
    case = f"Three pipelines of two tasks share {RATE} calls a second, {'on S3' if is_on_s3 else 'in a folder'}"
    target, note = "90% of it, never 5% over in 2 s", f"{used:.0%} of it, at most {most} calls in 2 s"
    yield row(case, us, "The rate", at_the_rate, target, used >= 0.9 and most <= 1.05 * 2 * RATE, note)


def expectation(bench: Bench) -> Iterator[Row]:
    """A stage without guards is compiled as ever, so what there is to measure is the cost of one."""
    source = bench.file("items.jsonl", count := bench.size(1_000_000))
    plain = transform("double", "{id: id, value: value * 2}")
    pipelines = (
        reading(*loop(each), result="{{stages.work.stats.succeeded}}")
        for each in (plain | {"expect": "output.value >= 0"}, plain)
    )
    checked, unchecked = bench.race(*(ours(each, source=source) for each in pipelines))
    note = f"{(checked.seconds - unchecked.seconds) / count * 1e6:.1f} µs more for each record"
    yield row(f"A transform with `expect`, {count:,} records", checked, "Itself, without", unchecked, "", True, note)


def _tickets(bench: Bench) -> Path:
    texts = ("Where is my invoice for order {}?", "Parcel {} has not arrived!", "Please close account {}.")
    lines = (json.dumps({"id": n, "text": texts[n % 3].format(n)}) + "\n" for n in range(bench.size(TICKETS)))
    (path := bench.folder() / "tickets.jsonl").write_text("".join(lines))
    return path


def _recipe(bench: Bench, source: Path) -> Command:
    """The whole process is timed, where its peers are timed without their imports."""
    counting = "result: \"{{ length(stages.each-ticket.output[?topic == 'billing']) }}\""
    text = recipe().replace('result: "{{ stages.each-ticket.stats }}"', counting)
    connection = {"conn_type": "http", "host": bench.server(_server), "password": "the-api-key"}
    arguments = [_PROGRAM, "run", "classify.pipeline.yaml", "--work-dir", "store", "--set", f"source={source}"]
    return Command(arguments, {"classify.pipeline.yaml": text}, {"AIRFLOW_CONN_LLM": json.dumps(connection)})


def recipe_cpu(bench: Bench) -> Iterator[Row]:
    def cpu_seconds(source: Path) -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        _recipe(bench, source).run(bench.folder(), False)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    tickets, count = bench.once(_tickets), bench.size(TICKETS)
    # A tenth of the tickets takes as many tasks, so the difference leaves out what it costs to start them.
    some = tickets.read_text().splitlines(keepends=True)[: max(count // 10, 1)]
    (tenth := bench.folder() / "tenth.jsonl").write_text("".join(some))
    whole, part = cpu_seconds(tickets), cpu_seconds(tenth)
    each = Measure(max(whole - part, 1e-6) / (count - len(some)))
    note = f"{whole:.1f} s in all for {count:,} calls, start-up included"
    yield row("The recipe's CPU time for each call", each, "", None, "under 1 ms", each.seconds < 0.001, note)


def recipe_against(tool: str, bench: Bench) -> Iterator[Row]:
    if not (python := ROOT / ".venv" / tool.lower() / "bin/python").exists():
        raise BenchError(f"{tool} is not installed: `make bench` does that.")
    tickets, url = bench.once(_tickets), bench.server(_server)
    # Neither may report on its use, or fetch anything. Whatever tried would get no further than our server.
    env = {"TELEMETRY_ENABLED": "false", "DAFT_ANALYTICS_ENABLED": "0", "HF_HUB_OFFLINE": "1"}
    env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True"}
    env |= {name: url for each in ("http_proxy", "https_proxy") for name in (each, each.upper())}
    env |= {"HOME": ".", "CURATOR_DISABLE_RICH_DISPLAY": "1", "DAFT_PROGRESS_BAR": "0"}
    # Curator counts tokens with a table of which LiteLLM brings a copy.
    env["TIKTOKEN_CACHE_DIR"] = str(next(python.parents[1].glob("lib/*/*/litellm/*/tokenizers"), ""))
    arguments = [str(python), "-I", str(ROOT / "benchmarks/peers/chat.py"), tool.lower(), str(tickets), url]
    peer = Command([*arguments, str(IN_FLIGHT)], env=env, times_itself=True)
    us, them = bench.race(_recipe(bench, tickets), peer, repeat=1)
    case = f"{bench.size(TICKETS):,} structured answers of {LATENCY * 1000:g} ms, {IN_FLIGHT} in flight"
    yield faster(case, us, tool, them, 2, "Its time leaves out its imports")


CASES = {
    "shared_rate": partial(shared_rate, False),
    "shared_rate_on_s3": partial(shared_rate, True),
    "expectation": expectation,
    "recipe_cpu": recipe_cpu,
    "recipe_curator": partial(recipe_against, "Curator"),
    "recipe_daft": partial(recipe_against, "Daft"),
}
