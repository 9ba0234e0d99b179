"""Room on the worker's own disk for what does not fit in memory. Nothing here outlives the work that needs it."""

import errno
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from airflow_batch.columns import Columns
from airflow_batch.errors import StoreError
from airflow_batch.settings import MB, settings
from airflow_batch.values import LazyList, decode_lines

CHUNK_BYTES = MB // 4
"""How many bytes of lines are handled at a time."""

_PREFIX = "airflow-batch-spill-"
_DISK_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


class SpillError(StoreError):
    """The disk for spilling failed. As with the work store, that fails the task and never a record."""

    @classmethod
    def because(cls, reason: object) -> "SpillError":
        return cls(
            f"A list is too large for memory, and cannot be spilled to {spill_root()}: {str(reason).rstrip('.')}. "
            "Free some space there, or point [batch] spill_folder at a disk that has room for three times the list."
        )


def spill_root() -> Path:
    return Path(settings().spill_folder or tempfile.gettempdir()).expanduser()


def spill_memory() -> int:
    """The bytes that a stage may fill before it spills."""
    return settings().spill_memory_mb * MB


@contextmanager
def on_disk() -> Iterator[None]:
    """Turns a full or closed disk into a `SpillError`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_CODES:
            raise
        raise SpillError.because(error.strerror) from None


@contextmanager
def spill_folder() -> Iterator[Path]:
    """A new private folder. Its owner holds a lock on it, so the folders of killed processes can be told apart."""
    root = spill_root()
    with on_disk():
        root.mkdir(parents=True, exist_ok=True)
        for earlier in root.glob(f"{_PREFIX}*"):
            _remove_if_abandoned(earlier)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=root))
    lock = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Where a file system has no locks, nobody takes the folder for abandoned either.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(lock)


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError):
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            status = os.fstat(lock)
            # A folder that is new and empty may not have been locked yet.
            if status.st_uid == os.getuid() and (any(folder.iterdir()) or status.st_mtime < time.time() - 10):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
        finally:
            os.close(lock)


class Spool(LazyList):
    """Lines that are written once and then read as often as needed. Many of them move to a file without a name."""

    def __init__(self, columns: Columns | None = None) -> None:
        self.columns, self.count, self.size = columns, 0, 0
        self._chunks: list[bytes] = []
        self._file: Any = None

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            with suppress(OSError):  # On a full disk, closing fails too, as it flushes.
                self._file.close()

    def __len__(self) -> int:
        return self.count

    def __bool__(self) -> bool:
        return self.count > 0

    def fill(self, chunks: Iterable[bytes]) -> "Spool":
        """Adds chunks of whole lines."""
        for lines in filter(None, chunks):
            self.count += lines.count(b"\n")
            self.size += len(lines)
            self._chunks.append(lines)
            if self.size > spill_memory() // 32:
                self._move_to_disk()
        return self

    def lines(self) -> Iterator[bytes]:
        return self._read(CHUNK_BYTES)

    def blocks(self) -> Iterator[list[Any]]:
        return map(decode_lines, self._read(CHUNK_BYTES // 8))

    def _move_to_disk(self) -> None:
        with on_disk():
            if not self._file:
                spill_root().mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=spill_root())  # noqa: SIM115
            self._file.writelines(self._chunks)
            self._file.flush()
        self._chunks.clear()

    def _read(self, size: int) -> Iterator[bytes]:
        if not self._file:
            return iter(self._chunks)
        return whole_lines(os.pread(self._file.fileno(), size, start) for start in range(0, self.size, size))


def whole_lines(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes, cut anew so that each chunk ends with a line."""
    unfinished: list[bytes] = []
    for piece in pieces:
        if end := piece.rfind(b"\n") + 1:
            yield b"".join([*unfinished, piece[:end]])
            unfinished.clear()
        if end < len(piece):
            unfinished.append(piece[end:])
