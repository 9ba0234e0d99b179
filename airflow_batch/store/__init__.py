"""The work store: the folder or bucket that holds every run's records, checkpoints and progress."""

from pathlib import Path

from msgspec import Struct

from airflow_batch.errors import BatchError
from airflow_batch.settings import airflow_home, settings
from airflow_batch.store.base import PendingFile, Store, key_part
from airflow_batch.store.local import LocalStore

__all__ = ["FORMAT_FILE", "FORMAT_VERSION", "PendingFile", "Store", "key_part", "open_store", "upgrade"]

FORMAT_VERSION = 3
FORMAT_FILE = "format.json"


class _Stamp(Struct):
    version: int


def open_store(location: str | None = None, *, create: bool = False, upgrades: bool = True) -> Store:
    """The store at `location`, by default the configured one. Only a run's start should `create` it.

    One that an earlier release has written is migrated first. Whoever must not write turns that off, and may then
    `upgrade` a copy.
    """
    location = location or settings().work_store or str(airflow_home() / "batch")
    if "://" in location and not location.startswith("file://"):
        from airflow_batch.store.remote import RemoteStore

        store: Store = RemoteStore(location.rstrip("/"), settings().work_store_conn_id)
    else:
        store = LocalStore(str(Path(location.removeprefix("file://")).expanduser().absolute()))

    stamp = store.load(FORMAT_FILE, _Stamp)
    if stamp is None and create:
        store.save(FORMAT_FILE, _Stamp(FORMAT_VERSION), durable=True)
    elif stamp is not None and stamp.version < FORMAT_VERSION and upgrades:
        upgrade(store)
    elif stamp is not None and stamp.version > FORMAT_VERSION:
        raise BatchError(
            f"The work store {store.location} has format {stamp.version}, and this release of airflow-batch reads "
            f"up to format {FORMAT_VERSION}. Upgrade airflow-batch, or point [batch] work_store elsewhere. "
            "See docs/work-store.md."
        )
    return store


def upgrade(store: Store, pipeline: str | None = None) -> None:
    """Migrates a store, or what one pipeline has in it, to this release's format, unless it has that already."""
    from airflow_batch.migration import migrate, migrating

    with migrating(store):
        if (stamp := store.load(FORMAT_FILE, _Stamp)) and stamp.version < FORMAT_VERSION:
            migrate(store, pipeline)
            store.save(FORMAT_FILE, _Stamp(FORMAT_VERSION), durable=True)
