"""The tree that expressions and templates are parsed into.

Unlike JMESPath's own, it has no implicit current value: each node names its operands, so that a subtree can be
moved, folded or compiled by itself.

| kind | children | value |
|---|---|---|
| literal, variable, local | | the value, a Python name, a `Symbol` |
| now | | |
| let | a value for each of `binds`, then the body | |
| field, index, slice | the operand | a name, a position, three bounds |
| attribute | a struct that stands for a record: see `fields` | a Python name |
| required | the operand | a name or position, the path before it, the whole path |
| flatten, members, not | the operand | |
| array | an operand that must be one | what to call it if it is not |
| each | a list, a block | "slice" if the list is a slice, which may be of a text |
| block | a condition, a result; `binds` the item and perhaps its index | whether null results are kept |
| list, struct | the members | a struct's names |
| extend | the scope, a struct of further roots | |
| guard | an operand, the result unless that is null | |
| or, and, if, equal | the operands | |
| order, arithmetic | the operands | the operator |
| call, invoke | the arguments, and perhaps a time limit | a function's name, a Python callable |
| quote | an expression; `binds` its root | |
| once | | a `hoisting.Once` |
| memo | a cell, the operand whose value it keeps | |
| cell | | |
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_batch.columns import Columns


class Symbol:
    """The name of a value within a tree."""


SCOPE, ROOT, NOW = Symbol(), Symbol(), Symbol()

_NOTHING: frozenset[Any] = frozenset()
_FALLIBLE = frozenset({"required", "array", "order", "arithmetic", "call", "invoke", "once"})


@dataclass(frozen=True, eq=False, slots=True)
class Tree:
    kind: str
    children: tuple["Tree", ...] = ()
    value: Any = None
    binds: tuple[Symbol, ...] = ()
    spelling: str = ""
    """How a field that starts a path was written: "bare" as in `a`, "quoted" as in `"a"`, or "explicit" as in `@.a`."""
    columns: Columns | None = None
    """Of a variable that holds a table's row."""
    free: frozenset[Symbol | str] = field(init=False, repr=False)
    """What the tree's value depends on: symbols bound outside it, variables' names, and NOW."""
    fallible: bool = field(init=False, repr=False)
    """Whether evaluating it can raise an error."""
    depth: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # One plain loop, since parsing a folder of pipelines makes tens of thousands of trees.
        free, fallible, depth = _NOTHING, self.kind in _FALLIBLE, 0
        for child in self.children:
            free = free | child.free if free else child.free
            fallible, depth = fallible or child.fallible, max(depth, child.depth)
        if self.binds:
            free = free.difference(self.binds) | (self.children[0].free if self.kind == "let" else _NOTHING)
        elif self.kind in ("local", "variable", "now"):
            free = frozenset([NOW if self.kind == "now" else self.value])
        object.__setattr__(self, "free", free)
        object.__setattr__(self, "fallible", fallible)
        object.__setattr__(self, "depth", depth + 1)

    @property
    def is_atom(self) -> bool:
        """Whether it costs nothing to evaluate again."""
        return self.kind in ("literal", "variable", "local")

    @property
    def is_scalar(self) -> bool:
        """Whether it is a literal that is neither an array nor an object."""
        return self.kind == "literal" and (self.value is None or type(self.value) in (str, int, float, bool))

    @property
    def members(self) -> dict[str, "Tree"]:
        """Of a struct."""
        return dict(zip(self.value, self.children, strict=True))

    def over(self, children: Iterable["Tree"]) -> "Tree":
        """The same node with other children."""
        return Tree(self.kind, tuple(children), self.value, self.binds, self.spelling)

    def walk(self) -> Iterator["Tree"]:
        pending = [self]
        while pending:
            yield (tree := pending.pop())
            pending.extend(reversed(tree.children))


def literal(value: Any) -> Tree:
    """Any value, which is not copied."""
    return Tree("literal", value=value)


def variable(python_name: str) -> Tree:
    """A local of the generated function."""
    return Tree("variable", value=python_name)


def local(symbol: Symbol) -> Tree:
    return Tree("local", value=symbol)


def struct(members: Mapping[str, Tree]) -> Tree:
    """An object, which is built only if it is used whole."""
    return Tree("struct", tuple(members.values()), tuple(members))


def path(*names: str, start: Symbol = SCOPE) -> Tree:
    """What these fields lead to, or null."""
    tree = local(start)
    for name in names:
        tree = Tree("field", (tree,), name)
    return tree


def apply(expression: Tree, root: Tree) -> Tree:
    """`expression` with its root supplied. The root is evaluated once, and its errors count even if it is not used."""
    return Tree("let", (root, expression), binds=(ROOT,))


def quote(expression: Tree) -> Tree:
    """Evaluates to `expression` as a `Formula`."""
    return Tree("quote", (expression,), binds=(ROOT,))


def unquote(quoted: Tree) -> Tree:
    return quoted.children[0]


def invoke(function: Callable[..., Any], *arguments: Tree) -> Tree:
    """The result of a Python function, which must depend on its arguments alone."""
    return Tree("invoke", arguments, function)


def as_array(tree: Tree, name: str) -> Tree:
    """`tree`, or an error that calls it `name` if it is not an array."""
    return Tree("array", (tree,), name)


def select(items: Tree, condition: Tree) -> Tree:
    """The items, nulls included, that pass a condition with the roots `item` and `index`."""
    item, index = Symbol(), Symbol()
    test = apply(condition, struct({"item": local(item), "index": local(index)}))
    return Tree("each", (items, Tree("block", (test, local(item)), True, (item, index))))


def is_constant(bound_tree: Tree) -> bool:
    """Whether it has the same value whenever it is evaluated."""
    return not bound_tree.free


def variables_in(bound_tree: Tree) -> set[str]:
    return {name for name in bound_tree.free if isinstance(name, str)}
