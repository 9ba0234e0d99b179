import os
import shutil

import pytest

from airflow_batch.components.builtin.read_file import ReadFile
from airflow_batch.formats.files import File, SourceChangedError
from tests.support.files import context


@pytest.mark.parametrize("path", ["a.jsonl", "../data/a.jsonl"])
def test_a_file_beside_the_pipeline_is_the_same_in_another_clone(tmp_path, path):
    folder = tmp_path / "dags"
    for name in ("dags", "data"):
        (tmp_path / name).mkdir()
    (file := folder / path).write_text("1\n")
    source = ReadFile(path=path)
    pieces = source.survey(context(folder))

    shutil.copyfile(file, tmp_path / "clone")
    os.utime((tmp_path / "clone").replace(file), (1, 1))
    assert source.survey(context(folder)) == pieces
    assert not source.was_rewritten(pieces, context(folder))
    assert b"".join(chunk.lines for chunk in source.read(pieces[0], context(folder))) == b"1\n"

    file.write_text("2\n")
    assert source.was_rewritten(pieces, context(folder))
    with pytest.raises(SourceChangedError):
        list(source.read(pieces[0], context(folder)))


def test_a_version_that_is_a_modification_time_is_compared_as_one(tmp_path):
    (path := tmp_path / "a.jsonl").write_text("1\n")
    stored = File(str(path), 2, str(path.stat().st_mtime_ns))
    assert stored.current() == stored
    os.utime(path, (1, 1))
    assert stored.current() != stored
