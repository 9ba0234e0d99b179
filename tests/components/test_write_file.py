import json
import logging
import os
import subprocess
import sys

import pytest

from airflow_batch.errors import BatchError
from airflow_batch.formats.atomic import create
from airflow_batch.formats.files import FileError
from airflow_batch.formats.records import UnwritableError
from airflow_batch.values import LazyList
from tests.support.files import records, write
from tests.support.running import loop, run, stage
from tests.support.spilling import spilling

FORMATS = ["json", "jsonl", "csv", "tsv", "parquet", "xlsx", "json.gz", "jsonl.zst", "csv.gz"]
COLUMNS = {"id": "string", "price": "number", "count": "integer", "ok": "boolean", "day": "date"}
DATA = [
    {"id": "007", "price": 1.234, "count": -5, "ok": True, "day": "2026-01-02"},
    {"id": 'Café, "A";\n\tB', "price": None, "count": None, "ok": False, "day": None},
]


class Lazy(LazyList):
    def __init__(self, items):
        self._items = items

    def blocks(self):
        yield []
        yield from ([item] for item in self._items)


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("kind", [list, Lazy])
@pytest.mark.parametrize("data", [DATA, []], ids=["records", "empty"])
def test_round_trip(tmp_path, extension, kind, data):
    path = tmp_path / "new" / f"a.{extension}"
    assert write(path, kind(data)) == {"path": str(path), "count": len(data)}
    assert records(path, columns=COLUMNS if data and "json" not in extension else None) == data
    assert [each.name for each in path.parent.iterdir()] == [path.name]


@pytest.mark.parametrize("extension", FORMATS)
def test_columns_select_order_and_type(tmp_path, extension):
    write(path := tmp_path / f"a.{extension}", [{"a": 1, "b": 2, "c": 3}], columns={"c": "string", "a": "string"})
    assert [list(record.items()) for record in records(path)] == [[("c", "3"), ("a", "1")]]


def test_json_takes_any_value(tmp_path):
    assert write(tmp_path / "a.json", {"rows": [Lazy([1, 2])]})["count"] == 1
    assert json.loads((tmp_path / "a.json").read_text()) == {"rows": [[1, 2]]}


def test_csv_has_every_key_and_nested_values_as_json(tmp_path):
    write(tmp_path / "a.csv", Lazy([{"a": [1, None]}, {"b": True, "a": 1.5}]))
    assert (tmp_path / "a.csv").read_bytes() == b'a,b\r\n"[1,null]",\r\n1.5,true\r\n'


def test_formulas_are_escaped_and_counted(tmp_path, caplog):
    formulas = ["=1+1", "@SUM(A1)", "+A1", "-2+3", "\t=1", "-1\n=2"]
    harmless = ["-5", "-1e-5", "+1 (555) 010-0", "-", "a=1", "a\n=1"]
    data = [{"=key": text} for text in formulas + harmless]
    with caplog.at_level(logging.INFO):
        write(path := tmp_path / "a.csv", data)
    assert [record["'=key"] for record in records(path)] == [f"'{text}" for text in formulas] + harmless
    assert caplog.messages[-1].endswith(": 7")
    write(path, data, escape_formulas=False)
    assert records(path) == data


@pytest.mark.parametrize(
    ("name", "data", "config", "message"),
    [
        ("a.jsonl", {"a": 1}, {}, "must be a list"),
        ("a.csv", [{"a": 1}, 2], {}, "record 1 is 2"),
        ("a.csv", [{}], {}, "needs a column"),
        ("a.csv.gz", [{"a": 1}] * 600 + [{"a": "x"}], {"columns": {"a": "number"}}, "Record 600, column 'a'"),
    ],
)
def test_a_failed_write_leaves_the_old_file(tmp_path, name, data, config, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(UnwritableError, match=message):
        write(tmp_path / name, data, **config)
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {name: "old"}


def test_a_killed_write_leaves_nothing_that_is_seen_or_that_lasts(tmp_path):
    dying = (
        "import os, sys; from airflow_batch.formats.atomic import create\n"
        "with create(sys.argv[1]) as stream: stream.write(b'1'); stream.flush(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", dying, tmp_path / "a.jsonl"]).returncode == -9
    assert len(list(tmp_path.iterdir())) == 1
    assert records(tmp_path / "*", missing_ok=True) == []
    write(tmp_path / "a.jsonl", [2])
    assert [each.name for each in tmp_path.iterdir()] == ["a.jsonl"]


def test_two_writers_do_not_spoil_each_other(tmp_path):
    with create(str(tmp_path / "a.jsonl")) as slower:
        write(tmp_path / "a.jsonl", [1])
        slower.write(b"2\n")
    assert records(tmp_path / "a.jsonl") == [2]


def test_permissions_are_the_usual_ones_or_those_of_the_replaced_file(tmp_path):
    previous = os.umask(0o022)
    try:
        write(path := tmp_path / "a.json", 1)
        assert path.stat().st_mode & 0o777 == 0o644
        path.chmod(0o600)
        write(path, 2)
        assert path.stat().st_mode & 0o777 == 0o600
    finally:
        os.umask(previous)


@pytest.mark.parametrize(("name", "message"), [("folder.json", "is a folder"), ("file/a.json", "needs a folder")])
def test_an_impossible_place_is_explained(tmp_path, name, message):
    (tmp_path / "folder.json").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(FileError, match=message):
        write(tmp_path / name, 1)


def write_each(folder, data, path, **config):
    save = stage("save", "write_file", {"data": "{{input.data}}", "path": path, **config})
    return run({"stages": [save]}, folder, input={"data": data, "base": f"{folder}/out"})


@pytest.mark.parametrize(
    ("extension", "forced"), [*((each, False) for each in FORMATS), ("csv", True), ("parquet", True)]
)
def test_a_file_for_each_path(tmp_path, extension, forced):
    data = [{"year": f"y{n % 2}", "shop": ["é", "b\nc", "a"][n % 3], "n": f"row {n}"} for n in range(30)]
    with spilling(forced):
        output = write_each(tmp_path, data, "{{input.base}}/{{item.year}}/{{upper(item.shop)}}." + extension)
    expected = {}
    for record in data:
        expected.setdefault(f"{tmp_path}/out/{record['year']}/{record['shop'].upper()}.{extension}", []).append(record)
    assert output == {"files": [{"path": path, "count": 5} for path in sorted(expected)], "count": 30}
    assert {str(path): records(path) for path in tmp_path.glob("out/*/*")} == expected


def test_all_the_files_have_the_same_columns_and_types(tmp_path):
    from pyarrow.parquet import read_schema

    data = [{"m": 1, "a": 1}, {"m": 2, "a": 1.5, "b": "x"}]
    write_each(tmp_path, data, "{{item.m}}.parquet")
    assert read_schema(tmp_path / "1.parquet") == read_schema(tmp_path / "2.parquet")
    write_each(tmp_path, data, "{{item.m}}.csv", columns=["b", "a"])
    assert (tmp_path / "1.csv").read_text().split() == ["b,a", ",1"]


def test_values_that_spell_one_path_share_its_file(tmp_path):
    output = write_each(tmp_path, [["a", "bc"], [1, 2], ["ab", "c"], ["1", "2"]], "{{item[0]}}{{item[1]}}.jsonl")
    assert [(os.path.relpath(file["path"], tmp_path), file["count"]) for file in output["files"]] == [
        ("12.jsonl", 2),
        ("abc.jsonl", 2),
    ]
    assert write_each(tmp_path, [], "{{item.m}}.csv") == {"files": [], "count": 0}


@pytest.mark.parametrize(
    ("path", "record", "message"),
    [
        ("out/{{item.m}}.csv", {"m": "2026/01"}, "would add a folder"),
        ("{{item.m}}/a.csv", {"m": "/tmp"}, "would add a folder"),
        ("{{item.m}}/a.csv", {"m": ".."}, "would leave a folder"),
        ("out/{{item.m}}/a.csv", {"m": ""}, "would leave a folder"),
        ("out/{{item.m}}{{item.m}}/a.csv", {"m": "."}, "would leave a folder"),
        ("out/{{item.m}}.csv", {"m": None}, "must be text or a number"),
        ("out/{{item.m}}.csv", {"m": "a\0"}, "NUL"),
        ("out/{{item.m}}.csv", {"mm": "a"}, "item.m is missing.*Did you mean 'mm'"),
    ],
)
def test_a_value_that_cannot_stand_in_the_path_fails_before_any_file_is_written(tmp_path, path, record, message):
    with pytest.raises(BatchError, match=message):
        write_each(tmp_path, [{"m": "!first"}, record], path)
    assert list(tmp_path.rglob("*.csv")) == []


def test_a_file_for_each_path_within_a_loop(tmp_path):
    save = stage("save", "write_file", {"data": "{{record.value}}", "path": "out/{{context.index}}-{{item}}.json"})
    run({"stages": loop(save, parallel=True)}, tmp_path, input={"items": [["a", "b", "a"], ["a"]]})
    files = {path.name: records(path) for path in tmp_path.glob("out/*")}
    assert files == {"0-a.json": ["a", "a"], "0-b.json": ["b"], "1-a.json": ["a"]}
