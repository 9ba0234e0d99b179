"""Gives a keyed loop's failed records their content afresh, from the stages that only read, such as a SELECT.

Those stages' outputs stay as they were, so no other record changes, and the next watermark does not either.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from airflow_batch.engine.calls.lists import ListFactory
from airflow_batch.engine.calls.pacing import Sharing
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.loop.keys import canonical_json
from airflow_batch.engine.recovery.tables import KeyFormula, key_or_none
from airflow_batch.engine.run import Run, stages_read_by, trees_of
from airflow_batch.engine.stages.base import runner_class
from airflow_batch.engine.stages.single import call_once
from airflow_batch.expressions import Tree, is_true, literal, struct
from airflow_batch.lists.writing import ListWriter
from airflow_batch.pipeline import Stage
from airflow_batch.values import LazyList


def stages_to_read_again(run: Run, loop: Stage) -> list[Stage]:
    """The stages that the loop's items come from, back to those that read another system. None of them has effects."""
    stages = run.pipeline.stages
    wanted = stages_read_by([loop.trees["items"]])
    for stage in reversed(list(stages.values())):
        if stage.id in wanted and (stage.has_effects or runner_class(stage).is_ranged):
            wanted.remove(stage.id)
        elif stage.id in wanted:
            wanted |= stages_read_by(trees_of(stage))
    again: dict[str, Stage] = {}
    for stage in (stage for stage in stages.values() if stage.id in wanted):
        if stage.waits or again.keys() & stages_read_by(trees_of(stage)):
            again[stage.id] = stage
    return list(again.values())


def fresh_items(run: Run, loop: Stage, folder: str) -> Any:
    """The loop's items as they would be now. Long lists go below `folder`."""
    fresh: dict[str, Tree] = {}
    for stage in stages_to_read_again(run, loop):
        scope = run.scope(trees_of(stage)).with_stages(fresh)
        if stage.when is None or is_true(scope.evaluate(stage.when)):
            lists = ListFactory(partial(ListWriter, run.store, folder), keeps_columns=True)
            report = call_once(stage, scope, Runtime(run.pipeline.folder, lists, Sharing(run.store)))
            fresh[stage.id] = struct({name: literal(getattr(report, name)) for name in stage.reports})
    return run.scope([tree := loop.trees["items"]]).with_stages(fresh).evaluate(tree)


def refreshed(items: LazyList, failures: LazyList, fresh: list[Any] | LazyList, formula: KeyFormula) -> Iterator[Any]:
    """The items, in which each failed one is replaced by the `fresh` one with its key, or is left out if none has."""

    def key(item: Any) -> bytes:
        return canonical_json(key_or_none(item, formula))

    failed = {key(failure["item"]) for failure in failures} - {b"null"}
    replacements = {text: item for item in fresh if (text := key(item)) in failed}
    for item in items:
        if (text := key(item)) not in failed:
            yield item
        elif text in replacements:
            yield replacements[text]
