"""A dry run: it reads a sample, and withholds every call that has effects."""

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from airflow_batch.cli.testing import scratch
from airflow_batch.cli.testing.cases import Mock
from airflow_batch.cli.testing.files import with_paths
from airflow_batch.cli.testing.mocks import Mocks, reported
from airflow_batch.cli.testing.rewriting import (
    file_fields,
    given_config,
    observable,
    rewritten,
    standing_in,
    with_settings,
)
from airflow_batch.cli.testing.sampling import sampled
from airflow_batch.cli.testing.trace import Step
from airflow_batch.cli.testing.tracing import Tracer
from airflow_batch.components.base import UNCHANGED, Call
from airflow_batch.engine.run import Run
from airflow_batch.engine.runners.local import LocalRunner
from airflow_batch.engine.state.manifest import Schedule
from airflow_batch.errors import BatchError
from airflow_batch.expressions import Tree, literal
from airflow_batch.expressions.tree import invoke, path
from airflow_batch.pipeline import Pipeline, Stage
from airflow_batch.store import Store
from airflow_batch.values import decode, encode

_GIVES_NO_ROWS = re.compile(
    r"(?!.*\b(returning|output)\b)(\s|--[^\n]*+|/\*.*?\*/)*+"
    r"(insert|update|delete|merge|replace|create|alter|drop|truncate)\b",
    re.IGNORECASE | re.DOTALL,
)


@dataclass
class Findings:
    steps: list[Step]
    output_dir: str
    result: Any = None
    result_lacks: str | None = None
    error: str | None = None
    """Why the run failed, if no step says so."""
    watermark: tuple[Any, Any] | None = None
    """The one that was read, and the `next` of this sample if that is known."""

    @property
    def would_fail(self) -> bool:
        return bool(self.error) or any(s.error or s.failed_records() > s.allowed_failures for s in self.steps)


def try_out(
    pipeline: Pipeline,
    given: dict[str, Any],
    schedule: Schedule,
    store: Store,
    limit: int,
    mocks: dict[str, list[Mock]],
) -> Findings:
    """The watermark and what loops remember are read from the `store`, which stays as it is."""
    with scratch.scratch_folder() as folder:
        trial = _Trial(pipeline, limit, mocks, folder)
        overlay = scratch.OverlayStore(str(folder / "work"), store)
        return trial.findings(scratch.start(overlay, trial.harmless(), given, schedule))


class _Trial:
    def __init__(self, pipeline: Pipeline, limit: int, mocks: dict[str, list[Mock]], folder: Path) -> None:
        self._pipeline, self._limit, self._scratch = pipeline, limit, folder
        self._tracer = Tracer(pipeline, limit)
        self._mocks = Mocks(mocks, partial(self._tracer.note_call, is_mocked=True))
        self._next_watermark = None

    def harmless(self) -> Pipeline:
        pipeline = rewritten(self._pipeline, lambda stage: self._tracer.traced(self._harmless(observable(stage))))
        following = pipeline.watermark_next and invoke(self._note_watermark, self._if_known(pipeline.watermark_next))
        return replace(pipeline, result=self._if_known(pipeline.result), watermark_next=following)

    def findings(self, run: Run) -> Findings:
        findings = Findings(list(self._tracer.steps.values()), scratch.output_dir(run))
        try:
            findings.result = decode(encode(LocalRunner(run).finish()))
        except BatchError as error:
            findings.error = str(error)
        for step in findings.steps:
            if outcome := run.outcome(step.stage.id):
                step.ended, step.error = True, outcome.error
                step.output = decode(encode(outcome.member("output", run.store)))
                step.stats, step.failures = (
                    decode(encode(outcome.member(n, run.store))) for n in ("stats", "failures")
                )
        findings.result_lacks = self._tracer.lacked_by([self._pipeline.result])
        if run.manifest.watermark:
            findings.watermark = run.manifest.watermark.value, self._next_watermark
        return findings

    def _harmless(self, stage: Stage) -> Stage:
        config = stage.spec.config
        if self._mocks.covers(stage):
            return self._mocks.mocked(stage)
        if stage.loop_stages:
            # All that lies beyond the sample would count as removed.
            remember = config.get("remember")
            return (
                with_settings(stage, remember=remember | {"removals": False}) if isinstance(remember, dict) else stage
            )
        # Whatever its `effects` says, a stage that would write a file does not.
        writes_files = any(not is_glob and key != "sqlite" for key, is_glob in file_fields(stage).items())
        if stage.traits.effects or (writes_files and stage.component.traits(config).effects):
            return self._withheld(stage)
        if "sqlite" in file_fields(stage):
            stage = with_paths(stage, partial(self._existing_database, stage.folder or self._pipeline.folder))
        return sampled(stage, self._limit, partial(self._tracer.note_cut, stage)) if stage.traits.waits else stage

    def _withheld(self, stage: Stage) -> Stage:
        tracer, per_record = self._tracer, stage.placement.bulk and stage.component.bulk_per_record
        tracer.withheld.add(stage.id)
        unknown = tracer.unknowns.output_of(stage.id)
        has_output = not (stage.spec.component == "sql" and _GIVES_NO_ROWS.match(stage.spec.config["query"]))

        def call(config: Any) -> Any:
            tracer.note_call(stage, decode(encode(config)), is_mocked=False)
            if has_output:
                tracer.unknown_outputs.add(stage.id)
            return reported(stage, unknown if has_output else UNCHANGED)

        if stage.bulk_results:
            results = invoke(lambda records: [unknown] * len(records), path("records"))
            stage = replace(stage, bulk_results=results, bulk_error=None)
        argument = given_config(stage)
        return standing_in(stage, lambda context: Call(call, argument, per_record=per_record))

    def _existing_database(self, folder: Path, key: str, file: str) -> str:
        """SQLite would make the file that it does not find."""
        return file if (folder / Path(file).expanduser()).exists() else str(self._scratch / "empty.db")

    def _if_known(self, tree: Tree) -> Tree:
        return Tree("if", (invoke(lambda: not self._tracer.lacked_by([tree])), tree, literal(None)))

    def _note_watermark(self, value: Any) -> None:
        """Returns None, which moves no watermark."""
        self._next_watermark = value
