"""Finds components by name: ours in the `builtin` package, and other packages' by their entry points."""

import pkgutil
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from airflow_batch.components import builtin
from airflow_batch.components.base import Component

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "airflow_batch.components"


@cache
def _builtin_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(builtin.__path__)]


@cache
def _entry_points() -> dict[str, "EntryPoint"]:
    """Reading them looks through every installed package, which a pipeline of our own components is spared."""
    from importlib.metadata import entry_points

    return {canonical_name(point.name): point for point in entry_points(group=GROUP)}


def canonical_name(name: str) -> str:
    return name.replace("-", "_")


def component_names() -> list[str]:
    return sorted({*_builtin_names(), *_entry_points()})


def find_component(name: str) -> type[Component] | None:
    """A built-in module `read_file` defines the class `ReadFile`."""
    if (name := canonical_name(name)) in _builtin_names():
        members: dict[str, type[Component]] = vars(import_module(f"{builtin.__name__}.{name}"))
        return next(members[key] for key in members if key.lower() == name.replace("_", "") and key[0].isupper())
    point = _entry_points().get(name)
    return None if point is None else point.load()
