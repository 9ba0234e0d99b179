"""Checks an object's keys and types against a model, and words what pydantic finds."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from airflow_batch.errors import did_you_mean
from airflow_batch.pipeline.problems import MAX_PROBLEMS, Problems
from airflow_batch.pipeline.spec import StageSpec
from airflow_batch.pipeline.unbraced import unbraced
from airflow_batch.schemas import Location
from airflow_batch.values import preview

_Model = TypeVar("_Model", bound=BaseModel)
_JSON_WORDS = [
    (r"^(Input|String|List|Dictionary) should", "must"),
    (r"^Value error, | after validation.*| or instance of \w+", ""),
    (r"a valid dictionary", "an object"),
    (r"a valid integer", "a whole number"),
    (r"a valid boolean", "true or false"),
    (r"a valid ", "a "),
    (r"match pattern '\^\[A-Za-z0-9_-\]\+\$'", "hold only letters, digits, _ and -"),
]


@cache
def fields_of(model: type[BaseModel]) -> dict[str, FieldInfo]:
    """A model's fields, by the keys that a pipeline uses."""
    return {field.alias or name: field for name, field in model.model_fields.items()}


def check_shape(
    model: type[BaseModel],
    written: Mapping[str, Any],
    at: Location,
    problems: Problems,
    excused: Callable[[ErrorDetails], bool] = lambda error: False,
) -> set[str]:
    """Reports what is wrong, and returns the invalid keys: those that are wrong, missing or probably misspelt."""
    try:
        model.model_validate(written)
    except ValidationError as failure:
        by_key = defaultdict(list)
        for error in failure.errors(include_url=False)[: MAX_PROBLEMS * 10]:
            by_key[error["loc"][:1]].append(error)
        kept = [errors for errors in by_key.values() if not any(map(excused, errors))]
        errors = [pair for errors in kept for pair in _likeliest(errors, written)]
        return _report(model, errors, at, problems)
    return set()


def salvage(
    model: type[_Model], written: Mapping[str, Any], stand_ins: Mapping[str, Any], at: Location, problems: Problems
) -> tuple[_Model, set[str]]:
    """The model of all that is right in `written`, so that checking can go on, and the invalid keys."""
    try:
        return model.model_validate(written), set()
    except ValidationError:
        invalid = check_shape(model, written, at, problems)
    rest = {key: written[key] for key in fields_of(model) if key in written and key not in invalid}
    try:
        return model.model_validate({**stand_ins, **rest}), invalid
    except ValidationError:
        raise problems.fatal(at, "This has too many mistakes to be checked further.") from None


def _likeliest(errors: list[ErrorDetails], written: Any) -> list[tuple[Location, ErrorDetails]]:
    """A union has errors for each of its members. If the value has the form of one of them, only that one's matter."""
    members: dict[Location, list[tuple[Location, ErrorDetails]]] = defaultdict(list)
    for error in errors:
        location, tags, value = [], [], written
        for position, step in enumerate(error["loc"], 1):
            if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
                location.append(step)
                value = value[step]  # type: ignore[index]
            elif error["type"] == "missing" and position == len(error["loc"]):
                location.append(step)
            else:
                tags.append(step)
        members[tuple(tags) if len(error["loc"]) > 1 and error["loc"][1] in tags[:1] else ()].append(
            (tuple(location), error)
        )
    entered = [found for found in members.values() if len(found[0][0]) > 1]
    return min(entered, key=len) if entered else [pair for found in members.values() for pair in found]


def _report(
    model: type[BaseModel], errors: list[tuple[Location, ErrorDetails]], at: Location, problems: Problems
) -> set[str]:
    invalid: set[str] = set()
    misspelt: set[Location] = set()
    wrong: dict[Location, list[ErrorDetails]] = defaultdict(list)
    for location, error in errors:
        if error["type"] != "extra_forbidden":
            wrong[location].append(error)
            invalid.add(str(location[0]) if location else "")
            continue
        *parent, key = location
        known = _keys_within(model, tuple(parent))
        if at[-1:] == ("config",) and not parent and key in fields_of(StageSpec):
            problems.add(at + location, f"{key!r} is a key of the stage.", "Move it out of config, to stand beside it.")
            continue
        problems.unknown(at + location, "key", str(key), known)
        guesses = get_close_matches(str(key).lower(), known, n=1)
        misspelt.update(tuple(parent) or (guess,) for guess in guesses)
        invalid.update([str(parent[0])] if parent else guesses)
    for location, found in wrong.items():
        if found[0]["type"] != "missing":
            message, suggestion = _wording(found)
            if found[0]["type"] == "model_type" and not suggestion:
                suggestion = f"Its keys: {', '.join(_keys_within(model, location))}."
            elif location[0:1] in (("loop_stages",), ("on_complete",)) and isinstance(found[0]["input"], dict):
                suggestion = "Declare the stage in `stages`, and give its id here."
            problems.add(at + location, message, suggestion)
        elif misspelt.isdisjoint((location, location[:-1])):
            problems.add(at + location[:-1], f"The key {location[-1]!r} is required.")
    return invalid


def _wording(errors: list[ErrorDetails]) -> tuple[str, str]:
    demands = []
    for error in errors:
        demand = error["msg"]
        for pattern, replacement in _JSON_WORDS:
            demand = re.sub(pattern, replacement, demand)
        demands.append(demand)
    message, value = " or ".join(dict.fromkeys(demands)).replace(" or must be ", " or "), errors[0]["input"]
    if errors[0]["type"] != "value_error":
        message += f", but is {preview(value, 60)}"
    message = f"{message[0].upper()}{message[1:].removesuffix('.')}."
    if not isinstance(value, str):
        return message, ""
    if re.fullmatch(r"true|false|-?\d+(\.\d+)?", value) and errors[0]["type"] in (
        "bool_type",
        "int_type",
        "float_type",
    ):
        return message, "Remove the quotes."
    if "{{" in value:
        return message, "A template cannot give it that." if errors[0]["type"] != "value_error" else ""
    if message.startswith("Must be a list") and (path := next(unbraced(value), None)):
        return message, f'For its value, write "{{{{ {path[0]} }}}}".'
    choices = re.findall(r"'([^']+)'", message) if errors[0]["type"] == "literal_error" else []
    return message, did_you_mean(value, choices) if get_close_matches(value.lower(), map(str.lower, choices)) else ""


def _keys_within(model: type[BaseModel], location: Location) -> list[str]:
    models = [model]
    for step in location:
        fields = [fields_of(outer)[step] for outer in models if isinstance(step, str) and step in fields_of(outer)]
        models = [inner for field in fields for inner in models_in(field.annotation)] or models
    return [key for inner in models for key in fields_of(inner)]


def models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from models_in(argument)
