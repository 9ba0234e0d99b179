"""`read_file` with `archive` and `quarantine`."""

import gzip
import json

import pytest

from airflow_batch.components import inbox
from airflow_batch.errors import BatchError
from airflow_batch.formats import moving
from airflow_batch.pipeline import InvalidPipelineError
from tests.engine.rig import Killed
from tests.support.running import CommandLine, lay_out, loop, python, redrive, report, run, stage

ROWS = "{{stages.read.output}}"


class Disk:
    def __init__(self, root, start="", **config):
        self.root, self.start, self.config = root, start or f"{root}/", config

    def put(self, name, content):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def files(self):
        return {str(x.relative_to(self.root)): x.read_bytes() for x in self.root.rglob("*") if x.is_file()}


class InBucket:
    def __init__(self, bucket):
        self.bucket, self.put, self.start, self.config = bucket, bucket.put, bucket.url(), {"conn_id": bucket.conn_id}

    def files(self):
        return {key: self.bucket.get(key) for key in self.bucket.listing()}


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path / "drop")


@pytest.fixture(params=["disk", *(pytest.param(name, marks=pytest.mark.slow) for name in ("s3", "sftp"))])
def place(request):
    found = request.getfixturevalue(request.param)
    if request.param == "sftp":
        return Disk(found.root, found.url(""), conn_id=found.conn_id)
    return InBucket(found) if request.param == "s3" else found


def reading(place, *further, **config):
    folders = {"path": "in/*", "archive": "done", "quarantine": "bad"} | config.pop("folders", {})
    config = {key: place.start + name for key, name in folders.items()} | place.config | {"missing_ok": True} | config
    return {"stages": [stage("read", "read_file", config), *further], "result": "{{stages.read.output[*].id}}"}


def test_good_files_are_archived_and_bad_ones_give_no_record(place, tmp_path):
    good = {"a.csv": b"id\n1\n", "c.csv": b"id\n3\nmany\n"}
    bad = {"b.csv": b"id\n2\nx\ny\n", "d.csv.gz": gzip.compress(b"id\n4\n" * 99)[:-9], "e.zip": b"PK", "f.csv": b"n\n6"}
    bad |= {"h.parquet": b"PA", "i.xlsx": b"PK", "j.csv": b"id\n8\xff\n"}
    for name, content in (good | bad).items():
        place.put(f"in/{name}", content)

    assert run(reading(place, columns={"id": "integer"}, max_failed_records=1), tmp_path) == [1, 3]

    files = place.files()
    notes = {name: files.pop(f"bad/{name}.error.txt") for name in bad}
    assert files == {f"done/{name}": x for name, x in good.items()} | {f"bad/{name}": x for name, x in bad.items()}
    assert b"2 malformed records, and max_failed_records is 1" in notes["b.csv"]
    assert [each["item"] for each in report(tmp_path, "read")["failures"]] == ["b.csv", "many", *list(bad)[1:]]


def test_a_file_delivered_again_during_the_run_stays_and_replaces_nothing(place, tmp_path):
    place.put("in/a.csv", b"id\n1\n")
    place.put("done/a.csv", b"id\n0\n")
    deliver = python("deliver", lambda rows: place.put("in/a.csv", b"id\n22\n"), {"data": ROWS})

    assert run(reading(place, deliver), tmp_path, run_id="first") == ["1"]
    assert run(reading(place), tmp_path, run_id="second") == ["22"]

    files = place.files()
    assert (files.pop("done/a.csv"), [*files.values()]) == (b"id\n0\n", [b"id\n22\n"])
    assert next(iter(files)).startswith("done/a-")


def test_a_file_that_is_replaced_just_before_its_rename_is_put_back(disk, tmp_path, monkeypatch):
    disk.put("in/a.csv", b"id\n1\n")
    renamed = moving._renamed

    def late(source, target):
        monkeypatch.undo()
        disk.put("in/a.csv", b"id\n22\n")
        return renamed(source, target)

    monkeypatch.setattr(moving, "_renamed", late)
    run(reading(disk), tmp_path)
    assert disk.files() == {"in/a.csv": b"id\n22\n"}


@pytest.mark.slow
def test_a_file_that_is_replaced_on_s3_just_before_its_removal_stays(s3, tmp_path, monkeypatch):
    (bucket := InBucket(s3)).put("in/a.csv", b"id\n1\n")
    remove = moving._remove

    def late(source, only):
        bucket.put("in/a.csv", b"id\n22\n")
        remove(source, only)

    monkeypatch.setattr(moving, "_remove", late)
    run(reading(bucket), tmp_path)
    assert bucket.files() == {"in/a.csv": b"id\n22\n", "done/a.csv": b"id\n1\n"}


@pytest.mark.parametrize("next_id", ["first", "second"], ids=["resumed", "abandoned"])
@pytest.mark.parametrize("moves", [0, 1, 3])
def test_a_run_that_dies_while_it_archives_is_finished_by_the_next(moves, next_id, place, tmp_path, monkeypatch):
    for name, content in {"a": b"1", "b": b"oops", "c": b"3"}.items():
        place.put(f"in/{name}.jsonl", b'{"id": %s}\n' % content)
    made, calls = [], []

    def doomed(*arguments, **options):
        if len(made) < moves:
            made.append(moving.move(*arguments, **options))
        if len(made) == moves:
            raise Killed

    pipeline = reading(place, python("load", lambda rows: calls.extend(rows), {"data": ROWS}))
    with monkeypatch.context() as patch:
        patch.setattr(inbox, "move", doomed)
        with pytest.raises(Killed):
            run(pipeline, tmp_path, run_id="first")
    run(pipeline, tmp_path, run_id=next_id)

    assert calls == [{"id": 1}, {"id": 3}]
    assert sorted(place.files()) == ["bad/b.jsonl", "bad/b.jsonl.error.txt", "done/a.jsonl", "done/c.jsonl"]


def sending(calls, refused=None, **config):
    def send(row):
        if row["id"] == refused:
            raise ValueError("refused")
        calls.append(row["id"])

    return loop(python("send", send), items=ROWS, **config)


def test_a_failed_run_moves_nothing_and_the_next_takes_over_its_successes(disk, tmp_path):
    disk.put("in/a.csv", b"id\n1\n2\n")
    calls = []
    with pytest.raises(BatchError, match="refused"):
        run(reading(disk, *sending(calls, "2")), tmp_path, run_id="first")
    assert list(disk.files()) == ["in/a.csv"]

    disk.put("in/a.csv", b"id\n1\n3\n")
    run(reading(disk, *sending(calls)), tmp_path, run_id="second")
    disk.put("in/a.csv", b"id\n1\n")
    run(reading(disk, *sending(calls)), tmp_path, run_id="third")
    assert calls == ["1", "3", "1"]


def test_failed_records_are_redriven_after_their_file_is_archived(disk, tmp_path):
    disk.put("in/a.csv", b"id\n1\n2\n")
    calls, config = [], {"max_failed_records": 1, "key": "id"}
    run(reading(disk, *sending(calls, "2", **config)), tmp_path, run_id="first")
    disk.put("in/b.csv", b"id\n3\n")
    run(reading(disk, *sending(calls, **config)), tmp_path, run_id="second")
    disk.put("in/a.csv", b"id\n44\n")

    redrive(reading(disk, *sending(calls, **config)), tmp_path, run_id="first")

    assert (calls, disk.files()["in/a.csv"]) == (["1", "3", "2"], b"id\n44\n")


def test_an_archive_that_cannot_be_written_is_mended_by_a_redrive(disk, tmp_path):
    disk.put("in/a.csv", b"id\n1\n")
    disk.put("done", b"A file.")
    calls = []
    with pytest.raises(BatchError, match="could not let go"):
        run(reading(disk, *sending(calls)), tmp_path)
    redrive(reading(disk, *sending(calls), folders={"archive": "kept"}), tmp_path)
    assert (calls, sorted(disk.files())) == (["1"], ["done", "kept/a.csv"])


def test_folders_are_kept_and_the_archive_is_not_read(disk, tmp_path):
    disk.put("north/a.csv", b"id\n1\n")
    disk.put("south/a.csv", b"id\n2\n")
    pipeline = reading(disk, folders={"path": "**/*.csv"})
    assert [run(pipeline, tmp_path, run_id=name) for name in "ab"] == [["1", "2"], []]
    assert sorted(disk.files()) == ["done/north/a.csv", "done/south/a.csv"]
    with pytest.raises(BatchError, match="would never leave the inbox"):
        run(reading(disk, folders={"archive": "in"}), tmp_path)


def test_an_inbox_is_refused_in_a_loop(tmp_path):
    with pytest.raises(InvalidPipelineError, match="for a reader outside loops"):
        lay_out({"stages": loop(stage("read", "read_file", {"path": "a.csv", "archive": "done"}))}, tmp_path)


@pytest.mark.slow
def test_try_and_test_move_nothing(disk, tmp_path):
    disk.put("in/a.csv", b"id\n1\n")
    disk.put("in/b.csv", b'id\n"2')
    tests = {"tests": [{"name": "reads", "expect": {"result": ["1"]}}]}
    lay_out(reading(disk), tmp_path, {"test.test.json": json.dumps(tests)})
    for verb in ("try", "test"):
        CommandLine(tmp_path)(verb, "test.pipeline.json")
    assert sorted(disk.files()) == ["in/a.csv", "in/b.csv"]
