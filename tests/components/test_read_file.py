import sys

import pytest

from airflow_batch.columns import Column
from airflow_batch.components.base import ConfigError
from airflow_batch.components.builtin.read_file import ReadFile
from airflow_batch.components.source import MalformedSourceError
from airflow_batch.errors import BatchError
from airflow_batch.formats.files import FileError, SourceChangedError
from tests.support import running
from tests.support.files import context, cut_small, read, read_table, records, write


def test_a_glob_may_mix_formats(tmp_path):
    (tmp_path / "b.JSON").write_text("[2]")
    (tmp_path / "a.ndjson").write_text("1")
    (tmp_path / "c.tsv").write_text("a,b\n3,4\n")
    assert records(tmp_path / "*") == [1, 2, {"a,b": "3,4"}]


def test_malformed_rows_count_against_the_limit(tmp_path):
    (tmp_path / "a.jsonl").write_text("1\n{\n3\n")
    with pytest.raises(MalformedSourceError, match=r"a\.jsonl, line 2"):
        ReadFile(path="a.jsonl").run(context(tmp_path))
    report = ReadFile(path="a.jsonl", max_failed_records=1).run(context(tmp_path))
    assert (report.output, report.stats["failed"], report.failures[0]["item"]) == ([1, 3], 1, "{")


def test_a_file_that_changed_since_the_survey_is_not_read(tmp_path):
    (path := tmp_path / "a.jsonl").write_text("1\n")
    source = ReadFile(path="a.jsonl")
    pieces = source.survey(context(tmp_path))
    assert not source.was_rewritten(pieces, context(tmp_path))
    path.write_text("1\n2\n")
    assert source.was_rewritten(pieces, context(tmp_path))
    with pytest.raises(SourceChangedError, match="changed"):
        next(source.read(pieces[0], context(tmp_path)))
    path.unlink()
    assert not source.was_rewritten(pieces, context(tmp_path))
    with pytest.raises(SourceChangedError, match="was removed"):
        next(source.read(pieces[0], context(tmp_path)))


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", "1\n" * 50_000), ("a.json", f"[{'1,' * 50_000}1]")], ids="lj"
)
def test_a_file_that_changes_while_it_is_read_is_an_error(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    source = ReadFile(path=name)
    with cut_small(1000, 1_000_000):
        chunks = source.read(source.survey(context(tmp_path))[0], context(tmp_path))
        next(chunks)
        (tmp_path / name).write_text("")
        with pytest.raises(SourceChangedError):
            list(chunks)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("a.txt", {}, "Give format"),
        ("a.csv", {"pointer": "/rows"}, "pointer applies to json"),
        ("a.jsonl", {"columns": {"a": "date"}}, "columns applies to csv"),
        ("a.parquet.gz", {}, "its own compression"),
    ],
)
def test_options_that_do_not_fit_the_file_are_refused(tmp_path, name, config, message):
    with pytest.raises(FileError, match=message):
        read(tmp_path / name, "1", **config)


@pytest.mark.parametrize("config", [{"encoding": "hex"}, {"delimiter": ";;"}, {"pointer": "rows"}], ids=str)
def test_bad_options_are_named(config):
    with pytest.raises(ConfigError, match=next(iter(config))):
        ReadFile.parse({"path": "a", **config})


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "airflow_batch.formats.xlsx", raising=False)
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(FileError, match=r"airflow-batch\[xlsx\]"):
        read(tmp_path / "a.xlsx", "")


def test_the_columns_are_those_of_all_the_files(tmp_path):
    (tmp_path / "a.csv").write_text("id,n\n")
    write(tmp_path / "b.parquet", [{"n": 1.5, "id": 1, "ok": True}])
    write(tmp_path / "c.xlsx", [{"n": 2, "note": "x"}])
    kinds = {"id": None, "n": "number", "from": "string", "ok": "boolean", "note": None}
    columns = read_table(tmp_path / "*", columns={"n": "number"}, path_as="from")[2]
    assert list(columns.items()) == [(name, Column(kind)) for name, kind in kinds.items()]
    assert read_table(tmp_path / "d.jsonl", '{"id": 1}', path_as="from")[2] is None
    assert read_table(tmp_path / "*")[2] is None


@pytest.mark.parametrize("content", ['{"a":{}}', '{"a":{}}\n{ }'])
def test_path_as_adds_the_path(tmp_path, content):
    found = records(path := tmp_path / 'a".jsonl', content, path_as="from")
    assert found == [{"a": {}, "from": str(path)}, {"from": str(path)}][: len(content.splitlines())]


@pytest.mark.parametrize(("content", "message"), [('{"from": 1}', "another name"), ('"}"', "adds a key to objects")])
def test_path_as_replaces_nothing(tmp_path, content, message):
    with pytest.raises(FileError, match=message):
        read(tmp_path / "a.jsonl", content, path_as="from")


@pytest.mark.parametrize("extension", ["csv", "jsonl", "parquet"])
def test_folders_that_a_wildcard_matched_give_columns(tmp_path, extension):
    write(tmp_path / f"year=2026/month=03/city=S%C3%A3o/a.{extension}", [{"id": "A"}])
    write(tmp_path / f"year=2026/month=4/city=__HIVE_DEFAULT_PARTITION__/a.{extension}", [{"id": "B", "month": 5}])
    found = records(tmp_path / f"year=2026/**/*.{extension}", columns={"month": "integer"})
    assert found == [{"id": "A", "month": 3, "city": "São"}, {"id": "B", "month": 5, "city": None}]
    assert records(tmp_path / f"year=2026/month=0*/*/a.{extension}")[0]["month"] == "03"
    with pytest.raises(FileError, match="folder that gives the column 'city'"):
        read(tmp_path / f"**/*.{extension}", columns={"city": "number"})


@pytest.mark.parametrize("piece", [4, 1_000_000])
def test_each_line_is_a_string(tmp_path, piece):
    with cut_small(3, piece):
        found = records(tmp_path / "a.log", '\ufeff a \r\n\n"é\u2028\x0c"\rlast', format="lines")
    assert found == [" a ", "", '"é\u2028\x0c"', "last"]


def test_pieces_in_turn_are_whole_files(tmp_path):
    (tmp_path / "a.csv").write_text("a\n" + "x\n" * 50)
    source = ReadFile(path="a.csv")
    with cut_small(8, 10):
        [piece] = source.pieces_in_turn(context(tmp_path))
        assert sum(chunk.count for chunk in source.read(piece, context(tmp_path))) == 50


def test_a_list_of_paths_is_read_in_its_order_and_each_file_once(tmp_path):
    files = {"a.csv": "n\n1\n", "day=2/b.csv": "n\n2\n", "day=3/c.csv": "n\n3\n"}

    def read_paths(path, given=None, **config):
        pipeline = {"stages": [running.stage("read", "read_file", {"path": path, **config})]}
        return running.run(pipeline, tmp_path, {"paths": given}, files)

    assert read_paths("{{input.paths}}", ["day=2/b.csv", "a.csv", "day=2/b.csv"]) == [{"n": "2"}, {"n": "1"}]
    assert read_paths(["*/c.csv", "{{input.paths}}.csv"], "a") == [{"n": "3", "day": "3"}, {"n": "1"}]
    assert read_paths("{{input.paths}}", [], missing_ok=True) == []
    for given, problem in [([], "empty list"), (["a.csv", "z.csv"], "No file matches .*z.csv"), ([None], "is null")]:
        with pytest.raises(BatchError, match=problem):
            read_paths("{{input.paths}}", given)
