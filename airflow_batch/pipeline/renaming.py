"""Rewrites an included file's trees, so that they mean the same among the stages of the file that includes it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from airflow_batch.expressions import Tree
from airflow_batch.expressions.tree import SCOPE, Symbol

_Aliases = dict[Symbol, str]
"""The symbols that stand for the scope, as "", or for its `stages`."""


@dataclass(frozen=True)
class Renaming:
    input: Tree
    """Takes the place of the root `input`."""
    stage_id: Callable[[str], str]

    def __call__(self, tree: Tree) -> Tree:
        return self._rewritten(tree, {SCOPE: ""})

    def _rewritten(self, tree: Tree, aliases: _Aliases) -> Tree:
        if not tree.children or tree.free.isdisjoint(aliases):
            return tree
        if tree.kind == "let" and (place := _place(tree.children[0], aliases)) is not None:
            return tree.over([tree.children[0], self._rewritten(tree.children[1], aliases | {tree.binds[0]: place})])
        key, owner = _key(tree), _place(tree.children[0], aliases)
        if key == "input" and owner == "":
            return self.input
        if key is not None and owner == "stages":
            value = (self.stage_id(key), *tree.value[1:]) if tree.kind == "required" else self.stage_id(key)
            return replace(tree, value=value)
        children = [self._rewritten(child, aliases) for child in tree.children]
        if children[0] is self.input and self.input.kind == "struct" and key in self.input.members:
            return self.input.members[key]  # So that the tree is seen to depend on this input alone.
        return tree.over(children)


def _key(tree: Tree) -> str | None:
    """The name of the field that the tree reads, if that is what it does."""
    step = tree.value[0] if tree.kind == "required" else tree.value if tree.kind == "field" else None
    return step if isinstance(step, str) else None


def _place(tree: Tree, aliases: _Aliases) -> str | None:
    if tree.kind == "local":
        return aliases.get(tree.value)
    if tree.kind == "extend":
        return ""
    return "stages" if _key(tree) == "stages" and _place(tree.children[0], aliases) == "" else None
