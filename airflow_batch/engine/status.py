"""A stage as people see it, in the terminal and in the Batch tab. The cost does not grow with its records."""

import time
from bisect import bisect_right
from typing import Literal

from msgspec import Struct, structs

from airflow_batch.engine.error_groups import ErrorGroup, merged
from airflow_batch.engine.search.changes import ChangeCounts, change_counts
from airflow_batch.engine.search.ranged import RangedRecords
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.outcomes import Attempt
from airflow_batch.engine.state.plans import LoopPlan, Plan, latest_plan
from airflow_batch.engine.state.progress import CallProgress, Progress, Spending, read_progress
from airflow_batch.stats import STATS, Counts

_SILENT_SECONDS = 15.0
"""A range that has not reported for so long has died."""
_RECENT_SECONDS = 10.0
_PLOT_POINTS = 40


class RunningRange(Struct):
    number: int
    label: str
    fraction: float
    current_index: int | None
    current_item: str | None
    current_stage: str | None
    current_seconds: int


class StageStatus(Struct):
    id: str
    state: Literal["waiting", "running", "succeeded", "failed", "skipped", "not_run"]
    error: str | None = None
    has_output: bool = False
    # The rest is for stages that count records: loops, readers and loads.
    is_ranged: bool = False
    """Whether it keeps every record's outcome. A load keeps only its failures."""
    total: int | None = None
    """A reader knows it only once it has ended."""
    counts: Counts = Counts()
    errors: list[ErrorGroup] = []
    nested_errors: list[ErrorGroup] = []
    """Of the records of the loops and readers within its own."""
    removed: int = 0
    """How many of `total` are removals: remembered records that have vanished from the items."""
    changes: ChangeCounts | None = None
    """Of a loop that remembers: why the records run that it does not skip."""
    notes: list[str] = []
    pause: str | None = None
    """Why it waits, during an outage."""
    waits: list[str] = []
    """A sentence for each stage that waits for a shared rate."""
    spending: dict[str, Spending] = {}
    """Of each of a loop's stages that has a budget."""
    fraction: float = 0.0
    elapsed: float = 0.0
    per_second: float = 0.0
    seconds_left: float | None = None
    plot: list[float] = []
    """Records per second, at even steps over `plot_seconds`."""
    plot_seconds: float = 0.0
    """For how long its ranges have run."""
    running: list[RunningRange] = []


def stage_status(run: StoredRun, stage_id: str, *, has_ended: bool | None = None, since: float = 0.0) -> StageStatus:
    """A driver may know better than the store whether the stage `has_ended`, and `since` when it runs anew."""
    attempt = Attempt.latest(run.store, folder := run.stage_folder(stage_id))
    if attempt is None:
        if has_ended is None:
            return StageStatus(stage_id, "waiting")
        return StageStatus(stage_id, "not_run" if has_ended else "running")
    outcome = None if has_ended is False else attempt.outcome()
    status = StageStatus(stage_id, "running")
    if has_ended and outcome is None:
        status.state, status.error = "failed", "It was cut off before its end. The logs of its tasks may say why."
    if outcome:
        status.state = "failed" if outcome.error else "succeeded"
        status.error = outcome.error
        status.has_output = "output" in outcome.report
    stats = outcome.member("stats", run.store) if outcome else None
    may_have_plan = outcome is None or outcome.error or "stats" in outcome.report
    plan = latest_plan(run.store, folder, LoopPlan) if may_have_plan else None
    if plan and plan.skipped:
        status.state = "failed" if status.error else "skipped"
    elif plan:
        _add_progress(status, plan, read_progress(run.store, plan), since)
    elif outcome is None:
        _add_call_progress(status, attempt)
    if outcome and stats and stats.keys() >= set(STATS):
        status.counts = Counts(stats["succeeded"], stats["failed"], stats["filtered"], stats.get("skipped", 0))
        status.total, status.elapsed, status.errors = stats["total"], stats["elapsed_seconds"], outcome.errors
        status.fraction = status.counts.done / status.total if status.total else 1.0
        status.nested_errors = outcome.nested_errors
        for name in status.spending.keys() & stats.get("spent", {}).keys():
            spent = stats["spent"][name]
            spent = spent if isinstance(spent, int) else float(spent)
            status.spending[name] = structs.replace(status.spending[name], spent=spent)
    if plan and plan.total is not None:
        _add_loop(status, run, plan, is_whole=bool(stats and stats["unprocessed"] == 0))
    if (
        status.state == "running"
        and not status.pause
        and status.per_second
        and status.fraction
        and (status.running or not plan)
    ):
        status.seconds_left = status.counts.done * (1 - status.fraction) / status.fraction / status.per_second
    return status


def statuses_in_one_process(
    run: StoredRun, stage_ids: list[str], *, has_ended: bool, since: float = 0.0
) -> list[StageStatus]:
    """Of a run that has no task for each stage to tell how far it is.

    A redrive withdraws all the outcomes that it will renew as it begins. So of the stages that have begun and not
    ended, only the first is at work, and any other whose ranges report.
    """
    statuses, is_first = [], run.end() is None
    for stage_id in stage_ids:
        status = stage_status(run, stage_id, since=since)
        if status.state == "running" and (is_first or status.running):
            status, is_first = stage_status(run, stage_id, has_ended=has_ended, since=since), False
        elif status.state in ("running", "waiting"):
            status.state = "not_run" if has_ended else "waiting"
        statuses.append(status)
    return statuses


def _add_call_progress(status: StageStatus, attempt: Attempt) -> None:
    call = CallProgress(attempt.store, attempt.folder)
    status.waits = call.read_waits() if status.state == "running" else []
    if (progress := call.read()) and (start := attempt.start()):
        done, status.total = progress
        status.counts, status.fraction = Counts(done), min(done / status.total, 1) if status.total else 0.0
        if status.state == "running":
            status.elapsed = time.time() - start.at
            status.per_second = round(done / max(status.elapsed, 0.001), 2)


def _add_loop(status: StageStatus, run: StoredRun, plan: LoopPlan, *, is_whole: bool) -> None:
    """`is_whole` says that the loop has ended with an outcome for every record, so that its commits need no reading."""
    status.removed, status.notes = plan.removed, [*status.notes, *plan.notes]
    status.changes = change_counts(run.store, plan)
    if is_whole or not plan.total or not (run.manifest.generation or plan.has_nested_loops):
        return
    committed = RangedRecords(run, status.id, plan)
    status.nested_errors = merged(group for file in committed.failure_files(nested=True) for group in file.groups)
    if run.manifest.generation:  # A redrive's own figures leave out the records that it has not come to yet.
        status.counts, status.fraction = committed.counts, committed.counts.done / plan.total
        status.errors = merged(group for file in committed.failure_files() for group in file.groups)


def _add_progress(status: StageStatus, plan: Plan, ranges: dict[int, Progress], since: float) -> None:
    now, knows_total = time.time(), plan.total is not None
    status.is_ranged, status.elapsed = True, now - plan.created
    status.total = plan.total
    for number, progress in ranges.items():
        bounds = plan.ranges[number]
        offset = 0 if knows_total else status.counts.done
        status.errors += [structs.replace(each, index=each.index + offset) for each in progress.errors]
        status.counts += progress.counts
        status.fraction += progress.fraction * (bounds.stop - bounds.start) / plan.ranges[-1].stop
        if status.state == "running" and progress.running and now - progress.samples[-1][0] < _SILENT_SECONDS:
            current = (progress.current_index, progress.current_item, progress.current_stage, progress.current_seconds)
            status.running.append(RunningRange(number, bounds.label, progress.fraction, *current))
            status.pause, status.waits = status.pause or progress.pause, status.waits or progress.waits
    status.errors = merged(status.errors)
    # The range that reported last has the current limit. One that has made no call yet knows of no spending.
    for progress in sorted(ranges.values(), key=lambda each: each.samples[-1][0]):
        for name, each in progress.spending.items():
            known = status.spending.get(name, each)
            spent = max(each.spent, known.spent) if each.counts_calls == known.counts_calls else each.spent
            status.spending[name] = structs.replace(each, spent=spent)

    if series := [progress.samples for progress in ranges.values() if progress.samples[-1][0] >= since]:
        first, last = min(samples[0][0] for samples in series), max(samples[-1][0] for samples in series)
        points = max(min(int(last - first), _PLOT_POINTS), 1)
        step = (last - first) / points
        status.plot = [_rate(series, first + step * point, first + step * (point + 1)) for point in range(points)]
        status.plot_seconds = last - first
        lately = max(first, last - _RECENT_SECONDS) if status.state == "running" else first
        status.per_second = _rate(series, lately, last)


def _rate(series: list[list[tuple[float, int]]], start: float, stop: float) -> float:
    done = sum(_done_at(samples, stop) - _done_at(samples, start) for samples in series)
    return round(max(done, 0) / max(stop - start, 0.001), 2)


def _done_at(samples: list[tuple[float, int]], moment: float) -> float:
    after = bisect_right(samples, moment, key=lambda sample: sample[0])
    if after in (0, len(samples)):
        return samples[-1 if after else 0][1]
    (then, done), (later, more) = samples[after - 1], samples[after]
    return done + (more - done) * (moment - then) / (later - then)
