"""The checks that must import the code which a stage names. Parsing a DAG imports none, so they are made apart."""

from collections.abc import Callable
from contextlib import suppress

from airflow_batch.pipeline.documents import Document
from airflow_batch.pipeline.model import Pipeline, Stage
from airflow_batch.pipeline.problems import CannotContinueError, InvalidPipelineError, Problems


def check_imports(pipeline: Pipeline, is_called: Callable[[Stage], bool] = lambda stage: True) -> None:
    """Raises `InvalidPipelineError` if a stage names code that is missing, or that does not take its arguments."""
    found = [
        (stage.id, key, message)
        for outer in pipeline.stages.values()
        for stage in filter(is_called, outer.family())
        for key, message in stage.component.import_problems(stage.spec.config, stage.folder or pipeline.folder)
    ]
    if not found:
        return
    document, problems = Document(pipeline.text, pipeline.path.name), Problems(str(pipeline.path))
    written = document.parse(problems)["stages"] if pipeline.text else []
    places = {stage["id"]: place for place, stage in enumerate(written)}
    with suppress(CannotContinueError):
        for stage_id, key, message in found:
            if stage_id in places:
                problems.add(("stages", places[stage_id], "config", *key.split(".")), message)
            else:  # It comes from an included file, or from Python.
                problems.add((), f"Stage {stage_id!r}, {key}: {message}")
    raise InvalidPipelineError(document.with_lines(problems) if written else problems.found, pipeline.name)
