"""A pipeline's `input` as Airflow's trigger form, and what the form sends as the run's input."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote
from zoneinfo import ZoneInfo

from airflow.sdk import Context, Param

from airflow_batch.pipeline import Pipeline
from airflow_batch.values import decode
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


def run_input(pipeline: Pipeline, context: Context) -> dict[str, Any]:
    """The input that a task's run was given. It is the same in each task, for as long as the conf is."""
    return given_input(pipeline, context["dag_run"].conf or {}, context["dag_run"].run_after)


def given_input(pipeline: Pipeline, conf: dict[str, Any], when: datetime | None = None) -> dict[str, Any]:
    """A run's conf, with what the form sends turned into what its user meant. `when` is the run's time."""
    given = dict(conf)
    for field in _fields(pipeline):
        if given.get(field.name) is not None:
            given[field.name] = field.meant(given[field.name], when or datetime.now(UTC))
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

    @property
    def is_secret(self) -> bool:
        return bool(self.schema.get("writeOnly")) or self.schema.get("format") == "password"

    @property
    def is_typed_as_json(self) -> bool:
        """The form hides only text, so a secret number, list or object is typed as its JSON."""
        return self.is_secret and bool(self.types) and not {"string", "boolean"} & {*self.types}

    def param(self) -> Param:
        # Airflow stores params much as it does XComs. The run still gets what is left out of the form.
        declared = {key: value for key, value in self.schema.items() if survives_xcom(value)}
        schema = {key: declared[key] for key in (*_FORM_KEYWORDS, *_FORM_EXTRAS) if key in declared}
        description, default = declared.get("description"), declared.get("default")
        if "array" in self.types or (not self.types and isinstance(default, list)):
            # Without a type for its items, the form edits an array as lines of text.
            schema["items"] = {"type": self.schema["items"].get("type", _ANY_TYPE)}
        if "integer" in self.types and "number" not in self.types:
            schema = _INTEGER_BOUNDS | schema
        if self.is_secret:  # Whoever may see the DAG sees its params. The run fills in the default itself.
            schema, default = self._hidden(schema), None
        if schema.get("format") == "time":
            # Airflow's own check of a time refuses the zone that JSON Schema demands, so this is a text field.
            del schema["format"]
            hint = f"A time such as 14:30, in {self.timezone} unless it names a zone."
            description = f"{description} {hint}" if description else hint
        if self.is_off_by_default:
            return Param(False, description, **(self._allowing_null(schema) if self.is_optional else schema))
        if not self.is_optional:
            return Param(description=description, **schema)
        return Param(default, description, **self._allowing_null(schema))

    def meant(self, value: Any, when: datetime) -> Any:
        if isinstance(value, str) and self.is_typed_as_json:
            with suppress(ValueError):  # The check of the input then says what is wrong, without showing the text.
                return decode(value.encode())
        if isinstance(value, list) and "array" in self.types and self.schema["items"].get("type") == "string":
            value = list(value)
            while value[-1:] == [""]:  # The form has a line for each item, and Enter after the last one adds another.
                value.pop()
        is_time = isinstance(value, str) and self.schema.get("format") == "time"
        if is_time and (time := _TIME_WITHOUT_ZONE.fullmatch(value.strip())):
            offset = when.astimezone(ZoneInfo(self.timezone)).isoformat()[-6:].replace("+00:00", "Z")
            return f"{time[1]}{time[2] or ':00'}{offset}"
        return value

    def _hidden(self, schema: dict[str, Any]) -> dict[str, Any]:
        """The schema of a field whose text is typed unseen. Airflow still takes a value of the declared type."""
        if self.types[:1] == ["boolean"]:
            return schema
        schema = {key: value for key, value in schema.items() if key != "enum"} | {"format": "password"}
        if {*self.types} - {"null"} == {"string"}:
            return schema
        # The form shows an editor of JSON for several types, unless there are `examples`. Then it goes by the first.
        return schema | {"type": list(dict.fromkeys(["string", *(self.types or _ANY_TYPE)])), "examples": []}

    def _allowing_null(self, schema: dict[str, Any]) -> dict[str, Any]:
        """A typed param is required unless it allows null."""
        schema = dict(schema)
        if kind := schema.get("type"):
            schema["type"] = list(dict.fromkeys([*([kind] if isinstance(kind, str) else kind), "null"]))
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
