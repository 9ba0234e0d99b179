"""The `join` component."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from airflow_batch.columns import Column
from airflow_batch.components.base import (
    Component,
    Compute,
    Expression,
    Items,
    Operation,
    Placement,
    StageContext,
    Verbatim,
)
from airflow_batch.components.whole_lists import by_typed_keys, list_of
from airflow_batch.expressions.tree import as_array, invoke
from airflow_batch.services.spilling.items import ItemKey, columns_of, is_large, item_key
from airflow_batch.services.spilling.joining import How, Joiner


class Join(Component):
    """Adds to each item of one list its match in another. Both may be of any length.

    The output is in the order of `left`. A null key matches nothing. Keys that are text on one side and numbers on the
    other are an error, and so are two matches for one item, unless `many` is true.
    """

    left: Items
    """The items to which matches are added."""
    right: Items
    """The items among which matches are sought."""
    on: Annotated[str, Expression()] = ""
    """The key of both sides: an expression whose root is the item, such as `id` or `[shop, sku]`."""
    left_on: Annotated[str, Expression()] = ""
    """The key of the left side, where the two differ."""
    right_on: Annotated[str, Expression()] = ""
    """The key of the right side."""
    name: Annotated[str, Verbatim()] = Field(default="", alias="as")
    """The key under which the left item gets its match, in place of any value that it had there."""
    how: Annotated[How, Verbatim()] = "left"
    """What becomes of a left item without a match. `"left"` keeps it with null, and `"inner"` drops it. `"anti"` gives
    only those items, unchanged."""
    many: Annotated[bool, Verbatim()] = False
    """Whether each item gets the list of all its matches, in the order of `right`. No match is then an empty list."""

    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {
                "id": "placed",
                "component": "join",
                "config": {
                    "left": "{{ input.orders }}",
                    "right": "{{ input.shops }}",
                    "left_on": "shop_id",
                    "right_on": "id",
                    "as": "shop",
                },
            }
        ],
        "input": {"orders": [{"shop_id": 7}, {"shop_id": 8}], "shops": [{"id": 7, "city": "Lyon"}]},
        "result": [{"shop_id": 7, "shop": {"id": 7, "city": "Lyon"}}, {"shop_id": 8, "shop": None}],
    }

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        sides = [name for name in ("left_on", "right_on") if name in config]
        if "on" in config and sides:
            yield sides[0], "`on` is the key of both sides already. Give either that, or `left_on` and `right_on`."
        elif "on" not in config and len(sides) < 2:
            yield (sides or ["on"])[0], "A join needs `on`, or both `left_on` and `right_on`."
        if config.get("how") == "anti":
            for name in (name for name in ("as", "many") if config.get(name)):
                yield name, f"An anti join gives the left items that have no match, so it takes no `{name}`."
        elif not config.get("as"):
            yield "as", "A join needs `as`: the key under which each left item gets its match."

    @classmethod
    def bind(cls, context: StageContext) -> Operation:
        config, trees = context.config, context.trees
        joiner = Joiner(cls.written(config, "how"), cls.written(config, "many"), config.get("as", ""))
        keys = [
            item_key(f"on, in the {side} side", trees["on"])
            if "on" in trees
            else item_key(f"{side}_on", trees[f"{side}_on"])
            for side in ("left", "right")
        ]

        def run(left: Any, right: Any, left_key: ItemKey, right_key: ItemKey) -> Any:
            if (columns := columns_of(left)) is not None and joiner.how != "anti":
                columns = {**columns, joiner.name: Column()}  # A sink works out the matches' type from their values.
            sides = left, left_key, right, right_key
            # JSON Lines are best joined to a short list in memory.
            if left and right and (is_large(left, as_columns=True) or is_large(right)):
                from airflow_batch.services.spilling import typed

                if (output := by_typed_keys(typed.join(joiner, *sides), context, columns, left, right)) is not None:
                    return output
            return list_of(joiner.lines(*sides), context, columns, left, right)

        return Compute(invoke(run, as_array(trees["left"], "left"), as_array(trees["right"], "right"), *keys))
