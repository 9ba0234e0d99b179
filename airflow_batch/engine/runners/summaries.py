"""The lines by which a task's log says what became of each stage. They give counts and paths, and never a record."""

import logging
from collections.abc import Collection
from typing import Any

from airflow_batch.engine.run import Run
from airflow_batch.engine.state.outcomes import Outcome
from airflow_batch.errors import plural
from airflow_batch.pipeline import Stage
from airflow_batch.settings import MB
from airflow_batch.values import LazyList

log = logging.getLogger(__name__)


def log_stage(run: Run, stage: Stage, outcome: Outcome, seconds: float) -> None:
    if not log.isEnabledFor(logging.INFO) or outcome.error or outcome.skipped:
        return
    is_small = "output" in outcome.report and len(outcome.report["output"].json) < MB
    done = _described(stage, outcome.member("output", run.store)) if is_small else ""
    log.info("Stage %r (%s) succeeded in %.1f s%s.", stage.id, stage.spec.component, seconds, done and f": {done}")


def log_kept_and_due(run: Run, due: Collection[str]) -> None:
    """Says how a redrive, or a retry that finds work done, divides the stages."""
    kept = [stage_id for stage_id in run.pipeline.stages if stage_id not in due]
    if kept or run.manifest.generation:
        again = [stage_id for stage_id in run.pipeline.stages if stage_id in due]
        log.info("Kept from before: %s. To run now: %s.", ", ".join(kept) or "no stage", ", ".join(again) or "no stage")


def _described(stage: Stage, output: Any) -> str:
    if isinstance(output, list | LazyList):
        return _counted(len(output), "row")
    if not isinstance(output, dict):
        return ""
    match stage.spec.component.replace("-", "_"), output:
        case "write_file", {"count": int(count), "files": list() | LazyList() as files}:
            return f"{_counted(count, 'row')} to {_counted(len(files), 'file')}"
        case "write_file" | "write_table", {"count": int(count)}:
            return f"{_counted(count, 'row')} to {output.get('path') or output.get('table')}"
        case "write_file" | "move_file", {"path": path}:
            return f"to {path}"
        case "approval", {"by": user}:
            return f"approved by {user}"
    return ""


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {plural(noun, count)}"
