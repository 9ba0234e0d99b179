"""Moves a file, within a store or between two, so that a move that was cut off can be made again.

The source is removed only once the target is whole. So a crash leaves the source, the target, or both with the same
content, and the next attempt goes on from any of these.

Only the version that was copied or read may leave the source's name, and no gap may lie between that check and the
deed, since a new delivery could land in it. An object store makes the check itself, as a condition of the delete.
Elsewhere the file is first set aside under a hidden name, which no delivery has, and is checked there. Any other
version is put back. The hidden name follows from the file's own, so the next attempt finds what a crash has left.
"""

import errno
import os
import posixpath
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import zip_longest
from pathlib import Path

from airflow_batch.connections import connection_in, filesystem
from airflow_batch.formats.atomic import create
from airflow_batch.formats.file_errors import FileAccessError
from airflow_batch.formats.file_systems import ObjectStore, Server, file_system_of
from airflow_batch.formats.files import File, FileError, SourceChangedError, explained, look_up
from airflow_batch.formats.paths import is_url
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

    @property
    def system(self) -> Server | ObjectStore:
        return file_system_of(self.path, self.conn_id)

    @property
    def aside(self) -> "Location":
        """Where a file waits while it is checked. The cut keeps the name within the file system's limit."""
        folder, name = posixpath.split(self.path)
        return replace(self, path=f"{folder}/.{name[:50]}.{_digest(name)}.moving")

    def marked(self, mark: str) -> "Location":
        """Another name with the same extensions, such as `a-3f9c01d2.csv`."""
        folder, name = posixpath.split(self.path)
        stem, dot, extensions = name.partition(".")
        return replace(self, path=f"{folder}/{stem}-{_digest(mark)[:8]}{dot}{extensions}")

    def file(self) -> File | None:
        with explained("look for", self.path, self.conn_id):
            return look_up(self.path, self.conn_id)

    def file_aside(self) -> File | None:
        with suppress(FileAccessError):  # A server that refuses hidden names has no such file.
            return self.aside.file()
        return None


def unmoved(file: File) -> File | None:
    """This version, if it is still to be moved: at its path, or where a move that was cut off has set it aside."""
    source = Location.of(file.path, file.conn_id)
    if isinstance(system := source.system, Server) and source.file_aside():
        if (aside := _as_aside(file, source)).current() == aside:
            return aside
        _put_back(system, source)
    if (current := file.current()) and current != file:
        raise _changed(source)
    return current


def move(source: Location, target: Location, *, overwrite: bool = False, only: File | None = None) -> None:
    """`only` is what `unmoved` has found. Any other version stays in its folder, and raises `SourceChangedError`."""
    system, existing = source.system, target.file()
    if not only and isinstance(system, Server) and (left := source.file_aside()):
        _remove_or_put_back(system, left, source, existing)
    file = only or source.file()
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
        if source.store != target.store:
            _copy(file, target)
        elif isinstance(system, ObjectStore):
            system.copy(file.path, target.path)
        else:
            system.make_folder(posixpath.dirname(target.path))
            if only:
                file = _set_aside(system, file, source)
                if file.current() != file:
                    _put_back(system, source)
                    raise _changed(source)
            try:
                if system.rename_to_folder(file.path, target.path):
                    return
                _copy(file, target)
            except Exception:
                with suppress(Exception):  # If it stays hidden, the next attempt finds it.
                    system.rename_if_free(source.aside.path, source.path)
                raise
    with explained("remove", source.path, source.conn_id):
        _remove(system, file, source, target)


def _remove(system: Server | ObjectStore, file: File, source: Location, copy: Location) -> None:
    """Removes the version that has been copied, and no other."""
    file.check()
    if isinstance(system, Server):
        if (file := _set_aside(system, file, source)).current() == file:
            system.remove(file)
        elif not ((found := source.file_aside()) and _remove_or_put_back(system, found, source, copy.file())):
            raise _changed(source)
        return
    try:
        system.remove_version(file)
    except Exception as error:
        file.check()
        if getattr(error, "errno", None) != errno.ENOSYS:
            raise
        system.remove(file)  # The store has no conditions, so that check must do.


def _set_aside(system: Server, file: File, source: Location) -> File:
    """Hides whatever has the file's name. The result is what should then be found, if it was still this version."""
    if file != (aside := _as_aside(file, source)):
        try:
            system.rename(file.path, aside.path)
        except PermissionError:  # A server may allow a delete and no such rename, so a check in place must do.
            return file
        except Exception:
            if not source.file_aside():
                file.check()
            raise
    return aside


def _as_aside(file: File, source: Location) -> File:
    return replace(file, path=source.aside.path)


def _remove_or_put_back(system: Server, aside: File, source: Location, copy: File | None) -> bool:
    """Removes a hidden file if the copy has its bytes, and says whether it did. A rename may have changed its time."""
    if is_copied := bool(copy and have_same_content(aside, copy)):
        with explained("remove", aside.path, aside.conn_id):
            system.remove(aside)
    else:
        _put_back(system, source)
    return is_copied


def _put_back(system: Server, source: Location) -> None:
    """Gives a hidden file its name again, or a marked one if that could replace a still newer delivery."""
    with explained("put back", source.path, source.conn_id):
        if not (aside := source.file_aside()) or system.rename_if_free(aside.path, source.path):
            return
        if (current := source.file()) and have_same_content(aside, current):  # A crash has left it both names.
            system.remove(aside)
        else:
            system.rename(aside.path, source.marked(os.urandom(8).hex()).path)


def _changed(source: Location) -> SourceChangedError:
    return SourceChangedError(f"{source.path} changed while it was moved, so its new version stays in that folder.")


def _digest(text: str) -> str:
    return sha256(os.fsencode(text)).hexdigest()[:16]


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


def _copy(file: File, target: Location) -> None:
    with create(target.path, target.conn_id) as stream, closing(_blocks(file)) as blocks:
        for block in blocks:
            stream.write(block)
        file.check()
