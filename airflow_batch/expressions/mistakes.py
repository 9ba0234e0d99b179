"""Checks for mistakes that JMESPath would answer with null, and so with a wrong result.

Data without known columns may lack any field, so each check raises only where the data shows what was meant.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from airflow_batch.errors import did_you_mean
from airflow_batch.expressions.errors import MissingPathError
from airflow_batch.expressions.functions.arrays import contains
from airflow_batch.expressions.operators import equal
from airflow_batch.expressions.references import Path
from airflow_batch.expressions.tree import ROOT, Symbol, Tree, invoke
from airflow_batch.values import LazyList

_KEYED_FUNCTIONS = ("unique_by", "group_by", "index_by")
"""The other functions of a key refuse a null one anyway."""


def guarded(tree: Tree) -> Tree:
    """A bound tree, with a check in each place where it may hold a mistake."""
    if not tree.children:
        return tree
    tree = tree.over([guarded(child) for child in tree.children])
    first = tree.children[0]
    if tree.kind == "field" and is_bare_item(first) and first.children[0].is_atom:
        check = invoke(partial(_without_item, tree.value), first.children[0])
        return tree.over([Tree("or", (replace(first, spelling=""), check))])
    if tree.kind == "equal":
        for side in (1, 0):
            if (field := tree.children[side]).spelling == "quoted" and _may_be_text(tree, field):
                return invoke(partial(_equal_to_field, field.value, side), *tree.children)
    if tree.kind == "call" and tree.value == "contains" and tree.children[1].spelling == "quoted":
        sought = invoke(partial(_field_to_find, tree.children[1].value), *tree.children)
        return tree.over([first, sought]) if _is_path(first) else tree
    if tree.kind == "call" and tree.value in _KEYED_FUNCTIONS:
        block = tree.children[1]
        if paths := list(_key_paths(block.children[1], block.binds[0])):
            return tree.over([invoke(partial(_with_keys, paths, f"{tree.value}()"), first), block])
    return tree


def is_bare_item(tree: Tree) -> bool:
    """Whether this is `item` at the start of a path, as a filter's condition has it. `@.item` is not."""
    return tree.kind == "field" and tree.value == "item" and tree.spelling == "bare"


def _may_be_text(comparison: Tree, field: Tree) -> bool:
    """Whether a name in double quotes may be meant as text. Beside a literal it is not, unless that is data."""
    return field.children[0].kind == "literal" or all(operand.kind != "literal" for operand in comparison.children)


def _is_path(tree: Tree) -> bool:
    """Whether the tree costs next to nothing to evaluate again."""
    return tree.is_atom or (tree.kind == "field" and _is_path(tree.children[0]))


def _without_item(name: str, owner: Any) -> Any:
    """The value of an `item` that is null or empty, unless `item.name` was written for `name`."""
    if type(owner) is dict and "item" not in owner and name in owner:
        raise MissingPathError(
            f"There is no field 'item'. Here the root is the item itself, so write {name} for item.{name}; "
            f"or @.item.{name} if that field is optional."
        )
    return None


def _taken_for_text(name: str) -> MissingPathError:
    return MissingPathError(f"There is no field \"{name}\". Double quotes name a field: for the text, write '{name}'.")


def _equal_to_field(name: str, side: int, *operands: Any) -> bool:
    if operands[side] is None and operands[1 - side] == name:
        raise _taken_for_text(name)
    return equal(*operands)


def _field_to_find(name: str, subject: Any, sought: Any) -> Any:
    if sought is None and isinstance(subject, str | list) and contains(subject, name):
        raise _taken_for_text(name)
    return sought


def require_key(items: list[Any] | LazyList, key: Tree, holder: str) -> None:
    """Raises if a field that `key` names is missing from every item. It reads only as far as it must.

    `key` is an expression whose root is the item, and `holder` says whose key it is.
    """
    _with_keys(list(_key_paths(key, ROOT)), holder, items)


def _key_paths(key: Tree, item: Symbol) -> Iterator[Path]:
    """The key's path if it is a plain one, or the plain paths in a key that is a list or an object."""
    if key.kind in ("guard", "list", "struct"):
        for part in key.children:
            yield from _key_paths(part, item)
    elif key.kind == "call" and key.value in ("to_string", "to_number"):  # These take null without complaint.
        yield from _key_paths(key.children[0], item)
    path: Path = ()
    while key.kind == "field":
        path, key = (key.value, *path), key.children[0]
    if path and key.kind == "local" and key.value is item:
        yield path


def _with_keys(paths: list[Path], holder: str, items: Any) -> Any:
    if not (paths and isinstance(items, list | LazyList)):
        return items
    known: dict[Path, dict[str, None]] = {}
    for item in items:
        known = {path: known.get(path, {}) for path in paths if _lacks(item, path, known.setdefault(path, {}))}
        if not (paths := list(known)):
            break
    for path, names in known.items():
        hints = (did_you_mean(name, names) for name in path if name not in names)
        raise MissingPathError(f"{holder}: no item has the key {'.'.join(path)}. {next(hints, '')}".rstrip())
    return items


def _lacks(value: Any, path: Path, names_seen: dict[str, None]) -> bool:
    """Whether a step of the path is missing. A null on the way is a value like any other."""
    for name in path:
        if type(value) is not dict:
            return True
        if len(names_seen) < 100:
            names_seen |= dict.fromkeys(value)
        if name not in value:
            return True
        if (value := value[name]) is None:
            break
    return False
