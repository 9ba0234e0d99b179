"""Starts a run, or a redrive of one, by writing its manifest."""

import os
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import Any

from msgspec import structs

from airflow_batch.components.base import parse_config
from airflow_batch.components.builtin.foreach import Remember
from airflow_batch.engine.loop.keys import content_digest
from airflow_batch.engine.recovery.claims import IsRunning, claim
from airflow_batch.engine.recovery.sharing import memory_folder, release
from airflow_batch.engine.recovery.watermarks import choose_watermark, key_of, pin_watermark
from airflow_batch.engine.run import Run, stages_read_by
from airflow_batch.engine.secret_inputs import seal, unsealed
from airflow_batch.engine.state.manifest import DagRunKey, Manifest, Schedule, StoredRun, run_home
from airflow_batch.engine.state.plans import latest_plan
from airflow_batch.engine.state.previous import previous_run
from airflow_batch.engine.state.watermarks import watermark_key
from airflow_batch.engine.variables import pin_variables
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import Pipeline, resolve_input
from airflow_batch.pipeline.imports import check_imports
from airflow_batch.store import FORMAT_VERSION, Store, stamp_as_current
from airflow_batch.values import encode


def start_run(
    store: Store,
    name: str,
    run_id: str,
    pipeline: Pipeline | None,
    given: dict[str, Any],
    schedule: Schedule = Schedule(),  # noqa: B008
    *,
    dag_run: DagRunKey | None = None,
    is_running: IsRunning | None = None,
    is_restart: bool = True,
) -> StoredRun:
    """Starts a run afresh, dropping any earlier work under its id. A hand-written DAG has no `pipeline`.

    That work is this run's own if it `is_restart`. Otherwise it is of a deleted run that had the same id.
    """
    now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    manifest = Manifest(name, run_id, os.urandom(8).hex(), 0, now, schedule, format=FORMAT_VERSION, dag_run=dag_run)
    earlier = StoredRun.find(store, name, run_id)
    if earlier and is_restart:
        manifest.was_restarted, manifest.dag_run = True, dag_run or earlier.manifest.dag_run
    manifest.previous = previous_run(store, name, earlier.manifest if earlier and is_restart else None)
    try:
        run = _prepared(
            store, manifest, pipeline, given, is_running, earlier.manifest if earlier and is_restart else None
        )
    except BatchError:
        store.delete(StoredRun(store, manifest).folder if earlier else run_home(name, run_id))
        raise
    if earlier:
        release(earlier, forgets=is_restart)
    _save(run)
    for entry in store.names(run.home):
        if entry not in ("pin.json", manifest.nonce):
            store.delete(f"{run.home}/{entry}")
    return run


def begin_redrive(
    stored: StoredRun,
    pipeline: Pipeline | None,
    generation: int,
    *,
    dag_run: DagRunKey | None = None,
    is_running: IsRunning | None = None,
) -> StoredRun:
    """Begins a redrive: the run keeps its input and its work, and uses the file as it is now."""
    for stage_id in stored.manifest.loops_with_effects:
        if pipeline and stage_id not in pipeline.stages and latest_plan(stored.store, stored.stage_folder(stage_id)):
            raise BatchError(
                f"Loop {stage_id!r} has had effects in this run and is no longer in {pipeline.path.name}. "
                "Under another id it would repeat them. Give it its id back, or start the whole run afresh."
            )
    if stored.manifest.format < FORMAT_VERSION:
        stamp_as_current(stored.store)
    manifest = structs.replace(stored.manifest, generation=generation, dag_run=dag_run or stored.manifest.dag_run)
    given = unsealed(stored.manifest, StoredRun.input(stored))
    return _save(_prepared(stored.store, manifest, pipeline, given, is_running))


def claim_for(run: Run, is_running: IsRunning | None = None) -> None:
    """Takes the run's watermark, and those of its memories that are known before any stage has run."""
    if run.pipeline.spec.watermark and not run.manifest.schedule.is_backfill:
        claim(run, key_of(run), "watermark", is_running)
    for stage in run.pipeline.stages.values():
        is_known = stage.remembers and not stages_read_by([tree := stage.trees["remember"]])
        if is_known and (config := run.scope([tree]).evaluate(tree)):
            config = parse_config(Remember, {} if config is True else config)
            claim(run, memory_folder(run, stage, config), "memory", is_running)


def _prepared(
    store: Store,
    manifest: Manifest,
    pipeline: Pipeline | None,
    given: dict[str, Any],
    is_running: IsRunning | None,
    restarted: Manifest | None = None,
) -> StoredRun:
    """Checks and stores all that the manifest will refer to. Until that is saved too, a refusal has changed nothing."""
    stored = StoredRun(store, manifest)
    public = seal(manifest, pipeline, resolve_input(pipeline, given)) if pipeline else given
    manifest.input_digest = sha256(text := encode(public)).hexdigest()[:24]
    manifest.input_digests = {name: content_digest(value) for name, value in public.items()}
    store.put(f"{stored.folder}/input-{manifest.input_digest}.json", text, durable=True)
    if pipeline is None:
        return stored
    check_imports(pipeline)
    manifest.variables = pin_variables(pipeline, manifest.variables)
    manifest.path, manifest.digest = str(Path(pipeline.path).absolute()), pipeline.digest
    manifest.stages = {stage.id: stage.spec.component.replace("-", "_") for stage in pipeline.stages.values()}
    manifest.loops_with_effects = [
        each.id for each in pipeline.stages.values() if each.loop_stages and each.has_effects
    ]
    store.save(f"{stored.folder}/file-{manifest.digest}.json", pipeline.sources(), durable=True)

    run, needs_watermark = Run(store, manifest, pipeline), pipeline.spec.watermark and manifest.watermark is None
    if needs_watermark:
        choose_watermark(run)
    claim_for(run, is_running)  # Before the watermark is read, or a run that is just ending might still move it.
    if needs_watermark:
        pin_watermark(run)
        if (
            restarted
            and restarted.watermark
            and (restarted.watermark_key or watermark_key(manifest.pipeline)) == key_of(run)
        ):
            manifest.watermark = restarted.watermark
    return stored


def _save(run: StoredRun) -> StoredRun:
    run.store.save(f"{run.home}/pin.json", run.manifest, durable=True)
    return run
