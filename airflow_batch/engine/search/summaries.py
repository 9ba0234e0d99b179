"""A run in a few figures, which is what the index of runs keeps of it. No record is read for them."""

from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from airflow_batch.engine.error_groups import ErrorGroup
from airflow_batch.engine.search.changes import ChangeCounts, change_counts
from airflow_batch.engine.search.finding import stage_ids
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.outcomes import latest_outcome
from airflow_batch.engine.state.plans import LoopPlan, latest_plan
from airflow_batch.engine.state.progress import read_progress
from airflow_batch.stats import STATS, Counts

_LONGEST_ERROR = 300


class StageSummary(Struct, omit_defaults=True):
    """The counts of a loop, a reader or a load."""

    id: str
    total: int
    counts: Counts
    nested_failures: int = 0
    changes: ChangeCounts | None = None
    keys: list[str] = field(default_factory=list)
    """The key files of a loop that has a `key`. Any after the first hold only records that it has skipped."""


class RunSummary(Struct, omit_defaults=True):
    """What the index keeps of one run."""

    pipeline: str
    run_id: str
    state: Literal["succeeded", "failed", "unfinished"]
    """The store cannot tell a run that is going from one that was cut off."""
    started_at: str
    start: int
    """Its `Age.start`, by which a ledger names it."""
    size: int
    """Its bytes in the work store."""
    ended_at: float | None = None
    stages: list[StageSummary] = field(default_factory=list)
    error: str | None = None
    """Why it has failed, or else the commonest error of its records."""
    watermark: str | None = None
    """How the watermark moved, or why it stayed."""
    watermark_key: str = ""
    on_airflow: bool = False
    is_task_output: bool = False
    """It is no run, but the place where a task of a hand-written DAG has put a long list."""

    @property
    def records(self) -> int:
        """The run's number of records, which is that of its longest stage, as a record passes through several."""
        return max((stage.total for stage in self.stages), default=0)

    @property
    def failed(self) -> int:
        return sum(stage.counts.failed + stage.nested_failures for stage in self.stages)

    @property
    def seconds(self) -> float | None:
        """From its start to its end, with any wait for a redrive."""
        return self.ended_at and round(self.ended_at - datetime.fromisoformat(self.started_at).timestamp(), 3)


def summarize(run: StoredRun) -> RunSummary:
    store, manifest, end = run.store, run.manifest, run.end()
    state: Literal["succeeded", "failed"] = "succeeded" if end and end.succeeded else "failed"
    size = sum(store.sizes(run.home).values())
    summary = RunSummary(
        manifest.pipeline, manifest.run_id, state if end else "unfinished", manifest.started_at, run.age.start, size
    )
    summary.on_airflow = manifest.dag_run is not None
    summary.is_task_output = not (manifest.path or manifest.dag_run) and "/" in manifest.run_id
    summary.watermark_key = manifest.watermark_key if manifest.watermark else ""
    reasons, groups = list[str | None](), list[ErrorGroup]()
    for stage_id in stage_ids(run):
        outcome = run.outcome(stage_id)
        stats = outcome.member("stats", store) if outcome else None
        if outcome:
            reasons, groups = [*reasons, outcome.error], [*groups, *outcome.errors, *outcome.nested_errors]
            if not (outcome.error or stats):
                continue
        plan = latest_plan(store, run.stage_folder(stage_id), LoopPlan)
        if outcome and stats and stats.keys() >= set(STATS):
            counts = Counts(stats["succeeded"], stats["failed"], stats["filtered"], stats.get("skipped", 0))
            stage = StageSummary(stage_id, stats["total"], counts, sum(each.count for each in outcome.nested_errors))
        elif plan and not plan.skipped:
            counts = sum((each.counts for each in read_progress(store, plan).values()), Counts())
            stage = StageSummary(stage_id, plan.total or counts.done, counts)
        else:
            continue
        if plan:
            stage.changes, stage.keys = change_counts(store, plan), plan.keys if plan.key else []
        summary.stages.append(stage)
    if end:
        summary.ended_at, summary.watermark = end.at, end.watermark
        if not end.succeeded and (result := latest_outcome(store, run.result_folder)):
            reasons.append(result.error)
    if commonest := max(groups, key=lambda group: group.count, default=None):
        reasons.append(f"{commonest.type} in {commonest.stage}: {commonest.message}")
    summary.error = next((reason.partition("\n")[0][:_LONGEST_ERROR] for reason in reasons if reason), None)
    return summary
