"""A foreach's stages, bound to the names that the generated loop gives each record's state."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from airflow_batch.components.base import Assign, Call, Compute, Gate, Operation
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.scope import Scope
from airflow_batch.errors import BatchError
from airflow_batch.expressions import (
    Tree,
    evaluate,
    is_constant,
    is_true,
    literal,
    quote,
    struct,
    variable,
    variables_in,
)
from airflow_batch.pipeline.model import Stage

RECORDS = "records"


@dataclass(frozen=True)
class Nested:
    """The step of a foreach within a foreach."""

    config: Tree
    body: "Body"


@dataclass(frozen=True)
class BoundStage:
    stage: Stage
    operation: Operation | Nested
    when: Tree | None
    locals: dict[str, str]
    """The local that holds each member of `stages.ID`."""
    bulk_results: Tree | None = None
    bulk_error: Tree | None = None
    on_complete: list["BoundStage"] = field(default_factory=list)

    def reads(self) -> set[str]:
        operation = self.operation
        trees = [_tree_of(operation), self.when, self.bulk_results, self.bulk_error]
        names = {name for tree in trees if tree is not None for name in variables_in(tree)}
        return names.union(
            operation.body.outer if isinstance(operation, Nested) else (), *map(BoundStage.reads, self.on_complete)
        )


def _tree_of(operation: Operation | Nested) -> Tree:
    match operation:
        case Compute(tree) | Gate(tree) | Assign(_, tree) | Call(_, tree) | Nested(tree):
            return tree


class Body:
    """Local names end in the loop's depth, so an inner loop can take over those of outer ones unchanged."""

    def __init__(self, loop: Stage, scope: Scope, runtime: Runtime, width: int, parent: "Body | None" = None) -> None:
        self.loop, self.runtime = loop, runtime
        self.depth: int = parent.depth + 1 if parent else 0
        depth = self.depth
        self.item, self.index, self.value, self.errors, self.key = (
            f"{name}{depth}" for name in ("item", "index", "value", "errors", "key")
        )
        self.variables = {name: f"variable{depth}_{n}" for n, name in enumerate(loop.written("variables"))}
        self.own = {self.item, self.index, self.value, self.errors, self.key, RECORDS, *self.variables.values()}
        self.parallel: bool = loop.written("parallel")
        self._within_parallel: bool = self.parallel or bool(parent and parent._within_parallel)
        self._concurrency: int = width * (parent._concurrency if parent else 1)

        context = {loop.written("item_variable"): self.item, loop.written("index_variable"): self.index}
        record = {"value": variable(self.value), "errors": variable(self.errors), "key": variable(self.key)}
        self._scope = scope.with_context({name: variable(local) for name, local in (context | self.variables).items()})
        self._scope = self._scope.with_roots(
            record=struct(record), records=variable(RECORDS), index=variable(self.index)
        )
        self.stages = [bound for stage in loop.loop_stages if (bound := self._bind(stage))]

        self.reads: set[str] = set().union(*(stage.reads() for stage in self.stages))
        outer = self.reads - self.own
        self.outer = sorted(outer | {f"key{depth - 1}"} if depth and self.key in self.reads else outer)
        """The locals of enclosing loops that this one needs."""
        self.waits = any(isinstance(each.operation, Call) or each.stage.calls_per_second for each in self.family())
        self.width = width if self.waits else 1
        """How many records are in flight at once."""

    def family(self) -> Iterator[BoundStage]:
        for stage in self.stages:
            yield stage
            if isinstance(stage.operation, Nested):
                yield from stage.operation.body.family()
            yield from stage.on_complete

    def _bind(self, stage: Stage) -> BoundStage | None:
        scope = self._scope
        when = None if stage.when is None else scope.bind(stage.when)
        if when is not None and is_constant(when) and _surely_false(when):
            # Not even set up: a stage that is switched off may name a connection that does not exist here.
            never = literal(dict.fromkeys(stage.reports))
            self._scope = scope.with_stages({stage.id: never} | {each.id: never for each in stage.on_complete})
            return None

        operation = (
            self._nested(stage)
            if stage.loop_stages
            else _bound(self.runtime.bind(stage, scope, concurrency=self._concurrency), scope)
        )
        names = {member: f"{member}{self.depth}_{len(scope.stages)}_" for member in stage.reports}
        self.own.update(names.values())
        self._scope = scope.with_stages({stage.id: struct({key: variable(name) for key, name in names.items()})})
        results, error = (
            None if tree is None else scope.bind(quote(tree)) for tree in (stage.bulk_results, stage.bulk_error)
        )
        followers = [bound for each in stage.on_complete if (bound := self._bind(each))]
        return BoundStage(stage, operation, when, names, results, error, followers)

    def _nested(self, stage: Stage) -> Nested:
        # Under a parallel loop, that loop's workers already use up the calls that may be in flight.
        spreads = stage.written("parallel") and not self._within_parallel
        width = stage.written("max_parallel") if spreads else 1
        body = Body(stage, self._scope, self.runtime, width, self)
        return Nested(self._scope.bind(stage.argument), body)


def _bound(operation: Operation, scope: Scope) -> Operation:
    match operation:
        case Compute(tree):
            return Compute(scope.bind(tree))
        case Gate(condition):
            return Gate(scope.bind(condition))
        case Assign(name, value):
            return Assign(name, scope.bind(value))
        case Call(_, argument):
            return replace(operation, argument=scope.bind(argument))


def _surely_false(condition: Tree) -> bool:
    try:
        return not is_true(evaluate(condition))
    except BatchError:
        return False  # It fails each record that gets this far, as any other error in the stage would.
