"""Which stages a redrive runs again."""

from airflow_batch.engine.run import Run
from airflow_batch.engine.stages.base import runner_of
from airflow_batch.engine.stages.loop_range import failures_are_final
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import Stage


def unsettled(run: StoredRun, stage_ids: list[str]) -> set[str]:
    """The stages that have failed, have not ended, or have failed records."""
    outcomes = {stage_id: run.outcome(stage_id) for stage_id in stage_ids}
    return {stage_id for stage_id, each in outcomes.items() if each is None or each.error or each.failed_records}


def stages_to_redrive(run: Run) -> set[str]:
    """Those that are unsettled or out of date, and all that depend on them. Raises if a loop cannot be redriven."""
    stages = run.pipeline.stages
    final = {stage.id for stage in stages.values() if failures_are_final(run, stage) and run.outcome(stage.id)}
    if final and (end := run.end()) and end.succeeded:
        raise BatchError(f"{why_final(min(final))} Start the whole run afresh instead.")
    again = run.pipeline.downstream(unsettled(run, list(stages)) - final)
    for stage in stages.values():
        if stage.id not in again and (is_due(run, stage) or runner_of(run, stage).has_new_input()):
            again = run.pipeline.downstream(again | {stage.id})
    return again


def why_final(loop_id: str) -> str:
    return f"Loop {loop_id!r} sets variables, so its failed records cannot run again out of their order."


def is_due(run: Run, stage: Stage) -> bool:
    """Whether it has not succeeded with all that it now depends on."""
    if (outcome := run.outcome(stage.id)) is None or outcome.error:
        return True
    # A stage with effects outside a loop would repeat them whole. It runs again only after what it depends on has.
    return (
        bool(stage.loop_stages) or not stage.has_effects or stage.traits.idempotent
    ) and outcome.fingerprint != run.fingerprint(stage)
