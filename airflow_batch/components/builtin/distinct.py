"""The `distinct` component."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from airflow_batch.components.base import Component, Compute, Expression, Items, Operation, StageContext
from airflow_batch.components.whole_lists import by_typed_keys, list_of
from airflow_batch.expressions.tree import ROOT, as_array, invoke, local, unquote
from airflow_batch.services.spilling.items import ItemKey, columns_of, is_large, item_key
from airflow_batch.services.spilling.sorting import distinct


def _choice(keep: Any) -> Any:
    is_extreme = isinstance(keep, dict) and list(keep) in (["max"], ["min"]) and list(map(type, keep.values())) == [str]
    if not (is_extreme or keep in ("first", "last")):
        raise ValueError('must be "first", "last", {"max": EXPRESSION} or {"min": EXPRESSION}')
    return keep


class Distinct(Component):
    """Keeps one item for each key of a list of any length.

    The output is the kept items in input order, exactly as they came. Items whose key is null are all kept.
    """

    items: Items
    """The list to thin out."""
    key: Annotated[str, Expression()] = "@"
    """An expression whose root is the item, such as `id` or `[shop, sku]`. By default, the whole item."""
    keep: Annotated[
        Literal["first", "last"] | dict[Literal["max", "min"], str], BeforeValidator(_choice), Expression()
    ] = "first"
    """Which item of a key stays: the `"first"`, the `"last"`, or the first with the `{"max": EXPRESSION}` or the
    `{"min": EXPRESSION}`. Any value beats null."""

    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {
                "id": "latest",
                "component": "distinct",
                "config": {"items": "{{ input.prices }}", "key": "sku", "keep": {"max": "day"}},
            }
        ],
        "input": {
            "prices": [
                {"sku": "a", "day": "2026-03-02", "price": 5},
                {"sku": "b", "day": "2026-03-01", "price": 7},
                {"sku": "a", "day": "2026-03-01", "price": 4},
            ]
        },
        "result": [{"sku": "a", "day": "2026-03-02", "price": 5}, {"sku": "b", "day": "2026-03-01", "price": 7}],
    }

    @classmethod
    def bind(cls, context: StageContext) -> Operation:
        keys = [item_key("key", context.trees.get("key", local(ROOT)))]
        if isinstance(keep := cls.written(context.config, "keep"), dict):
            ((keep, rank),) = context.trees["keep"].members.items()
            keys.append(item_key(f"keep.{keep}", unquote(rank)))

        def run(items: Any, key: ItemKey, rank: ItemKey | None = None) -> Any:
            arguments, columns = (items, key, rank, keep in ("last", "max")), columns_of(items)
            if is_large(items):
                from airflow_batch.services.spilling import typed

                if (output := by_typed_keys(typed.distinct(*arguments), context, columns, items)) is not None:
                    return output
            return list_of(distinct(*arguments), context, columns, items)

        return Compute(invoke(run, as_array(context.trees["items"], "items"), *keys))
