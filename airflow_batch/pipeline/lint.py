"""Finds where a path of the stage's roots is written so that it would silently mean something else."""

from collections.abc import Callable, Iterator

from airflow_batch.components.base import DefaultsToCurrent
from airflow_batch.expressions.references import Path
from airflow_batch.expressions.tree import ROOT, Tree
from airflow_batch.pipeline.nodes import StageNode


def data_paths(tree: Tree) -> Iterator[Path]:
    """The paths of field names, and their beginnings, that start at an expression's data or at an item of a list.

    One that is written with `@.` is left out, since that says where it is meant to start.
    """
    nodes = list(tree.walk())
    starts = {ROOT, *(node.binds[0] for node in nodes if node.kind == "block")}
    for node in nodes:
        names: Path = ()
        while node.kind == "field" and node.spelling != "explicit":
            names, node = (node.value, *names), node.children[0]
        if names and node.kind == "local" and node.value in starts:
            yield names


def sought_in_data(
    tree: Tree, stage: StageNode | None, is_root: Callable[[Path], bool], *, is_condition: bool
) -> Iterator[tuple[str, str]]:
    """A root that is looked for in the data would be null, which nothing later can tell from a real null."""
    for path in filter(is_root, data_paths(tree)):
        if stage is None or path[0] not in _keys_of_data(stage):
            text = ".".join(path)
            meant = f"{{{{ {text} }}}}" if ROOT in tree.free and not is_condition else f"$.{text}"
            yield f"Here {text} is looked for in the data.", f"Write {meant}, or @.{text} if it is a field there."
            return


def _keys_of_data(stage: StageNode) -> Iterator[str]:
    """The keys of the stage's data, where that is written as an object."""
    for name, field in stage.model.model_fields.items() if stage.model else ():
        data = stage.spec.config.get(field.alias or name)
        if isinstance(data, dict) and any(isinstance(mark, DefaultsToCurrent) for mark in field.metadata):
            yield from data
