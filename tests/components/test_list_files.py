import os

import pytest

from airflow_batch.components.base import Placement
from airflow_batch.components.builtin.list_files import ListFiles
from airflow_batch.errors import NotReadyError
from airflow_batch.formats.files import FileError
from airflow_batch.formats.paths import PathError
from tests.support.files import context


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "files [2]"
    for name in ("b.csv", "a[1].csv", "a1.csv", ".hidden.csv", "deep.csv/c.csv"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("abc")
        os.utime(folder / name, (0, 86_400))
    return folder


def listed(folder, **config):
    return ListFiles.parse(config).run(context(folder))


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("*.csv", ["a1.csv", "a[1].csv", "b.csv"]),
        ("**/?.csv", ["b.csv", "c.csv"]),
        ("a[1].csv", ["a[1].csv"]),
        (".*", [".hidden.csv"]),
    ],
)
def test_matches_are_files_in_name_order(folder, path, names):
    assert [file["name"] for file in listed(folder, path=path)] == names


def test_a_file_is_described(folder):
    described = {"path": str(folder / "b.csv"), "name": "b.csv", "size": 3, "modified": "1970-01-02T00:00:00+00:00"}
    assert listed(folder, path="b.csv") == listed(folder, path=f"file://{folder}/b.csv") == [described]


def test_no_match(folder):
    assert listed(folder, path="*.json", missing_ok=True) == []
    with pytest.raises(FileError, match=r"No file matches .*\*\.json"):
        listed(folder, path="*.json")
    with pytest.raises(NotReadyError) as waiting:
        listed(folder, path="*.json", wait="2m")
    assert waiting.value.patience == 120


def test_waiting_for_what_may_be_missing_is_a_mistake():
    assert [field for field, _ in ListFiles.problems({"wait": "1m", "missing_ok": True}, Placement())] == ["wait"]


def test_a_connection_needs_a_url(folder):
    with pytest.raises(PathError, match="s3://bucket/key"):
        listed(folder, path="bucket/key", conn_id="aws")
