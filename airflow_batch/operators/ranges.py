"""The tasks of a loop or a reader: one splits its records, mapped ones run the ranges, and one collects them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import Context, TaskGroup, TaskInstanceState, TriggerRule, XComArg, conf
from airflow.sdk.exceptions import AirflowSkipException

from airflow_batch.engine import steps
from airflow_batch.engine.run import Run
from airflow_batch.engine.runners.catch_up import note_own_task
from airflow_batch.engine.search.index import update_index
from airflow_batch.engine.stages.base import Capacity, RangeResult, runner_class, runner_of
from airflow_batch.engine.stages.foreach import ForEachRunner
from airflow_batch.engine.stages.ranged import RangedRunner
from airflow_batch.engine.state.commits import StageCommits
from airflow_batch.engine.state.locks import locked
from airflow_batch.engine.status import stage_status
from airflow_batch.engine.steps import settle
from airflow_batch.errors import BatchError
from airflow_batch.operators.base import (
    ENDED_STATES,
    ERROR_KEY,
    FAILED_STATES,
    NO_ALERTS,
    Definition,
    ask_again_in,
    seconds_waited,
    task_states,
)
from airflow_batch.operators.compat import skip_unexpanded
from airflow_batch.operators.failures import counting_failed_records
from airflow_batch.operators.metrics import RecordMetrics, by_outcome
from airflow_batch.operators.stage import StageTask, default_ranges, split_task_id
from airflow_batch.operators.xcoms import PushesExactValue, received
from airflow_batch.pipeline import Stage

# Arguments that say where a task can run at all. The split imports handlers, and the collect may run a range.
_PLACEMENT = ("queue", "executor", "executor_config", "run_as_user", "owner")
# The collect runs the ranges that a clear has left out, and a loop's removals, so it is held to their limits.
_LIMITS = ("pool", "pool_slots", "execution_timeout")
# With any of these from `default_args`, Airflow would send an empty task to a worker.
_NOTHING_TO_RUN: dict[str, Any] = {"on_execute_callback": [], "on_success_callback": [], "inlets": [], "outlets": []}
_A_DAY = 86400


def _capacity(context: Context) -> Capacity:
    return Capacity(
        ranges=default_ranges(),
        at_once=context["dag"].max_active_tasks,
        most_ranges=conf.getint("core", "max_map_length"),
        shows_items=True,
        can_fork=True,
    )


def _run_range(run: Run, stage: Stage, number: int, context: Context) -> RangeResult:
    return steps.run_range(
        replace(run, observer=RecordMetrics(run.manifest.pipeline)), stage, number, _capacity(context)
    )


def _split_again(run: Run, stage: Stage, context: Context) -> bool:
    """Does the work of a split that a clear has left out, if the data or the file has been mended since it ran."""
    runner, generation = runner_of(run, stage), run.manifest.generation
    if not generation or not isinstance(runner, RangedRunner):
        return False
    with locked(run.store, f"{runner.folder}/split.lock", _A_DAY):
        if (plan := runner.latest_plan()) is None or plan.generation == generation or runner.decision(plan).stands:
            return False
        if stage_status(run, stage.id).running:  # The new plan must know all that the old one's ranges have done.
            raise ask_again_in()
        runner.split(_capacity(context))
        return True


def _begun_in_this_generation(run: Run, stage: Stage) -> set[int]:
    runner = runner_of(run, stage)
    plan = runner.latest_plan() if isinstance(runner, RangedRunner) else None
    ranges = StageCommits.read(run.store, plan).ranges if plan else []
    return {number for number, state in enumerate(ranges) if state.generation == run.manifest.generation}


class SplitOperator(StageTask):
    """Cuts the records into ranges. Its XCom only names them, since each mapped task fetches all of it."""

    template_fields: Sequence[str] = ("items",)

    def __init__(self, *, items: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.items = items

    def work(self, context: Context) -> list[str]:
        self.skip_unless_due(context)
        run, stage = self.open_stage(context)
        if self.definition.is_file:
            self.check_needs(run, stage)
            runner = runner_of(run, stage)
        else:
            run.mark_running()
            runner = ForEachRunner(run, stage, received(self.items))
        plan = runner.split(_capacity(context))
        labels = [each.label for each in plan.ranges]
        # The scheduler takes longer to start a task than a small source takes to read.
        if runner.is_quick(plan) and not stage.spec.airflow:
            with suppress(BatchError):  # The last task takes up what is left, meets the same error, and reports it.
                for number in range(len(plan.ranges)):
                    _run_range(run, stage, number, context)
            labels = []
        if not labels:  # The scheduler would take a pass of its own to find that out.
            skip_unexpanded(ranges_task_id(self.task_id.removesuffix(split_task_id(""))))
        return labels


class RangeOperator(StageTask):
    """Runs one range of a stage's records, from its last checkpoint."""

    def __init__(self, *, range_label: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.range_label = range_label

    def work(self, context: Context) -> dict[str, int]:
        run, stage = self.open_stage(context)
        number = context["ti"].map_index or 0
        if is_later := number and runner_class(stage).is_sequential(stage):
            self._wait_for_turn(context, number)
        if _split_again(run, stage, context) and is_later:
            for earlier in range(number):  # Their tasks ran under the old plan.
                _run_range(run, stage, earlier, context)
        result = _run_range(run, stage, number, context)
        if result.error:
            raise result.error
        if result.stopped:
            raise AirflowSkipException("Stopped, as the stage has failed elsewhere, or no longer has this range.")
        self.log.info("%s.", result.counts)
        return by_outcome(result.counts)

    def is_worth_retrying(self, error: BatchError) -> bool:
        # Such as a handler's `prepare` that could not connect. A record's own error never gets here.
        return error.__cause__ is not None and not isinstance(error.__cause__, BatchError)

    def _wait_for_turn(self, context: Context, number: int) -> None:
        """Running one instance at a time is not order: the next one would start while this one awaits its retry."""
        states = task_states(context, [self.task_id])
        if any(states.get(f"{self.task_id}_{earlier}") not in ENDED_STATES for earlier in range(number)):
            raise ask_again_in()


class ReadOperator(RangeOperator):
    """Reads one part of a source into the work store."""


class CollectOperator(StageTask, PushesExactValue):
    """Joins the ranges, and returns the stage's output. It runs after a failure too, to record what was done."""

    def work(self, context: Context) -> Any:
        states = task_states(context, [split_task_id(self.task_id), ranges_task_id(self.task_id)])
        if any(state not in ENDED_STATES for state in states.values()):  # A range has failed while others still run.
            raise ask_again_in(min(seconds_waited(context) / 4, 60))
        if states[split_task_id(self.task_id)] != TaskInstanceState.SUCCESS:
            raise BatchError(f"Stage {self.stage_id!r} did not start, as a task before this one has failed.")

        run, stage = self.open_stage(context)
        note_own_task(run, stage)
        outcome = steps.collect(run, stage, _capacity(context), self._why_broken(run, stage, states, context))
        if not self.definition.is_file:
            with counting_failed_records(context, run):
                if not outcome.error:
                    settle(run, None)
                run.mark_ended(succeeded=not outcome.error)
            update_index(run.store, run.manifest.pipeline)
        if outcome.error:
            raise BatchError(outcome.error)
        return self.output_of(run, outcome, context)

    def _why_broken(self, run: Run, stage: Stage, states: dict[str, str | None], context: Context) -> str | None:
        failed = {int(name.rpartition("_")[2]) for name, state in states.items() if state in FAILED_STATES}
        if failed and run.manifest.generation:
            # A task that a clear has left out is still red from before it, and its range is now this task's to run.
            failed &= _begun_in_this_generation(run, stage)
        if not failed:
            return None
        reason = context["ti"].xcom_pull(ranges_task_id(self.task_id), key=ERROR_KEY, map_indexes=min(failed))
        return reason or f"Stage {self.stage_id!r} failed: see the log of its task with map index {min(failed)}."


def ranges_task_id(task_id: str) -> str:
    return f"{task_id}.ranges"


class RangeGroup(TaskGroup):
    """A stage's tasks. The last one has the stage's own id, so its XCom is found like any other stage's."""

    split: SplitOperator
    collect: CollectOperator

    @classmethod
    def named(cls, name: str, noun: str, **arguments: Any) -> Self:
        """An empty group in the current DAG. It cannot be called `name` itself, as its last task is."""
        return cls(f"{name.replace('.', '__')}__{noun}", prefix_group_id=False, group_display_name=name, **arguments)

    @property
    def collect_task_id(self) -> str:
        """It has the prefix of any group around this one."""
        return str((self.parent_group or self).child_id(self.group_display_name))  # type: ignore[no-untyped-call]

    @property
    def output(self) -> XComArg:
        return self.collect.output

    def add_tasks(
        self,
        kind: type[RangeOperator],
        definition: Definition,
        stage_id: str,
        arguments: dict[str, Any],
        *,
        defaults: dict[str, Any] | None = None,
        items: Any = None,
    ) -> None:
        """`arguments` go to the mapped tasks, and `defaults` to all."""
        stage, arguments, task_id = definition.pipeline.stages[stage_id], dict(arguments), self.collect_task_id
        common = {"definition": definition, "stage_id": stage_id, **(defaults or {})}
        placed = common | {key: arguments[key] for key in _PLACEMENT if key in arguments}
        first = {key: arguments.pop(key) for key in ("trigger_rule", "inlets") if key in arguments}
        # An asset is updated once, when the whole stage has succeeded.
        last: dict[str, Any] = {key: arguments.pop(key) for key in ("outlets", "doc_md") if key in arguments}
        last |= {key: arguments[key] for key in _LIMITS if key in arguments}
        if (at_once := runner_class(stage).max_ranges_at_once(stage)) is not None:
            arguments["max_active_tis_per_dagrun"] = min(at_once, arguments.get("max_active_tis_per_dagrun", at_once))

        with self.dag, self:
            self.split = SplitOperator(task_id=split_task_id(task_id), items=items, **placed, **first)
            ranges = kind.partial(
                task_id=ranges_task_id(task_id),
                map_index_template="{{ task.range_label }}",
                **(NO_ALERTS | common | arguments),
            ).expand(range_label=self.split.output)
            # The last task must run after a range has failed, and not after the split has. The one trigger rule that
            # says so would skip it after a skipped range, so it follows an empty task, which the scheduler ends itself.
            ended = EmptyOperator(task_id=f"{task_id}.ended", trigger_rule=TriggerRule.NONE_FAILED, **_NOTHING_TO_RUN)
            rule = TriggerRule.ALL_DONE_MIN_ONE_SUCCESS
            self.collect = CollectOperator(task_id=task_id, trigger_rule=rule, **placed, **last)
            ended.set_upstream(ranges)
            self.collect.set_upstream([self.split, ended])
