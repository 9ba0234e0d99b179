"""The files that one stage has written in its run, so that it can remove those that it no longer writes."""

from pathlib import Path

from airflow_batch.connections import filesystem
from airflow_batch.formats.files import File, explained, look_up
from airflow_batch.formats.paths import is_url
from airflow_batch.store import Store, key_part


class WrittenFiles:
    """One attempt's view of a log in the work store, which has an entry for each file."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder = store, folder
        self._earlier = set(store.names(folder))

    def add(self, path: str, conn_id: str | None) -> None:
        with explained("look for", path, conn_id):
            file = look_up(path, conn_id)
        self._earlier.discard(name := key_part(path))
        if file:
            self._store.save(f"{self._folder}/{name}", file)

    def remove_others(self) -> None:
        """Removes what only earlier attempts have written. A file that anything else has replaced since is left."""
        for name in sorted(self._earlier):
            if (file := self._store.load(key := f"{self._folder}/{name}", File)) and file.current() == file:
                with explained("remove", file.path, file.conn_id):
                    _remove(file)
            self._store.delete(key)


def _remove(file: File) -> None:
    if is_url(file.path):
        files, key = filesystem(file.path, file.conn_id)
        files.rm_file(key)
    else:
        Path(file.path).unlink()
