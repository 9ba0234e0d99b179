"""The commands that look across runs."""

from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec import structs

from airflow_batch.cli.running import File, WorkDir
from airflow_batch.cli.show import described, print_lines, when_sent
from airflow_batch.engine.search.history import History
from airflow_batch.engine.search.index import stored_runs
from airflow_batch.engine.search.summaries import RunSummary
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import pipeline_name
from airflow_batch.settings import MB
from airflow_batch.store import open_store
from airflow_batch.values import encode

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_COLUMNS = {"PIPELINE": "<", "RUN": "<", "STARTED": "<", "STATE": "<", "RECORDS": ">", "FAILED": ">", "MB": ">"}
_PAGE = 50


def runs(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="A pipeline file. Default: all.", show_default=False)
    ] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only runs that failed or have failed records.")] = False,
    as_json: AsJson = False,
    work_dir: WorkDir = None,
) -> None:
    """List the stored runs, newest first, with their state, counts and size."""
    found = stored_runs(open_store(work_dir), pipeline_name(file) if file else None)
    found = [run for run in found if not failed or run.failed or run.state == "failed"]
    if as_json:
        print(encode(list(map(_as_json, found))).decode())
    elif not found:
        print("No stored run has failed or has failed records." if failed else "No run is stored.")
    else:
        rows = [list(_COLUMNS), *map(_row, found)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{side}{width}" for side, width in zip(_COLUMNS.values(), widths, strict=True)]
        print_lines("  ".join(map(format, row, formats)) for row in rows)


def _row(run: RunSummary) -> list[str]:
    figures = [f"{run.records:,}", f"{run.failed:,}", f"{run.size / MB:,.1f}"]
    return [run.pipeline, run.run_id, f"{run.started_at[:19]}Z", run.state, *figures]


def _as_json(run: RunSummary) -> dict[str, Any]:
    names = ("pipeline", "run_id", "state", "started_at", "seconds", "records", "failed", "size", "error", "watermark")
    stages = {
        stage.id: {"total": stage.total, **structs.asdict(stage.counts), "nested_failures": stage.nested_failures}
        | (structs.asdict(stage.changes) if stage.changes else {})
        for stage in run.stages
    }
    return {name: getattr(run, name) for name in names} | {"stages": stages}


def history(
    file: File,
    key: Annotated[
        str, typer.Option(metavar="VALUE", help='A record\'s key, such as A17 or ["north", 17].', show_default=False)
    ],
    as_json: AsJson = False,
    work_dir: WorkDir = None,
) -> None:
    """Show what each stored run did with a key, and when it was last sent."""
    past = History(open_store(work_dir), name := pipeline_name(file))
    count = past.look_up(key, with_skipped=True)
    events, sent = (event for start in range(0, count, _PAGE) for event in past.events(start, _PAGE)), past.last_sent()
    if not (count or sent):
        has_keys = any(stage.keys for run in past.runs for stage in run.stages)
        raise BatchError(f"No stored run of {name!r} has {'that key' if has_keys else 'a loop with a `key`'}.")
    if as_json:
        listed = [
            {"run_id": each.run.run_id, "started_at": each.run.started_at, "record": each.record} for each in events
        ]
        print(encode({"last_sent": sent, "runs": listed}).decode())
        return
    print_lines(f"{loop}: {when_sent(each)}" for loop, each in sent.items())
    for event in events:
        print_lines(["", f"Run {event.run.run_id!r}, started at {event.run.started_at}", *described(event.record)])
