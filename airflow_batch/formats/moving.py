"""Moves a file, within a store or between two, so that a move that was cut off can be made again.

The source is removed only once the target is whole. So a crash leaves the source, the target, or both with the same
content, and the next attempt goes on from any of these.
"""

import errno
import posixpath
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path

from airflow_batch.connections import connection_in, filesystem
from airflow_batch.formats.atomic import create, flush_folder, make_folder, rename_on_server
from airflow_batch.formats.files import File, FileError, SourceChangedError, explained, look_up
from airflow_batch.formats.paths import is_url
from airflow_batch.formats.remote import is_object_store
from airflow_batch.settings import MB


@dataclass(frozen=True)
class Location:
    path: str
    """Absolute, or a URL."""
    conn_id: str | None = None

    @classmethod
    def of(cls, path: str, conn_id: str | None) -> "Location":
        """`conn_id` applies to a URL that names no connection of its own."""
        return cls(path, connection_in(path) or conn_id or None) if is_url(path) else cls(path)

    @property
    def store(self) -> tuple[str, str | None] | None:
        """The same for two locations that one file system reaches."""
        return (self.path.partition("://")[0], self.conn_id) if is_url(self.path) else None

    def file(self) -> File | None:
        with explained("look for", self.path, self.conn_id):
            return look_up(self.path, self.conn_id)


def move(source: Location, target: Location, *, overwrite: bool = False, only: File | None = None) -> None:
    """With `only`, any other version than that one stays where it is, and raises `SourceChangedError`."""
    file, existing = only or source.file(), target.file()
    if file is None:
        if not is_url(source.path) and Path(source.path).is_dir():
            raise FileError(f"Cannot move {source.path}: it is a folder, not a file.")
        if existing is None:
            raise FileError(f"Cannot move {source.path}: there is no such file, nor is there one at {target.path}.")
        return
    if existing and _are_one_file(file, existing):
        return
    if existing and not overwrite and not have_same_content(file, existing):
        raise FileError(
            f"Cannot move {source.path}: another file is at {target.path}. To replace it, set overwrite to true."
        )
    with explained("move a file to", target.path, target.conn_id):
        if source.store == target.store and _renamed(source, target):
            if only and (moved := replace(only, path=target.path)).current() != moved:
                if source.file() is None:  # It was replaced just before the rename.
                    _renamed(target, source)
                raise SourceChangedError(f"{source.path} changed while it was moved.")
            return
        _copy(file, source, target)
    file.check()  # What was added to it meanwhile must not be lost.
    with explained("remove", source.path, source.conn_id):
        _remove(source, only)


def _remove(source: Location, only: File | None) -> None:
    store, key = filesystem(source.path, source.conn_id)
    if only and hasattr(store, "call_s3"):  # S3 can refuse to remove a version that has come since the last check.
        bucket, name, _ = store.split_path(key)
        try:
            store.call_s3("delete_object", Bucket=bucket, Key=name, IfMatch=f'"{only.version}"')
        except OSError:
            only.check()
            raise
        return
    store.rm_file(key)
    if not is_url(source.path):
        flush_folder(Path(source.path).parent)


def _are_one_file(file: File, other: File) -> bool:
    """Whether two paths lead to the same place, so that to remove one would remove both."""
    if not is_url(file.path) and not is_url(other.path):
        path, other_path = Path(file.path), Path(other.path)
        return path.parent.resolve() / path.name in (
            other_path.parent.resolve() / other_path.name,
            other_path.resolve(),
        )
    if (file.size, file.modified) != (other.size, other.modified) or not (is_url(file.path) and is_url(other.path)):
        return False
    keys = {posixpath.normpath(filesystem(each.path, each.conn_id)[1]) for each in (file, other)}
    return len(keys) == 1 and replace(file, path=other.path, conn_id=other.conn_id) == other


def have_same_content(file: File, other: File) -> bool:
    if file.size != other.size:
        return False
    with closing(_blocks(file)) as ours, closing(_blocks(other)) as theirs:
        return all(mine == its for mine, its in zip_longest(ours, theirs))


def _blocks(file: File) -> Generator[bytes, None, None]:
    with file.explaining(), file.open() as stream:
        while block := stream.read(4 * MB):
            yield block


def _renamed(source: Location, target: Location) -> bool:
    """Renames the file, unless its file system cannot."""
    if is_object_store(source.path):
        return False
    if is_url(source.path):
        server, old_key = filesystem(source.path, source.conn_id)
        new_key = filesystem(target.path, target.conn_id)[1]
        if not server.isdir(folder := posixpath.dirname(new_key)):
            server.makedirs(folder, exist_ok=True)
        rename_on_server(server, old_key, new_key)
        return True
    old, new = Path(source.path), Path(target.path)
    if old.is_symlink() or old.stat().st_nlink > 1:
        return False  # A relative link would break, and a rename onto another name of the same file does nothing.
    make_folder(new.parent)
    try:
        old.replace(new)
    except OSError as error:
        if error.errno == errno.EXDEV:
            return False
        raise
    flush_folder(new.parent)
    flush_folder(old.parent)
    return True


def _copy(file: File, source: Location, target: Location) -> None:
    if source.store == target.store and is_object_store(source.path):
        store, key = filesystem(source.path, source.conn_id)
        store.cp_file(key, filesystem(target.path, target.conn_id)[1])  # The store copies it without a download.
        return
    with create(target.path, target.conn_id) as stream, closing(_blocks(file)) as blocks:
        for block in blocks:
            stream.write(block)
        file.check()
