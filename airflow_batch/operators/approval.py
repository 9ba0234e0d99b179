"""The task of an `approval` stage, which asks in Airflow's Required Actions."""

from collections.abc import Sequence
from datetime import UTC, timedelta
from functools import partial
from typing import Any

from airflow.providers.standard.operators.hitl import HITLOperator
from airflow.sdk import Context

from airflow_batch.components.builtin.approval import Answer, Approval
from airflow_batch.engine.run import Run
from airflow_batch.engine.stages.approval import ApprovalRunner
from airflow_batch.engine.stages.base import failing_as
from airflow_batch.errors import BatchError
from airflow_batch.operators.base import iso_time
from airflow_batch.operators.compat import Request, request_as_shown
from airflow_batch.operators.stage import StageOperator
from airflow_batch.pipeline import Stage
from airflow_batch.services.masking import masked

APPROVE, REJECT = "Approve", "Reject"


class ApprovalOperator(StageOperator, HITLOperator):
    """Asks a person, and ends its try. Airflow resumes the task with the answer, which the stage then reports."""

    template_fields: Sequence[str] = ()

    def __init__(self, **kwargs: Any) -> None:
        # HITLOperator would take an `execution_timeout` for the time to answer, which is the stage's `timeout`.
        kwargs["execution_timeout"] = None
        super().__init__(subject="", options=[APPROVE, REJECT], **kwargs)

    def prepare_stage(self, run: Run, stage: Stage, context: Context) -> None:
        runner = ApprovalRunner(run, stage)
        if (approval := runner.request()) is None:
            return
        with failing_as(stage, run.begin(stage.id)):
            self._put(approval, context)
        run.store.save(_asked_key(run, stage), runner.question(), durable=True)
        self.response_timeout = timedelta(seconds=stage.spec.timeout) if stage.spec.timeout else None
        self.log.info("Asking, in Required Actions: %s", self.subject)
        HITLOperator.execute(self, context)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        return self.perform(partial(self._take_answer, event), context)

    def is_worth_retrying(self, error: BatchError) -> bool:
        return False  # A retry would ask again the person who has just said no.

    def _put(self, approval: Approval, context: Context) -> None:
        users = [str(user) for user in approval.approvers or ()]
        request = Request(masked(approval.subject), masked(approval.body) or None, users)
        if (shown := request_as_shown(context, request, self.options)) != request:
            raise BatchError(
                f"The request has changed to {request.subject!r}, but before version 3.4 Airflow would show the first "
                f"one again: {shown.subject!r}, with its body and approvers. Delete this task instance, and then clear "
                "the run's failed tasks on the DAG's latest version, which makes a new one. See docs/approvals.md."
            )
        self.subject, self.body = request.subject, request.body
        self.params.clear()  # They are the pipeline's inputs, and would become fields of the request.
        self.assigned_users = [{"id": user, "name": user} for user in users] or None

    def _take_answer(self, event: dict[str, Any], context: Context) -> Any:
        run = self.definition.open_run(context)
        stage = run.stage(self.stage_id)
        # If an earlier stage has run again meanwhile, this answers an old question, and the task asks anew.
        answer = Answer(run.store.load(_asked_key(run, stage), str) or "")
        if "error" in event:
            is_late = event.get("error_type") == "timeout"
            answer.refusal = "Nobody answered within its timeout." if is_late else f"Asking failed: {event['error']}"
        else:
            answer.by, answer.at = event["responded_by_user"]["name"], iso_time(event["responded_at"].astimezone(UTC))
            if event["chosen_options"] != [APPROVE]:
                answer.refusal = f"{answer.by} rejected it at {answer.at}."
        ApprovalRunner(run, stage).record(answer)
        return self.work(context)


def _asked_key(run: Run, stage: Stage) -> str:
    return f"{run.stage_folder(stage.id)}/asked.json"
