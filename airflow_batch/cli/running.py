"""The commands that run a pipeline."""

import getpass
import os
import shlex
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from airflow_batch.cli.terminal import closing_table, logging_to_stderr, reserve_stdout, say, watching
from airflow_batch.cli.times import schedule_at
from airflow_batch.components.builtin.approval import Approval
from airflow_batch.engine.observer import Observer
from airflow_batch.engine.planner import plan_redrive
from airflow_batch.engine.recovery.claims import running_locally
from airflow_batch.engine.run import Run
from airflow_batch.engine.runners.local import LocalRunner, open_run, redriven
from airflow_batch.engine.secret_inputs import offer_input
from airflow_batch.engine.stages.approval import ApprovalRunner
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.errors import BatchError, Interrupted, StoreError, did_you_mean
from airflow_batch.expressions import references
from airflow_batch.lists.streaming import json_pieces, json_within
from airflow_batch.pipeline import InvalidInputError, Pipeline, Stage, load_pipeline, parse_setting, read_json
from airflow_batch.pipeline.json_text import parse_json
from airflow_batch.pipeline.problems import CannotContinueError, Problems
from airflow_batch.settings import MB, cores
from airflow_batch.store import open_store
from airflow_batch.values import indented, kind_of

File = Annotated[Path, typer.Argument(metavar="FILE", help="A pipeline file, in JSON or YAML.", show_default=False)]
InputFile = Annotated[str | None, typer.Option("--input", metavar="FILE|-", help="A JSON object: the run's input.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One input, read as its declared type.")
]
LogicalDate = Annotated[
    str | None, typer.Option(metavar="DATE", help="In ISO 8601: run.logical_date, and the start of the data interval.")
]
Events = Annotated[
    list[str] | None,
    typer.Option("--event", metavar="JSON", help='One of run.events, such as {"extra": {"path": "a.csv"}}.'),
]
Approvals = Annotated[
    list[str] | None, typer.Option("--approve", metavar="ID", help="Approves this approval stage, in your name.")
]
WorkDir = Annotated[
    str | None, typer.Option(metavar="DIR", help="The work store: a folder or URL. Default: the work_store setting.")
]
Workers = Annotated[int | None, typer.Option(min=1, metavar="N", help="Processes to use. Default: one per core.")]

_GIVEN_BY_OPTION = {
    **dict.fromkeys(("logical_date", "data_interval_start", "data_interval_end"), "--logical-date"),
    "events": "--event",
}


def run(
    file: File,
    input_file: InputFile = None,
    settings: Settings = None,
    logical_date: LogicalDate = None,
    events: Events = None,
    run_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Names the run. An unfinished one of that name is resumed.")
    ] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Drop that run's work, and repeat its effects.")] = False,
    approvals: Approvals = None,
    work_dir: WorkDir = None,
    workers: Workers = None,
) -> None:
    """Run a pipeline here, without Airflow, and print its result as JSON."""
    logging_to_stderr()
    pipeline = load_pipeline(file)
    given, approved = given_input(pipeline, input_file, settings or []), _approved(pipeline, approvals)
    schedule = schedule_at(logical_date, pipeline, read_events(events))
    run_id = run_id or f"local__{datetime.now(UTC):%Y-%m-%dT%H.%M.%S}-{os.urandom(2).hex()}"
    store = open_store(work_dir, create=True)
    if not restart and (stored := StoredRun.find(store, pipeline.name, run_id)):
        for name, difference in (("logical_date", "another logical date"), ("events", "other events")):
            if getattr(schedule, name) and getattr(schedule, name) != getattr(stored.manifest.schedule, name):
                raise InvalidInputError(
                    f"Run {run_id!r} has {difference}. Use another --run-id, or --restart to drop its work."
                )
        if given is not None:
            offer_input(run_id, pipeline, given)
    with running_locally(store, pipeline, run_id):
        opened = open_run(store, pipeline, run_id, given, restart=restart, schedule=schedule)
        _finish(opened, approved, work_dir, workers)


def redrive(
    file: File,
    run_id: Annotated[str, typer.Option(metavar="ID", help="The run.", show_default=False)],
    approvals: Approvals = None,
    work_dir: WorkDir = None,
    workers: Workers = None,
) -> None:
    """Run a run's failed and unprocessed records again, with the file as it is now."""
    logging_to_stderr()
    pipeline, store = load_pipeline(file), open_store(work_dir)
    approved = _approved(pipeline, approvals)
    if (stored := StoredRun.find(store, pipeline.name, run_id)) is None:
        raise InvalidInputError(f"The work store {store.location} has no run {run_id!r} of {pipeline.name!r}.")
    with running_locally(store, pipeline, run_id):
        _finish(redriven(StoredRun.at(store, stored.home) or stored, pipeline), approved, work_dir, workers)


def given_input(pipeline: Pipeline, input_file: str | None, settings: list[str]) -> dict[str, Any] | None:
    if input_file is None and not settings:
        return None
    given = {} if input_file is None else read_json(input_file, pipeline.spec.input)
    if not isinstance(given, dict):
        raise InvalidInputError(f"{input_file}: a run's input must be a JSON object, but this is {kind_of(given)}.")
    return given | dict(parse_setting(pipeline, setting) for setting in settings)


def read_events(texts: list[str] | None) -> list[Any]:
    problems, events = Problems("--event"), []
    with suppress(CannotContinueError):
        events = [parse_json(text, problems) for text in texts or ()]
    if problems.found:
        raise InvalidInputError("\n".join(map(str, problems.found)))
    return events


def _approved(pipeline: Pipeline, approvals: list[str] | None) -> list[str]:
    known = [stage.id for stage in pipeline.stages.values() if stage.component is Approval]
    for stage_id in approvals or ():
        if stage_id not in known:
            suggestion = did_you_mean(stage_id, known)
            raise InvalidInputError(f"--approve: {stage_id!r} is not an approval. {suggestion}".rstrip())
    return approvals or []


def _user() -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return f"user {os.getuid()}"


@dataclass(frozen=True)
class _Terminal(Observer):
    """Shows the run's progress, and gives the approvals that the command line has named."""

    run: Run
    approved: list[str]

    def stage_starting(self, stage: Stage) -> None:
        if stage.id in self.approved:
            ApprovalRunner(self.run, stage).approve(_user())

    def while_ranges_run(self, stage: Stage) -> AbstractContextManager[None]:
        return watching(self.run, stage)


def _finish(run: Run, approved: list[str], work_dir: str | None, workers: int | None) -> None:
    signal.signal(signal.SIGTERM, Interrupted.raise_on_signal)
    options = [str(run.pipeline.path), "--run-id", run.manifest.run_id, *(["--work-dir", work_dir] if work_dir else [])]
    redrive_hint = f"To run again what failed: airflow-batch redrive {shlex.join(options)}"
    stdout = reserve_stdout()
    try:
        with run.store.exclusively(run.folder):
            result = LocalRunner(
                replace(run, observer=_Terminal(run, approved)), workers or cores(), can_fork=True
            ).finish()
            if closing_table(run, errors=True):
                say(plan_redrive(run, run.pipeline.stages).refusal or redrive_hint)
        small = json_within(result, MB)
        with suppress(BrokenPipeError), stdout:  # Its reader, such as `head`, has seen enough.
            stdout.writelines(json_pieces(result) if small is None else [indented(small)])
            stdout.write(b"\n")
    except BatchError as error:
        closing_table(run, errors=False)
        raise BatchError("\n".join([str(error), *_missing_options(run), redrive_hint])) from None
    except (StoreError, OSError, MemoryError, Interrupted, KeyboardInterrupt) as error:
        raise BatchError(f"{_why_stopped(error)}\nTo go on: airflow-batch run {shlex.join(options)}") from None


def _missing_options(run: Run) -> Iterator[str]:
    """Advice for a stage that has failed and reads what Airflow gives a run, but the command line was not given."""
    failed = (stage for stage in run.pipeline.stages.values() if (outcome := run.outcome(stage.id)) and outcome.error)
    read = {names[:2] for stage in failed for each in stage.family() for names in references(each.argument)}
    for name, option in _GIVEN_BY_OPTION.items():
        if ("run", name) in read and not getattr(run.manifest.schedule, name):
            yield f"This run has no run.{name}. If that is the cause, start a new run with {option}."


def _why_stopped(error: BaseException) -> str:
    if isinstance(error, Exception):
        return "Out of memory." if isinstance(error, MemoryError) else f"Stopped: {error}"
    return "Stopped, with what was done committed."
