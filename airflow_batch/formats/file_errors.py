"""How reading, writing or moving a file fails, whichever library reaches the file."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from airflow_batch.connections import forget_filesystem
from airflow_batch.errors import BatchError, ServiceError, StoreError
from airflow_batch.formats.paths import is_url

_REFUSALS = (PermissionError, FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_REFUSAL_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENAMETOOLONG)

# The stores' client libraries are optional, so their errors are known by name.
_NO_CONNECTION = {
    "ConnectionRefusedError",
    "gaierror",
    "EndpointConnectionError",  # botocore
    "ConnectTimeoutError",  # botocore
    "ClientConnectorError",  # aiohttp
    "ServiceRequestError",  # Azure
}
_LOST_CONNECTION = {
    "ConnectionError",  # Python's own, botocore's and that of requests
    "TimeoutError",
    "HTTPClientError",  # botocore
    "IncompleteReadError",  # botocore
    "ClientConnectionError",  # aiohttp
    "ClientPayloadError",  # aiohttp
    "ServiceResponseError",  # Azure
    "ConnectionLost",  # asyncssh, as are the rest
    "ChannelOpenError",
    "SFTPConnectionLost",
    "SFTPNoConnection",
}
_SSH_REFUSALS = {"SFTPError", "HostKeyNotVerifiable", "KeyExchangeFailed"}
_NO_ROUTE_CODES = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN)
_BUSY_CODES = (errno.EBUSY, getattr(errno, "EREMOTEIO", errno.EIO))
"""What s3fs makes of the statuses 503 and 500."""


class FileError(BatchError):
    """A file cannot be found, read or written."""


class FileAccessError(FileError):
    """The file system or the server has refused, which says nothing of what the file holds."""


class FileConnectionError(ServiceError, ConnectionError):
    """The store or the server of a file could not be reached, or dropped the connection.

    Reading, writing and moving a file can all be done twice without harm.
    """

    repeatable = True
    attempts = 3


@contextmanager
def explained(verb: str, path: str, conn_id: str | None = None) -> Iterator[None]:
    """Turns a refusal into a `FileAccessError`, and a lost connection into a `FileConnectionError`."""
    try:
        yield
    except (BatchError, StoreError):
        raise
    except Exception as error:
        code = error.errno if isinstance(error, OSError) else None
        if is_url(path):
            names = {kind.__name__ for kind in type(error).__mro__}
            unreachable = bool(names & _NO_CONNECTION) or code in _NO_ROUTE_CODES
            if unreachable or names & _LOST_CONNECTION or code in _BUSY_CODES:
                forget_filesystem(path, conn_id)
                reason = str(error).rstrip(".") or type(error).__name__
                lost = FileConnectionError(f"Cannot {verb} {path}, as the connection failed: {reason}.")
                lost.unreachable = unreachable
                raise lost from None
            if isinstance(error, PermissionError):
                forget_filesystem(path, conn_id)  # Its key may have been replaced a moment ago.
            if names & _SSH_REFUSALS:
                raise FileAccessError(f"Cannot {verb} {path}: {str(error).rstrip('.')}.") from None
        if not (isinstance(error, _REFUSALS) or code in _REFUSAL_CODES):
            raise
        reason = getattr(error, "strerror", None) or str(error)
        if isinstance(error, FileExistsError | NotADirectoryError):
            reason = "a file stands where its path needs a folder"
        raise FileAccessError(f"Cannot {verb} {path}: {reason.rstrip('.')}.") from None
