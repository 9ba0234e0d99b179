"""Components of another package: a kind of ranged stage in this one file, reports, and tracebacks."""

import time
from typing import ClassVar

import pytest

from airflow_batch.components import Component, Report
from airflow_batch.engine.stages.base import RangeResult
from airflow_batch.engine.stages.ranged import RangedRunner
from airflow_batch.engine.state.checkpoints import Checkpointer
from airflow_batch.engine.state.failure_counts import FailureCounts
from airflow_batch.engine.state.journal import Journal, intact
from airflow_batch.engine.state.plans import Plan, Range, new_plan_folder
from airflow_batch.errors import BatchError
from airflow_batch.lists.writing import NO_PUSHDOWNS
from airflow_batch.stats import Counts
from tests.engine.rig import Tasks
from tests.support.running import loop, run, stage


class SquaresRunner(RangedRunner):
    plan_type = Plan

    def make_plan(self, previous, capacity):
        if previous and self.decision(previous).stands:
            return previous
        count = self.stage.written("count")
        ranges = [Range(start, min(start + 4, count), f"from {start}") for start in range(0, count, 4)]
        folder = new_plan_folder(self.store, self.folder)
        return Plan(folder, self.run.fingerprint(self.stage), time.time(), ranges, total=count)

    def process(self, plan, number, capacity):
        state, bounds = intact(self.store, plan, number), plan.ranges[number]
        if not state.is_done:
            journal = Journal.begin(self.store, plan, number, state, durable=False)
            out = Checkpointer(journal, FailureCounts(self.store, plan, number), NO_PUSHDOWNS, bounds.start)
            out.output.add(squares := [n * n for n in range(bounds.start, bounds.stop)])
            out.add(len(squares), Counts(len(squares)), [])
            out.commit(ends_range=True)
        return RangeResult(state.counts, state.counts)

    def error_for(self, plan, commits):
        return None

    def report(self, plan, commits, outcome):
        return {"output": commits.output}


class Squares(Component):
    runner: ClassVar = SquaresRunner
    count: int


class Sieve(Component):
    reports: ClassVar = ("output", "stats", "failures")
    divisor: int

    def run(self, context):
        failure = {"index": 1, "item": 1, "stage": context.stage_id, "type": "Odd", "message": "It is odd."}
        return Report([4 // self.divisor], Counts(1, 1).stats(2, 0), [failure])


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    from airflow_batch.components.registry import find_component

    ours = {"squares": Squares, "sieve": Sieve}
    monkeypatch.setattr(
        "airflow_batch.pipeline.nodes.find_component", lambda name: ours.get(name) or find_component(name)
    )


def test_a_new_kind_of_ranged_stage_runs_locally_and_as_tasks(tmp_path):
    pipeline, expected = {"stages": [stage("each", "squares", {"count": 10})]}, [n * n for n in range(10)]
    assert run(pipeline, tmp_path, workers=2) == expected
    tasks = Tasks(pipeline, tmp_path)
    assert [each.label for each in tasks.split().ranges] == ["from 0", "from 4", "from 8"]
    tasks.range(1), tasks.collect()
    assert tasks.finish() == expected


def test_a_report_is_unpacked_outside_a_loop(tmp_path):
    pipeline = {
        "stages": [stage("it", "sieve", {"divisor": 2})],
        "result": "{{stages.it.[output, stats.failed, failures[0].type]}}",
    }
    assert run(pipeline, tmp_path) == [[2], 1, "Odd"]


def test_an_error_shows_the_component_s_own_lines(tmp_path, caplog):
    with pytest.raises(BatchError, match=r"(?s)ZeroDivisionError.*test_own_components\.py.*4 // self\.divisor"):
        run({"stages": [stage("it", "sieve", {"divisor": 0})]}, tmp_path)
    with pytest.raises(BatchError):
        run({"stages": loop(stage("it", "sieve", {"divisor": 0}), items=[1])}, tmp_path)
    assert "4 // self.divisor" in caplog.text
