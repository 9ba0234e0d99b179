"""The value that a pipeline carries from one run to the next."""

import os
from typing import Any

from msgspec import Struct, structs

from airflow_batch.store import Store, key_part


class Owner(Struct, omit_defaults=True):
    """Whose a watermark or a memory is, so that runs with another input do not use it by mistake."""

    scope: str | None = None
    inputs: dict[str, str] | None = None
    """The digests of the input of the run that last changed it, if they are known."""


class Watermark(Struct, omit_defaults=True):
    value: Any
    revision: str
    """New with every write, so that a run can tell whether the watermark is still the one that it started with."""
    owner: Owner | None = None
    moved_by: str | None = None
    """The id of the run that last moved it, unless it was set by hand."""
    read_at: float = 0
    """When that run had read its rows."""
    continues: str | None = None
    """Set if a run has moved it past only some of the rows that another one has done: the `series` before."""

    @property
    def series(self) -> str:
        """The runs that start within one series take over each other's successes."""
        return self.revision if self.continues is None else self.continues


def watermark_key(pipeline: str, scope: str | None = None) -> str:
    return f"watermarks/{key_part(pipeline)}" + (".json" if scope is None else f"/{key_part(scope)}.json")


def key_of_scope(store: Store, pipeline: str, scope: str | None) -> str:
    """The watermark that a pipeline had before it had a `scope` stays where it is, and names its owner."""
    first = store.load(watermark_key(pipeline), Watermark) if scope is not None else None
    return watermark_key(pipeline, None if first and first.owner and first.owner.scope == scope else scope)


def read_watermark(store: Store, pipeline: str, initial: Any, scope: str | None = None) -> Watermark:
    return store.load(key_of_scope(store, pipeline, scope), Watermark) or Watermark(initial, "")


def write_watermark(store: Store, pipeline: str, value: Any, scope: str | None = None) -> None:
    """Sets it by hand."""
    current = read_watermark(store, pipeline, None, scope)
    save_watermark(
        store,
        key_of_scope(store, pipeline, scope),
        structs.replace(current, value=value, moved_by=None, continues=None),
    )


def save_watermark(store: Store, key: str, watermark: Watermark) -> None:
    store.save(key, structs.replace(watermark, revision=os.urandom(8).hex()), durable=True)
