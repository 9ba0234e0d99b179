"""The input of an included file, which gets the defaults and checks that a run's input would."""

from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from functools import partial
from typing import Any

from airflow_batch.errors import BatchError, did_you_mean
from airflow_batch.expressions import has_template
from airflow_batch.pipeline.inputs import declared_inputs, properties_of, resolve_input
from airflow_batch.pipeline.model import Pipeline
from airflow_batch.pipeline.problems import InvalidInputError
from airflow_batch.schemas import Location
from airflow_batch.values import LazyList

_NOTES = {"title", "description", "examples", "default", "writeOnly", "$schema", "$comment"}
_KEY_BY_KEY = {"type", "properties", "required", "additionalProperties", "$defs", "definitions", *_NOTES}
_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float, Decimal),
    "string": (str,),
    "array": (list, LazyList),
    "object": (dict,),
}


class IncludedInputError(BatchError):
    """An include gave its file an input that the file's schema refuses."""


class IncludedInput:
    def __init__(self, included: Pipeline) -> None:
        self._included, self.schema = included, included.spec.input or {}
        self._properties = properties_of(self.schema)

    @property
    def is_key_by_key(self) -> bool:
        """Whether no rule relates two keys, so that the input need not be built as an object to be checked."""
        return self.schema.keys() <= _KEY_BY_KEY and isinstance(self.schema.get("additionalProperties", True), bool)

    def defaults(self) -> dict[str, Any]:
        declared = self._properties.items()
        return {key: self.member(key, member["default"]) for key, member in declared if "default" in member}

    def whole(self, given: Any) -> dict[str, Any]:
        return _resolved(self._included, given)

    def member(self, key: str, value: Any) -> Any:
        check = self.check_of(key)
        return check(value) if check else value

    def check_of(self, key: str) -> Callable[[Any], Any] | None:
        """A function that returns the key's value once it is checked. None if any value will do."""
        rules = {name: rule for name, rule in self._properties.get(key, {}).items() if name not in _NOTES}
        if not rules:
            return None
        schema = {name: self.schema[name] for name in ("$schema", "$defs", "definitions") if name in self.schema}
        spec = self._included.spec.model_copy(update={"input": {**schema, "properties": {key: self._properties[key]}}})
        resolve = partial(_resolved, Pipeline("", self._included.path, "", spec, {}, self._included.result))
        names = rules["type"] if rules.keys() == {"type"} else []
        plain = tuple(kind for name in ([names] if isinstance(names, str) else names) for kind in _PYTHON_TYPES[name])
        takes_lazy = LazyList in plain

        def check(value: Any) -> Any:
            if type(value) in plain or (takes_lazy and isinstance(value, LazyList)):
                return value
            return resolve({key: value})[key]

        return check

    def mistakes(self, written: Mapping[str, Any]) -> Iterator[tuple[Location, str, str]]:
        """What can be told from an `input` as it is written: each a place in it, a message and a suggestion."""
        name, declared = self._included.path.name, declared_inputs(self.schema)
        for key, value in written.items():
            if declared is not None and key not in declared:
                yield (key,), f"{name} declares no input {key!r}.", did_you_mean(key, declared)
            elif not has_template(value):
                try:
                    self.member(key, value)
                except IncludedInputError as error:
                    yield (key,), f"{error}.", ""
        for key in self.schema.get("required", ()):
            if key not in written and "default" not in self._properties.get(key, {}):
                yield (), f"{name} requires the input {key!r}.", ""


def _resolved(included: Pipeline, given: Any) -> dict[str, Any]:
    try:
        return resolve_input(included, given)
    except InvalidInputError as error:
        raise IncludedInputError(str(error).replace("\n  ", " ", 1).replace("\n  ", "; ")) from None
