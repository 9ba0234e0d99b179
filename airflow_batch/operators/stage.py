"""The task of a stage that is neither a loop nor a reader."""

import time
from dataclasses import replace
from typing import Any, Self

from airflow.sdk import Context, TaskInstanceState, TriggerRule
from airflow.sdk.exceptions import AirflowSkipException

from airflow_batch.engine import steps
from airflow_batch.engine.planner import undone_work
from airflow_batch.engine.run import Run
from airflow_batch.engine.runners.catch_up import catch_up, note_own_task, unchecked
from airflow_batch.engine.runners.local import LocalRunner
from airflow_batch.engine.runners.summaries import log_stage
from airflow_batch.engine.state.outcomes import Outcome
from airflow_batch.errors import BatchError
from airflow_batch.operators.assets import announce_other_stages, announce_own_stage, note_unannounced
from airflow_batch.operators.base import ENDED_STATES, BatchOperator, Definition, ask_again_in, task_states
from airflow_batch.operators.metrics import RecordMetrics
from airflow_batch.operators.xcoms import publish
from airflow_batch.pipeline import Stage
from airflow_batch.settings import cores, settings
from airflow_batch.xcom import exact_xcom

_MOST_RANGES_BY_DEFAULT = 16


def split_task_id(task_id: str) -> str:
    return f"{task_id}.split"


class _OutletNotes(RecordMetrics):
    """Notes each stage that a task runs in the place of the stage's own, whose assets it must then update."""

    def __init__(self, task: BatchOperator, run: Run) -> None:
        super().__init__(run.manifest.pipeline)
        self._task, self._run = task, run

    def stage_starting(self, stage: Stage) -> None:
        note_unannounced(self._task, self._run, stage)


def bring_up_to_date(task: BatchOperator, run: Run, stages: list[Stage]) -> None:
    if stages := unchecked(run, stages):
        observed = replace(run, observer=_OutletNotes(task, run))
        catch_up(run, stages, LocalRunner(observed, min(cores(), default_ranges()), can_fork=True).run_stage)


def default_ranges() -> int:
    return settings().ranges or min(cores(), _MOST_RANGES_BY_DEFAULT)


class StageTask(BatchOperator):
    definition: Definition

    def __init__(self, *, definition: Definition, stage_id: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.definition = definition
        self.stage_id = stage_id

    def open_stage(self, context: Context) -> tuple[Run, Stage]:
        run = self.definition.open_run(context)
        stage = run.stage(self.stage_id)
        if self.definition.is_file and (earlier := unchecked(run, run.pipeline.upstream(stage))):
            states = task_states(context, [each.id for each in earlier])
            if any(state not in ENDED_STATES for state in states.values()):
                raise ask_again_in()  # An earlier stage was cleared too, but not those between it and this one.
            due = [each for each in earlier if states.get(each.id) != TaskInstanceState.SKIPPED]
            bring_up_to_date(self, run, due)
        return run, stage

    def check_needs(self, run: Run, stage: Stage) -> None:
        """A task may have been marked as a success without doing its work, on part of which this one must not run."""
        if self.trigger_rule == TriggerRule.ALL_SUCCESS:
            needs = (run.pipeline.stages[need] for need in sorted(run.pipeline.must_succeed_for(stage)))
            if reasons := undone_work(run, needs):
                raise BatchError("\n".join([f"Stage {stage.id!r} cannot run, as one that it needs has not.", *reasons]))

    def skip_unless_due(self, context: Context) -> None:
        """An `on_complete` stage runs whatever became of the tasks before it, so it checks what it needs itself.

        So does a stage of `on_failed_records`, which needs only that the run has started.
        """
        pipeline = self.definition.pipeline
        if (loop := (stage := pipeline.stages[self.stage_id]).completes) is not None:
            states = task_states(context, [split_task_id(loop), *pipeline.must_succeed_for(stage)])
            if any(state != TaskInstanceState.SUCCESS for state in states.values()):
                raise AirflowSkipException(f"Loop {loop!r} did not start, or a stage that this one reads has failed.")
        elif stage.is_alert:
            [start] = self.dag.roots
            if task_states(context, [start.task_id]).get(start.task_id) != TaskInstanceState.SUCCESS:
                raise AirflowSkipException("The run did not start, so it has no failed record.")

    def output_of(self, run: Run, outcome: Outcome, context: Context) -> Any:
        """What the stage's last task returns. It also settles which assets that task updates."""
        announce_own_stage(self, run, run.stage(self.stage_id))
        announce_other_stages(self, run)
        exact = exact_xcom(outcome.member("output", run.store), run.store, run.stage_folder(self.stage_id))
        return publish(self, context, exact, with_exact=not self.definition.is_file)


class StageOperator(StageTask):
    """Runs one stage, and returns its output."""

    def __init__(self, *, retries_errors: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.retries_errors = retries_errors

    @classmethod
    def for_stage(cls, definition: Definition, stage_id: str, **arguments: Any) -> Self:
        """The task of a stage in a pipeline's file."""
        return cls(task_id=stage_id, definition=definition, stage_id=stage_id, **arguments)

    def work(self, context: Context) -> Any:
        self.skip_unless_due(context)
        run, stage = self.open_stage(context)
        self.check_needs(run, stage)
        note_own_task(run, stage)
        self.prepare_stage(run, stage, context)
        started, outcome = time.monotonic(), steps.run_stage(run, stage)
        log_stage(run, stage, outcome, time.monotonic() - started)
        return self.output_of(run, outcome, context)

    def prepare_stage(self, run: Run, stage: Stage, context: Context) -> None:
        """Called once the stage is known to be due, just before it runs."""

    def is_worth_retrying(self, error: BatchError) -> bool:
        return self.retries_errors and error.__cause__ is not None
