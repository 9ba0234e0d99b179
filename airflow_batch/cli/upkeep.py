"""The commands that look after the work store."""

from contextlib import suppress
from typing import Annotated

import msgspec
import typer

from airflow_batch.cli.running import File, WorkDir
from airflow_batch.durations import seconds
from airflow_batch.engine.recovery.memories import forget as forget_records
from airflow_batch.engine.recovery.memories import loops_with_memory
from airflow_batch.engine.recovery.owners import scope_digest
from airflow_batch.engine.recovery.retention import old_runs, remove
from airflow_batch.engine.search.index import update_index
from airflow_batch.engine.state.watermarks import Watermark, read_watermark, watermark_key, write_watermark
from airflow_batch.errors import did_you_mean, plural
from airflow_batch.expressions import has_template
from airflow_batch.pipeline import InvalidInputError, load_pipeline
from airflow_batch.settings import MB
from airflow_batch.store import open_store
from airflow_batch.values import decode, encode, kind_of, to_text

Scope = Annotated[str | None, typer.Option(metavar="VALUE", help="One value of the `scope`, as text.")]


def watermark(
    file: File,
    value: Annotated[str | None, typer.Argument(help="The new watermark: text if it is text now, else JSON.")] = None,
    scope: Scope = None,
    work_dir: WorkDir = None,
) -> None:
    """Show a pipeline's watermark, or set it."""
    pipeline = load_pipeline(file)
    if (spec := pipeline.spec.watermark) is None:
        raise InvalidInputError(f"{file} has no `watermark`.")
    store = open_store(work_dir, create=value is not None)
    if scope is not None and spec.scope is None:
        raise InvalidInputError(f"The watermark of {file} has no `scope`.")
    if is_constant := scope is None and spec.scope is not None:
        if has_template(spec.scope):
            raise InvalidInputError(f"{file} has a watermark for each value of its `scope`. Name one with --scope.")
        scope = to_text(spec.scope)
    scope = scope_digest(scope)
    if is_constant:
        # A constant scope takes over the watermark from before it, whether or not a run has done so yet.
        first = store.load(watermark_key(pipeline.name), Watermark)
        if first and not (first.owner and first.owner.scope) and not store.get(watermark_key(pipeline.name, scope)):
            scope = None
    current = read_watermark(store, pipeline.name, spec.initial, scope).value
    if value is not None:
        write_watermark(store, pipeline.name, current := _read_like(current, value), scope)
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


def forget(
    file: File,
    stage: Annotated[str | None, typer.Option(metavar="ID", help="One loop. Default: all that remember.")] = None,
    key: Annotated[
        str | None, typer.Option(metavar="VALUE", help='One record\'s key, such as A17 or ["north", 17]. Default: all.')
    ] = None,
    scope: Scope = None,
    work_dir: WorkDir = None,
) -> None:
    """Have the next run do again the records that a pipeline's loops remember."""
    pipeline, store = load_pipeline(file), open_store(work_dir)
    in_file = {each.id for each in pipeline.stages.values() if each.remembers}
    loops = sorted(in_file | loops_with_memory(store, pipeline.name))
    if not loops:
        raise InvalidInputError(f"No loop of {file} has `remember`.")
    if stage is not None and stage not in loops:
        raise InvalidInputError(f"{file} has no loop {stage!r} that remembers. {did_you_mean(stage, loops)}")
    keys: list[object] | None = None
    if key is not None:
        keys = [key]  # A shell cannot tell the text 17 from the number, so both are forgotten.
        with suppress(ValueError):
            keys.append(decode(key))
    for loop in loops if stage is None else [stage]:
        count = forget_records(store, pipeline.name, loop, keys, scope)
        print(f"{loop}: forgot {count:,} {plural('record', count)}.")


def clean(
    older_than: Annotated[str, typer.Option(metavar="DURATION", help="Such as 30d or 12h.", show_default=False)],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be removed.")] = False,
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="Also runs that started that long ago and have not ended.")
    ] = False,
    outputs: Annotated[bool, typer.Option("--outputs", help="Also remove those runs' run.output_dir.")] = False,
    work_dir: WorkDir = None,
) -> None:
    """Remove runs that ended long ago from the work store. Running runs, watermarks and memories are spared."""
    try:
        age = seconds(older_than)
    except ValueError as error:
        raise InvalidInputError(f"--older-than: {error}.") from None
    store, count, total, pipelines = open_store(work_dir), 0, 0, set[str]()
    for run in old_runs(store, age, unfinished=unfinished):
        output_dir = f"outputs/{run.home.removeprefix('runs/')}"
        size = sum(store.sizes(run.home).values()) + (sum(store.sizes(output_dir).values()) if outputs else 0)
        if not dry_run:
            if outputs:  # First, since nothing would lead to it once its run is gone.
                store.delete(output_dir)
            remove(run)
            pipelines.add(run.manifest.pipeline)
        print(f"{run.manifest.pipeline}  {run.manifest.run_id}  {size / MB:,.1f} MB")
        count, total = count + 1, total + size
    for pipeline in pipelines:
        update_index(store, pipeline)
    print(f"{'Would remove' if dry_run else 'Removed'} {count} {plural('run', count)}, {total / MB:,.1f} MB.")
