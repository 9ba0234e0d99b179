"""How a stage's records are cut into ranges. Each kind of ranged stage extends `Plan` with what it alone needs."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, TypeVar, overload

from msgspec import Struct, field

from airflow_batch.columns import Column
from airflow_batch.engine.state.ages import Age
from airflow_batch.engine.state.tries import next_name
from airflow_batch.lists.stored import Segment, StoredList
from airflow_batch.store import Store


class Range(Struct):
    start: int
    stop: int
    """The bounds count whatever the stage cuts, such as a loop's items or a source's pieces."""
    label: str


class Plan(Struct, omit_defaults=True):
    folder: str
    fingerprint: str
    created: float
    ranges: list[Range] = []
    generation: int = 0
    """The last generation in which the plan was found to hold."""
    skipped: bool = field(default=False, name="passed_over")
    """Whether the stage's `when` was false."""
    total: int | None = None
    """The number of records. If only running the ranges can tell, this is None, and each numbers its own from 0."""

    def save(self, store: Store) -> None:
        store.save(f"{self.folder}/plan.json", self, durable=True)


class LoopPlan(Plan, omit_defaults=True):
    items: list[Segment] = field(default_factory=list)
    columns: dict[str, Column] | None = None
    items_fingerprint: str = ""
    """Stands for all that the items were computed from."""
    items_were_given: bool = False
    """Whether a hand-written DAG gave the items, so that they cannot be worked out again."""
    has_effects: bool = False
    """Only a loop with effects keeps its successes through an edit."""
    body_fingerprint: str = ""
    """Stands for all that a record's result depends on, besides its item."""
    stage_ids: list[str] = field(default_factory=list)
    has_nested_loops: bool = False
    key: str | None = None
    """The loop's `key`, as written."""
    keys: list[str] = field(default_factory=list)
    """The keys of the Parquet files that hold each item's `idx`, and the digests of its `key` and `content`."""
    has_null_keys: bool = False
    has_messages: bool = False
    """Whether the items may be messages, whose count of deliveries is no part of their content."""
    marks: str | None = None
    """The key of a file with a byte for each item, which says what earlier work has settled (see `history`)."""
    inherited: list[Segment] = field(default_factory=list)
    """An entry for each item whose byte in `marks` says so."""
    skips_most: bool = False
    """Whether the memory skips so many of the items that it does not pay to decode them all."""
    removed: int = 0
    """How many of the items, at their end, are remembered ones that have vanished."""
    edited: list[Segment] = field(default_factory=list)
    """The indices of the successes whose rows have been edited since. Their items here are the ones that ran."""
    notes: list[str] = field(default_factory=list)
    """Sentences that tell people what was decided when the plan was made."""
    ledger: str | None = None
    """The folder of the ledger through which the loop shares its attempts with other runs."""
    age: Age = Age(0)
    """Its run's, for whoever reads the plan into that ledger."""
    newer_run: str | None = None
    """The id of a newer run that had used the ledger when the plan was made."""
    read_at: int = 0
    """When the items were read from a database or an API, in milliseconds. It is 0 for those of any other source."""
    refreshed: str | None = None
    """The key of a Parquet file with the `key` of each item that was read afresh when the plan was made."""
    variables: dict[str, Any] | None = None
    """The variables as the inherited successes left them."""
    inner_failures: int = 0
    """The failures within the inherited successes that no redrive can run again."""

    @property
    def count(self) -> int:
        return sum(segment.count for segment in self.items)

    def own_items(self, store: Store) -> StoredList:
        """The items without the removals, which have segments of their own."""
        ends = accumulate(segment.count for segment in self.items)
        segments = (segment for segment, end in zip(self.items, ends, strict=True) if end <= self.count - self.removed)
        return StoredList(store, segments, self.columns)

    def is_removal(self, number: int) -> bool:
        """The removals have the last range to themselves."""
        return self.removed > 0 and number == len(self.ranges) - 1


_Plan = TypeVar("_Plan", bound=Plan)


def new_plan_folder(store: Store, stage_folder: str) -> str:
    return f"{stage_folder}/plans/{next_name(store, f'{stage_folder}/plans')}"


def sweep_plans(store: Store, plan: Plan) -> None:
    """Removes what earlier splits wrote if they died before they had a plan."""
    plans, _, own = plan.folder.rpartition("/")
    for name in store.names(plans):
        if name < own and "plan.json" not in store.names(f"{plans}/{name}"):
            store.delete(f"{plans}/{name}")


def plans_of(store: Store, stage_folder: str, kind: type[_Plan]) -> Iterator[_Plan]:
    """The stage's plans, the one in force first."""
    for name in reversed(store.names(f"{stage_folder}/plans")):
        if plan := store.load(f"{stage_folder}/plans/{name}/plan.json", kind):
            yield plan


@overload
def latest_plan(store: Store, stage_folder: str) -> Plan | None: ...
@overload
def latest_plan(store: Store, stage_folder: str, kind: type[_Plan]) -> _Plan | None: ...
def latest_plan(store: Store, stage_folder: str, kind: type[Plan] = Plan) -> Plan | None:
    return next(plans_of(store, stage_folder, kind), None)
