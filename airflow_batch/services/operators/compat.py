"""All that running an operator needs of Airflow beyond its public interface."""

from typing import Any

from airflow.sdk import BaseOperator
from airflow.sdk._shared.secrets_masker import redact
from airflow.sdk.bases.operator import ExecutorSafeguard
from airflow.sdk.exceptions import DagRunTriggerException, ErrorType
from airflow.sdk.execution_time.context import set_current_context

__all__ = ["allow_execute", "fail_deferral", "redacted", "run_conf", "set_current_context", "start_run"]


def allow_execute(operator: BaseOperator) -> None:
    """Within the current `contextvars` context, keeps `execute` from warning that no task runner has called it."""
    ExecutorSafeguard.tracker.set(operator)


def fail_deferral(operator: BaseOperator, reason: str | None, context: Any) -> Any:
    """Resumes an operator whose trigger has failed or, without a `reason`, has timed out."""
    return operator.resume_execution("__fail__", {"error": reason or "Trigger timeout"}, context)


def redacted(text: str) -> str:
    """The text without the secrets that Airflow knows of, such as a connection's password."""
    return str(redact(text))


def start_run(request: DagRunTriggerException, *, reset: bool) -> bool:
    """Starts a DAG run. Returns false if one has its id or its logical date, unless that one is to be `reset`."""
    from airflow.sdk.execution_time.comms import TriggerDagRun

    # Not every version has these two.
    optional: dict[str, Any] = {
        name: value for name in ("run_after", "note") if (value := getattr(request, name, None))
    }
    answer = _ask(
        TriggerDagRun(
            dag_id=request.trigger_dag_id,
            run_id=request.dag_run_id,
            logical_date=request.logical_date,
            conf=request.conf,
            reset_dag_run=reset,
            **optional,
        )
    )
    return getattr(answer, "error", None) != ErrorType.DAGRUN_ALREADY_EXISTS


def run_conf(dag_id: str, run_id: str) -> dict[str, Any]:
    from airflow.sdk.execution_time.comms import GetDagRun

    return _ask(GetDagRun(dag_id=dag_id, run_id=run_id)).conf or {}


def _ask(message: Any) -> Any:
    from airflow.sdk.execution_time import task_runner

    return task_runner.SUPERVISOR_COMMS.send(message)
