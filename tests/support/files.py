"""Runs the file components without a pipeline."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

from airflow_batch.components.builtin.read_file import ReadFile
from airflow_batch.components.builtin.write_file import WriteFile
from airflow_batch.components.source import add_findings
from airflow_batch.engine.calls.lists import PlainList
from airflow_batch.formats import text
from airflow_batch.lists.stored import StoredList
from airflow_batch.lists.writing import stored
from airflow_batch.settings import settings
from airflow_batch.store import open_store
from airflow_batch.values import decode, decode_lines, encode


def context(folder):
    return SimpleNamespace(folder=folder, stage_id="stage", new_list=PlainList, state=None)


def read(path, content=None, **config):
    """Saves any content, and returns the records and the failures."""
    return read_table(path, content, **config)[:2]


def read_table(path, content=None, **config):
    """The records, the failures and the columns, with each chunk held to its contract."""
    if content is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    source, records, failures, findings = ReadFile.parse({"path": str(path), **config}), [], [], {}
    for piece in source.survey(context(path.parent)):
        for chunk in source.read(replace(piece, where=decode(encode(piece.where))), context(path.parent)):
            values = decode_lines(chunk.lines)
            assert len(values) == chunk.count == chunk.lines.count(b"\n")
            failures += chunk.failures_from(len(records) + len(failures), "stage")
            records += values
            add_findings(findings, decode(encode(chunk.findings)))
    if error := source.error_in(findings):
        raise error
    return records, failures, source.columns_of(findings)


def stored_list(folder, items, columns=None, per_segment=1000):
    """The items as a stage would get them from an earlier one. Each segment is read as a block of its own."""
    store = open_store(str(folder / "store"), create=True)
    parts = (stored(items[start : start + per_segment], store, "list") for start in range(0, len(items), per_segment))
    return StoredList(store, [segment for part in parts for segment in part.segments], columns)


def records(path, content=None, **config):
    found, failures = read(path, content, **config)
    assert failures == []
    return found


def write(path, data, **config):
    return WriteFile.parse({"path": str(path), "data": data, **config}).run(context(path.parent))


@contextmanager
def cut_small(block, piece):
    """Makes small files take the ways of large ones."""
    with patch.object(text, "BLOCK_SIZE", block), patch.object(text, "PIECE_SIZE", piece):
        text._line_counts.cache_clear()  # Files rewritten within one tick of the clock look alike.
        yield


def record_limit(megabytes):
    return patch.object(text, "settings", lambda: replace(settings(), max_record_mb=megabytes))
