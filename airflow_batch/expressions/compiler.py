"""Writes a tree as Python source.

A tree becomes one Python expression, with `:=` for what it uses twice. Each projection becomes a function of a block
of items, which serves a plain list and a `LazyList` alike. Users' text enters the source only through `repr`.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from airflow_batch.dates import zoned
from airflow_batch.expressions import operators
from airflow_batch.expressions.arithmetic import ARITHMETIC
from airflow_batch.expressions.folds import FOLDS
from airflow_batch.expressions.functions import FUNCTIONS, Function
from airflow_batch.expressions.inference import type_of
from airflow_batch.expressions.source import Entry, Module, closure, display, has_type, indented
from airflow_batch.expressions.tree import NOW, Symbol, Tree
from airflow_batch.values import NUMBERS

_CLOCK = "(_clock.text if _monotonic() < _clock.expiry else _clock.tick())"
_MAX_INLINE_DEPTH = 20
"""Python allows 200 nested brackets, and a node opens several. What lies deeper gets a function of its own."""


def compile_tree(tree: Tree, *parameters: str, deferring: bool = False) -> Callable[..., Any]:
    """A function of these variables. With `deferring`, a `LazyList` that it returns may raise errors when read."""
    compiler = Compiler()
    *steps, result = compiler.steps(tree, deferring)
    return compiler.load([f"def _main({', '.join(parameters)}):", *indented([*steps, f"return {result}"])], "_main")


class Compiler(Module):
    def __init__(self) -> None:
        super().__init__()
        self._names: dict[Symbol, str] = {}
        self._depth = 0
        self._objects: frozenset[str] = frozenset()
        """The names that are known, at this point in the code, to hold objects."""
        self._optimistic = False
        """Whether a missing field may raise KeyError or TypeError: see `loop`."""

    def value(self, tree: Tree, deferring: bool = False) -> str:
        """Source for the tree's value, which needs no brackets around it.

        `deferring` promises that a `LazyList` will be read to its end, so that its errors need not be looked for now.
        """
        if self._depth >= _MAX_INLINE_DEPTH and tree.children and tree.kind != "block":
            name, captured = self._define(tree, [], lambda: [f"return {self.value(tree, deferring)}"])
            return f"{name}({', '.join(captured)})"
        self._depth += 1
        write = getattr(self, f"_{tree.kind}")
        source: str = write(tree, deferring) if tree.kind in ("each", "flatten", "array", "let") else write(tree)
        self._depth -= 1
        return source

    def steps(self, tree: Tree, deferring: bool = False) -> list[str]:
        """Statements, and last the source for the tree's value. Where they can be used, they are the faster form."""
        if tree.kind == "let":
            pairs = zip(map(self._name, tree.binds), tree.children, strict=False)
            return [f"{name} = {self.value(value)}" for name, value in pairs] + self.steps(tree.children[-1], deferring)
        if tree.kind != "call" or tree.value != "merge" or tree.children[0].kind == "struct":
            return [self.value(tree, deferring)]
        name, ((_, first), *others) = self.fresh(), self._merged(tree)
        updates = [f"{name}[{key}] = {value}" if key else f"{name} |= {value}" for key, value in others]
        return [f"{name} = {first}.copy()", *updates, name]

    def loop(self, targets: str, items: str, body: Callable[[], list[str]], optimistic: bool = True) -> list[str]:
        """A `for` statement. An optimistic one reads fields unchecked, until an item lacks one.

        That item is then done again, so the body must read its fields before it has any effect.
        """
        careful = indented(body())
        if not optimistic:
            return [f"for {targets} in {items}:", *careful]
        self._optimistic = True
        quick = indented(body())
        self._optimistic = False
        return [
            f"_rest = _iter({items})",
            "try:",
            *indented([f"for {targets} in _rest:", *quick]),
            "except (KeyError, TypeError):",
            *indented([f"for {targets} in _chain([({targets})], _rest):", *careful]),
        ]

    def test(self, tree: Tree) -> str:
        """Source that Python finds true if JMESPath finds the tree's value true."""
        if tree.is_scalar:
            return str(operators.is_true(tree.value))
        if tree.kind in ("or", "and") and self._depth < _MAX_INLINE_DEPTH:
            self._depth += 1
            source = f"({self.test(tree.children[0])} {tree.kind} {self.test(tree.children[1])})"
            self._depth -= 1
            return source
        if tree.kind in ("order", "each") or type_of(tree) not in (None, "number"):
            return self.value(tree)
        first, name = self._hold(tree)
        return f"({first} or _type({name}) in _NUMBERS)"

    def _hold(self, tree: Tree, deferring: bool = False) -> tuple[str, str]:
        """Source for the first use of a value, and a name for the later ones."""
        if tree.is_atom:
            name = self.constant(tree.value) if tree.kind == "literal" else self.value(tree)
            return name, name
        name = self.fresh()
        return f"({name} := {self.value(tree, deferring)})", name

    def _values(self, trees: Iterable[Tree]) -> str:
        return ", ".join([self.value(tree) for tree in trees])

    def fix_clock(self) -> str:
        """A statement after which `now()` is the time that it has read."""
        return f"{self._name(NOW)} = {_CLOCK}"

    def _name(self, symbol: Symbol) -> str:
        return self._names.setdefault(symbol, self.fresh("local"))

    def _define(self, tree: Tree, parameters: list[str], body: Callable[[], list[str]]) -> tuple[str, list[str]]:
        """Writes a function. Gives its name, and the arguments that must come before those for `parameters`."""
        free = [name for name in tree.free if name is not NOW]
        captured = sorted(name if isinstance(name, str) else self._names[name] for name in free)
        outer = self._depth, self._optimistic, self._objects, self._names.copy() if NOW in tree.free else self._names
        arguments = captured.copy()
        if NOW in tree.free and tree.kind != "quote":
            # The time is fixed outside, so that a lazy projection is the same whenever it is read.
            arguments.append(self._now(tree))
            captured.append(self._name(NOW))
        self._depth, self._optimistic, name = 0, False, self.fresh("function")
        lines = body()
        self._depth, self._optimistic, self._objects, self._names = outer
        self.definitions += [f"def {name}({', '.join(captured + parameters)}):", *indented(lines)]
        return name, arguments

    # One method for each kind of tree.

    def _literal(self, tree: Tree) -> str:
        if not tree.is_scalar or (type(tree.value) is int and tree.value.bit_length() > 64):
            return self.constant(tree.value)
        return f"({tree.value!r})" if type(tree.value) in NUMBERS else repr(tree.value)

    def _variable(self, tree: Tree) -> str:
        return str(tree.value)

    def _local(self, tree: Tree) -> str:
        if tree.value not in self._names:
            raise ValueError("A tree needs its scope and its root before it can be compiled: see bind and apply.")
        return self._names[tree.value]

    def _now(self, tree: Tree) -> str:
        return self._names.get(NOW, _CLOCK)

    def _let(self, tree: Tree, deferring: bool) -> str:
        pairs = zip(map(self._name, tree.binds), tree.children, strict=False)
        steps = [f"({name} := {self.value(value)}) is {name}" for name, value in pairs]
        return f"({' and '.join(steps)} and {self.value(tree.children[-1], deferring)})"

    def _field(self, tree: Tree) -> str:
        if self._optimistic and tree.children[0].kind in ("field", "local", "variable"):
            return f"{self.value(tree.children[0])}[{tree.value!r}]"
        first, name = self._hold(tree.children[0])
        lookup = f"{name}.get({tree.value!r})"
        return lookup if name in self._objects else f"({lookup} if _type({first}) is _dict else None)"

    def _attribute(self, tree: Tree) -> str:
        return f"{self.value(tree.children[0])}.{tree.value}"

    def _index(self, tree: Tree) -> str:
        first, name = self._hold(tree.children[0])
        long_enough = f"_len({name}) > {tree.value if tree.value >= 0 else -tree.value - 1}"
        return (
            f"({name}[{tree.value}] if _type({first}) is _list and {long_enough} else _item_at({name}, {tree.value}))"
        )

    def _required(self, tree: Tree) -> str:
        (first, name), step = self._hold(tree.children[0]), repr(tree.value[0])
        otherwise = f"_required({name}, *{tree.value!r})"
        return f"({name}[{step}] if _type({first}) is _dict and {step} in {name} else {otherwise})"

    def _slice(self, tree: Tree) -> str:
        first, name = self._hold(tree.children[0])
        bounds = ":".join(map(repr, tree.value))
        is_plain = has_type(first, name, ["array", "string"])
        return f"({name}[{bounds}] if {is_plain} else _sliced({name}, *{tree.value!r}))"

    def _flatten(self, tree: Tree, deferring: bool) -> str:
        return f"_flatten({self.value(tree.children[0], deferring)})"

    def _members(self, tree: Tree) -> str:
        first, name = self._hold(tree.children[0])
        return f"([*{name}.values()] if _type({first}) is _dict else None)"

    def _array(self, tree: Tree, deferring: bool) -> str:
        first, name = self._hold(tree.children[0], deferring)
        return f"({name} if _type({first}) is _list else _checked_array({name}, {tree.value!r}))"

    def _each(self, tree: Tree, deferring: bool) -> str:
        items, block = tree.children
        first, name = self._hold(items, deferring=True)
        function, captured = self._loop(block)
        lazy = f"_project({name}, {closure(function, captured)}, {block.fallible}, {len(block.binds) > 1})"
        if tree.fallible and not deferring:
            lazy = f"_settled({lazy})"
        if tree.value == "slice":  # A slice of text is one value, to which the rest of the path applies.
            one = f"_item_at({function}({', '.join([*captured, f'[{name}]'])}), 0)"
            is_bare = block.children[1].kind == "local" and block.children[1].value in block.binds
            lazy = f"({name if is_bare else one} if _type({name}) is _str else {lazy})"
        return f"({function}({', '.join([*captured, name])}) if _type({first}) is _list else {lazy})"

    def _block(self, tree: Tree) -> str:
        return closure(*self._loop(tree))

    def _loop(self, block: Tree) -> tuple[str, list[str]]:
        targets = ", ".join(map(self._name, reversed(block.binds)))
        items, parameters = ("_enumerate(_items, _start)", ["_start=0"]) if block.binds[1:] else ("_items", [])
        kinds = [node.kind for node in block.walk()]
        # Only the innermost loops are written twice, or the code would double with each level.
        optimistic = "field" in kinds and kinds.count("block") == 1

        def body() -> list[str]:
            loop = self.loop(targets, items, partial(self._step, block), optimistic)
            return ["_results = []", *loop, "return _results"]

        return self._define(block, ["_items", *parameters], body)

    def _step(self, block: Tree) -> list[str]:
        condition, result = block.children
        *steps, kept = self.steps(result)
        if block.value or type_of(result) not in (None, "null"):
            steps.append(f"_results.append({kept})")
        else:
            steps.append(f"if (_result := {kept}) is not None: _results.append(_result)")
        if condition.is_scalar and condition.value is True:
            return steps
        return [f"if {self.test(condition)}:", *indented(steps)]

    def _list(self, tree: Tree) -> str:
        return f"[{self._values(tree.children)}]"

    def _struct(self, tree: Tree) -> str:
        return display(self._entries(tree))

    def _entries(self, struct: Tree) -> list[Entry]:
        return [(repr(name), self.value(member)) for name, member in struct.members.items()]

    def _extend(self, tree: Tree) -> str:
        return f"({self.value(tree.children[0])} | {self.value(tree.children[1])})"

    def _guard(self, tree: Tree) -> str:
        first, name = self._hold(tree.children[0])
        result = self.value(tree.children[1])
        return result if name in self._objects else f"(None if {first} is None else {result})"

    def _or(self, tree: Tree) -> str:
        first, name = self._hold(tree.children[0])
        return f"({name} if {first} or _type({name}) in _NUMBERS else {self.value(tree.children[1])})"

    def _and(self, tree: Tree) -> str:
        first, name = self._hold(tree.children[0])
        return f"({self.value(tree.children[1])} if {first} or _type({name}) in _NUMBERS else {name})"

    def _not(self, tree: Tree) -> str:
        return f"(not {self.test(tree.children[0])})"

    def _if(self, tree: Tree) -> str:
        test, then, otherwise = tree.children
        return f"({self.value(then)} if {self.test(test)} else {self.value(otherwise)})"

    def _equal(self, tree: Tree) -> str:
        left, right = sorted(tree.children, key=lambda operand: operand.is_scalar)
        if "string" in (type_of(left), type_of(right)) or type_of(left) == type_of(right) == "number":
            return f"({self.value(left)} == {self.value(right)})"
        if not right.is_scalar:
            return f"_equal({self._values(tree.children)})"
        first, name = self._hold(left)
        if type(right.value) not in NUMBERS:
            return f"({first} is {right.value})"
        not_boolean = f" and {name} is not {bool(right.value)}" if right.value in (0, 1) else ""
        return f"({first} == {self.value(right)}{not_boolean})"

    def _order(self, tree: Tree) -> str:
        kinds = [type_of(operand) for operand in tree.children]
        kind = "string" if "string" in kinds else "number"
        texts = [operand.value for operand in tree.children if operand.is_scalar and type(operand.value) is str]
        if kind == "string" and all(map(zoned, texts)):  # Both may be times with a zone.
            return f"_order({tree.value!r}, {self._values(tree.children)})"
        checks, names = [], []
        for operand, known in zip(tree.children, kinds, strict=True):
            if known == kind and operand.is_scalar:
                names.append(self.value(operand))
            else:
                first, name = self._hold(operand)
                checks.append(f"({has_type(first, name, [kind])})")
                names.append(name)
        # `&` evaluates both operands, which the general case needs.
        general = f"_order({tree.value!r}, {', '.join(names)})"
        return f"({f' {tree.value} '.join(names)} if {' & '.join(checks) or True} else {general})"

    def _arithmetic(self, tree: Tree) -> str:
        return f"{self.constant(ARITHMETIC[tree.value])}({self._values(tree.children)})"

    def _call(self, tree: Tree) -> str:
        function = FUNCTIONS[tree.value]
        if function.name == "merge":
            return display(self._merged(tree))
        if function.name == "not_null" and len(tree.children) == 2 and not tree.children[1].fallible:
            first, name = self._hold(tree.children[0])
            return f"({name} if {first} is not None else {self.value(tree.children[1])})"
        given = tree.children[: len(function.parameters)] if function.timed else tree.children
        arguments = [self._argument(function, *numbered) for numbered in enumerate(given)]
        arguments += map(self.value, tree.children[len(given) :])
        if function.inline:
            return function.inline.format(*arguments)
        return f"{self.constant(function.implementation)}({', '.join(arguments)})"

    def _argument(self, function: Function, position: int, tree: Tree) -> str:
        kinds, known = function.parameter(position).types, type_of(tree)
        if kinds in (("any",), ("expression",)) or (known in kinds and known != "array"):
            return self.value(tree)
        first, name = self._hold(tree, deferring=function.name in FOLDS)
        return f"({name} if {has_type(first, name, kinds)} else {self.constant(function.admit)}({position}, {name}))"

    def _merged(self, tree: Tree) -> list[Entry]:
        outer, entries = self._objects, []
        for position, argument in enumerate(tree.children):
            if argument.kind == "guard" and argument.children[0].is_atom:
                operand, result = argument.children
                argument = result if self.value(operand) in self._objects else argument
            if argument.kind == "struct":
                entries += self._entries(argument)
            else:
                entries.append(("", self._argument(FUNCTIONS["merge"], position, argument)))
                if argument.is_atom:
                    self._objects |= {self.value(argument)}
        self._objects = outer
        return entries

    def _invoke(self, tree: Tree) -> str:
        return f"{self.constant(tree.value)}({self._values(tree.children)})"

    def _quote(self, tree: Tree) -> str:
        root = self._name(tree.binds[0])
        function, captured = self._define(tree, [root], lambda: [f"return {self.value(tree.children[0])}"])
        return f"_Formula({', '.join([function, *captured])})"

    def _once(self, tree: Tree) -> str:
        once = self.constant(tree.value)
        return f"({once}.value if {once}.ready else {once}.compute())"

    def _cell(self, tree: Tree) -> str:
        return "[]"

    def _memo(self, tree: Tree) -> str:
        cell, operand = map(self.value, tree.children)
        return f"({cell}[0] if {cell} else _remember({cell}, {operand}))"
