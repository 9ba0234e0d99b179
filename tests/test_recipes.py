"""The recipes of docs/recipes.md, day after day. `tests/live` and `tests/cluster` tell the same stories on Airflow."""

import json
import multiprocessing
import os
import re
import signal
from functools import partial
from itertools import count
from pathlib import Path

import pytest
from aiohttp import web

from airflow_batch.components import inbox as inbox_files
from airflow_batch.engine.runners.local import LocalRunner, open_run, redriven
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import load_pipeline
from airflow_batch.store import open_store
from tests.support.brokers import RedisQueue, SqsQueue
from tests.support.http_server import HttpServer
from tests.support.postgres import Postgres
from tests.support.recipes import DAGS, STORIES, Collection, Folder, Services, delivered, inbox, quarantined
from tests.support.redis import redis_server
from tests.support.running import plain

SORTED = ["archive/a.csv", "archive/c.csv", *quarantined("bad.csv")]
NORWAY = {"code": "NO", "name": "Norway", "currency": "NOK"}


@pytest.fixture(scope="module")
def database():
    with Postgres() as postgres:
        yield postgres


@pytest.fixture
def services(database, tmp_path, monkeypatch):
    database.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    with HttpServer() as api:
        services = Services(api, database, tmp_path)
        for name, connection in services.connections.items():
            monkeypatch.setenv(f"AIRFLOW_CONN_{name.upper()}", connection)
        yield services


@pytest.fixture
def run(tmp_path):
    days = count(1)

    def run(name, run_id=None, **given):
        pipeline = load_pipeline(DAGS / f"{name}.pipeline.yaml")
        store = open_store(str(tmp_path / "work"), create=True)
        return plain(LocalRunner(open_run(store, pipeline, run_id or f"day-{next(days)}", given), 1).finish())

    return run


def run_until_killed(function):
    """Calls it in a process that leads a group of its own, so that its workers can be killed with it."""

    def lead():
        os.setsid()
        function()

    (process := multiprocessing.get_context("fork").Process(target=lead)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize("name", STORIES)
def test_day_after_day(name, run, services):
    STORIES[name](partial(run, name), services)


@pytest.mark.slow
def test_an_inbox_on_s3(run, services, s3):
    inbox(partial(run, "inbox"), services, s3)


def test_a_snapshot_that_is_cut_off_deletes_nothing(run, services):
    catalog = Collection(services.api, "/products", range(30))
    rows = ["sku,price", *(f"{sku},1" for sku in range(30))]
    run("supplier-snapshot", source=services.file("snapshot.csv", *rows))

    with pytest.raises(BatchError, match="25 of the 30 records would be removed"):
        run("supplier-snapshot", source=services.file("snapshot.csv", *rows[:6]))
    assert len(catalog.members) == 30


def test_a_day_with_nothing_but_an_old_reject_succeeds(run, services):
    Collection(services.api, "/products", "AB").refused = {"B"}
    source = services.file("snapshot.csv", "sku,price", "A,1", "B,2")

    days = [run("supplier-snapshot", source=source) for _ in range(2)]

    assert [(day["succeeded"], day["skipped"], day["failed"]) for day in days] == [(1, 0, 1), (0, 1, 1)]


def test_the_run_after_a_killed_replay_repeats_events_with_their_idempotency_keys(run, services):
    source = services.file("events.jsonl", *(json.dumps({"id": id, "customer": id % 2}) for id in range(10)))
    group = multiprocessing.Value("i")

    def kill(request):
        os.killpg(group.value, signal.SIGKILL)
        return {}

    def doomed_run():
        group.value = os.getpid()
        run("event-replay", "killed", source=source)

    services.api.script("/events", *[{}] * 5, kill, {})
    run_until_killed(doomed_run)

    assert run("event-replay", source=source) == []
    sent = [(json.loads(seen.body)["id"], seen.headers["Idempotency-Key"]) for seen in services.api.seen]
    applied = [id for id, _ in dict.fromkeys(sent)]
    assert sorted(applied, key=lambda id: id % 2) == [0, 2, 4, 6, 8, 1, 3, 5, 7, 9]
    assert len(sent) > 10


@pytest.fixture
def deliveries(services):
    place = Folder(services.folder)
    for name, rows in {"a": "a,1", "bad": "b,many", "c": "c,3"}.items():
        place.put(f"deliveries/inbox/{name}.csv", f"id,quantity\n{rows}\n")
    return place


@pytest.mark.slow
@pytest.mark.parametrize("resumes", [True, False], ids=["resumed", "abandoned"])
@pytest.mark.parametrize("moment", range(6))
def test_a_crash_before_or_after_any_move_quarantines_no_good_file(moment, resumes, run, services, deliveries):
    given, moments, move = {"folder": deliveries.url("deliveries")}, count(), inbox_files.move

    def die_when_due():
        if next(moments) == moment:
            os.killpg(0, signal.SIGKILL)

    def doomed_move(*arguments, **options):
        die_when_due()
        move(*arguments, **options)
        die_when_due()

    def doomed_run():
        inbox_files.move = doomed_move
        run("inbox", "killed", **given)

    run_until_killed(doomed_run)
    run("inbox", "killed" if resumes else "next", **given)

    assert delivered(deliveries) == SORTED
    assert services.database.execute("SELECT id, quantity FROM deliveries ORDER BY id") == [("a", 1), ("c", 3)]


def test_a_database_that_refuses_the_load_fails_the_run_and_moves_no_file(run, services, deliveries):
    services.database.execute("CREATE TABLE deliveries (id text PRIMARY KEY, quantity int CHECK (quantity > 1))")
    with pytest.raises(BatchError, match="deliveries_quantity_check"):
        run("inbox", folder=deliveries.url("deliveries"))
    assert delivered(deliveries) == ["inbox/a.csv", "inbox/bad.csv", "inbox/c.csv"]

    services.database.execute("DROP TABLE deliveries")
    assert run("inbox", folder=deliveries.url("deliveries")) == {"rows": 2, "rejected": ["bad.csv"]}
    assert delivered(deliveries) == SORTED


def test_a_redrive_after_the_files_have_been_sorted_changes_nothing(run, deliveries, tmp_path):
    result = run("inbox", "monday", folder=deliveries.url("deliveries"))
    stored = StoredRun.find(open_store(str(tmp_path / "work")), "inbox", "monday")

    assert plain(LocalRunner(redriven(stored, load_pipeline(DAGS / "inbox.pipeline.yaml")), 1).finish()) == result
    assert delivered(deliveries) == SORTED


def test_a_failed_mirror_cannot_overwrite_the_rows_of_a_later_run(run, services):
    execute = services.database.execute
    execute("CREATE TABLE tickets (id int PRIMARY KEY, updated_at text CONSTRAINT broken CHECK (false))")
    versions = ({"data": [{"id": 1, "updated_at": f"2026-03-0{day}T00:00:00Z"}], "next": None} for day in (1, 2))
    services.api.script("/tickets", *versions)
    services.api.script("/tickets/1/comments", {"data": [], "next": None})
    with pytest.raises(BatchError, match="broken"):
        run("api-mirror", "monday")
    execute("ALTER TABLE tickets DROP CONSTRAINT broken")
    run("api-mirror", "tuesday")

    with pytest.raises(BatchError, match="run 'tuesday' is newer"):
        run("api-mirror", "monday")
    assert execute("SELECT updated_at FROM tickets") == [("2026-03-02T00:00:00Z",)]


def test_an_inbox_that_was_never_used_is_no_error(run, services):
    (services.folder / "deliveries/inbox").mkdir(parents=True)
    assert run("inbox", folder=str(services.folder / "deliveries")) == {"rows": 0, "rejected": []}


def test_a_queue_is_drained_into_a_table(run, services, monkeypatch):
    with redis_server() as url:
        monkeypatch.setenv("AIRFLOW_CONN_EVENTS", url)
        queue = RedisQueue(url, group="drain-queue")
        queue.name = "clicks"
        for visitors in ([1, 2], [3]):
            queue.send(*({"page": "/", "visitor": each} for each in visitors))
            assert (run("drain-queue"), queue.left()) == (len(visitors), 0)
    assert services.database.execute("SELECT visitor FROM clicks ORDER BY 1") == [(1,), (2,), (3,)]


@pytest.mark.slow
def test_messages_that_keep_failing_reach_the_dead_letter_queue(run, services, s3_endpoint, monkeypatch):
    dead, sent = SqsQueue(s3_endpoint), []
    policy = json.dumps({"deadLetterTargetArn": dead.attribute("QueueArn"), "maxReceiveCount": 2})
    queue = SqsQueue(s3_endpoint, "refunds", RedrivePolicy=policy)
    for name, value in queue.environment.items():
        monkeypatch.setenv(name.replace("BROKER", "AWS"), value)

    async def refund(request):
        sent.append(order := await request.json())
        return web.Response(status=422) if order == "unknown" else {}

    services.api.routes["/refunds"] = refund
    queue.send("known", "unknown", b"{oops")

    assert [run("dead-letters") for _ in range(3)] == [{"sent": s, "failed": f} for s, f in ((1, 1), (0, 1), (0, 0))]
    assert (sorted(sent), queue.left(), dead.left()) == (["known", "unknown", "unknown"], 0, 2)


def test_monthly_orders(run, tmp_path):
    later = "0002,2026-04-01T08:00:00Z,NO,7,120\n0007,2026-04-02T08:00:00Z,XX,1,5\n0001,2026-02-01T08:00:00Z,DE,9,1\n"
    (orders := tmp_path / "orders.csv").write_text((DAGS / "data" / "orders.csv").read_text() + later)

    paths = [Path(file["path"]) for file in run("monthly-orders", orders=str(orders))["files"]]

    assert [path.name for path in paths] == ["2026-03.jsonl", "2026-04.jsonl"]
    march, april = (list(map(json.loads, path.read_text().splitlines())) for path in paths)
    assert [row["order"] for row in march] == ["0001", "0003", "0004", "0005", "0006"]
    assert [(row["quantity"], row["destination"]) for row in april] == [(7, NORWAY), (1, None)]


def test_the_page_shows_each_recipe_as_it_is_in_dags():
    page = (DAGS.with_name("docs") / "recipes.md").read_text()
    shown = dict(re.findall(r"`dags/([\w-]+)\.pipeline\.yaml`.*?^```yaml\n(.*?)^```", page, re.M | re.S))

    assert shown.keys() == {
        *STORIES,
        "drain-queue",
        "dead-letters",
        "monthly-orders",
        "order-batches",
        "batch-notices",
        "payout",
        "order-alerts",
    }
    for name, text in shown.items():
        assert text == re.split("^tags: .*\n", (DAGS / f"{name}.pipeline.yaml").read_text(), flags=re.M)[1]
