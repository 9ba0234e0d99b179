"""A stored list is copied into a file whole, whether or not the kernel can do it."""

import errno
import io
import os

import pytest

from airflow_batch.errors import StoreError
from airflow_batch.lists.writing import stored
from airflow_batch.store import open_store
from airflow_batch.values import encode_lines

ITEMS = [{"n": n} for n in range(200)]


@pytest.fixture
def items(tmp_path, monkeypatch, limits):
    limits(segment_bytes=300)
    monkeypatch.setattr("airflow_batch.store.copying._COPY_BYTES", 100)
    return stored(ITEMS, open_store(str(tmp_path / "work"), create=True), "data")


@pytest.mark.skipif(not hasattr(os, "copy_file_range"), reason="Only Linux copies in the kernel.")
@pytest.mark.parametrize("good_calls", [0, 1, 7, 1000])
def test_the_copy_is_whole_wherever_the_kernel_gives_up(good_calls, items, tmp_path, monkeypatch):
    copy, calls = os.copy_file_range, []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) > good_calls:
            raise OSError(errno.EXDEV, "another file system")
        return copy(*arguments)

    monkeypatch.setattr(os, "copy_file_range", failing)
    with (tmp_path / "out").open("wb") as stream:
        stream.write(b"before\n")
        items.copy_to(stream)
        stream.write(b"after\n")
    assert (tmp_path / "out").read_bytes() == b"before\n" + encode_lines(ITEMS) + b"after\n"
    assert len(calls) >= len(items.segments) > 1


def test_a_buffered_stream_that_is_no_file(items):
    stream = io.BufferedWriter(raw := io.BytesIO())
    items.copy_to(stream)
    stream.flush()
    assert raw.getvalue() == encode_lines(ITEMS)


def test_a_segment_that_is_cut_short_is_noticed(items, tmp_path):
    items.store.put(items.segments[1].key, b"{}\n")
    with (tmp_path / "out").open("wb") as stream, pytest.raises(StoreError, match="missing or cut short"):
        items.copy_to(stream)
