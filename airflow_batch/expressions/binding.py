"""Supplies a tree's scope, and works out what is then known. It never reads a `LazyList`."""

from contextlib import suppress

from airflow_batch.expressions.compiler import compile_tree
from airflow_batch.expressions.errors import ExpressionError
from airflow_batch.expressions.folds import FOLDS
from airflow_batch.expressions.functions import FUNCTIONS
from airflow_batch.expressions.inference import stored_source, type_of
from airflow_batch.expressions.mistakes import is_bare_item
from airflow_batch.expressions.operators import is_true
from airflow_batch.expressions.syntax import MAX_DEPTH
from airflow_batch.expressions.tree import SCOPE, Symbol, Tree, literal, local

_Names = dict[Symbol, Tree]
_NULL = literal(None)


def bind(tree: Tree, scope: Tree) -> Tree:
    """`tree` with its roots taken from `scope`, which is usually a struct of literals and variables."""
    return _Simplifier().simplify(tree, {SCOPE: scope})


def simplify(tree: Tree) -> Tree:
    return _Simplifier().simplify(tree, {})


class _Simplifier:
    """Gives every binder a new symbol as it goes, so that no substitution can capture a name."""

    def __init__(self) -> None:
        self._definitions: _Names = {}

    def simplify(self, tree: Tree, names: _Names) -> Tree:
        if tree.kind == "local":
            return names.get(tree.value, tree)
        if not tree.children:
            return tree
        if tree.kind == "let":
            bindings: _Names = {}
            names = names.copy()
            for symbol, value in zip(tree.binds, tree.children, strict=False):
                names[symbol] = self._share(self.simplify(value, names), bindings)
            return _let(bindings, self.simplify(tree.children[-1], names))
        symbols = tuple(Symbol() for _ in tree.binds)
        if symbols:
            names = names | dict(zip(tree.binds, map(local, symbols), strict=True))
        children = tuple([self.simplify(child, names) for child in tree.children])
        if tree.kind == "block" and not any(symbols[-1] in child.free for child in children):
            symbols = symbols[:1]
        return self._fold(Tree(tree.kind, children, tree.value, symbols, tree.spelling))

    def _share(self, tree: Tree, bindings: _Names) -> Tree:
        """An atom that stands for `tree`. A struct's members get their own, so it need not be built to be read."""
        if tree.is_atom or (tree.kind == "extend" and not tree.fallible):
            return tree
        if tree.kind == "struct":
            tree = tree.over([self._share(member, bindings) for member in tree.children])
        symbol = Symbol()
        bindings[symbol] = self._definitions[symbol] = tree
        return local(symbol)

    def _definition(self, tree: Tree) -> Tree:
        return self._definitions.get(tree.value, tree) if tree.kind == "local" else tree

    def _fold(self, tree: Tree) -> Tree:
        first, *others = tree.children
        known = self._definition(first)
        match tree.kind:
            case "field" | "index" | "required":
                return self._member(tree, known) or tree
            case "struct" | "list" if all(child.kind == "literal" for child in tree.children):
                values = [child.value for child in tree.children]
                return literal(values if tree.kind == "list" else dict(zip(tree.value, values, strict=True)))
            case "guard" if type_of(known) and not first.fallible:
                return _NULL if type_of(known) == "null" else others[0]
            case "array" if type_of(known) == "array":
                return first
            case "if" if first.is_scalar:
                return others[0] if is_true(first.value) else others[1]
            case "or" | "and" if first.is_scalar:
                return first if is_true(first.value) == (tree.kind == "or") else others[0]
            case "call" if tree.value in FOLDS and stored_source(known) is not None:
                # Folds over one stored list can share a pass only if they can be seen to read it.
                return tree.over([known])
            case "call" if FUNCTIONS[tree.value].timed:
                return tree
            case "call" | "arithmetic" | "order" | "equal" | "not" if all(child.is_scalar for child in tree.children):
                # An error is left for the time, if it comes, when this is evaluated.
                with suppress(ExpressionError):
                    return literal(compile_tree(tree)())
        return tree

    def _member(self, access: Tree, owner: Tree) -> Tree | None:
        step = access.value[0] if access.kind == "required" else access.value
        # These may be mistakes, which `mistakes.guarded` must still be able to see.
        is_suspect = is_bare_item(access) or access.spelling == "quoted"
        missing = None if access.kind == "required" or is_suspect else _NULL
        if owner.kind == "literal":
            value = owner.value
            if isinstance(step, str):
                return literal(value[step]) if type(value) is dict and step in value else missing
            return literal(value[step]) if type(value) is list and -len(value) <= step < len(value) else None
        if owner.kind == "extend" and isinstance(step, str):
            scope, further = owner.children
            names = further.value  # A struct's names, or the object that it was folded into.
            return self._fold(access.over([further if step in names else scope]))
        if owner.kind != "struct" or not isinstance(step, str):
            return None
        bindings: _Names = {}
        if owner.fallible:
            owner = self._definition(self._share(owner, bindings))
        member = owner.members.get(step, missing)
        return member and _let(bindings, member)


def _let(bindings: _Names, body: Tree) -> Tree:
    """`body` after the bindings, less those that make no difference."""
    kept: _Names = {}
    needed = set(body.free)
    for symbol, value in reversed(bindings.items()):
        if symbol not in needed and not value.fallible:
            continue
        needed |= value.free
        if not kept and value.depth + body.depth < MAX_DEPTH and (inlined := _inline(symbol, value, body)):
            body = inlined
        else:
            kept[symbol] = value
    return Tree("let", (*reversed(kept.values()), body), binds=tuple(reversed(kept))) if kept else body


def _inline(symbol: Symbol, value: Tree, body: Tree) -> Tree | None:
    """`body` with `value` in place of `symbol`, if that is the first thing it evaluates, and it does so only once."""
    if body.kind == "local":
        return value if body.value is symbol else None
    if not body.children or body.kind in ("block", "quote", "extend"):
        return None
    first, *others = body.children
    if any(symbol in other.free for other in others) or not (inlined := _inline(symbol, value, first)):
        return None
    return body.over([inlined, *others])
