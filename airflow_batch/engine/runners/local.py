"""Runs a pipeline without Airflow: the same steps, with the ranges on a pool of processes."""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from airflow_batch.engine import steps
from airflow_batch.engine.planner import is_due, plan_redrive, stages_to_redrive
from airflow_batch.engine.processes import CrashError, call_in_child, run_on_workers
from airflow_batch.engine.run import Run
from airflow_batch.engine.runners.summaries import log_kept_and_due, log_stage
from airflow_batch.engine.stages.base import Capacity, StageFailedError, failing_as, runner_class
from airflow_batch.engine.start import begin_redrive, claim_for, start_run
from airflow_batch.engine.state.manifest import Schedule, StoredRun
from airflow_batch.engine.state.outcomes import Outcome
from airflow_batch.errors import BatchError, NotReadyError
from airflow_batch.pipeline import InvalidInputError, Pipeline, Stage, resolve_input
from airflow_batch.store import Store

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_POLL_SECONDS = 1.0


def open_run(
    store: Store,
    pipeline: Pipeline,
    run_id: str,
    given: dict[str, Any] | None,
    *,
    restart: bool = False,
    schedule: Schedule | None = None,
) -> Run:
    """Starts the run, or takes up the one that has this id. A failed one is taken up as a redrive."""
    stored = None if restart else StoredRun.find(store, pipeline.name, run_id)
    if stored is None:
        return Run.resume(
            start_run(store, pipeline.name, run_id, pipeline, given or {}, schedule or Schedule()), pipeline
        )
    run = Run.resume(stored, pipeline)
    if given is not None and resolve_input(run.pipeline, given) != run.input():
        raise InvalidInputError(
            f"Run {run_id!r} was started with another input. Use another --run-id, or --restart to drop its work."
        )
    if (end := run.end()) and not end.succeeded:
        return redriven(stored, pipeline)
    claim_for(run)
    if run.pipeline.digest != pipeline.digest:
        log.warning(
            "%s has been edited since run %r started. A redrive will use the edited file.", pipeline.path, run_id
        )
    return run


def redriven(stored: StoredRun, pipeline: Pipeline, **of_airflow: Any) -> Run:
    if refusal := plan_redrive(stored, pipeline.stages).refusal:  # A refusal must leave the run as it was.
        raise BatchError(refusal)
    run = Run.resume(begin_redrive(stored, pipeline, stored.manifest.generation + 1, **of_airflow), pipeline)
    for stage_id in stages_to_redrive(run):
        run.begin(stage_id)
    return run


@dataclass(frozen=True)
class LocalRunner:
    run: Run
    workers: int = 1
    can_fork: bool = False
    """Whether the user's code runs in child processes, so that the run outlives a record that kills its process."""

    def finish(self) -> Any:
        """Runs each stage that has not yet succeeded, and returns the run's result."""
        with self.run.store.exclusively(self.run.folder):
            return steps.finish(self.run, self.run_stages())

    def run_stages(self) -> str | None:
        """Runs each stage that has not yet succeeded, and returns their errors."""
        run, stages = self.run, self.run.pipeline.stages
        to_do = run.pipeline.downstream({stage.id for stage in stages.values() if is_due(run, stage)})
        log_kept_and_due(run, to_do)
        errors: dict[str, str | None] = {}
        while ready := [stage for stage in stages.values() if stage.id in to_do and to_do.isdisjoint(stage.needs)]:
            if blocked := [stage for stage in ready if self._is_blocked(stage, errors)]:
                ended = dict.fromkeys(stage.id for stage in blocked)
                errors |= ended
            else:
                ended = self._run_some(ready)
                errors |= {stage_id: error for stage_id, error in ended.items() if error}
            to_do -= ended.keys()
        return "\n".join(filter(None, errors.values())) or None

    def _is_blocked(self, stage: Stage, failed: Collection[str]) -> bool:
        if stage.completes and not ((loop := self.run.outcome(stage.completes)) and loop.report):
            return True
        return not self.run.pipeline.must_succeed_for(stage).isdisjoint(failed)

    def _run_some(self, ready: list[Stage]) -> dict[str, str | None]:
        """Runs one of these stages, or side by side all that go through long lists. Returns their errors."""
        # A transform has often been computed along with its list, and holds up a writer that could join the others.
        first = next((stage for stage in ready if stage.component.compiles), ready[0])
        heavy = [stage for stage in ready if self._streams(stage)] if self.workers > 1 else []
        if len(heavy) < 2 or first not in heavy:
            return {first.id: self.run_stage(first)}
        run_on_workers(
            lambda number: self.run_stage(heavy[number]), len(heavy), min(len(heavy), self.workers), nullcontext
        )
        outcomes = {stage.id: self.run.outcome(stage.id) for stage in heavy}
        return {name: each.error if each else f"Stage {name!r} failed." for name, each in outcomes.items()}

    def _streams(self, stage: Stage) -> bool:
        if (
            runner_class(stage).is_ranged
            or stage.component.compiles
            or (stage.has_effects and not stage.traits.idempotent)
        ):
            return False
        outcomes = filter(None, map(self.run.outcome, stage.needs))
        return any(packed.lists for outcome in outcomes for packed in outcome.report.values())

    def run_stage(self, stage: Stage) -> str | None:
        """Runs one stage whole, and returns its error, if it has one."""
        capacity = Capacity(ranges=self.workers, at_once=self.workers, can_fork=self.can_fork)
        started = time.monotonic()
        self.run.observer.stage_starting(stage)
        try:
            # Each step loads the plan for itself, and one of many files is too large to be held twice.
            ranges = len(self._patiently(stage, partial(steps.split, self.run, stage, capacity)).ranges)
            broken = self._run_ranges(stage, ranges, capacity) if ranges else None
            collect = partial(steps.collect, self.run, stage, capacity, broken)
            outcome = self._patiently(stage, partial(self._apart, stage, ranges, collect))
        except BatchError as error:
            return str(error)
        log_stage(self.run, stage, outcome, time.monotonic() - started)
        return outcome.error

    def _apart(self, stage: Stage, ranges: int, collect: Callable[[], Outcome]) -> Outcome:
        """Collects in a child process where that calls the user's code, which might otherwise end the whole run."""
        if not (self.can_fork and stage.runs_user_code):
            return collect()
        try:
            return call_in_child(collect)
        except CrashError:
            if ranges:  # It ran a range that had been left, and now finds the record at fault.
                return call_in_child(collect)
            with failing_as(stage, self.run.begin(stage.id)):
                raise

    def _run_ranges(self, stage: Stage, ranges: int, capacity: Capacity) -> str | None:
        """Returns why a range broke off, if one did."""
        at_once = min(ranges, self.workers, runner_class(stage).max_ranges_at_once(stage) or self.workers)

        def run_one(number: int) -> None:
            steps.run_range(self.run, stage, number, capacity)

        try:
            run_on_workers(
                run_one,
                ranges,
                at_once,
                partial(self.run.observer.while_ranges_run, stage),
                isolated=self.can_fork and stage.runs_user_code,
            )
        except StageFailedError as error:
            return str(error)
        return None

    @staticmethod
    def _patiently(stage: Stage, step: Callable[[], _T]) -> _T:
        started = time.monotonic()
        while True:
            try:
                return step()
            except NotReadyError as error:
                if (left := started + error.patience - time.monotonic()) <= 0:
                    raise StageFailedError(f"Stage {stage.id!r} failed: {error.given_up()}") from None
                time.sleep(min(left, error.interval or _POLL_SECONDS))
