"""A run's input: what a pipeline declares, and what it is given."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from difflib import get_close_matches
from itertools import chain
from pathlib import Path
from typing import Any

from airflow_batch.errors import did_you_mean
from airflow_batch.pipeline.json_text import parse_json, read_text
from airflow_batch.pipeline.model import Pipeline
from airflow_batch.pipeline.problems import CannotContinueError, InvalidInputError, Problems
from airflow_batch.pipeline.secret_places import declares_secrets, secret_places, value_at
from airflow_batch.pipeline.spec import PipelineSpec
from airflow_batch.schemas import Location, Schema, SchemaError, Violation, describe
from airflow_batch.values import kind_of, preview

MAX_INPUT_MB = 256
_OPENERS = ("additionalProperties", "unevaluatedProperties", "patternProperties", "$ref")
_BRANCHES = ("allOf", "anyOf", "oneOf", "then", "else")
_KEYWORDS = {
    *_OPENERS,
    *_BRANCHES,
    *("if", "not", "properties", "propertyNames", "minProperties", "maxProperties", "required", "default"),
    *("$defs", "definitions", "dependencies", "dependentRequired", "dependentSchemas"),
}
_OTHER_KEYWORDS = {"type", "enum", "const", "title", "description", "examples", "deprecated", "readOnly", "writeOnly"}


def read_json(path: str | Path, schema: dict[str, Any] | None = None) -> Any:
    """The value in a JSON file, or on standard input for "-"."""
    piped = str(path) == "-"
    problems = Problems("standard input" if piped else str(path))
    with suppress(CannotContinueError):
        value = parse_json(read_text(sys.stdin.buffer if piped else Path(path), MAX_INPUT_MB, problems), problems)
    if problems.found:
        raise _unreadable(problems, schema)
    return value


def _unreadable(problems: Problems, schema: dict[str, Any] | None) -> InvalidInputError:
    """A suggestion may quote the text around the mistake, which must not be if that can hold a secret."""
    found = [replace(each, suggestion="") for each in problems.found] if declares_secrets(schema) else problems.found
    return InvalidInputError("\n".join(map(str, found)))


def resolve_input(pipeline: Pipeline, given: Any) -> dict[str, Any]:
    """The input with its defaults, if it is what the pipeline declares."""
    if not isinstance(given, dict):
        raise InvalidInputError(
            f'The input must be an object, such as {{"items": [...]}}, but is of type {kind_of(given)}.'
        )
    if (schema := pipeline.spec.input) is None:
        return given
    declared = declared_inputs(schema)
    unknown = {} if declared is None else {key: None for key in given if key not in declared}
    resolved: dict[str, Any] = with_defaults(schema, {key: given[key] for key in given if key not in unknown}, schema)
    strays: Iterator[Violation] = (
        ((key,), f"is not a declared input. {did_you_mean(key, declared or ())}".rstrip()) for key in unknown
    )
    if found := describe(chain(strays, _violations(schema, resolved))):
        raise InvalidInputError("\n  ".join([f"The input does not suit {pipeline.path}:", *found]))
    return resolved


def _violations(schema: dict[str, Any], value: dict[str, Any]) -> Iterator[Violation]:
    """A message quotes the value at fault, unless that is a secret, lies within one or holds one."""
    secrets = secret_places(schema, value)
    for at, message in Schema(schema).violations(value):
        if message not in ("is required", "is not allowed") and any(at[: len(s)] == s[: len(at)] for s in secrets):
            shown = preview(value_at(value, at), 60)
            message = message.replace(shown, "***") if shown in message else "does not match its schema"
        yield at, message


def parse_setting(pipeline: Pipeline, setting: str) -> tuple[str, Any]:
    """The key and value of KEY=VALUE. The value is JSON if the input's schema takes it as such, and otherwise text."""
    key, equals, text = setting.partition("=")
    if not (key and equals):
        raise InvalidInputError(f"A setting is written KEY=VALUE, but this is {setting!r}.")
    schema, problems = pipeline.spec.input or {}, Problems(f"--set {key}")
    declared = properties_of(schema).get(key, {}).get("type")
    if declared == "string":
        return key, text
    with suppress(CannotContinueError):
        value = parse_json(text.lower() if declared == "boolean" else text, problems)
    if problems.found:
        if declared in ("array", "object"):
            raise _unreadable(problems, schema)
        return key, text

    def suits(candidate: Any) -> bool:
        return not any(at[:1] == (key,) for at, _ in Schema(schema).violations({key: candidate}))

    return key, text if not suits(value) and suits(text) else value


def declared_inputs(schema: dict[str, Any] | None) -> list[str] | None:
    """The keys that an input may have, or None if the schema allows others."""
    if schema is None or "properties" not in schema:
        return None
    parts = list(_parts(schema))
    if any(part.get(keyword, False) is not False for part in parts for keyword in _OPENERS):
        return None
    return [key for part in parts for key in (*part.get("properties", ()), *part.get("required", ()))]


def check_schemas(spec: PipelineSpec, problems: Problems) -> bool:
    """Checks `input` and `output`, and returns whether the first is sound."""
    _check_schema("output", spec.output, problems)
    if spec.input is None or not _check_schema("input", spec.input, problems):
        return False
    if spec.input.get("type", "object") != "object":
        problems.add(("input", "type"), "A run's input is always an object.", "Declare its keys under `properties`.")
    _check_keywords(spec.input, problems)
    for key in spec.input.get("required", ()) if spec.schedule is not None else ():
        if "default" not in properties_of(spec.input).get(key, {}):
            message = f"A scheduled run has nobody to ask for the required input {key!r}."
            problems.add(("input", "properties", key), message, "Give it a default.")
    return True


def _check_keywords(schema: dict[str, Any], problems: Problems) -> None:
    """JSON Schema ignores keywords that it does not know, so these mistakes would silently drop checks and defaults."""
    for key, value in schema.items():
        if key not in _KEYWORDS and (guesses := get_close_matches(key.lower(), ("properties", "required"), cutoff=0.8)):
            problems.unknown(("input", key), "keyword", key, guesses)
        elif key not in _KEYWORDS and isinstance(value, dict) and value.keys() & {"type", "default"}:
            problems.add(("input", key), f"{key!r} declares nothing here.", 'Put it under "properties".')
        elif "properties" not in schema and key not in _KEYWORDS | _OTHER_KEYWORDS and not key.startswith(("$", "x-")):
            suggestion = f'The input is a JSON Schema: write {{"properties": {{"{key}": {{"default": ...}}}}}}.'
            problems.add(("input", key), f"{key!r} declares nothing here.", suggestion)
    for name, member in properties_of(schema).items():
        for key in get_close_matches("default", member, cutoff=0.8) if "default" not in member else ():
            problems.unknown(("input", "properties", name, key), "keyword", key, ["default"])


def _check_schema(key: str, schema: dict[str, Any] | None, problems: Problems) -> bool:
    if schema is None:
        return False
    try:
        checker = Schema(schema)
    except SchemaError as error:
        problems.add((key, *error.location), str(error))
        return False
    for at, names, default in _defaults(schema, (key,), ()):
        for location, message in checker.violations(with_defaults(schema, _nested(default, names), schema)):
            if location[: len(names)] == names:
                [sentence] = describe([(location[len(names) :], message)])
                problems.add((*at, "default"), f"The default does not match its schema: {sentence}.")
    return True


def check_secret_defaults(spec: PipelineSpec, problems: Problems) -> None:
    """Whoever may see a DAG may read its file. The `input` must be a sound schema."""
    for at, names, default in _defaults(spec.input or {}, ("input",), ()):
        example = _nested(default, names)
        if any(value_at(example, place) not in (None, "", [], {}) for place in secret_places(spec.input, example)):
            message = "A secret cannot have a default, as Airflow shows this file to all who may see the DAG."
            suggestion = f"Keep it in a Variable, and write not_null(input.{'.'.join(map(str, names))}, var.api_key)."
            problems.add((*at, "default"), message, suggestion)


def _nested(value: Any, names: Location) -> Any:
    """An input that has only this value, under these keys."""
    for name in reversed(names):
        value = {name: value}
    return value


def _defaults(schema: dict[str, Any], at: Location, names: Location) -> Iterator[tuple[Location, Location, Any]]:
    """Each default: where it is declared, the keys under which it goes, and its value."""
    for name, member in properties_of(schema).items():
        place = (*at, "properties", name), (*names, name)
        if "default" in member:
            yield *place, member["default"]
        yield from _defaults(member, *place)


def with_defaults(schema: dict[str, Any], value: Any, root: dict[str, Any]) -> Any:
    if not isinstance(value, dict):
        return value
    filled = dict(value)
    for name, member in properties_of(schema, root).items():
        if name in value or "default" in member:
            filled[name] = with_defaults(member, value[name] if name in value else deepcopy(member["default"]), root)
    return filled


def properties_of(schema: dict[str, Any], root: dict[str, Any] | None = None) -> dict[str, dict[str, Any]]:
    members = {name: member for name, member in schema.get("properties", {}).items() if isinstance(member, dict)}
    return {name: _inherited(member, root or schema) | member for name, member in members.items()}


def _inherited(member: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """The type and default that a property takes from the definition that it refers to."""
    if not (match := re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", member.get("$ref", ""))):
        return {}
    target = root.get(match[1], {}).get(match[2])
    return {key: target[key] for key in ("type", "default") if isinstance(target, dict) and key in target}


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    """A schema and those that it applies to the same value."""
    if isinstance(schema, list):
        for member in schema:
            yield from _parts(member)
    elif isinstance(schema, dict):
        yield schema
        yield from _parts([schema.get(keyword) for keyword in _BRANCHES])
