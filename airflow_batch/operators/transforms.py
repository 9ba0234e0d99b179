"""`json_transform` and `filter` as operators, for pipeline files and hand-written DAGs alike."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from airflow.sdk import Context

from airflow_batch.engine.calls.lists import ListFactory
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.recovery.retention import apply_retention
from airflow_batch.engine.scope import Scope
from airflow_batch.engine.search.index import update_index
from airflow_batch.engine.stages.single import call_once
from airflow_batch.engine.start import start_run
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.expressions import literal
from airflow_batch.lists.writing import ListWriter
from airflow_batch.operators.base import Definition
from airflow_batch.operators.stage import StageOperator
from airflow_batch.operators.xcoms import PushesExactValue, exactly, publish, received
from airflow_batch.pipeline import build_pipeline
from airflow_batch.store import open_store
from airflow_batch.xcom import exact_xcom, inline_xcom


class _ExpressionOperator(StageOperator, PushesExactValue):
    """One stage over a value. Its expression is ours, and is kept away from Jinja."""

    _component: ClassVar[str]
    _subject: ClassVar[str]
    """The argument, and the key of the component's config, that holds the value."""
    _formula: ClassVar[str]
    """Likewise for the expression."""

    def __init__(
        self, *, definition: Definition | None = None, stage_id: str = "it", formula: str, **kwargs: Any
    ) -> None:
        if definition is None:
            stage = {
                "id": stage_id,
                "component": self._component,
                "config": {self._subject: [], self._formula: formula},
            }
            pipeline = build_pipeline({"stages": [stage]}, Path(f"Task {kwargs.get('task_id')}"))
            definition = Definition(pipeline, is_file=False)
        super().__init__(definition=definition, stage_id=stage_id, **kwargs)

    @classmethod
    def for_stage(cls, definition: Definition, stage_id: str, **arguments: Any) -> Self:
        # The stage reads its value from the work store.
        own = {cls._subject: None, cls._formula: definition.pipeline.stages[stage_id].written(cls._formula)}
        return super().for_stage(definition, stage_id, **own, **arguments)

    def work(self, context: Context) -> Any:
        if self.definition.is_file:
            return super().work(context)
        stage = self.definition.pipeline.stages[self.stage_id]
        stage = replace(stage, trees={**stage.trees, self._subject: literal(received(getattr(self, self._subject)))})
        roots = {"input": received(dict(context["params"])), "run": {"id": context["run_id"]}}
        scope = Scope({name: literal(value) for name, value in roots.items()})
        output_folder = _OutputFolder(context)
        lists = ListFactory(lambda: ListWriter(output_folder.run.store, output_folder.run.folder), keeps_columns=True)
        output = call_once(stage, scope, Runtime(Path(), lists)).output
        exact = inline_xcom(output) or exact_xcom(output, output_folder.run.store, output_folder.run.folder)
        return publish(self, context, exact, with_exact=True)


class _OutputFolder:
    """A place in the work store for one task's output, set up only if that turns out to be large."""

    def __init__(self, context: Context) -> None:
        self._ti = context["ti"]

    @cached_property
    def run(self) -> StoredRun:
        ti = self._ti
        run = start_run(
            open_store(create=True), ti.dag_id, f"{ti.run_id}/{ti.task_id}/{ti.map_index}", None, {}, is_restart=False
        )
        run.mark_ended(succeeded=True)
        apply_retention(run)
        update_index(run.store, ti.dag_id)
        return run


class JsonTransformOperator(_ExpressionOperator):
    """Returns the value of a JMESPath expression over `data`.

    :param data: Any JSON value, or XComs. A reference to a long list is streamed.
    :param expression: Its root is `data`. In it, `{{ input.NAME }}` is one of the DAG's params.
    """

    template_fields: Sequence[str] = ("data",)
    _component, _subject, _formula = "json_transform", "data", "expression"

    def __init__(self, *, data: Any, expression: str = "@", **kwargs: Any) -> None:
        super().__init__(formula=expression, **kwargs)
        self.data = exactly(data)
        self.expression = expression


class FilterOperator(_ExpressionOperator):
    """Returns the items for which a condition holds, in order.

    :param items: A list, or an XCom that is one or refers to one.
    :param condition: Its roots are `item`, `index`, and `input`, which holds the DAG's params.
    """

    template_fields: Sequence[str] = ("items",)
    _component, _subject, _formula = "filter", "items", "condition"

    def __init__(self, *, items: Any, condition: str, **kwargs: Any) -> None:
        super().__init__(formula=condition, **kwargs)
        self.items = exactly(items)
        self.condition = condition
