"""Decides which stages must run again. The command line, Airflow's tasks and the Batch tab all ask here."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from airflow_batch.engine.run import Run
from airflow_batch.engine.stages.base import runner_of
from airflow_batch.engine.state.journal import read_range
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.plans import latest_plan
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
        return RedrivePlan([], f"{reason} Start the whole run afresh instead.")
    return RedrivePlan([stage_id for stage_id in unsettled if stage_id not in final])


def failures_are_final(run: StoredRun, stage_id: str) -> bool:
    """Failures that a loop tolerated cannot run after the records that followed them have changed its variables."""
    outcome = run.last_outcome(stage_id)
    if outcome is None or outcome.error or not outcome.failed_records or not outcome.member("variables", run.store):
        return False
    plan = latest_plan(run.store, run.stage_folder(stage_id))
    # Commits hold variables only if the loop sets them.
    states = [read_range(run.store, plan, 0)] if plan and plan.ranges else []
    return any(commit.variables is not None for state in states for commit in state.all_commits())


def stages_to_redrive(run: Run) -> set[str]:
    """Those that are unsettled or outdated, and all that depend on them."""
    plan = plan_redrive(run, run.pipeline.stages, has_succeeded=False)
    again = run.pipeline.downstream(set(plan.stages))
    for stage in run.pipeline.stages.values():
        if stage.id not in again and (is_due(run, stage) or runner_of(run, stage).has_new_input()):
            again = run.pipeline.downstream(again | {stage.id})
    return again


def is_due(run: Run, stage: Stage) -> bool:
    """Whether it has not succeeded with its config, and with all that it depends on, as they are now."""
    outcome = run.outcome(stage.id)
    return outcome is None or bool(outcome.error) or outcome.fingerprint != run.fingerprint(stage)


def is_outdated(run: Run, stage: Stage) -> bool:
    """Whether it has succeeded, but with a config, an earlier stage's output or a file that has changed since."""
    if (outcome := run.outcome(stage.id)) is None or outcome.error:
        return False
    return outcome.fingerprint != run.fingerprint(stage) or runner_of(run, stage).has_new_input()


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
