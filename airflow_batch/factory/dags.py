"""One pipeline as a DAG."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, BaseOperator, TriggerRule

from airflow_batch import DAG_TAG
from airflow_batch.engine.stages.base import runner_class
from airflow_batch.errors import BatchError
from airflow_batch.factory.arguments import airflow_arguments, schedule_arguments
from airflow_batch.factory.documentation import pipeline_docs, printable
from airflow_batch.operators import compat
from airflow_batch.operators.assets import as_assets, run_outlets
from airflow_batch.operators.base import RETRY_DEFAULTS, Definition
from airflow_batch.operators.foreach import ForEachOperator
from airflow_batch.operators.params import form_params
from airflow_batch.operators.ranges import RangeGroup, ReadOperator
from airflow_batch.operators.run import ResultOperator, StartOperator
from airflow_batch.operators.single import PipelineOperator
from airflow_batch.operators.stage import StageOperator
from airflow_batch.operators.transforms import FilterOperator, JsonTransformOperator
from airflow_batch.pipeline import Pipeline, Stage
from airflow_batch.pipeline.spec import OnAssets

_ASSETS = ("inlets", "outlets")
_OPERATORS: dict[str, type[StageOperator]] = {"json_transform": JsonTransformOperator, "filter": FilterOperator}


class PipelineDAG(DAG):
    """Shows its pipeline's file in the Code tab."""

    source: Path
    scheduled_on: Sequence[str | dict[str, Any]] = ()
    """The assets of its schedule, as they are written."""

    def validate(self) -> None:
        # Airflow points `fileloc` at the loader after importing it, and calls this next. Tasks use `relative_fileloc`.
        self.fileloc = str(self.source)
        super().validate()  # type: ignore[no-untyped-call]


def run_task_id(name: str, pipeline: Pipeline) -> str:
    """`start` or `result`, unless a stage is called that. No stage's id holds a dot."""
    return f"pipeline.{name}" if name in pipeline.stages else name


def empty_dag(pipeline: Pipeline) -> PipelineDAG:
    """The pipeline's DAG, with its schedule, form and docs, but no tasks yet."""
    spec, further = pipeline.spec, airflow_arguments(pipeline.spec.airflow, pipeline.folder)
    # Airflow cannot show a DAG with assets in its `default_args`, and each task would update them.
    defaults = {key: value for key, value in (further.get("default_args") or {}).items() if key not in _ASSETS}
    arguments = {
        "description": printable(spec.description) or None,
        "tags": spec.tags,
        "params": form_params(pipeline),
        **schedule_arguments(pipeline),
        **further,
        "default_args": RETRY_DEFAULTS | defaults,
        "doc_md": pipeline_docs(pipeline, further.get("doc_md", "")),
    }
    dag = PipelineDAG(pipeline.name, auto_register=False, **arguments)
    dag.source = pipeline.path
    dag.scheduled_on = spec.schedule.assets if isinstance(spec.schedule, OnAssets) else ()
    dag.tags.add(DAG_TAG)
    return dag


def pipeline_dag(definition: Definition) -> PipelineDAG:
    with (dag := empty_dag(definition.pipeline)):
        # Airflow would copy the form's params several times for each task, though a task gets its DAG's when it runs.
        params, dag.params = dag.params, type(dag.params)()
        if definition.pipeline.spec.tasks == "one":
            last: BaseOperator = PipelineOperator(task_id="result", definition=definition)
        else:
            last = _tasks_per_stage(definition)
        last.add_outlets(run_outlets(definition.pipeline))
        dag.roots[0].inlets = as_assets((definition.pipeline.spec.airflow.get("default_args") or {}).get("inlets"))
        compat.mark_as_result(dag, last)
        dag.params = params
    return dag


def _tasks_per_stage(definition: Definition) -> BaseOperator:
    """Returns the last one."""
    pipeline = definition.pipeline
    start = StartOperator(task_id=run_task_id("start", pipeline), definition=definition)
    ends: dict[str, BaseOperator] = {}
    for stage in pipeline.stages.values():
        try:
            first, ends[stage.id] = _tasks(stage, definition)
        except Exception as error:
            error.add_note(f"In the `airflow` arguments of stage {stage.id!r}:")
            raise
        first.set_upstream([ends[need] for need in sorted(stage.needs)] or start)
    result_id = run_task_id("result", pipeline)
    result = ResultOperator(task_id=result_id, definition=definition, trigger_rule=TriggerRule.ALL_DONE)
    result.set_upstream([end for end in ends.values() if not end.downstream_task_ids])
    return result


def _tasks(stage: Stage, definition: Definition) -> tuple[BaseOperator, BaseOperator]:
    """The stage's first task and its last."""
    arguments = airflow_arguments(stage.spec.airflow, stage.folder or definition.pipeline.folder)
    if stage.spec.description:
        arguments.setdefault("doc_md", printable(stage.spec.description))
    if stage.completes or stage.is_alert:
        arguments.setdefault("trigger_rule", TriggerRule.ALL_DONE)
    component = stage.spec.component.replace("-", "_")
    if runner_class(stage).is_ranged:
        group = RangeGroup.named(stage.id, runner_class(stage).noun, tooltip=stage.spec.description)
        group.add_tasks(ForEachOperator if stage.loop_stages else ReadOperator, definition, stage.id, arguments)
        group.collect.custom_operator_name = component
        return group.split, group.collect
    # Our default retries are for a worker that dies. Whoever asks for retries means errors too.
    arguments["retries_errors"] = stage.waits and (definition.has_own_retries or "retries" in arguments)
    task = _operator_of(component).for_stage(definition, stage.id, **arguments)
    if component not in _OPERATORS:
        task.custom_operator_name = component
    return task, task


def _operator_of(component: str) -> type[StageOperator]:
    if component == "approval":
        from airflow_batch.operators.approval import ApprovalOperator

        return ApprovalOperator
    return _OPERATORS.get(component, StageOperator)


def check_as_airflow_will(dag: DAG, pipeline: Pipeline, loader: Path) -> None:
    """Raises now what Airflow would raise later, when it would blame the loader and so all its pipelines."""
    dag.validate()  # type: ignore[no-untyped-call]
    has_arguments = (
        pipeline.spec.airflow or pipeline.spec.publish or any(stage.spec.airflow for stage in pipeline.stages.values())
    )
    if has_arguments or _holds_nul([pipeline.spec.tags, pipeline.spec.input]):
        for executor in {task.executor for task in dag.tasks if task.executor}:
            compat.check_executor(executor, loader)
        if _holds_nul(compat.serialized(dag)):  # On PostgreSQL, it would stop the DAG processor.
            raise BatchError(r"Airflow cannot store \u0000 in a tag, an input's name or an `airflow` argument.")


def _holds_nul(value: Any) -> bool:
    return r"\u0000" in json.dumps(value, default=str).replace(r"\\", "")
