from itertools import product
from types import SimpleNamespace

import pytest

from airflow_batch.components.builtin.move_file import MoveFile
from airflow_batch.formats import file_systems, moving
from airflow_batch.formats.files import FileError, SourceChangedError
from airflow_batch.formats.paths import PathError
from tests.engine.rig import Killed
from tests.support.files import context
from tests.support.running import loop, run, stage


def in_folder(root, url):
    def put(name, content):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)

    def contents():
        return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}

    return SimpleNamespace(url=url, put=put, contents=contents)


@pytest.fixture
def stores(request, tmp_path):
    def store(kind):
        if kind == "local":
            return in_folder(tmp_path, lambda name: f"{tmp_path}/{name}")
        server = request.getfixturevalue(kind)

        def url(name):
            return server.url(name).replace("://", f"://{server.conn_id}@")

        if kind == "sftp":
            return in_folder(server.root, url)
        return SimpleNamespace(url=url, put=server.put, contents=lambda: {k: server.get(k) for k in server.listing()})

    return store


def move(folder, source, target, **config):
    return MoveFile.parse({"from": source, "to": target, **config}).run(context(folder))


@pytest.mark.parametrize(("here", "there"), list(product(["local", "s3", "sftp"], repeat=2)))
def test_a_move_between_any_stores(stores, tmp_path, here, there):
    here, there = stores(here), stores(there)
    paths = here.url("in/a[1]?.csv"), there.url("done/a[1]?.csv")

    def files():
        return here.contents() | there.contents()

    with pytest.raises(FileError, match="no such file"):
        move(tmp_path, *paths)
    here.put("in/a[1]?.csv", b"first")
    for _ in range(2):
        assert move(tmp_path, *paths) == {"path": paths[1]}
        assert files() == {"done/a[1]?.csv": b"first"}

    here.put("in/a[1]?.csv", b"first")  # As a crash between the copy and the removal leaves it.
    move(tmp_path, *paths)
    assert files() == {"done/a[1]?.csv": b"first"}

    here.put("in/a[1]?.csv", b"other")
    with pytest.raises(FileError, match="set overwrite"):
        move(tmp_path, *paths)
    assert files() == {"in/a[1]?.csv": b"other", "done/a[1]?.csv": b"first"}
    move(tmp_path, *paths, overwrite=True)
    assert files() == {"done/a[1]?.csv": b"other"}


@pytest.mark.parametrize("kind", ["local", "s3", "sftp"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_file_that_is_moved_onto_itself_stays(stores, tmp_path, kind, overwrite):
    (store := stores(kind)).put("in/a.csv", b"1")
    move(tmp_path, store.url("in/a.csv"), store.url("in/"), overwrite=overwrite)
    assert store.contents() == {"in/a.csv": b"1"}


def test_links_lose_nothing(tmp_path):
    (tmp_path / "a").write_text("1")
    (tmp_path / "link").symlink_to("a")
    move(tmp_path, "a", "link")
    move(tmp_path, "link", "done/b")
    (tmp_path / "twin").hardlink_to(tmp_path / "a")
    move(tmp_path, "twin", "a")
    assert in_folder(tmp_path, None).contents() == {"a": b"1", "done/b": b"1"}


def test_conn_id_is_for_the_side_that_is_a_url(s3, tmp_path):
    (tmp_path / "a.csv").write_text("1")
    with pytest.raises(PathError, match="must be a URL"):
        move(tmp_path, "a.csv", "bucket/a.csv", conn_id=s3.conn_id)
    move(tmp_path, "a.csv", s3.url("done/"), conn_id=s3.conn_id)
    assert s3.listing() == ["done/a.csv"]


def test_a_file_that_grows_while_it_is_copied_is_kept(s3, tmp_path, monkeypatch):
    (path := tmp_path / "a.csv").write_text("1")

    def growing(file):
        yield path.read_bytes()
        path.write_text("12")

    monkeypatch.setattr(moving, "_blocks", growing)
    with pytest.raises(SourceChangedError):
        move(tmp_path, "a.csv", s3.url("a.csv"), conn_id=s3.conn_id)
    assert (path.read_text(), s3.listing()) == ("12", [])


@pytest.mark.parametrize(
    ("here", "there", "step"),
    [("local", "s3", "rename"), ("sftp", "local", "rename"), ("s3", "sftp", "remove_version")],
)
def test_a_file_that_is_replaced_after_the_last_check_is_kept(stores, tmp_path, monkeypatch, here, there, step):
    (here := stores(here)).put("in/a.csv", b"1")
    there, kind = stores(there), type(file_systems.file_system_of(here.url("in"), None))
    original = getattr(kind, step)
    monkeypatch.setattr(kind, step, lambda *arguments: here.put("in/a.csv", b"22") or original(*arguments))
    with pytest.raises(SourceChangedError):
        move(tmp_path, here.url("in/a.csv"), there.url("done/"))
    assert (here.contents(), there.contents()) == ({"in/a.csv": b"22"}, {"done/a.csv": b"1"})


@pytest.mark.parametrize("step", ["remove", "rename"], ids=["killed while it is hidden", "refused a rename"])
def test_a_move_from_a_server_ends_well_though(stores, tmp_path, monkeypatch, step):
    (server := stores("sftp")).put("a.csv", b"1")

    def fail(*arguments):
        monkeypatch.setattr(file_systems.Sftp, step, getattr(file_systems.Server, step))
        raise Killed if step == "remove" else PermissionError

    monkeypatch.setattr(file_systems.Sftp, step, fail)
    if step == "remove":
        with pytest.raises(Killed):
            move(tmp_path, server.url("a.csv"), "a.csv")
    move(tmp_path, server.url("a.csv"), "a.csv")
    assert (server.contents(), (tmp_path / "a.csv").read_bytes()) == ({}, b"1")


@pytest.mark.parametrize(("source", "target"), [("folder", "b"), ("a", "folder")])
def test_a_folder_is_refused(tmp_path, source, target):
    (tmp_path / "folder").mkdir()
    (tmp_path / "a").touch()
    with pytest.raises(FileError, match=r"a (folder|directory)"):
        move(tmp_path, source, target)


def test_an_inbox_is_converted_and_archived_in_a_parallel_loop(tmp_path):
    each = loop(
        stage("read", "read_file", {"path": "{{context.item.path}}"}),
        stage("save", "write_file", {"data": "{{stages.read.output}}", "path": "out/{{context.item.name}}.csv"}),
        stage("move", "move_file", {"from": "{{context.item.path}}", "to": "done/"}),
        items="{{stages.inbox.output}}",
        parallel=True,
    )
    files = {f"in/{number}.jsonl": f'{{"v": {number}}}' for number in range(5)}
    run({"stages": [stage("inbox", "list_files", {"path": "in/*"}), *each]}, tmp_path, files=files)
    assert [len(list((tmp_path / folder).iterdir())) for folder in ("in", "done")] == [0, 5]
    assert (tmp_path / "out/3.jsonl.csv").read_text().split() == ["v", "3"]
