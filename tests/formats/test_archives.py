import gzip
import io
import struct
import zipfile
import zlib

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


def named(written, unicode_path=None, checked=None):
    """An archive whose one member has these bytes for its name, without the UTF-8 flag."""
    entry = zipfile.ZipInfo(stand_in := "#" * len(written))
    if unicode_path:
        field = struct.pack("<BL", 1, zlib.crc32(checked or written)) + unicode_path.encode()
        entry.extra = struct.pack("<HHB", 0x5455, 1, 0) + struct.pack("<HH", 0x7075, len(field)) + field
    return zipped({entry: "id\n1\n"}).replace(stand_in.encode(), written)


@pytest.mark.parametrize(
    ("content", "pattern", "name"),
    [
        (named("März.csv".encode()), "März*", "März.csv"),
        (named("März.csv".encode("cp437")), "März*", "März.csv"),
        (named("Ma\u0308rz.csv".encode()), "März*", "Ma\u0308rz.csv"),
        (named("Март.csv".encode("cp866"), "Март.csv"), "Март*", "Март.csv"),
        (named(b"in\\__.csv", "in\\三月.csv"), "in/三*", "in/三月.csv"),
        (named(b"renamed.csv", "Март.csv", checked=b"old.csv"), "re*", "renamed.csv"),
        (zipped({"in\\": "", "in\\a.csv": "id\n1\n", "in\\.hidden": ""}), None, "in/a.csv"),
        (zipped({"./": "", "./in/a.csv": "id\n1\n"}), "in/*", "in/a.csv"),
    ],
    ids=range(8),
)
def test_a_member_has_the_name_that_its_author_saw(tmp_path, content, pattern, name):
    found = records(tmp_path / "a.zip", content, member=pattern, path_as="from")
    assert found == [{"id": "1", "from": f"{tmp_path}/a.zip/{name}"}]
