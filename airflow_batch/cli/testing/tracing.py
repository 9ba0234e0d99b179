"""The observer of `try`. It notes each record's way, and stops whatever needs an output that is not known."""

from collections.abc import Iterable, Sequence
from typing import Any

from airflow_batch.cli.testing.stages import all_stages, given_config
from airflow_batch.cli.testing.trace import RecordTrace, Step, Unknowns
from airflow_batch.components.base import Compute, Gate
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.observer import Observer, RecordView
from airflow_batch.engine.scope import Scope
from airflow_batch.expressions import Tree, references
from airflow_batch.expressions.references import Path
from airflow_batch.pipeline import Pipeline, Stage
from airflow_batch.values import LazyList

_COPYING = ("local", "literal", "field", "required", "let", "guard", "struct", "list")
"""The kinds of tree that can pass an unknown output on as it is."""


class Tracer(Observer):
    follows_records = True

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self.steps = {stage.id: Step(stage) for stage in pipeline.stages.values()}
        self.latest = dict(self.steps)
        """Each stage's step for the record that last reached it."""
        self.unknowns = Unknowns()
        self.withheld: set[str] = set()
        """The stages whose calls are only shown. One of them may be given an unknown output, but not look into it."""
        self.unknown_outputs: set[str] = set()
        """The stages outside loops whose call was withheld, and would have had an output."""
        # Inner loops come later, so each stage ends up with the nearest one.
        loops = (each for each in all_stages(pipeline) if each.loop_stages)
        self._loop_of = {each.id: loop.id for loop in loops for stage in loop.loop_stages for each in stage.family()}

    def note_call(self, stage: Stage, config: Any, *, is_mocked: bool) -> None:
        step = self.latest[stage.id]
        if stage.placement.bulk:
            self.latest[self._loop_of[stage.id]].groups.append(step := Step(stage, began=True, ended=True))
        step.sent.append(config)
        step.is_mocked = is_mocked

    def note_cut(self, stage: Stage) -> None:
        self.latest[stage.id].is_cut = True

    def lacked_by(
        self, trees: Iterable[Tree | None], record: RecordView | None = None, *, or_within: bool = True
    ) -> str | None:
        """The stage whose unknown output these trees need."""
        for path in (each for tree in trees if tree is not None for each in references(tree)):
            if path[:1] == ("stages",) and path[1] in self.steps:
                cause = self._lacked_in_report(self.steps[path[1]], path[2:])
            elif record and path[:1] in (("stages",), ("record",), ("records",), ("context",)):
                names = ("record", "value") if path[0] == "records" else path
                cause = self.unknowns.on_the_way(record, names, or_within=or_within)
            else:
                cause = None
            if cause:
                return cause
        return None

    def stage_reached(self, stage: Stage, record: RecordView | None) -> bool:
        if record:
            value, records = record["record"]["value"], self.latest[self._loop_of[stage.id]].records
            if (trace := records.setdefault(record["index"], RecordTrace(value, value))).lacks:
                return False  # A record of one of its nested loops was stopped.
            trace.steps[stage.id] = self.latest[stage.id] = Step(stage)
        step = self.latest[stage.id]
        step.lacks = self.lacked_by([stage.when], record)
        return not step.lacks

    def stage_beginning(self, stage: Stage, record: RecordView | None) -> bool:
        step, tree = self.latest[stage.id], self._tree(stage)
        computes = stage.component.compiles and "condition" not in stage.trees
        only_copies = computes and all(node.kind in _COPYING for node in tree.walk())
        step.lacks = self.lacked_by([tree], record, or_within=not (only_copies or stage.id in self.withheld))
        step.began = not step.lacks
        return step.began

    def stage_ended(self, stage: Stage, index: int, value: Any, output: Any, errors: Sequence[dict[str, str]]) -> None:
        record = self.latest[self._loop_of[stage.id]].records.get(index)
        if record is None or (step := record.steps.get(stage.id)) is None:
            return
        step.ended, step.keeps_value = True, stage.sets_value and value is record.value
        if stage.placement.bulk:
            output = value.get(stage.spec.into) if isinstance(value, dict) and stage.spec.into else value
        # A list that a loop's stage has stored is gone when the loop ends.
        step.output, record.value = list(output) if isinstance(output, LazyList) else output, value
        step.error = next((f"{e['type']}: {e['message']}" for e in errors if e["stage"] == stage.id), None)
        if errors and not any(each.error for each in record.steps.values()):
            record.error = errors[0]["message"]

    def _lacked_in_report(self, step: Step, names: Path) -> str | None:
        loop = self.steps[step.stage.completes] if step.stage.completes else step
        if cause := step.lacks or loop.lacks or step.stop_within():
            return cause
        if step.stage.id in self.unknown_outputs:
            return step.stage.id
        values = [record.value for record in step.records.values() if names[:1] in ((), ("output",))]
        return self.unknowns.on_the_way(values, (), or_within=True)

    def _tree(self, stage: Stage) -> Tree:
        """What a stage needs."""
        if not stage.component.compiles:
            return given_config(stage)
        # Its config may name a whole record of which its expression reads one field.
        operation = Runtime(self._pipeline.folder).bind(stage, Scope())
        assert isinstance(operation, Compute | Gate)
        return operation.tree if isinstance(operation, Compute) else operation.condition
