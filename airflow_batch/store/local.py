"""A work store in a folder, readable by its owner alone."""

import os
import shutil
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

from airflow_batch.store.base import PendingFile, Store

_UNFINISHED = ".part"


class LocalStore(Store):
    def __init__(self, location: str) -> None:
        super().__init__(location)
        self.flushed_folders: set[Path] = set()
        """The folders whose own names are known to be on the disk."""

    def create(self, key: str, *, durable: bool = False) -> PendingFile:
        with self.guard():
            return _PendingLocalFile(self, Path(self.address(key)), durable)

    def open(self, key: str) -> BufferedReader | None:
        with self.guard(), suppress(FileNotFoundError):
            return Path(self.address(key)).open("rb")
        return None

    def names(self, folder: str) -> list[str]:
        with self.guard(), suppress(FileNotFoundError):
            return sorted(name for name in os.listdir(self.address(folder)) if not name.endswith(_UNFINISHED))  # noqa: PTH208
        return []

    def sizes(self, folder: str) -> dict[str, int]:
        sizes = {}
        with self.guard():
            for parent, _, names in os.walk(self.address(folder)):
                for path in (Path(parent, name) for name in names):
                    with suppress(FileNotFoundError):
                        sizes[path.relative_to(self.location).as_posix()] = path.stat().st_size
        return sizes

    def delete(self, key: str) -> None:
        path = Path(self.address(key))
        with self.guard(), suppress(FileNotFoundError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


class _PendingLocalFile:
    def __init__(self, store: LocalStore, path: Path, durable: bool) -> None:
        self._store, self._path, self._durable = store, path, durable
        self._scratch = path.with_name(f"{path.name}.{os.urandom(4).hex()}{_UNFINISHED}")
        make_private_folder(path.parent)
        self._file = open(self._scratch, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115

    def write(self, data: bytes) -> None:
        try:
            self._file.write(data)
        except OSError:  # Cheaper than entering the guard for every block.
            with self._store.guard():
                raise

    def publish(self) -> None:
        with self._store.guard():
            if self._durable:
                self._file.flush()
                os.fsync(self._file.fileno())
            self._file.close()
            self._scratch.replace(self._path)
            if self._durable:
                self._flush_folders()

    def _flush_folders(self) -> None:
        """A new name survives a power cut only once its folder is flushed, and so does each new folder above it."""
        root, known = Path(self._store.location), self._store.flushed_folders
        for folder in self._path.parents:
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                with suppress(OSError):  # Some network file systems cannot flush a folder.
                    os.fsync(descriptor)
            finally:
                os.close(descriptor)
            if folder == root or folder in known:
                break
        known.add(self._path.parent)

    def discard(self) -> None:
        with suppress(OSError):  # On a full disk, closing fails too, as it flushes.
            self._file.close()
        with self._store.guard():
            self._scratch.unlink(missing_ok=True)


def make_private_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_private_folder(folder.parent)  # `parents=True` would not give them the mode.
        folder.mkdir(mode=0o700, exist_ok=True)
