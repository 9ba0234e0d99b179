"""Binds the stages of one task to their components, and holds what their calls share."""

from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_batch.components.base import HOOKS, Call, Operation, StageContext
from airflow_batch.engine.calls.caller import Caller
from airflow_batch.engine.calls.executors import Executor, ThreadExecutor, is_async
from airflow_batch.engine.calls.lifecycle import BoundCall, Lifecycle, hooks_named
from airflow_batch.engine.calls.lists import ListFactory
from airflow_batch.engine.calls.outages import CircuitBreaker, OutagePolicy
from airflow_batch.engine.calls.pacing import Pacer, Share
from airflow_batch.engine.scope import Constants, Scope
from airflow_batch.pipeline.model import Stage

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class Runtime:
    """All stages must be bound before `executor` or `lifecycle` is first used, since those depend on every call."""

    def __init__(
        self,
        folder: Path,
        lists: ListFactory | None = None,
        share: Share = Share(),  # noqa: B008
        event_loop: "AbstractEventLoop | None" = None,
        outages: OutagePolicy = OutagePolicy(),  # noqa: B008
    ) -> None:
        self.folder, self.lists = folder, lists or ListFactory()
        self.breakers: list[CircuitBreaker] = []
        self._outages = outages
        self._share, self._event_loop = share, event_loop
        self._calls: list[BoundCall] = []
        self._pacers: dict[str, Pacer] = {}

    def bind(self, stage: Stage, scope: Scope, **further: Any) -> Operation:
        """Sets up a stage's component. `further` are fields of its `StageContext`."""
        if isinstance(operation := stage.component.bind(self.context(stage, scope, **further)), Call):
            self._calls.append((stage, operation))
        return operation

    def context(self, stage: Stage, scope: Scope, **further: Any) -> StageContext:
        return StageContext(
            stage_id=stage.id,
            folder=stage.folder or self.folder,
            placement=stage.placement,
            config=stage.spec.config,
            trees=stage.trees,
            argument=stage.argument,
            new_list=self.lists.new_list,
            pace=partial(self.pace, stage),
            constants=Constants(stage.trees, scope),
            timeout=stage.spec.timeout,
            traits=stage.traits,
            **further,
        )

    def caller(self, stage: Stage, call: Call) -> Caller:
        breaker = None
        if self._outages.timeout and stage.traits.waits:
            self.breakers.append(breaker := CircuitBreaker(stage, self._outages, self.executor.sleep))
        return Caller(stage, call, self._pacer(stage), self.executor, breaker)

    async def pace(self, stage: Stage) -> None:
        await self._pacer(stage).turn(self.executor.sleep)

    @cached_property
    def executor(self) -> Executor:
        functions = [call.function for _, call in self._calls]
        functions += [function for name in HOOKS for _, function in hooks_named(name, self._calls)]
        if not any(map(is_async, functions)):
            return ThreadExecutor()
        from airflow_batch.engine.calls.async_executor import AsyncExecutor

        return AsyncExecutor(self._event_loop)

    @cached_property
    def lifecycle(self) -> Lifecycle:
        return Lifecycle(self._calls, self.executor)

    @property
    def may_have_long_lists(self) -> bool:
        """Only a call can bring one in later."""
        return self.lists.has_long_lists or bool(self._calls)

    def _pacer(self, stage: Stage) -> Pacer:
        if stage.id not in self._pacers:
            self._pacers.setdefault(stage.id, Pacer(stage.calls_per_second, self._share))
        return self._pacers[stage.id]
