"""What the engine asks of a place to keep files."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from io import BufferedReader
from typing import Any, Protocol, TypeVar

import msgspec

from airflow_batch.errors import BatchError, StoreError
from airflow_batch.limits import Limits
from airflow_batch.values import encode, exact_number

_T = TypeVar("_T")
_KEY = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)*", re.ASCII)


def key_part(name: str) -> str:
    """One part of a key for any name: readable, harmless, and different for names that differ only in case."""
    readable = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:80]
    return f"{readable}-{sha256(name.encode(errors='replace')).hexdigest()[:10]}"


class PendingFile(Protocol):
    """A file being written, which appears whole on `publish` or not at all."""

    def write(self, data: bytes) -> None: ...

    def publish(self) -> None: ...

    def discard(self) -> None: ...


@dataclass(frozen=True)
class LeaseTimes:
    """The pace of the leases by which tasks divide rates and budgets. All who use a store keep the same."""

    beat: float = 0.5
    """The seconds between two renewals."""
    term: float = 5.0
    """For how long a task relies on a renewal, from the moment at which it began to write it."""
    silence: float = 6.0
    """For how long a lease must have stayed the same before its holder counts as dead."""


class Store(ABC):
    """Files under keys such as `runs/a/b.json`. Whatever goes wrong is a `StoreError`."""

    lease_times = LeaseTimes()

    limits = Limits()

    def __init__(self, location: str) -> None:
        self.location = location

    @abstractmethod
    def create(self, key: str, *, durable: bool = False) -> PendingFile:
        """A durable file also survives a power cut once it is published."""

    @abstractmethod
    def open(self, key: str) -> BufferedReader | None:
        """None if there is no such file. Read it under `guard`."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The files and folders directly in a folder, sorted."""

    @abstractmethod
    def sizes(self, folder: str) -> dict[str, int]:
        """The keys of all files below a folder, with their bytes."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Removes a file or a whole folder, if it exists."""

    @contextmanager
    def exclusively(self, folder: str) -> Iterator[None]:
        """Promises that only this process and its children write below `folder`, which may save a store requests."""
        yield

    def address(self, key: str) -> str:
        """Where a key is, as a path or URL that `write_file` understands."""
        return f"{self.location}/{self._checked(key)}"

    def put(self, key: str, data: bytes, *, durable: bool = False) -> None:
        pending = self.create(key, durable=durable)
        try:
            pending.write(data)
            pending.publish()
        except BaseException:
            with suppress(StoreError):
                pending.discard()
            raise

    def get(self, key: str) -> bytes | None:
        if (file := self.open(key)) is None:
            return None
        with self.guard(), file:
            return file.read()

    def save(self, key: str, value: Any, *, durable: bool = False) -> None:
        self.put(key, encode(value), durable=durable)

    def load(self, key: str, kind: type[_T]) -> _T | None:
        return None if (data := self.get(key)) is None else self.parse(key, data, kind)

    def parse(self, key: str, data: bytes, kind: type[_T]) -> _T:
        try:
            return msgspec.json.Decoder(kind, float_hook=exact_number).decode(data)
        except msgspec.DecodeError as error:
            raise StoreError(f"{self.address(key)} is damaged: {error}") from None

    def require(self, key: str, kind: type[_T]) -> _T:
        if (value := self.load(key, kind)) is None:
            raise self.missing(key)
        return value

    def missing(self, key: str) -> StoreError:
        return StoreError(
            f"{self.address(key)} is missing or cut short. Either the run was cleaned, or this machine does not share "
            "the work store: all workers must see the same [batch] work_store. See docs/deployment.md."
        )

    @contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except (StoreError, BatchError):
            raise
        except Exception as error:  # Each object store's client has its own error classes.
            raise StoreError(f"The work store {self.location} ([batch] work_store) failed: {error}") from error

    @staticmethod
    def _checked(key: str) -> str:
        if not _KEY.fullmatch(key):
            raise BatchError(f"{key!r} does not name anything in the work store.")
        return key
