"""A work store in any object store that Airflow can reach."""

from contextlib import suppress
from io import BufferedReader
from tempfile import SpooledTemporaryFile
from typing import Any

from airflow_batch.connections import filesystem
from airflow_batch.settings import MB
from airflow_batch.store.base import PendingFile, Store


class RemoteStore(Store):
    def __init__(self, location: str, conn_id: str) -> None:
        super().__init__(location)
        self._conn_id = conn_id
        self._root = filesystem(location, conn_id or None)[1]

    @property
    def files(self) -> Any:
        return filesystem(self.location, self._conn_id or None)[0]

    def address(self, key: str) -> str:
        address = super().address(key)
        return address.replace("://", f"://{self._conn_id}@", 1) if self._conn_id else address

    def create(self, key: str, *, durable: bool = False) -> PendingFile:
        return _PendingUpload(self, self._path(key))

    def open(self, key: str) -> BufferedReader | None:
        with self.guard(), suppress(FileNotFoundError):
            return BufferedReader(self.files.open(self._path(key), "rb", block_size=8 * MB), MB)
        return None

    def put(self, key: str, data: bytes, *, durable: bool = False) -> None:
        with self.guard():
            self.files.pipe_file(self._path(key), data)  # An upload that a signal cuts off would publish its start.

    def get(self, key: str) -> bytes | None:
        with self.guard(), suppress(FileNotFoundError):
            return bytes(self.files.cat_file(self._path(key)))  # One request, where `open` makes two.
        return None

    def names(self, folder: str) -> list[str]:
        with self.guard(), suppress(FileNotFoundError):
            return sorted(
                path.rstrip("/").rpartition("/")[2] for path in self.files.ls(self._path(folder), detail=False)
            )
        return []

    def sizes(self, folder: str) -> dict[str, int]:
        with self.guard():
            found = self.files.find(base := self._path(folder), detail=True)
        return {folder + path.removeprefix(base): info["size"] for path, info in found.items()}

    def delete(self, key: str) -> None:
        with self.guard(), suppress(FileNotFoundError):
            if paths := self.files.find(self._path(key)):
                self.files.rm(paths)

    def _path(self, key: str) -> str:
        return f"{self._root.rstrip('/')}/{self._checked(key)}"


class _PendingUpload:
    """Gathers the file locally, so that a task that is killed leaves no half-made upload to be paid for."""

    def __init__(self, store: RemoteStore, path: str) -> None:
        self._store, self._path = store, path
        self._file = SpooledTemporaryFile(MB)  # noqa: SIM115

    def write(self, data: bytes) -> None:
        with self._store.guard():
            self._file.write(data)

    def publish(self) -> None:
        with self._store.guard(), self._file:
            self._file.seek(0)
            with self._store.files.open(self._path, "wb", block_size=16 * MB) as upload:
                while data := self._file.read(MB):
                    upload.write(data)

    def discard(self) -> None:
        self._file.close()
