"""Rates that tasks divide by leases. A call may always be late, so only how early it is can be checked."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from airflow_batch import BatchProcessor
from airflow_batch.engine.calls.rates import Rate, RateLease, fair_claims
from airflow_batch.engine.status import stage_status
from airflow_batch.errors import BatchError, StoreError
from airflow_batch.store import key_part, open_store
from airflow_batch.store.base import LeaseTimes
from tests.engine.rig import WatchedStore
from tests.support.running import loop, python, run, stage, stored_run

QUICK = LeaseTimes(beat=0.02, term=0.3, silence=0.4)


@pytest.fixture
def store(tmp_path):
    store = open_store(str(tmp_path / "work"), create=True)
    store.lease_times = QUICK
    return store


def turn(rate):
    since = time.monotonic()
    while pause := rate.take(since):
        time.sleep(pause)
    return time.monotonic()


def is_never_early(moments, start, rate, slack=2):
    return all(moment - start >= (number - slack) / rate for number, moment in enumerate(sorted(moments)))


@pytest.mark.parametrize("seed", range(10))
def test_no_slot_has_two_owners_however_writes_and_reads_interleave(seed, tmp_path):
    chance, store = random.Random(seed), open_store(str(tmp_path), create=True)

    def steps(rate):
        while True:
            rate._wants = chance.choice([None, None, 1.0, 5.0])
            lease = rate._propose()
            yield
            rate._write(store, lease)
            yield
            rate._look(store)
            yield

    rates = [Rate(20, store, "rate") for _ in range(4)]
    tasks, used = [steps(rate) for rate in rates], 0
    for _ in range(100):
        next(chance.choice(tasks))
        owners = [sum(rate._owns(slot) for rate in rates) for slot in range(40)]
        assert max(owners) <= 1
        used += sum(owners)
    assert used


@pytest.mark.parametrize(
    ("wants", "shares"),
    [
        ([None, None], [0.5, 0.5]),
        ([2, None, None], [0.1, 0.45, 0.45]),
        ([2, 30], [0.1, 0.9]),
        ([2, 14], [0.2, 0.8]),
        ([1, 2], [0.5, 0.5]),
    ],
)
def test_what_one_task_cannot_use_goes_to_the_others(wants, shares):
    claims = fair_claims(dict(zip("abc", wants, strict=False)), 20)
    assert [high - low for low, high in claims.values()] == pytest.approx(shares)


def test_pipelines_keep_to_the_lowest_rate_together(store, tmp_path):
    slow = Rate(100, store, f"rates/{key_part('vendor')}")
    turn(slow)

    def pipeline(name):
        (folder := tmp_path / name).mkdir()
        call = python("call", lambda n: time.monotonic(), rate_limit={"rate": "9000/s", "shared": "vendor"})
        return run({"name": name, "stages": loop(call, parallel=True)}, folder, {"items": [0] * 10}, store=store)

    store.lease_times = slow._times = LeaseTimes(beat=0.02)  # A busy machine must not have a task taken for dead.
    start = time.monotonic()
    with ThreadPoolExecutor() as pool:
        moments = [moment for some in pool.map(pipeline, "abc") for moment in some]
    slow.close()
    assert len(moments) == 30
    assert is_never_early(moments, start, 100, slack=4)


def test_a_dead_tasks_share_is_taken_up_once_it_has_been_silent_whatever_its_clock_said(store):
    store.save("rate/dead.json", RateLease(20, None, (0, 1), clock=1e7, busy_until=1e7))
    rate, start = Rate(20, store, "rate"), time.monotonic()
    assert turn(rate) - start >= QUICK.silence
    rate.close()
    assert "dead.json" not in store.names("rate")


def test_stages_outside_loops_take_turns_from_run_to_run_and_leave_one_file(store, tmp_path):
    limit = {"rate_limit": {"rate": "10/s", "shared": "vendor"}}
    stages = [stage("read", "read_file", {"path": "a.jsonl"}, **limit)]
    stages += [python("call", lambda: time.monotonic(), depends_on=["read"], **limit)]
    start = time.monotonic()
    moments = [run({"stages": stages}, tmp_path, files={"a.jsonl": "1\n"}, store=store) for _ in range(2)]
    assert moments[1] - start >= 0.25
    assert len(store.sizes("rates")) == 1


@pytest.mark.parametrize("in_loop", [False, True])
def test_people_are_told_that_a_stage_waits(in_loop, store, tmp_path):
    store.lease_times = LeaseTimes(beat=0.02)
    store.save(held := f"rates/{key_part('vendor')}/other.json", RateLease(20, None, (0, 1), clock=0, busy_until=0))
    call = python("call", lambda *_: 1, rate_limit={"rate": "50/s", "shared": "vendor"})
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, {"stages": loop(call) if in_loop else [call]}, tmp_path, {"items": [1]}, store=store)
        waits = []
        while not (waits or running.done()):
            time.sleep(0.02)
            if store.names("runs") and (stored := stored_run(tmp_path)):
                waits = stage_status(stored, "each" if in_loop else "call").waits
        store.delete(held)
        running.result()
    assert waits == ["Stage 'call' is waiting for the shared rate 'vendor': 20/s for 2 tasks."]
    assert stage_status(stored, "each" if in_loop else "call").waits == []


@pytest.mark.parametrize("guard", [{"rate_limit": {"rate": "20/s", "shared": "vendor"}}, {"budget": 5}])
def test_no_call_is_made_without_the_store_and_the_task_fails(guard, tmp_path):
    def before(number, key):
        if key.startswith("rates/") or ("/budgets/" in key and "refused" not in key):
            raise StoreError("The disk is full.")

    calls, store = [], WatchedStore(tmp_path, before)
    store.lease_times = QUICK
    with pytest.raises(StoreError, match="disk is full"):
        run({"stages": loop(python("call", calls.append, **guard))}, tmp_path, {"items": [1]}, store=store)
    assert calls == []


def test_a_stage_without_guards_or_with_a_rate_of_its_own_keeps_no_lease(tmp_path):
    keys = []
    store = WatchedStore(tmp_path, lambda number, key: keys.append(key))
    stages = loop(python("plain", abs), python("paced", abs, rate_limit="999/s"))
    run({"stages": stages}, tmp_path, {"items": [1, 2]}, store=store)
    assert not [key for key in keys if "rates/" in key or "budgets/" in key]


def test_a_batch_in_memory_cannot_share_a_rate():
    with pytest.raises(BatchError, match="no work store"):
        BatchProcessor().register([1], abs, rate_limit={"rate": "1/s", "shared": "vendor"}).process()
