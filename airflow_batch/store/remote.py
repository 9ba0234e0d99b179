"""A work store in any object store that Airflow can reach. Each request is a round trip, so it makes few of them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BufferedReader, BytesIO
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from airflow_batch.connections import filesystem
from airflow_batch.settings import MB
from airflow_batch.store.base import PendingFile, Store
from airflow_batch.store.view import FolderView

WRITTEN_ONCE = re.compile(r"runs/.*/(outcome\.json|commits/\d+\.json|(input|file)-[0-9a-f]+\.json|[0-9a-f]{16}\.jsonl)")
"""The keys that never get a second content, as each is named after one try or after its content."""

_LARGEST_CACHED = 64 * 1024
_MOST_CACHED = 256


class RemoteStore(Store):
    def __init__(self, location: str, conn_id: str) -> None:
        super().__init__(location)
        self._conn_id = conn_id
        files, root = filesystem(location, conn_id or None)
        self._root = root.rstrip("/")
        self._is_s3 = "s3" in files.protocol
        self._cached: dict[str, bytes] = {}
        """Small files that are written once, and that this process has read or written."""
        self._view: FolderView | None = None

    @property
    def files(self) -> Any:
        return filesystem(self.location, self._conn_id or None)[0]

    def address(self, key: str) -> str:
        address = super().address(key)
        return address.replace("://", f"://{self._conn_id}@", 1) if self._conn_id else address

    @contextmanager
    def exclusively(self, folder: str) -> Iterator[None]:
        outer, self._view = self._view, self._view or FolderView(folder, self.limits.view_seconds)
        try:
            yield
        finally:
            self._view = outer

    def create(self, key: str, *, durable: bool = False) -> PendingFile:
        return _PendingUpload(self, self._checked(key))

    def open(self, key: str) -> BufferedReader | None:
        if (data := self._cached.get(key)) is not None:
            return BufferedReader(BytesIO(data))
        with self.guard(), suppress(FileNotFoundError):
            return BufferedReader(self.files.open(self._path(key), "rb", block_size=8 * MB), MB)
        return None

    def put(self, key: str, data: bytes, *, durable: bool = False) -> None:
        with self._writing(key, data):
            self.files.pipe_file(self._path(key), data)  # An upload that a signal cuts off would publish its start.
        self._cache(key, data)

    def upload(self, key: str, source: IO[bytes]) -> None:
        with self._writing(key, None), self.files.open(self._path(key), "wb", block_size=16 * MB) as upload:
            while data := source.read(MB):
                upload.write(data)

    def get(self, key: str) -> bytes | None:
        view = self._view_of(key)
        return view.get(key, partial(self._fetch, key)) if view else self._fetch(key)

    def names(self, folder: str) -> list[str]:
        view = self._view_of(folder)
        return view.names(folder, partial(self._list, folder)) if view else self._list(folder)

    def sizes(self, folder: str) -> dict[str, int]:
        with self.guard():
            found = self.files.find(base := self._path(folder), detail=True)
        return {folder + path.removeprefix(base): info["size"] for path, info in found.items()}

    def delete(self, key: str) -> None:
        self._cached = {kept: data for kept, data in self._cached.copy().items() if not kept.startswith(key)}
        path = self._path(key)
        try:
            with self.guard(), suppress(FileNotFoundError):
                found = self._s3_paths(path) if self._is_s3 else self.files.find(path)
                if paths := [each for each in found if f"{each}/".startswith(f"{path}/")]:
                    self.files.rm(paths)
        finally:
            if (view := self._view) and view.is_valid:
                view.forget(key)

    def _fetch(self, key: str) -> bytes | None:
        if (data := self._cached.get(key)) is not None:
            return data
        with self.guard(), suppress(FileNotFoundError):
            # s3fs would first ask for the size, to see whether to fetch parts side by side.
            serially = {"max_concurrency": 1} if self._is_s3 and hasattr(self.files, "_cat_file_concurrent") else {}
            data = bytes(self.files.cat_file(self._path(key), **serially))
            self._cache(key, data)
        return data

    def _list(self, folder: str) -> list[str]:
        path = self._path(folder)
        with self.guard(), suppress(FileNotFoundError):
            paths = self._s3_paths(f"{path}/", Delimiter="/") if self._is_s3 else self.files.ls(path, detail=False)
            return sorted(each.rstrip("/").rpartition("/")[2] for each in paths if each != f"{path}/")
        return []

    def _view_of(self, key: str) -> FolderView | None:
        return view if (view := self._view) and view.covers(key) else None

    @contextmanager
    def _writing(self, key: str, data: bytes | None) -> Iterator[None]:
        try:
            with self.guard():
                yield
        except BaseException:
            if view := self._view_of(key):
                view.forget(key)
            raise
        if view := self._view_of(key):
            view.written(key, data)

    def _s3_paths(self, start: str, **options: str) -> Iterator[str]:
        """The paths that start so. Where there is none, as is usual, s3fs would make up to two further requests."""
        bucket, _, prefix = start.partition("/")
        request = {"Bucket": bucket, "Prefix": prefix, **options}
        while True:
            page = self.files.call_s3("list_objects_v2", **request)
            yield from (f"{bucket}/{each['Prefix']}" for each in page.get("CommonPrefixes", ()))
            yield from (f"{bucket}/{each['Key']}" for each in page.get("Contents", ()))
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _cache(self, key: str, data: bytes) -> None:
        if len(data) <= _LARGEST_CACHED and WRITTEN_ONCE.fullmatch(key):
            if len(self._cached) >= _MOST_CACHED:
                self._cached = {}
            self._cached[key] = data

    def _path(self, key: str) -> str:
        return f"{self._root}/{self._checked(key)}"


class _PendingUpload:
    """Gathers the file locally, so that a task that is killed leaves no half-made upload to be paid for."""

    def __init__(self, store: RemoteStore, key: str) -> None:
        self._store, self._key = store, key
        self._file = SpooledTemporaryFile(MB)  # noqa: SIM115

    def write(self, data: bytes) -> None:
        with self._store.guard():
            self._file.write(data)

    def publish(self) -> None:
        with self._store.guard(), self._file:
            size = self._file.tell()
            self._file.seek(0)
            if size <= MB:
                self._store.put(self._key, self._file.read())
            else:
                self._store.upload(self._key, self._file)

    def discard(self) -> None:
        self._file.close()
