"""Runs a stage that is one call in one task: a transform, a sink, or a stage that needs its whole list."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from airflow_batch.components.base import UNCHANGED, Report, StageState
from airflow_batch.engine.calls.lists import ListFactory
from airflow_batch.engine.calls.pacing import Sharing
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.error_groups import grouped, merged
from airflow_batch.engine.recovery.claims import check_claim
from airflow_batch.engine.recovery.decisions import WantedWork, decide
from airflow_batch.engine.recovery.watermarks import moved_by_newer_run
from airflow_batch.engine.run import trees_of
from airflow_batch.engine.scope import Scope
from airflow_batch.engine.stages.base import (
    Capacity,
    StageRunner,
    failing_as,
    fewer_collections,
    runner_of,
    time_of_reading,
)
from airflow_batch.engine.state.batches import later_reader
from airflow_batch.engine.state.outcomes import Outcome
from airflow_batch.engine.state.plans import LoopPlan, latest_plan
from airflow_batch.engine.state.progress import CallProgress
from airflow_batch.expressions import evaluate
from airflow_batch.lists.writing import ListWriter
from airflow_batch.pipeline import Stage
from airflow_batch.pipeline.data_flow import acknowledges, sources_of, watermark_readers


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
                check_claim(run)
                self._check_is_not_old(outcome.fingerprint)
            lists = ListFactory(partial(ListWriter, self.store, attempt.folder), keeps_columns=True)
            progress = CallProgress(self.store, attempt.folder)
            sharing = Sharing(self.store, on_wait=progress.publish_wait)
            with fewer_collections(), ExitStack() as watchers:
                for earlier in run.pipeline.upstream(stage) if stage.has_effects else ():
                    watchers.enter_context(runner_of(run, earlier).watching_for_own_changes())
                report = call_once(
                    stage,
                    run.scope([*trees_of(stage), *run.stand_ins.trees(stage)]),
                    Runtime(run.pipeline.folder, lists, sharing, stand_ins=run.stand_ins),
                    state=StageState(self.store, f"{self.folder}/state"),
                    left_out=sum(run.left_out_before(stage).values()) if stage.has_effects else 0,
                    as_of=run.manifest.schedule.data_interval_end or run.manifest.started_at,
                    progress=progress.publish,
                )
            if report.failures:
                outcome.failed_records, outcome.errors = len(report.failures), merged(grouped(report.failures))
            return attempt.end(outcome, **{name: getattr(report, name) for name in stage.reports})

    def _check_is_not_old(self, fingerprint: str) -> None:
        """A stage outside loops cannot skip single records, so it is refused a list that a newer run has outdated."""
        run, stage, trees = self.run, self.stage, trees_of(self.stage)
        now = WantedWork(f"Stage {stage.id!r}", fingerprint, has_effects=True)
        # A loop with effects has already weighed each of its records against that run's.
        sources = sources_of(run.pipeline, trees, lambda each: not (each.loop_stages and each.has_effects))
        sources = [each for each in sources if not (each.loop_stages and each.has_effects)]
        if (newer := moved_by_newer_run(run)) and watermark_readers(sources):
            now = replace(now, newer_run=newer.run_id, can_tell_newer=time_of_reading(run, trees) > newer.at)
        for source in () if stage.traits.appends else filter(acknowledges, sources):
            if later := later_reader(run, source.id):
                now = replace(now, newer_run=later, can_tell_newer=False)
        whole = [stage.trees[name] for name in stage.component.whole_lists(stage.spec.config)]
        for loop in (each for each in sources_of(run.pipeline, whole) if each.remembers):
            if (plan := latest_plan(self.store, run.stage_folder(loop.id), LoopPlan)) and plan.newer_run:
                now = replace(now, newer_run=plan.newer_run, can_tell_newer=False)
        decide(None, now).unless_refused()


def call_once(stage: Stage, scope: Scope, runtime: Runtime, **context: Any) -> Report:
    call = runtime.bind_single(stage, scope, **context)
    argument = evaluate(call.argument)
    with runtime.opened():
        output = runtime.executor.drive(runtime.caller(stage, call).once(argument))
        runtime.lifecycle.end_batch(last=True)
    return output if isinstance(output, Report) else Report(None if output is UNCHANGED else output)
