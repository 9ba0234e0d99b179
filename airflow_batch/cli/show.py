"""The command that shows what a run has done, and finds its records."""

import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from typing import Annotated, Literal

import typer
from msgspec import UNSET

from airflow_batch.cli.running import File, WorkDir
from airflow_batch.cli.terminal import say
from airflow_batch.engine.search.finding import Search, records_of, stage_ids
from airflow_batch.engine.search.history import with_sendings
from airflow_batch.engine.search.records import Record, Selection, Sending
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.state.outcomes import latest_outcome
from airflow_batch.engine.status import StageStatus, statuses_in_one_process
from airflow_batch.errors import BatchError, did_you_mean
from airflow_batch.pipeline import InvalidInputError, pipeline_name
from airflow_batch.store import open_store
from airflow_batch.values import encode, preview

_VALUE_WIDTH = 2000
_PAGE = 100
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

By = Literal["key", "index", "text"]


def show(
    file: File,
    run_id: Annotated[str, typer.Option(metavar="ID", help="The run.", show_default=False)],
    find: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A record's key or index, or text in its item, result or error.")
    ] = None,
    by: Annotated[
        By | None, typer.Option(help="Take TEXT only as this. Default: as a key, or else as both others.")
    ] = None,
    outcome: Annotated[Selection | None, typer.Option(help="List the records with this outcome or change.")] = None,
    stage: Annotated[str | None, typer.Option(metavar="ID", help="Only this loop, reader or load.")] = None,
    offset: Annotated[int, typer.Option(min=0, metavar="N", help="Leave out the first N records.")] = 0,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Print at most N records.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines, with whole values.")] = False,
    work_dir: WorkDir = None,
) -> None:
    """Show a run's stages and errors, or find its records and say what became of them."""
    store, name = open_store(work_dir), pipeline_name(file)
    if (run := StoredRun.find(store, name, run_id)) is None:
        raise InvalidInputError(f"The work store {store.location} has no run {run_id!r} of {name!r}.")
    known = stage_ids(run)
    if stage and stage not in known:
        raise InvalidInputError(f"This run has no stage {stage!r} outside a loop. {did_you_mean(stage, known)}".strip())
    stages = [stage] if stage else known
    if find is not None:
        found = _found(Search(run, find, stage), by, outcome)
        _print_records(run, islice(found, offset, None), offset, limit, as_json)
    elif outcome:
        _print_records(run, _with_outcome(run, stages, outcome, offset), offset, limit, as_json)
    else:
        _print_stages(run, stages, as_json)


def _is_among(record: Record, outcome: Selection | None) -> bool:
    return any(outcome in (None, each.outcome, each.change) for each in record.way or [record])


def _found(search: Search, by: By | None, outcome: Selection | None) -> Iterator[Record]:
    """Each record once, with its way through the run."""
    if by_key := search.by_key() if by in (None, "key") else []:
        yield from (record for record in by_key if _is_among(record, outcome))
        return
    shown = set[tuple[str, int]]()
    by_index = search.by_index() if by in (None, "index") else []
    for hit in chain(by_index, _by_text(search) if by in (None, "text") else ()):
        if (hit.of, hit.index) not in shown and _is_among(hit, outcome):
            [record] = search.followed([hit])
            shown.update((each.of, each.index) for each in (record, *record.way))
            yield record


def _by_text(search: Search) -> Iterator[Record]:
    cursor = None
    while True:
        step = search.by_text(cursor, _PAGE)
        _show_progress("")
        yield from step.records
        if (cursor := step.cursor) is None:
            return
        _show_progress(f"Searched {step.searched:,} of {step.total:,} records. Ctrl+C stops.")


def _show_progress(text: str) -> None:
    """In a terminal, on a line that the next call takes back."""
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def _with_outcome(run: StoredRun, stages: list[str], outcome: Selection, offset: int) -> Iterator[Record]:
    for records in filter(None, (records_of(run, stage_id) for stage_id in stages)):
        total, page = records.page(outcome, offset, _PAGE)
        while page:
            yield from page
            _, page = records.page(outcome, offset := offset + len(page), _PAGE)
        offset = max(offset - total, 0)


def _print_records(run: StoredRun, records: Iterator[Record], offset: int, limit: int, as_json: bool) -> None:
    printed = 0
    for is_skipped, alike in groupby(islice(records, limit), lambda record: record.outcome == "skipped"):
        # Looking up when records were last sent costs the same for one as for a page of them.
        while some := with_sendings(run, list(islice(alike, _PAGE if is_skipped else 1))):
            for record in some:
                if as_json:
                    print(encode(record).decode())
                else:
                    print_lines(described(record))
            printed += len(some)
    if not printed:
        raise BatchError("No record was found.")
    if printed == limit:
        say(f"There may be more: --offset {offset + limit} goes on from here.")


def when_sent(sending: Sending) -> str:
    run = "a run that has been cleaned" if sending.run_id is None else f"run {sending.run_id!r}"
    return f"{'removed' if sending.is_removal else 'last sent'} by {run}, which started at {sending.at}"


def _outcome_of(record: Record) -> str:
    preposition = {"succeeded": "after", "failed": "in", "filtered": "by"}.get(record.outcome)
    place = f" {preposition} {record.stage}" if preposition and record.stage not in (None, record.of) else ""
    change = " (a removal)" if record.is_removal else f" ({record.change})" if record.change else ""
    return f"{record.of}, record {record.index}{change}: {record.outcome}{place}"


def described(record: Record) -> Iterator[str]:
    yield _outcome_of(record)
    if record.way:
        yield f"  way:    {' -> '.join(map(_outcome_of, record.way))}"
    if record.ran and len(record.ran) > 1:
        yield f"  ran:    {', '.join(record.ran)}"
    if record.last_sent:
        yield f"  It was {when_sent(record.last_sent)}."
    if record.is_edited:
        yield "  Its row has been edited since. This is the item that it ran with."
    yield f"  item:   {preview(record.item, _VALUE_WIDTH)}"
    if record.result is not UNSET:
        yield f"  result: {preview(record.result, _VALUE_WIDTH)}"
    if error := record.error:
        yield f"  error:  {error['type']}: {error['message']}"
        if "path" in error:
            yield f"  at:     {error['path']}, line {error['line']}"
        if "location" in error:
            yield f"  at:     {error['location']}"
        if "log" in error:
            yield f"  log:\n{error['log']}"
    if first := record.first_nested_failure:
        item = preview(first["item"], _VALUE_WIDTH)
        yield f"  within: {record.nested_failures:,} failed, first {item} in {first['stage']}: {first['message']}"


def _print_stages(run: StoredRun, stages: list[str], as_json: bool) -> None:
    end = run.end()
    statuses = statuses_in_one_process(run, stages, has_ended=end is not None)
    if as_json:
        for status in statuses:
            print(encode(status).decode())
        return
    ending = "is still going, or was cut off" if end is None else "has succeeded" if end.succeeded else "has failed"
    print_lines(
        [f"Run {run.manifest.run_id!r} of {run.manifest.pipeline!r} started at {run.manifest.started_at} and {ending}."]
    )
    for status in statuses:
        print_lines(_summary(status))
    result = latest_outcome(run.store, run.result_folder) if end else None
    if result and result.error and all(status.state != "failed" for status in statuses):
        print_lines([result.error])
    if end and end.watermark:
        print_lines([end.watermark])


def _summary(status: StageStatus) -> Iterator[str]:
    counts = ""
    if status.total is not None or status.counts.done:
        left = (status.total or 0) - status.counts.done
        counts = f", with {status.counts}" + (f", {left:,} unprocessed" if left > 0 else "")
        if changes := status.changes:
            counts += f". Changes: {changes.added:,} added, {changes.changed:,} changed, {changes.removed:,} removed"
    yield f"{status.id}: {status.state.replace('_', ' ')}{counts}"
    if status.error:
        # The lines after a loop's first list its commonest errors, which follow anyway.
        yield "  " + (status.error.partition("\n")[0] if status.errors else status.error)
    yield from (f"  {group}" for group in status.errors)
    yield from (f"  Within its records: {group}" for group in status.nested_errors)
    spent = [f"Stage {stage_id!r} has spent {each}." for stage_id, each in status.spending.items()]
    yield from (f"  {note}" for note in [*spent, *status.notes, *status.waits, status.pause] if note)


def print_lines(lines: Iterable[str]) -> None:
    """A message may quote a record, whose control characters must not reach the terminal as commands."""
    for line in lines:
        print(_CONTROL.sub(lambda match: repr(match[0])[1:-1], line).replace("\n", "\n    "))
