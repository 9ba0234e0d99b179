"""What the stages that run in ranges share. A new kind of ranged stage is one subclass of `RangedRunner`."""

import logging
import time
from abc import abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

from airflow_batch.engine.calls.guards import check_report
from airflow_batch.engine.calls.pacing import take_turn
from airflow_batch.engine.recovery.claims import check_claim
from airflow_batch.engine.recovery.decisions import Decision, StoredWork, WantedWork, decide
from airflow_batch.engine.stages.base import Capacity, RangeResult, StageRunner, failing_as, fewer_collections, naming
from airflow_batch.engine.state.commits import StageCommits
from airflow_batch.engine.state.journal import RangeState, sweep
from airflow_batch.engine.state.outcomes import Outcome
from airflow_batch.engine.state.plans import Plan, latest_plan, new_plan_folder, sweep_plans
from airflow_batch.errors import BatchError
from airflow_batch.stats import Counts

log = logging.getLogger(__name__)

_Plan = TypeVar("_Plan", bound=Plan)


class RangedRunner(StageRunner, Generic[_Plan]):
    is_ranged: ClassVar[bool] = True
    plan_type: type[_Plan]

    @abstractmethod
    def make_plan(self, previous: _Plan | None, capacity: Capacity) -> _Plan:
        """The `previous` plan if its work still stands, or else a new one."""

    def decision(self, plan: _Plan) -> Decision:
        """What becomes of the work that was done under a plan."""
        return decide(StoredWork(plan.fingerprint), WantedWork(self.name, self.run.fingerprint(self.stage)))

    @abstractmethod
    def process(self, plan: _Plan, number: int, capacity: Capacity) -> RangeResult:
        """Goes on from the range's last checkpoint, and commits its records' outcomes to the range's journal."""

    def is_unfinished(self, state: RangeState) -> bool:
        """Whether a range has work to do in this generation."""
        return not state.is_done

    @abstractmethod
    def error_for(self, plan: _Plan, commits: StageCommits) -> BatchError | None:
        """Why the stage has failed, if it has."""

    @abstractmethod
    def report(self, plan: _Plan, commits: StageCommits, outcome: Outcome) -> dict[str, Any]:
        """The members of `stages.ID`. It may add to the `outcome`, which is stored next."""

    def latest_plan(self) -> _Plan | None:
        return latest_plan(self.store, self.folder, self.plan_type)

    def split(self, capacity: Capacity) -> _Plan:
        run, stage = self.run, self.stage
        with failing_as(stage, run.begin(stage.id)):
            if self.is_skipped():
                folder = new_plan_folder(self.store, self.folder)
                plan = self.plan_type(folder, run.fingerprint(stage), time.time(), skipped=True)
            else:
                check_claim(run)
                take_turn(self.store, stage)
                plan = self.make_plan(self.latest_plan(), capacity)
            plan.generation = run.manifest.generation
            plan.save(self.store)
            return plan

    def run_range(self, number: int, capacity: Capacity) -> RangeResult:
        plan = self._required_plan()
        with naming(self.stage), fewer_collections():
            if number >= len(plan.ranges) or self._is_outdated(plan):
                log.info("Stage %r has changed since it was split, so its last task will run it again.", self.stage.id)
                return RangeResult(Counts(), Counts(), stopped=True)
            return self.process(plan, number, capacity)

    def collect(self, capacity: Capacity, broken: str | None = None) -> Outcome:
        run, stage = self.run, self.stage
        with failing_as(stage, attempt := run.begin(stage.id)):
            plan = self._required_plan()
            if not broken and self._is_outdated(plan):
                plan = self.split(capacity)
                attempt = run.begin(stage.id)
            outcome = Outcome(run.fingerprint(stage))
            if plan.skipped:
                outcome.skipped = True
                return attempt.end(outcome, **dict.fromkeys(stage.reports))

            commits = StageCommits.read(self.store, plan)
            if not broken and (left := self._left_out(plan, commits)):
                for number in left:
                    self.process(plan, number, capacity)
                commits = StageCommits.read(self.store, plan)

            error = self.error_for(plan, commits)
            if error or not all(state.is_done for state in commits.ranges):
                outcome.error = str(error or broken or f"Stage {stage.id!r} failed: not all of its ranges finished.")
            outcome.failed_records, outcome.errors = commits.counts.failed, commits.errors
            report = self.report(plan, commits, outcome)
            if not outcome.error and run.stand_ins.of(stage).is_checked:
                outcome.error = check_report(stage, run.scope, report)
            attempt.end(outcome, **report)
        self._log_summary(commits)
        for number in range(len(plan.ranges)):
            sweep(self.store, plan, number)
        sweep_plans(self.store, plan)
        return outcome

    def _required_plan(self) -> _Plan:
        if plan := self.latest_plan():
            return plan
        raise self.store.missing(f"{self.folder}/plans")

    def _is_outdated(self, plan: _Plan) -> bool:
        """Whether a clear that left out the split has changed the file, or rerun a stage, that the plan rests on."""
        return plan.generation != self.run.manifest.generation and not self.decision(plan).stands

    def _left_out(self, plan: _Plan, commits: StageCommits) -> list[int]:
        """The ranges that a clear has missed: those that had been skipped, and those with failures from before it."""
        left = {number: state for number, state in enumerate(commits.ranges) if self.is_unfinished(state)}
        is_redriven = any(
            state.counts.failed and state.generation < self.run.manifest.generation for state in left.values()
        )
        return list(left) if is_redriven or not self.error_for(plan, commits) else []

    def _log_summary(self, commits: StageCommits) -> None:
        summary = log.getChild("summary")
        summary.info("Stage %r: %s.", self.stage.id, commits.counts)
        for group in commits.errors:
            summary.info("  %s", group)
