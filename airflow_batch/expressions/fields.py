"""Rewrites trees that read only some fields of a record, so that they work on a struct of just those fields."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

from msgspec import UNSET, Struct, UnsetType, defstruct

from airflow_batch.expressions.pushdown import FoldPushdown, ListPushdown, per_block
from airflow_batch.expressions.streams import Block
from airflow_batch.expressions.tree import Symbol, Tree, literal

_Pushdown = TypeVar("_Pushdown", FoldPushdown, ListPushdown)


class WholeRecordError(Exception):
    """The work needs more of a record than some fields with known names."""


class Fields:
    """The fields that are read from each record, and the keys that are added to it, each with its attribute."""

    def __init__(self) -> None:
        self.read: dict[str, str] = {}
        self.added: dict[str, str] = {}
        self._required: set[str] = set()

    def add(self, key: str) -> str:
        """Gives the attribute for a new key. A key that replaces another would have to take that one's place."""
        if key in self.read or key in self.added:
            raise WholeRecordError
        return self.added.setdefault(key, f"added{len(self.added)}")

    def reading(self, tree: Tree, record: str | Symbol, *, sees_added: bool = True) -> Tree:
        """The tree for a struct in the variable or local `record`, which stands for an object."""
        if record not in tree.free:
            return tree
        if not tree.children:
            raise WholeRecordError
        first, *others = tree.children
        if first.kind in ("variable", "local") and record in first.free:
            if tree.kind == "field":
                return Tree("attribute", (first,), self._attribute(tree.value, sees_added))
            if tree.kind == "required" and isinstance(name := tree.value[0], str):
                self._required.add(name)
                return Tree("attribute", (first,), self._attribute(name, sees_added))
            if tree.kind == "guard":
                return self.reading(others[0], record, sees_added=sees_added)
            if tree.kind == "equal" and others[0].is_scalar:
                return literal(False)
        if tree.kind == "attribute":
            return tree
        return tree.over([self.reading(child, record, sees_added=sees_added) for child in tree.children])

    def for_both(self, pushdown: _Pushdown) -> _Pushdown:
        """The pushdown for blocks of structs as well as for plain ones."""
        tree, gives_records = self.over_block(pushdown.tree)
        if gives_records:
            raise WholeRecordError
        return replace(pushdown, apply=_either(per_block(tree), pushdown.apply))

    @property
    def positional(self) -> list[str]:
        """The fields that are read, in the order in which the struct takes them."""
        return sorted(self.read, key=lambda name: name not in self._required)

    def fit(self, names: Collection[str]) -> bool:
        """Whether an object with these keys fits the struct."""
        return self._required.issubset(names) and self.added.keys().isdisjoint(names)

    def struct(self) -> type[Struct]:
        """A record does not fit it if it is no object, lacks a required field, or has a key that is to be added."""
        fields: list[Any] = [
            (self.read[name], Any) if name in self._required else (self.read[name], Any, None)
            for name in self.positional
        ]
        fields += [(attribute, UnsetType, UNSET) for attribute in self.added.values()]
        names = {attribute: name for name, attribute in (self.read | self.added).items()}
        try:
            return defstruct("Partial", fields, rename=names, gc=False)
        except ValueError:  # msgspec takes no name that JSON has to escape.
            raise WholeRecordError from None

    def _attribute(self, name: str, sees_added: bool) -> str:
        if name not in self.added:
            return self.read.setdefault(name, f"read{len(self.read)}")
        if not sees_added:
            raise WholeRecordError
        return self.added[name]

    def over_block(self, tree: Tree) -> tuple[Tree, bool]:
        """A pushdown's tree for a block of structs, and whether its value is a list of those."""
        if not tree.children:
            return tree, True
        items, holds_records = self.over_block(tree.children[0])
        if not holds_records or (tree.kind == "invoke" and tree.value is len):
            return tree.over([items, *tree.children[1:]]), False
        if tree.kind != "each":
            raise WholeRecordError
        block = tree.children[1]
        (condition, result), (record,) = block.children, block.binds
        gives_records = result.kind == "local" and result.value is record
        block = block.over([self.reading(condition, record), result if gives_records else self.reading(result, record)])
        return tree.over([items, block]), gives_records


@lru_cache(maxsize=256)
def fields_read(tree: Tree) -> frozenset[str] | None:
    """The fields that a pushdown's tree reads of the records in its `block`, or None if it needs them whole."""
    fields = Fields()
    try:
        _, gives_records = fields.over_block(tree)
    except WholeRecordError:
        return None
    return None if gives_records else frozenset(fields.read)


def _either(for_structs: Callable[[Block], Any], plain: Callable[[Block], Any]) -> Callable[[Block], Any]:
    return lambda block: (for_structs if block and isinstance(block[0], Struct) else plain)(block)
