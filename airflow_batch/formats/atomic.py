"""Creates a file so that it appears whole or not at all."""

import fcntl
import glob
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from airflow_batch.connections import filesystem
from airflow_batch.formats.files import FileError, explained
from airflow_batch.formats.paths import is_url
from airflow_batch.settings import MB

_UPLOAD_PART = 16 * MB


@contextmanager
def create(path: str, conn_id: str | None = None) -> Iterator[BinaryIO]:
    """A stream whose bytes replace the file at `path` if the block ends well."""
    with explained("write", path), _upload(path, conn_id) if is_url(path) else _replace(Path(path)) as stream:
        yield stream


@contextmanager
def _replace(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():
        raise FileError(f"Cannot write {path}: it is a folder or a device, not a file.")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # The dot hides the file from globs, and the cut keeps its name within the file system's limit.
    stem = f".{path.name[:50]}"
    for earlier in path.parent.glob(f"{glob.escape(stem)}.{'[0-9a-f]' * 16}.partial"):
        _remove_if_abandoned(earlier)
    temporary = path.with_name(f"{stem}.{os.urandom(8).hex()}.partial")
    try:
        with temporary.open("xb") as stream:
            with suppress(OSError):  # Not every file system has locks or permissions, and the file may be new.
                fcntl.flock(stream, fcntl.LOCK_EX)
            with suppress(OSError):
                shutil.copymode(path, temporary)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _remove_if_abandoned(temporary: Path) -> None:
    """A writer holds a lock on its temporary file for as long as it lives, except while that file is new and empty."""
    with suppress(OSError), temporary.open("rb") as stream:
        if (status := temporary.stat()).st_size or status.st_mtime < time.time() - 10:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
            temporary.unlink()


@contextmanager
def _upload(url: str, conn_id: str | None) -> Iterator[BinaryIO]:
    store, key = filesystem(url, conn_id)
    stream = store.open(key, "wb", block_size=_UPLOAD_PART, autocommit=False)
    try:
        yield stream
        stream.close()
        stream.commit()
    except BaseException:
        with suppress(Exception):
            stream.discard()
            stream.closed = True  # Or else the garbage collector would close it, which some stores take for a commit.
        raise
