import sys

import pytest

from airflow_batch.components.base import ConfigError
from airflow_batch.components.builtin.read_file import ReadFile
from airflow_batch.components.source import MalformedSourceError
from airflow_batch.formats.files import FileError, SourceChangedError
from tests.support.files import context, cut_small, read, records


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


@pytest.mark.parametrize(("extra", "library"), [("parquet", "pyarrow"), ("xlsx", "python_calamine")])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, extra, library):
    monkeypatch.delitem(sys.modules, f"airflow_batch.formats.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(FileError, match=rf"airflow-batch\[{extra}\]"):
        read(tmp_path / f"a.{extra}", "")
