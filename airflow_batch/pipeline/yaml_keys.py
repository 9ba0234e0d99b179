"""The optional keys that a YAML file leaves empty, as in `description:`, which count as not given."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from airflow_batch.components.registry import find_component
from airflow_batch.pipeline.shapes import fields_of, models_in
from airflow_batch.pipeline.spec import StageSpec
from airflow_batch.schemas import Location

Model = type[BaseModel]


def without_empty_keys(value: Any, models: list[Model], is_empty: Callable[[Location], bool], at: Location = ()) -> Any:
    """`value` has the keys of one of the `models`. Within the user's own data, an empty key stays null."""
    if models and isinstance(value, list):
        return [without_empty_keys(member, models, is_empty, (*at, place)) for place, member in enumerate(value)]
    if not (models and isinstance(value, dict)):
        return value
    fields, kept = {key: field for model in models for key, field in fields_of(model).items()}, {}
    for key, member in value.items():
        if (field := fields.get(key)) is None:
            kept[key] = member
        elif field.is_required() or not is_empty((*at, key)):
            inner = _component(value) if key == "config" and StageSpec in models else models_in(field.annotation)
            kept[key] = without_empty_keys(member, list(inner), is_empty, (*at, key))
    return kept


def _component(stage: dict[str, Any]) -> Iterable[Model]:
    with suppress(Exception):  # A component that is unknown or broken is reported when its stage is checked.
        return filter(None, [find_component(stage["component"])])
    return ()
