"""One stage's calls: paced, timed, retried, and reported to its handler."""

from typing import Any

from airflow_batch.components.base import UNCHANGED, Call
from airflow_batch.engine.calls.executors import Executor
from airflow_batch.engine.calls.pacing import Pacer
from airflow_batch.errors import TASK_ERRORS
from airflow_batch.pipeline.model import Stage
from airflow_batch.retries import with_retries


class Caller:
    def __init__(self, stage: Stage, call: Call, pacer: Pacer, executor: Executor) -> None:
        self._call, self._pacer, self._executor = call, pacer, executor
        self._timeout = stage.spec.timeout or None
        self._on_success = getattr(call.handler, "on_success", None)
        self._on_failure = getattr(call.handler, "on_failure", None)
        self._retry = stage.retry
        self.reports_outcomes = bool(self._on_success or self._on_failure)
        self.adds_nothing = not (self._timeout or self._retry or self.reports_outcomes or stage.calls_per_second)
        """Whether a first attempt can be a plain call of the function, with `after_error` for its error."""

    async def __call__(self, argument: Any, value: Any) -> Any:
        """Calls the stage for the one record whose value is `value`."""
        try:
            result = await self.attempts(argument)
        except Exception as error:
            await self.failed(value, error)
            raise
        if self._on_success:
            await self.succeeded(value, None if result is UNCHANGED else result)
        return result

    async def after_error(self, error: Exception, argument: Any) -> Any:
        """Goes on after a plain call of the function has failed."""
        return await self.attempts(argument, first_error=error)

    async def attempts(self, argument: Any, first_error: Exception | None = None) -> Any:
        pending = [first_error] if first_error else []

        async def attempt() -> Any:
            try:
                if pending:
                    raise pending.pop()
                await self._pacer.turn(self._executor.sleep)
                return await self._executor.call(self._call.function, argument, timeout=self._timeout)
            except Exception as error:
                if isinstance(asked := getattr(error, "retry_after", None), int | float):
                    self._pacer.hold(asked)
                raise

        return await with_retries(attempt, self._retry, self._executor.sleep)

    async def succeeded(self, value: Any, result: Any) -> None:
        if self._on_success:
            await self._executor.call(self._on_success, value, result, timeout=self._timeout)

    async def failed(self, value: Any, error: Exception) -> None:
        if self._on_failure and not isinstance(error, TASK_ERRORS):
            try:
                await self._executor.call(self._on_failure, value, error, timeout=self._timeout)
            except Exception as further:
                error.add_note(f"on_failure then raised {type(further).__name__}: {further}")
