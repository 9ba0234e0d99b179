"""Evaluates trees: by themselves, or as parts of a generated function."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from airflow_batch.columns import Columns
from airflow_batch.expressions.binding import bind, simplify
from airflow_batch.expressions.compiler import Compiler, compile_tree
from airflow_batch.expressions.hoisting import hoist, run
from airflow_batch.expressions.mistakes import guarded
from airflow_batch.expressions.parsing import parse_expression
from airflow_batch.expressions.pushdown import as_filter, use_pushdowns
from airflow_batch.expressions.shapes import with_columns
from airflow_batch.expressions.streams import Projected
from airflow_batch.expressions.tables import checked, row
from airflow_batch.expressions.tree import Tree, apply, literal, struct, variable


class Program:
    """Writes a Python function around bound trees. The names that it makes start with an underscore."""

    def __init__(self) -> None:
        self._compiler = Compiler()
        self._lines: list[str] = []
        self._indent = ""

    def line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """Writes `header`, and indents the lines that are written meanwhile."""
        self.line(header)
        outer, length = self._indent, len(self._lines)
        self._indent += "    "
        yield
        if len(self._lines) == length:
            self.line("pass")
        self._indent = outer

    def constant(self, value: Any) -> str:
        """A name for any Python object."""
        return self._compiler.constant(value)

    def fresh(self, hint: str = "value") -> str:
        """A name that nothing else has."""
        return self._compiler.fresh(re.sub(r"[^A-Za-z0-9]", "", hint))

    def fix_clock(self) -> None:
        """Reads the time here, for every `now()` that is written later."""
        self.line(self._compiler.fix_clock())

    def value(self, bound_tree: Tree) -> str:
        """A Python expression for the tree's value, to be used once, in the next line, and not in a comprehension."""
        *steps, result = self._compiler.steps(prepared(bound_tree))
        for step in steps:
            self.line(step)
        return result

    def test(self, bound_tree: Tree) -> str:
        """The same, as a condition."""
        return self._compiler.test(prepared(bound_tree))

    @property
    def source(self) -> str:
        return "\n".join(self._compiler.definitions + self._lines)

    def build(self, function_name: str) -> Callable[..., Any]:
        return self._compiler.load(self._lines, function_name)


def prepared(tree: Tree) -> Tree:
    """A bound tree, made ready to be compiled and then evaluated many times."""
    return hoist(use_pushdowns(with_checks(tree)), repeated=True)


def with_checks(bound_tree: Tree) -> Tree:
    """The tree with its checks of columns and mistakes."""
    return guarded(checked(simplify(bound_tree))[0])


def evaluate(bound_tree: Tree) -> Any:
    """The value of a tree without variables. If that is itself a `LazyList`, its errors come when it is read."""
    tree, shape = checked(simplify(bound_tree))
    tree = use_pushdowns(guarded(tree))
    value = tree.value if tree.kind == "literal" else run(tree, deferring=True)
    if isinstance(value, Projected) and tree.children:
        value.as_filter = as_filter(tree)
    return with_columns(value, shape)


def search(text: str, data: Any) -> Any:
    """The value of an expression whose root is `data`."""
    return evaluate(bind(apply(parse_expression(text), literal(data)), struct({})))


def compile_expression(expression: Tree | str, columns: Columns | None = None) -> Callable[[Any], Any]:
    """An expression as a function of its root, which may be a row with these columns."""
    tree = parse_expression(expression) if isinstance(expression, str) else expression
    return compile_tree(prepared(bind(apply(tree, row(variable("root"), columns)), struct({}))), "root")
