"""A source of messages: one task takes a batch, and the run's end acknowledges it."""

import logging
import time
from collections.abc import Iterator
from functools import cached_property, partial

from msgspec import Struct

from airflow_batch.components.acknowledging import Delivery, Message, MessageSource
from airflow_batch.components.base import Report
from airflow_batch.engine.calls.executors import timed_out
from airflow_batch.engine.calls.guards import check_report
from airflow_batch.engine.calls.pacing import take_turn
from airflow_batch.engine.error_groups import grouped, merged
from airflow_batch.engine.recovery.claims import check_claim
from airflow_batch.engine.run import trees_of
from airflow_batch.engine.stages.acknowledging import AcknowledgingRunner
from airflow_batch.engine.stages.base import Capacity, failing_as, fewer_collections
from airflow_batch.engine.stages.tracing import UntraceableError, failed_messages
from airflow_batch.engine.state.batches import Batch, read_batch
from airflow_batch.engine.state.outcomes import Attempt, Outcome
from airflow_batch.errors import BatchError
from airflow_batch.lists.writing import ListWriter
from airflow_batch.retries import call_with_retries

log = logging.getLogger(__name__)


class _Taken(Struct):
    """The attempt that has taken the run's messages, and with what."""

    attempt: str
    source_folder: str
    format: str


class QueueRunner(AcknowledgingRunner):
    @cached_property
    def source(self) -> MessageSource:
        source = self.stage.component.parse(self.run.scope(trees_of(self.stage)).evaluate(self.stage.argument))
        assert isinstance(source, MessageSource)
        return source

    def collect(self, capacity: Capacity, broken: str | None = None) -> Outcome:
        run, stage = self.run, self.stage
        with failing_as(stage, attempt := run.begin(stage.id)), fewer_collections():
            outcome = Outcome(run.fingerprint(stage))
            if self.is_skipped():
                outcome.skipped = True
                return attempt.end(outcome, **dict.fromkeys(stage.reports))
            check_claim(run)
            report = self._kept() or self._take(attempt)
            members = {name: getattr(report, name) for name in stage.reports}
            if report.failures:
                outcome.failed_records, outcome.errors = len(report.failures), merged(grouped(report.failures))
            error = self.source.error_in(report)
            outcome.error = f"Stage {stage.id!r} failed: {error}" if error else check_report(stage, run.scope, members)
            return attempt.end(outcome, **members)

    def verdict(self, batch: Batch) -> tuple[list[Delivery], list[Delivery]]:
        try:
            failed = failed_messages(self.run, self.stage)
        except UntraceableError as error:
            log.warning("Stage %r acknowledges no message, as %s. See docs/queues.md.", self.stage.id, error)
            return batch.done, batch.held
        done = [each for each in batch.held if each.id not in failed]
        return [*batch.done, *done], [each for each in batch.held if each.id in failed]

    def summary(self, batch: Batch) -> str:
        return f"{len(batch.done):,} acknowledged, {len(batch.held):,} given back"

    def _kept(self) -> Report | None:
        """A redrive works on the messages that the run has, unless an edit calls for others or for their bytes."""
        taken = self.store.load(f"{self.folder}/taken.json", _Taken)
        if not (taken and (outcome := Attempt(self.store, taken.attempt).outcome()) and outcome.report):
            return None
        if (taken.source_folder, taken.format) == (self.source_folder, self.source.format):
            return Report(*(outcome.member(name, self.store) for name in self.stage.reports))
        if (batch := read_batch(self.store, taken.source_folder)).run != self.run.folder or batch.has_let_go:
            raise BatchError(
                "It has acknowledged messages, so this run cannot read them anew. Undo the edit. See docs/queues.md."
            )
        return None

    def _take(self, attempt: Attempt) -> Report:
        earlier, source = self.finish_earlier(), self.source
        self.store.delete(f"{self.folder}/taken.json")
        take_turn(self.store, self.stage)
        received: dict[str, Delivery] = {}
        deadline = time.monotonic() + (timeout := self.stage.spec.timeout or 0)

        def messages() -> Iterator[Message]:
            for message in source.receive(self.consumer):
                is_new = (name := message.id) not in received
                received[name] = Delivery(name, message.receipt)  # Only the latest receipt is sure to work.
                if is_new and name not in earlier.owed:
                    yield message
                if timeout and time.monotonic() > deadline:
                    raise timed_out(timeout)

        def read() -> Report:
            if received:  # An earlier call has failed halfway.
                source.acknowledge([], list(received.values()), self.consumer)
                received.clear()
            new_list = partial(ListWriter, self.store, attempt.folder)
            return source.report_of(messages(), self.stage.id, new_list(), new_list())

        def hold() -> None:
            held = [each for each in received.values() if each.id not in earlier.owed]
            done = [each for each in received.values() if each.id in earlier.owed]
            self.hold(earlier, held, done, repeats=all(each.id in received for each in earlier.held))

        try:
            report = call_with_retries(read, self.stage.retry)
        except Exception:
            if received:  # The run's end gives them back.
                hold()
            raise
        hold()
        taken = _Taken(attempt.folder, self.source_folder, source.format)
        self.store.save(f"{self.folder}/taken.json", taken, durable=True)
        return report
