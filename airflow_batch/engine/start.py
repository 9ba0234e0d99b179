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
from airflow_batch.engine.observer import NO_STAND_INS, StandIns
from airflow_batch.engine.recovery.claims import IsRunning, claim, regain_claims
from airflow_batch.engine.recovery.decisions import RefusedError, StoredWork, WantedWork, decide
from airflow_batch.engine.recovery.memories import Memory, release
from airflow_batch.engine.recovery.watermarks import choose_watermark, pin_watermark
from airflow_batch.engine.run import Run
from airflow_batch.engine.secret_inputs import seal, unsealed
from airflow_batch.engine.state.batches import why_overtaken
from airflow_batch.engine.state.manifest import DagRunKey, Manifest, Schedule, StoredRun, run_home
from airflow_batch.engine.state.previous import previous_run
from airflow_batch.engine.variables import pin_variables
from airflow_batch.errors import BatchError
from airflow_batch.pipeline import Pipeline, resolve_input
from airflow_batch.pipeline.data_flow import acknowledges, stages_read_by
from airflow_batch.pipeline.imports import check_imports
from airflow_batch.store import Store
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
    stand_ins: StandIns = NO_STAND_INS,
) -> StoredRun:
    """Starts a run afresh, dropping any earlier work under its id. A hand-written DAG has no `pipeline`.

    That work is this run's own if it `is_restart`. Otherwise it is of a deleted run that had the same id.
    """
    if pipeline:
        check_imports(pipeline, lambda stage: stand_ins.of(stage).bind is None)
    now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    manifest = Manifest(name, run_id, os.urandom(8).hex(), 0, now, schedule, dag_run=dag_run)
    earlier = StoredRun.find(store, name, run_id)
    if earlier and is_restart:
        manifest.first_started_at = earlier.manifest.first_started_at or earlier.manifest.started_at
        manifest.dag_run = dag_run or earlier.manifest.dag_run
    manifest.previous = previous_run(store, name, earlier.manifest if earlier and is_restart else None)
    try:
        run = _prepared(
            store, manifest, pipeline, given, is_running, earlier.manifest if earlier and is_restart else None
        )
    except BatchError:
        store.delete(StoredRun(store, manifest).folder if earlier else run_home(name, run_id))
        raise
    if earlier:
        release(earlier)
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
    for stage_id in stored.manifest.unrepeatable if pipeline else ():
        folders = (f"{stored.stage_folder(stage_id)}/{name}" for name in ("plans", "state"))
        if pipeline and stage_id not in pipeline.stages and any(map(stored.store.names, folders)):
            decide(StoredWork("", has_effects=True), WantedWork(f"Stage {stage_id!r}", None)).unless_refused()
    if pipeline:
        check_imports(pipeline)
    manifest = structs.replace(stored.manifest, generation=generation, dag_run=dag_run or stored.manifest.dag_run)
    given = unsealed(stored.manifest, StoredRun.input(stored))
    return _save(_prepared(stored.store, manifest, pipeline, given, is_running))


def claim_for(run: Run, is_running: IsRunning | None = None) -> None:
    """Takes the run's sources, its watermark, and those of its memories that are known before any stage has run."""
    if any(map(acknowledges, run.pipeline.stages.values())):
        if not ((end := run.end()) and end.succeeded) and (reason := why_overtaken(run)):
            raise RefusedError(reason)
        claim(run, "acknowledgements", "inbox or queue", is_running)
    if run.pipeline.spec.watermark:
        claim(run, run.manifest.watermark_key, "watermark", is_running)
    for stage in (each for each in run.pipeline.stages.values() if each.loop_stages):
        if stages_read_by([tree := stage.trees.get("remember")]):
            continue
        config = tree and run.scope([tree]).evaluate(tree)
        remember = parse_config(Remember, {} if config is True else config) if config else None
        if memory := Memory.of(run, stage, remember):
            memory.claim(is_running)
    regain_claims(run)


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
    manifest.variables = pin_variables(pipeline, manifest.variables)
    manifest.path, manifest.digest = str(Path(pipeline.path).absolute()), pipeline.digest
    manifest.stages = {stage.id: stage.spec.component.replace("-", "_") for stage in pipeline.stages.values()}
    with_effects = (each for each in pipeline.stages.values() if each.has_effects)
    manifest.unrepeatable = [each.id for each in with_effects if each.loop_stages or each.traits.appends]
    store.save(f"{stored.folder}/file-{manifest.digest}.json", pipeline.sources(), durable=True)

    run, needs_watermark = Run(store, manifest, pipeline), pipeline.spec.watermark and manifest.watermark is None
    if needs_watermark:
        choose_watermark(run)
    claim_for(run, is_running)  # Before the watermark is read, or a run that is just ending might still move it.
    if needs_watermark:
        pin_watermark(run)
        if restarted and restarted.watermark and restarted.watermark_key == manifest.watermark_key:
            manifest.watermark = restarted.watermark
    return stored


def _save(run: StoredRun) -> StoredRun:
    run.note_change()
    run.store.save(f"{run.home}/pin.json", run.manifest, durable=True)
    return run
