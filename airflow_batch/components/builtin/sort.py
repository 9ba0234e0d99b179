"""The `sort` component."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from airflow_batch.components.base import Component, Compute, Expression, Items, Operation, StageContext
from airflow_batch.components.whole_lists import by_typed_keys, list_of
from airflow_batch.expressions.tree import as_array, invoke, unquote
from airflow_batch.services.spilling.items import ItemKey, columns_of, is_large, item_key
from airflow_batch.services.spilling.sorting import sort


def _term(term: Any) -> Any:
    if not (
        isinstance(term, str) or (isinstance(term, dict) and list(map(type, term.values())) == [str] and "desc" in term)
    ):
        raise ValueError('must be an expression, or {"desc": EXPRESSION}')
    return term


class Sort(Component):
    """Sorts a list of any length.

    The output is the items, exactly as they came. The sort is stable, and nulls come last in either direction.
    """

    items: Items
    """The list to sort."""
    by: Annotated[list[Annotated[str | dict[Literal["desc"], str], BeforeValidator(_term)]], Expression()] = Field(
        min_length=1
    )
    """Expressions whose root is the item, of which each breaks the ties of those before it. `{"desc": EXPRESSION}`
    puts the greatest first."""

    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {
                "id": "ranked",
                "component": "sort",
                "config": {"items": "{{ input.sales }}", "by": ["shop", {"desc": "total"}]},
            }
        ],
        "input": {
            "sales": [{"shop": "south", "total": 3}, {"shop": "north", "total": 4}, {"shop": "north", "total": 9}]
        },
        "result": [{"shop": "north", "total": 9}, {"shop": "north", "total": 4}, {"shop": "south", "total": 3}],
    }

    @classmethod
    def bind(cls, context: StageContext) -> Operation:
        terms = context.trees["by"].children
        descending = [term.kind == "struct" for term in terms]
        keys = [
            item_key(f"by[{number}]", unquote(term.members["desc"] if descending[number] else term))
            for number, term in enumerate(terms)
        ]

        def run(items: Any, *by: ItemKey) -> Any:
            terms, columns = list(zip(by, descending, strict=True)), columns_of(items)
            if is_large(items):
                from airflow_batch.services.spilling import typed

                if (output := by_typed_keys(typed.sort(items, terms), context, columns, items)) is not None:
                    return output
            return list_of(sort(items, terms), context, columns, items)

        return Compute(invoke(run, as_array(context.trees["items"], "items"), *keys))
