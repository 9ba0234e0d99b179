"""Finds the values of a run's input that its schema declares secret, by `writeOnly` or the format `password`."""

import re
from collections.abc import Iterator
from functools import reduce
from operator import getitem
from typing import Any
from urllib.parse import unquote

from airflow_batch.schemas import Location
from airflow_batch.values import encode

_BRANCHES = ("allOf", "anyOf", "oneOf", "then", "else")
_MARK = re.compile(rb'"writeOnly":true|"format":"password"')


def declares_secrets(schema: Any) -> bool:
    return _MARK.search(encode(schema)) is not None


def secret_places(schema: dict[str, Any] | None, value: Any) -> list[Location]:
    """Where the secrets are. A value that any branch of the schema calls secret is one."""
    return list(_places([schema], schema, value, ())) if schema and declares_secrets(schema) else []


def value_at(value: Any, location: Location) -> Any:
    return reduce(getitem, location, value)


def with_value_at(value: Any, location: Location, member: Any) -> Any:
    """A copy of `value` in which `member` stands at the location."""
    if not location:
        return member
    copy = value.copy()
    copy[location[0]] = with_value_at(value[location[0]], location[1:], member)
    return copy


def _places(schemas: list[Any], root: dict[str, Any], value: Any, at: Location) -> Iterator[Location]:
    parts = _applying(schemas, root)
    if any(part.get("writeOnly") is True or part.get("format") == "password" for part in parts):
        if at or not isinstance(value, dict):
            yield at
        else:
            yield from ((key,) for key in value)
    elif isinstance(value, dict | list) and any(b'"$ref"' in encode(part) or declares_secrets(part) for part in parts):
        for step, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _places([each for part in parts for each in _of_member(part, step)], root, member, (*at, step))


def _applying(schemas: list[Any], root: dict[str, Any]) -> list[dict[str, Any]]:
    """These schemas, and all that they apply to the same value."""
    found: dict[int, dict[str, Any]] = {}
    while schemas:
        if isinstance(schema := schemas.pop(), list):
            schemas += schema
        elif isinstance(schema, dict) and id(schema) not in found:
            found[id(schema)] = schema
            schemas += [schema.get(keyword) for keyword in _BRANCHES]
            schemas += [*schema.get("dependentSchemas", {}).values(), _referred(schema.get("$ref"), root)]
    return list(found.values())


def _referred(reference: str | None, root: dict[str, Any]) -> Any:
    if reference is None:
        return None
    pointer = unquote(reference.partition("#")[2])
    if pointer and not pointer.startswith("/"):
        definitions = root.get("$defs", {}).values()
        return [each for each in definitions if isinstance(each, dict) and each.get("$anchor") == pointer]
    target: Any = root
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target[int(key)] if isinstance(target, list) else target.get(key, {})
    return target


def _of_member(schema: dict[str, Any], step: str | int) -> list[Any]:
    if isinstance(step, int):
        return [schema.get("prefixItems", [])[step : step + 1] or schema.get("items")]
    # Python does not know every pattern that JSON Schema does, so each is taken to match.
    further = [*schema.get("patternProperties", {}).values()]
    return [schema.get("properties", {}).get(step, schema.get("additionalProperties")), *further]
