"""What the runners of all sources that acknowledge share: the life of a batch.

    finish_earlier ─► hold ─► conclude ─► settle     the run has succeeded
                           └► abandon                it has failed

`conclude` stores which deliveries are done, and `settle` tells the source. After a crash between any two of these, the
next run's `finish_earlier` tells it what was stored.
"""

import logging
import os
import time
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

from msgspec import structs

from airflow_batch.components.acknowledging import AcknowledgingSource, Consumer, Delivery
from airflow_batch.components.base import StageState
from airflow_batch.engine.messages import explain
from airflow_batch.engine.observer import NO_STAND_INS
from airflow_batch.engine.stages.base import StageRunner
from airflow_batch.engine.state.ages import milliseconds
from airflow_batch.engine.state.batches import (
    LONGEST_RETENTION,
    Batch,
    Share,
    read_batch,
    read_share,
    save_batch,
    save_share,
    source_folder,
)
from airflow_batch.errors import TASK_ERRORS, BatchError
from airflow_batch.pipeline import Pipeline, Stage
from airflow_batch.retries import call_with_retries
from airflow_batch.store import Store

log = logging.getLogger(__name__)


def consumer_of(store: Store, pipeline: Pipeline, stage: Stage, source: AcknowledgingSource) -> Consumer:
    folder = source_folder(pipeline.name, stage.id, source.resource())
    return Consumer(pipeline.name, stage.id, stage.folder or pipeline.folder, StageState(store, f"{folder}/state"))


class AcknowledgingRunner(StageRunner):
    @property
    @abstractmethod
    def source(self) -> AcknowledgingSource: ...

    @abstractmethod
    def verdict(self, batch: Batch) -> tuple[list[Delivery], list[Delivery]]:
        """Of a run that has succeeded: the deliveries that are done, and those that go back."""

    @abstractmethod
    def summary(self, batch: Batch) -> str:
        """For the log: what the source has been told."""

    @property
    def consumer(self) -> Consumer:
        return consumer_of(self.store, self.run.pipeline, self.stage, self.source)

    @property
    def source_folder(self) -> str:
        return source_folder(self.run.pipeline.name, self.stage.id, self.source.resource())

    def finish_earlier(self) -> Batch:
        """Tells the source of its last batch, if that is still to do, and returns that batch."""
        if (batch := read_batch(self.store, self.source_folder)).is_open:
            log.info("Stage %r first finishes with what run %r has read.", self.stage.id, batch.run_id)
            self._tell(batch)
        return batch

    def hold(self, earlier: Batch, held: list[Delivery], done: Sequence[Delivery] = (), *, repeats: bool) -> None:
        """Makes these the source's batch. It `repeats` the earlier one if whatever it has in common is a redelivery."""
        series = earlier.series if repeats and earlier.held and not earlier.has_let_go else os.urandom(8).hex()
        owed = {name: at for name, at in earlier.owed.items() if at > time.time() - LONGEST_RETENTION}
        run_id = self.run.manifest.run_id
        batch = Batch(self.run.folder, run_id, run_id if held else earlier.last_given_to, series, held, list(done))
        batch.is_open, batch.owed = bool(held or done), owed
        save_batch(self.store, self.source_folder, batch)
        share = Share(self.source_folder, series, milliseconds(time.time()), is_done=not held)
        save_share(self.run, self.stage.id, share)

    def conclude(self) -> None:
        outcome, batch = self.run.outcome(self.stage.id), self._own_batch()
        # A stage that has taken a batch may have been skipped since, by Airflow or after an edit to its `when`.
        if batch and (batch.held or batch.done) and outcome and not (outcome.skipped or outcome.error):
            batch.done, batch.held = self.verdict(batch)
            batch.is_open, batch.has_let_go = True, batch.has_let_go or bool(batch.done)
            save_batch(self.store, self.source_folder, batch)
        if batch and (share := read_share(self.run, self.stage.id)):
            save_share(self.run, self.stage.id, structs.replace(share, is_done=not batch.held))

    def settle(self) -> None:
        if (batch := self._own_batch()) and batch.is_open:
            self._tell(batch)

    def abandon(self) -> None:
        try:
            self.settle()  # With no verdict, nothing is done.
        except BatchError as error:  # This must not hide why the run has failed.
            log.warning("%s", error)

    def _own_batch(self) -> Batch | None:
        if (share := read_share(self.run, self.stage.id)) is None or share.folder != self.source_folder:
            return None
        return batch if (batch := read_batch(self.store, share.folder)).run == self.run.folder else None

    def _tell(self, batch: Batch) -> None:
        if self.run.stand_ins is not NO_STAND_INS:  # `try` and `test` let go of nothing.
            return
        acknowledge = partial(self.source.acknowledge, batch.done, batch.held, self.consumer)
        try:
            refused = call_with_retries(acknowledge, self.stage.retry) or ()
        except TASK_ERRORS:
            raise
        except Exception as error:
            raise BatchError(
                f"Stage {self.stage.id!r} could not let go of what run {batch.run_id!r} has read: {explain(error)} "
                "Nothing is lost: a redrive of that run, or the next run, finishes this first. See docs/queues.md."
            ) from error
        log.getChild("summary").info("Stage %r: %s.", self.stage.id, self.summary(batch))
        if refused:
            log.warning("The source has kept %d of them. If they are delivered again, they will not run.", len(refused))
        for each in batch.done if batch.owed else ():
            batch.owed.pop(each.id, None)
        batch.owed |= dict.fromkeys(refused, time.time())
        batch.done, batch.is_open = [], False
        save_batch(self.store, self.source_folder, batch)
