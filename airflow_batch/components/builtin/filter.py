from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from airflow_batch.components.base import (
    Component,
    Compute,
    Expression,
    Gate,
    Items,
    Operation,
    Placement,
    StageContext,
    Verbatim,
)
from airflow_batch.expressions import apply, struct
from airflow_batch.expressions.tree import as_array, path, select


class Filter(Component):
    """Keeps the items of a list, or the records of a loop, that meet a condition.

    The output is the items that pass, in order. In a loop and without `items`, it tests `record.value`: a record that
    passes goes on unchanged, and any other leaves the loop and is counted as `filtered`.
    """

    items: Items = None
    """The list to filter. Required outside a loop."""
    condition: Annotated[str, Expression(roots=("item", "index"))]
    """An expression over `item`, its `index` from 0, and the usual roots. An item is dropped if this is false, null or
    empty."""
    mode: Annotated[Literal["filter_array"], Verbatim()] = "filter_array"
    """The only mode."""

    compiles: ClassVar[bool] = True
    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {
                "id": "large",
                "component": "filter",
                "config": {"items": "{{ input.orders }}", "condition": "item.total >= input.least"},
            }
        ],
        "input": {"orders": [{"total": 250}, {"total": 40}], "least": 100},
        "result": [{"total": 250}],
    }

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        if "items" not in config and not placement.in_loop:
            yield "items", "Outside a loop, a filter needs `items`: the list to filter."
        elif "items" not in config and placement.bulk:
            yield "items", "A filter without `items` tests one record at a time, so it cannot have `bulk`."

    @classmethod
    def leaves_value(cls, config: Mapping[str, Any]) -> bool:
        return "items" not in config

    @classmethod
    def bind(cls, context: StageContext) -> Operation:
        condition = context.trees["condition"]
        if "items" in context.trees:
            return Compute(select(as_array(context.trees["items"], "items"), condition))
        return Gate(apply(condition, struct({"item": path("record", "value"), "index": path("index")})))
