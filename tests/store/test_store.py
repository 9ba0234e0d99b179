import os

import pytest

from airflow_batch.errors import BatchError, StoreError
from airflow_batch.store import FORMAT_VERSION, key_part, open_store
from tests.support.running import RUN_ID, loop, python, run, stage


@pytest.fixture(params=["local", "s3"])
def store(request, tmp_path):
    location = str(tmp_path / "work") if request.param == "local" else request.getfixturevalue("s3").url("work/")
    return open_store(location, create=True)


def test_files_and_folders(store):
    for key in ("a/b/2", "a/b/1", "a/bc"):
        store.put(key, key.encode())
    assert (store.get("a/b/1"), store.get("a/none"), store.open("a/none")) == (b"a/b/1", None, None)
    assert (store.names("a"), store.names("a/b"), store.names("none")) == (["b", "bc"], ["1", "2"], [])
    assert store.sizes("a/b") == {"a/b/1": 5, "a/b/2": 5}
    store.delete("a/b")
    store.delete("none")
    assert store.sizes("a") == {"a/bc": 4}
    store.delete("a/bc")
    assert store.names("a") == []


def test_a_draft_appears_whole_or_not_at_all(store):
    kept, dropped = store.create("a/kept"), store.create("a/dropped")
    kept.write(b"1"), dropped.write(b"2")
    assert store.names("a") == []
    kept.publish(), dropped.discard()
    assert store.sizes("a") == {"a/kept": 1}


def test_no_key_leaves_the_store(store):
    for key in ("..", "../a", "a/../../b", "/etc/passwd", "a//b", "a\\b", "", "a/*", "a\n"):
        for operation in (store.get, store.open, store.create, store.names, store.sizes, store.delete):
            with pytest.raises(BatchError, match="does not name anything"):
                operation(key)


def test_any_name_makes_a_key_of_its_own(tmp_path):
    store, names = open_store(str(tmp_path)), ["a", "A", "../a", "..", "", "é", "è", "x" * 300, "x" * 301]
    for name in names:
        store.put(f"runs/{key_part(name)}", b"")
    assert len({name.lower() for name in store.names("runs")}) == len(names)


def test_a_newer_format_is_refused_and_a_damaged_file_is_named(store):
    store.save("format.json", {"version": FORMAT_VERSION + 1})
    with pytest.raises(BatchError, match=rf"has format {FORMAT_VERSION + 1}.*Upgrade"):
        open_store(store.location)
    store.put("format.json", b"{}")
    with pytest.raises(StoreError, match=r"format\.json is damaged"):
        open_store(store.location)


def test_nobody_else_can_read_a_local_store(tmp_path):
    before = os.umask(0)
    try:
        run({"stages": loop(stage("t", "json_transform"), items=[1])}, tmp_path)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in [tmp_path / "work", *tmp_path.glob("work/**/*")]} == {0o600, 0o700}


def test_a_store_that_cannot_be_used_names_the_setting(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match=r"\[batch\] work_store"):
        open_store(str(tmp_path / "file"), create=True)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_run_that_fails_and_is_redriven(store, workers, tmp_path):
    def call(row):
        if row["n"] == 700 and not (tmp_path / "mended").exists():
            raise ValueError("refused")
        with (tmp_path / "calls").open("a") as calls:
            calls.write(f"{row['n']}\n")
        return row

    stages = loop(python("call", call), items="{{stages.read.output}}", parallel=True, items_per_task=400)
    pipeline = {
        "stages": [stage("read", "read_file", {"path": "a.jsonl"}), *stages],
        "result": "{{stages.each.output[*].n}}",
    }
    lines = "".join(f'{{"n": {n}, "pad": "{"x" * 100}"}}\n' for n in range(800))
    with pytest.raises(BatchError, match="refused"):
        run(pipeline, tmp_path, files={"a.jsonl": lines}, workers=workers, store=store)
    assert run(pipeline, tmp_path, files={"mended": ""}, workers=workers, store=store, run_id=RUN_ID) == [*range(800)]
    assert sorted(map(int, (tmp_path / "calls").read_text().split())) == [*range(800)]


def test_a_durable_file_s_folders_are_flushed_too(tmp_path, monkeypatch):
    store, flushed = open_store(str(tmp_path)), []
    monkeypatch.setattr("os.fsync", lambda descriptor: flushed.append(os.fstat(descriptor).st_ino))
    store.put("a/b/c.json", b"1", durable=True)
    assert flushed == [(tmp_path / name).stat().st_ino for name in ("a/b/c.json", "a/b", "a", "")]
