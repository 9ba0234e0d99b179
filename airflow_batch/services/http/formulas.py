"""The expressions that a stage evaluates over a response."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ResponseFormula:
    """An expression in which the name of a header matches in any letter case."""

    function: Callable[[Any], Any]
    paths: Sequence[tuple[str, ...]] = ()
    """The fields that it reads."""

    @property
    def body_fields(self) -> set[str]:
        """The fields at the top of the body that it reads."""
        return {path[1] for path in self.paths if path[:1] == ("body",) and len(path) > 1}

    def __call__(self, root: dict[str, Any]) -> Any:
        headers = root["headers"]
        names = (path[1] for path in self.paths if path[:1] == ("headers",) and len(path) > 1)
        if respelt := {
            name: headers[name.lower()] for name in names if name not in headers and name.lower() in headers
        }:
            root = root | {"headers": headers | respelt}
        return self.function(root)
