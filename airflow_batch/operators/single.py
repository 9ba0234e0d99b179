"""A whole pipeline in one task."""

from contextlib import suppress
from typing import Any

from airflow.sdk import Context

from airflow_batch.engine.processes import call_in_parent
from airflow_batch.engine.recovery.claims import note_airflow_task
from airflow_batch.engine.run import Run
from airflow_batch.engine.runners.local import LocalRunner, redriven
from airflow_batch.engine.stages.base import RangeResult
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.errors import BatchError
from airflow_batch.operators.base import BatchOperator, Definition, airflow_facts, is_newly_cleared, is_of_deleted_run
from airflow_batch.operators.params import given_input
from airflow_batch.operators.ranges import count_records
from airflow_batch.operators.run import own_run, start_afresh
from airflow_batch.operators.stage import default_ranges
from airflow_batch.operators.xcoms import publish_result
from airflow_batch.pipeline import InvalidInputError, InvalidPipelineError, Stage, resolve_input
from airflow_batch.settings import cores
from airflow_batch.store import Store, open_store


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
        if isinstance(error, InvalidInputError | InvalidPipelineError) or self.definition.problems:
            return False
        pipeline = self.definition.pipeline
        return self.definition.has_own_retries and any(stage.waits for stage in pipeline.stages.values())

    def _open_run(self, context: Context) -> Run:
        store, pipeline = open_store(create=True), self.definition.pipeline
        stored = own_run(store, context) or self._requeued_run(store, context)
        if stored is None or is_newly_cleared(stored, context):
            self.definition.to_pin(store)
            if stored and not _was_completed(stored):
                stored = redriven(stored, pipeline, **airflow_facts(context))
            else:
                stored = start_afresh(store, pipeline, context, is_restart=stored is not None)
        note_airflow_task(stored)
        return Run.resume(stored, pipeline)

    def _requeued_run(self, store: Store, context: Context) -> StoredRun | None:
        """A run that was set to queued between two tries looks like a new one, but must not repeat its effects."""
        dag_run, pipeline = context["dag_run"], self.definition.pipeline
        stored = StoredRun.find(store, dag_run.dag_id, dag_run.run_id) if context["ti"].try_number > 1 else None
        if stored is None or is_of_deleted_run(stored, context) or _was_completed(stored):
            return None
        run = Run.resume(stored, pipeline)
        with suppress(InvalidInputError):
            if resolve_input(run.pipeline, given_input(run.pipeline, dag_run.conf or {})) == run.input():
                return stored
        return None


def _was_completed(run: StoredRun) -> bool:
    return run.store.load(_completion_key(run), int) == run.manifest.generation


def _completion_key(run: StoredRun) -> str:
    """The run's own end will not do: after a redrive on the command line, a clear must not repeat its effects."""
    return f"{run.folder}/task-completed.json"
