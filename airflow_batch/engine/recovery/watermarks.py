"""Decides whether a run that has ended moves its watermark."""

import logging
from typing import Any

from airflow_batch.engine.run import Run
from airflow_batch.engine.state.watermarks import read_watermark, write_watermark
from airflow_batch.values import preview

log = logging.getLogger(__name__)


def move_watermark(run: Run, value: Any) -> None:
    spec, pinned, name = run.pipeline.spec.watermark, run.manifest.watermark, run.pipeline.name
    assert spec is not None
    assert pinned is not None
    outcomes = filter(None, map(run.outcome, run.pipeline.stages))
    if value is None:
        reason = "its `next` is null"
    elif run.manifest.schedule.is_backfill:
        reason = "this is a backfill"
    elif not spec.advance_on_failures and any(each.failed_records or each.inner_failures for each in outcomes):
        reason = "records have failed"
    elif read_watermark(run.store, name, spec.initial).revision != pinned.revision:
        reason = "it has been moved since this run started"
    else:
        write_watermark(run.store, name, value)
        log.info("The watermark moves from %s to %s.", preview(pinned.value), preview(value))
        return
    log.info("The watermark stays where it is, as %s.", reason)
