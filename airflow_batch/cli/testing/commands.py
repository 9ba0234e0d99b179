"""The commands `try` and `test`. Each imports what it needs when it runs, to keep the others quick to start."""

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from airflow_batch.cli.running import Events, File, InputFile, LogicalDate, Settings, WorkDir, given_input, read_events
from airflow_batch.cli.terminal import logging_to_stderr
from airflow_batch.cli.times import schedule_at
from airflow_batch.errors import did_you_mean
from airflow_batch.pipeline import InvalidInputError, Pipeline, load_pipeline
from airflow_batch.pipeline.discovery import TEST_SUFFIXES
from airflow_batch.store import open_store

if TYPE_CHECKING:
    from rich.console import Console

    from airflow_batch.cli.testing.cases import Mock

_WIDTH_WITHOUT_A_TERMINAL = 200


def try_pipeline(
    file: File,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="The items to take of each loop and source.")] = 10,
    input_file: InputFile = None,
    settings: Settings = None,
    logical_date: LogicalDate = None,
    events: Events = None,
    test: Annotated[str | None, typer.Option(metavar="NAME", help="Use the mocks of the test with this name.")] = None,
    mocks: Annotated[
        Path | None, typer.Option(metavar="FILE", help="That test's file. Default: the one beside the pipeline.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Show values whole, however long.")] = False,
    work_dir: WorkDir = None,
) -> None:
    """Show what a pipeline would do with its first records, and change nothing."""
    from airflow_batch.cli.testing.trial import try_out
    from airflow_batch.cli.testing.trial_view import TrialView

    _set_up_process()
    pipeline = load_pipeline(file)
    given = given_input(pipeline, input_file, settings or []) or {}
    schedule = schedule_at(logical_date, pipeline, read_events(events))
    chosen = _mocks_of(pipeline, mocks, test) if mocks or test is not None else {}
    findings = try_out(pipeline, given, schedule, open_store(work_dir, upgrades=False), limit, chosen)
    TrialView(findings, _console(), full=full).show()
    raise typer.Exit(findings.would_fail)


def run_tests(
    paths: Annotated[list[Path], typer.Argument(help="Test files, their pipelines, or folders to search for tests.")],
    keyword: Annotated[str, typer.Option("-k", metavar="TEXT", help="Only the tests whose name holds this.")] = "",
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a JUnit XML report.")] = None,
) -> None:
    """Run pipelines' tests, with mocks in the place of other systems."""
    from airflow_batch.cli.testing.suite import Report, find_tests, run_file

    report = Report(_console())
    for file in find_tests(paths):
        for result in run_file(file, keyword):
            report.add(result)
    report.close()
    if junit:
        report.write_junit(junit)
    states = {result.state for result in report.results}
    raise typer.Exit(1 if "failed" in states else 0 if states == {"passed"} else 2)


def _set_up_process() -> None:
    logging_to_stderr()
    logging.getLogger("airflow_batch.engine").setLevel(logging.ERROR)  # The trace says all that the engine would.
    sys.dont_write_bytecode = True  # Importing a handler would leave a file beside it.


def _mocks_of(pipeline: Pipeline, file: Path | None, name: str | None) -> "dict[str, list[Mock]]":
    from airflow_batch.cli.testing.cases import file_beside, load_cases

    if (file := file or file_beside(pipeline.path, TEST_SUFFIXES)) is None:
        raise InvalidInputError(f"{pipeline.path} has no test file beside it. Name one with --mocks.")
    cases = {case.name: case for case in load_cases(file, pipeline)}
    named = [cases[name]] if name in cases else [case for case in cases.values() if (name or "") in case.name]
    if not named:
        raise InvalidInputError(f"{file} has no test called {name!r}. {did_you_mean(name or '', cases)}")
    return named[0].mocks


def _console() -> "Console":
    from rich.console import Console

    width = None if sys.stdout.isatty() else _WIDTH_WITHOUT_A_TERMINAL
    return Console(file=sys.stdout, width=width, soft_wrap=True, highlight=False)
