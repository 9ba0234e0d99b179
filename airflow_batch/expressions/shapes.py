"""What is known of a value that is, or holds, the rows of a table."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from airflow_batch.columns import Column, Columns
from airflow_batch.expressions.tree import Tree
from airflow_batch.values import LazyList, blocks_of

_LITERAL_DEPTH, _LITERAL_WIDTH = 2, 50
"""How far to look for tables within a known value. One that puts tables together, as a config does, is small."""


@dataclass(frozen=True)
class Row:
    columns: Columns


@dataclass(frozen=True)
class Cell:
    name: str
    column: Column


@dataclass(frozen=True)
class Each:
    """An array whose items all have one shape."""

    item: "Shape"


@dataclass(frozen=True)
class Lookup:
    """An object whose values all have one shape."""

    value: "Shape"


@dataclass(frozen=True)
class Members:
    """An object or an array that an expression puts together, with the shape under each key or position."""

    shapes: Mapping[Any, "Shape"]


Shape = Row | Cell | Each | Lookup | Members | None


def leaf_shape(tree: Tree) -> Shape:
    if tree.kind == "literal":
        return _value_shape(tree.value, _LITERAL_DEPTH)
    return None if tree.columns is None else Row(tree.columns)


def _value_shape(value: Any, depth: int) -> Shape:
    if isinstance(value, LazyList):
        return None if value.columns is None else Each(Row(value.columns))
    if not (depth and isinstance(value, dict | list) and len(value) <= _LITERAL_WIDTH):
        return None
    members = value.items() if isinstance(value, dict) else enumerate(value)
    shapes = {key: _value_shape(member, depth - 1) for key, member in members}
    return Members(shapes) if any(shapes.values()) else None


def item_of(shape: Shape) -> Shape:
    return shape.item if isinstance(shape, Each) else None


def columns_of(shape: Shape) -> Columns | None:
    return shape.columns if isinstance(shape, Row) else None


def _common(shapes: list[Shape]) -> Shape:
    return shapes[0] if shapes and all(shape == shapes[0] for shape in shapes) else None


def node_shape(tree: Tree, shapes: list[Shape]) -> Shape:
    """What is known of a node's value, given what is known of its children's."""
    first = shapes[0]
    match tree.kind if tree.kind != "call" else f"{tree.value}()":
        case "field" | "index" | "required":
            return _member(first, tree.value[0] if tree.kind == "required" else tree.value)
        case "slice" | "array" | "sort_by()" | "unique_by()" | "unique()" | "reverse()":
            return first if isinstance(first, Each) else None
        case "flatten":
            item = _common([*first.shapes.values()]) if isinstance(first, Members) else item_of(first)
            return item if isinstance(item, Each) else first if isinstance(item_of(first), Row) else None
        case "each":
            return shapes[1] and Each(shapes[1])
        case "guard":
            return shapes[1]
        case "if":
            return _common(shapes[1:])
        case "struct" | "list" if any(shapes):
            return Members(dict(zip(tree.value or range(len(shapes)), shapes, strict=True)))
        case "min_by()" | "max_by()":
            return item_of(first)
        case "index_by()" | "group_by()" if item_of(first):
            return Lookup(item_of(first) if tree.value == "index_by" else first)
        case "get()" if isinstance(first, Lookup):
            return first.value
        case "values()" | "members" if isinstance(first, Lookup):
            return Each(first.value)
    return None


def _member(owner: Shape, step: str | int) -> Shape:
    match owner:
        case Row(columns) if isinstance(step, str) and step in columns:
            return Cell(step, columns[step])
        case Members(shapes):
            return shapes.get(step)
        case Each(item) if isinstance(step, int):
            return item
        case Lookup(value) if isinstance(step, str):
            return value
    return None


class _Rows(LazyList):
    """A list in memory that knows its columns."""

    def __init__(self, items: list[Any], columns: Columns) -> None:
        self._held, self._items, self.columns = items, items, columns

    def blocks(self) -> Iterator[list[Any]]:
        return blocks_of(self._items)

    def __len__(self) -> int:
        return len(self._items)


def with_columns(value: Any, shape: Shape) -> Any:
    """A value of this shape, in which each list of rows knows its columns."""
    if isinstance(shape, Members) and type(value) is dict:
        return {key: with_columns(member, shape.shapes.get(key)) for key, member in value.items()}
    if isinstance(shape, Members) and type(value) is list:
        return [with_columns(member, shape.shapes.get(place)) for place, member in enumerate(value)]
    if (columns := columns_of(item_of(shape))) is None:
        return value
    if isinstance(value, LazyList):
        value.columns = columns
    return _Rows(value, columns) if type(value) is list else value
