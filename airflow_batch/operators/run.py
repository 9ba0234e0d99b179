"""The first and the last task of a run."""

from datetime import datetime
from typing import Any

from airflow.sdk import Context, TaskInstanceState

from airflow_batch.engine import steps
from airflow_batch.engine.run import begin_redrive, start_run
from airflow_batch.engine.state.manifest import Schedule, StoredRun
from airflow_batch.errors import BatchError
from airflow_batch.operators.base import (
    ENDED_STATES,
    ERROR_KEY,
    FAILED_STATES,
    BatchOperator,
    Definition,
    ask_again_in,
    generation_of,
    task_states,
)
from airflow_batch.operators.params import given_input
from airflow_batch.operators.xcoms import publish_result, received
from airflow_batch.store import open_store


class StartOperator(BatchOperator):
    """Checks the run's input and stores it. Clearing this task together with all that follow starts the run afresh."""

    def __init__(self, *, definition: Definition | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.definition = definition

    def work(self, context: Context) -> None:
        dag_run, store, generation = context["dag_run"], open_store(create=True), generation_of(context)
        pipeline = self.definition.to_pin(store) if self.definition else None
        stored = StoredRun.find(store, dag_run.dag_id, dag_run.run_id)
        if stored and not self._is_whole_run_new(context):
            self.log.info("The run keeps the work that it has done. Clear the whole run to start it afresh.")
            begin_redrive(stored, pipeline, generation)
            return
        given = given_input(pipeline, dag_run.conf or {}) if pipeline else received(dict(context["params"]))
        start_run(store, dag_run.dag_id, dag_run.run_id, pipeline, given, schedule_of(context), generation)

    def _is_whole_run_new(self, context: Context) -> bool:
        # A task also runs again when it returns to a DAG whose file was broken, but only a clear renews its retries.
        ti = context["ti"]
        if ti.max_tries != ti.try_number - 1 + (self.retries or 0):
            return False
        states = task_states(context, list(self.get_flat_relative_ids(upstream=False)))
        return all(state in (None, TaskInstanceState.REMOVED) for state in states.values())


def schedule_of(context: Context) -> Schedule:
    def text(moment: datetime | None) -> str | None:
        return moment.isoformat().replace("+00:00", "Z") if moment else None

    dag_run = context["dag_run"]
    times = (dag_run.logical_date, dag_run.data_interval_start, dag_run.data_interval_end)
    return Schedule(text(times[0]), text(times[1]), text(times[2]), is_backfill=dag_run.run_type == "backfill")


class ResultOperator(BatchOperator):
    """Follows every stage: returns the run's result and moves its watermark, or fails with the reasons."""

    definition: Definition

    def __init__(self, *, definition: Definition, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.definition = definition

    def work(self, context: Context) -> Any:
        [start] = self.dag.roots
        states = task_states(context, [start.task_id, *self.definition.pipeline.stages])
        if any(state not in ENDED_STATES for state in states.values()):
            # Only the last stages have an edge to this task. One of them may have ended early, for another's failure.
            raise ask_again_in()
        failed = [task_id for task_id, state in states.items() if state in FAILED_STATES]
        if start.task_id in failed:
            reason = context["ti"].xcom_pull(start.task_id, key=ERROR_KEY)
            raise BatchError(f"The run did not start. {reason or 'The log of its first task says why.'}")
        run = self.definition.open_run(context)
        reasons = [outcome.error for outcome in map(run.outcome, failed) if outcome and outcome.error]
        failure = "\n".join(reasons) or f"These did not succeed: {', '.join(failed)}."
        result = steps.finish(run, failure if failed else None)
        return publish_result(self, context, run, result)
