"""Each pipeline's last good source, which stands in for its file while that has a mistake.

Airflow moves a run under way to the newest version of its DAG, and stops the tasks that this lacks. So a broken file
must keep its tasks. The DAG processor keeps a copy of each good file on its own disk. Workers may not see that, so a
run also leaves the file that it pins in the work store.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from airflow_batch.errors import BatchError, StoreError
from airflow_batch.pipeline import Pipeline, rebuild_pipeline
from airflow_batch.settings import airflow_home
from airflow_batch.store import Store, key_part, open_store
from airflow_batch.store.local import LocalStore


class Source(Struct):
    file_name: str
    texts: dict[str, str]
    """The file's own, and those of the files that it includes."""

    def parse(self, folder: Path) -> Pipeline:
        return rebuild_pipeline(self.texts, folder / self.file_name)


def local_cache() -> Store:
    """What the loader keeps on this machine."""
    return LocalStore(str((airflow_home() / "batch-cache").absolute()))


def keep_in_store(store: Store, pipeline: Pipeline) -> None:
    store.save(_source_key(pipeline.name), Source(pipeline.path.name, pipeline.sources()))


def keep_locally(pipeline: Pipeline) -> None:
    cache, source = local_cache(), Source(pipeline.path.name, pipeline.sources())
    with suppress(StoreError):  # On a read-only disk, the work store's copy has to do.
        if _load(cache, pipeline.name) != source or last_name_of(pipeline.path) != pipeline.name:
            keep_in_store(cache, pipeline)
            cache.save(_name_key(pipeline.path), pipeline.name)


def last_name_of(path: Path) -> str | None:
    with suppress(StoreError):
        return local_cache().load(_name_key(path), str)
    return None


def last_good_sources(name: str) -> Iterator[Source]:
    """The work store is only opened if the caller asks for more than this machine has."""
    for opened in (local_cache, open_store):
        with suppress(BatchError, StoreError):
            if source := _load(opened(), name):
                yield source


def _load(store: Store, name: str) -> Source | None:
    with suppress(StoreError):
        return store.load(_source_key(name), Source)
    return None


def _source_key(name: str) -> str:
    return f"sources/{key_part(name)}.json"


def _name_key(path: Path) -> str:
    return f"names/{key_part(str(path))}.json"
