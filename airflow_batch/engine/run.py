"""A run in progress: its manifest, its pipeline, and what its stages can see."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from airflow_batch.engine.scope import Scope
from airflow_batch.engine.secret_inputs import seal, unsealed
from airflow_batch.engine.state.manifest import Manifest, Schedule, StoredRun
from airflow_batch.engine.state.plans import latest_plan
from airflow_batch.engine.state.watermarks import read_watermark
from airflow_batch.engine.variables import pin_variables, variables_of
from airflow_batch.errors import BatchError
from airflow_batch.expressions import Tree, literal, references, struct
from airflow_batch.lists.packing import Packed, unpack
from airflow_batch.pipeline import Pipeline, Stage, rebuild_pipeline, resolve_input
from airflow_batch.store import Store
from airflow_batch.values import decode, encode


@dataclass(frozen=True)
class Run(StoredRun):
    pipeline: Pipeline

    @classmethod
    def resume(cls, stored: StoredRun, current: Pipeline) -> "Run":
        """The run, with the file that it pinned even if the `current` one has been edited since."""
        manifest = stored.manifest
        if manifest.path is not None and manifest.digest != current.digest:
            sources = decode(stored.store.require(f"{stored.folder}/file-{manifest.digest}.json", msgspec.Raw))
            current = rebuild_pipeline(sources, current.path)
        return cls(stored.store, manifest, current)

    def input(self) -> dict[str, Any]:
        return unsealed(self.manifest, super().input())

    def stage(self, stage_id: str) -> Stage:
        if stage_id not in self.pipeline.stages:
            raise BatchError(
                f"Stage {stage_id!r} was not in {self.pipeline.path.name} when this run started. "
                "Clear the task to use the edited file."
            )
        return self.pipeline.stages[stage_id]

    def scope(self, trees: Iterable[Tree | None], readable: Iterable[str] | None = None) -> Scope:
        """The roots that these trees mention, from the store: of `stages`, only the `readable` ones."""
        paths = {path[:3] for tree in trees if tree is not None for path in references(tree)}
        roots = {"run": literal(self._facts())}
        # A stage that reads no input may still meet a secret in another's output, and must know to mask it.
        if self.manifest.secret_input or any(path[:1] == ("input",) for path in paths):
            roots["input"] = literal(self.input())
        if names := {path[1] for path in paths if path[:1] == ("var",)}:
            roots["var"] = literal(variables_of(names, self.pipeline, self.manifest.variables))
        reports = {
            stage_id: self._report(stage_id, wanted)
            for stage_id in (self.pipeline.stages if readable is None else readable)
            if (wanted := {path[2:] for path in paths if path[:2] == ("stages", stage_id)})
        }
        stages = {
            stage_id: struct({name: literal(packed and unpack(packed, self.store)) for name, packed in report.items()})
            for stage_id, report in reports.items()
        }
        has_long_lists = any(packed and packed.lists for report in reports.values() for packed in report.values())
        return Scope(roots, stages, has_long_lists=has_long_lists)

    def fingerprint(self, stage: Stage) -> str:
        """Changes when anything changes that the stage's work depends on."""
        specs = [each.spec.model_dump(exclude={"airflow", "description"}) for each in stage.family()]
        outcomes = (self.outcome(stage_id) for stage_id in sorted(stage.needs))
        reports = [outcome and [packed.digest for packed in outcome.report.values()] for outcome in outcomes]
        return _digest(msgspec.json.encode([specs, reports, self.manifest.input_digest], enc_hook=_name_of_code))

    def _report(self, stage_id: str, wanted: set[tuple[str, ...]]) -> dict[str, Packed | None]:
        outcome = self.outcome(stage_id)
        if outcome is None or (outcome.error and not outcome.report):
            raise BatchError(f"Stage {stage_id!r} has no output, as it has not succeeded in this run.")
        names = [name for name in self.pipeline.stages[stage_id].reports if wanted & {(), (name,)}]
        return {name: outcome.report.get(name) for name in names}

    def _facts(self) -> dict[str, Any]:
        manifest = self.manifest
        return {
            "id": manifest.run_id,
            "started_at": manifest.started_at,
            "logical_date": manifest.schedule.logical_date,
            "data_interval_start": manifest.schedule.data_interval_start,
            "data_interval_end": manifest.schedule.data_interval_end,
            "watermark": manifest.watermark and manifest.watermark.value,
            "output_dir": self.store.address(f"outputs/{self.home.removeprefix('runs/')}"),
        }


def start_run(
    store: Store,
    name: str,
    run_id: str,
    pipeline: Pipeline | None,
    given: dict[str, Any],
    schedule: Schedule = Schedule(),  # noqa: B008
    generation: int = 0,
) -> StoredRun:
    """Starts a run afresh, dropping any earlier work under its id. A hand-written DAG has no `pipeline`."""
    now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    run = _save_manifest(store, Manifest(name, run_id, os.urandom(8).hex(), generation, now, schedule), pipeline, given)
    for entry in store.names(run.home):
        if entry not in ("pin.json", run.manifest.nonce):
            store.delete(f"{run.home}/{entry}")
    return run


def begin_redrive(stored: StoredRun, pipeline: Pipeline | None, generation: int) -> StoredRun:
    """Begins a redrive: the run keeps its input and its work, and uses the file as it is now."""
    for stage_id in stored.manifest.loops_with_effects:
        if pipeline and stage_id not in pipeline.stages and latest_plan(stored.store, stored.stage_folder(stage_id)):
            raise BatchError(
                f"Loop {stage_id!r} has had effects in this run and is no longer in {pipeline.path.name}. "
                "Under another id it would repeat them. Give it its id back, or start the whole run afresh."
            )
    given = unsealed(stored.manifest, StoredRun.input(stored))
    return _save_manifest(stored.store, structs.replace(stored.manifest, generation=generation), pipeline, given)


def _save_manifest(store: Store, manifest: Manifest, pipeline: Pipeline | None, given: dict[str, Any]) -> StoredRun:
    run = StoredRun(store, manifest)
    text = encode(seal(manifest, pipeline, resolve_input(pipeline, given)) if pipeline else given)
    if pipeline:
        manifest.variables = pin_variables(pipeline, manifest.variables)
    manifest.input_digest = _digest(text)
    store.put(f"{run.folder}/input-{manifest.input_digest}.json", text, durable=True)
    if pipeline:
        manifest.path, manifest.digest = str(Path(pipeline.path).absolute()), pipeline.digest
        manifest.stages = {stage.id: stage.spec.component.replace("-", "_") for stage in pipeline.stages.values()}
        manifest.loops_with_effects = [
            stage.id for stage in pipeline.stages.values() if stage.loop_stages and stage.has_effects
        ]
        if pipeline.spec.watermark and manifest.watermark is None:
            manifest.watermark = read_watermark(store, pipeline.name, pipeline.spec.watermark.initial)
        store.save(f"{run.folder}/file-{manifest.digest}.json", pipeline.sources(), durable=True)
    store.save(f"{run.home}/pin.json", manifest, durable=True)
    return run


def _digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:24]


def _name_of_code(handler: Any) -> str:
    return getattr(handler, "__qualname__", type(handler).__qualname__)


def trees_of(stage: Stage) -> list[Tree | None]:
    """All that a stage evaluates, short of its loop stages."""
    return [stage.argument, *stage.trees.values(), stage.when, stage.bulk_results, stage.bulk_error]
