"""How many requests a work store on S3 makes, and that what it caches never changes."""

import os
from functools import partial
from random import Random
from unittest.mock import patch

import pytest

from airflow_batch.errors import BatchError
from airflow_batch.store import open_store
from airflow_batch.store.local import LocalStore
from airflow_batch.store.remote import WRITTEN_ONCE
from tests.support.running import RUN_ID, loop, python, run, stage

OUTCOME = "runs/a/stages/b/attempts/1/outcome.json"


@pytest.fixture
def store(s3):
    return open_store(s3.url("work"), create=True)


@pytest.fixture
def requests(store):
    made = []

    def note(model, **_):
        made.append(model.name)

    store.files.s3.meta.events.register("before-call.s3", note)
    yield made
    store.files.s3.meta.events.unregister("before-call.s3", note)


def test_each_question_takes_one_request(store, requests):
    store.put("a/b", b"1")
    assert (store.get("a/b"), store.get("a/none"), store.names("a"), store.names("none")) == (b"1", None, ["b"], [])
    store.delete("none")
    assert requests == ["PutObject", *["GetObject"] * 2, *["ListObjectsV2"] * 3]


def test_what_is_written_once_is_fetched_once(store, requests):
    assert store.get(OUTCOME) is None
    open_store(store.location).put(OUTCOME, b"1")
    requests.clear()
    assert (store.get(OUTCOME), store.get(OUTCOME), store.open(OUTCOME).read()) == (b"1", b"1", b"1")
    assert requests == ["GetObject"]
    store.delete("runs/a")
    assert store.get(OUTCOME) is None


def test_a_listing_goes_through_all_pages(store, monkeypatch):
    for key in ("a/1", "a/2/x", "a/3", "a/4/x", "a/5"):
        store.put(key, b"")
    monkeypatch.setattr(store.files, "call_s3", partial(store.files.call_s3, MaxKeys=2))
    assert store.names("a") == [*"12345"]
    store.delete("a")
    assert store.sizes("a") == {}


def test_the_engine_never_changes_a_file_that_is_cached(tmp_path):
    def call(row):
        if row == 2 and not (tmp_path / "mended").exists():
            raise ValueError("refused")
        return row

    each = loop(python("call", call), items="{{stages.read.output}}")
    pipeline = {"stages": [stage("read", "read_file", {"path": "a.jsonl"}), *each]}
    contents, create = {}, LocalStore.create

    def watched(store, key, **options):
        pending = create(store, key, **options)
        publish = pending.publish
        pending.publish = lambda: publish() or contents.setdefault(key, set()).add(store.get(key))
        return pending

    with patch.object(LocalStore, "create", watched):
        with pytest.raises(BatchError, match="refused"):
            run(pipeline, tmp_path, files={"a.jsonl": "1\n2\n3\n"})
        assert run(pipeline, tmp_path, files={"mended": ""}, run_id=RUN_ID) == [1, 2, 3]
    assert {len(versions) for key, versions in contents.items() if WRITTEN_ONCE.fullmatch(key)} == {1}


def test_a_folder_that_one_process_has_to_itself_gives_the_same_answers(store, tmp_path, limits):
    limits(view_seconds=3600)
    random, model = Random(1), open_store(str(tmp_path))
    keys, folders = ["r/a/1", "r/a/12", "r/ab/1", "r/b/c/1", "s/1"], ["r/a", "r/ab", "r/b", "r/b/c", "r"]
    with store.exclusively("r"):
        for step in range(120):
            key, folder, choice = random.choice(keys), random.choice(folders), random.random()
            if choice < 0.3:
                store.put(key, b"%d" % step), model.put(key, b"%d" % step)
            elif choice < 0.4:
                store.delete(gone := random.choice([key, folder])), model.delete(gone)
            else:
                names = sorted({each[len(folder) + 1 :].partition("/")[0] for each in model.sizes(folder)})
                assert (store.get(key), store.names(folder)) == (model.get(key), names)


def test_nothing_is_asked_twice_of_such_a_folder_until_the_process_forks(store, requests, limits):
    limits(view_seconds=3600)
    with store.exclusively("r"):
        assert store.names("r/a") == []
        store.put("r/a/1", b"1")
        assert (store.names("r/a"), store.get("r/a/1"), requests) == (["1"], b"1", ["ListObjectsV2", "PutObject"])
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        open_store(store.location).put("r/a/1", b"2")
        assert store.get("r/a/1") == b"2"


def test_a_short_run_makes_few_requests(store, requests, tmp_path, limits):
    limits(view_seconds=3600)
    each = loop(stage("same", "json_transform"), items="{{stages.read.output}}")
    save = stage("save", "write_file", {"data": "{{stages.each.output}}", "path": "b.jsonl"})
    pipeline = {"stages": [stage("read", "read_file", {"path": "a.jsonl"}), *each, save]}
    assert run(pipeline, tmp_path, files={"a.jsonl": "1\n" * 10}, store=store)["count"] == 10
    assert len(requests) <= 84
