"""What all our tasks share: finding their run, stopping on request, and telling Airflow what to retry."""

import faulthandler
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from airflow.sdk import BaseOperator, Context, TaskInstanceState, conf
from airflow.sdk.exceptions import AirflowFailException, AirflowRescheduleException, AirflowRuntimeError
from airflow.sdk.log import mask_secret

from airflow_batch.engine.recovery.claims import check_not_running_locally, running_on_airflow
from airflow_batch.engine.run import Run
from airflow_batch.engine.secret_inputs import offer_input
from airflow_batch.engine.start import begin_redrive
from airflow_batch.engine.state.manifest import DagRunKey, StoredRun
from airflow_batch.errors import BatchError, Interrupted, NotReadyError, StoreError
from airflow_batch.operators.compat import sdk_in_child_processes
from airflow_batch.operators.params import run_input
from airflow_batch.operators.sources import keep_in_store
from airflow_batch.pipeline import Pipeline
from airflow_batch.services.masking import masked_output
from airflow_batch.store import Store, open_store

RETRY_DEFAULTS: dict[str, Any] = {"retries": 2, "retry_delay": timedelta(seconds=5)}
"""A task that dies goes on from its checkpoint, so there is no reason to wait Airflow's five minutes."""

FAILED_STATES = (TaskInstanceState.FAILED, TaskInstanceState.UPSTREAM_FAILED)
ENDED_STATES = (*FAILED_STATES, TaskInstanceState.SUCCESS, TaskInstanceState.SKIPPED, TaskInstanceState.REMOVED)

NO_ALERTS: dict[str, Any] = {"on_failure_callback": [], "email_on_failure": False}
"""The arguments of a task whose failure another task reports, so that one failure is one alert."""

ERROR_KEY = "error"
"""The XCom that says why a task failed, for later tasks and the tab. The work store may be the thing that failed."""
_MAX_ERROR_CHARACTERS = 20_000


@dataclass(frozen=True, repr=False)
class Definition:
    """A pipeline as an operator's argument."""

    pipeline: Pipeline
    is_file: bool = True
    """Otherwise it is one loop of a hand-written DAG."""
    problems: str | None = None
    """What is wrong with the file now, if `pipeline` is only its last good source."""

    @property
    def has_own_retries(self) -> bool:
        return "retries" in (self.pipeline.spec.airflow.get("default_args") or {})

    def offer_secrets(self, context: Context) -> None:
        """Has the input's secrets masked in the log. Workers that share no Fernet key also read them from here."""
        if self.is_file:
            given = run_input(self.pipeline, context)
            for text in offer_input(context["dag_run"].run_id, self.pipeline, given):
                mask_secret(text)

    def to_pin(self, store: Store) -> Pipeline | None:
        """The file as it is now, for a run that starts or is redriven."""
        if self.problems:
            raise BatchError(f"The pipeline's file must be mended first:\n{self.problems}")
        if not self.is_file:
            return None
        keep_in_store(store, self.pipeline)
        return self.pipeline

    def __repr__(self) -> str:
        # Airflow serializes this. Anything that varied would make a new version of the DAG at every parse.
        return self.pipeline.path.name

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def open_run(self, context: Context) -> Run:
        dag_run, store = context["dag_run"], open_store()
        stored = StoredRun.find(store, dag_run.dag_id, dag_run.run_id)
        if stored is None or is_of_deleted_run(stored, context):
            raise BatchError(
                f"This run is not in the work store {store.location}. Either its first task has failed; or this "
                "worker does not share that store, and all must see the same [batch] work_store; or the run was "
                "cleaned, and can only be cleared whole. See docs/deployment.md."
            )
        if is_newly_cleared(stored, context):
            stored = redrive(stored, self.to_pin(store), context)
        return Run.resume(stored, self.pipeline)


def iso_time(moment: datetime | None) -> str | None:
    return moment.isoformat().replace("+00:00", "Z") if moment else None


def dag_run_key(context: Context) -> DagRunKey:
    dag_run = context["dag_run"]
    return DagRunKey(iso_time(dag_run.run_after), iso_time(dag_run.start_date), dag_run.clear_number or 0)


def is_of_deleted_run(stored: StoredRun, context: Context) -> bool:
    """Whether it certainly is. A run's `start_date` proves nothing, as queueing the run again also resets that."""
    known, ours = stored.manifest.dag_run, dag_run_key(context)
    return known is not None and (ours.run_after != known.run_after or ours.clear_number < known.clear_number)


def is_newly_cleared(stored: StoredRun, context: Context) -> bool:
    """Every clear is a redrive. For a run that does not know its DAG run, the generation stands for the clears."""
    known = stored.manifest.dag_run
    return dag_run_key(context).clear_number > (known.clear_number if known else stored.manifest.generation)


def airflow_facts(context: Context) -> dict[str, Any]:
    """What the engine needs of Airflow to start or redrive a run. Raises if the command line is running it."""
    dag_run = context["dag_run"]
    check_not_running_locally(open_store(), dag_run.dag_id, dag_run.run_id)

    def is_running(run_id: str) -> bool:
        try:
            return bool(context["ti"].get_dagrun_state(dag_run.dag_id, run_id) == "running")
        except AirflowRuntimeError:  # The run has been deleted.
            return False

    return {"dag_run": dag_run_key(context), "is_running": is_running}


def redrive(stored: StoredRun, pipeline: Pipeline | None, context: Context) -> StoredRun:
    generation = stored.manifest.generation + is_newly_cleared(stored, context)
    return begin_redrive(stored, pipeline, generation, **airflow_facts(context))


def task_states(context: Context, task_ids: list[str] | None = None) -> dict[str, str | None]:
    """Of this run. A mapped task's instances are named `TASK_INDEX`."""
    dag_run = context["dag_run"]
    states = context["ti"].get_task_states(dag_run.dag_id, task_ids=task_ids, run_ids=[dag_run.run_id])
    return dict(states.get(dag_run.run_id, {}))


def ask_again_in(seconds: float = 0) -> AirflowRescheduleException:
    # A busy worker may report the end of this try only at its next heartbeat. Were the next try queued by then, the
    # scheduler would take that news for its death.
    seconds = max(seconds, conf.getint("workers", "min_heartbeat_interval") + 4)
    return AirflowRescheduleException(datetime.now(UTC) + timedelta(seconds=seconds))  # type: ignore[no-untyped-call]


def seconds_waited(context: Context) -> float:
    """Since this try was first rescheduled."""
    now = datetime.now(UTC)
    return (now - (context["ti"].get_first_reschedule_date(context) or now)).total_seconds()


def _die_of_segfaults() -> None:
    """Airflow's DAG importer leaves a handler behind that only logs, so the faulty instruction would run for ever."""
    if callable(signal.getsignal(signal.SIGSEGV)):
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        faulthandler.enable(file=2)  # The task's log then shows where it happened.


class BatchOperator(BaseOperator):
    ui_color = "#dcecf8"
    definition: Definition | None = None
    custom_operator_name: str
    """What Airflow shows instead of the class's name, if it is set."""
    _is_working = False

    def execute(self, context: Context) -> Any:
        return self.perform(self.work, context)

    def perform(self, work: Callable[[Context], Any], context: Context) -> Any:
        """Does a try's work, and turns the engine's errors into those by which Airflow knows what to do next."""
        _die_of_segfaults()
        self._is_working = True
        try:
            if self.definition:
                self.definition.offer_secrets(context)
            # Airflow masks the task's log, but not the copy of it in the output of the scheduler or the worker.
            with sdk_in_child_processes(), masked_output(), self._showing_life(context):
                return work(context)
        except NotReadyError as error:
            raise self._wait(error, context) from None
        except (BatchError, StoreError) as error:
            context["ti"].xcom_push(ERROR_KEY, str(error)[:_MAX_ERROR_CHARACTERS].replace("\0", ""))
            if not isinstance(error, BatchError) or self.is_worth_retrying(error):
                raise
            raise AirflowFailException(str(error)) from None
        except Interrupted:
            raise InterruptedError("The task was told to stop, and has committed what it had done.") from None
        finally:
            self._is_working = False

    def _showing_life(self, context: Context) -> AbstractContextManager[None]:
        if self.definition is None:
            return nullcontext()
        return running_on_airflow(open_store(), context["dag_run"].dag_id, context["dag_run"].run_id)

    def work(self, context: Context) -> Any:
        raise NotImplementedError

    def is_worth_retrying(self, error: BatchError) -> bool:
        """Mistakes in the pipeline or its data would only happen again."""
        return False

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        from airflow_batch.operators.lineage import lineage_of

        return lineage_of(self, task_instance)

    def on_kill(self) -> None:
        # Airflow calls this from its SIGTERM handler, and would otherwise let the task run on until it is killed.
        if self._is_working:
            self._is_working = False
            raise Interrupted

    def _wait(self, error: NotReadyError, context: Context) -> Exception:
        if (waited := seconds_waited(context)) >= error.patience:
            return AirflowFailException(error.given_up())
        self.log.info("Waiting: %s", error)
        return ask_again_in(min(error.interval or min(waited / 4, 60), error.patience - waited))
