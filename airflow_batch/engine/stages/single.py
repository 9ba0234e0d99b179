"""Runs a stage that is one call in one task: a transform, a sink, or a stage that needs its whole list."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from airflow_batch.components.base import UNCHANGED, Report, StageState
from airflow_batch.engine.calls.lists import ListFactory
from airflow_batch.engine.calls.pacing import Sharing
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.error_groups import grouped, merged
from airflow_batch.engine.recovery.watermarks import check_not_superseded
from airflow_batch.engine.run import trees_of
from airflow_batch.engine.scope import Scope
from airflow_batch.engine.stages.base import Capacity, StageRunner, failing_as, fewer_collections, runner_of
from airflow_batch.engine.state.outcomes import Outcome
from airflow_batch.engine.state.progress import CallProgress
from airflow_batch.expressions import evaluate
from airflow_batch.lists.writing import ListWriter
from airflow_batch.pipeline import Stage


class SingleRunner(StageRunner):
    def collect(self, capacity: Capacity, broken: str | None = None) -> Outcome:
        run, stage = self.run, self.stage
        attempt = run.begin(stage.id)
        with failing_as(stage, attempt):
            outcome = Outcome(run.fingerprint(stage))
            if self.is_skipped():
                outcome.skipped = True
                return attempt.end(outcome, **dict.fromkeys(stage.reports))
            if stage.has_effects:
                check_not_superseded(run, stage)
            lists = ListFactory(partial(ListWriter, self.store, attempt.folder), keeps_columns=True)
            progress = CallProgress(self.store, attempt.folder)
            with fewer_collections(), ExitStack() as watchers:
                for earlier in run.pipeline.upstream(stage) if stage.has_effects else ():
                    watchers.enter_context(runner_of(run, earlier).watching_for_own_changes())
                report = call_once(
                    stage,
                    run.scope(trees_of(stage)),
                    Runtime(run.pipeline.folder, lists, Sharing(self.store, on_wait=progress.publish_wait)),
                    state=StageState(self.store, f"{self.folder}/state"),
                    left_out=sum(run.left_out_before(stage).values()) if stage.has_effects else 0,
                    as_of=run.manifest.schedule.data_interval_end or run.manifest.started_at,
                    progress=progress.publish,
                )
            if report.failures:
                outcome.failed_records, outcome.errors = len(report.failures), merged(grouped(report.failures))
            return attempt.end(outcome, **{name: getattr(report, name) for name in stage.reports})


def call_once(stage: Stage, scope: Scope, runtime: Runtime, **context: Any) -> Report:
    call = runtime.bind_single(stage, scope, **context)
    argument = evaluate(call.argument)
    with runtime.opened():
        output = runtime.executor.drive(runtime.caller(stage, call).once(argument))
        runtime.lifecycle.end_batch(last=True)
    return output if isinstance(output, Report) else Report(None if output is UNCHANGED else output)
