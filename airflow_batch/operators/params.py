"""A pipeline's `input` as Airflow's trigger form, and what the form sends as the run's input."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import unquote
from zoneinfo import ZoneInfo

from airflow.sdk import Param

from airflow_batch.pipeline import Pipeline
from airflow_batch.xcom import survives_xcom

# What the form understands. The run's first task checks the whole schema.
_FORM_KEYWORDS = ("type", "title", "enum", "examples", "format", "minimum", "maximum", "minLength", "maxLength")
_FORM_EXTRAS = ("description_md", "section", "values_display")
_ANY_TYPE = ["object", "array", "string", "number", "boolean", "null"]
# Airflow accepts a run with a larger integer in its conf, and then cannot start any task of it, nor say why.
_INTEGER_BOUNDS = {"minimum": -(2**63), "maximum": 2**64 - 1}
_TIME_WITHOUT_ZONE = re.compile(r"(\d\d:\d\d)(:\d\d(?:\.\d+)?)?", re.ASCII)
_MAX_REFERENCES = 20
"""How many `$ref`s are followed in a row, since they may form a cycle."""


def form_params(pipeline: Pipeline) -> dict[str, Param]:
    return {field.name: field.param() for field in _fields(pipeline)}


def given_input(pipeline: Pipeline, conf: dict[str, Any]) -> dict[str, Any]:
    """A run's conf, with what the form sends turned into what its user meant."""
    given = dict(conf)
    for field in _fields(pipeline):
        if given.get(field.name) is not None:
            given[field.name] = field.meant(given[field.name])
        elif field.is_optional and "null" not in field.types:  # The form sends null for a field that was left empty.
            given.pop(field.name, None)
    return given


@dataclass(frozen=True)
class _Field:
    name: str
    schema: dict[str, Any]
    """With its `$ref`s resolved, and those of its `items`."""
    is_optional: bool
    """Whether the run can do without a value from the form."""
    timezone: str

    @property
    def types(self) -> list[str]:
        kind = self.schema.get("type", [])
        return [kind] if isinstance(kind, str) else list(kind)

    @property
    def is_off_by_default(self) -> bool:
        """The form shows a boolean as a switch, which has no empty position."""
        return {*self.types} - {"null"} == {"boolean"} and "default" not in self.schema

    def param(self) -> Param:
        # Airflow stores params much as it does XComs. The run still gets what is left out of the form.
        declared = {key: value for key, value in self.schema.items() if survives_xcom(value)}
        schema = {key: declared[key] for key in (*_FORM_KEYWORDS, *_FORM_EXTRAS) if key in declared}
        description, default = declared.get("description"), declared.get("default")
        if "array" in self.types:
            # Without a type for its items, the form edits an array as lines of text.
            schema["items"] = {"type": self.schema["items"].get("type", _ANY_TYPE)}
        if "integer" in self.types and "number" not in self.types:
            schema = _INTEGER_BOUNDS | schema
        if self.schema.get("writeOnly") or schema.get("format") == "password":
            # Whoever may see the DAG sees its params. The run fills in the default itself.
            schema, default = schema | ({"format": "password"} if "string" in self.types else {}), None
        if schema.get("format") == "time":
            # Airflow's own check of a time refuses the zone that JSON Schema demands, so this is a text field.
            del schema["format"]
            hint = f"A time such as 14:30, in {self.timezone} unless it names a zone."
            description = f"{description} {hint}" if description else hint
        if self.is_off_by_default:
            return Param(False, description, **(self._allowing_null(schema) if self.is_optional else schema))
        if not self.is_optional:
            return Param(description=description, **schema)
        return Param(default, description, **(self._allowing_null(schema) if default is None else schema))

    def meant(self, value: Any) -> Any:
        if isinstance(value, list) and "array" in self.types and self.schema["items"].get("type") == "string":
            value = list(value)
            while value[-1:] == [""]:  # The form has a line for each item, and Enter after the last one adds another.
                value.pop()
        is_time = isinstance(value, str) and self.schema.get("format") == "time"
        if is_time and (time := _TIME_WITHOUT_ZONE.fullmatch(value.strip())):
            offset = datetime.now(ZoneInfo(self.timezone)).isoformat()[-6:].replace("+00:00", "Z")
            return f"{time[1]}{time[2] or ':00'}{offset}"
        return value

    def _allowing_null(self, schema: dict[str, Any]) -> dict[str, Any]:
        """A typed param is required unless it allows null."""
        schema = dict(schema)
        if "type" in schema:
            schema["type"] = list(dict.fromkeys([*self.types, "null"]))
        if "enum" in schema:
            schema["enum"] = [*(choice for choice in schema["enum"] if choice is not None), None]
            labels = schema.get("values_display")
            schema["values_display"] = {"null": "(none)", **(labels if isinstance(labels, dict) else {})}
        return schema


def _fields(pipeline: Pipeline) -> Iterator[_Field]:
    root = pipeline.spec.input or {}
    for name, declared in root.get("properties", {}).items():
        schema = _resolved(declared, root)
        schema["items"] = _resolved(schema.get("items"), root)
        is_optional = "default" in schema or name not in root.get("required", ())
        yield _Field(name, schema, is_optional, pipeline.spec.timezone)


def _resolved(declared: Any, root: dict[str, Any]) -> dict[str, Any]:
    """A schema with the keywords of the one that it stands for, as the form follows no references."""
    schema = dict(declared) if isinstance(declared, dict) else {}
    for _ in range(_MAX_REFERENCES):
        if "$ref" in schema:
            inner = _pointed_at(schema.pop("$ref"), root)
        elif len(parts := schema.pop("allOf", ())) == 1:
            inner = parts[0]
        else:
            break
        schema = (inner if isinstance(inner, dict) else {}) | schema
    return schema


def _pointed_at(reference: str, root: dict[str, Any]) -> Any:
    target: Any = root if reference.startswith("#/") else None
    for step in unquote(reference).split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target
