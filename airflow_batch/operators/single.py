"""A whole pipeline in one task."""

from typing import Any

from airflow.sdk import Context

from airflow_batch.engine.processes import call_in_parent
from airflow_batch.engine.recovery.claims import note_airflow_task
from airflow_batch.engine.run import Run
from airflow_batch.engine.runners.local import LocalRunner, redriven
from airflow_batch.engine.stages.base import RangeResult
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.errors import BatchError
from airflow_batch.operators.base import BatchOperator, Definition, airflow_facts, is_newly_cleared
from airflow_batch.operators.ranges import count_records
from airflow_batch.operators.run import own_run, start_afresh
from airflow_batch.operators.stage import default_ranges
from airflow_batch.operators.xcoms import publish_result
from airflow_batch.pipeline import InvalidInputError, Stage
from airflow_batch.settings import cores
from airflow_batch.store import open_store


class PipelineOperator(BatchOperator):
    """Runs all of a pipeline's stages on this worker's cores, and returns the result.

    A retry resumes the run. A clear redrives it, unless the task had left nothing undone: then it starts afresh.
    """

    definition: Definition

    def __init__(self, *, definition: Definition, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.definition = definition

    def work(self, context: Context) -> Any:
        run = self._open_run(context)

        def count(stage: Stage, result: RangeResult) -> None:
            call_in_parent(count_records, run.manifest.pipeline, stage.id, result.fresh)

        result = LocalRunner(run, min(cores(), default_ranges()), on_range=count, can_fork=True).finish()
        xcom = publish_result(self, context, run, result)
        if not any(
            outcome and (outcome.failed_records or outcome.partial_records)
            for outcome in map(run.outcome, run.pipeline.stages)
        ):
            run.store.save(_completion_key(run), run.manifest.generation, durable=True)
        return xcom

    def is_worth_retrying(self, error: BatchError) -> bool:
        # Our default retries are for a worker that dies. Whoever asks for retries means errors too.
        if isinstance(error, InvalidInputError) or self.definition.problems:
            return False
        pipeline = self.definition.pipeline
        return self.definition.has_own_retries and any(stage.waits for stage in pipeline.stages.values())

    def _open_run(self, context: Context) -> Run:
        store, pipeline = open_store(create=True), self.definition.pipeline
        stored = own_run(store, context)
        if stored is None or is_newly_cleared(stored, context):
            self.definition.to_pin(store)
            if stored and store.load(_completion_key(stored), int) != stored.manifest.generation:
                stored = redriven(stored, pipeline, **airflow_facts(context))
            else:
                stored = start_afresh(store, pipeline, context, is_restart=stored is not None)
        note_airflow_task(stored)
        return Run.resume(stored, pipeline)


def _completion_key(run: StoredRun) -> str:
    """The run's own end will not do: after a redrive on the command line, a clear must not repeat its effects."""
    return f"{run.folder}/task-completed.json"
