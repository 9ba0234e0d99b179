"""Finds what later stages will ask of a list, so that the tasks that write it can compute that on the way.

This only ever saves work. A later stage still runs, and uses such a result only if it asks for the very same thing.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from airflow_batch.components.base import Compute
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.run import Run, trees_of
from airflow_batch.engine.scope import Scope
from airflow_batch.errors import BatchError
from airflow_batch.expressions import Tree, literal, struct, variable
from airflow_batch.expressions.pushdown import fold_pushdowns, list_pushdown
from airflow_batch.lists.writing import NO_PUSHDOWNS, Pushdowns
from airflow_batch.pipeline import Stage
from airflow_batch.values import LazyList


class _Unwritten(LazyList):
    def blocks(self) -> Iterator[list[Any]]:
        raise AssertionError("A list was read before it was written")


def pushdowns_for(run: Run, source: Stage, size: int) -> Pushdowns:
    if size <= run.store.limits.pushdown_bytes:
        return NO_PUSHDOWNS
    pipeline = run.pipeline
    downstream = pipeline.downstream({source.id}) - {source.id}
    followers = [stage for stage in pipeline.stages.values() if stage.id in downstream and stage.when is None]
    finished = [stage_id for stage_id in pipeline.stages if source.id in pipeline.downstream({stage_id}) - {stage_id}]
    try:
        scope = run.scope([pipeline.result, *(tree for stage in followers for tree in trees_of(stage))], finished)
    except BatchError:
        return NO_PUSHDOWNS
    scope = scope.with_stages({stage_id: variable("later") for stage_id in pipeline.stages if stage_id not in finished})

    runtime = Runtime(pipeline.folder)
    wanted: list[tuple[str | None, Tree]] = [(None, pipeline.result)]
    for stage in followers:
        if stage.component.compiles and isinstance(operation := runtime.bind(stage, scope), Compute):
            wanted.append((stage.id, operation.tree))
        else:
            wanted += [(None, tree) for tree in stage.trees.values()]
    return _pushdowns_on(source.id, wanted, scope)


def _pushdowns_on(stage_id: str, wanted: list[tuple[str | None, Tree]], scope: Scope) -> Pushdowns:
    output = _Unwritten()
    here = scope.with_stages({stage_id: struct({"output": literal(output)})})
    folds, lists = {}, {}
    for follower, tree in wanted:
        with suppress(BatchError):
            bound = here.bind(tree)
            folds.update({pushdown.key: pushdown for pushdown in fold_pushdowns(bound, output)})
            if pushdown := list_pushdown(bound, output):
                lists[pushdown.key] = (pushdown, _pushdowns_on(follower, wanted, scope) if follower else NO_PUSHDOWNS)
    return Pushdowns(list(folds.values()), list(lists.values()))
