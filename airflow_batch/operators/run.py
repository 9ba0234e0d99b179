"""The first and the last task of a run."""

from typing import Any

from airflow.sdk import Context, TaskInstanceState, TriggerRule

from airflow_batch.engine import steps
from airflow_batch.engine.planner import undone_work
from airflow_batch.engine.run import Run
from airflow_batch.engine.start import start_run
from airflow_batch.engine.state.manifest import Schedule, StoredRun
from airflow_batch.errors import BatchError
from airflow_batch.operators.assets import announce_run
from airflow_batch.operators.base import (
    ENDED_STATES,
    ERROR_KEY,
    FAILED_STATES,
    BatchOperator,
    Definition,
    airflow_facts,
    ask_again_in,
    dag_run_key,
    iso_time,
    redrive,
    task_states,
)
from airflow_batch.operators.events import starting_events
from airflow_batch.operators.failures import counting_failed_records
from airflow_batch.operators.params import run_input
from airflow_batch.operators.stage import bring_up_to_date, split_task_id
from airflow_batch.operators.xcoms import publish_result, received
from airflow_batch.pipeline import Pipeline
from airflow_batch.store import Store, open_store

_RULES_THAT_SKIP = (TriggerRule.ONE_FAILED, TriggerRule.ALL_FAILED, TriggerRule.ALL_SKIPPED)
"""These skip a task whose upstream tasks have all succeeded."""


class StartOperator(BatchOperator):
    """Checks the run's input and stores it. Clearing this task together with all that follow starts the run afresh."""

    def __init__(self, *, definition: Definition | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.definition = definition

    def work(self, context: Context) -> None:
        store = open_store(create=True)
        pipeline = self.definition.to_pin(store) if self.definition else None
        if (stored := own_run(store, context)) and not self._is_whole_run_new(context):
            self.log.info("The run keeps the work that it has done. Clear the whole run to start it afresh.")
            redrive(stored, pipeline, context)
        else:
            start_afresh(store, pipeline, context, is_restart=stored is not None)

    def _is_whole_run_new(self, context: Context) -> bool:
        # A task also runs again when it returns to a DAG whose file was broken, but only a clear renews its retries.
        ti = context["ti"]
        if ti.max_tries != ti.try_number - 1 + (self.retries or 0):
            return False
        states = task_states(context, list(self.get_flat_relative_ids(upstream=False)))
        return all(state in (None, TaskInstanceState.REMOVED) for state in states.values())


def own_run(store: Store, context: Context) -> StoredRun | None:
    """This DAG run in the work store. What is there under its id may be of a run that has been deleted."""
    stored = StoredRun.find(store, context["dag_run"].dag_id, context["dag_run"].run_id)
    known = stored.manifest.dag_run if stored else None
    return None if known and not dag_run_key(context).continues(known) else stored


def start_afresh(store: Store, pipeline: Pipeline | None, context: Context, *, is_restart: bool) -> StoredRun:
    dag_run = context["dag_run"]
    given = run_input(pipeline, context) if pipeline else received(dict(context["params"]))
    times = map(iso_time, (dag_run.logical_date, dag_run.data_interval_start, dag_run.data_interval_end))
    is_backfill, events = dag_run.run_type == "backfill", starting_events(store, pipeline, context)
    schedule = Schedule(next(times), next(times), next(times), is_backfill=is_backfill, events=events)
    facts = airflow_facts(context)
    return start_run(store, dag_run.dag_id, dag_run.run_id, pipeline, given, schedule, is_restart=is_restart, **facts)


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
        if failed:  # The task that failed first has raised the alarm.
            self.on_failure_callback, self.email_on_failure = [], False
        if start.task_id in failed:
            reason = context["ti"].xcom_pull(start.task_id, key=ERROR_KEY)
            raise BatchError(f"The run did not start. {reason or 'The log of its first task says why.'}")
        run = self.definition.open_run(context)
        skipped = self._skipped_by_rule(run, states)
        stages = [stage for stage in run.pipeline.stages.values() if stage.id not in skipped]
        failure = None
        if failed:
            failure = "\n".join(undone_work(run, stages)) or f"These did not succeed: {', '.join(failed)}."
        else:
            try:
                bring_up_to_date(self, run, stages)
            except BatchError as error:
                failure = str(error)
        with counting_failed_records(context, run):
            result = steps.finish(run, failure, skipped)
        announce_run(self, run, context)
        return publish_result(self, context, run, result)

    def _skipped_by_rule(self, run: Run, states: dict[str, str | None]) -> set[str]:
        """A run's timeout also leaves its unfinished tasks as skipped, and that excuses none of them."""
        skipped: set[str] = set()
        for stage in run.pipeline.stages.values():
            if states.get(stage.id) == TaskInstanceState.SKIPPED:
                first = self.dag.task_dict.get(split_task_id(stage.id)) or self.dag.task_dict[stage.id]
                if first.trigger_rule in _RULES_THAT_SKIP or not skipped.isdisjoint(stage.needs):
                    skipped.add(stage.id)
        return skipped
