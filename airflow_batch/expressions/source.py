"""Generated Python: the names that it can use, pieces of its syntax, and how it is loaded."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, count
from typing import Any

from airflow_batch.expressions import operators, streams
from airflow_batch.values import NUMBERS

Entry = tuple[str, str]
"""Source for a key and its value or, without a key, for an object to merge in."""


class Formula(partial[Any]):
    """An expression whose `{{ }}` values are fixed. Call it with its root."""


def _remember(cell: list[Any], value: Any) -> Any:
    cell.append(value)
    return value


_RUNTIME: dict[str, Any] = {
    f"_{helper.__name__}": helper
    for helper in (
        *(type, len, iter, chain, enumerate, bool, int, float, str, list, dict, partial, time.monotonic, Formula),
        *(operators.equal, operators.order, operators.required, operators.checked_array),
        *(streams.project, streams.flatten, streams.sliced, streams.item_at, streams.settled),
    )
} | {"_NUMBERS": NUMBERS, "_clock": operators.Clock(), "_remember": _remember}
_CLASSES = {"string": ["_str"], "number": ["_int", "_float"], "boolean": ["_bool"], "object": ["_dict"]}
_CLASSES |= {"array": ["_list"]}


class Module:
    def __init__(self) -> None:
        self._namespace = _RUNTIME.copy()
        self._numbers = count()
        self.definitions: list[str] = []
        """The lines of the functions that the expressions call."""

    def fresh(self, hint: str = "t") -> str:
        return f"_{hint}_{next(self._numbers)}"

    def constant(self, value: Any) -> str:
        self._namespace[name := self.fresh("constant")] = value
        return name

    def load(self, lines: list[str], function_name: str) -> Callable[..., Any]:
        exec(compile("\n".join(self.definitions + lines), "<airflow-batch>", "exec"), self._namespace)
        function: Callable[..., Any] = self._namespace[function_name]
        return function


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def display(entries: list[Entry]) -> str:
    return "{" + ", ".join(f"{key}: {value}" if key else f"**{value}" for key, value in entries) + "}"


def closure(function: str, captured: list[str]) -> str:
    return f"_partial({function}, {', '.join(captured)})" if captured else function


def has_type(first: str, name: str, kinds: Iterable[str]) -> str:
    classes = [python_class for kind in kinds for python_class in _CLASSES.get(kind, [])]
    return " or ".join(f"_type({name if position else first}) is {cls}" for position, cls in enumerate(classes))
