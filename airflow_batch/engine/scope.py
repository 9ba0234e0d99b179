"""What an expression's roots stand for at one place in a pipeline."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from airflow_batch.expressions import Tree, bind, evaluate, is_constant, struct


@dataclass(frozen=True)
class Scope:
    """Each is a tree: a literal where the value is known, and a variable of the generated loop where it varies."""

    roots: Mapping[str, Tree] = field(default_factory=dict)
    stages: Mapping[str, Tree] = field(default_factory=dict)
    context: Mapping[str, Tree] = field(default_factory=dict)
    has_long_lists: bool = False
    """Whether any of the literals holds a stored list."""

    def bind(self, tree: Tree) -> Tree:
        return bind(
            tree, struct({**self.roots, "stages": struct(dict(self.stages)), "context": struct(dict(self.context))})
        )

    def evaluate(self, tree: Tree) -> Any:
        return evaluate(self.bind(tree))

    def with_roots(self, **roots: Tree) -> Self:
        return replace(self, roots={**self.roots, **roots})

    def with_stages(self, stages: Mapping[str, Tree]) -> Self:
        return replace(self, stages={**self.stages, **stages})

    def with_context(self, names: Mapping[str, Tree]) -> Self:
        return replace(self, context={**self.context, **names})


class Constants(Mapping[str, Any]):
    """The config fields that are the same for every record, evaluated only if the component asks."""

    def __init__(self, trees: Mapping[str, Tree], scope: Scope) -> None:
        self._trees, self._scope = trees, scope

    def __contains__(self, name: object) -> bool:
        return name in self._trees and is_constant(self._scope.bind(self._trees[str(name)]))

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return evaluate(self._scope.bind(self._trees[name]))

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._trees if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
