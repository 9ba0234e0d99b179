"""Runs one test, and finds what is not as it expects."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from airflow_batch.cli.testing import scratch
from airflow_batch.cli.testing.cases import Case
from airflow_batch.cli.testing.differences import differences
from airflow_batch.cli.testing.files import ScratchFiles
from airflow_batch.cli.testing.mocks import Mocks
from airflow_batch.cli.testing.stages import Rehearsal, file_fields
from airflow_batch.cli.times import schedule_at
from airflow_batch.components.builtin.http_request import HttpRequest
from airflow_batch.components.builtin.python import Python
from airflow_batch.engine.observer import StandIn
from airflow_batch.engine.recovery.watermarks import current_watermark
from airflow_batch.engine.run import Run
from airflow_batch.engine.runners.local import LocalRunner
from airflow_batch.engine.state.watermarks import write_watermark
from airflow_batch.engine.variables import given_variables
from airflow_batch.errors import BatchError
from airflow_batch.expressions import Tree, bind, evaluate, is_true, literal, parse_condition
from airflow_batch.pipeline import Pipeline, Stage
from airflow_batch.store import open_store
from airflow_batch.values import decode, encode, preview

OUTPUT_DIR = "output_dir"
"""What a test calls `run.output_dir` in paths."""


def faults_of(case: Case, pipeline: Pipeline) -> list[str]:
    """Why the test fails, if it does."""
    with scratch.scratch_folder() as folder, given_variables(case.vars):
        return list(_TestRun(case, pipeline, folder).faults())


class _TestRun:
    def __init__(self, case: Case, pipeline: Pipeline, folder: Path) -> None:
        self._case, self._expect, self._mocks = case, case.expect, Mocks(case.mocks)
        self._files = ScratchFiles(folder, self._mocks.refusal)
        self._store = open_store(str(folder / "work"), create=True)
        self._folder = Path(os.path.normpath(pipeline.folder))
        if "watermark" in case.model_fields_set:
            write_watermark(self._store, pipeline.name, case.watermark)
        self._pipeline = pipeline

    def _stand_in(self, stage: Stage) -> StandIn:
        traits = stage.component.traits(stage.spec.config)
        if self._mocks.covers(stage):
            return self._mocks.mocked(stage)
        if issubclass(stage.component, Python) or not (traits.waits or traits.effects or file_fields(stage)):
            return StandIn(is_paced=False)
        if file_fields(stage) and not issubclass(stage.component, HttpRequest) and not stage.spec.config.get("conn_id"):
            return StandIn(fields=self._files.redirected(stage, stage.folder or self._folder), is_paced=False)
        return self._mocks.refusing(stage)

    def faults(self) -> Iterator[str]:
        case, expect, run, result, error = self._case, self._expect, None, None, None
        try:
            schedule = schedule_at(case.logical_date, self._pipeline, case.events)
            stand_ins = Rehearsal(self._pipeline, self._stand_in)
            run = scratch.start(self._store, self._pipeline, case.input, schedule, stand_ins, "test")
            result = self._portable(LocalRunner(run).finish(), run)
        except BatchError as failure:
            error = str(failure)
        if self._mocks.unanswered:
            yield from list(dict.fromkeys(self._mocks.unanswered))[:5]
            return
        if error is not None and expect.error is None:
            yield f"The run failed: {error}"
            return
        if expect.error is not None and expect.error not in (error or ""):
            happened = f"it failed with: {error}" if error else f"it succeeded with {preview(result)}"
            yield f"Expected the run to fail with {expect.error!r}, but {happened}"
        elif "result" in expect.model_fields_set:
            yield from differences(expect.result, result, ("result",))
        roots = literal(self._roots(run, result))
        for text in expect.that:
            yield from _why_false(text, roots)
        for name, lines in expect.files.items():
            yield from differences(lines, self._lines_of(name, run), ("files", name))

    def _roots(self, run: Run | None, result: Any) -> dict[str, Any]:
        if run is None:
            return {"calls": self._mocks.calls}
        outcomes = {stage_id: each for stage_id in run.pipeline.stages if (each := run.outcome(stage_id))}
        stages = {
            stage_id: {name: outcome.member(name, run.store) for name in outcome.report}
            for stage_id, outcome in outcomes.items()
        }
        watermark = current_watermark(run).value if run.pipeline.spec.watermark else None
        roots = {"stages": stages, "calls": self._mocks.calls, "input": run.input(), "watermark": watermark}
        return {"result": result, **self._portable(roots, run)}

    def _portable(self, value: Any, run: Run) -> Any:
        """The value with paths that are the same on every machine: from the pipeline's folder, or from `OUTPUT_DIR`."""
        text = encode(value)
        mirror = self._files.mirrored(Path(self._folder.anchor))
        for prefix, short in ((scratch.output_dir(run), OUTPUT_DIR), (mirror, ""), (f"{self._folder}/", "")):
            text = text.replace(encode(str(prefix))[1:-1], short.encode())
        return decode(text)

    def _lines_of(self, name: str, run: Run | None) -> list[str] | None:
        """Of a file that the run has written."""
        first, _, rest = name.partition("/")
        real = Path(os.path.normpath(self._folder / name))
        path = Path(scratch.output_dir(run), rest) if run and first == OUTPUT_DIR else self._files.mirrored(real)
        return path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if path.is_file() else None


def _why_false(text: str, roots: Tree) -> Iterator[str]:
    tree = parse_condition(text)
    try:
        if is_true(value := evaluate(bind(tree, roots))):
            return
        while tree.kind in ("and", "not"):  # Down to the comparison that is at fault.
            first = tree.children[0]
            tree = tree.children[1] if tree.kind == "and" and is_true(evaluate(bind(first, roots))) else first
        sides = [preview(evaluate(bind(side, roots))) for side in tree.children if tree.kind in ("equal", "order")]
    except BatchError as error:
        yield f"{text}\n  failed: {error}"
    else:
        yield f"{text}\n  is {preview(value)}" + (f": it compares {sides[0]} with {sides[1]}" if sides else "")
