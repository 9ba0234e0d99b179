"""A crash at any store operation, a zombie or a full disk changes no result, and repeats no committed success."""

import errno
import random
import shutil
from contextlib import suppress
from itertools import count

import pytest

from airflow_batch.engine.runners.local import LocalRunner, redriven
from airflow_batch.engine.state.journal import SupersededError, read_ranges
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.plans import Plan, plans_of
from airflow_batch.errors import BatchError, StoreError
from airflow_batch.lists.stored import StoredList
from tests.engine.rig import Killed, Service, Tasks, WatchedStore, dying_store, stats
from tests.support.running import RUN_ID, lay_out, loop, python, redrive, report, run, stage, stored_run

pytestmark = pytest.mark.usefixtures("small_sizes")

ITEMS = {"items": list(range(1000, 1012))}
ADD = stage("add", "variable_set", {"name": "total", "value": "{{context.total + context.item}}"})
SKIP = stage("skip", "filter", {"condition": "item % 5 != 0"})


def sequential(service, **config):
    config = {"max_failed_records": 3, "items_per_task": 6, "block_size": 3, "variables": {"total": 0}, **config}
    return loop(SKIP, python("call", service), ADD, **config)


def parallel(service, **config):
    config = {"max_failed_records": 3, "items_per_task": 6, "block_size": 4, **config}
    return loop(SKIP, python("call", service), parallel=True, max_parallel=4, **config)


def in_bulk(service, **config):
    def each_alone(group):
        return [service(n) if n not in service.refuses else None for n in group]

    bulk = {"size": 2, "results": "@", "error": "if(@ == null, 'refused', null)"}
    return loop(python("call", each_alone, bulk=bulk), SKIP, **{"max_failed_records": 3, "block_size": 5, **config})


LOOPS = [sequential, *(pytest.param(each, marks=pytest.mark.slow) for each in (parallel, in_bulk))]
LINES = "".join("{broken\n" if n % 9 == 4 else f'{{"n": {n}, "pad": "abcdefghijklmnop"}}\n' for n in range(16))
READER = {
    "stages": [stage("each", "read_file", {"path": "a.jsonl", "max_failed_records": 2})],
    "result": "{{sum(stages.each.output[*].n)}}",
}


def committed(folder):
    """The items whose success is in the store. The service returns each as it is."""
    if (stored := stored_run(folder)) is None:
        return set()
    plans = plans_of(stored.store, stored.stage_folder("each"), Plan)
    commits = [each for plan in plans for state in read_ranges(stored.store, plan) for each in state.all_commits()]
    ahead = [result for _, _, result in StoredList(stored.store, (each.ahead for each in commits))]
    return {*StoredList(stored.store, (each.output for each in commits)), *ahead}


def crashes(folder, attempt):
    """Yields after `attempt` has died at each of its store operations in turn, each time from the same start."""
    work, start = folder / "work", folder / "start"
    shutil.copytree(work, start) if work.exists() else start.mkdir()
    for at in count(1):
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(start, work)
        try:
            with suppress(BatchError):
                attempt(dying_store(folder, at))
        except Killed:
            yield at
        else:
            assert at > 30
            return


def undisturbed(folder, pipeline, **arguments):
    outcome = run(pipeline, folder, **arguments), report(folder)
    shutil.rmtree(folder / "work")
    return outcome


@pytest.mark.parametrize("stages", LOOPS)
def test_a_loop_that_dies_at_any_operation(stages, tmp_path):
    service = Service(1002, 1007)
    pipeline = {"stages": stages(service)}
    expected = undisturbed(tmp_path, pipeline, input=ITEMS)
    assert expected[1]["stats"] == stats(7, 2, 3)
    for at in crashes(tmp_path, lambda store: run(pipeline, tmp_path, ITEMS, store=store)):
        done, service.calls = committed(tmp_path), []
        assert (run(pipeline, tmp_path, ITEMS, run_id=RUN_ID), report(tmp_path)) == expected, at
        assert done.isdisjoint(service.calls), at


def test_a_reader_that_dies_at_any_operation(tmp_path):
    (tmp_path / "a.jsonl").write_text(LINES)
    expected = undisturbed(tmp_path, READER)
    assert [failure["line"] for failure in expected[1]["failures"]] == [5, 14]
    for at in crashes(tmp_path, lambda store: run(READER, tmp_path, store=store)):
        assert (run(READER, tmp_path, run_id=RUN_ID), report(tmp_path)) == expected, at


def test_no_crash_lets_a_sequential_loop_go_past_its_limit(tmp_path):
    service = Service(1001, 1002)
    pipeline = {"stages": loop(python("call", service), max_failed_records=1, items_per_task=3)}
    for at in crashes(tmp_path, lambda store: run(pipeline, tmp_path, ITEMS, store=store)):
        with pytest.raises(BatchError, match="max_failed_records"):
            run(pipeline, tmp_path, ITEMS, run_id=RUN_ID)
        assert max(service.calls) == 1002, at


@pytest.mark.parametrize(
    ("stages", "items"),
    [
        (sequential, "{{input.items}}"),
        pytest.param(parallel, list(range(998, 1012)), id="grown", marks=pytest.mark.slow),
    ],
)
def test_a_redrive_that_dies_at_any_operation(stages, items, tmp_path):
    service = Service(1001, 1007, 1008)
    with pytest.raises(BatchError):
        run({"stages": stages(service, max_failed_records=2)}, tmp_path, ITEMS)
    service.mend()
    pipeline = {"stages": stages(service, items=items)}
    loaded = lay_out(pipeline, tmp_path)

    def attempt(store):
        LocalRunner(redriven(StoredRun.find(store, loaded.name, RUN_ID), loaded)).finish()

    everything = ITEMS["items"] if isinstance(items, str) else items
    expected = [n for n in everything if n % 5]
    for at in crashes(tmp_path, attempt):
        done, service.calls = committed(tmp_path), []
        assert redrive(pipeline, tmp_path) == expected, at
        assert report(tmp_path)["variables"] in ({}, {"total": sum(expected)}), at
        assert done.isdisjoint(service.calls), at


@pytest.mark.parametrize("stages", [*LOOPS, pytest.param(None, id="reader")])
def test_a_zombie_that_wakes_at_any_operation(stages, tmp_path):
    service, chance = Service(1002, 1007), random.Random(5)
    pipeline = {"stages": stages(service)} if stages else READER
    (tmp_path / "a.jsonl").write_text(LINES)
    expected = undisturbed(tmp_path, pipeline, input=ITEMS)

    for stall in count(1):
        tasks = Tasks(pipeline, tmp_path, ITEMS)
        ranges = range(len(tasks.split().ranges))

        def meanwhile(number, key, stall=stall, tasks=tasks):
            """The zombie stalls for so long that a retry gets part of the way, or the whole stage ends."""
            if number == stall and chance.random() < 0.3:
                tasks.whole()
            elif number == stall:
                with suppress(Killed):
                    tasks.range(0, store=dying_store(tmp_path, chance.randint(5, 45)))

        zombie = WatchedStore(tmp_path, meanwhile)
        with suppress(StoreError):
            tasks.range(0, store=zombie)
        done, service.calls = committed(tmp_path) if stages else set(), []
        for number in ranges:
            tasks.range(number)
        tasks.collect()
        assert (tasks.finish(), report(tmp_path)) == expected, stall
        assert done.isdisjoint(service.calls), stall
        if zombie.operations < stall:
            break
    assert stall > 20


def test_a_zombie_stops_at_its_next_checkpoint_and_its_failures_do_not_count(tmp_path):
    calls = []

    def call(n):
        calls.append(n)
        if len(calls) == 1:
            tasks.range(0)
            raise ConnectionError("only the zombie sees this")
        return n

    tasks = Tasks({"stages": loop(python("call", call), items_per_task=6)}, tmp_path, ITEMS)
    tasks.split()
    with pytest.raises(SupersededError):
        tasks.range(0)
    tasks.range(1)
    assert tasks.collect().error is None
    assert calls == [1000, *ITEMS["items"]]


@pytest.mark.parametrize("full_at", range(20, 110, 6))
def test_a_full_disk_fails_the_task_and_no_record(full_at, tmp_path):
    def before(number, key):
        if number >= full_at and "." in key.rpartition("/")[2]:
            with store.guard():
                raise OSError(errno.ENOSPC, "No space left on device")

    def generate(n):
        yield from [n] * 20

    store = WatchedStore(tmp_path, before)
    pipeline = {"stages": loop(python("call", generate), block_size=2, break_on_error=False)}
    with pytest.raises(StoreError, match="No space left"):
        run(pipeline, tmp_path, ITEMS, store=store)
    assert run(pipeline, tmp_path, ITEMS, run_id=RUN_ID) == [[n] * 20 for n in ITEMS["items"]]
    assert report(tmp_path)["failures"] == []


def test_what_abandoned_tries_wrote_does_not_pile_up(tmp_path):
    def records():
        return sorted(path.read_bytes() for path in (tmp_path / "work").rglob("*.jsonl*"))

    def die_on_publishing(number, key):
        if key.endswith(".jsonl") and key in created:
            raise Killed
        if not (tmp_path / "work" / key).exists():
            created.add(key)

    pipeline = {"stages": sequential(Service())}
    run(pipeline, tmp_path, ITEMS)
    expected, created = records(), set()
    tasks = Tasks(pipeline, tmp_path, ITEMS)
    for _ in range(3):
        with pytest.raises(Killed):
            run(pipeline, tmp_path, run_id=RUN_ID, store=WatchedStore(tmp_path, die_on_publishing))
    tasks.split()
    for _ in range(3):
        with pytest.raises(Killed):
            tasks.range(0, store=WatchedStore(tmp_path, die_on_publishing))
    assert len(list((tmp_path / "work").rglob("*.part"))) == 6
    tasks.whole()
    assert records() == expected


def test_a_commit_whose_data_a_power_cut_lost_is_done_again(tmp_path):
    tasks = Tasks({"stages": loop(SKIP, block_size=3, items_per_task=12)}, tmp_path, ITEMS)
    tasks.split()
    tasks.range(0)
    next((tmp_path / "work").rglob("data/*.jsonl")).write_bytes(b"")
    tasks.whole()
    assert tasks.finish() == [n for n in ITEMS["items"] if n % 5]
