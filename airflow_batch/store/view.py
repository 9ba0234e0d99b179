"""What a process knows of a folder in the store that nobody else writes to, so that it need not ask twice."""

import os
import threading
import time
from collections.abc import Callable, Iterator

_LARGEST_FILE = 64 * 1024

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


class FolderView:
    """Remembers listings and small files, and keeps them up to date with this process's own changes.

    It lapses for good after its lifetime, and once the process has forked, since the child may write too.
    """

    def __init__(self, folder: str, lifetime: float) -> None:
        self._start, self._forks, self._expiry = f"{folder}/", _forks, time.monotonic() + lifetime
        self._listings: dict[str, set[str]] = {}
        self._files: dict[str, bytes | None] = {}
        self._changes = 0
        """An answer is not remembered if another thread has changed something while it was on its way."""
        self._lock = threading.Lock()

    @property
    def is_valid(self) -> bool:
        return self._forks == _forks and time.monotonic() < self._expiry

    def covers(self, key: str) -> bool:
        return key.startswith(self._start) and self.is_valid

    def names(self, folder: str, fetch: Callable[[], list[str]]) -> list[str]:
        with self._lock:
            if folder in self._listings:
                return sorted(self._listings[folder])
            changes = self._changes
        names = fetch()
        with self._lock:
            if changes == self._changes:
                self._listings[folder] = set(names)
        return names

    def get(self, key: str, fetch: Callable[[], bytes | None]) -> bytes | None:
        with self._lock:
            if key in self._files:
                return self._files[key]
            changes = self._changes
        data = fetch()
        with self._lock:
            if changes == self._changes and len(data or b"") <= _LARGEST_FILE:
                self._files[key] = data
        return data

    def written(self, key: str, data: bytes | None) -> None:
        """`data` is None if the file is too large to be at hand."""
        with self._lock:
            self._changes += 1
            self._files.pop(key, None)
            if data is not None and len(data) <= _LARGEST_FILE:
                self._files[key] = data
            for folder, name in _steps(key):
                if folder in self._listings:
                    self._listings[folder].add(name)

    def forget(self, key: str) -> None:
        """Drops what is known of a file or a folder that was removed, or whose fate is unknown."""
        with self._lock:
            self._changes += 1
            above = {folder for folder, _ in _steps(key)}
            self._files = {known: data for known, data in self._files.items() if not known.startswith(key)}
            self._listings = {
                folder: names
                for folder, names in self._listings.items()
                if not (folder in above or folder.startswith(key))
            }


def _steps(key: str) -> Iterator[tuple[str, str]]:
    """Each folder above a key, with the name in it that leads there."""
    while "/" in key:
        key, _, name = key.rpartition("/")
        yield key, name
