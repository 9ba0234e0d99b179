"""Brings earlier stages up to date from within a later stage's task, when a clear in Airflow has left them out."""

import logging
from collections.abc import Callable, Sequence

from msgspec import Struct

from airflow_batch.engine.planner import is_outdated
from airflow_batch.engine.run import Run
from airflow_batch.engine.state.locks import locked
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import Stage

log = logging.getLogger(__name__)

_A_MONTH = 30 * 86400


class _Check(Struct):
    generation: int
    is_done: bool
    """If not, the stage was being brought up to date when that failed or was cut off."""


def unchecked(run: Run, stages: Sequence[Stage]) -> list[Stage]:
    """A stage is checked once in each redrive, so that a file which arrives meanwhile is not read halfway through."""
    return (
        [stage for stage in stages if _last_check(run, stage) != _Check(run.manifest.generation, True)]
        if run.manifest.generation
        else []
    )


def catch_up(run: Run, stages: Sequence[Stage], run_stage: Callable[[Stage], str | None]) -> None:
    """Runs again, in order, those of these stages that an edit or a changed file has outdated."""
    with locked(run.store, f"{run.folder}/catch-up.lock", _A_MONTH):
        for stage in unchecked(run, stages):
            check = _last_check(run, stage)
            if (check and not check.is_done) or is_outdated(run, stage):
                log.info("Stage %r is out of date, and this task runs it again first.", stage.id)
                _note(run, stage, is_done=False)
                if error := run_stage(stage):
                    raise BatchError(f"Stage {stage.id!r} was out of date, and failed when it ran again.\n{error}")
            _note(run, stage, is_done=True)


def note_own_task(run: Run, stage: Stage) -> None:
    """The stage's own task runs it in this redrive, so no later task need check it."""
    if run.manifest.generation:
        _note(run, stage, is_done=True)


def _last_check(run: Run, stage: Stage) -> _Check | None:
    return run.store.load(f"{run.stage_folder(stage.id)}/checked.json", _Check)


def _note(run: Run, stage: Stage, *, is_done: bool) -> None:
    run.store.save(f"{run.stage_folder(stage.id)}/checked.json", _Check(run.manifest.generation, is_done))
