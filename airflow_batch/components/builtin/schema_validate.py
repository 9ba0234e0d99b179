from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from airflow_batch.components.base import (
    Call,
    Component,
    DefaultsToCurrent,
    Operation,
    Placement,
    StageContext,
    Verbatim,
)
from airflow_batch.errors import BatchError
from airflow_batch.schemas import Schema, SchemaError, describe, json_path


class ValidationError(BatchError):
    """Data does not match its schema."""


class SchemaValidate(Component):
    """Checks data against a JSON Schema.

    The output is `data`, unchanged. Data that does not match is a `ValidationError` that names each wrong field, and
    in a loop it fails that record alone. `format` is checked too. A list of any length is checked as a stream if the
    schema has only `type` and `items`.
    """

    data: Annotated[Any, DefaultsToCurrent()] = None
    """What to check."""
    json_schema: Annotated[dict[str, Any], Verbatim()] = Field(alias="schema")
    """A JSON Schema, of draft 2020-12 unless its `$schema` names another. A `$ref` must point within it."""

    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {
                "id": "each",
                "component": "foreach",
                "config": {"items": "{{ input.orders }}", "loop_stages": ["check"], "max_failed_records": 10},
            },
            {
                "id": "check",
                "component": "schema_validate",
                "config": {"schema": {"required": ["id"], "properties": {"quantity": {"type": "integer"}}}},
            },
            {
                "id": "reasons",
                "component": "json_transform",
                "config": {"data": "{{ stages.each.failures[*].message }}"},
            },
        ],
        "input": {"orders": [{"id": "A", "quantity": 2}, {"quantity": "two"}]},
        "result": ['id: is required; quantity: "two" is not of type "integer"'],
    }

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        try:
            Schema(config["schema"])
        except SchemaError as error:
            yield "schema", f"At {json_path(error.location)}: {error}" if error.location else str(error)

    @classmethod
    def leaves_value(cls, config: Mapping[str, Any]) -> bool:
        return "data" not in config

    @classmethod
    def bind(cls, context: StageContext) -> Operation:
        schema = Schema(context.config["schema"])

        def check(data: Any) -> Any:
            if schema.accepts(data):
                return data
            raise ValidationError("; ".join(describe(schema.violations(data))))

        return Call(check, context.trees["data"])
