"""How tasks divide a limit between them through the work store, with no lock and no common clock.

Each task has one file in the limit's folder, its lease, which states what it claims. It writes that file, then reads
the others, and uses only what none of them claims. Of two tasks that claim the same thing, the later one to write sees
the other's claim, so they never both use it.

A task renews its lease twice a second. Another takes it for dead once it has seen no change in it for a while, by its
own stopwatch. The holder stops relying on a lease a little sooner than that, by its own.
"""

import logging
import os
import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, Generic, TypeVar

from msgspec import Struct

from airflow_batch.errors import StoreError
from airflow_batch.store import Store
from airflow_batch.store.local import LocalStore

log = logging.getLogger(__name__)

_READS_AT_ONCE = 16


class Lease(Struct, kw_only=True):
    renewals: int = 0


_Lease = TypeVar("_Lease", bound=Lease)


def read_leases(store: Store, folder: str, names: Iterable[str], kind: type[_Lease]) -> dict[str, _Lease]:
    def load(name: str) -> _Lease | None:
        return store.load(f"{folder}/{name}", kind)

    if len(names := list(names)) < 2 or isinstance(store, LocalStore):
        leases = list(map(load, names))
    else:
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:  # An object store takes its time over each.
            leases = list(pool.map(load, names))
    return {name: lease for name, lease in zip(names, leases, strict=True) if lease}


class LeaseHolder(ABC, Generic[_Lease]):
    """One task's lease, which a thread renews from the first call on. A subclass says what is claimed.

    Without a store, the task has the limit to itself, and nothing is renewed.
    """

    is_durable: ClassVar[bool] = False
    """Whether a claim must outlast a power cut."""

    def __init__(self, store: Store | None, folder: str) -> None:
        self._store, self._folder, self._times = store, folder, (store or Store).lease_times
        self._name = f"{os.urandom(8).hex()}.json"
        self._lock = threading.Lock()
        """It guards a subclass's state too."""
        self._valid_until = 0.0
        self._renewals = 0
        self._seen: dict[str, tuple[int, float]] = {}
        """Each other lease's count of renewals, and when this task first saw that count."""
        self._thread: threading.Thread | None = None
        self._is_due = threading.Event()
        self._is_closed = False
        self._error: Exception | None = None

    @abstractmethod
    def _read(self, store: Store) -> dict[str, _Lease]:
        """The other tasks' leases, by name."""

    @abstractmethod
    def _propose(self) -> _Lease:
        """The lease to write next. What it no longer claims, the task must no longer use."""

    @abstractmethod
    def _settle(self, alive: dict[str, _Lease], dead: dict[str, _Lease]) -> bool:
        """Takes what the others leave of the last proposal. Returns whether they hold what this task waits for."""

    @abstractmethod
    def _leave(self, store: Store) -> None:
        """Gives back what has not been used."""

    def _tidy(self, store: Store) -> None:
        """Called after each renewal, without the lock, for what has to wait for the store."""

    def close(self) -> None:
        self._is_closed = True
        if self._store and self._thread:
            self._is_due.set()
            self._thread.join()
            self._leave(self._store)

    def _keep_renewed(self) -> None:
        """Called before each use of the lease. It raises if the store has failed for so long that that has run out."""
        if self._is_closed:  # A worker that outlives its task, after a signal or an error.
            raise StoreError("The task has ended, and has given back its lease.")
        if self._store and self._thread is None:
            self._thread = threading.Thread(target=self._serve, args=(self._store,), daemon=True)
            self._valid_until = time.monotonic() + self._times.term
            self._thread.start()
        if self._error and time.monotonic() > self._valid_until:
            raise StoreError(str(self._error)) from self._error

    def _serve(self, store: Store) -> None:
        has_looked = False
        while not self._is_closed:
            self._is_due.clear()
            try:
                is_blocked = self._renew(store) if has_looked else self._look(store)
                self._error = None
            except Exception as error:
                self._error, is_blocked = error, True
            # At random, so that two tasks whose claims have collided do not collide again.
            pause = self._times.beat * random.uniform(0.8, 1.2)
            if not has_looked and not self._error:
                has_looked = True
            elif is_blocked and not self._is_closed:
                time.sleep(pause * random.uniform(0.05, 0.2))
            elif not self._is_closed:
                self._is_due.wait(pause)

    def _renew(self, store: Store) -> bool:
        began = time.monotonic()
        with self._lock:
            lease = self._propose()
        self._write(store, lease)
        is_blocked = self._look(store)
        self._valid_until = began + self._times.term
        if time.monotonic() > self._valid_until:
            log.warning("The work store took %.0f s to renew a lease, so calls may wait.", time.monotonic() - began)
        self._tidy(store)
        return is_blocked

    def _write(self, store: Store, lease: _Lease) -> None:
        lease.renewals = self._renewals = self._renewals + 1
        store.save(f"{self._folder}/{self._name}", lease, durable=self.is_durable)

    def _look(self, store: Store) -> bool:
        began = time.monotonic()
        others, now = self._read(store), time.monotonic()
        self._seen = {
            name: seen if (seen := self._seen.get(name)) and seen[0] == lease.renewals else (lease.renewals, now)
            for name, lease in others.items()
        }
        dead = {name: lease for name, lease in others.items() if began - self._seen[name][1] > self._times.silence}
        with self._lock:
            return self._settle({name: lease for name, lease in others.items() if name not in dead}, dead)
