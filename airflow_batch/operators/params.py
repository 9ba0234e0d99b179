"""A pipeline's `input` as Airflow's trigger form, and what the form sends as the run's input."""

from typing import Any

from airflow.sdk import Param

from airflow_batch.pipeline import Pipeline
from airflow_batch.xcom import survives_xcom

# What the form understands. The run's first task checks the whole schema, and its `$ref`s would not resolve here.
_FORM_KEYWORDS = ("type", "title", "enum", "examples", "format", "minimum", "maximum", "minLength", "maxLength")
_FORM_EXTRAS = ("description_md", "section", "values_display")
_ANY_TYPE = ["object", "array", "string", "number", "boolean", "null"]


def form_params(pipeline: Pipeline) -> dict[str, Param]:
    return {name: _param(declared, _is_optional(pipeline, name)) for name, declared in _inputs(pipeline).items()}


def given_input(pipeline: Pipeline, conf: dict[str, Any]) -> dict[str, Any]:
    """The form sends null for a field that was left empty, where the pipeline expects no key."""
    left_empty = {
        name
        for name, declared in _inputs(pipeline).items()
        if _is_optional(pipeline, name) and "null" not in _types(declared)
    }
    return {key: value for key, value in conf.items() if value is not None or key not in left_empty}


def _inputs(pipeline: Pipeline) -> dict[str, dict[str, Any]]:
    properties = (pipeline.spec.input or {}).get("properties", {})
    return {name: declared if isinstance(declared, dict) else {} for name, declared in properties.items()}


def _is_optional(pipeline: Pipeline, name: str) -> bool:
    """Whether the run can do without a value from the form."""
    return "default" in _inputs(pipeline)[name] or name not in (pipeline.spec.input or {}).get("required", ())


def _types(declared: dict[str, Any]) -> list[str]:
    kind = declared.get("type", [])
    return [kind] if isinstance(kind, str) else list(kind)


def _param(declared: dict[str, Any], is_optional: bool) -> Param:
    # Airflow stores params much as it does XComs. The run still gets what is left out of the form.
    declared = {key: value for key, value in declared.items() if survives_xcom(value)}
    schema = {key: declared[key] for key in (*_FORM_KEYWORDS, *_FORM_EXTRAS) if key in declared}
    if "array" in _types(declared):
        # Without a type for its items, the form edits an array as lines of text.
        items = declared["items"] if isinstance(declared.get("items"), dict) else {}
        schema["items"] = {"type": items.get("type", _ANY_TYPE)}
    description = declared.get("description")
    if not is_optional:
        return Param(description=description, **schema)
    default = declared.get("default")
    if default is None:  # A typed param is required unless it allows null.
        if "type" in schema:
            schema["type"] = list(dict.fromkeys([*_types(declared), "null"]))
        if "enum" in schema and None not in schema["enum"]:
            schema["enum"] = [*schema["enum"], None]
    return Param(default, description, **schema)
