"""The `foreach` component. The engine runs it, since its work is to run other stages."""

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field

from airflow_batch.components.base import Component, Duration, Expression, Items, Placement, Verbatim

FAILURE_LIMITS = frozenset({"max_failed_records", "max_failed_percent", "break_on_error"})
"""The settings of a foreach that say how many of its records may fail."""


class Remember(BaseModel):
    model_config = Component.model_config

    skip: Literal["unchanged", "seen"] = "unchanged"
    """Which records are skipped: those with the same key and content as before, or all with a known key."""
    removals: bool = False
    """Whether each remembered key that is no longer among the items runs too, with `record.change` "removed"."""
    max_removed_percent: float = Field(default=50, ge=0, le=100)
    """The loop fails before any effect if more than this share, and more than 10 records would be removed, or if
    nothing would be left. 100 allows anything."""
    results: bool = False
    """Whether skipped records are in `output`, with their earlier results."""
    lifetime: Duration | None = Field(default=None, alias="for")
    """How long a record is remembered. Default: for ever."""
    scope: Any = None
    """A template. Each of its values has a memory of its own."""
    on_change: Literal["keep", "redo"] | None = None
    """After a change to the loop's stages, or to an input or Variable that they read: whether what is remembered still
    counts, or every record runs again. By default such a run is refused."""


class ForEach(Component):
    """Runs its loop stages for each record of a list.

    The output is the last `record.value` of each record that succeeded, in input order. `stages.ID.failures`,
    `.stats` and `.variables` hold the rest of what happened.
    """

    runner: ClassVar[str | type] = "airflow_batch.engine.stages.foreach:ForEachRunner"
    reports: ClassVar[tuple[str, ...]] = ("output", "stats", "failures", "variables")
    takes_bulk: ClassVar[bool] = False
    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {
                "id": "each-order",
                "component": "foreach",
                "config": {"items": "{{ input.orders }}", "loop_stages": ["unit-price"], "max_failed_records": 1},
            },
            {"id": "unit-price", "component": "json_transform", "config": {"expression": "total / quantity"}},
            {
                "id": "report",
                "component": "json_transform",
                "config": {
                    "data": {
                        "prices": "{{ stages.each-order.output }}",
                        "rejected": "{{ stages.each-order.failures[*].item }}",
                    }
                },
            },
        ],
        "input": {"orders": [{"total": 30, "quantity": 4}, {"total": 5, "quantity": 0}]},
        "result": {"prices": [7.5], "rejected": [{"total": 5, "quantity": 0}]},
    }

    items: Items
    """A list of any length."""
    loop_stages: Annotated[list[str], Verbatim()]
    """Stage ids, run in this order for each record. A foreach may be among them."""
    item_variable: Annotated[str, Verbatim()] = "item"
    """The item's name under `context`."""
    index_variable: Annotated[str, Verbatim()] = "index"
    """The index's name under `context`. It counts from 0 over the whole input."""
    collect_results: bool = True
    """If false, `output` is `[]` and results are not stored."""
    parallel: Annotated[bool, Verbatim()] = False
    """False: one record at a time, in order, also across retries and tasks."""
    max_parallel: Annotated[int, Field(ge=1), Verbatim()] = 16
    """The most calls in flight at once, over all tasks. A bulk group is one call."""
    items_per_task: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    """Records per mapped task. Auto: one each up to 16 items, and a few large ranges beyond that."""
    label: Any = None
    """A template, evaluated for the item, that names a one-item task. Default: the index."""
    block_size: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    """The most records between two checkpoints. Auto: about a second's worth."""
    max_failed_records: Annotated[int, Field(ge=-1)] | None = None
    """The loop stops and fails once more than this many fail; -1 is no limit. Default: 0."""
    max_failed_percent: Annotated[float, Field(ge=0, le=100)] | None = None
    """The same as a share of all items. Given alone, it lifts the count's default."""
    break_on_error: bool = True
    """False is short for `max_failed_records: -1`."""
    fail_if_all_fail: bool = True
    """The loop fails if it had records and all of them failed, whatever the limits. Over the messages of a queue,
    that takes at least 3 records, unless this is written out."""
    variables: dict[str, Any] = Field(default_factory=dict)
    """The loop's variables and their first values, carried from record to record."""
    on_complete: Annotated[list[str], Verbatim()] = Field(default_factory=list)
    """Stage ids, run once in this order after a loop that started, whether or not it failed."""
    key: Annotated[str | None, Expression()] = None
    """An expression over the item that identifies it, such as `id` or `[shop, sku]`. It must be unique."""
    ordered_by: Annotated[str | None, Expression()] = None
    """An expression over the item. In a parallel loop, records with equal values run one at a time, in order."""
    remember: bool | Remember = False
    """Skips the records that an earlier run has done. It needs `key`, and is true or an object."""
    outage_timeout: Duration = 600
    """How long the loop pauses for a service that is down. With 0 it never pauses."""

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        if config.get("remember") and config.get("key") is None:
            yield "remember", 'To be remembered, records need a `key` that identifies them, such as "key": "id".'
        if config.get("remember") and placement.in_loop:
            yield "remember", "A nested loop cannot remember. Flatten the items first, or let the outer loop remember."
        if config.get("ordered_by") is not None and config.get("parallel") is not True:
            yield "ordered_by", 'A sequential loop keeps the order of all its records. Set "parallel": true.'
        if config.get("ordered_by") is not None and "items_per_task" in config:
            yield "items_per_task", "A loop with `ordered_by` runs in one task, so that no key is split between two."

    @classmethod
    def whole_lists(cls, config: Mapping[str, Any]) -> dict[str, str]:
        remember = config.get("remember")
        removes = isinstance(remember, dict) and remember.get("removals") and remember.get("max_removed_percent") != 100
        return {"items": "remember.removals"} if removes else {}

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Self:
        """Its expressions arrive as functions of the item, which `formula` gives."""
        formulas = {name: config[name] for name in ("key", "ordered_by") if name in config}
        if not formulas:
            return super().parse(config)
        return super().parse({**config, **dict.fromkeys(formulas)}).model_copy(update=formulas)

    def formula(self, name: Literal["key", "ordered_by"]) -> Callable[[Any], Any] | None:
        function: Callable[[Any], Any] | None = getattr(self, name)
        return function

    @property
    def memory(self) -> Remember | None:
        return Remember() if self.remember is True else self.remember or None
