"""Finds out whether a loop can run on some fields of each record, and rewrites its stages to do so.

Most of a plain loop's time goes into decoding and encoding fields that it only passes along. If its stages read
fields by name and at most add keys, the same compiler writes them a second time, for a struct of those fields. Each
block of records that fits the struct takes that way, and any other block the plain one, with equal results.
"""

from dataclasses import dataclass, replace

from airflow_batch.components.base import Assign, Compute, Gate
from airflow_batch.engine.loop.body import Body, BoundStage
from airflow_batch.expressions import Tree, literal, struct
from airflow_batch.expressions.fields import Fields, WholeRecordError
from airflow_batch.expressions.program import with_checks
from airflow_batch.lists.partial import PartialCodec
from airflow_batch.lists.writing import Pushdowns


@dataclass(frozen=True)
class AddKeys(Compute):
    """Sets the attributes that the members of `tree` name, on the struct in `record.value`."""


@dataclass(frozen=True)
class PartialLoop:
    stages: list[BoundStage]
    codec: PartialCodec
    pushdowns: Pushdowns
    """They take either kind of block."""


def partial_loop(body: Body, pushdowns: Pushdowns) -> PartialLoop | None:
    """None if the loop or a pushdown needs whole records, or if calls take most of the loop's time anyway."""
    if body.waits or body.is_tracked or body.options.observer.follows_records:
        return None
    rewriter = _Rewriter(body)
    try:
        stages = [rewriter.stage(stage) for stage in body.stages]
        if rewriter.holds_record:
            pushdowns = _for_both(pushdowns, rewriter.fields)
        return PartialLoop(stages, PartialCodec(rewriter.fields, rewriter.holds_record), pushdowns)
    except WholeRecordError:
        return None


def _for_both(pushdowns: Pushdowns, fields: Fields) -> Pushdowns:
    return Pushdowns(
        [fields.for_both(fold) for fold in pushdowns.folds],
        [
            (fields.for_both(pushdown), _for_both(further, fields) if pushdown.is_filter else further)
            for pushdown, further in pushdowns.lists
        ],
    )


class _Rewriter:
    """Takes the stages in order."""

    def __init__(self, body: Body) -> None:
        self._body, self.fields = body, Fields()
        self.holds_record = True
        """Whether `record.value` is still the item's struct, and not a plain value that a stage has made."""

    def stage(self, bound: BoundStage) -> BoundStage:
        spec, operation = bound.stage.spec, bound.operation
        if spec.bulk or spec.accept != "no_failures":
            raise WholeRecordError
        when = bound.when and self._reading(with_checks(bound.when))
        match operation:
            case Assign(name, tree):
                operation = Assign(name, self._reading(with_checks(tree)))
            case Gate(condition) if spec.into is None and not self._is_read(bound):
                operation = Gate(self._reading(with_checks(condition)))
            case Compute(tree) if not self.holds_record or (spec.into is None and not bound.stage.sets_value):
                operation = Compute(self._reading(with_checks(tree)))
            case Compute(tree) if when is None and bound.stage.sets_value:
                operation = self._on_record(bound, with_checks(tree))
            case _:
                raise WholeRecordError
        return replace(bound, operation=operation, when=when)

    def _on_record(self, bound: BoundStage, tree: Tree) -> Compute:
        """A stage that adds keys to the record, or that makes a new value from its fields."""
        into = bound.stage.spec.into
        if (members := self._merged_in(tree) if into is None else {into: tree}) is None:
            tree, self.holds_record = self._reading(tree), False
            return Compute(tree)
        if self._is_read(bound):
            raise WholeRecordError
        values = [self._reading(member) for member in members.values()]
        return AddKeys(struct(dict(zip(map(self.fields.add, members), values, strict=True))))

    def _merged_in(self, tree: Tree) -> dict[str, Tree] | None:
        """The members of the object in `merge(@, {...})`."""
        if (tree.kind, tree.value, len(tree.children)) != ("call", "merge", 2) or not self._is_value(tree.children[0]):
            return None
        added = tree.children[1]
        if added.kind == "guard" and self._is_value(added.children[0]):
            added = added.children[1]
        if added.kind == "literal" and type(added.value) is dict:
            return {key: literal(value) for key, value in added.value.items()}
        return added.members if added.kind == "struct" else None

    def _is_value(self, tree: Tree) -> bool:
        """Until a key has been added, `context.item` is the same."""
        names = [self._body.value] if self.fields.added else [self._body.value, self._body.item]
        return tree.kind == "variable" and tree.value in names

    def _is_read(self, bound: BoundStage) -> bool:
        return bound.locals["output"] in self._body.reads

    def _reading(self, tree: Tree) -> Tree:
        tree = self.fields.reading(tree, self._body.item, sees_added=False)
        return self.fields.reading(tree, self._body.value) if self.holds_record else tree
