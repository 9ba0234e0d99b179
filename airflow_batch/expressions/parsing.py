"""Turns the text of expressions, conditions and templates into trees."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NoReturn

from airflow_batch.errors import did_you_mean, plural
from airflow_batch.expressions import errors
from airflow_batch.expressions.functions import FUNCTIONS
from airflow_batch.expressions.growth import limited
from airflow_batch.expressions.syntax import Node, check_depth, read_expression, read_template
from airflow_batch.expressions.tree import ROOT, SCOPE, Symbol, Tree, as_array, invoke, literal, local, path, struct
from airflow_batch.values import to_text

Join = Callable[[list[tuple[Any, bool]]], Any]

_ORDERINGS = {"lt": "<", "lte": "<=", "gt": ">", "gte": ">="}
_PATH_STEPS = ("field", "index", "slice", "subexpression", "index_expression")
"""These use the current value once, so it needs no name."""
_PLAIN_PATH = re.compile(r"\{\{ ?[\w.-]{1,200} ?\}\}")
_BARE_NAME = re.compile(r"[\w-]+", re.ASCII)


def parse_expression(text: str) -> Tree:
    """An expression whose root is supplied later, by `apply` or by calling its `Formula`."""
    return _Lowering(text, local(ROOT)).whole(read_expression(text))


def parse_condition(text: str, roots: Iterable[str] = ()) -> Tree:
    """An expression whose root is the scope, and `roots` besides. Those are fields of the root given to `apply`."""
    root = local(SCOPE)
    if further := {name: path(name, start=ROOT) for name in roots}:
        root = Tree("extend", (root, struct(further)))
    # `calls` is a root of the conditions in a pipeline's tests.
    return _Lowering(text, root).whole(read_expression(text, id_roots=("stages", "calls")))


def parse_call(text: str, arities: Mapping[str, tuple[int, ...]]) -> tuple[str, list[Tree]]:
    """The name and the arguments of a text that must be one call of a function that the caller implements."""
    node, lowering = read_expression(text), _Lowering(text, local(ROOT))
    if node["type"] != "function_expression":
        raise errors.ExpressionSyntaxError(f"{text!r} must be one call of {', '.join(arities)}.")
    name = lowering.known_name(node, arities)
    if len(node["children"]) not in arities[name]:
        counts = " or ".join(map(str, arities[name]))
        lowering.fail(errors.ArityError, f"{name}() takes {counts} argument, not {len(node['children'])}.", node)
    return name, [lowering.whole(argument) for argument in node["children"]]


def has_template(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(has_template, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and "{{" in value


def parse_template(value: Any, join: Join | None = None) -> Tree:
    """A JSON value whose strings may hold `{{ }}`. With `join`, each string is that function of its pieces."""
    if isinstance(value, str):
        return _parse_plain_path(value, join) if _PLAIN_PATH.fullmatch(value) else _parse_text(value, join)
    if not isinstance(value, dict | list) or not (join or has_template(value)):
        return literal(value)
    if isinstance(value, dict):
        tree = struct({name: parse_template(member, join) for name, member in value.items()})
    else:
        tree = Tree("list", tuple([parse_template(member, join) for member in value]))
    check_depth(tree.depth)
    return tree


def _parse_text(text: str, join: Join | None) -> Tree:
    pieces: list[tuple[Tree, bool]] = []
    position = 0
    while (opening := text.find("{{", position)) >= 0:
        if opening > position:
            pieces.append((literal(text[position:opening]), False))
        node, position = read_template(text, opening)
        pieces.append((_strict(_Lowering(text, local(SCOPE)).whole(node)), True))
    if position < len(text) or not pieces:
        pieces.append((literal(text[position:]), False))
    trees, are_values = zip(*pieces, strict=True)
    if join:
        return invoke(partial(_joined, join, are_values), *trees)
    if len(pieces) == 1:
        return pieces[0][0]
    return Tree("call", tuple(Tree("call", (t,), "to_string") if is_value else t for t, is_value in pieces), "concat")


_parse_plain_path = lru_cache(1024)(_parse_text)
"""Most templates are the same few paths, whose trees bind no names and so can stand in any number of places."""


def _joined(join: Join, are_values: tuple[bool, ...], *pieces: Any) -> Any:
    return join(list(zip(pieces, are_values, strict=True)))


def _strict(tree: Tree) -> Tree:
    """If `tree` is a plain path, one that fails where a step is missing."""
    steps: list[str | int] = []
    start = tree
    while start.kind in ("field", "index"):
        steps.insert(0, start.value)
        start = start.children[0]
    if start.kind != "local":
        return tree
    spelt = [
        f"[{s}]" if isinstance(s, int) else f".{s if _BARE_NAME.fullmatch(s) else to_text([s])[1:-1]}" for s in steps
    ]
    for count, step in enumerate(steps):
        start = Tree("required", (start,), (step, "".join(spelt[:count])[1:], "".join(spelt).removeprefix(".")))
    return start


@dataclass
class _Lowering:
    """From jmespath's nodes, which work on an implicit current value, to trees."""

    text: str
    root: Tree
    depth: int = 0

    def whole(self, node: Node) -> Tree:
        return limited(self.lower(node, self.root))

    def lower(self, node: Node, current: Tree) -> Tree:
        self.depth += 1
        check_depth(self.depth)
        tree = self._lower(node, current)
        check_depth(tree.depth)
        self.depth -= 1
        return tree

    def _lower(self, node: Node, current: Tree) -> Tree:
        kind, children, value = node["type"], node["children"], node.get("value")
        match kind:
            case "identity" | "current":
                return current
            case "root":
                return self.root
            case "literal":
                return literal(value)
            case "template":
                return _strict(replace(self, root=local(SCOPE)).whole(children[0]))
            case "field" | "index":
                return Tree(kind, (current,), value, spelling=node.get("spelling", ""))
            case "slice":
                if children[2] == 0:
                    self.fail(errors.InvalidValueError, "A slice's step cannot be 0.", node)
                return Tree(kind, (current,), tuple(children))
            case "subexpression" | "index_expression" | "pipe":
                for child in children:
                    current = self._step(child, current, piped=kind == "pipe")
                return current
            case "projection" | "filter_projection" | "value_projection":
                items = self.lower(children[0], current)
                if kind == "value_projection":
                    items = Tree("members", (items,))
                is_slice = kind == "projection" and _ends_in_slice(children[0])
                return Tree("each", (items, self._block(*children[1:])), "slice" if is_slice else None)
            case "or_expression" | "and_expression":
                operands = []
                while node["type"] == kind:
                    node, last = node["children"]
                    operands.append(self.lower(last, current))
                return _balanced(kind.removesuffix("_expression"), [self.lower(node, current), *reversed(operands)])
            case "multi_select_dict":
                members = {pair["value"]: self.lower(pair["children"][0], current) for pair in children}
                return Tree("guard", (current, struct(members)))
            case "function_expression":
                return self._call(node, current)
            case "expref":
                self.fail(errors.InvalidTypeError, "An &expression is only for functions such as sort_by.", node)
        trees = tuple([self.lower(child, current) for child in children])
        if kind == "multi_select_list":
            return Tree("guard", (current, Tree("list", trees)))
        if kind != "comparator":
            return Tree(kind.removesuffix("_expression"), trees, value)
        if value in _ORDERINGS:
            return Tree("order", trees, _ORDERINGS[value])
        return Tree("equal", trees) if value == "eq" else Tree("not", (Tree("equal", trees),))

    def _step(self, node: Node, current: Tree, piped: bool) -> Tree:
        if current.is_atom or (node["type"] in _PATH_STEPS and not piped):
            return self.lower(node, current)
        symbol = Symbol()
        return Tree("let", (current, self.lower(node, local(symbol))), binds=(symbol,))

    def _block(self, result: Node, condition: Node | None = None, keeps_nulls: bool = False) -> Tree:
        item = Symbol()
        test = self.lower(condition, local(item)) if condition else literal(True)
        return Tree("block", (test, self.lower(result, local(item))), keeps_nulls, (item,))

    def _call(self, node: Node, current: Tree) -> Tree:
        name, count = self.known_name(node, FUNCTIONS), len(node["children"])
        function = FUNCTIONS[name]
        if not function.accepts(count):
            given = f"{count} {plural('argument', count)}"
            self.fail(errors.ArityError, f"{name}() cannot take {given}. It is {function.signature}.", node)
        arguments = []
        for position, argument in enumerate(node["children"]):
            if "expression" not in function.parameter(position).types:
                arguments.append(self.lower(argument, current))
            elif argument["type"] == "expref":
                arguments.append(self._block(argument["children"][0], keeps_nulls=True))
            else:
                message = f"Argument {position + 1} of {name}() must start with &, as in &id."
                self.fail(errors.InvalidTypeError, message, node)
        if name == "map":
            return Tree("each", (as_array(arguments[1], "map(): list"), arguments[0]))
        return Tree(name, tuple(arguments)) if name in ("if", "now") else Tree("call", tuple(arguments), name)

    def known_name(self, call: Node, known: Mapping[str, Any]) -> str:
        name: str = call["value"]
        if name not in known:
            self.fail(errors.UnknownFunctionError, f"Unknown function {name}(). {did_you_mean(name, known)}", call)
        return name

    def fail(self, error: type[errors.ExpressionError], message: str, node: Node) -> NoReturn:
        raise error(errors.pointing(message, self.text, node["start"]))


def _ends_in_slice(node: Node) -> bool:
    return bool(node["type"] == "index_expression" and node["children"][-1]["type"] == "slice")


def _balanced(kind: str, operands: list[Tree]) -> Tree:
    """`||` and `&&` are associative, so a long chain of either need not be deep."""
    if len(operands) == 1:
        return operands[0]
    middle = len(operands) // 2
    return Tree(kind, (_balanced(kind, operands[:middle]), _balanced(kind, operands[middle:])))
