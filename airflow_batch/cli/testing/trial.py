"""A dry run: it reads a sample, and withholds every call that has effects."""

import re
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from airflow_batch.cli.testing import scratch
from airflow_batch.cli.testing.cases import Mock
from airflow_batch.cli.testing.mocks import Mocks, reported
from airflow_batch.cli.testing.sampling import peeked, sampled
from airflow_batch.cli.testing.stages import Rehearsal, changed_paths, file_fields, given_config
from airflow_batch.cli.testing.trace import Step
from airflow_batch.cli.testing.tracing import Tracer
from airflow_batch.components.acknowledging import MessageSource
from airflow_batch.components.base import UNCHANGED, Call
from airflow_batch.components.builtin.foreach import ForEach
from airflow_batch.engine.loop.limits import FailureLimit
from airflow_batch.engine.observer import StandIn
from airflow_batch.engine.run import Run
from airflow_batch.engine.runners.local import LocalRunner
from airflow_batch.engine.state.manifest import Schedule
from airflow_batch.engine.status import stage_status
from airflow_batch.errors import BatchError
from airflow_batch.expressions import Tree
from airflow_batch.expressions.tree import invoke, path
from airflow_batch.pipeline import Pipeline, Stage
from airflow_batch.pipeline.data_flow import queues_of
from airflow_batch.store import Store, upgrade
from airflow_batch.values import LazyList, decode, encode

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
        overlay = scratch.OverlayStore(str(folder / "work"), store)
        trial = _Trial(pipeline, limit, mocks, folder, overlay)
        upgrade(overlay, pipeline.name)
        return trial.findings(scratch.start(overlay, pipeline, given, schedule, trial))


class _Trial(Rehearsal):
    """Stands in for all that could change anything, and cuts every list short."""

    def __init__(
        self, pipeline: Pipeline, limit: int, mocks: dict[str, list[Mock]], folder: Path, store: Store
    ) -> None:
        self._pipeline, self._limit, self._scratch, self._store = pipeline, limit, folder, store
        self._tracer = Tracer(pipeline)
        self._mocks = Mocks(mocks, partial(self._tracer.note_call, is_mocked=True))
        super().__init__(pipeline, self._harmless)

    def findings(self, run: Run) -> Findings:
        pipeline, tracer = self._pipeline, self._tracer
        findings = Findings(list(tracer.steps.values()), scratch.output_dir(run))
        LocalRunner(replace(run, observer=tracer)).run_stages()
        for step in findings.steps:
            if outcome := run.outcome(step.stage.id):
                step.ended, step.error, step.notes = True, outcome.error, stage_status(run, step.stage.id).notes
                members = (decode(encode(outcome.member(name, run.store))) for name in ("output", "stats", "failures"))
                step.output, step.stats, step.failures = members
        findings.error = next(filter(None, (step.error for step in findings.steps)), None)
        findings.result_lacks, following = tracer.lacked_by([pipeline.result]), None

        def if_known(tree: Tree | None) -> Any:
            is_known = tree is not None and not (findings.error or tracer.lacked_by([tree]))
            return decode(encode(run.scope([tree]).evaluate(tree))) if tree is not None and is_known else None

        try:
            findings.result, following, *_ = map(if_known, (pipeline.result, pipeline.watermark_next, *pipeline.extras))
        except BatchError as error:
            findings.error = f"The run's result, `publish` or next watermark failed: {error}"
        if run.manifest.watermark:
            findings.watermark = run.manifest.watermark.value, following
        return findings

    def config(self, loop: Stage, config: ForEach) -> ForEach:
        changes: dict[str, Any] = {}
        if not loop.placement.in_loop:  # All the records are to be seen, whatever becomes of the first.
            changes = {"max_failed_records": -1, "max_failed_percent": None, "fail_if_all_fail": False}
        if config.memory:  # All that lies beyond the sample would count as removed.
            changes["remember"] = config.memory.model_copy(update={"removals": False})
        return super().config(loop, config).model_copy(update=changes)

    def items(self, loop: Stage, items: list[Any] | LazyList, config: ForEach) -> Any:
        step = self._tracer.latest[loop.id]
        has_messages = not loop.placement.in_loop and bool(queues_of(self._pipeline, loop.trees["items"]))
        limit = FailureLimit.of(config, total := len(items), has_messages)
        step.total = total
        step.allowed_failures = limit.allowed if limit.all_may_fail else min(limit.allowed, max(total - 1, 0))
        # A whole list keeps its columns, and so their checks.
        return list(islice(items, self._limit)) if total > self._limit else items

    def _harmless(self, stage: Stage) -> StandIn:
        if self._mocks.covers(stage):
            return self._mocks.mocked(stage)
        # Whatever its `effects` says, a stage that would write a file does not.
        writes_files = any(not is_glob and key != "sqlite" for key, is_glob in file_fields(stage).items())
        if stage.traits.effects or (writes_files and stage.component.traits(stage.spec.config).effects):
            return self._withheld(stage)
        on_cut = partial(self._tracer.note_cut, stage)
        bind = sampled(stage, self._limit, on_cut) if stage.traits.waits else None
        if issubclass(stage.component, MessageSource):
            bind = peeked(self._store, self._pipeline, stage, self._limit, on_cut)
        existing = partial(self._existing_database, stage.folder or self._pipeline.folder)
        fields = changed_paths(stage, existing) if "sqlite" in file_fields(stage) else {}
        # What is expected of a whole list, such as its length, says nothing of a sample.
        return StandIn(bind, fields, is_checked=stage.placement.in_loop)

    def _withheld(self, stage: Stage) -> StandIn:
        tracer, per_record = self._tracer, stage.placement.bulk and stage.component.bulk_per_record
        tracer.withheld.add(stage.id)
        unknown = tracer.unknowns.output_of(stage.id)
        has_output = not (stage.spec.component == "sql" and _GIVES_NO_ROWS.match(stage.spec.config["query"]))

        def call(config: Any) -> Any:
            tracer.note_call(stage, decode(encode(config)), is_mocked=False)
            if has_output:
                tracer.unknown_outputs.add(stage.id)
            return reported(stage, unknown if has_output else UNCHANGED)

        results = invoke(lambda records: [unknown] * len(records), path("records")) if stage.bulk_results else None
        operation = Call(call, given_config(stage), per_record=per_record)
        return StandIn(lambda context: operation, bulk_results=results, is_paced=False, is_checked=False)

    def _existing_database(self, folder: Path, key: str, file: str) -> str:
        """SQLite would make the file that it does not find."""
        return file if (folder / Path(file).expanduser()).exists() else str(self._scratch / "empty.db")
