"""The steps of a run. Each is one Airflow task, or one call of the local runner.

    start ─► a step per stage ─► finish
             a loop or a reader:  split ─► run_range, for each range ─► collect

Steps share nothing but the work store, and each can be repeated after a crash.
"""

import logging
from collections.abc import Collection
from typing import Any

from airflow_batch.engine.messages import explain
from airflow_batch.engine.planner import undone_work
from airflow_batch.engine.publishing import extras_of
from airflow_batch.engine.recovery.claims import BusyError, check_claim
from airflow_batch.engine.recovery.retention import apply_retention
from airflow_batch.engine.recovery.watermarks import move_watermark
from airflow_batch.engine.run import Run
from airflow_batch.engine.search.index import update_index
from airflow_batch.engine.stages.base import Capacity, RangeResult, runner_of
from airflow_batch.engine.state.outcomes import Attempt, Outcome
from airflow_batch.engine.state.plans import Plan
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import Stage
from airflow_batch.values import decode, encode

log = logging.getLogger(__name__)


def split(run: Run, stage: Stage, capacity: Capacity) -> Plan:
    """Cuts a stage's records into ranges."""
    return runner_of(run, stage).split(capacity)


def run_range(run: Run, stage: Stage, number: int, capacity: Capacity) -> RangeResult:
    result = runner_of(run, stage).run_range(number, capacity)
    run.observer.records_ended(stage, result.fresh)
    return result


def collect(run: Run, stage: Stage, capacity: Capacity, broken: str | None = None) -> Outcome:
    """Joins the ranges into the stage's outcome. `broken` is why a range did not come to its end, if one did not."""
    return runner_of(run, stage).collect(capacity, broken)


def run_stage(run: Run, stage: Stage) -> Outcome:
    """Runs a stage that has no ranges."""
    return collect(run, stage, Capacity(ranges=1, at_once=1))


def settle(run: Run, next_watermark: object) -> tuple[str | None, str | None]:
    """Hands on the state of a run that has succeeded. Returns what became of the watermark, and any failure.

    Each part may be repeated, and the sources' verdicts are stored first, so a crash anywhere is safe to finish.
    """
    runners, watermark, errors = [runner_of(run, stage) for stage in run.pipeline.stages.values()], None, []
    for runner in runners:
        runner.conclude()
    if run.pipeline.spec.watermark:
        log.info("%s", watermark := move_watermark(run, next_watermark))
    for runner in runners:
        try:
            runner.settle()
        except BatchError as error:
            errors.append(str(error))
    return watermark, "\n".join(errors) or None


def finish(run: Run, failure: str | None = None, skipped: Collection[str] = ()) -> Any:
    """Ends the run, with its result and the watermark's move. Raises unless every stage has done its work.

    `failure` is what went wrong that the work store may not know of. `skipped` are the stages that were not meant to
    run, such as one that Airflow has skipped by its trigger rule.
    """
    attempt, pipeline = Attempt.begin(run.store, run.result_folder, "result"), run.pipeline
    failure = failure or "\n".join(undone_work(run, pipeline.stages.values(), skipped))
    watermark = "The watermark stays where it is, as the run has failed." if pipeline.spec.watermark else None
    if not failure:
        try:
            check_claim(run)
            scope = run.scope([pipeline.result, pipeline.watermark_next])
            outcome = attempt.end(Outcome(""), output=scope.evaluate(pipeline.result), extras=extras_of(run))
            # The value is computed first, since its error must leave the memory unsettled.
            value = None if pipeline.watermark_next is None else decode(encode(scope.evaluate(pipeline.watermark_next)))
        except BusyError as error:
            failure = str(error)
        except BatchError as error:
            failure = f"The run's result, `publish` or next watermark failed: {explain(error)}"
    if failure:
        for stage in pipeline.stages.values():
            runner_of(run, stage).abandon()
    elif not ((end := run.end()) and end.succeeded):
        watermark, failure = settle(run, value)
    else:
        watermark = end.watermark
    if failure:
        attempt.end(Outcome("", error=failure))
    run.mark_ended(succeeded=not failure, watermark=watermark)
    apply_retention(run)
    update_index(run.store, run.manifest.pipeline)
    if failure:
        raise BatchError(failure)
    return outcome.member("output", run.store)
