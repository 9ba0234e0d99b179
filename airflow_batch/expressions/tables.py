"""Follows a table's rows through a bound tree, to check what is read from them and to pass their columns on.

A mistake becomes a node that raises when it is reached, like any other error. A tree without one stays as it is, so it
is as fast as ever and still finds its pushdowns.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from airflow_batch.columns import Columns
from airflow_batch.errors import did_you_mean
from airflow_batch.expressions.errors import ExpressionError, InvalidTypeError, MissingPathError, described
from airflow_batch.expressions.functions.arrays import contains
from airflow_batch.expressions.functions.general import to_number
from airflow_batch.expressions.inference import type_of
from airflow_batch.expressions.operators import equal
from airflow_batch.expressions.shapes import Cell, Row, Shape, columns_of, item_of, leaf_shape, node_shape
from airflow_batch.expressions.tree import ROOT, Symbol, Tree, invoke, literal
from airflow_batch.values import NUMBERS, preview

_NUMERIC = frozenset({"integer", "number", "decimal"})
_TEXTUAL = frozenset({"string", "date", "time", "timestamp", "timestamptz", "interval", "binary", "uuid"})


_Shapes = Mapping[Symbol, Shape]


def row(variable: Tree, columns: Columns | None) -> Tree:
    """The variable, which is known to hold a row with these columns."""
    return replace(variable, columns=columns)


def row_columns(bound_tree: Tree) -> Columns | None:
    """The columns of the tree's value, if that is a table's row as it came."""
    return columns_of(checked(bound_tree)[1])


def list_columns(bound_tree: Tree) -> Columns | None:
    """The columns of the tree's value, if that is a list of such rows."""
    return columns_of(item_of(checked(bound_tree)[1]))


def check_columns(expression: Tree, columns: Columns | None) -> None:
    """Raises at once what an expression whose root is a row with these columns is sure to raise when it gets there."""
    if columns:
        (checker := _Checker()).check(expression, {ROOT: Row(columns)})
        for error in checker.errors:
            raise error


def checked(bound_tree: Tree) -> tuple[Tree, Shape]:
    """The tree with its checks, and the shape of its value."""
    return _Checker().check(bound_tree, {})


class _Checker:
    def __init__(self) -> None:
        self.errors: list[ExpressionError] = []

    def check(self, tree: Tree, names: _Shapes, optional: str = "") -> tuple[Tree, Shape]:
        """`optional` names the `not_null` or `||` that the tree is under, where a column may be missing."""
        if not tree.children:
            return tree, names.get(tree.value) if tree.kind == "local" else leaf_shape(tree)
        if tree.kind == "let":
            return self._let(tree, names, optional)
        optional = _optional_within(tree, optional)
        children: list[Tree] = []
        shapes: list[Shape] = []
        for child in tree.children:
            if child.kind == "block":
                child, shape = self._block(child, {**names, child.binds[0]: item_of(shapes[0])}, optional)
            else:
                child, shape = self.check(child, names, optional)
            children.append(child)
            shapes.append(shape)
        tree = tree.over(children)
        if tree.kind == "field" and not optional and isinstance(owner := shapes[0], Row):
            tree = self._field(tree, owner.columns)
        elif tree.kind == "equal":
            tree = self._equal(tree, shapes)
        elif tree.kind == "call" and tree.value == "contains":
            tree = _contains(tree, shapes[1])
        return tree, node_shape(tree, shapes)

    def _let(self, tree: Tree, names: _Shapes, optional: str) -> tuple[Tree, Shape]:
        children = []
        for symbol, child in zip(tree.binds, tree.children, strict=False):
            child, shape = self.check(child, names, optional)
            names = {**names, symbol: shape}
            children.append(child)
        body, shape = self.check(tree.children[-1], names, optional)
        return tree.over([*children, body]), shape

    def _block(self, block: Tree, names: _Shapes, optional: str) -> tuple[Tree, Shape]:
        condition, _ = self.check(block.children[0], names)
        result, shape = self.check(block.children[1], names, optional)
        # `map` keeps the nulls of a lookup that finds nothing, and those are no rows.
        may_be_null = block.value and result.kind != "local" and isinstance(shape, Row)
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

    def _equal(self, tree: Tree, shapes: list[Shape]) -> Tree:
        for side, cell in enumerate(shapes):
            other, other_shape = tree.children[1 - side], shapes[1 - side]
            if not isinstance(cell, Cell) or not _may_mismatch(cell, other, other_shape):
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


def _no_column(name: str, message: str, owner: Any) -> Any:
    if type(owner) is not dict:  # There is no row, as with rows[0] of an empty table.
        return None
    if name in owner:
        return owner[name]
    raise MissingPathError(message)


def _may_mismatch(cell: Cell, other: Tree, other_shape: Shape) -> bool:
    """Whether one of the two may be text, and the other a number."""
    kind = cell.column.type
    if other.kind == "literal":
        if kind in _NUMERIC:
            return type(other.value) is str and to_number(other.value) is not None
        return type(other.value) in NUMBERS and (kind is None or kind in _TEXTUAL)
    if isinstance(other_shape, Cell) and other_shape.column.type:
        return kind in _TEXTUAL and other_shape.column.type in _NUMERIC
    return (kind in _TEXTUAL and type_of(other) in (None, "number")) or (kind is None and type_of(other) == "number")


def _equal_to_cell(cell: Cell, side: int, *operands: Any) -> bool:
    _check_comparable(cell, operands[side], operands[1 - side])
    return equal(*operands)


def _check_comparable(cell: Cell, value: Any, other: Any) -> None:
    if cell.column.type in _NUMERIC:
        is_mismatch = type(other) is str
    elif cell.column.type:
        is_mismatch = type(other) in NUMBERS
    else:  # Such a column may hold "n/a" among numbers, so only a text that spells this very number is a sure sign.
        is_mismatch = type(value) is str and type(other) in NUMBERS and to_number(value) == other
    if is_mismatch:
        raise _mismatch(cell, other)


def _mismatch(cell: Cell, other: Any) -> InvalidTypeError:
    if cell.column.type in _NUMERIC:
        holds, remedy = "numbers", "Leave out the quotes, or convert the text with to_number()."
    else:
        holds = "text"
        remedy = (
            f"Compare it with the text '{preview(other, 40)}', convert it with to_number(), "
            "or declare its type in the `columns` of read_file."
        )
    return InvalidTypeError(f"The column {cell.name!r} holds {holds}, so it never equals {described(other)}. {remedy}")


def _contains(tree: Tree, cell: Shape) -> Tree:
    """`contains([1, 2], id)` is the same mistake as `id == 1`."""
    subject, sought = tree.children
    listed = subject.children[1] if subject.kind == "guard" else subject
    values = listed.value if listed.kind == "literal" and type(listed.value) is list else []
    if not (isinstance(cell, Cell) and cell.column.type and values):
        return tree
    if not all(_may_mismatch(cell, literal(value), None) for value in values):
        return tree
    return invoke(partial(_contains_cell, cell), listed, sought)


def _contains_cell(cell: Cell, values: list[Any], sought: Any) -> bool:
    _check_comparable(cell, sought, values[0])
    return contains(values, sought)
