"""What a run shows on standard error."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import Any, BinaryIO

from airflow_batch.engine.run import Run
from airflow_batch.engine.state.progress import alongside
from airflow_batch.engine.status import StageStatus, stage_status
from airflow_batch.errors import StoreError
from airflow_batch.pipeline import Stage
from airflow_batch.stats import Counts

_SECONDS_PER_LINE = 5.0


def say(line: str) -> None:
    """One write, so that workers' lines do not mix. A run goes on even if nobody reads them any more."""
    erase_the_bar = "\r\x1b[K" if os.isatty(2) else ""
    with suppress(OSError):
        os.write(2, f"{erase_the_bar}{line}\n".encode(errors="replace"))


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        say(level + self.format(record))


def logging_to_stderr() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s", handlers=[_StandardError()])
    # A task's log needs these. Here, the progress bar and the closing table say the same.
    for name in (
        "airflow_batch.engine.state.progress",
        "airflow_batch.engine.runners.summaries",
        "airflow_batch.engine.stages.ranged.summary",
        "airflow_batch.engine.stages.foreach.summary",
    ):
        logging.getLogger(name).setLevel(logging.WARNING)


def reserve_stdout() -> BinaryIO:
    """Standard output, for the result alone. What handlers and their subprocesses print goes to standard error."""
    stdout = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return stdout


def watching(run: Run, stage: Stage) -> AbstractContextManager[None]:
    """Shows a stage's progress once it has taken a while: a bar in a terminal, and otherwise a line now and then."""
    ended = threading.Event()
    interval = run.store.limits.progress_seconds if sys.stderr.isatty() else _SECONDS_PER_LINE

    def watch() -> None:
        if ended.wait(interval + 0.1):
            return
        with suppress(StoreError), _bar() if sys.stderr.isatty() else _lines() as show:
            show(stage_status(run, stage.id))
            while not ended.wait(interval):
                show(stage_status(run, stage.id))

    return alongside(watch, ended)


def _figures(status: StageStatus) -> str:
    if status.pause:
        return f"{status.counts}. {status.pause}"
    left = "" if status.seconds_left is None else f", {timedelta(seconds=round(status.seconds_left))} left"
    rate = f"{status.per_second:,.0f}" if status.per_second >= 10 else f"{status.per_second:.2g}"
    spent = "".join(f"; {stage_id} has spent {each}" for stage_id, each in status.spending.items())
    return ". ".join([f"{status.counts}, {rate}/s{left}{spent}", *status.waits])


@contextmanager
def _lines() -> Iterator[Callable[[StageStatus], None]]:
    yield lambda status: say(f"{status.id}: {status.fraction:.0%}, {_figures(status)}")


@contextmanager
def _bar() -> Iterator[Callable[[StageStatus], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    name, figures = (TextColumn(f"{{task.fields[{field}]}}", markup=False) for field in ("name", "figures"))
    columns = (name, BarColumn(20), TaskProgressColumn(), figures)
    # A worker that is forked meanwhile must not inherit streams that lead to this thread's locks.
    streams: dict[str, Any] = {"console": Console(stderr=True), "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, **streams, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=1, name="", figures="")
        yield lambda now: bar.update(task, completed=now.fraction, name=now.id, figures=_figures(now), refresh=True)


def closing_table(run: Run, *, errors: bool) -> bool:
    """Prints each loop's and reader's counts, and their `errors` if asked. Returns whether any record failed."""
    ranged = (stage_status(run, stage.id) for stage in run.pipeline.stages.values() if "stats" in stage.reports)
    statuses = [status for status in ranged if status.total is not None]
    if not statuses:
        return False
    remembers = run.pipeline.remembers
    rows = [["stage", *list(Counts().stats(0, 0, remembers=remembers))[:-1], "seconds"]]
    for status in statuses:
        *counts, seconds = status.counts.stats(status.total or 0, status.elapsed, remembers=remembers).values()
        rows.append([status.id, *(f"{count:,}" for count in counts), f"{seconds:.1f}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        say("  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
    has_failures = False
    for status in statuses:
        if errors or status.state != "failed":
            for group in status.errors:
                say(f"  {group}")
        outcome = run.outcome(status.id)
        for group in outcome.nested_errors if outcome else ():
            say(f"  Within the records of {status.id!r}: {group}")
        has_failures |= bool(status.counts.failed or (outcome and outcome.partial_records))
    return has_failures
