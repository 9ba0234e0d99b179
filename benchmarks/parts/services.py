"""HTTP, SQL and `BatchProcessor`, each by the time of its loop alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from benchmarks.harness import Bench, BenchError, Command, Row, call, faster, ours, row
from benchmarks.http_server import started
from benchmarks.pipelines import loop, reading, stage, transform
from benchmarks.timed import IN_FLIGHT, INSERT

DELAY = 0.02
_SECONDS = "{{stages.work.stats.elapsed_seconds}}"


_http_server = partial(started, module="tests.support.http_server")


@contextmanager
def _postgres(bench: Bench) -> Iterator[Any]:
    from tests.support.postgres import Postgres, find_binaries

    if not find_binaries():  # type: ignore[no-untyped-call]
        raise BenchError("PostgreSQL is not installed.")
    with Postgres(durable=True) as postgres:  # type: ignore[no-untyped-call]
        postgres.execute("CREATE TABLE items (id text PRIMARY KEY, name text, value int)")
        yield postgres


def http(bench: Bench) -> Iterator[Row]:
    source = bench.file("items.jsonl", count := bench.size(32_000))
    url = f"{bench.server(_http_server)}/echo?delay={DELAY}"
    fetch = stage("fetch", "http_request", url=url, params={"value": "{{context.item.value}}"})
    stages = loop(fetch, transform("pick", "to_number(body.query.value)"), max_parallel=IN_FLIGHT)
    pipeline = reading(*stages, result={"seconds": _SECONDS, "answer": "{{sum(stages.work.output)}}"})
    us, them = bench.race(
        ours(pipeline, source=source, times_itself=True), call("timed:aiohttp_workers", source, url, times_itself=True)
    )
    rate, possible = count / us.seconds, IN_FLIGHT / DELAY
    case, target = f"{count:,} requests of {DELAY * 1000:g} ms, {IN_FLIGHT} in flight", f"75% of {possible:,.0f}/s"
    yield row(case, us, "aiohttp", them, target, rate >= 0.75 * possible, f"{rate:,.0f}/s, {rate / possible:.0%}")


def _take_rows(postgres: Any) -> Any:
    stored = postgres.execute("SELECT count(*), md5(string_agg(items::text, ',' ORDER BY id)) FROM items")
    postgres.execute("TRUNCATE items")
    return stored


def sql(bench: Bench) -> Iterator[Row]:
    source, postgres = bench.file("items.jsonl", count := bench.size(100_000)), bench.server(_postgres)
    options: dict[str, Any] = {"times_itself": True, "effects": partial(_take_rows, postgres)}

    def inserting(**keys: Any) -> Command:
        insert = stage("insert", "sql", conn_id="db", query=INSERT, params="{{record.value}}") | keys
        pipeline = reading(*loop(insert, parallel=False), result={"seconds": _SECONDS, "answer": None})
        return ours(pipeline, source=source, env={"AIRFLOW_CONN_DB": postgres.connection()}, **options)

    peer = call("timed:psycopg_commits", source, postgres.url(), **options)
    bulk, single, plain = bench.race(inserting(bulk={"size": 1000}), inserting(), peer, repeat=1)
    case = f"{count:,} rows into PostgreSQL, in groups of 1,000"
    yield faster(case, bulk, "Itself, with a commit per row", single, 10)
    yield faster(case, bulk, "psycopg, with a commit per row", plain, 10)


def processor(bench: Bench) -> Iterator[Row]:
    count = bench.size(1_000_000)
    us, them = bench.race(*(call(f"timed:{who}_processor", count, times_itself=True) for who in ("our", "powertools")))
    yield faster(f"BatchProcessor, {count:,} records", us, "aws-lambda-powertools", them, 2)


CASES = {"http": http, "sql": sql, "processor": processor}
