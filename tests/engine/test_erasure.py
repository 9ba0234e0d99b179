import pytest

from airflow_batch.engine.recovery.claims import running_locally
from airflow_batch.engine.search.erasure import Erasure
from airflow_batch.engine.search.index import stored_runs
from airflow_batch.errors import BatchError
from airflow_batch.store import open_store
from tests.support.running import lay_out, loop, python, run, stage, transform

READ = stage("read", "read_file", {"path": "{{input.path}}"})


def runs_with(folder, text):
    return [each.manifest.run_id for each in Erasure(open_store(str(folder / "work")), text).find().runs]


def test_a_text_is_found_in_any_value_and_nowhere_else(tmp_path):
    files = {
        "a.jsonl": '{"address": "J\\u00f6rg@example.org"}\n',
        "b.csv": "email,n\n" + "".join(f"user-{n}@example.org,{n}\n" for n in range(3000)),
    }
    for name in files:
        run({"stages": [READ]}, tmp_path, {"path": name}, files, run_id=name)
    run({"stages": [transform("none", "`1`")]}, tmp_path, {"customer": 90817263}, run_id="input")
    failing = python("call", lambda n: {}["Ann Smith"])
    run(
        {"stages": loop(failing, max_failed_records=-1, fail_if_all_fail=False)},
        tmp_path,
        {"items": [1]},
        run_id="error",
    )
    expected = {"JÖRG@": ["a.jsonl"], "user-2999@": ["b.csv"], "90817263": ["input"], "ann smith": ["error"]}
    expected |= {"address": [], "succeeded": [], "attempts": []}
    assert {text: runs_with(tmp_path, text) for text in expected} == expected


def test_a_memory_keeps_only_the_digest_of_the_key(tmp_path):
    sent, store = [], open_store(str(tmp_path / "work"), create=True)
    send = python("send", lambda item: sent.append(item["id"]) or item)
    remember = {"removals": True, "results": True, "max_removed_percent": 100}
    pipeline = {"stages": loop(send, key="id", remember=remember)}
    ann, bob, eve = {"id": 1, "email": "ann@example.org"}, {"id": 2, "email": "bob"}, {"id": 3, "email": "eve"}
    run(pipeline, tmp_path, {"items": [ann, bob, eve]}, run_id="a")
    erasure = Erasure(store, "ann@example")
    found = erasure.find()
    assert list(found.memories.values()) == [1]
    with running_locally(store, lay_out(pipeline, tmp_path), "a"), pytest.raises(BatchError, match="under way"):
        erasure.erase(found)
    erasure.erase(found)
    assert (erasure.find(), stored_runs(store)) == (type(found)(), [])

    sent.clear()
    assert run(pipeline, tmp_path, {"items": [bob]}, run_id="b") == [bob, eve]
    assert sent == [3]
