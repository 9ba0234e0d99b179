"""Follows a table's rows through a bound tree, to check what is read from them and to pass their columns on.

A mistake becomes a node that raises when it is reached, like any other error. A tree without one stays as it is, so it
is as fast as ever and still finds its pushdowns.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from airflow_batch.columns import Column, Columns
from airflow_batch.errors import did_you_mean
from airflow_batch.expressions.errors import ExpressionError, InvalidTypeError, MissingPathError, described
from airflow_batch.expressions.functions.arrays import contains
from airflow_batch.expressions.functions.general import to_number
from airflow_batch.expressions.inference import type_of
from airflow_batch.expressions.operators import equal
from airflow_batch.expressions.tree import ROOT, Symbol, Tree, invoke, literal
from airflow_batch.values import NUMBERS, LazyList, blocks_of, preview

_NUMERIC = frozenset({"integer", "number", "decimal"})
_TEXTUAL = frozenset({"string", "date", "time", "timestamp", "timestamptz", "interval", "binary", "uuid"})
_LITERAL_DEPTH, _LITERAL_WIDTH = 2, 50
"""How far to look for tables within a known value. One that puts tables together, as a config does, is small."""


@dataclass(frozen=True)
class _Row:
    columns: Columns


@dataclass(frozen=True)
class _Cell:
    name: str
    column: Column


@dataclass(frozen=True)
class _Each:
    """An array whose items all have one shape."""

    item: "_Shape"


@dataclass(frozen=True)
class _Lookup:
    """An object whose values all have one shape."""

    value: "_Shape"


@dataclass(frozen=True)
class _Members:
    """An object or an array that an expression puts together, with the shape under each key or position."""

    shapes: Mapping[Any, "_Shape"]


_Shape = _Row | _Cell | _Each | _Lookup | _Members | None
_Shapes = Mapping[Symbol, _Shape]


def row(variable: Tree, columns: Columns | None) -> Tree:
    """The variable, which is known to hold a row with these columns."""
    return replace(variable, columns=columns)


def row_columns(bound_tree: Tree) -> Columns | None:
    """The columns of the tree's value, if that is a table's row as it came."""
    return _columns(_Checker().check(bound_tree, {})[1])


def list_columns(bound_tree: Tree) -> Columns | None:
    """The columns of the tree's value, if that is a list of such rows."""
    return _columns(_item(_Checker().check(bound_tree, {})[1]))


def check_columns(expression: Tree, columns: Columns | None) -> None:
    """Raises at once what an expression whose root is a row with these columns is sure to raise when it gets there."""
    if columns:
        (checker := _Checker()).check(expression, {ROOT: _Row(columns)})
        for error in checker.errors:
            raise error


@dataclass(frozen=True)
class Checked:
    tree: Tree
    _shape: _Shape

    def with_columns(self, value: Any) -> Any:
        """The tree's value, in which each list of a table's rows knows its columns."""
        return _with_columns(value, self._shape)


def checked(bound_tree: Tree) -> Checked:
    return Checked(*_Checker().check(bound_tree, {}))


class _Checker:
    def __init__(self) -> None:
        self.errors: list[ExpressionError] = []

    def check(self, tree: Tree, names: _Shapes, optional: str = "") -> tuple[Tree, _Shape]:
        """`optional` names the `not_null` or `||` that the tree is under, where a column may be missing."""
        if not tree.children:
            return tree, names.get(tree.value) if tree.kind == "local" else _leaf_shape(tree)
        if tree.kind == "let":
            return self._let(tree, names, optional)
        optional = _optional_within(tree, optional)
        children: list[Tree] = []
        shapes: list[_Shape] = []
        for child in tree.children:
            if child.kind == "block":
                child, shape = self._block(child, {**names, child.binds[0]: _item(shapes[0])}, optional)
            else:
                child, shape = self.check(child, names, optional)
            children.append(child)
            shapes.append(shape)
        tree = tree.over(children)
        if tree.kind == "field" and not optional and isinstance(owner := shapes[0], _Row):
            tree = self._field(tree, owner.columns)
        elif tree.kind == "equal":
            tree = self._equal(tree, shapes)
        elif tree.kind == "call" and tree.value == "contains":
            tree = _contains(tree, shapes[1])
        return tree, _shape(tree, shapes)

    def _let(self, tree: Tree, names: _Shapes, optional: str) -> tuple[Tree, _Shape]:
        children = []
        for symbol, child in zip(tree.binds, tree.children, strict=False):
            child, shape = self.check(child, names, optional)
            names = {**names, symbol: shape}
            children.append(child)
        body, shape = self.check(tree.children[-1], names, optional)
        return tree.over([*children, body]), shape

    def _block(self, block: Tree, names: _Shapes, optional: str) -> tuple[Tree, _Shape]:
        condition, _ = self.check(block.children[0], names)
        result, shape = self.check(block.children[1], names, optional)
        # `map` keeps the nulls of a lookup that finds nothing, and those are no rows.
        may_be_null = block.value and result.kind != "local" and isinstance(shape, _Row)
        return block.over([condition, result]), None if may_be_null else shape

    def _field(self, tree: Tree, columns: Columns) -> Tree:
        if (name := tree.value) in columns:
            return tree
        hint = did_you_mean(name, columns)
        if tree.spelling == "quoted":
            hint = f"Double quotes name a field: for the text, write '{name}'. {hint}"
        elif name == "item" and tree.spelling == "bare":
            hint = f"The root is the row itself, so leave out `item.`. {hint}"
        message = f"There is no column {name!r}. {hint}".rstrip() + " If it is optional, read it with not_null()."
        self.errors.append(MissingPathError(message))
        return invoke(partial(_no_column, name, message), tree.children[0])

    def _equal(self, tree: Tree, shapes: list[_Shape]) -> Tree:
        for side, cell in enumerate(shapes):
            other, other_shape = tree.children[1 - side], shapes[1 - side]
            if not isinstance(cell, _Cell) or not _may_mismatch(cell, other, other_shape):
                continue
            if other.kind == "literal" and cell.column.type:
                self.errors.append(_mismatch(cell, other.value))
            return invoke(partial(_equal_to_cell, cell, side), *tree.children)
        return tree


def _optional_within(tree: Tree, optional: str) -> str:
    if tree.kind == "call" and tree.value == "not_null":
        return "not_null"
    if tree.kind == "or":
        return optional or "||"
    # `a == 1 || b == 2` gives no default for a missing column: it would only hide a misspelt one.
    return "" if optional == "||" and tree.kind in ("equal", "order") else optional


def _leaf_shape(tree: Tree) -> _Shape:
    if tree.kind == "literal":
        return _value_shape(tree.value, _LITERAL_DEPTH)
    return None if tree.columns is None else _Row(tree.columns)


def _value_shape(value: Any, depth: int) -> _Shape:
    if isinstance(value, LazyList):
        return None if value.columns is None else _Each(_Row(value.columns))
    if not (depth and isinstance(value, dict | list) and len(value) <= _LITERAL_WIDTH):
        return None
    members = value.items() if isinstance(value, dict) else enumerate(value)
    shapes = {key: _value_shape(member, depth - 1) for key, member in members}
    return _Members(shapes) if any(shapes.values()) else None


def _item(shape: _Shape) -> _Shape:
    return shape.item if isinstance(shape, _Each) else None


def _columns(shape: _Shape) -> Columns | None:
    return shape.columns if isinstance(shape, _Row) else None


def _common(shapes: list[_Shape]) -> _Shape:
    return shapes[0] if shapes and all(shape == shapes[0] for shape in shapes) else None


def _shape(tree: Tree, shapes: list[_Shape]) -> _Shape:
    """What is known of a node's value, given what is known of its children's."""
    first = shapes[0]
    match tree.kind if tree.kind != "call" else f"{tree.value}()":
        case "field" | "index" | "required":
            return _member(first, tree.value[0] if tree.kind == "required" else tree.value)
        case "slice" | "array" | "sort_by()" | "unique_by()" | "unique()" | "reverse()":
            return first if isinstance(first, _Each) else None
        case "flatten":
            item = _common([*first.shapes.values()]) if isinstance(first, _Members) else _item(first)
            return item if isinstance(item, _Each) else first if isinstance(_item(first), _Row) else None
        case "each":
            return shapes[1] and _Each(shapes[1])
        case "guard":
            return shapes[1]
        case "if":
            return _common(shapes[1:])
        case "struct" | "list" if any(shapes):
            return _Members(dict(zip(tree.value or range(len(shapes)), shapes, strict=True)))
        case "min_by()" | "max_by()":
            return _item(first)
        case "index_by()" | "group_by()" if _item(first):
            return _Lookup(_item(first) if tree.value == "index_by" else first)
        case "get()" if isinstance(first, _Lookup):
            return first.value
        case "values()" | "members" if isinstance(first, _Lookup):
            return _Each(first.value)
    return None


def _member(owner: _Shape, step: str | int) -> _Shape:
    match owner:
        case _Row(columns) if isinstance(step, str) and step in columns:
            return _Cell(step, columns[step])
        case _Members(shapes):
            return shapes.get(step)
        case _Each(item) if isinstance(step, int):
            return item
        case _Lookup(value) if isinstance(step, str):
            return value
    return None


def _no_column(name: str, message: str, owner: Any) -> Any:
    if type(owner) is not dict:  # There is no row, as with rows[0] of an empty table.
        return None
    if name in owner:
        return owner[name]
    raise MissingPathError(message)


def _may_mismatch(cell: _Cell, other: Tree, other_shape: _Shape) -> bool:
    """Whether one of the two may be text, and the other a number."""
    kind = cell.column.type
    if other.kind == "literal":
        if kind in _NUMERIC:
            return type(other.value) is str and to_number(other.value) is not None
        return type(other.value) in NUMBERS and (kind is None or kind in _TEXTUAL)
    if isinstance(other_shape, _Cell) and other_shape.column.type:
        return kind in _TEXTUAL and other_shape.column.type in _NUMERIC
    return (kind in _TEXTUAL and type_of(other) in (None, "number")) or (kind is None and type_of(other) == "number")


def _equal_to_cell(cell: _Cell, side: int, *operands: Any) -> bool:
    _check_comparable(cell, operands[side], operands[1 - side])
    return equal(*operands)


def _check_comparable(cell: _Cell, value: Any, other: Any) -> None:
    if cell.column.type in _NUMERIC:
        is_mismatch = type(other) is str
    elif cell.column.type:
        is_mismatch = type(other) in NUMBERS
    else:  # Such a column may hold "n/a" among numbers, so only a text that spells this very number is a sure sign.
        is_mismatch = type(value) is str and type(other) in NUMBERS and to_number(value) == other
    if is_mismatch:
        raise _mismatch(cell, other)


def _mismatch(cell: _Cell, other: Any) -> InvalidTypeError:
    if cell.column.type in _NUMERIC:
        holds, remedy = "numbers", "Leave out the quotes, or convert the text with to_number()."
    else:
        holds = "text"
        remedy = (
            f"Compare it with the text '{preview(other, 40)}', convert it with to_number(), "
            "or declare its type in the `columns` of read_file."
        )
    return InvalidTypeError(f"The column {cell.name!r} holds {holds}, so it never equals {described(other)}. {remedy}")


def _contains(tree: Tree, cell: _Shape) -> Tree:
    """`contains([1, 2], id)` is the same slip as `id == 1`."""
    subject, sought = tree.children
    listed = subject.children[1] if subject.kind == "guard" else subject
    values = listed.value if listed.kind == "literal" and type(listed.value) is list else []
    if not (isinstance(cell, _Cell) and cell.column.type and values):
        return tree
    if not all(_may_mismatch(cell, literal(value), None) for value in values):
        return tree
    return invoke(partial(_contains_cell, cell), listed, sought)


def _contains_cell(cell: _Cell, values: list[Any], sought: Any) -> bool:
    _check_comparable(cell, sought, values[0])
    return contains(values, sought)


class _Rows(LazyList):
    """A list in memory that knows its columns."""

    def __init__(self, items: list[Any], columns: Columns) -> None:
        self._held, self._items, self.columns = items, items, columns

    def blocks(self) -> Iterator[list[Any]]:
        return blocks_of(self._items)

    def __len__(self) -> int:
        return len(self._items)


def _with_columns(value: Any, shape: _Shape) -> Any:
    if isinstance(shape, _Members) and type(value) is dict:
        return {key: _with_columns(member, shape.shapes.get(key)) for key, member in value.items()}
    if isinstance(shape, _Members) and type(value) is list:
        return [_with_columns(member, shape.shapes.get(place)) for place, member in enumerate(value)]
    if (columns := _columns(_item(shape))) is None:
        return value
    if isinstance(value, LazyList):
        value.columns = columns
    return _Rows(value, columns) if type(value) is list else value
