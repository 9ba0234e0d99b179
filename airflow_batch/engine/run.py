"""A run in progress: its manifest, its pipeline, and what its stages can see."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any
from urllib.parse import quote

import msgspec

from airflow_batch.engine.observer import NO_STAND_INS, UNOBSERVED, Observer, StandIns
from airflow_batch.engine.scope import Scope
from airflow_batch.engine.secret_inputs import unsealed
from airflow_batch.engine.state.manifest import StoredRun
from airflow_batch.engine.variables import variables_of
from airflow_batch.errors import BatchError
from airflow_batch.expressions import Tree, literal, references, struct
from airflow_batch.lists.packing import Packed, unpack
from airflow_batch.pipeline import Pipeline, Stage, rebuild_pipeline
from airflow_batch.pipeline.data_flow import own_trees, stages_read_by
from airflow_batch.pipeline.schedules import in_zone
from airflow_batch.settings import airflow_option


@dataclass(frozen=True)
class Run(StoredRun):
    pipeline: Pipeline
    observer: Observer = UNOBSERVED
    stand_ins: StandIns = NO_STAND_INS

    @classmethod
    def resume(cls, stored: StoredRun, current: Pipeline) -> "Run":
        """The run, with the file that it pinned even if the `current` one has been edited since."""
        manifest = stored.manifest
        if manifest.path is not None and manifest.digest != current.digest:
            sources = stored.store.require(f"{stored.folder}/file-{manifest.digest}.json", dict[str, str])
            current = rebuild_pipeline(sources, current.path)
        return cls(stored.store, manifest, current)

    def input(self) -> dict[str, Any]:
        return unsealed(self.manifest, self.masked_input())

    def masked_input(self) -> dict[str, Any]:
        return super().input()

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
        reads_failed = any(path[:2] == ("run", "failed") for path in paths)
        roots = {"run": literal(self._facts() | ({"failed": self._failed()} if reads_failed else {}))}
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

    def left_out_before(self, stage: Stage) -> dict[str, int]:
        """The stages that this one depends on whose outputs may lack records, with how many have failed in each."""
        counts = {
            earlier.id: max(outcome.failed_records + outcome.inner_failures, bool(outcome.error))
            for earlier in self.pipeline.upstream(stage)
            if (outcome := self.outcome(earlier.id))
        }
        return {stage_id: count for stage_id, count in counts.items() if count}

    def failed_records(self) -> dict[str, int]:
        """For each stage that has any, how many of its records have failed, with those of the loops within them."""
        outcomes = {stage_id: self.outcome(stage_id) for stage_id in self.pipeline.before_alerts}
        return {name: each.all_failed_records for name, each in outcomes.items() if each and each.all_failed_records}

    def fingerprint(self, stage: Stage) -> str:
        """Changes when anything changes that the stage's work depends on."""
        return self._fingerprint([definition_of(each) for each in stage.family()], family_trees(stage), stage.needs)

    def body_fingerprint(self, loop: Stage) -> str:
        """The same for what a loop makes of one item."""
        return self._fingerprint(_body_definition(loop), body_trees(loop))

    def items_fingerprint(self, loop: Stage) -> str:
        return self._fingerprint(loop.written("items"), [loop.trees["items"]])

    def _fingerprint(self, definition: Any, trees: list[Tree | None], needs: Iterable[str] = ()) -> str:
        digests = self.manifest.input_digests
        inputs = {name: digests.get(name) for name in sorted(_inputs_read_by(trees, digests))}
        stage_ids = {*needs, *stages_read_by(trees)} & self.pipeline.stages.keys()
        if any(path[:2] == ("run", "failed") for tree in filter(None, trees) for path in references(tree)):
            stage_ids.update(self.pipeline.before_alerts)
        return _digest([definition, self._reports(stage_ids), inputs])

    def _reports(self, stage_ids: Iterable[str]) -> list[list[str] | None]:
        outcomes = map(self.outcome, sorted(stage_ids))
        return [[packed.digest for packed in outcome.report.values()] if outcome else None for outcome in outcomes]

    def _report(self, stage_id: str, wanted: set[tuple[str, ...]]) -> dict[str, Packed | None]:
        outcome = self.outcome(stage_id)
        if outcome is None or (outcome.error and not outcome.report):
            raise BatchError(f"Stage {stage_id!r} has no output, as it has not succeeded in this run.")
        names = [name for name in self.pipeline.stages[stage_id].reports if wanted & {(), (name,)}]
        return {name: outcome.report.get(name) for name in names}

    def _failed(self) -> dict[str, Any]:
        """`run.failed`. Its `url` is that of the run's Batch tab, which a run of the command line does not have."""
        manifest, stages, url = self.manifest, self.failed_records(), None
        if manifest.dag_run:
            base = airflow_option("api", "base_url") or f"http://localhost:{airflow_option('api', 'port') or 8080}"
            url = f"{base.rstrip('/')}/dags/{manifest.pipeline}/runs/{quote(manifest.run_id, safe='')}/plugin/batch"
        return {"count": sum(stages.values()), "stages": stages, "url": url}

    def _facts(self) -> dict[str, Any]:
        manifest = self.manifest
        # A plain template of a bound that is missing fails, where null would send a request without its filter.
        interval = {name: getattr(manifest.schedule, name) for name in ("data_interval_start", "data_interval_end")}
        zone = self.pipeline.spec.timezone
        return {
            "id": manifest.run_id,
            "started_at": manifest.started_at,
            "logical_date": in_zone(manifest.schedule.logical_date, zone),
            **{name: in_zone(bound, zone) for name, bound in interval.items() if bound is not None},
            "events": [msgspec.structs.asdict(event) for event in manifest.schedule.events],
            "watermark": manifest.watermark and manifest.watermark.value,
            "previous": manifest.previous and msgspec.structs.asdict(manifest.previous),
            "output_dir": self.store.address(f"outputs/{self.home.removeprefix('runs/')}"),
        }


def definition_of(stage: Stage, *, exclude_defaults: bool = False) -> dict[str, Any]:
    """A stage's keys, save those that only say how patiently its calls are made."""
    return stage.spec.model_dump(
        exclude={"airflow", "description", "retry", "timeout", "rate_limit", "budget", "effects"},
        exclude_defaults=exclude_defaults,
    )


def _body_definition(loop: Stage) -> list[Any]:
    return [loop.written("variables"), *(definition_of(each) for each in loop.family() if each is not loop)]


def _digest(value: Any) -> str:
    return sha256(msgspec.json.encode(value, enc_hook=_name_of_code)).hexdigest()[:24]


def _name_of_code(handler: Any) -> str:
    return getattr(handler, "__qualname__", type(handler).__qualname__)


def trees_of(stage: Stage) -> list[Tree | None]:
    """All that a stage evaluates, short of its loop stages."""
    return [stage.argument, *own_trees(stage).values()]


def family_trees(stage: Stage) -> list[Tree | None]:
    return [tree for member in stage.family() for tree in trees_of(member)]


def body_trees(loop: Stage) -> list[Tree | None]:
    """All that a loop evaluates for each record."""
    members = (member for member in loop.family() if member is not loop)
    return [loop.trees.get("variables"), *(tree for member in members for tree in trees_of(member))]


def _inputs_read_by(trees: Iterable[Tree | None], given: Iterable[str]) -> set[str]:
    """The names of the inputs that the trees read. One that reads the whole input reads all that were `given`."""
    paths = [path for tree in filter(None, trees) for path in references(tree) if path[:1] == ("input",)]
    return {name for path in paths for name in path[1:2] or given}
