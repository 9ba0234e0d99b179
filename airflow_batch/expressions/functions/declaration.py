"""How a function is declared, and how its arguments are checked."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from jmespath.functions import Functions

from airflow_batch.expressions.errors import InvalidTypeError, InvalidValueError, described
from airflow_batch.values import LazyList, Number, kind_of

Keys = Callable[[list[Any]], list[Any]]
"""An `&expression`, as a function gets it: from items to the expression's value for each."""

_Implementation = TypeVar("_Implementation", bound=Callable[..., Any])


@dataclass(frozen=True)
class Parameter:
    name: str
    types: tuple[str, ...]
    """JSON types, or else `any` or `expression`. What an array holds is for the function to check."""


@dataclass(frozen=True)
class Function:
    name: str
    signature: str
    doc: str
    examples: list[tuple[str, Any]]
    """Expressions that need no data, and their results."""
    parameters: tuple[Parameter, ...]
    returns: str
    implementation: Callable[..., Any] | None
    inline: str | None
    """Python source that does the work instead, and uses each argument once, in order."""
    streams: bool
    """Whether it takes a `LazyList` as it is. If not, the list is held in memory."""
    alternative: str
    """What to do instead, if the list is too large to hold."""
    timed: bool
    """Whether it takes a time limit after its arguments: see `with_time_limit`."""

    @property
    def standard(self) -> bool:
        return self.name in Functions.FUNCTION_TABLE

    def accepts(self, count: int) -> bool:
        most = count if "..." in self.signature else len(self.parameters)
        return len(self.parameters) - self.signature.count("?") <= count <= most

    def parameter(self, position: int) -> Parameter:
        return self.parameters[min(position, len(self.parameters) - 1)]

    def admit(self, position: int, value: Any) -> Any:
        """An argument as the implementation takes it."""
        parameter = self.parameter(position)
        if kind_of(value) not in parameter.types:
            wanted = " or ".join(f"{'an' if kind[0] in 'ao' else 'a'} {kind}" for kind in parameter.types)
            wanted = wanted.replace("a null", "null")
            raise InvalidTypeError(f"{self.name}(): {parameter.name} must be {wanted}, but is {described(value)}.")
        if isinstance(value, LazyList) and not self.streams:
            return value.held(f"{self.name}()", self.alternative)
        return value


FUNCTIONS: dict[str, Function] = {}


def declare(
    signature: str,
    doc: str,
    *examples: tuple[str, Any],
    implementation: Callable[..., Any] | None = None,
    inline: str | None = None,
    streams: bool = False,
    alternative: str = "",
    timed: bool = False,
) -> None:
    """Adds a function. In `signature`, `name?` is optional and `...name` is one argument or more."""
    name, _, rest = signature.partition("(")
    listed, _, returns = rest.partition(") -> ")
    parameters = tuple(
        Parameter(label.strip(".?"), tuple(dict.fromkeys(kind.partition("[")[0] for kind in kinds.split(" | "))))
        for label, kinds in (parameter.split(": ") for parameter in listed.split(", ") if parameter)
    )
    FUNCTIONS[name] = Function(
        name, signature, doc, list(examples), parameters, returns, implementation, inline, streams, alternative, timed
    )


def function(
    signature: str, *examples: tuple[str, Any], **options: Any
) -> Callable[[_Implementation], _Implementation]:
    """`declare` as a decorator of the implementation, whose docstring is the manual."""

    def decorate(implementation: _Implementation) -> _Implementation:
        doc = inspect.cleandoc(implementation.__doc__ or "")
        declare(signature, doc, *examples, implementation=implementation, **options)
        return implementation

    return decorate


def whole_number(number: Number, name: str, least: int, most: int) -> int:
    if not least <= number <= most or number != int(number):
        raise InvalidValueError(f"{name} must be a whole number from {least} to {most}, but is {described(number)}.")
    return int(number)
