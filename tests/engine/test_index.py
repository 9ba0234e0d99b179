"""The index of runs and of their keys, which must agree with the runs themselves whatever has happened to it."""

import shutil
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from unittest.mock import patch

import pytest

from airflow_batch.engine.recovery.retention import remove
from airflow_batch.engine.search import key_index
from airflow_batch.engine.search.finding import records_of
from airflow_batch.engine.search.history import History, with_sendings
from airflow_batch.engine.search.index import recent_runs, stored_runs
from airflow_batch.engine.search.summaries import summarize
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.errors import BatchError
from airflow_batch.store import key_part, open_store
from airflow_batch.store.local import LocalStore
from tests.engine.rig import Killed
from tests.support.running import loop, python, redrive, run, stored_run, transform

INVERT = {"stages": loop(transform("invert", "1 / @"), max_failed_records=1)}


def figures(runs):
    return sorted((each.run_id, each.state, each.records, each.failed) for each in runs)


def truth(store):
    folder = f"runs/{key_part('test')}"
    return figures(map(summarize, filter(None, (StoredRun.at(store, f"{folder}/{n}") for n in store.names(folder)))))


def snapshots(folder, days, store=None):
    send = python("send", lambda item: 1 / item["price"])
    remember = {"removals": True, "max_removed_percent": 100}
    pipeline = {"stages": loop(send, key="id", remember=remember, max_failed_records=-1)}
    for day, prices in enumerate(days):
        items = [{"id": key, "price": price} for key, price in prices.items()]
        run(pipeline, folder, {"items": items}, run_id=f"day-{day}", store=store)


def story(store, key, *, with_skipped=True):
    history = History(store, "test")
    events = history.events(0, history.look_up(key, with_skipped=with_skipped))
    sent = [(each.run_id, each.is_removal) for each in history.last_sent().values()]
    return [(event.run.run_id[4:], event.record.outcome, event.record.change) for event in events], sent


def test_a_crash_at_any_write_leaves_the_index_right(tmp_path):
    def work(folder):
        with suppress(BatchError):
            run(INVERT, folder, {"items": [0, 0, 1]}, run_id="b")
        redrive({"stages": loop(transform("invert", "@"), max_failed_records=1)}, folder, run_id="b")
        remove(stored_run(folder, "a"))

    (first := tmp_path / "first").mkdir()
    run(INVERT, first, {"items": [1, 0]}, run_id="a")
    for last in count():
        shutil.copytree(first, folder := tmp_path / str(last))
        writes = count()

        def dying(original, last=last, writes=writes):
            def write(self, key, **options):
                # What lies within a run's own folder is not the index's concern.
                if key.count("/") < 4 and next(writes) >= last:
                    raise Killed
                return original(self, key, **options)

            return write

        with (
            patch.object(LocalStore, "create", dying(LocalStore.create)),
            patch.object(LocalStore, "delete", dying(LocalStore.delete)),
            suppress(Killed),
        ):
            work(folder)
        store = open_store(str(folder / "work"))
        assert figures(recent_runs(store, ["test"])["test"].runs) == figures(stored_runs(store)) == truth(store), last
        if next(writes) <= last:
            assert (truth(store), store.names("index/changes")) == ([("b", "succeeded", 3, 0)], [])
            return


def test_it_is_rebuilt_and_then_takes_one_read(tmp_path):
    run(INVERT, tmp_path, {"items": [1, 0]}, run_id="a")
    store = open_store(str(tmp_path / "work"))
    for damage in (partial(store.delete, "index"), partial(store.put, f"index/{key_part('test')}/recent.json", b"{")):
        damage()
        assert figures(recent_runs(store, ["test"])["test"].runs) == [("a", "succeeded", 2, 1)]
        with patch.object(store, "open", wraps=store.open) as opened:
            assert recent_runs(store, ["test", "other"])["test"].runs[0].error.endswith("by zero.")
        assert opened.call_count == 1


@pytest.mark.parametrize("name", ["store-v1", "store-v2", "store-v2-state"])
def test_the_runs_of_earlier_releases_are_listed(tmp_path, name):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / name / "work", tmp_path / "work")
    runs = stored_runs(store := open_store(str(tmp_path / "work")))
    assert len(runs) == len(list(tmp_path.glob("work/runs/*/*/pin.json")))
    assert any(each.records and each.failed for each in runs)
    for summary, stage in ((each, stage) for each in runs for stage in each.stages if stage.changes):
        records = records_of(stored := StoredRun.find(store, summary.pipeline, summary.run_id), stage.id)
        assert all(each.last_sent for each in with_sendings(stored, records.page("skipped", 0, 5)[1]))


@pytest.mark.parametrize("results", [False, True])
def test_each_record_that_runs_is_added_changed_or_removed(tmp_path, monkeypatch, results):
    monkeypatch.setattr("airflow_batch.engine.search.changes.MB", 4)
    remember = {"removals": True, "results": results}
    pipeline = {"stages": loop(transform("say", "'changed'"), key="id", remember=remember)}
    run(pipeline, tmp_path, {"items": [{"id": n} for n in range(12)]}, run_id="before")
    items = [{"id": n} | ({"new": 1} if n % 4 == 0 else {}) for n in range(2, 15)]
    run(pipeline, tmp_path, {"items": items})
    records = records_of(stored_run(tmp_path), "each")
    for change, ids in {"added": [12, 13, 14], "changed": [4, 8], "removed": [0, 1]}.items():
        total, page = records.page(change, 1, 10)
        assert (total, [(each.item["id"], each.change) for each in page]) == (len(ids), [(n, change) for n in ids[1:]])


@pytest.mark.parametrize("place", ["folder", pytest.param("s3", marks=pytest.mark.slow)])
def test_the_history_of_a_key(tmp_path, monkeypatch, request, place):
    monkeypatch.setattr(key_index, "LOOSE_FILES", 2)
    store = open_store(request.getfixturevalue("s3").url("work") if place == "s3" else str(tmp_path), create=True)
    snapshots(tmp_path, [{"A": 1, 7: 1}, {"A": 1, 7: 0}, {"A": 2, 7: 2}, {"A": 2}, {"A": 2, "B": 1}], store)
    assert len(store.sizes(f"index/{key_part('test')}/keys")) == 1
    sent = [("2", "succeeded", "changed"), ("0", "succeeded", "added")]
    assert story(store, "A", with_skipped=False) == (sent, [("day-2", False)])
    assert [event[:2] for event in story(store, "A")[0] if event not in sent] == [(n, "skipped") for n in "431"]
    seven = [("3", "succeeded", "removed"), sent[0], ("1", "failed", "changed"), sent[1]], [("day-3", True)]
    assert story(store, "7") == seven
    store.delete("index")
    assert (story(store, "7"), story(store, "none")) == (seven, ([], []))

    def sender(run_id):
        stored = StoredRun.find(store, "test", run_id)
        return with_sendings(stored, records_of(stored, "each").at([0]))[0].last_sent

    assert [sender(each).run_id for each in ("day-1", "day-4")] == ["day-0", "day-2"]
    when = sender("day-4").at
    for day in "02":
        remove(StoredRun.find(store, "test", f"day-{day}"))
    assert (sender("day-4").run_id, sender("day-4").at, sender("day-1")) == (None, when, None)
    assert story(store, "A", with_skipped=False) == ([], [(None, False)])
