"""Traces the failed records of a run to the messages that they came from."""

from collections.abc import Iterator
from itertools import compress

from airflow_batch.components.builtin.write_table import WriteTable
from airflow_batch.engine.run import Run, family_trees
from airflow_batch.engine.state.journal import read_ranges
from airflow_batch.engine.state.outcomes import Outcome
from airflow_batch.engine.state.plans import LoopPlan, latest_plan
from airflow_batch.expressions import Tree
from airflow_batch.pipeline import Stage
from airflow_batch.pipeline.data_flow import origin_of_items, projection_of, sources_of
from airflow_batch.stats import FAILED, IN_OUTPUT, PARTIAL, SUCCEEDED


class UntraceableError(Exception):
    """A record has failed that may have come from any of the messages. Its text completes "..., as"."""


def failed_messages(run: Run, queue: Stage) -> set[str]:
    """The ids of the messages that are malformed, or from which a failed record came."""
    own, tracer = run.outcome(queue.id), _Tracer(run, queue)
    if own is None:
        raise UntraceableError("it has not ended")
    failed = {each["id"] for each in own.member("failures", run.store)}
    for stage in run.pipeline.stages.values():
        outcome = run.outcome(stage.id) if queue in sources_of(run.pipeline, family_trees(stage)) else None
        if outcome and (outcome.failed_records or outcome.inner_failures):
            failed.update(tracer.failures_of(stage, outcome))
    return failed


class _Tracer:
    def __init__(self, run: Run, queue: Stage) -> None:
        self._run, self._queue = run, queue

    def failures_of(self, stage: Stage, outcome: Outcome) -> Iterator[str]:
        store = self._run.store
        if stage.loop_stages and outcome.inner_failures == outcome.partial_records:
            ids, marks = self._records_of(stage)
            if ids is not None:
                return compress(ids, (mark in (FAILED, PARTIAL) for mark in marks))
        elif issubclass(stage.component, WriteTable):
            rows = self._ids(stage.trees["data"], outcome.member("stats", store)["total"])
            if rows is not None:
                return (rows[each["index"]] for each in outcome.member("failures", store))
        raise UntraceableError(f"the failed records of {stage.id!r} cannot be traced to their messages")

    def _records_of(self, loop: Stage) -> tuple[list[str] | None, bytes]:
        """The message of each of a loop's records, and its mark."""
        store = self._run.store
        if (plan := latest_plan(store, self._run.stage_folder(loop.id), LoopPlan)) is None:
            return None, b""
        marks = b"".join(
            (store.get(commit.marks) or b"") if commit.marks else bytes([SUCCEEDED]) * (commit.stop - commit.start)
            for state in read_ranges(store, plan)
            for commit in state.commits
        )
        if len(marks) != plan.count:
            return None, b""
        if origin_of_items(self._run.pipeline, loop.trees["items"]) is self._queue and not plan.removed:
            return [each["id"] for each in plan.own_items(store)], marks
        return self._ids(loop.trees["items"], plan.count), marks

    def _ids(self, tree: Tree, count: int) -> list[str] | None:
        """The message of each item of a list. A projection that has dropped none has left each in its place."""
        run, (stage_id, _) = self._run, projection_of(tree)
        if stage_id is None or (outcome := run.outcome(stage_id)) is None or outcome.skipped:
            return None
        stage, ids = run.pipeline.stages[stage_id], None
        if stage.loop_stages:
            records, marks = self._records_of(stage)
            ids = None if records is None else list(compress(records, (mark in IN_OUTPUT for mark in marks)))
        elif origin_of_items(run.pipeline, stage) is self._queue:
            ids = [each["id"] for each in outcome.member("output", run.store)]
        return ids if ids is not None and len(ids) == count else None
