"""What the task runner does for `TriggerDagRunOperator`, whose `execute` only raises a request."""

from typing import Any

from airflow.sdk.exceptions import (
    AirflowFailException,
    AirflowRuntimeError,
    AirflowSkipException,
    DagRunTriggerException,
)

from airflow_batch.errors import BatchError
from airflow_batch.services.operators.compat import run_conf, run_state, start_run


class DagRunFailedError(BatchError):
    """A run that a record has started, and waited for, has failed."""


def run_id_for(stage_id: str, key: str) -> str:
    """The id of the DAG run that a record starts. It never changes, so Airflow itself refuses a second run."""
    return f"batch__{stage_id}__{key}"


def start_once(request: DagRunTriggerException, *, is_own_id: bool) -> None:
    """Starts the run, unless an earlier attempt at this record has."""
    try:
        if start_run(request, reset=request.reset_dag_run and not is_own_id):
            return
    except AirflowRuntimeError as error:
        if (error.error.detail or {}).get("status_code") == 404:
            raise AirflowFailException(f"There is no DAG {request.trigger_dag_id!r}.") from None
        raise
    state = _state(request)
    if is_own_id and state is not None:
        if request.reset_dag_run and state in request.failed_states:
            start_run(request, reset=True)
    elif request.skip_when_already_exists:
        raise AirflowSkipException("The run exists already.")
    elif state is None:
        raise AirflowFailException(f"{request.trigger_dag_id!r} has another run for {request.logical_date}.")
    elif _without_lineage(run_conf(request.trigger_dag_id, request.dag_run_id)) != _without_lineage(request.conf or {}):
        raise AirflowFailException(f"{request.trigger_dag_id!r} has a run {request.dag_run_id!r} with another conf.")


def has_ended(request: DagRunTriggerException) -> bool:
    """Whether the run has reached an allowed state. Raises `DagRunFailedError` if it has failed or is gone."""
    state = _state(request)
    if state is None or state in request.failed_states:
        ending = f"has the state {state}" if state else "was deleted"
        raise DagRunFailedError(f"The run {request.dag_run_id!r} of {request.trigger_dag_id!r} {ending}.")
    return state in request.allowed_states


def _state(request: DagRunTriggerException) -> str | None:
    try:
        return run_state(request.trigger_dag_id, request.dag_run_id)
    except AirflowRuntimeError as error:
        if (error.error.detail or {}).get("status_code") == 404:
            return None
        raise


def _without_lineage(conf: dict[str, Any]) -> dict[str, Any]:
    """OpenLineage adds the ids of the try that starts a run."""
    return {name: value for name, value in conf.items() if name != "openlineage"}
