"""What the Batch page and a DAG's Batch tab show: runs by the index of the work store, and by Airflow.

Only Airflow knows whether an unfinished run is still going, and of the runs that failed before they stored anything.
"""

import time
from datetime import datetime
from typing import Any

from msgspec import Struct

from airflow_batch.engine.search.changes import ChangeCounts
from airflow_batch.engine.search.index import Recent, each_of, recent_runs, stored_runs
from airflow_batch.engine.search.summaries import RunSummary
from airflow_batch.engine.state.watermarks import Watermark
from airflow_batch.store import Store
from airflow_batch.ui.previews import item_text
from airflow_batch.ui.rest import Dag, ListedRun

_URGENCY = {"failed": 0, "cut_off": 0, "partial": 1}
_PLOTTED_RUNS = 100
_WATERMARK_WIDTH = 80
_JUST_STARTED_SECONDS = 10
"""Such a run may have started after Airflow was asked which are running."""


class RunRow(Struct):
    run_id: str
    state: str
    """`queued`, `running`, `succeeded`, `partial` (it has succeeded with failed records), `failed` or `cut_off`.

    A run of the command line that has not ended is `unfinished`.
    """
    started_at: str | None
    has_tab: bool
    """Airflow knows nothing of a run of the command line."""
    records: int | None = None
    """None if the run is not in the work store."""
    failed: int = 0
    skipped: int = 0
    changes: ChangeCounts | None = None
    seconds: float | None = None
    size: int = 0
    error: str | None = None
    watermark: str | None = None


class PipelineRow(Struct):
    dag_id: str
    is_paused: bool
    runs: list[RunRow]
    """The recent ones, the latest first."""
    count: int
    size: int
    watermark: str | None
    attention: str | None = None
    """The state of its latest run that has ended, unless all was well with that."""


class DagPage(Struct):
    total: int
    offset: int
    runs: list[RunRow]
    plot: list[RunRow]
    count: int
    size: int
    watermark: str | None
    has_keys: bool


def pipeline_rows(store: Store, dags: list[Dag], active: list[ListedRun]) -> list[PipelineRow]:
    """Those that need attention first. `active` are the runs that Airflow has running or queued."""
    recents = recent_runs(store, [dag.dag_id for dag in dags])

    def row(dag: Dag) -> PipelineRow:
        recent = recents[dag.dag_id]
        runs = _rows(recent.runs, [run for run in active if run.dag_id == dag.dag_id])
        ended = next((run.state for run in runs if run.state not in ("running", "queued")), None)
        attention = "failed" if dag.has_failed else ended if ended in _URGENCY else None
        watermark = _watermark(store, recent.runs)
        return PipelineRow(dag.dag_id, dag.is_paused, runs, recent.count, recent.size, watermark, attention)

    def urgency(row: PipelineRow) -> tuple[int, bool, str]:
        return _URGENCY.get(row.attention or "", len(_URGENCY)), not any(run.failed for run in row.runs), row.dag_id

    return sorted(each_of(store, row, dags), key=urgency)


def dag_page(store: Store, dag_id: str, known: list[ListedRun], offset: int, limit: int, *, failed: bool) -> DagPage:
    """`known` are the DAG's latest runs in Airflow."""
    summaries = stored_runs(store, dag_id)
    recent, rows = Recent.of(summaries), _rows(summaries, known)
    listed = [row for row in rows if row.failed or row.state in _URGENCY] if failed else rows
    plot = [row for row in rows if row.records is not None][:_PLOTTED_RUNS]
    has_keys = any(stage.keys for run in summaries for stage in run.stages)
    watermark, page = _watermark(store, summaries), listed[offset : offset + limit]
    return DagPage(len(listed), offset, page, plot, recent.count, recent.size, watermark, has_keys)


def run_link(run: RunSummary) -> dict[str, Any]:
    return {"run_id": run.run_id, "started_at": run.started_at, "has_tab": _has_tab(run)}


def _has_tab(run: RunSummary) -> bool:
    """The first release did not note who had started a run, but Airflow's own ids tell."""
    return run.on_airflow or run.run_id.startswith(("manual__", "scheduled__", "backfill__", "asset_triggered__"))


def _rows(summaries: list[RunSummary], known: list[ListedRun]) -> list[RunRow]:
    in_airflow = {run.dag_run_id: run for run in known}
    rows = [_row(summary, in_airflow.pop(summary.run_id, None)) for summary in summaries]
    for run in in_airflow.values():
        rows.append(RunRow(run.dag_run_id, _state_of(run), run.start_date or run.run_after, has_tab=True))
    return sorted(rows, key=_start, reverse=True)


def _start(row: RunRow) -> float:
    return datetime.fromisoformat(row.started_at).timestamp() if row.started_at else 0.0


def _state_of(run: ListedRun) -> str:
    return "succeeded" if run.state == "success" else run.state


def _row(run: RunSummary, in_airflow: ListedRun | None) -> RunRow:
    state: str = run.state
    if in_airflow and (state == "unfinished" or in_airflow.state != "success"):
        state = _state_of(in_airflow)
    elif state == "unfinished":
        is_new = time.time() - datetime.fromisoformat(run.started_at).timestamp() < _JUST_STARTED_SECONDS
        state = "unfinished" if not _has_tab(run) else "running" if is_new else "cut_off"
    changes = [stage.changes for stage in run.stages if stage.changes]
    return RunRow(
        run.run_id,
        "partial" if state == "succeeded" and run.failed else state,
        run.started_at,
        in_airflow is not None or _has_tab(run),
        run.records,
        run.failed,
        max((stage.counts.skipped for stage in run.stages), default=0),
        changes[0] if changes else None,
        run.seconds,
        run.size,
        run.error,
        run.watermark,
    )


def _watermark(store: Store, runs: list[RunSummary]) -> str | None:
    """Where the one stands that the latest run has used. It is read afresh, as it can be set by hand."""
    stored = store.load(runs[0].watermark_key, Watermark) if runs and runs[0].watermark_key else None
    return item_text(stored.value, _WATERMARK_WIDTH) if stored else None
