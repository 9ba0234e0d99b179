"""The two kinds of remote file system: object stores, and servers with real folders, such as SFTP."""

from io import RawIOBase
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

_OBJECT_STORES = ("s3", "s3a", "s3n", "gs", "gcs", "abfs", "abfss", "az", "wasb", "wasbs", "oss")


def is_object_store(url: str) -> bool:
    """An object store shows an upload only once it is complete, but has no folders and cannot rename."""
    return url.partition("://")[0] in _OBJECT_STORES


class RawFile(RawIOBase):
    """Lets `io` buffer a file on a server, to which each small read or write would otherwise be a round trip."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return bool(self._file.readable())

    def writable(self) -> bool:
        return bool(self._file.writable())

    def seekable(self) -> bool:
        return self.readable()  # Servers that front an object store take writes only in order.

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        data = self._file.read(len(view))
        view[: len(data)] = data
        return len(data)

    def write(self, data: "ReadableBuffer") -> int:
        self._file.write(copy := bytes(data))
        return len(copy)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._file.seek(offset, whence)
        return self.tell()

    def tell(self) -> int:
        return int(self._file.tell())
