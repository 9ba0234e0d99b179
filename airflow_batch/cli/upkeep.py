"""The commands that look after the work store."""

from typing import Annotated

import msgspec
import typer

from airflow_batch.cli.running import File, WorkDir
from airflow_batch.durations import seconds
from airflow_batch.engine.state.retention import old_runs, remove
from airflow_batch.engine.state.watermarks import read_watermark, write_watermark
from airflow_batch.errors import plural
from airflow_batch.pipeline import InvalidInputError, load_pipeline
from airflow_batch.settings import MB
from airflow_batch.store import open_store
from airflow_batch.values import decode, encode, kind_of


def watermark(
    file: File,
    value: Annotated[str | None, typer.Argument(help="The new watermark: text if it is text now, else JSON.")] = None,
    work_dir: WorkDir = None,
) -> None:
    """Show a pipeline's watermark, or set it."""
    pipeline = load_pipeline(file)
    if (spec := pipeline.spec.watermark) is None:
        raise InvalidInputError(f"{file} has no `watermark`.")
    store = open_store(work_dir, create=value is not None)
    current = read_watermark(store, pipeline.name, spec.initial).value
    if value is not None:
        write_watermark(store, pipeline.name, current := _read_like(current, value))
    print(encode(current).decode())


def _read_like(current: object, text: str) -> object:
    if isinstance(current, str) and not text.startswith('"'):
        return text
    try:
        return decode(text)
    except msgspec.DecodeError:
        if current is None:
            return text
        raise InvalidInputError(f"The watermark is a JSON {kind_of(current)}, and {text!r} is not JSON.") from None


def clean(
    older_than: Annotated[str, typer.Option(metavar="DURATION", help="Such as 30d or 12h.", show_default=False)],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be removed.")] = False,
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="Also runs that started that long ago and have not ended.")
    ] = False,
    work_dir: WorkDir = None,
) -> None:
    """Remove runs that ended long ago from the work store. Running runs and watermarks are spared."""
    try:
        age = seconds(older_than)
    except ValueError as error:
        raise InvalidInputError(f"--older-than: {error}.") from None
    store, count, total = open_store(work_dir), 0, 0
    for run in old_runs(store, age, unfinished=unfinished):
        size = sum(store.sizes(run.home).values())
        if not dry_run:
            remove(run)
        print(f"{run.manifest.pipeline}  {run.manifest.run_id}  {size / MB:,.1f} MB")
        count, total = count + 1, total + size
    print(f"{'Would remove' if dry_run else 'Removed'} {count} {plural('run', count)}, {total / MB:,.1f} MB.")
