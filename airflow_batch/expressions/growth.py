"""The limit on values that an expression makes by repeating others, as `[@, @] | [@, @] | ...` does.

Measuring a value takes time, so only expressions that repeat values many times over are given a check.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from airflow_batch.expressions.errors import ExpressionLimitError
from airflow_batch.expressions.inference import type_of
from airflow_batch.expressions.tree import SCOPE, Symbol, Tree, invoke, local
from airflow_batch.settings import MB

MAX_BYTES = 256 * MB
"""Each repeat counts in full: the length of each text, and `_VALUE_BYTES` for any value."""
_VALUE_BYTES = 32
_UNCHECKED_COPIES = 16

_Steps = tuple[Any, ...]


def limited(tree: Tree) -> Tree:
    """An unbound tree, which measures a value before it repeats it once too often."""
    copies_so_far = 1

    def visit(tree: Tree) -> Tree:
        nonlocal copies_so_far
        if not tree.children:
            return tree
        tree = tree.over([visit(child) for child in tree.children])
        if tree.kind not in ("let", "each"):
            return tree
        operand, user = tree.children
        symbol = (tree if tree.kind == "let" else user).binds[0]
        if (copies := _copies(user, lambda start: start.kind == "local" and start.value is symbol)) == 1:
            return tree
        if (copies_so_far := copies_so_far * copies) <= _UNCHECKED_COPIES:
            return tree
        measure = partial(_measured, copies)
        if tree.kind == "each":  # A long list passes unmeasured, so each of its items is measured too.
            result = Tree("let", (invoke(measure, local(symbol)), user.children[1]), binds=(Symbol(),))
            user = user.over([user.children[0], result])
        return tree.over([invoke(measure, operand), user])

    return visit(tree) if any(node.kind in ("let", "each") for node in tree.walk()) else tree


def limited_if_repeating(tree: Tree, path: tuple[str, ...]) -> Tree:
    """For a value that keeps replacing the one at a `path` of the scope. If it repeats that one, it is measured."""

    def is_that_value(tree: Tree) -> bool:
        steps, first = _steps(tree)
        return steps == path and first.kind == "local" and first.value is SCOPE

    return invoke(partial(_measured, 1), tree) if _copies(tree, is_that_value) > 1 else tree


def _steps(tree: Tree) -> tuple[_Steps, Tree]:
    steps: _Steps = ()
    while tree.kind in ("field", "index", "required"):
        steps, tree = (tree.value[0] if tree.kind == "required" else tree.value, *steps), tree.children[0]
    return steps, tree


def _copies(tree: Tree, is_source: Callable[[Tree], bool]) -> int:
    """How often any one part of a value may occur in the tree's value, or 1 if that is less."""
    counts = Counter(_parts(tree, is_source))
    return max((sum(counts[steps[:end]] for end in range(len(steps) + 1)) for steps in counts), default=1)


def _parts(tree: Tree, is_source: Callable[[Tree], bool]) -> list[_Steps]:
    """The paths of the parts of a value that may end up in the tree's value."""
    if is_source(tree):
        return [()]
    if tree.kind == "order" or (tree.kind != "literal" and type_of(tree) in ("number", "boolean")):
        return []
    parts = [_parts(child, is_source) for child in tree.children[tree.kind in ("guard", "block", "if") :]]
    if tree.kind in ("field", "index", "required") and (_steps(tree)[1].kind == "local"):
        return [(*steps, _steps(tree)[0][-1]) for steps in parts[0]]
    if tree.kind in ("if", "or", "and"):
        return max(parts, key=len)
    return [steps for child in parts for steps in child]


def _measured(copies: int, value: Any) -> Any:
    if _size(value, {}) * copies > MAX_BYTES:
        raise ExpressionLimitError(
            f"This would make a value larger than the limit of {MAX_BYTES // MB} MB, by repeating its parts."
        )
    return value


def _size(value: Any, known: dict[int, int]) -> int:
    """The time that this takes follows the value's memory, in which a repeated part is there only once."""
    if type(value) is str:
        return _VALUE_BYTES + len(value)
    if type(value) is not list and type(value) is not dict:
        return _VALUE_BYTES
    if id(value) not in known:
        members = [*value, *value.values()] if isinstance(value, dict) else value
        distinct = dict(zip(map(id, members), members, strict=True))
        counts = Counter(map(id, members)).items()
        known[id(value)] = _VALUE_BYTES + sum(_size(distinct[key], known) * count for key, count in counts)
    return known[id(value)]
