"""One stage's calls: paced, timed, checked, retried, and reported to its handler."""

from collections.abc import Awaitable
from typing import Any

from airflow_batch.components.base import FILTERED_OUT, UNCHANGED, Call
from airflow_batch.engine.calls.executors import Executor
from airflow_batch.engine.calls.guards import FIRST_ATTEMPT, Attempt, GuardedCall, current_attempt
from airflow_batch.engine.calls.outages import CircuitBreaker, RecordAbandoned, WaitingLoop
from airflow_batch.engine.calls.pacing import Pacer
from airflow_batch.engine.messages import describe
from airflow_batch.errors import TASK_ERRORS, OutageError
from airflow_batch.pipeline.model import Stage
from airflow_batch.retries import RetryPolicy, with_retries


class Caller:
    """Makes the calls of one stage in one task."""

    def __init__(
        self,
        stage: Stage,
        call: Call,
        retry: RetryPolicy | None,
        pacer: Pacer,
        executor: Executor,
        breaker: CircuitBreaker | None,
    ) -> None:
        self.breaker = breaker
        self._call, self._pacer, self._executor = call, pacer, executor
        self._timeout = stage.spec.timeout or None
        self._on_success = getattr(call.handler, "on_success", None)
        self._on_failure = getattr(call.handler, "on_failure", None)
        self._retry = retry
        self.reports_outcomes = bool(self._on_success or self._on_failure)
        self._is_guarded = isinstance(call, GuardedCall)
        has_guards = self._is_guarded or pacer.has_limits
        self.adds_nothing = not (self._timeout or self._retry or self.reports_outcomes or has_guards)
        """Whether a first attempt can be a plain call of the function, whose error then goes to `attempts`."""

    async def __call__(self, argument: Any, value: Any, loop: WaitingLoop | None = None) -> Any:
        """Calls the stage for the one record whose value is `value`."""
        try:
            result = await self.attempts(argument, loop)
        except Exception as error:
            await self.failed(value, error)
            raise
        if self._on_success and result is not FILTERED_OUT:
            await self.succeeded(value, None if result is UNCHANGED else result)
        return result

    async def once(self, argument: Any) -> Any:
        """Calls a stage that is in no loop. Its hooks are given its argument in the place of a record."""
        return await self(argument, argument["first"] if self._is_guarded else argument)

    async def attempts(
        self,
        argument: Any,
        loop: WaitingLoop | None,
        first_error: Exception | None = None,
        records: list[Any] | None = None,
    ) -> Any:
        """The call with its retries, and with a pause if the service is down. `records` are those of a bulk group."""
        pending = [first_error] if first_error else []
        facts: dict[str, Any] = FIRST_ATTEMPT

        async def attempt() -> Any:
            nonlocal facts
            try:
                if pending:
                    raise pending.pop()
                if self._is_guarded:
                    return await self._guarded(Attempt(self._call, argument, facts, records, self._pacer.budget))
                await self._pacer.turn()
                return await self._executor.call(self._call.function, argument, timeout=self._timeout)
            except Exception as error:
                if isinstance(asked := getattr(error, "retry_after", None), int | float):
                    self._pacer.hold(asked)
                if self._is_guarded:
                    facts = {"number": facts["number"] + 1, "error": describe(error)}
                raise

        def call(retries: bool) -> Awaitable[Any]:
            return with_retries(attempt, self._retry, self._executor.sleep) if retries else attempt()

        if self.breaker is None or loop is None:
            return await call(True)
        return await self.breaker.guard(call, loop, len(records) if records else 1, has_begun=bool(pending))

    async def _guarded(self, attempt: Attempt) -> Any:
        await self._pacer.turn()
        token, is_over = current_attempt.set(attempt), False
        if budget := self._pacer.budget:
            budget.add_in_flight(1)
        try:
            result = await self._executor.call(self._call.function, attempt.argument, timeout=self._timeout)
            is_over = True
            attempt.check_result(result)
            return result
        except (Exception, RecordAbandoned):
            is_over = True
            raise
        finally:
            current_attempt.reset(token)
            if budget and is_over:  # One that a signal has cut off may yet be billed.
                budget.add_in_flight(-1)

    async def succeeded(self, value: Any, result: Any) -> None:
        if self._on_success:
            await self._executor.call(self._on_success, value, result, timeout=self._timeout)

    async def failed(self, value: Any, error: Exception) -> None:
        if self._on_failure and not isinstance(error, (OutageError, *TASK_ERRORS)):
            try:
                await self._executor.call(self._on_failure, value, error, timeout=self._timeout)
            except Exception as further:
                error.add_note(f"on_failure then raised {type(further).__name__}: {further}")
