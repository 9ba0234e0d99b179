import gzip
import io
import zipfile

import pytest
import zstandard

from airflow_batch.errors import LimitError
from airflow_batch.formats import archives
from airflow_batch.formats.files import FileError
from tests.support.files import cut_small, read, records, write


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


@pytest.mark.parametrize("piece", [1, 1_000_000])
def test_members_are_read_in_name_order_whatever_their_formats(tmp_path, piece):
    members = {"in/": "", "in/b.csv": "id\nb\n", "a.jsonl.gz": gzip.compress(b'{"id":"a"}')}
    for name in ("p.parquet", "x.xlsx"):
        write(tmp_path / name, [{"id": name[0]}])
        members[name] = (tmp_path / name).read_bytes()
    junk = {"__MACOSX/in/._b.csv": "\0", "in/.DS_Store": "\0"}
    with cut_small(100, piece):
        found = records(path := tmp_path / "all.ZIP", zipped(members | junk), path_as="from")
    assert [record["id"] for record in found] == ["a", "b", "p", "x"]
    assert found[1]["from"] == f"{path}/in/b.csv"
    for pattern in ("*.csv", "in/*", "**/b.csv"):
        assert records(path, member=pattern) == [{"id": "b"}]


def test_a_bad_row_names_its_member(tmp_path):
    [failure] = read(tmp_path / "a.zip", zipped({"b.csv": "a,b\n1\n"}))[1]
    assert (failure["path"], failure["line"]) == (f"{tmp_path}/a.zip/b.csv", 2)


@pytest.mark.parametrize(
    ("content", "config", "message"),
    [
        (zipped({"a.csv": "a\n", "readme.txt": ""}), {}, r"readme\.txt does not tell its format.*give member"),
        (zipped({"a.csv": "a\n"}), {"member": "*.tsv"}, r"no member that matches \*\.tsv\. It holds a\.csv"),
        (zipped({"a.csv": "a\n"})[:-5], {}, "cut off"),
        (zipped({"a.csv": "a\nright\n"}, zipfile.ZIP_STORED).replace(b"right", b"wrong"), {}, "damaged"),
        (zipped({"a.csv": "a\n", "b.csv": "a\n"}).replace(b"b.csv", b"a.csv"), {}, "two members named"),
        (zipped({"a.csv": "a\n"}, zipfile.ZIP_BZIP2), {}, "not packed with Deflate"),
    ],
    ids=range(6),
)
def test_a_refusal_names_its_cause(tmp_path, content, config, message):
    with pytest.raises(FileError, match=message):
        read(tmp_path / "a.zip", content, **config)


@pytest.mark.parametrize("limit", ["MAX_MEMBERS", "MAX_UNPACKED", "MAX_RATIO"])
def test_an_archive_past_a_limit_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(archives, limit, 1)
    with pytest.raises(LimitError, match="limit is"):
        read(tmp_path / "a.zip", zipped({"a.csv": "a\n" * 1000, "b.csv": "a\n"}))


def test_zstd_with_a_long_window(tmp_path):
    parameters = zstandard.ZstdCompressionParameters(window_log=28)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    content = compressor.compress(b"1\n2\n") + compressor.flush()
    assert zstandard.get_frame_parameters(content).window_size == 2**28
    assert records(tmp_path / "a.jsonl.zst", content) == [1, 2]
