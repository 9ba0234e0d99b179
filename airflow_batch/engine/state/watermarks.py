"""The value that a pipeline carries from one run to the next."""

import os
from typing import Any

from msgspec import Struct, structs

from airflow_batch.engine.state.ages import Use
from airflow_batch.store import Store, key_part


class Owner(Struct, omit_defaults=True):
    """What has made a watermark or a memory, as digests. What is not known here belongs to the next run."""

    scope: str | None = None
    values: dict[str, str] = {}
    """The inputs and Variables that count, by their paths, such as `var.shop`."""
    stages: dict[str, str] | None = None
    given: dict[str, str] = {}
    """All the run's inputs and Variables, of which a `scope` that is added later may read any."""

    def differences(self, now: "Owner") -> tuple[list[str], list[str]]:
        """The paths of the values that differ `now`, and the ids of the stages that do."""
        values = [path for path, digest in now.values.items() if self.values.get(path, digest) != digest]
        if self.stages is None or now.stages is None or list(self.stages.values()) == list(now.stages.values()):
            return values, []
        edited = [name for name, digest in now.stages.items() if digest not in self.stages.values()]
        return values, edited or sorted(self.stages.keys() ^ now.stages.keys()) or list(now.stages)[:-1]


class Watermark(Struct, omit_defaults=True):
    value: Any
    revision: str
    """New with every write, so that a run can tell whether the watermark is still the one that it started with."""
    owner: Owner | None = None
    moved: Use | None = None
    """The run that last moved it, unless it was set by hand."""
    series: str = ""
    """New whenever it is set by hand. Only runs that start within one series take over each other's successes."""


def watermark_key(pipeline: str, scope: str | None = None) -> str:
    """`scope` is the digest of the scope's value, here and below."""
    return f"watermarks/{key_part(pipeline)}" + (".json" if scope is None else f"/{scope}.json")


def key_of_scope(store: Store, pipeline: str, scope: str | None) -> str:
    """The watermark that a pipeline had before it had a `scope` stays where it is, and names its owner."""
    first = store.load(watermark_key(pipeline), Watermark) if scope is not None else None
    return watermark_key(pipeline, None if first and first.owner and first.owner.scope == scope else scope)


def read_watermark(store: Store, pipeline: str, initial: Any, scope: str | None = None) -> Watermark:
    return store.load(key_of_scope(store, pipeline, scope), Watermark) or Watermark(initial, "")


def write_watermark(store: Store, pipeline: str, value: Any, scope: str | None = None) -> None:
    """Sets it by hand, after which it belongs to the next run that uses it."""
    owner = read_watermark(store, pipeline, None, scope).owner
    owner = owner and Owner(owner.scope, given=owner.given)
    save_watermark(store, key_of_scope(store, pipeline, scope), Watermark(value, "", owner, None, os.urandom(8).hex()))


def save_watermark(store: Store, key: str, watermark: Watermark) -> None:
    store.save(key, structs.replace(watermark, revision=os.urandom(8).hex()), durable=True)
