"""Computations over a stored list that can ride on another pass: the one that writes it, or each other's.

While a list is written, the engine runs the pushdowns of later stages on each block and keeps what they make under
their keys. When such a stage runs, it finds that with `LazyList.precomputed`, and need not read the list.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any

from airflow_batch.expressions.compiler import compile_tree
from airflow_batch.expressions.errors import ExpressionError
from airflow_batch.expressions.folds import FOLDS
from airflow_batch.expressions.hoisting import Once, hoist, once, run
from airflow_batch.expressions.inference import stored_source
from airflow_batch.expressions.streams import Block
from airflow_batch.expressions.tree import Symbol, Tree, invoke, literal, variable
from airflow_batch.values import Encoder, LazyList

_SEMANTICS = 2
"""Part of every key. Raise it when any expression's result changes, so that what was stored before is not used."""
_encode = Encoder().encode


@dataclass(frozen=True)
class ListPushdown:
    key: str
    """A digest of the computation, constants included, that is the same in any process."""
    apply: Callable[[Block], Block]
    tree: Tree
    """What `apply` computes, from the variable `block`."""
    is_filter: bool
    """If so, `apply` gives a boolean for each item, which says whether it is kept."""


@dataclass(frozen=True)
class FoldPushdown:
    key: str
    apply: Callable[[Block], Any]
    """Gives a partial result, which is a small JSON value."""
    merge: Callable[[list[Any]], Any]
    """Gives one partial result for several in a row. It raises no error."""
    tree: Tree
    """What `apply` computes, from the variable `block`."""


def list_pushdown(bound_tree: Tree, source: LazyList) -> ListPushdown | None:
    """The whole tree as a function of each block of `source`, if it is one."""
    if bound_tree.children and stored_source(bound_tree) is source and (key := _key("list", bound_tree)):
        flags = _flags(tree := _over_block(bound_tree))
        return ListPushdown(key, per_block(flags or tree), flags or tree, flags is not None)
    return None


def as_filter(tree: Tree) -> tuple[LazyList, Tree] | None:
    """If the tree only leaves out some items of a stored list: that list, and the tree of a filter's pushdown."""
    source = stored_source(tree) if tree.children else None
    flags = None if source is None else _flags(_over_block(tree))
    return None if source is None or flags is None else (source, flags)


def _flags(tree: Tree) -> Tree | None:
    """For a tree that only leaves out some items of the block, one that says of each item whether it is kept."""
    if tree.kind != "each" or tree.children[0].children:
        return None
    items, block = tree.children
    condition, result = block.children
    if result.kind != "local" or result.value is not block.binds[0]:
        return None
    is_dropped = Tree("not", (condition,))
    if not block.value:
        is_dropped = Tree("or", (is_dropped, Tree("equal", (result, literal(None)))))
    return tree.over([items, block.over([literal(True), Tree("not", (is_dropped,))])])


def fold_pushdowns(bound_tree: Tree, source: LazyList) -> list[FoldPushdown]:
    """The tree's sums, averages, extremes and lengths of `source`, or of block-by-block functions of it."""
    calls = {key: call for call, folded, key in _folds(bound_tree) if folded is source}
    return [_fold_pushdown(call, key) for key, call in calls.items()]


def use_pushdowns(tree: Tree) -> Tree:
    """`tree`, made to take what was precomputed, and to do the other folds of each stored list in one pass."""
    source = stored_source(tree) if tree.children else None
    if source is not None and (key := _key("list", tree)) and (finished := source.precomputed(key)) is not None:
        return literal(finished)
    passes: dict[int, _SharedPass] = {}
    results: dict[Tree, Tree] = {}
    for call, source, key in _folds(tree):
        results[call] = passes.setdefault(id(source), _SharedPass(source)).add(call, key)

    def replace(tree: Tree) -> Tree:
        return results.get(tree) or tree.over([replace(child) for child in tree.children])

    return replace(tree) if results else tree


class _SharedPass:
    def __init__(self, source: LazyList) -> None:
        self._source = source
        self._calls: dict[str, Tree] = {}
        self._partials = Once(self._read)

    def add(self, call: Tree, key: str) -> Tree:
        self._calls[key] = call
        return once(partial(self._result, call, key))

    def _result(self, call: Tree, key: str) -> Any:
        fold = FOLDS[call.value]
        partials = self._source.precomputed(key)
        if partials is None and call.value == "length" and call.children[0].is_atom:
            return len(self._source)
        if partials is None:
            partials = self._partials.compute().get(key)
        if partials is not None:
            try:
                return fold.finish(fold.merge(partials))
            except ExpressionError:
                pass
        # The fold fails. Done by itself, it raises the very error that a plain list would.
        return run(call)

    def _read(self) -> dict[str, list[Any]]:
        """The partial results of the folds that were not precomputed, less those that fail."""
        pushdowns = [
            _fold_pushdown(call, key) for key, call in self._calls.items() if self._source.precomputed(key) is None
        ]
        partials: dict[str, list[Any]] = {pushdown.key: [] for pushdown in pushdowns}
        for block in self._source.blocks():
            for pushdown in pushdowns:
                if (parts := partials.get(pushdown.key)) is None:
                    continue
                try:
                    parts.append(pushdown.apply(block))
                except ExpressionError:
                    del partials[pushdown.key]
                if len(parts) > 100:
                    parts[:] = [pushdown.merge(parts)]
            if not partials:
                break
        return partials


def _folds(tree: Tree) -> Iterator[tuple[Tree, LazyList, str]]:
    for call in tree.walk():
        source = stored_source(call.children[0]) if call.kind == "call" and call.value in FOLDS else None
        if source is not None and (key := _key(FOLDS[call.value].family, call.children[0])):
            yield call, source, key


def _fold_pushdown(call: Tree, key: str) -> FoldPushdown:
    fold = FOLDS[call.value]
    tree = invoke(fold.part, items := _over_block(call.children[0]))
    return FoldPushdown(key, fold.part if items.is_atom else per_block(tree), fold.merge, tree)


def _over_block(tree: Tree) -> Tree:
    return tree.over([_over_block(tree.children[0]), *tree.children[1:]]) if tree.children else variable("block")


def per_block(tree: Tree) -> Callable[[Block], Any]:
    """A tree as a function of its variable `block`."""
    return compile_tree(hoist(tree, repeated=True), "block")


def _key(purpose: str, tree: Tree) -> str | None:
    """None if the computation has a constant that is not plain JSON, such as another stored list."""
    symbols: dict[Symbol, tuple[int, int]] = {}
    description: list[Any] = [_SEMANTICS, purpose]
    for node in _over_block(tree).walk():
        symbols.update({symbol: (len(description), position) for position, symbol in enumerate(node.binds)})
        description.append([node.kind, len(node.children), symbols[node.value] if node.kind == "local" else node.value])
    try:
        return sha256(_encode(description)).hexdigest()[:24]
    except TypeError:
        return None
