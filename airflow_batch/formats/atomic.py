"""Creates a file so that it appears whole or not at all."""

import fcntl
import os
import posixpath
import re
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache
from io import BufferedWriter
from pathlib import Path
from typing import Any, BinaryIO

from airflow_batch.connections import filesystem
from airflow_batch.formats.file_errors import FileError, explained
from airflow_batch.formats.paths import is_url
from airflow_batch.formats.remote import RawFile, is_object_store
from airflow_batch.settings import MB

_UPLOAD_PART = 16 * MB
_TEMPORARY_NAME = re.compile(r"\.(.*)\.[0-9a-f]{16}\.partial", re.DOTALL)
_STEM_LENGTH = 50
_ABANDONED_SECONDS = 24 * 3600
"""A server has no locks, and its clock may differ from ours, so only a long silence shows that a writer is dead."""


@contextmanager
def create(path: str, conn_id: str | None = None) -> Iterator[BinaryIO]:
    """A stream whose bytes replace the file at `path` if the block ends well."""
    creation: AbstractContextManager[BinaryIO]
    if not is_url(path):
        creation = _replace(Path(path))
    else:
        creation = _upload(path, conn_id) if is_object_store(path) else _replace_on_server(path, conn_id)
    with explained("write", path, conn_id), creation as stream:
        yield stream


def start_flushing(stream: BinaryIO, start: int, stop: int) -> None:
    """Has the disk take a stretch of a new local file now, so that less is left to wait for when it is complete."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):  # A remote file has no descriptor.
            os.posix_fadvise(stream.fileno(), start, stop - start, os.POSIX_FADV_DONTNEED)


def make_folder(folder: Path) -> None:
    """Makes a local folder and those above it, so that they survive a power cut."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        flush_folder(folder.parent)


def flush_folder(folder: Path) -> None:
    """A rename survives a power cut only once its folder is flushed."""
    with suppress(OSError):  # Some network file systems cannot flush a folder, and a drop box cannot be opened.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def rename_on_server(server: Any, source: str, target: str) -> None:
    """Renames a file, and replaces any that has the new name."""
    if server.isdir(target):
        raise IsADirectoryError("it is a folder, not a file")
    try:
        server.mv(source, target)
    except Exception:
        if not (server.isfile(source) and server.isfile(target)):
            raise
        # Plain SFTP refuses to rename onto a file. The old one is kept until the new one is in its place.
        folder, name = posixpath.split(target)
        server.mv(target, aside := posixpath.join(folder, _temporary_name(name)))
        try:
            server.mv(source, target)
        except BaseException:
            with suppress(Exception):
                server.mv(aside, target)
            raise
        server.rm_file(aside)


def _temporary_name(name: str) -> str:
    """The dot hides the file from globs, and the cut keeps its name within the file system's limit."""
    return f".{name[:_STEM_LENGTH]}.{os.urandom(8).hex()}.partial"


def _this_minute() -> int:
    """Keys the caches of listings. To list a folder for each of its many new files would take quadratic time."""
    return int(time.monotonic() // 60)


@contextmanager
def _replace(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():
        raise FileError(f"Cannot write {path}: it is a folder or a device, not a file.")
    path = path.resolve()
    make_folder(path.parent)
    for earlier in _temporary_files(path.parent, _this_minute()).get(path.name[:_STEM_LENGTH], ()):
        _remove_if_abandoned(earlier)
    temporary = path.with_name(_temporary_name(path.name))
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
        flush_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


@lru_cache(maxsize=256)
def _temporary_files(folder: Path, minute: int) -> dict[str, list[Path]]:
    """The temporary files in a folder, by the start of the name that each was to get."""
    found: dict[str, list[Path]] = {}
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if match := _TEMPORARY_NAME.fullmatch(entry.name):
                found.setdefault(match[1], []).append(folder / entry.name)
    return found


def _remove_if_abandoned(temporary: Path) -> None:
    """A writer holds a lock on its temporary file for as long as it lives, except while that file is new and empty."""
    with suppress(OSError), temporary.open("rb") as stream:
        if (status := temporary.stat()).st_size or status.st_mtime < time.time() - 10:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
            temporary.unlink()


@contextmanager
def _replace_on_server(url: str, conn_id: str | None) -> Iterator[BinaryIO]:
    server, path = filesystem(url, conn_id)
    folder, name = posixpath.split(path)
    if not server.isdir(folder):
        server.makedirs(folder, exist_ok=True)
    _remove_abandoned_on_server(server, folder, _this_minute())
    temporary = posixpath.join(folder, _temporary_name(name))
    try:
        with server.open(temporary, "wb") as remote, BufferedWriter(RawFile(remote), 4 * MB) as stream:
            _copy_mode_on_server(server, path, remote)
            yield stream
        rename_on_server(server, temporary, path)
    except BaseException:
        with suppress(Exception):
            server.rm_file(temporary)
        raise


def _copy_mode_on_server(server: Any, path: str, remote: Any) -> None:
    """Gives an open file the permissions of the one that it is to replace, before it holds anything."""
    from fsspec.asyn import sync

    with suppress(Exception):  # The file may be new, and not every server has permissions.
        mode = stat.S_IMODE(server.info(path)["permissions"])
        sync(server.loop, remote._file.chmod, mode)  # sshfs has no call for this, but asyncssh's file within it has.


@lru_cache(maxsize=256)
def _remove_abandoned_on_server(server: Any, folder: str, minute: int) -> None:
    with suppress(Exception):  # A drop box may allow neither listing nor removing.
        for entry in server.ls(folder, detail=True):
            is_ours = _TEMPORARY_NAME.fullmatch(posixpath.basename(entry["name"]))
            if is_ours and entry["mtime"].timestamp() < time.time() - _ABANDONED_SECONDS:
                server.rm_file(entry["name"])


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
        with suppress(Exception):
            stream.closed = True  # Or else the garbage collector would close it, which some stores take for a commit.
        raise
