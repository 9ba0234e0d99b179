"""`read_file` with `archive` and `quarantine`."""

import gzip
import json

import pytest

from airflow_batch.components import inbox
from airflow_batch.errors import BatchError
from airflow_batch.formats import file_systems, moving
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
    config = {key: place.start + name for key, name in folders.items()} | place.config | config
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


def before(monkeypatch, kind, method, *events):
    """Has each event happen just before one call of a file system's method, in turn."""
    original, waiting = getattr(kind, method), list(events)

    def late(*arguments):
        if waiting:
            waiting.pop(0)()
        return original(*arguments)

    monkeypatch.setattr(kind, method, late)


def kill():
    raise Killed


def kind_of(place):
    return type(file_systems.file_system_of(place.start, None))


@pytest.fixture(params=["same", "other"])
def archive(request, place, tmp_path, monkeypatch):
    """A place for the archive, in the inbox's store or in another."""
    if request.param == "same":
        return place
    if "://" in place.start:
        return Disk(tmp_path / "elsewhere")
    monkeypatch.setattr(file_systems.Disk, "rename_to_folder", lambda *_: False)  # As between two disks.
    return place


@pytest.mark.parametrize("dies", [False, True], ids=["lives", "dies"])
def test_a_file_that_is_delivered_again_after_the_last_check_is_read_next(dies, place, archive, tmp_path, monkeypatch):
    place.put("in/a.csv", b"id\n1\n")
    pipeline, kind = reading(place, archive=f"{archive.start}done"), kind_of(place)
    step = "remove_version" if kind is file_systems.S3 else "rename"
    before(monkeypatch, kind, step, lambda: place.put("in/a.csv", b"id\n22\n"))
    if dies and step == "rename":
        before(monkeypatch, kind, "rename_if_free", kill)
        with pytest.raises(Killed):
            run(pipeline, tmp_path, run_id="first")
    else:
        assert run(pipeline, tmp_path, run_id="first") == ["1"]
        assert place.files()["in/a.csv"] == b"id\n22\n"

    assert run(pipeline, tmp_path, run_id="second") == ["22"]
    files = place.files() | archive.files()
    assert b"id\n22\n" in files.values()
    assert all(name.startswith("done/a") for name in files)


@pytest.mark.parametrize("place", ["disk", pytest.param("sftp", marks=pytest.mark.slow)], indirect=True)
class TestSettingAside:
    def test_a_file_that_is_put_back_replaces_no_newer_one(self, place, tmp_path, monkeypatch):
        place.put("in/a.csv", b"id\n1\n")
        before(monkeypatch, kind_of(place), "rename", lambda: place.put("in/a.csv", b"id\n22\n"))
        before(monkeypatch, kind_of(place), "rename_if_free", lambda: place.put("in/a.csv", b"id\n333\n"))
        assert [run(reading(place), tmp_path, run_id=name) for name in "ab"] == [["1"], ["22", "333"]]

    def test_a_run_that_dies_while_a_file_is_hidden_is_finished(self, place, archive, tmp_path, monkeypatch):
        place.put("in/a.csv", b"id\n1\n")
        pipeline = reading(place, archive=f"{archive.start}done")
        before(monkeypatch, kind_of(place), "rename_to_folder" if archive is place else "remove", kill)
        with pytest.raises(Killed):
            run(pipeline, tmp_path, run_id="first")
        place.put("in/a.csv", b"id\n22\n")

        assert run(pipeline, tmp_path, run_id="second") == ["22"]
        assert sorted((place.files() | archive.files()).values()) == [b"id\n1\n", b"id\n22\n"]


def test_an_empty_inbox_is_an_empty_list_unless_it_is_missing_or_must_have_files(place, tmp_path):
    place.put("in/.keep", b"")
    assert run(reading(place), tmp_path, run_id="empty") == []
    with pytest.raises(BatchError, match="No file matches"):
        run(reading(place, missing_ok=False), tmp_path, run_id="strict")
    missing = f"{place.start.rstrip('/')}-x/*" if isinstance(place, InBucket) else f"{place.start}typo/*"
    with pytest.raises(BatchError, match=r"The inbox .* does not exist"):
        run(reading(place, path=missing), tmp_path, run_id="missing")
    assert run(reading(place, path=missing, missing_ok=True), tmp_path, run_id="allowed") == []


def test_an_empty_inbox_empties_no_table(disk, tmp_path):
    disk.put("in/a.csv", b"id\n1\n")
    load = stage("load", "write_table", {"data": ROWS, "sqlite": "shop.db", "table": "rows", "mode": "replace"})
    run(reading(disk, load), tmp_path, run_id="full")
    with pytest.raises(BatchError, match="empty"):
        run(reading(disk, load), tmp_path, run_id="later")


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
