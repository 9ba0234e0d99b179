"""The DAG of a file that has a mistake. It says what is wrong, fails on its schedule, and spares runs under way."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from airflow.sdk import Context, get_parsing_context

from airflow_batch.errors import BatchError
from airflow_batch.factory.dags import PipelineDAG, check_as_airflow_will, empty_dag, pipeline_dag
from airflow_batch.factory.documentation import printable, problems_docs, problems_in
from airflow_batch.operators.base import BatchOperator, Definition
from airflow_batch.operators.sources import Source, last_good_sources
from airflow_batch.pipeline import Pipeline, build_pipeline
from airflow_batch.pipeline.documents import Document
from airflow_batch.pipeline.json_text import MAX_FILE_MB, read_text
from airflow_batch.pipeline.problems import CannotContinueError, Problems

INVALID_TAG = "invalid-pipeline"
_SCHEDULE_KEYS = ("schedule", "timezone", "start_date", "end_date", "catchup")


class InvalidPipelineOperator(BatchOperator):
    """Fails with the problems of its pipeline's file."""

    def __init__(self, *, problems: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.problems = problems

    def work(self, context: Context) -> None:
        raise BatchError(self.problems)


def problems_of(details: Mapping[str, Any]) -> str | None:
    """What is wrong with a DAG's file, given the REST API's details of that DAG."""
    is_broken = any(tag["name"] == INVALID_TAG for tag in details.get("tags") or ())
    return problems_in(details.get("doc_md") or "") if is_broken else None


def broken_dag(dag_id: str, path: Path, problems: str, loader: Path, *, is_copy: bool = False) -> PipelineDAG:
    """`is_copy` says that another file has the pipeline's real DAG, so that this one must never be scheduled."""
    broken = _BrokenFile(dag_id, path, printable(problems.replace(f"{path.parent}/", "")), loader)
    dag = (None if is_copy else broken.closest_dag()) or broken.placeholder({})
    dag.description = f"This pipeline cannot run. {broken.problems.splitlines()[0][:300]}"
    dag.doc_md = problems_docs(broken.problems)
    dag.tags.add(INVALID_TAG)
    # If Airflow could not store the file as the DAG's code, it would store none of the loader's DAGs.
    dag.source = path if _is_text(path) else Path(__file__)
    return dag


@dataclass(frozen=True)
class _BrokenFile:
    dag_id: str
    path: Path
    problems: str
    loader: Path

    def closest_dag(self) -> PipelineDAG | None:
        """The first candidate that Airflow accepts, and that has the task which this process is to run."""
        task_id = get_parsing_context().task_id
        for candidate in self._candidates():
            with suppress(Exception):  # The file's problems are reported already.
                dag = candidate()
                if task_id is None or dag.has_task(task_id):
                    return dag
        return None

    def placeholder(self, keys: dict[str, Any]) -> PipelineDAG:
        """A DAG with these keys of a pipeline, and a single task in the place of `result`."""
        pipeline = self._stand_in(keys)
        with (dag := empty_dag(pipeline)):
            # A worker that knows no good source stands in for whichever task it has been given.
            task_id = get_parsing_context().task_id or "result"
            InvalidPipelineOperator(task_id=task_id, task_display_name="problems", problems=self.problems, retries=0)
        check_as_airflow_will(dag, pipeline, self.loader)
        return dag

    def _candidates(self) -> Iterator[Callable[[], PipelineDAG]]:
        written = self._document()
        # A schedule that the broken file states is the latest word, and its `airflow` keys hold the team's alerts.
        schedule = {key: written[key] for key in _SCHEDULE_KEYS if key in written and written.get("schedule")}
        for source in last_good_sources(self.dag_id):
            yield partial(self._last_good, source, schedule)
            yield partial(self._last_good, source, {})
        yield partial(self.placeholder, schedule | {"airflow": written.get("airflow", {})})
        yield partial(self.placeholder, schedule)

    def _last_good(self, source: Source, schedule: dict[str, Any]) -> PipelineDAG:
        pipeline = source.parse(self.path.parent)
        if schedule:
            spec = self._stand_in(schedule).spec
            changed = {key: getattr(spec, key) for key in _SCHEDULE_KEYS}
            pipeline = replace(pipeline, spec=pipeline.spec.model_copy(update=changed))
        dag = pipeline_dag(Definition(replace(pipeline, name=self.dag_id), problems=self.problems))
        check_as_airflow_will(dag, pipeline, self.loader)
        return dag

    def _stand_in(self, keys: dict[str, Any]) -> Pipeline:
        document = {**keys, "stages": [{"id": "problems", "component": "json_transform"}]}
        return replace(build_pipeline(document, self.path), name=self.dag_id)

    def _document(self) -> dict[str, Any]:
        problems = Problems(str(self.path))
        with suppress(CannotContinueError):
            document = Document(read_text(self.path, MAX_FILE_MB, problems), self.path.name).parse(problems)
            return document if isinstance(document, dict) else {}
        return {}


def _is_text(path: Path) -> bool:
    with suppress(OSError, ValueError):
        return "\0" not in path.read_text(encoding="utf-8")
    return False
