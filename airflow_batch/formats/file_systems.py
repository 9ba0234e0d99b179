"""What differs between a disk, a server and each object store when a file is moved."""

import errno
import os
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from airflow_batch.connections import filesystem
from airflow_batch.formats.atomic import flush_folder, make_folder, rename_on_server
from airflow_batch.formats.files import File, FileError, SourceChangedError
from airflow_batch.formats.paths import is_url
from airflow_batch.formats.remote import is_object_store


@dataclass(frozen=True)
class FileSystem(ABC):
    """Its paths are absolute, or whole URLs."""

    conn_id: str | None

    @abstractmethod
    def has_folder(self, folder: str) -> bool: ...

    def remove(self, file: File) -> None:
        """Removes whatever is at the file's path."""
        store, key = self._open(file.path)
        store.rm_file(key)

    def _open(self, url: str) -> tuple[Any, str]:
        return filesystem(url, self.conn_id)


class Server(FileSystem):
    """It has real folders, and renames a file in one step."""

    def has_folder(self, folder: str) -> bool:
        server, key = self._open(folder)
        return bool(server.isdir(key or "/"))

    def make_folder(self, folder: str) -> None:
        server, key = self._open(folder)
        if not server.isdir(key):
            server.makedirs(key, exist_ok=True)

    def rename(self, old: str, new: str) -> None:
        """Replaces any file that has the new name."""
        rename_on_server(*self._open(old), self._open(new)[1])

    def rename_to_folder(self, old: str, new: str) -> bool:
        """The same from one folder to another. It returns false if the file must be copied instead."""
        self.rename(old, new)
        return True

    def rename_if_free(self, old: str, new: str) -> bool:
        """Renames a file only if that is sure to replace none."""
        return False


class Sftp(Server):
    def rename_if_free(self, old: str, new: str) -> bool:
        from asyncssh import SFTPFailure, SFTPFileAlreadyExists
        from fsspec.asyn import sync

        (server, old_key), (_, new_key) = self._open(old), self._open(new)

        async def rename() -> bool:
            async with (
                server._pool.get() as channel
            ):  # The protocol's own rename never replaces, but that of sshfs does.
                with suppress(SFTPFailure, SFTPFileAlreadyExists):
                    await channel.rename(old_key, new_key)
                    return True
            return False

        return bool(sync(server.loop, rename))


class Disk(Server):
    def has_folder(self, folder: str) -> bool:
        try:
            os.scandir(folder or "/").close()  # To a glob, a folder that may not be listed is an empty one.
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def make_folder(self, folder: str) -> None:
        make_folder(Path(folder))

    def remove(self, file: File) -> None:
        Path(file.path).unlink()
        flush_folder(Path(file.path).parent)

    def rename(self, old: str, new: str) -> None:
        Path(old).replace(new)

    def rename_to_folder(self, old: str, new: str) -> bool:
        if (path := Path(old)).is_symlink() or path.stat().st_nlink > 1:
            return False  # A relative link would break, and a rename onto another name of the same file does nothing.
        try:
            path.replace(new)
        except OSError as error:
            if error.errno == errno.EXDEV:
                return False
            raise
        flush_folder(Path(new).parent)
        flush_folder(path.parent)
        return True

    def rename_if_free(self, old: str, new: str) -> bool:
        try:
            os.link(old, new, follow_symlinks=False)
        except OSError:  # The name is taken, or no hard link is allowed here.
            return False
        Path(old).unlink()
        return True


class ObjectStore(FileSystem):
    """It cannot rename, but a delete may have a condition."""

    def has_folder(self, folder: str) -> bool:
        """A folder vanishes with its last file, so only the bucket can be missing."""
        store, key = self._open(folder)
        try:
            store.info(key.lstrip("/").partition("/")[0])
        except OSError as error:  # The login may be allowed only a part of the bucket.
            return not isinstance(error, FileNotFoundError)
        return True

    def copy(self, old: str, new: str) -> None:
        """The store copies it without a download."""
        store, key = self._open(old)
        store.cp_file(key, self._open(new)[1])

    def remove_version(self, file: File) -> None:
        """Has the store remove this version, and fails if it has another."""
        raise OSError(errno.ENOSYS, "This store has no conditional delete")


class S3(ObjectStore):
    def remove_version(self, file: File) -> None:
        store, key = self._open(file.path)
        bucket, name, _ = store.split_path(key)
        store.call_s3("delete_object", Bucket=bucket, Key=name, IfMatch=f'"{file.version}"')


class Gcs(ObjectStore):
    def remove_version(self, file: File) -> None:
        store, key = self._open(file.path)
        bucket, name, _ = store.split_path(key)
        if (details := store.info(key))["etag"].strip('"') != file.version:
            raise SourceChangedError(f"{file.path} changed while it was moved.")
        store.call("DELETE", "b/{}/o/{}", bucket, name, ifGenerationMatch=details["generation"])


class Azure(ObjectStore):
    def copy(self, old: str, new: str) -> None:
        super().copy(old, new)  # adlfs only starts the copy, which would fail if its source were then removed.
        while (state := self._call(new, "get_blob_properties").copy).status == "pending":
            time.sleep(1)
        if state.status != "success":
            raise FileError(f"Cannot copy {old} to {new}: {state.status_description or state.status}")

    def remove_version(self, file: File) -> None:
        from azure.core import MatchConditions  # type: ignore[import-not-found, unused-ignore]

        self._call(file.path, "delete_blob", etag=f'"{file.version}"', match_condition=MatchConditions.IfNotModified)

    def _call(self, url: str, method: str, **arguments: Any) -> Any:
        from fsspec.asyn import sync

        store, key = self._open(url)
        blob = store.service_client.get_blob_client(*store.split_path(key)[:2])
        return sync(store.loop, getattr(blob, method), **arguments)


_BY_SCHEME: dict[str, type[Server | ObjectStore]] = {
    **dict.fromkeys(("sftp", "ssh"), Sftp),
    **dict.fromkeys(("s3", "s3a", "s3n"), S3),
    **dict.fromkeys(("gs", "gcs"), Gcs),
    **dict.fromkeys(("abfs", "abfss", "az", "wasb", "wasbs"), Azure),
}


def file_system_of(path: str, conn_id: str | None) -> Server | ObjectStore:
    if not is_url(path):
        return Disk(None)
    return _BY_SCHEME.get(path.partition("://")[0], ObjectStore if is_object_store(path) else Server)(conn_id)
