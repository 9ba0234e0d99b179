from typing import Annotated, Any, ClassVar

from airflow_batch.components.base import Component, Compute, DefaultsToCurrent, Expression, Operation, StageContext
from airflow_batch.expressions import apply


class JsonTransform(Component):
    """Computes a value with an expression.

    The output is the expression's value. A long list in `data` is streamed wherever the expression allows.
    """

    data: Annotated[Any, DefaultsToCurrent()] = None
    """The expression's root. By default `record.value` in a loop, else the output of the only `depends_on`, else the
    input."""
    expression: Annotated[str, Expression()] = "@"
    """What to compute from `data`."""

    compiles: ClassVar[bool] = True
    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {
                "id": "bill",
                "component": "json_transform",
                "config": {
                    "data": "{{ input.order }}",
                    "expression": "{customer: upper(name), total: sum(map(&price * quantity, lines))}",
                },
            }
        ],
        "input": {"order": {"name": "c17", "lines": [{"price": 4, "quantity": 2}, {"price": 1.5, "quantity": 1}]}},
        "result": {"customer": "C17", "total": 9.5},
    }

    @classmethod
    def bind(cls, context: StageContext) -> Operation:
        data, expression = context.trees["data"], context.trees.get("expression")
        return Compute(apply(expression, data) if expression else data)
