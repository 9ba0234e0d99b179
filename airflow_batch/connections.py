"""Airflow's connections and variables, and the hooks and file systems that connections open.

Airflow is imported on first use: that takes over a second, and most pipelines need no connection.
"""

import logging
import os
import sys
import threading
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_batch.errors import BatchError
from airflow_batch.settings import airflow_option

if TYPE_CHECKING:
    from airflow.providers.common.sql.hooks.sql import DbApiHook
    from airflow.sdk import Connection
    from fsspec import AbstractFileSystem

RECHECK_SECONDS = 10.0
"""How long a file system is used before its connection is fetched again, to see whether it has changed."""

_CONNECTION_FIELDS = ("conn_type", "host", "port", "schema", "login", "password", "extra")
_SSH_SCHEMES = ("sftp", "ssh")
_TALKATIVE_LOGGERS = ("asyncssh", "azure.core.pipeline.policies.http_logging_policy", "azure.identity")
"""These clients take a dozen lines to report each login or request."""

_importing = threading.Lock()


class ConnectionSetupError(BatchError):
    """A connection is missing or unusable, or the provider that opens it is not installed."""


def connection(conn_id: str) -> "Connection":
    """The connection, from wherever this process may look: the environment, a secrets backend, or Airflow."""
    import_airflow()
    from airflow.sdk import Connection
    from airflow.sdk.exceptions import AirflowNotFoundException

    try:
        found: Connection = Connection.get(conn_id)
    except AirflowNotFoundException:
        variable = f"AIRFLOW_CONN_{conn_id.upper()}"
        if os.environ.get(variable):  # Airflow takes what it cannot parse for absent.
            raise ConnectionSetupError(
                f"{variable} is neither a connection's URI nor its JSON. In a URI, percent-encode the password."
            ) from None
        raise ConnectionSetupError(
            f"There is no connection {conn_id!r}. Add it in Airflow, or set the environment variable {variable}."
        ) from None
    return found


def variable(name: str) -> str | None:
    """The text of an Airflow Variable, or None if there is none of that name."""
    if "airflow" not in sys.modules and not any(
        airflow_option(*option) for option in (("secrets", "backend"), ("workers", "secrets_backend"))
    ):
        return os.environ.get(f"AIRFLOW_VAR_{name.upper()}")  # Airflow would look nowhere else, and is slow to import.
    import_airflow()
    from airflow.sdk import Variable

    text: str | None = Variable.get(name, default=None)
    return text


def sql_hook(conn_id: str) -> "DbApiHook":
    """The `common.sql` hook of a database connection."""
    found = connection(conn_id)
    from airflow.providers.common.sql.hooks.sql import DbApiHook
    from airflow.sdk.exceptions import AirflowException

    described = f"The connection {conn_id!r} has the type {found.conn_type!r}"
    try:
        hook = found.get_hook()  # type: ignore[no-untyped-call]
    except (AirflowException, ImportError) as error:
        raise ConnectionSetupError(f"{described}. Install the Airflow provider for that type. ({error})") from None
    if not isinstance(hook, DbApiHook):
        raise ConnectionSetupError(f"{described}, which is not a SQL database.")
    return hook


@dataclass
class _OpenFileSystem:
    files: "AbstractFileSystem"
    login: list[Any]
    """The fields of the connection with which it was opened."""
    checked_at: float


_file_systems: dict[tuple[int, str, str | None], _OpenFileSystem] = {}
"""By process, since a client does not survive a fork, and then by scheme and connection."""
_opening: dict[int, threading.Lock] = {}


def filesystem(url: str, conn_id: str | None = None) -> tuple["AbstractFileSystem", str]:
    """The file system of a URL or a local path, and the path within it. Its listings are never cached.

    As elsewhere in Airflow, the URL may name the connection: `s3://conn_id@bucket/key`. Ask anew for each piece of
    work, which is cheap, so that a connection that has changed takes effect.
    """
    scheme, is_url, location = url.partition("://")
    if not is_url or scheme == "file":
        from fsspec.implementations.local import LocalFileSystem

        return LocalFileSystem(), location if is_url else url
    # The key stays away from URL parsers, to which `?` and `#` mean something.
    authority, _, key = location.partition("/")
    name = _name_of(url, conn_id)
    with _opening.setdefault(os.getpid(), threading.Lock()):
        known = _file_systems.get(name)
        if known is None or time.monotonic() - known.checked_at > RECHECK_SECONDS:
            # A connection that is missing must fail here, as providers go on with the machine's own credentials.
            found = connection(name[2]) if name[2] else None
            login = [getattr(found, field, None) for field in _CONNECTION_FIELDS]
            files = known.files if known and known.login == login else _open_filesystem(scheme, name[2], found)
            known = _file_systems[name] = _OpenFileSystem(files, login, time.monotonic())
    return known.files, f"{_root_of(scheme, authority.rpartition('@')[2])}/{key}".removesuffix("/")


def forget_filesystem(url: str, conn_id: str | None = None) -> None:
    """Has the next call connect anew, with the connection as it is by then."""
    _file_systems.pop(_name_of(url, conn_id), None)


def connection_in(url: str) -> str | None:
    """The connection that a URL names before its host."""
    return url.partition("://")[2].partition("/")[0].rpartition("@")[0] or None


def _name_of(url: str, conn_id: str | None) -> tuple[int, str, str | None]:
    return os.getpid(), url.partition("://")[0], conn_id or connection_in(url)


def _open_filesystem(scheme: str, conn_id: str | None, found: "Connection | None") -> "AbstractFileSystem":
    import_airflow()
    from airflow.sdk.io import get_fs, has_fs

    if not has_fs(scheme):
        raise ConnectionSetupError(
            f"No installed Airflow provider opens {scheme}:// URLs. Install the one that does. "
            "See docs/storage.md#paths."
        )
    if scheme in _SSH_SCHEMES and not conn_id:
        raise ConnectionSetupError(
            f"An {scheme}:// URL needs conn_id: the connection with the server's host and login."
        )
    for log in map(logging.getLogger, _TALKATIVE_LOGGERS):
        log.setLevel(log.level or logging.WARNING)
    try:
        # `ObjectStoragePath` would keep the first file system of each connection for as long as the process lives.
        files = get_fs(scheme, conn_id, _ssh_options(found) if found and scheme in _SSH_SCHEMES else None)
    except (
        ImportError,
        ValueError,
        FileNotFoundError,
    ) as error:  # A missing key file must not pass for a missing file.
        raise ConnectionSetupError(f"{scheme}:// URLs cannot be opened: {error}") from None
    files.clear_instance_cache()  # Or else fsspec would hand out this one again after it has lost its connection.
    files.dircache.use_listings_cache = False
    files.dircache.clear()
    return files


def _ssh_options(found: "Connection") -> dict[str, Any]:
    """What Airflow's `SSHHook` makes of a connection, and the provider's file system does not."""
    extra = found.extra_dejson
    # Without these two, a server that falls silent would hold a call for ever.
    options: dict[str, Any] = {"connect_timeout": float(extra.get("conn_timeout") or 60), "keepalive_interval": 30}
    if private_key := extra.get("private_key"):
        options["client_keys"] = [private_key.encode()]  # As text, it would be taken for the name of a file.
    if passphrase := extra.get("private_key_passphrase"):
        options["passphrase"] = passphrase
    if host_key := extra.get("host_key"):
        options["known_hosts"] = f"* {host_key if ' ' in host_key else f'ssh-rsa {host_key}'}".encode()
    elif str(extra.get("no_host_key_check", True)).lower() == "false":
        options["known_hosts"] = ()  # This stands for the user's own known_hosts file.
    elif str(extra.get("allow_host_key_change")).lower() != "true":
        options["known_hosts"] = _known_keys(str(found.host), found.port)
    return options


def _known_keys(host: str, port: int | None) -> tuple[Any, ...] | None:
    """What the user's known_hosts file says of a server. None, which accepts any key, if it is not listed there."""
    from asyncssh import read_known_hosts

    if not (path := Path("~/.ssh/known_hosts").expanduser()).is_file():
        return None
    # Given a port, asyncssh would fall back on the keys of port 22, where another server may listen.
    keys = read_known_hosts(str(path)).match(host if port in (None, 22) else f"[{host}]:{port}", "", None)
    return tuple(keys) if keys[0] or keys[1] else None


@cache
def _root_of(scheme: str, host: str) -> str:
    """What paths start with in this file system: a bucket's name, but not a server's."""
    from airflow.sdk import ObjectStoragePath

    return ObjectStoragePath(f"{scheme}://{host}/").path.rstrip("/")


def import_airflow() -> None:
    """Outside Airflow's own processes, imports it as a library.

    A plain import would point all logging at standard output, which carries the result, and create AIRFLOW_HOME.
    """
    with _importing:
        if "airflow" in sys.modules:
            return
        import structlog

        logging.getLogger("airflow").setLevel(logging.WARNING)
        structlog.configure(
            logger_factory=structlog.stdlib.LoggerFactory(),
            wrapper_class=structlog.stdlib.BoundLogger,
            processors=[
                structlog.stdlib.filter_by_level,
                structlog.stdlib.PositionalArgumentsFormatter(),
                structlog.dev.ConsoleRenderer(colors=False, exception_formatter=structlog.dev.plain_traceback),
            ],
        )
        os.environ["_AIRFLOW__AS_LIBRARY"] = "1"
        try:
            from airflow import settings
        finally:
            del os.environ["_AIRFLOW__AS_LIBRARY"]
        # A handler's own use of Airflow, such as `ObjectStoragePath.copy`, needs the plugins folder that this sets.
        settings.configure_vars()  # type: ignore[no-untyped-call]
