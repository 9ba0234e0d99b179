"""Runs an `approval` stage. Whoever drives the run asks a person, and stores the answer before the stage runs."""

from datetime import UTC, datetime
from hashlib import sha256

from airflow_batch.components.base import StageState
from airflow_batch.components.builtin.approval import Answer, Approval, answer_key
from airflow_batch.engine.stages.base import Capacity, failing_as
from airflow_batch.engine.stages.single import SingleRunner
from airflow_batch.engine.state.outcomes import Outcome
from airflow_batch.values import encode


class ApprovalRunner(SingleRunner):
    def question(self) -> str:
        """A digest of what an answer is given for: the stage, and the work of all that it depends on."""
        run = self.run
        # A writer's output is the same path and count for other data, so the stages before it count too.
        earlier = filter(None, (run.outcome(each.id) for each in run.pipeline.upstream(self.stage)))
        outputs = [outcome.report["output"].digest for outcome in earlier if "output" in outcome.report]
        definitions = [run.fingerprint(each) for each in (*run.pipeline.upstream(self.stage), self.stage)]
        return sha256(encode([definitions, outputs])).hexdigest()[:24]

    def request(self) -> Approval | None:
        """What to ask a person, or None if there is no need."""
        with failing_as(self.stage, self.run.begin(self.stage.id)):
            if self._is_answered() or self.is_skipped():
                return None
            return Approval.parse(self.run.scope([self.stage.argument]).evaluate(self.stage.argument))

    def record(self, answer: Answer) -> None:
        self.store.save(self._key, answer, durable=True)

    def approve(self, user: str) -> None:
        """Approves the question as it is now, unless somebody already has."""
        if not self._is_answered():
            now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
            self.record(Answer(self.question(), user, now))

    def collect(self, capacity: Capacity, broken: str | None = None) -> Outcome:
        if not self._is_answered():
            self.store.delete(self._key)
        try:
            return super().collect(capacity, broken)
        finally:
            if (answer := self._answer()) and answer.refusal:  # It has failed the stage, and a redrive asks again.
                self.store.delete(self._key)

    def has_new_input(self) -> bool:
        outcome = self.run.outcome(self.stage.id)
        return not (outcome and outcome.skipped) and not self._is_answered()

    def _is_answered(self) -> bool:
        return (answer := self._answer()) is not None and answer.question == self.question()

    def _answer(self) -> Answer | None:
        return self.store.load(self._key, Answer)

    @property
    def _key(self) -> str:
        return answer_key(StageState(self.store, f"{self.folder}/state"))
