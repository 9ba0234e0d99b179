import os
import random
from contextlib import nullcontext
from pathlib import Path

import pytest

from airflow_batch import retries
from airflow_batch.connections import ConnectionSetupError
from airflow_batch.formats.atomic import create
from airflow_batch.formats.file_errors import FileConnectionError, FileError
from airflow_batch.formats.files import find
from airflow_batch.settings import MB
from tests.support.files import cut_small
from tests.support.running import run, stage

DATA = [{"id": f"row {index}"} for index in range(20)]


def upload(sftp, name, content, error=None):
    with create(sftp.url(name), sftp.conn_id) as stream:
        stream.write(content)
        if error:
            raise error


def round_trip(sftp, folder, name):
    where = {"path": sftp.url(f"out/new/{name}"), "conn_id": sftp.conn_id}
    moved = {"from": where["path"], "to": sftp.url("done/"), "conn_id": sftp.conn_id}
    stages = [
        stage("save", "write_file", {"data": DATA, **where}),
        stage("move", "move_file", moved, depends_on=["save"]),
        stage("read", "read_file", where | {"path": sftp.url("**/a*")}, depends_on=["move"]),
    ]
    with cut_small(32, 100):
        assert run({"stages": stages}, folder) == DATA


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.json.gz", "a.parquet", "a #1?.xlsx"])
def test_a_file_is_written_moved_and_read(sftp, tmp_path, name):
    round_trip(sftp, tmp_path, name)
    assert sftp.listing() == [f"done/{name}"]


@pytest.mark.parametrize("request_name", ["write", "rename", "read"])
def test_a_lost_connection_is_retried_by_default(sftp, tmp_path, monkeypatch, request_name):
    monkeypatch.setattr(retries.RetryPolicy, "pause_after", lambda *_: 0)
    sftp.drops = [request_name] * 2
    round_trip(sftp, tmp_path, "a.jsonl")
    assert sftp.drops == []


def test_a_connection_that_was_closed_while_idle_is_opened_again(sftp):
    upload(sftp, "a.bin", b"1")
    sftp.hang_up()
    with pytest.raises(FileConnectionError):
        upload(sftp, "a.bin", b"2")
    upload(sftp, "a.bin", b"3")
    assert (sftp.root / "a.bin").read_bytes() == b"3"


@pytest.mark.parametrize("replaces_on_rename", [True, False])
def test_a_file_is_replaced_whole_or_not_at_all(sftp, replaces_on_rename):
    sftp.replaces_on_rename = replaces_on_rename
    upload(sftp, "a.bin", b"old")
    with pytest.raises(KeyboardInterrupt):
        upload(sftp, "a.bin", b"cut off", KeyboardInterrupt)
    assert (sftp.listing(), (sftp.root / "a.bin").read_bytes()) == (["a.bin"], b"old")
    upload(sftp, "a.bin", content := random.Random(1).randbytes(5 * MB))
    assert sftp.listing() == ["a.bin"]
    with find(sftp.url("a.bin"), sftp.root, sftp.conn_id)[0].open() as stream:
        assert stream.read() == content


def test_what_a_dead_writer_left_is_removed_after_a_day(sftp):
    old, recent = (f".b.csv.{digit * 16}.partial" for digit in "01")
    for name in (old, recent):
        (sftp.root / name).touch()
    os.utime(sftp.root / old, (1, 1))
    upload(sftp, "a.bin", b"1")
    assert sftp.listing() == [recent, "a.bin"]


def test_refusals_are_explained(sftp, monkeypatch):
    with pytest.raises(ConnectionSetupError, match="needs conn_id"):
        find(sftp.url("a"), sftp.root)
    monkeypatch.setenv(variable := f"AIRFLOW_CONN_{sftp.conn_id.upper()}", sftp.connection("wrong"))
    with pytest.raises(FileError, match="Permission denied"):
        upload(sftp, "a.bin", b"1")
    monkeypatch.setenv(variable, sftp.connection())
    (sftp.root / "folder").mkdir()
    with pytest.raises(FileError, match="is a folder"):
        upload(sftp, "folder", b"1")
    assert sftp.listing() == []


def test_a_server_that_is_down_is_unreachable(sftp):
    sftp.stop_listening()
    with pytest.raises(FileConnectionError) as caught:
        upload(sftp, "a.bin", b"1")
    assert (caught.value.unreachable, caught.value.repeatable) == (True, True)


def test_keys_in_the_connection_are_used_and_checked(sftp, monkeypatch):
    def look(**extra):
        monkeypatch.setenv(f"AIRFLOW_CONN_{sftp.conn_id.upper()}", sftp.connection(None, **extra))
        return find(sftp.url("*"), sftp.root, sftp.conn_id)

    private_key = sftp.client_key.export_private_key().decode()
    with pytest.raises(ConnectionSetupError, match="absent"):
        look(key_file=str(sftp.root / "absent"))
    for extra in ({"host_key": sftp.client_key.export_public_key().decode()}, {"no_host_key_check": "false"}):
        with pytest.raises(FileError, match="Host key is not trusted"):
            look(private_key=private_key, **extra)
    assert look(private_key=private_key, host_key=sftp.host_key.export_public_key().decode()) == []


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_permissions_when_it_is_replaced(sftp, mode):
    upload(sftp, "a.bin", b"old")
    (sftp.root / "a.bin").chmod(mode)
    with create(sftp.url("a.bin"), sftp.conn_id) as stream:
        assert [path.stat().st_mode & 0o777 for path in sftp.root.iterdir()] == [mode, mode]
        stream.write(b"new")
    assert ((sftp.root / "a.bin").stat().st_mode & 0o777, (sftp.root / "a.bin").read_bytes()) == (mode, b"new")


@pytest.mark.parametrize(
    ("host", "is_its_key", "extra", "is_accepted"),
    [
        ("[127.0.0.1]:{port}", True, {}, True),
        ("[127.0.0.1]:{port}", False, {}, False),
        ("[127.0.0.1]:{port}", False, {"no_host_key_check": "true"}, False),
        ("[127.0.0.1]:{port}", False, {"allow_host_key_change": "true"}, True),
        ("127.0.0.1", False, {}, True),
    ],
)
def test_a_host_key_that_has_changed_is_refused(sftp, monkeypatch, host, is_its_key, extra, is_accepted):
    key = (sftp.host_key if is_its_key else sftp.client_key).export_public_key().decode()
    (Path.home() / ".ssh").mkdir()
    (Path.home() / ".ssh/known_hosts").write_text(f"{host.format(port=sftp.port)} {key}")
    monkeypatch.setenv(f"AIRFLOW_CONN_{sftp.conn_id.upper()}", sftp.connection(**extra))
    with nullcontext() if is_accepted else pytest.raises(FileError, match="Host key is not trusted"):
        upload(sftp, "a.bin", b"1")
    assert sftp.listing() == ["a.bin"] * is_accepted
