"""All that running operators and masking secrets need of Airflow beyond its public interface."""

import threading
from typing import Any

from airflow.sdk import DAG, BaseOperator
from airflow.sdk._shared.secrets_masker import DEFAULT_SENSITIVE_FIELDS, SecretsMasker, redact
from airflow.sdk.bases.operator import ExecutorSafeguard
from airflow.sdk.configuration import conf
from airflow.sdk.exceptions import DagRunTriggerException, ErrorType
from airflow.sdk.execution_time.context import set_current_context as set_current_context

_asking = threading.Lock()
"""`dag.test()` takes the channel to the supervisor away while it answers a request."""


def build_beside(dag: DAG, kind: type[BaseOperator], keywords: dict[str, Any]) -> BaseOperator:
    """An operator that can read the DAG's id and time zone, without becoming one of its tasks."""
    operator = kind.__new__(kind)
    vars(operator)["_dag"] = dag
    kind.__init__(operator, **keywords)
    return operator


def allow_execute(operator: BaseOperator) -> None:
    """Within the current `contextvars` context, keeps `execute` from warning that no task runner has called it."""
    ExecutorSafeguard.tracker.set(operator)


def fail_deferral(operator: BaseOperator, reason: str | None, context: Any) -> Any:
    """Resumes an operator whose trigger has failed or, without a `reason`, has timed out."""
    return operator.resume_execution("__fail__", {"error": reason or "Trigger timeout"}, context)


def redacted(text: str) -> str:
    """The text without the secrets that Airflow knows of, such as a connection's password."""
    return str(redact(text))


def is_sensitive(name: str) -> bool:
    """Whether Airflow takes a variable of this name for a secret, as it does `api_key`."""
    # The shared masker is not set up outside Airflow's own processes.
    masker = SecretsMasker()  # type: ignore[no-untyped-call]
    further = filter(None, map(str.strip, conf.get("core", "sensitive_var_conn_names", fallback="").split(",")))
    masker.sensitive_variables_fields = [*DEFAULT_SENSITIVE_FIELDS, *further]
    masker.hide_sensitive_var_conn_fields = True
    return bool(masker.should_hide_value_for_key(name))  # type: ignore[no-untyped-call]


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


def run_state(dag_id: str, run_id: str) -> str:
    from airflow.sdk.execution_time.comms import GetDagRunState

    state = _ask(GetDagRunState(dag_id=dag_id, run_id=run_id)).state
    return str(getattr(state, "value", state))


def run_conf(dag_id: str, run_id: str) -> dict[str, Any]:
    from airflow.sdk.execution_time.comms import GetDagRun

    return _ask(GetDagRun(dag_id=dag_id, run_id=run_id)).conf or {}


def _ask(message: Any) -> Any:
    from airflow.sdk.execution_time import task_runner

    with _asking:
        return task_runner.SUPERVISOR_COMMS.send(message)
