import gc

import pytest

from airflow_batch.components.builtin.list_files import ListFiles
from airflow_batch.components.builtin.read_file import ReadFile
from airflow_batch.components.builtin.write_file import WriteFile
from airflow_batch.formats.atomic import create
from airflow_batch.formats.files import FileError, SourceChangedError
from airflow_batch.settings import MB
from tests.support.files import context, cut_small


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.json.gz", "a.tsv.zst", "a.parquet", "a #1?.xlsx"])
def test_round_trip(s3, tmp_path, name):
    data = [{"id": f"row {index}"} for index in range(20)]
    where = {"path": s3.url(f"out/{name}"), "conn_id": s3.conn_id}
    assert WriteFile(data=data, **where).run(context(tmp_path)) == {"path": where["path"], "count": 20}
    with cut_small(32, 100):
        assert ReadFile(**where).run(context(tmp_path)).output == data
    assert s3.listing() == [f"out/{name}"]


def test_globs(s3, tmp_path):
    for key in ("in/b.jsonl", "in/a.jsonl", "in/.hidden.jsonl", "in/deep/c.jsonl"):
        s3.put(key, f'"{key}"\n'.encode())
    where = {"path": s3.url("in/*.jsonl"), "conn_id": s3.conn_id}
    listed = ListFiles(**where).run(context(tmp_path))
    assert [(file["path"], file["size"]) for file in listed] == [(s3.url("in/a.jsonl"), 13), (s3.url("in/b.jsonl"), 13)]
    assert listed[0]["modified"].endswith("+00:00")
    assert ReadFile(**where).run(context(tmp_path)).output == ["in/a.jsonl", "in/b.jsonl"]
    with pytest.raises(FileError, match="No file matches"):
        ReadFile(path=s3.url("none/*.csv"), conn_id=s3.conn_id).survey(context(tmp_path))


def test_a_replaced_object_is_noticed(s3, tmp_path):
    s3.put("a.jsonl", b"1\n")
    source = ReadFile(path=s3.url("a.jsonl"), conn_id=s3.conn_id)
    [piece] = source.survey(context(tmp_path))
    s3.put("a.jsonl", b"2\n")
    assert source.was_rewritten([piece], context(tmp_path))
    with pytest.raises(SourceChangedError):
        list(source.read(piece, context(tmp_path)))


@pytest.mark.parametrize("size", [10, 17 * MB])
def test_an_upload_is_whole_or_absent(s3, size):
    def upload(content, error=None):
        with create(s3.url("a.bin"), s3.conn_id) as stream:
            stream.write(content)
            if error:
                raise error

    upload(b"1" * size)
    with pytest.raises(KeyboardInterrupt):
        upload(b"2" * size, KeyboardInterrupt)
    gc.collect()
    assert s3.get("a.bin") == b"1" * size
    assert "Uploads" not in s3.client.list_multipart_uploads(Bucket=s3.name)
