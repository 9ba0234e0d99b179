"""One JSON Schema for a whole pipeline file, for editors."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from airflow_batch.components.base import Expression, Verbatim
from airflow_batch.components.registry import component_names, find_component
from airflow_batch.pipeline.configs import mark_of
from airflow_batch.pipeline.descriptions import descriptions
from airflow_batch.pipeline.shapes import fields_of
from airflow_batch.pipeline.spec import PipelineSpec

_TEMPLATE = {"type": "string", "pattern": r"\{\{"}
_ANNOTATIONS = ("description", "default")


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> dict[str, Any]:
        generated = super().model_schema(schema)
        for key, text in descriptions(schema["cls"]).items():
            if key in generated.get("properties", ()):
                generated["properties"][key]["description"] = text
        return generated


def config_models() -> dict[str, type[BaseModel]]:
    """The model of each kind of stage, by name."""
    return {name: model for name in component_names() if (model := find_component(name))}


def model_schema(model: type[BaseModel]) -> dict[str, Any]:
    """A model's schema as it is written, with nested models in place."""
    schema = model.model_json_schema(schema_generator=_Generator)
    inlined: dict[str, Any] = _inline(schema, schema.pop("$defs", {}))
    return inlined


def pipeline_schema() -> dict[str, Any]:
    schema = model_schema(PipelineSpec)
    stage = schema["properties"]["stages"]["items"]
    models = config_models()
    spellings = {name: sorted({name, name.replace("_", "-")}) for name in models}
    stage["properties"]["component"] |= {"enum": [spelling for both in spellings.values() for spelling in both]}
    stage["allOf"] = []
    for name, model in models.items():
        config = _config_schema(model)
        stage["allOf"].append(
            {
                "if": {"properties": {"component": {"enum": spellings[name]}}, "required": ["component"]},
                "then": {"properties": {"config": config}, "required": ["config"] if "required" in config else []},
            }
        )
    # Draft 7 is the newest that all the common editors understand.
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema, "title": "airflow-batch pipeline"}


def _config_schema(model: type[BaseModel]) -> dict[str, Any]:
    schema = model_schema(model)
    for key, field in fields_of(model).items():
        if not isinstance(mark_of(field), Verbatim | Expression):
            schema["properties"][key] = _or_template(schema["properties"][key])
    return schema


def _or_template(schema: Any) -> Any:
    """The schema with a template allowed for the value, and for each value within it."""
    if not isinstance(schema, dict):
        return schema
    notes = {key: schema[key] for key in _ANNOTATIONS if key in schema}
    rules = {key: value for key, value in schema.items() if key not in notes}
    if rules in ({}, {"type": "string"}):
        return schema
    return {**notes, "anyOf": [*map(_with_templates_within, rules.get("anyOf", [rules])), _TEMPLATE]}


def _with_templates_within(schema: dict[str, Any]) -> dict[str, Any]:
    inner: dict[str, Any] = {
        key: _or_template(schema[key]) for key in ("items", "additionalProperties") if key in schema
    }
    if "properties" in schema:
        inner["properties"] = {key: _or_template(member) for key, member in schema["properties"].items()}
    return schema | inner


def _inline(schema: Any, definitions: dict[str, Any], within: tuple[str, ...] = ()) -> Any:
    if isinstance(schema, list):
        return [_inline(member, definitions, within) for member in schema]
    if not isinstance(schema, dict):
        return schema
    inlined = {key: _inline(member, definitions, within) for key, member in schema.items() if key != "$ref"}
    name = schema.get("$ref", "").rpartition("/")[2]
    return (
        _inline(definitions[name], definitions, (*within, name)) | inlined if name and name not in within else inlined
    )
