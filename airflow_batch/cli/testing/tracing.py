"""Adds probes to a pipeline's stages, which note what happens and stop what needs an output that is not known.

In a loop, each stage stands between two probes, which are filters: a record that cannot go on is filtered out. Outside
loops, the probe is part of the stage's `when`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from airflow_batch.cli.testing.rewriting import all_stages, given_config, with_fields, with_settings
from airflow_batch.cli.testing.trace import Record, Step, Unknowns
from airflow_batch.components.base import Component, Compute, Gate, Operation, StageContext, parse_config
from airflow_batch.components.builtin.foreach import FAILURE_LIMITS, ForEach
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.loop.limits import FailureLimit
from airflow_batch.engine.scope import Scope
from airflow_batch.expressions import Tree, literal, references, struct
from airflow_batch.expressions.references import Path
from airflow_batch.expressions.tree import invoke, path
from airflow_batch.pipeline import Pipeline, Stage
from airflow_batch.pipeline.spec import StageSpec
from airflow_batch.values import LazyList

_COPYING = ("local", "literal", "field", "required", "let", "guard", "struct", "list")
"""The kinds of tree that can pass an unknown output on as it is."""
_INDEX, _VALUE = path("index"), path("record", "value")


class _Probe(Component):
    @classmethod
    def bind(cls, context: StageContext) -> Operation:
        return Gate(context.trees["passes"])


class Tracer:
    def __init__(self, pipeline: Pipeline, limit: int) -> None:
        self._pipeline, self._limit = pipeline, limit
        self.steps = {stage.id: Step(stage) for stage in pipeline.stages.values()}
        self.unknowns = Unknowns()
        self.withheld: set[str] = set()
        """The stages whose calls are only shown. One of them may be given an unknown output, but not look into it."""
        self.unknown_outputs: set[str] = set()
        """The stages outside loops whose call was withheld, and would have had an output."""
        self._written = {stage.id: stage for stage in all_stages(pipeline)}
        self._loop_of = {
            each.id: loop.id
            for loop in self._written.values()
            for stage in loop.loop_stages
            for each in _sequence(stage)
        }
        self._latest = dict(self.steps)
        """Each stage's step for the record that last reached it."""

    def note_call(self, stage: Stage, config: Any, *, is_mocked: bool) -> None:
        step = self._latest[stage.id]
        if stage.placement.bulk:
            self._latest[self._loop_of[stage.id]].groups.append(step := Step(stage, began=True, ended=True))
        step.sent.append(config)
        step.is_mocked = is_mocked

    def note_cut(self, stage: Stage) -> None:
        self._latest[stage.id].is_cut = True

    def traced(self, stage: Stage) -> Stage:
        """The stage with its probes, and a loop with those of its stages."""
        written = self._written[stage.id]
        if stage.loop_stages:
            stage = self._traced_loop(stage)
        if stage.placement.in_loop:
            watched = self._watching(self._reads(written))
            begins = invoke(partial(self._begins, written), _INDEX, *watched)
            return replace(stage, when=_both(stage.when, begins))
        reached, begins = invoke(partial(self._may_ask, written)), invoke(partial(self._may_begin, written))
        return replace(stage, when=_both(reached, _both(stage.when, begins)))

    def lacked_by(self, trees: Iterable[Tree | None]) -> str | None:
        """The stage whose unknown output these trees need, by way of the stages outside loops."""
        return self._lacked([each for tree in trees if tree is not None for each in references(tree)], {})

    # Outside loops.

    def _may_ask(self, stage: Stage) -> bool:
        step = self.steps[stage.id]
        step.lacks = self.lacked_by([stage.when])
        return not step.lacks

    def _may_begin(self, stage: Stage) -> bool:
        step = self.steps[stage.id]
        step.lacks = self._lacked(self._reads(stage), {})
        step.began = not step.lacks
        return step.began

    def _lacked_in_report(self, step: Step, names: Path) -> str | None:
        loop = self.steps[step.stage.completes] if step.stage.completes else step
        if cause := step.lacks or loop.lacks or step.stop_within():
            return cause
        if step.stage.id in self.unknown_outputs:
            return step.stage.id
        values = [record.value for record in step.records.values() if names[:1] in ((), ("output",))]
        return self.unknowns.on_the_way(values, (), or_within=True)

    # In loops.

    def _traced_loop(self, loop: Stage) -> Stage:
        limits = struct({key: tree for key, tree in loop.trees.items() if key in (*FAILURE_LIMITS, "fail_if_all_fail")})
        items = invoke(partial(self._first_items, loop), loop.trees["items"], limits)
        loop = with_fields(loop, {"items": items})
        if not loop.placement.in_loop:  # All the records are to be seen, whatever becomes of the first.
            loop = with_settings(loop, max_failed_records=-1, max_failed_percent=None, fail_if_all_fail=False)
        return replace(loop, loop_stages=tuple(each for stage in loop.loop_stages for each in self._probed(stage)))

    def _probed(self, stage: Stage) -> Iterator[Stage]:
        written = self._written[stage.id]
        watched = self._watching(references(written.when) if written.when else ())
        before = invoke(partial(self._reaches, written), _INDEX, _VALUE, *watched)
        output, errors = path("stages", stage.id, "output"), path("record", "errors")
        after = _probe(stage, "after", invoke(partial(self._ends, written), _INDEX, _VALUE, output, errors), "all")
        yield _probe(stage, "before", before, stage.spec.accept)
        if stage.on_complete:
            yield replace(
                stage, on_complete=(after, *(each for one in stage.on_complete for each in self._probed(one)))
            )
        else:
            yield from (stage, after)

    def _first_items(self, loop: Stage, items: Any, limits: dict[str, Any]) -> Any:
        if not isinstance(items, list | LazyList):
            return items
        step, first = self._latest[loop.id], list(islice(items, self._limit))
        step.total = len(items)
        config = parse_config(ForEach, {"items": [], "loop_stages": [], **limits})
        limit = FailureLimit.of(config, step.total)
        step.allowed_failures = limit.allowed if limit.all_may_fail else min(limit.allowed, max(step.total - 1, 0))
        return first if step.total > self._limit else items  # A whole list keeps its columns, and so their checks.

    def _reaches(self, stage: Stage, index: int, value: Any, *watched: Any) -> bool:
        records = self._latest[self._loop_of[stage.id]].records
        step = records.setdefault(index, Record(value, value)).steps[stage.id] = self._latest[stage.id] = Step(stage)
        step.lacks = self._lacked(list(references(stage.when)) if stage.when else [], watched)
        return not step.lacks

    def _begins(self, stage: Stage, index: int, *watched: Any) -> bool:
        step = self._latest[self._loop_of[stage.id]].records[index].steps[stage.id]
        computes = stage.component.compiles and "condition" not in stage.trees
        only_copies = computes and all(node.kind in _COPYING for node in self._tree(stage).walk())
        step.lacks = self._lacked(self._reads(stage), watched, or_within=not (only_copies or stage.id in self.withheld))
        step.began = not step.lacks
        return step.began

    def _ends(self, stage: Stage, index: int, value: Any, output: Any, errors: list[dict[str, str]]) -> bool:
        record = self._latest[self._loop_of[stage.id]].records.get(index)
        if record is None or (step := record.steps.get(stage.id)) is None:
            return True
        step.ended, step.keeps_value = True, stage.sets_value and value is record.value
        if stage.placement.bulk and isinstance(value, dict) and stage.spec.into:
            output = value.get(stage.spec.into)
        elif stage.placement.bulk:
            output = value
        step.output, record.value = _kept(output), value
        step.error = next((f"{e['type']}: {e['message']}" for e in errors if e["stage"] == stage.id), None)
        if errors and not any(each.error for each in record.steps.values()):
            record.error = errors[0]["message"]
        return not record.lacks

    # What a stage needs.

    def _tree(self, stage: Stage) -> Tree:
        if not stage.component.compiles:
            return given_config(stage)
        # Its config may name a whole record of which its expression reads one field.
        operation = Runtime(self._pipeline.folder).bind(stage, Scope())
        assert isinstance(operation, Compute | Gate)
        return operation.tree if isinstance(operation, Compute) else operation.condition

    def _reads(self, stage: Stage) -> list[Path]:
        return [("record", "value") if each[:1] == ("records",) else each for each in references(self._tree(stage))]

    def _holder(self, reference: Path) -> Path | None:
        """The start of a reference, if that is something of the record's, whose value a probe must see."""
        if reference[:1] == ("stages",):
            return None if reference[1] in self.steps else reference[:3]
        return reference[:2] if reference[:1] in (("record",), ("context",)) else None

    def _watching(self, paths: Iterable[Path]) -> list[Tree]:
        return [path(*holder) for each in paths if (holder := self._holder(each))]

    def _lacked(self, paths: list[Path], watched: Iterable[Any], *, or_within: bool = True) -> str | None:
        values = iter(watched)
        for each in paths:
            if holder := self._holder(each):
                cause = self.unknowns.on_the_way(next(values, None), each[len(holder) :], or_within=or_within)
            else:
                cause = self._lacked_in_report(self.steps[each[1]], each[2:]) if each[:1] == ("stages",) else None
            if cause:
                return cause
        return None


def _probe(stage: Stage, side: str, passes: Tree, accept: str) -> Stage:
    spec = StageSpec.model_construct(id=f"{stage.id}.{side}", component="probe", accept=accept)
    placement = replace(stage.placement, bulk=False)
    return Stage(spec, _Probe, placement, {"passes": passes}, literal(None), sets_value=False)


def _sequence(stage: Stage) -> Iterator[Stage]:
    yield stage
    for follower in stage.on_complete:
        yield from _sequence(follower)


def _both(first: Tree | None, second: Tree) -> Tree:
    return second if first is None else Tree("and", (first, second))


def _kept(output: Any) -> Any:
    """A list that a loop's stage has stored is gone when the loop ends."""
    return list(output) if isinstance(output, LazyList) else output
