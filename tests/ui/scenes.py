"""Runs that show what recovery, memory and loads add to the tab, for the tests of its routes and of its page."""

import json
import sqlite3
import threading
from contextlib import closing, contextmanager
from itertools import count

from airflow_batch.engine.calls.rates import RateLease
from airflow_batch.store import key_part, open_store
from tests.support.running import loop, python, stage, transform

HTML = "<img src=x>"


def send(item):
    if item.get("bad"):
        raise ValueError("postcode is missing")
    return f"sent-{item['id']}"


def second_snapshot(tab):
    """Of five remembered records, three are unchanged, one has changed and fails, and one has vanished."""
    stages = loop(python("send", send), key="id", remember={"removals": True}, max_failed_records=-1)
    items = [{"id": f"K{n}"} for n in range(5)]
    tab.run(stages, {"items": items}, run_id="yesterday")
    tab.run(stages, {"items": [*items[:3], {"id": "K3", "bad": True}, {"id": "K9"}]})


def two_loops(tab):
    """In one task, orders are read and priced. One of them then fails in a second loop, which has no key."""
    orders = "".join(json.dumps({"id": f"SO-{n}", "qty": 2 - n, "bad": n == 2}) + "\n" for n in range(4))
    prices = [
        transform("small", "@", when="record.value.qty < 1"),
        transform("large", "@", when="record.value.qty > 0"),
    ]
    stages = [
        stage("orders", "read_file", {"path": "orders.jsonl"}),
        *loop(*prices, id="price", items="{{stages.orders.output}}", key="id"),
        *loop(python("send", send), id="ship", items="{{stages.price.output}}", max_failed_records=-1),
    ]
    tab.run(stages, files={"orders.jsonl": orders}, tasks="one")


def many_pipelines(tab):
    """One is well, one has a failed record, one has failed before its start, and one has no run in the store."""
    for day in range(3):
        watermark = {"initial": "", "next": f"{HTML} {day}"}
        tab.run(
            loop(transform("same", "@")),
            {"items": [*range(day + 2)]},
            run_id=f"d{day}",
            name="healthy",
            watermark=watermark,
        )
        tab.lists(f"d{day}", dag_id="healthy")
    second_snapshot(tab)
    tab.lists("test")
    tab.lists("x", "failed", "broken")
    tab.lists("x", "success", "idle")


@contextmanager
def hanging_call(tab):
    has_begun, is_over = threading.Event(), threading.Event()
    stages = loop(python("call", lambda n: has_begun.set() or is_over.wait()))
    (thread := threading.Thread(target=tab.run, args=(stages, {"items": [1]}))).start()
    try:
        assert has_begun.wait(60)
        tab.set("running", {"each": None, "result": None})
        yield
    finally:
        is_over.set()
        thread.join()


def nested_failures(tab):
    """They hold the watermark back."""
    lines, ship = loop(python("ship", send), id="lines", items="{{record.value}}", max_failed_records=-1)
    items = [[{"id": 1}], [{"id": 2}, {"id": "L3", "bad": True}, {"id": "L4", "bad": True}], [{"id": 5}]]
    tab.run([*loop(lines), ship], {"items": items}, watermark={"initial": 0, "next": "{{length(input.items)}}"})


def refused_rows(tab):
    with closing(sqlite3.connect(tab.folder / "shop.db")) as database:
        database.execute("create table orders (id integer, total integer check (total >= 0))")
    config = {"data": "{{input.items}}", "sqlite": str(tab.folder / "shop.db"), "table": "orders"}
    items = [{"id": n, "total": -777 if n == 3 else n} for n in range(6)]
    tab.run([stage("load", "write_table", config | {"max_failed_records": -1})], {"items": items})


@contextmanager
def outage(tab):
    """A loop is paused within the block, and then finishes."""
    is_back, has_failed = threading.Event(), threading.Event()

    def call(n):
        if n >= 5 and not is_back.is_set():
            has_failed.set()
            raise ConnectionError("connection refused")

    stages = loop(python("call", call, effects=False), max_failed_records=-1)
    (thread := threading.Thread(target=tab.run, args=(stages, {"items": list(range(40))}))).start()
    try:
        assert has_failed.wait(60)
        tab.set("running", {"each": None, "result": None})
        yield
    finally:
        is_back.set()
        thread.join()


@contextmanager
def shared_rate(tab):
    """Within the block, a loop that has spent a part of its budget waits for a rate. It then spends the rest."""
    store, has_paid = open_store(create=True), threading.Event()
    other = f"rates/{key_part('vendor')}/other.json"
    is_over = threading.Event()

    def hold():
        for renewals in count():
            store.save(other, RateLease(20, None, (0, 1), clock=0, busy_until=0, renewals=renewals))
            if is_over.wait(0.5):
                break
        store.delete(other)

    pay = python("pay", lambda n: has_paid.set() or 6.25, budget={"limit": 25, "cost": "output"})
    send = python("send", abs, rate_limit={"rate": "20/s", "shared": "vendor"}, when="context.index > 0")
    stages, items = loop(pay, send), {"items": [*range(9)]}
    threads = [threading.Thread(target=hold), threading.Thread(target=tab.run, args=(stages, items))]
    try:
        for thread in threads:
            thread.start()
        assert has_paid.wait(60)
        tab.set("running", {"each": None, "result": None})
        yield
    finally:
        is_over.set()
        for thread in threads:
            thread.join()
