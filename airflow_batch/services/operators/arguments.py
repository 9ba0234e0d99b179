"""An operator's arguments: which ones its constructors take, and JSON values as the types that they expect."""

import inspect
import re
from collections.abc import Callable, Mapping
from datetime import datetime, time, timedelta
from functools import cache
from typing import Any

from airflow.sdk import BaseOperator

from airflow_batch.durations import seconds
from airflow_batch.errors import BatchError
from airflow_batch.values import LazyList, to_text

_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "timedelta": lambda value: timedelta(seconds=seconds(value)),
    "datetime": datetime.fromisoformat,
    "time": time.fromisoformat,
}
_TEXTS = re.compile(r"(dict|Mapping)\[str, str\]( \| None)?")


@cache
def parameters_of(kind: type[BaseOperator]) -> dict[str, str]:
    """The annotation of each keyword that a class adds to those of `BaseOperator`."""
    found: dict[str, str] = {}
    for base in reversed(kind.__mro__):
        if base not in BaseOperator.__mro__ and "__init__" in vars(base):
            _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            for each in parameters:
                if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
                    written = each.annotation
                    found[each.name] = written if isinstance(written, str) else inspect.formatannotation(written)
    return found


def keywords_for(kind: type[BaseOperator], args: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the arguments, since operators change theirs, in which each has the type that the class declares."""
    keywords = {name: _copy(value) for name, value in args.items()}
    for name, convert in _converters(kind).items():
        if isinstance(value := keywords.get(name), str | int | float | dict):
            try:
                keywords[name] = convert(value)
            except (TypeError, ValueError, OverflowError) as error:
                raise BatchError(f"args.{name}: {error}") from None
    return keywords


@cache
def _converters(kind: type[BaseOperator]) -> dict[str, Callable[[Any], Any]]:
    converters: dict[str, Callable[[Any], Any]] = {}
    for name, annotation in parameters_of(kind).items():
        types = {each.strip().rpartition(".")[2] for each in annotation.split("|")}
        if _TEXTS.fullmatch(annotation):
            converters[name] = _with_texts
        elif known := [each for each in _CONVERTERS if each in types]:
            converters[name] = _unless_taken(_CONVERTERS[known[0]], types)
    return converters


def _unless_taken(convert: Callable[[Any], Any], types: set[str]) -> Callable[[Any], Any]:
    """`convert`, except for a value whose type the class takes as it is. A number there need not mean seconds."""
    takes_text, takes_numbers = "str" in types, bool(types & {"int", "float"})
    return lambda value: value if (takes_text if isinstance(value, str) else takes_numbers) else convert(value)


def _with_texts(value: Any) -> Any:
    """A record's number or object as an environment variable or a header. A null is left out."""
    if not isinstance(value, dict):
        return value
    return {name: to_text(member) for name, member in value.items() if member is not None}


def _copy(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy(member) for key, member in value.items()}
    if isinstance(value, LazyList):
        value = value.held("An operator's argument", "Run the operator from a foreach, with `bulk` if need be")
    return list(map(_copy, value)) if type(value) is list else value
