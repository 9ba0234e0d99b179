"""Mutual exclusion through the work store. A lock ends with the process that holds it."""

import fcntl
import os
import random
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from airflow_batch.engine.state.progress import alongside
from airflow_batch.errors import StoreError
from airflow_batch.store import Store
from airflow_batch.store.local import LocalStore, make_private_folder

LEASE_SECONDS = 60.0
"""An object store has no locks. There, a holder on another machine counts as dead once it has been silent so long."""


class LockedError(StoreError):
    """Another process holds the lock."""


@contextmanager
def locked(store: Store, key: str, wait: float = 3600) -> Iterator[None]:
    """Holds the lock named `key`, or raises `LockedError` if it cannot be had within `wait` seconds."""
    deadline = time.monotonic() + wait
    with ExitStack() as stack:
        while True:
            try:
                stack.enter_context(_try_lock(store, key))
                break
            except LockedError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(random.uniform(0.02, 0.3))
        yield


def is_locked(store: Store, key: str) -> bool:
    try:
        with _try_lock(store, key):
            return False
    except LockedError:
        return True


def _try_lock(store: Store, key: str) -> AbstractContextManager[None]:
    return _file_lock(store, key) if isinstance(store, LocalStore) else _lease(store, key)


@contextmanager
def _file_lock(store: LocalStore, key: str) -> Iterator[None]:
    path = Path(store.address(key))
    with store.guard():
        make_private_folder(path.parent)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_held = path.stat().st_ino == os.fstat(descriptor).st_ino  # Its last holder may just have removed it.
        except (BlockingIOError, FileNotFoundError):
            is_held = False
        except OSError:  # This file system has no locks.
            with _lease(store, f"{key}-leases"):
                yield
            return
        if not is_held:
            raise LockedError(f"Another process holds {path}.")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
    finally:
        os.close(descriptor)


class _Lease(Struct):
    machine: str
    pid: int
    at: float

    def is_alive(self) -> bool:
        if self.machine == _machine():
            try:
                os.kill(self.pid, 0)
            except ProcessLookupError:
                return False
            except PermissionError:
                pass
        return time.time() - self.at < LEASE_SECONDS


def _machine() -> str:
    """Containers may share a host name, but then have namespaces of their own for process ids."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace.readlink() if namespace.is_symlink() else ''}"


@contextmanager
def _lease(store: Store, folder: str) -> Iterator[None]:
    """Each rival writes its lease and then looks for others, so of two that overlap at least one withdraws."""
    name, released, machine, pid = f"{os.urandom(8).hex()}.json", threading.Event(), _machine(), os.getpid()

    def renew() -> None:
        while not released.wait(LEASE_SECONDS / 6):
            with suppress(StoreError):
                store.save(f"{folder}/{name}", _Lease(machine, pid, time.time()))

    store.save(f"{folder}/{name}", _Lease(machine, pid, time.time()))
    try:
        for other in (other for other in store.names(folder) if other != name):
            if (lease := store.load(f"{folder}/{other}", _Lease)) and lease.is_alive():
                raise LockedError(f"Process {lease.pid} on {lease.machine.split()[0]} holds {store.address(folder)}.")
            store.delete(f"{folder}/{other}")
        with alongside(renew, released):
            yield
    finally:
        with suppress(StoreError):
            store.delete(f"{folder}/{name}")
