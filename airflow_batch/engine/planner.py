"""Decides which stages must run again. The command line, Airflow's tasks and the Batch tab all ask here."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from airflow_batch.engine.recovery.decisions import Action, Decision, StoredWork, WantedWork, decide
from airflow_batch.engine.recovery.history import failures_are_final
from airflow_batch.engine.recovery.ledger import read_head
from airflow_batch.engine.run import Run
from airflow_batch.engine.stages.base import runner_of
from airflow_batch.engine.state.batches import why_overtaken
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.plans import LoopPlan, latest_plan
from airflow_batch.pipeline import Stage


@dataclass(frozen=True)
class RedrivePlan:
    stages: list[str]
    """The stages that have not ended, have failed or have failed records. All that depend on them run again too."""
    refusal: str | None = None


def plan_redrive(run: StoredRun, stage_ids: Iterable[str], *, has_succeeded: bool | None = None) -> RedrivePlan:
    """It needs the work store alone. The stages that an edit has outdated are found once the redrive has the file."""
    outcomes = {stage_id: run.outcome(stage_id) for stage_id in stage_ids}
    unsettled = [
        stage_id
        for stage_id, each in outcomes.items()
        if not each or each.error or each.failed_records or each.partial_records
    ]
    final = [stage_id for stage_id in unsettled if outcomes[stage_id] and failures_are_final(run, stage_id)]
    if has_succeeded is None:
        has_succeeded = bool((end := run.end()) and end.succeeded)
    if final and has_succeeded:
        reason = f"Loop {final[0]!r} sets variables, so its failed records cannot run again out of their order."
        return RedrivePlan([], f"{reason} Start the whole run afresh instead. See docs/recovery.md#redrives.")
    if unsettled and (overtaken := why_overtaken(run)):
        return RedrivePlan([], overtaken)
    for stage_id in unsettled:
        if (decision := _about_old_loop(run, stage_id)) and decision.refusal:
            return RedrivePlan([], decision.refusal)
    return RedrivePlan([stage_id for stage_id in unsettled if stage_id not in final])


def _about_old_loop(run: StoredRun, stage_id: str) -> Decision | None:
    """What the loop's split would decide about a newer run, found early so that a refusal leaves the run as it is."""
    plan = latest_plan(run.store, run.stage_folder(stage_id), LoopPlan)
    head = read_head(run.store, plan.ledger) if plan and plan.ledger and plan.count else None
    if not (plan and head and (newer := head.newer_than(run.age))):
        return None
    can_tell = plan.key is not None or plan.read_at > newer.at
    now = WantedWork(f"Loop {stage_id!r}", "", has_effects=plan.has_effects, newer_run=newer.run_id)
    return decide(None, replace(now, can_tell_newer=can_tell))


def stages_to_redrive(run: Run) -> set[str]:
    """Those that are unsettled or outdated, and all that depend on them."""
    plan = plan_redrive(run, run.pipeline.stages, has_succeeded=False)
    again = run.pipeline.downstream(set(plan.stages))
    for stage in run.pipeline.stages.values():
        if stage.id not in again and _decision(run, stage, looks_at_input=True).action is not Action.KEEP:
            again = run.pipeline.downstream(again | {stage.id})
    return again


def is_due(run: Run, stage: Stage) -> bool:
    """Whether it has not succeeded with its config, and with all that it depends on, as they are now."""
    # A run that is resumed keeps the files that it has read, but must mind the runs that have come in between.
    return _decision(run, stage, looks_at_input=stage.remembers and not run.end()).action is not Action.KEEP


def is_outdated(run: Run, stage: Stage) -> bool:
    """Whether it has succeeded, but with a config, an earlier stage's output or a file that has changed since."""
    outcome = run.outcome(stage.id)
    return bool(outcome and not outcome.error and not _decision(run, stage, looks_at_input=True).stands)


def _decision(run: Run, stage: Stage, *, looks_at_input: bool) -> Decision:
    if (outcome := run.outcome(stage.id)) is None or outcome.error:
        return decide(None, WantedWork(f"Stage {stage.id!r}", ""))
    stored, now = StoredWork(outcome.fingerprint), WantedWork(f"Stage {stage.id!r}", run.fingerprint(stage))
    if looks_at_input and decide(stored, now).stands:  # Only then can the stage's config be filled in.
        now = replace(now, has_other_items=runner_of(run, stage).has_new_input())
    return decide(stored, now)


def undone_work(run: Run, stages: Iterable[Stage], excused: Collection[str] = ()) -> list[str]:
    """A sentence for each of these stages that has not done its work, whatever a scheduler may say of its tasks."""
    reasons, undone = [], set[str]()
    for stage in (stage for stage in stages if stage.id not in excused):
        if (outcome := run.outcome(stage.id)) and outcome.error:
            reasons.append(outcome.error)
        elif outcome is None and undone.isdisjoint(stage.needs):
            reasons.append(f"Stage {stage.id!r} has not finished, so its work is not done. A redrive runs the rest.")
        if outcome is None or outcome.error:
            undone.add(stage.id)
    return reasons
