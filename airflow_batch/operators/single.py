"""A whole pipeline in one task."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from airflow.sdk import Context

from airflow_batch.engine.run import Run
from airflow_batch.engine.runners.local import LocalRunner, redriven
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.outcomes import Attempt
from airflow_batch.engine.state.plans import latest_plan
from airflow_batch.errors import BatchError
from airflow_batch.operators.assets import announce_run
from airflow_batch.operators.base import BatchOperator, Definition, airflow_facts, is_newly_cleared, is_of_deleted_run
from airflow_batch.operators.failures import counting_failed_records
from airflow_batch.operators.metrics import RecordMetrics
from airflow_batch.operators.params import run_input
from airflow_batch.operators.run import own_run, start_afresh
from airflow_batch.operators.stage import default_ranges
from airflow_batch.operators.xcoms import publish_result
from airflow_batch.pipeline import InvalidInputError, InvalidPipelineError, Stage, resolve_input
from airflow_batch.pipeline.inputs import with_defaults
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
        observed = replace(run, observer=RecordMetrics(run.manifest.pipeline))
        with counting_failed_records(context, run):
            result = LocalRunner(observed, min(cores(), default_ranges()), can_fork=True).finish()
        announce_run(self, run, context)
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
            if stored and not _was_completed(stored) and not self._takes_new_input(stored, context):
                stored = redriven(stored, pipeline, **airflow_facts(context))
            else:
                stored = start_afresh(store, pipeline, context, is_restart=stored is not None)
                store.save(_given_names_key(stored), list(run_input(pipeline, context)))
        return Run.resume(stored, pipeline)

    def _takes_new_input(self, stored: StoredRun, context: Context) -> bool:
        """Whether the run must start afresh, as a backfill has changed its conf. Raises if it is too late for that."""
        run = Run.resume(stored, self.definition.pipeline)
        if not (changed := ", ".join(_changed_inputs(run, run_input(run.pipeline, context)))):
            return False
        if stage := next((each for each in run.pipeline.stages.values() if _has_had_effects(run, each)), None):
            raise InvalidInputError(
                f"The run's conf has changed ({changed}), but stage {stage.id!r} has already had effects with the old "
                "values. To go on, give it those again. To repeat its effects with the new ones, trigger a new run. "
                "See docs/airflow.md."
            )
        self.log.info("The run's conf has changed (%s), and it has had no effects, so it starts afresh.", changed)
        return True

    def _requeued_run(self, store: Store, context: Context) -> StoredRun | None:
        """A run that was set to queued between two tries looks like a new one, but must not repeat its effects."""
        dag_run, pipeline = context["dag_run"], self.definition.pipeline
        stored = StoredRun.find(store, dag_run.dag_id, dag_run.run_id) if context["ti"].try_number > 1 else None
        if stored is None or is_of_deleted_run(stored, context) or _was_completed(stored):
            return None
        run = Run.resume(stored, pipeline)
        with suppress(InvalidInputError):
            if resolve_input(run.pipeline, run_input(run.pipeline, context)) == run.input():
                return stored
        return None


def _changed_inputs(run: Run, given: dict[str, Any]) -> list[str]:
    """Only those that were or are given count, since a default that an edit has changed is no change of the conf."""
    schema, pinned = run.pipeline.spec.input or {}, run.input()
    names = {*given, *(run.store.load(_given_names_key(run), list[str]) or ())}
    whole = with_defaults(schema, given, schema)
    return sorted(name for name in names if whole.get(name) != pinned.get(name))


def _has_had_effects(run: Run, stage: Stage) -> bool:
    """Whether the stage may have: one that has failed or was cut off counts."""
    folder = run.stage_folder(stage.id)
    if not stage.has_effects:
        return False
    if stage.loop_stages:
        return latest_plan(run.store, folder) is not None
    if outcome := run.last_outcome(stage.id):
        return not outcome.skipped
    # A redrive begins an attempt at each stage that is due, so one proves nothing until its needs have been met.
    has_begun = Attempt.latest(run.store, folder) is not None
    return has_begun and all(map(run.last_outcome, run.pipeline.must_succeed_for(stage)))


def _given_names_key(run: StoredRun) -> str:
    return f"{run.folder}/given-inputs.json"


def _was_completed(run: StoredRun) -> bool:
    return run.store.load(_completion_key(run), int) == run.manifest.generation


def _completion_key(run: StoredRun) -> str:
    """The run's own end will not do: after a redrive on the command line, a clear must not repeat its effects."""
    return f"{run.folder}/task-completed.json"
