"""One pipeline as a DAG, or as a placeholder that says what is wrong with its file."""

import json
import re
from itertools import chain
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, BaseOperator, Context, TriggerRule
from airflow.sdk.exceptions import AirflowFailException

from airflow_batch.engine.stages.base import runner_class
from airflow_batch.errors import BatchError
from airflow_batch.factory.arguments import airflow_arguments, schedule_arguments
from airflow_batch.operators.base import RETRY_DEFAULTS, Definition
from airflow_batch.operators.foreach import ForEachOperator
from airflow_batch.operators.params import form_params
from airflow_batch.operators.ranges import ReadOperator, range_group
from airflow_batch.operators.run import ResultOperator, StartOperator
from airflow_batch.operators.stage import StageOperator
from airflow_batch.pipeline import Pipeline, Stage
from airflow_batch.values import encode, indented

INVALID_TAG = "invalid-pipeline"


class PipelineDAG(DAG):
    """Shows its JSON in the Code tab."""

    source: Path

    def validate(self) -> None:
        # Airflow points `fileloc` at the loader after importing it, and calls this next. Tasks use `relative_fileloc`.
        self.fileloc = str(self.source)
        super().validate()  # type: ignore[no-untyped-call]


def run_task_id(name: str, pipeline: Pipeline) -> str:
    """`start` or `result`, unless a stage is called that. No stage's id holds a dot."""
    return f"pipeline.{name}" if name in pipeline.stages else name


def pipeline_dag(pipeline: Pipeline) -> DAG:
    spec, definition = pipeline.spec, Definition(pipeline)
    further = airflow_arguments(spec.airflow, pipeline.folder)
    own_defaults = further.pop("default_args", None) or {}
    arguments = {
        "description": _printable(spec.description) or None,
        "tags": spec.tags,
        "params": form_params(pipeline),
        "default_args": RETRY_DEFAULTS | own_defaults,
        **schedule_arguments(pipeline),
        **further,
        "doc_md": _documentation(pipeline, further.get("doc_md", "")),
    }
    with _dag(pipeline.name, pipeline.path, arguments) as dag:
        start = StartOperator(task_id=run_task_id("start", pipeline), definition=definition)
        ends: dict[str, BaseOperator] = {}
        for stage in pipeline.stages.values():
            try:
                first, ends[stage.id] = _tasks(stage, definition, "retries" in own_defaults)
            except Exception as error:
                error.add_note(f"In the `airflow` arguments of stage {stage.id!r}:")
                raise
            first.set_upstream([ends[need] for need in sorted(stage.needs)] or start)
        result_id = run_task_id("result", pipeline)
        result = ResultOperator(task_id=result_id, definition=definition, trigger_rule=TriggerRule.ALL_DONE)
        result.set_upstream([start, *ends.values()])
        dag.add_result(result.output)
    return dag


def _tasks(stage: Stage, definition: Definition, has_own_retries: bool) -> tuple[BaseOperator, BaseOperator]:
    """The stage's first task and its last."""
    arguments = airflow_arguments(stage.spec.airflow, definition.pipeline.folder)
    if stage.spec.description:
        arguments.setdefault("doc_md", _printable(stage.spec.description))
    if stage.completes:
        arguments.setdefault("trigger_rule", TriggerRule.ALL_DONE)
    if runner_class(stage).is_ranged:
        kind = ForEachOperator if stage.loop_stages else ReadOperator
        group = range_group(kind, stage.id, definition, stage.id, arguments)
        return group.split, group.collect
    # Our default retries are for a worker that dies. Whoever asks for retries means errors too.
    retries_errors = stage.waits and (has_own_retries or "retries" in arguments)
    task = StageOperator(
        task_id=stage.id, definition=definition, stage_id=stage.id, retries_errors=retries_errors, **arguments
    )
    return task, task


def check_as_airflow_will(dag: DAG, pipeline: Pipeline) -> None:
    """Raises now what Airflow would raise later, when it would blame the loader and so all its pipelines."""
    dag.validate()  # type: ignore[no-untyped-call]
    if (
        r"\u0000" in pipeline.text
        or pipeline.spec.airflow
        or any(stage.spec.airflow for stage in pipeline.stages.values())
    ):
        from airflow.executors.executor_loader import ExecutorLoader
        from airflow.serialization.serialized_objects import DagSerialization

        for executor in {task.executor for task in dag.tasks if task.executor}:
            ExecutorLoader.lookup_executor_name_by_str(executor)
        serialized = DagSerialization.to_dict(dag)
        if r"\u0000" in json.dumps(serialized).replace(r"\\", ""):  # On PostgreSQL, it would stop the DAG processor.
            raise BatchError(r"Airflow cannot store \u0000 in a tag, an input's name or an `airflow` argument.")
        DagSerialization.from_dict(serialized)


class InvalidPipelineOperator(BaseOperator):
    """Fails with the problems of its pipeline's file."""

    def __init__(self, *, problems: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.problems = problems

    def execute(self, context: Context) -> None:
        raise AirflowFailException(self.problems)


def placeholder_dag(dag_id: str, path: Path, problems: str) -> DAG:
    problems = _printable(problems.replace(f"{path.parent}/", ""))
    arguments = {
        "description": f"This pipeline cannot run. {problems.splitlines()[0][:300]}",
        "doc_md": f"### This pipeline cannot run\n\n{_code(problems)}\n\nFix the file, and the DAG comes back.",
        "tags": [INVALID_TAG],
        "schedule": None,
    }
    with _dag(dag_id, path, arguments) as dag:
        # It takes the place of `result`, so that a run whose file breaks ends red and can be cleared from there.
        InvalidPipelineOperator(task_id="result", task_display_name="problems", problems=problems, retries=0)
    try:
        if "\0" in path.read_text(encoding="utf-8"):
            raise ValueError
    except (OSError, ValueError):  # Airflow could not store it as the DAG's code, and would store none of the DAGs.
        dag.source = Path(__file__)
    return dag


def _dag(dag_id: str, path: Path, arguments: dict[str, Any]) -> PipelineDAG:
    dag = PipelineDAG(dag_id, auto_register=False, **arguments)
    dag.source = path
    return dag


def _documentation(pipeline: Pipeline, own: str) -> str:
    spec = pipeline.spec
    rows = [
        f"| `{stage.id}` | {stage.spec.component} | {_cell(stage.spec.description)} |"
        for stage in chain.from_iterable(stage.family() for stage in pipeline.stages.values())
    ]
    version = "" if spec.version is None else f"version {spec.version}, "
    parts = [
        spec.description,
        own,
        "\n".join(["| Stage | Component | |", "|---|---|---|", *rows]),
        spec.output and f"The result:\n\n{_code(indented(encode(spec.output)).decode())}",
        # Operators' arguments do not count towards a DAG's version, but its docs do.
        f"From `{pipeline.path.name}`, {version}digest {pipeline.digest}.",
    ]
    return _printable("\n\n".join(part for part in parts if isinstance(part, str) and part))


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")


def _code(text: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}\n{text}\n{fence}"


def _printable(text: str) -> str:
    """PostgreSQL stores no NUL."""
    return text.replace("\0", "")
