"""A reader with an `archive` or a `quarantine`."""

from airflow_batch.components.acknowledging import Delivery
from airflow_batch.components.builtin.read_file import ReadFile
from airflow_batch.components.inbox import WHOLE_FILE
from airflow_batch.engine.recovery.sources import SourcePlan, by_origin
from airflow_batch.engine.stages.acknowledging import AcknowledgingRunner
from airflow_batch.engine.stages.base import Capacity
from airflow_batch.engine.stages.source import SourceRunner
from airflow_batch.engine.state.batches import Batch, read_share
from airflow_batch.errors import BatchError
from airflow_batch.formats.files import File


class InboxRunner(AcknowledgingRunner, SourceRunner):
    @property
    def source(self) -> ReadFile:
        source = self._bound[0]
        assert isinstance(source, ReadFile)
        return source

    def make_plan(self, previous: SourcePlan | None, capacity: Capacity) -> SourcePlan:
        if previous and self._has_let_go(previous):
            # Whatever is in the inbox now is the next run's. An edit to `archive` alone changes no record.
            if previous.basis != self.basis():
                raise BatchError(
                    "It has let go of its files, so it cannot read them again as it has been edited. Undo the edit, "
                    "or put the files back for the next run. See docs/queues.md."
                )
            previous.fingerprint = self.run.fingerprint(self.stage)
            return previous
        earlier = self.finish_earlier()
        plan = super().make_plan(previous, capacity)
        # A file that is corrected, or taken out by hand, leaves the others as they were.
        self.hold(earlier, [Delivery(file.path) for file in self._files(plan)], repeats=True)
        return plan

    def verdict(self, batch: Batch) -> tuple[list[Delivery], list[Delivery]]:
        """Every file is done. Its failed records are in the run, where a redrive finds them."""
        files, outcome = self._files(self._required_plan()), self.run.outcome(self.stage.id)
        failures = outcome.member("failures", self.store) if outcome else ()
        errors = {each["path"]: each["message"] for each in failures if each["line"] == WHOLE_FILE}
        return list(self.source.deliveries(files, errors, self.consumer.folder)), []

    def summary(self, batch: Batch) -> str:
        is_bad = [bool(each.receipt["error"]) for each in batch.done if each.receipt]
        staying = len(batch.held) + len(batch.done) - len(is_bad)
        return f"{is_bad.count(False):,} to the archive, {sum(is_bad):,} to quarantine, {staying:,} left in the inbox"

    def _frozen(self) -> set[str | None]:
        plan = self.latest_plan()
        return set(by_origin(self.source, plan)) if plan and self._has_let_go(plan) else super()._frozen()

    def _has_let_go(self, plan: SourcePlan) -> bool:
        return bool(plan.pieces and (share := read_share(self.run, self.stage.id)) and share.is_done)

    def _files(self, plan: SourcePlan) -> list[File]:
        return list(dict.fromkeys(map(self.source.file_of, plan.pieces or [])))
