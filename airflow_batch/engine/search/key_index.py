"""Finds a key in the key files of many runs, without opening each of them.

A layer is a Parquet file that joins the key files of several runs, sorted so that a lookup reads one group of rows.
Key files never change, so a layer cannot become wrong. One that no layer covers is simply read by itself. Skipped
records are left out, or a daily snapshot would add all its keys every day.
"""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TypeVar

from msgspec import Struct

from airflow_batch.engine.search.summaries import RunSummary
from airflow_batch.engine.state.locks import LockedError, locked
from airflow_batch.errors import StoreError
from airflow_batch.services.matching.tables import Tables, open_tables, quoted
from airflow_batch.store import Store, key_part

_T = TypeVar("_T")

LOOSE_FILES = 8
"""A layer is made once there are so many key files outside any, so that most runs pay nothing for it."""
_MOST_KEYS = 1_000_000
"""A larger key file stays by itself, where a copy would gain little."""
_MOST_ROWS = 8_000_000
_SMALL_ROWS = 100_000
_DIGITS = 15
"""So many of a digest's hexadecimal digits make a number that Parquet's statistics can tell rows by."""
_NUMBER = f"('0x' || left(replace(key::VARCHAR, '-', ''), {_DIGITS}))::BIGINT"

Sighting = tuple[str, int]
"""A key file, and the index that the key has in it."""


class _Layer(Struct):
    key: str
    rows: int
    files: list[str]


def load_cached(store: Store, key: str, kind: type[_T]) -> _T | None:
    """A file of the index that is damaged counts as missing."""
    if (data := store.get(key)) is not None:
        with suppress(StoreError):
            return store.parse(key, data, kind)
    return None


def index_keys(store: Store, pipeline: str, runs: list[RunSummary]) -> None:
    """Makes a layer of the loose key files of these runs, which are all that the pipeline has, if there are enough."""
    stages = (stage for run in runs if run.ended_at for stage in run.stages if stage.keys)
    sizes = {stage.keys[0]: stage.total - stage.counts.skipped for stage in stages}
    files = {file: size for file, size in sizes.items() if size <= _MOST_KEYS}
    if len(files) < LOOSE_FILES or len(_loose(files, _layers(store, pipeline))) < LOOSE_FILES:
        return
    folder = f"index/{key_part(pipeline)}/keys"
    with suppress(LockedError), locked(store, f"{folder}.lock", wait=0), open_tables(store) as tables:
        layers = [layer for layer in _layers(store, pipeline) if files.keys() & layer.files]
        loose = _loose(files, layers)
        while loose:
            new = _Layer(f"{folder}/{os.urandom(8).hex()}.parquet", 0, [])
            while loose and new.rows + files[loose[-1]] <= _MOST_ROWS:
                new.files.append(loose.pop())
                new.rows += files[new.files[-1]]
            parts = [_rows_of(tables, file) for file in new.files]
            while layers and layers[-1].rows <= min(max(2 * new.rows, _SMALL_ROWS), _MOST_ROWS - new.rows):
                kept = sorted(files.keys() & (last := layers.pop()).files)
                parts.append(f"FROM {tables.open(last.key)} WHERE file IN ({', '.join(map(quoted, kept))})")
                new.files, new.rows = [*new.files, *kept], new.rows + sum(files[file] for file in kept)
            tables.save(tables.make(f"FROM ({' UNION ALL '.join(parts)}) ORDER BY number"), new.key)
            layers.append(new)
        store.save(f"{folder}.json", layers, durable=True)
        for key in store.sizes(folder).keys() - {layer.key for layer in layers}:
            store.delete(key)


def indexed_sightings(store: Store, pipeline: str, digests: list[str]) -> tuple[dict[str, list[Sighting]], set[str]]:
    """Where the layers have each of these digests, and the key files that they cover."""
    import pyarrow.parquet as pq

    by_number = {int(digest[:_DIGITS], 16): digest for digest in digests}
    found: dict[str, list[Sighting]] = {digest: [] for digest in digests}
    covered = set[str]()
    for layer in _layers(store, pipeline):
        if file := store.open(layer.key):  # It may just have been merged into another.
            with store.guard(), file:
                rows = pq.read_table(file, filters=[("number", "in", list(by_number))]).to_pylist()
            covered.update(layer.files)
            for row in rows:
                found[by_number[row["number"]]].append((row["file"], row["idx"]))
    return found, covered


def _layers(store: Store, pipeline: str) -> list[_Layer]:
    folder = f"index/{key_part(pipeline)}/keys"
    if not (layers := load_cached(store, f"{folder}.json", list[_Layer])):
        return []
    present = store.sizes(folder)
    return [layer for layer in layers if layer.key in present]


def _loose(files: Collection[str], layers: Iterable[_Layer]) -> list[str]:
    return sorted(set(files).difference(*(layer.files for layer in layers)))


def _rows_of(tables: Tables, file: str) -> str:
    columns = f"{_NUMBER} AS number, {quoted(file)} AS file, idx::BIGINT AS idx"
    return f"SELECT {columns} FROM {tables.open(file)} WHERE key IS NOT NULL"
