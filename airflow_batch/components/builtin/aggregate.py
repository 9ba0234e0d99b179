"""The `aggregate` component."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar

from airflow_batch.components.base import Component, Compute, Expression, Items, Operation, Placement, StageContext
from airflow_batch.components.whole_lists import by_typed_keys, list_of
from airflow_batch.expressions import MissingPathError, check_columns, references, require_key
from airflow_batch.expressions.aggregation import Aggregation, TooManyGroupsError, parse_metric
from airflow_batch.expressions.mistakes import is_bare_item
from airflow_batch.expressions.tree import ROOT, Tree, as_array, invoke, unquote
from airflow_batch.lists.stored import StoredList
from airflow_batch.services.spilling import grouping
from airflow_batch.services.spilling.items import ItemKey, Narrowed, columns_of, is_large
from airflow_batch.services.spilling.scratch import spill_memory

_FEW_GROUPS = 30_000
"""Up to so many groups of JSON Lines, Python is as fast as DuckDB."""


class Aggregate(Component):
    """Counts and sums a list of any length by group.

    The output has one object for each group, in order of first appearance, with its keys and its metrics. Without
    `group_by`, it is the one object for the whole list. Groups that do not fit in memory spill to the disk.
    """

    items: Items
    """The list to sum up."""
    group_by: Annotated[dict[str, str], Expression()] = {}  # noqa: RUF012
    """Each key's name, and an expression whose root is the item. Items with equal keys, null too, form a group."""
    metrics: Annotated[dict[str, str], Expression(parse=parse_metric)] = {}  # noqa: RUF012
    """Each metric's name, and `count()`, or `sum`, `avg`, `min`, `max`, `count` or `count_distinct` of an expression
    whose root is the item. Nulls are left out. Of no values, a sum or a count is 0 and the others are null."""

    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {
                "id": "by-shop",
                "component": "aggregate",
                "config": {
                    "items": "{{ input.sales }}",
                    "group_by": {"shop": "shop"},
                    "metrics": {"sales": "count()", "revenue": "sum(price * quantity)"},
                },
            }
        ],
        "input": {
            "sales": [
                {"shop": "north", "price": 5, "quantity": 2},
                {"shop": "south", "price": 3, "quantity": 1},
                {"shop": "north", "price": 4, "quantity": 1},
            ]
        },
        "result": [{"shop": "north", "sales": 2, "revenue": 14}, {"shop": "south", "sales": 1, "revenue": 3}],
    }

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        keys, metrics = config.get("group_by"), config.get("metrics")
        if not keys and not metrics:
            yield "metrics", 'An aggregate needs `metrics`, such as {"n": "count()"}, or `group_by`.'
        if isinstance(keys, dict) and isinstance(metrics, dict):
            for name in (name for name in metrics if name in keys):
                yield "metrics", f"{name!r} names both a key of `group_by` and a metric."

    @classmethod
    def bind(cls, context: StageContext) -> Operation:
        keys, metrics = _expressions(context, "group_by"), _expressions(context, "metrics")
        aggregation = Aggregation(keys, metrics)
        trees = [*keys.values(), *metrics.values()]
        with_bare_item = [tree for tree in trees if any(map(is_bare_item, tree.walk()))]
        paths = (path for tree in with_bare_item for path in references(tree, ROOT))
        within_item = next((path for path in paths if len(path) > 1 and path[0] == "item"), None)

        def in_memory(items: Any, *scope_values: Any, most: float = math.inf) -> Any:
            blocks = aggregation.rows(items, *scope_values, room=spill_memory(), most=most)
            if not keys:
                return next(blocks)[0]
            output = context.new_list()
            for block in blocks:
                output.extend(block)
            return output.finish()

        def in_columns(items: Any, operands: list[ItemKey]) -> Any:
            from airflow_batch.services.spilling import typed

            functions = [
                (function, None if column is None else operands[len(keys) + column])
                for _, function, column in aggregation.metrics
            ]
            rows = by_typed_keys(
                typed.aggregate(items, [*keys, *metrics], operands[: len(keys)], functions), context, None
            )
            return rows if keys or rows is None else next(iter(rows))

        def aggregate(items: Any, *scope_values: Any) -> Any:
            if within_item:
                _check_has_item(items, within_item)
            for tree in trees:
                check_columns(tree, columns_of(items))
            for name, key in keys.items():
                require_key(items, key, f"group_by.{name}")
            if isinstance(items, StoredList) and is_large(items):
                if not items.has_batches:
                    with suppress(TooManyGroupsError):
                        return in_memory(items, *scope_values, most=_FEW_GROUPS)
                operands = [ItemKey.of("", *each) for each in aggregation.expressions(*scope_values)]
                if (rows := in_columns(items, operands)) is not None:
                    return rows
                items = Narrowed(items, operands)
            with suppress(TooManyGroupsError):
                return in_memory(items, *scope_values)
            rows = list_of(grouping.aggregate(aggregation, items, *scope_values), context)
            return rows if keys else next(iter(rows))

        return Compute(invoke(aggregate, as_array(context.trees["items"], "items"), *aggregation.scope_values))


def _check_has_item(items: Any, path: tuple[str, ...]) -> None:
    """A filter says item.price, and the same habit here would sum up nothing but nulls."""
    if items and not any(type(each) is dict and "item" in each for each in items):
        raise MissingPathError(
            f"No item has a field 'item'. An aggregate's root is the item itself, so write {'.'.join(path[1:])}; "
            f"or @.{'.'.join(path)} if that field is optional."
        )


def _expressions(context: StageContext, field: str) -> dict[str, Tree]:
    quoted = context.trees[field].members if field in context.trees else {}
    return {name: unquote(tree) for name, tree in quoted.items()}
