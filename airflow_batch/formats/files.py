"""Finds and opens files, on a local disk or in an object store."""

import glob
import hashlib
import posixpath
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import lru_cache
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO

from airflow_batch.connections import filesystem
from airflow_batch.errors import BatchError
from airflow_batch.formats.file_errors import FileError, explained
from airflow_batch.formats.paths import PathError, is_url
from airflow_batch.formats.remote import RawFile, is_object_store
from airflow_batch.settings import MB

__all__ = ["File", "FileError", "SourceChangedError", "explained", "find", "locate", "look_up"]

_MAX_DIGESTED_BYTES = 100 * MB
"""Git hosts refuse larger files, and a digest of one would take noticeable time."""
_DIGEST = "sha256:"


class SourceChangedError(BatchError):
    """A file is no longer what it was when the stage began."""


@dataclass(frozen=True)
class File:
    """One version of a file."""

    path: str
    """Absolute, or a URL."""
    size: int
    version: str
    """An ETag, a modification time, or a digest of the content."""
    conn_id: str | None = None
    modified: str | None = field(default=None, compare=False)

    def current(self) -> "File | None":
        """What is at its path now, with the same kind of version."""
        with explained("read", self.path, self.conn_id):
            found = look_up(self.path, self.conn_id)
            if found and found.size == self.size and self.version.startswith(_DIGEST):
                return _with_digest(found)
        return found

    def portable(self, folder: Path) -> "File":
        """The file with a version that every worker agrees on, if it may be deployed with the pipeline in `folder`.

        Each worker has its own clone of a DAG bundle, with its own modification times.
        """
        # A path such as `../data/a.csv` counts too, since `locate` leaves its dots in place.
        if (
            is_url(self.path)
            or self.size > _MAX_DIGESTED_BYTES
            or not Path(self.path).is_relative_to(folder.absolute())
        ):
            return self
        with explained("read", self.path):
            return _with_digest(self) or self

    @contextmanager
    def open(self, read_ahead: int = 4 * MB) -> Iterator[BinaryIO]:
        if not is_url(self.path):
            with Path(self.path).open("rb") as stream:
                yield stream
            return
        store, key = filesystem(self.path, self.conn_id)
        if is_object_store(self.path):
            with store.open(key, "rb", block_size=read_ahead) as stream:
                yield stream
        else:
            with store.open(key, "rb") as remote, BufferedReader(RawFile(remote), read_ahead) as stream:
                yield stream

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Blames an error in the block on a change to the file, if there was one."""
        try:
            with explained("read", self.path, self.conn_id):
                yield
        except ConnectionError:
            raise
        except Exception:
            self.check()
            raise

    def check(self) -> None:
        """Fails unless this version is still the one at its path."""
        if (current := self.current()) != self:
            raise SourceChangedError(
                f"{self.path} {'changed' if current else 'was removed'} during the run. "
                "Its old and new contents are never mixed: run the stage again once the file is complete."
            ) from None


def _with_digest(file: File) -> File | None:
    try:
        status = Path(file.path).stat()
        digest = _digest(file.path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except FileNotFoundError:
        return None
    return replace(file, version=_DIGEST + digest)


@lru_cache(maxsize=16_384)
def _digest(path: str, status: tuple[int, ...]) -> str:
    """`status` only keys the cache, so that a process reads each version of a file once."""
    with Path(path).open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()[:32]


def locate(path: str, folder: Path, conn_id: str | None) -> str:
    """A path as written, made absolute unless it is a URL."""
    if "\0" in path:
        raise PathError(f"The path {path!r} holds a NUL character.")
    path = path.removeprefix("file://")
    if is_url(path):
        return path
    if conn_id:
        raise PathError(f"With conn_id, path must be a URL such as s3://bucket/key, but is {path!r}.")
    return str(folder.absolute() / path)


def find(pattern: str, folder: Path, conn_id: str | None = None) -> list[File]:
    """The files that match, in name order. A file that is named like the pattern, `a[1].csv`, is its only match."""
    path = locate(pattern, folder, conn_id)
    with explained("list", path, conn_id):
        if exact := look_up(path, conn_id):
            return [exact]
        if not glob.has_magic(pattern):
            return []
        if is_url(path):
            matches = _remote_matches(path, conn_id)
        else:
            escaped = locate(pattern, Path(glob.escape(str(folder.absolute()))), None)
            matches = map(look_up, set(glob.iglob(escaped, recursive=True)))  # noqa: PTH207 (Path.glob finds dotfiles)
        return sorted(filter(None, matches), key=lambda file: file.path)


def look_up(path: str, conn_id: str | None = None) -> File | None:
    """The file at a path that `locate` has made, or None if there is none, or a folder."""
    try:
        if is_url(path):
            store, key = filesystem(path, conn_id)
            return _remote_file(path, conn_id, store.info(key))
        status = Path(path).stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return File(path, status.st_size, str(status.st_mtime_ns), modified=_iso(status.st_mtime))


def _remote_matches(url: str, conn_id: str | None) -> Iterator[File | None]:
    store, pattern = filesystem(url, conn_id)
    wants_hidden = posixpath.basename(pattern).startswith(".")
    for key, details in store.glob(pattern, detail=True).items():
        if wants_hidden or not posixpath.basename(key).startswith("."):
            # The URL's own start is kept, as it may name a connection: s3://conn_id@bucket.
            path = url.removesuffix(pattern) + key if url.endswith(pattern) else store.unstrip_protocol(key)
            yield _remote_file(path, conn_id, details)


def _remote_file(url: str, conn_id: str | None, details: dict[str, Any]) -> File | None:
    if details["type"] != "file":
        return None
    # Each store has its own names for these.
    modified = _iso(next(filter(None, map(details.get, ("LastModified", "last_modified", "mtime", "updated"))), None))
    version = details.get("ETag") or details.get("etag") or modified
    return File(url, details["size"], str(version).strip('"'), conn_id or None, modified)


def _iso(moment: datetime | float | str | None) -> str | None:
    if isinstance(moment, int | float):
        moment = datetime.fromtimestamp(moment, UTC)
    return moment.astimezone(UTC).isoformat() if isinstance(moment, datetime) else moment
