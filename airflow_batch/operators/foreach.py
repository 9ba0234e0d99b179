"""A loop's mapped task, and the way to put a loop in a hand-written DAG."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, BaseOperator, TaskGroup

from airflow_batch import DAG_TAG
from airflow_batch.engine.stages.foreach import ForEachRunner
from airflow_batch.operators.base import RETRY_DEFAULTS, Definition
from airflow_batch.operators.ranges import RangeGroup, RangeOperator
from airflow_batch.operators.run import StartOperator
from airflow_batch.operators.xcoms import exactly
from airflow_batch.pipeline import build_pipeline
from airflow_batch.pipeline.imports import check_imports
from airflow_batch.pipeline.shorthand import LOOP_OPTIONS, loop_document

START_TASK_ID = "batch_start"


class ForEachOperator(RangeOperator):
    """Runs a loop's stages for each record in one range of its items. `over` sets up a whole loop."""

    @classmethod
    def over(
        cls,
        task_id: str,
        *,
        items: Any,
        handler: Any = None,
        operator: type[BaseOperator] | str | None = None,
        loop_stages: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> RangeGroup:
        """Adds a loop to the current DAG, as a task group whose `output` is the list of results.

        :param task_id: The id of the group's last task, whose XCom is the output.
        :param items: A list of any length, or an XCom that is one or refers to one.
        :param handler: A function, or a class with `process`, to call with each item.
        :param operator: Instead of a handler: an operator's class, to build with `args` and run for each item.
        :param loop_stages: Instead of either: stages as in a pipeline file, in order. `input` is the DAG's params.
        :param options: A foreach's settings; the keys of the handler's or operator's stage, such as `args`, `retry`,
            `rate_limit`, `expect` and `budget`; and any arguments of a task, which go to the mapped tasks.
        """
        given = {"dag": options.pop("dag", None), "parent_group": options.pop("task_group", None)}
        place = {name: value for name, value in given.items() if value is not None}
        try:
            group = RangeGroup.named(task_id, ForEachRunner.noun, **place)
        except RuntimeError:
            raise TypeError("ForEachOperator.over needs a DAG: call it within one, or pass dag=.") from None
        dag, stage_id = group.dag, group.collect_task_id.replace(".", "__")

        settings = {key: options.pop(key) for key in LOOP_OPTIONS if key in options}
        document = loop_document(stage_id, getattr(handler, "function", handler), loop_stages, settings, operator)
        definition = Definition(build_pipeline(document, Path(dag.fileloc)), is_file=False)
        if isinstance(operator, type):  # It is imported already, so a mistake in its arguments can show at once.
            check_imports(definition.pipeline)
        defaults = {key: value for key, value in RETRY_DEFAULTS.items() if key not in dag.default_args}
        group.add_tasks(cls, definition, stage_id, options, defaults=defaults, items=exactly(items))
        _start_of(dag, dag.task_group, defaults) >> group.split
        dag.tags.add(DAG_TAG)
        return group


def _start_of(dag: DAG, root: TaskGroup, defaults: dict[str, Any]) -> Any:
    """Apart from the loops, so that clearing a loop is a redrive and only clearing the run repeats effects."""
    if not dag.has_task(START_TASK_ID):
        StartOperator(task_id=START_TASK_ID, dag=dag, task_group=root, **defaults)
    return dag.get_task(START_TASK_ID)
