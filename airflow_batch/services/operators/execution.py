"""One record's operator, from `execute` through its waits to its result: what the task runner and triggerer do."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, Final

from airflow.sdk import BaseOperator, BaseSensorOperator
from airflow.sdk.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowRescheduleException,
    AirflowSkipException,
    DagRunTriggerException,
    DownstreamTasksSkipped,
    TaskDeferred,
)

from airflow_batch.errors import BatchError
from airflow_batch.services.operators import dag_runs
from airflow_batch.services.operators.compat import allow_execute, fail_deferral
from airflow_batch.services.operators.context import RecordContext, current
from airflow_batch.services.operators.errors import UnsupportedError
from airflow_batch.services.operators.hooks import AwsHooks, provider_json

log = logging.getLogger(__name__)

SKIPPED: Final = object()
"""The result of an operator that has skipped."""
KILL_SECONDS = 5.0
"""How long `on_kill` is waited for."""

_Wait = TaskDeferred | AirflowRescheduleException | DagRunTriggerException
_WAITS = (TaskDeferred, AirflowRescheduleException, DagRunTriggerException)


class Execution:
    """One run of an operator for one record.

    The operator's own code runs on a thread. While it waits between two such steps, it holds no thread.
    """

    def __init__(
        self,
        build: Callable[[], RecordContext],
        on_thread: Callable[[Callable[[], Any]], Awaitable[Any]],
        hooks: AwsHooks,
        own_run_id: str,
    ) -> None:
        """`build` makes the operator, and returns its context."""
        self._build, self._on_thread, self._hooks, self._own_run_id = build, on_thread, hooks, own_run_id
        self._context: Any = None
        self._is_killed = False
        self._killing = threading.Lock()

    @property
    def _operator(self) -> BaseOperator:
        return self._context["task"]  # type: ignore[no-any-return]

    async def run(self) -> Any:
        try:
            outcome = await self._on_thread(self._begin)
            while isinstance(outcome, _WAITS):
                outcome = await self._go_on_after(outcome)
        except AirflowSkipException:
            return SKIPPED
        return outcome

    def kill(self) -> None:
        """Calls the operator's `on_kill`, at most once, and returns when that call has ended."""
        with self._killing:
            was_killed, self._is_killed = self._is_killed, True
            if self._context is not None and not was_killed:
                try:
                    self._operator.on_kill()
                except Exception as error:
                    log.warning("on_kill of %s raised %r.", type(self._operator).__name__, error)

    def _begin(self) -> Any:
        self._context = self._build()
        operator: Any = self._operator
        if getattr(operator, "trigger_run_id", "") is None:
            operator.trigger_run_id = self._own_run_id
        if isinstance(operator, BaseSensorOperator):
            # A thread cannot be stopped from outside, and this one would go on poking for a week.
            operator.poke = partial(self._unless_killed, operator.poke)  # type: ignore[method-assign]
        return self._call(self._first_execute)

    def _first_execute(self) -> Any:
        self._operator.pre_execute(self._context)
        return self._operator.execute(self._context)

    def _call(self, method: Callable[[], Any]) -> Any:
        """The operator's result as JSON, or else the request with which it has asked to wait."""
        current.set(self._context)
        allow_execute(operator := self._operator)
        try:
            with self._hooks.lent_to(operator):
                result = self._unless_killed(method)
                operator.post_execute(self._context, result)
        except _WAITS as wait:
            return wait.with_traceback(None)
        except DownstreamTasksSkipped:
            raise UnsupportedError("The operator chooses which tasks of its DAG run, and has none here.") from None
        except BaseException as error:
            if isinstance(error, Exception) and not isinstance(error, StopIteration):  # No future can hold that one.
                raise
            # No signal reaches this thread, so even a SystemExit is the operator's own, and must not end the task.
            raise BatchError(f"The operator raised {error!r}.") from error
        return provider_json(result)

    def _unless_killed(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._is_killed:
            raise AirflowFailException("The operator was stopped.")
        return method(*arguments, **keywords)

    async def _resume(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return await self._on_thread(partial(self._call, partial(method, *arguments, self._context)))

    async def _go_on_after(self, wait: _Wait) -> Any:
        if isinstance(wait, AirflowRescheduleException):
            await asyncio.sleep((wait.reschedule_date - datetime.now(UTC)).total_seconds())
            return await self._resume(self._operator.execute)
        if isinstance(wait, DagRunTriggerException):
            return await self._trigger_run(wait)
        return await self._after_trigger(wait)

    async def _trigger_run(self, request: DagRunTriggerException) -> str:
        await self._on_thread(partial(dag_runs.start_once, request, is_own_id=request.dag_run_id == self._own_run_id))
        while request.wait_for_completion and not await self._on_thread(partial(dag_runs.has_ended, request)):
            await asyncio.sleep(request.poke_interval)
        return request.dag_run_id

    async def _after_trigger(self, deferral: TaskDeferred) -> Any:
        patience = deferral.timeout.total_seconds() if isinstance(deferral.timeout, timedelta) else deferral.timeout
        event, cause = None, None
        try:
            async with asyncio.timeout(patience) as limit:
                event, cause = await self._first_event(deferral.trigger, limit)
        except Exception as error:
            cause = None if limit.expired() else error
        try:
            if event is None:
                reason = (
                    None if limit.expired() else repr(cause) if cause else "The trigger has ended without an event."
                )
                return await self._resume(fail_deferral, self._operator, reason)
            if (state := getattr(event, "task_instance_state", None)) is not None:
                return _ending(state, event.xcoms or {})
            keywords = {**(deferral.kwargs or {}), "event": event.payload}
            return await self._resume(self._operator.resume_execution, deferral.method_name, keywords)
        except Exception as error:
            error.__cause__ = error.__cause__ or cause
            raise

    async def _first_event(self, trigger: Any, limit: asyncio.Timeout) -> tuple[Any, Exception | None]:
        """The event, and the error that it reports, if any."""
        trigger.task_instance = self._context["ti"]
        events = trigger.run()
        try:
            event = await anext(events, None)
            # Triggers report an error as text, from within `except`. Only the error itself tells an outage.
            names = frame.f_locals if (frame := getattr(events, "ag_frame", None)) else {}
            return event, next((each for each in names.values() if isinstance(each, Exception)), None)
        except asyncio.CancelledError:
            if not limit.expired() and hasattr(trigger, "on_kill"):  # It has that method from Airflow 3.3 on.
                with suppress(Exception):
                    await asyncio.wait_for(trigger.on_kill(), KILL_SECONDS)
            raise
        finally:
            with suppress(Exception):  # As in a triggerer, these errors are not the task's.
                await events.aclose()
            with suppress(Exception):
                await trigger.cleanup()


def _ending(state: str, xcoms: dict[str, Any]) -> Any:
    """The result of an operator that its trigger has ended, without resuming it."""
    if state == "skipped":
        return SKIPPED
    if state != "success":
        raise AirflowException("The operator's trigger has reported a failure.")
    return provider_json(xcoms.get("return_value"))
