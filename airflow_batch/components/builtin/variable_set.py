from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from airflow_batch.components.base import Assign, Component, StageContext, Verbatim
from airflow_batch.expressions.growth import limited_if_repeating


class VariableSet(Component):
    """Sets one of its loop's `variables`, for the rest of this record and for those after it.

    It leaves `record.value` alone. The change is discarded if the record fails. The loop must be sequential.
    """

    name: Annotated[str, Verbatim()]
    """One of the loop's `variables`."""
    value: Any
    """Its new value."""

    allowed: ClassVar[Literal["anywhere", "in_loops", "outside_loops"]] = "in_loops"
    takes_bulk: ClassVar[bool] = False
    variable_field: ClassVar[str | None] = "name"
    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {
                "id": "each",
                "component": "foreach",
                "config": {"items": [20, -5, 30], "loop_stages": ["add", "show"], "variables": {"balance": 100}},
            },
            {
                "id": "add",
                "component": "variable_set",
                "config": {"name": "balance", "value": "{{context.balance + context.item}}"},
            },
            {"id": "show", "component": "json_transform", "config": {"data": "{{context.balance}}"}},
        ],
        "result": [120, 115, 145],
    }

    @classmethod
    def leaves_value(cls, config: Mapping[str, Any]) -> bool:
        return True

    @classmethod
    def bind(cls, context: StageContext) -> Assign:
        name = context.config["name"]
        return Assign(name, limited_if_repeating(context.trees["value"], ("context", name)))
