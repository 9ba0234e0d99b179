"""A foreach's stages, bound to the names that the generated loop gives each record's state."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile

from airflow_batch.columns import Column, Columns
from airflow_batch.components.base import Assign, Call, Compute, Gate, Operation
from airflow_batch.components.builtin.foreach import ForEach
from airflow_batch.engine.calls import guards
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.loop.tracking import NestedLog
from airflow_batch.engine.observer import UNOBSERVED, Observer
from airflow_batch.engine.scope import Scope
from airflow_batch.errors import BatchError
from airflow_batch.expressions import (
    Tree,
    evaluate,
    is_constant,
    is_true,
    list_columns,
    literal,
    quote,
    row,
    row_columns,
    struct,
    variable,
    variables_in,
)
from airflow_batch.limits import Limits
from airflow_batch.pipeline.model import Stage

RECORDS = "records"


@dataclass(frozen=True)
class Nested:
    """The step of a foreach within a foreach."""

    config: Tree
    """An object of the loop's `config`, and of the `checks` of its outcome."""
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
    view: Tree | None = None
    """For an observer that follows records: evaluates to the record as this stage sees it."""

    def reads(self) -> set[str]:
        operation = self.operation
        trees = [tree_of(operation), self.when, self.bulk_results, self.bulk_error, self.view]
        names = {name for tree in trees if tree is not None for name in variables_in(tree)}
        names.update([self.locals["output"]] if self.view else ())
        return names.union(
            operation.body.outer if isinstance(operation, Nested) else (), *map(BoundStage.reads, self.on_complete)
        )


def tree_of(operation: Operation | Nested) -> Tree:
    match operation:
        case Compute(tree) | Gate(tree) | Assign(_, tree) | Call(_, tree) | Nested(tree):
            return tree


@dataclass(frozen=True)
class BodyOptions:
    """What a task asks of the generated loop, beyond the stages themselves."""

    keeps_results: bool = True
    is_supervised: bool = False
    """Whether the loop must report which records are in flight, since one of them may kill the process."""
    nested_log: NestedLog | None = None
    seeds_by_index: bool = False
    """Whether a nested record's `record.key` is made from its index, and not from its key or content."""
    columns: Columns | None = None
    """The columns of the items, if they are rows of a table."""
    may_lack_keys: bool = True
    """False if every item is known to have its `key`, so that none need be failed for want of one."""
    observer: Observer = UNOBSERVED
    limits: Limits = field(default_factory=Limits)


class Body:
    """Local names end in the loop's depth, so an inner loop can take over those of outer ones unchanged."""

    def __init__(
        self,
        loop: Stage,
        scope: Scope,
        runtime: Runtime,
        width: int,
        options: BodyOptions = BodyOptions(),
        parent: "Body | None" = None,
    ) -> None:
        self.loop, self.runtime, self.options = loop, runtime, options
        self.depth: int = parent.depth + 1 if parent else 0
        self.item, self.index, self.value, self.errors, self.key, self.change = (
            f"{name}{self.depth}" for name in ("item", "index", "value", "errors", "key", "change")
        )
        self.variables = {name: f"variable{self.depth}_{n}" for n, name in enumerate(loop.written("variables"))}
        self.own = {self.item, self.index, self.value, self.errors, self.key, self.change, RECORDS}
        self.own.update(self.variables.values())
        self.parallel: bool = loop.written("parallel")
        self._within_parallel: bool = self.parallel or bool(parent and parent._within_parallel)
        self._concurrency: int = width * (parent._concurrency if parent else 1)

        context = {
            loop.written("item_variable"): row(variable(self.item), options.columns),
            loop.written("index_variable"): variable(self.index),
        }
        self._scope = scope.with_context(context | {name: variable(local) for name, local in self.variables.items()})
        self._scope = self._scope.with_roots(records=variable(RECORDS), index=variable(self.index))
        self.stages: list[BoundStage] = []
        self._set_record(columns := options.columns)
        for stage in loop.loop_stages:
            if bound := self._bind(stage):
                self.stages.append(bound)
                self._set_record(columns := _columns_after(bound, columns))

        self.reads: set[str] = set().union(*(stage.reads() for stage in self.stages))
        self.outer = sorted(self.reads - self.own)
        """The locals of enclosing loops that this one needs."""
        self.waits = any(isinstance(each.operation, Call) or each.stage.calls_per_second for each in self.family())
        self.width = width if self.waits else 1
        """How many records are in flight at once."""

        self.log = options.nested_log if loop.waits else None
        has_nested = any(isinstance(each.operation, Nested) for each in self.stages)
        self.recalls_calls = bool(self.log) and (has_nested or (self.depth > 0 and loop.sets_variables))
        """Whether a record that has succeeded may be run again, with the results that its calls have had."""
        self.is_tracked = (
            any("failures" in each.locals for each in self.family())
            or loop.written("ordered_by") is not None
            or (loop.written("key") is not None and (parent is not None or options.may_lack_keys))
            or (bool(self.log) if parent else options.is_supervised)
        )
        """Whether each record begins and ends with a call of the loop. Most loops are spared that."""

    def _set_record(self, columns: Columns | None) -> None:
        record = {
            "value": row(variable(self.value), columns),
            "errors": variable(self.errors),
            "key": variable(self.key),
        }
        if self.loop.remembers:
            record["change"] = variable(self.change)
        self._scope = self._scope.with_roots(record=struct(record))

    def follows_nested(self, bound: BoundStage) -> bool:
        """Whether a nested loop runs before this stage, so that a redrive may give the stage something new."""
        earlier = takewhile(lambda each: each is not bound, self.stages)
        return any(isinstance(each.operation, Nested) for each in earlier)

    def family(self) -> Iterator[BoundStage]:
        for stage in self.stages:
            yield stage
            if isinstance(stage.operation, Nested):
                yield from stage.operation.body.family()
            yield from stage.on_complete

    def _bind(self, stage: Stage) -> BoundStage | None:
        scope = self._scope
        when = self.runtime.stand_ins.when(stage)
        when = None if when is None else scope.bind(when)
        if when is not None and is_constant(when) and _surely_false(when):
            # Not even set up: a stage that is switched off may name a connection that does not exist here.
            never = literal(dict.fromkeys(stage.reports))
            self._scope = scope.with_stages({stage.id: never} | {each.id: never for each in stage.on_complete})
            return None

        operation = self._nested(stage) if stage.loop_stages else self._operation(stage)
        names = {member: f"{member}{self.depth}_{len(scope.stages)}_" for member in stage.reports}
        self.own.update(names.values())
        self._scope = scope.with_stages({stage.id: struct({key: variable(name) for key, name in names.items()})})
        in_their_place = self.runtime.stand_ins.of(stage).bulk_results
        bulk = (in_their_place, None) if in_their_place else (stage.bulk_results, stage.bulk_error)
        results, error = (None if tree is None else scope.bind(quote(tree)) for tree in bulk)
        followers = [bound for each in stage.on_complete if (bound := self._bind(each))]
        view = _view_of(scope) if self.options.observer.follows_records else None
        return BoundStage(stage, operation, when, names, results, error, followers, view)

    def _operation(self, stage: Stage) -> Operation:
        operation = self.runtime.bind(stage, self._scope, concurrency=self._concurrency)
        return self.runtime.guarded(stage, operation, self._scope)

    def _nested(self, stage: Stage) -> Nested:
        # Under a parallel loop, that loop's workers already use up the calls that may be in flight.
        spreads = stage.written("parallel") and not self._within_parallel
        written = ForEach.model_construct(max_parallel=stage.written("max_parallel"))
        width = self.runtime.stand_ins.config(stage, written).max_parallel if spreads else 1
        columns = list_columns(self._scope.bind(stage.trees["items"]))
        options = replace(self.options, keeps_results=True, columns=columns)
        body = Body(stage, self._scope, self.runtime, width, options, self)
        config = self._scope.bind(stage.argument)
        return Nested(struct({"config": config, "checks": guards.checks_of(stage, self._scope)}), body)


def _view_of(scope: Scope) -> Tree:
    stages = {name: tree for name, tree in scope.stages.items() if not is_constant(tree)}
    roots = {name: scope.roots[name] for name in ("index", "record")}
    return struct({**roots, "context": struct(dict(scope.context)), "stages": struct(stages)})


def _columns_after(bound: BoundStage, columns: Columns | None) -> Columns | None:
    """The columns of `record.value` after a stage, if it is surely still a row."""
    stage = bound.stage
    if stage.leaves_value:
        return columns
    if stage.spec.into is not None:
        return columns and {**columns, stage.spec.into: Column()}
    is_for_all = bound.when is None and stage.spec.accept == "no_failures" and stage.spec.bulk is None
    return row_columns(bound.operation.tree) if is_for_all and isinstance(bound.operation, Compute) else None


def _surely_false(condition: Tree) -> bool:
    try:
        return not is_true(evaluate(condition))
    except BatchError:
        return False  # It fails each record that gets this far, as any other error in the stage would.
