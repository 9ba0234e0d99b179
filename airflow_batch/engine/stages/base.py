"""The interface through which every stage outside a loop is run: split, run each range, collect."""

import gc
import logging
import pkgutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import ClassVar

from airflow_batch.components.acknowledging import AcknowledgingSource
from airflow_batch.components.base import Component
from airflow_batch.engine.messages import explain
from airflow_batch.engine.observer import NO_STAND_INS, StandIns
from airflow_batch.engine.run import Run, trees_of
from airflow_batch.engine.state.ages import milliseconds
from airflow_batch.engine.state.outcomes import Attempt, Outcome
from airflow_batch.engine.state.plans import Plan
from airflow_batch.errors import TASK_ERRORS, BatchError, NotReadyError, StoreError
from airflow_batch.expressions import Tree, is_true
from airflow_batch.pipeline import Stage
from airflow_batch.pipeline.data_flow import acknowledges, sources_of, stages_read_by
from airflow_batch.stats import Counts

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Capacity:
    """What Airflow, or the local runner, has to run ranges on."""

    ranges: int
    """How many ranges a large stage should have."""
    at_once: int
    most_ranges: int = 1024
    shows_items: bool = False
    """Tasks are what people look at, so a few items are worth a task each."""
    can_fork: bool = False
    """Whether a range may run in a child process, which is how a record that kills its process is found."""


@dataclass(frozen=True)
class RangeResult:
    counts: Counts
    fresh: Counts
    """The part of `counts` that this try ran."""
    error: BatchError | None = None
    """The stage has failed, and records of this range are among the reasons."""
    stopped: bool = False
    """Records were left unprocessed, as the stage had already failed."""


class StageFailedError(BatchError):
    """A stage outside a loop failed. Its `__cause__` says why."""


class StageRunner(ABC):
    """Runs one kind of stage. A component names its runner in `Component.runner`.

    `split` is called first, then `run_range` for each range of its plan, and then `collect`. Each call may come in
    another process, on a new instance, and may be repeated after a crash, so they share nothing but the work store.
    """

    is_ranged: ClassVar[bool] = False
    """Whether the stage can have ranges. Airflow gives one that cannot a single task, which calls `collect` alone."""
    noun: ClassVar[str] = "stage"
    """What its task group is called in Airflow."""

    def __init__(self, run: Run, stage: Stage) -> None:
        self.run, self.stage, self.store = run, stage, run.store
        self.folder, self.name = run.stage_folder(stage.id), f"{self.noun.capitalize()} {stage.id!r}"

    @classmethod
    def max_ranges_at_once(cls, stage: Stage) -> int | None:
        """None if the stage sets no limit."""
        return None

    @classmethod
    def is_sequential(cls, stage: Stage) -> bool:
        """Whether each range must wait for the one before it to end."""
        return False

    def split(self, capacity: Capacity) -> Plan:
        """Cuts the stage's work into ranges. By default there are none, and `collect` does all the work."""
        return Plan(self.folder, "", time.time())

    def is_quick(self, plan: Plan) -> bool:
        """Whether running the ranges takes less time than starting tasks for them would."""
        return False

    def run_range(self, number: int, capacity: Capacity) -> RangeResult:
        """Runs a range from its last checkpoint. Ranges run side by side."""
        raise NotImplementedError

    @abstractmethod
    def collect(self, capacity: Capacity, broken: str | None = None) -> Outcome:
        """Stores and returns the stage's outcome. `broken` is why a range did not come to its end, if one did not."""

    def has_new_input(self) -> bool:
        """Whether something outside the run that the stage has read, such as a file, has been changed since."""
        return False

    def conclude(self) -> None:  # noqa: B027
        """Called once the run has succeeded, before any state moves. A source stores which of its input is done."""

    def abandon(self) -> None:  # noqa: B027
        """Called once the run has failed. A source gives its input back."""

    def settle(self) -> None:  # noqa: B027
        """Called once the run has succeeded, and again if that was cut off. A source may now let go of its input."""

    def watching_for_own_changes(self) -> AbstractContextManager[object]:
        """Entered while a later stage with effects runs. What that changes of this stage's input is not new input."""
        return nullcontext()

    def is_skipped(self) -> bool:
        run, stage = self.run, self.stage
        loop = run.outcome(stage.completes) if stage.completes else None
        if loop and not loop.error and loop.member("stats", run.store) is None:
            log.info("Stage %r is skipped, as its loop %r was.", stage.id, stage.completes)
            return True
        if not run.observer.stage_reached(stage, None):
            return True
        if (when := run.stand_ins.when(stage)) is None or is_true(run.scope([when]).evaluate(when)):
            return not run.observer.stage_beginning(stage, None)
        log.info("Stage %r is skipped, as its `when` is false.", stage.id)
        return True


def runner_class(stage: Stage, stand_ins: StandIns = NO_STAND_INS) -> type[StageRunner]:
    runner = stage.component.runner
    if stand_ins.of(stage).bind:
        runner = Component.runner
    elif issubclass(stage.component, AcknowledgingSource) and acknowledges(stage):
        runner = stage.component.acknowledging_runner
    found: type[StageRunner] = pkgutil.resolve_name(runner) if isinstance(runner, str) else runner
    return found


def runner_of(run: Run, stage: Stage) -> StageRunner:
    return runner_class(stage, run.stand_ins)(run, stage)


def live_sources(run: Run, trees: Sequence[Tree | None]) -> list[Stage]:
    """The stages that feed these trees from a database or an API, and those between. None of them has effects."""

    def only_reads(stage: Stage) -> bool:
        return not (stage.has_effects or runner_class(stage).is_ranged or acknowledges(stage))

    live: dict[str, Stage] = {}
    for stage in filter(only_reads, sources_of(run.pipeline, trees, only_reads)):
        if stage.waits or live.keys() & stages_read_by(trees_of(stage)):
            live[stage.id] = stage
    return list(live.values())


def time_of_reading(run: Run, trees: Sequence[Tree | None]) -> int:
    """When these trees' data was read from a database or an API, in milliseconds. It is 0 if any of it is a file's."""
    if any(runner_class(each).is_ranged for each in sources_of(run.pipeline, trees, lambda each: not each.has_effects)):
        return 0
    outcomes = (run.outcome(stage.id) for stage in live_sources(run, trees) if stage.waits)
    return min((milliseconds(outcome.ended) for outcome in outcomes if outcome), default=0)


@contextmanager
def naming(stage: Stage) -> Iterator[None]:
    """Raises an error again as the stage's, unless it is the machine's fault or a request to wait."""
    try:
        yield
    except (NotReadyError, StageFailedError, *TASK_ERRORS):
        raise
    except Exception as error:
        raise StageFailedError(f"Stage {stage.id!r} failed: {explain(error)}") from error


@contextmanager
def failing_as(stage: Stage, attempt: Attempt) -> Iterator[None]:
    """As `naming`, and records the error as the attempt's outcome."""
    try:
        with naming(stage):
            yield
    except StageFailedError as error:
        with suppress(StoreError):
            attempt.end(Outcome("", error=str(error)))
        raise


@contextmanager
def fewer_collections() -> Iterator[None]:
    """For making many objects that are not garbage cycles. By default, every few hundred would set off a search."""
    before = gc.get_threshold()
    gc.set_threshold(100_000, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)
