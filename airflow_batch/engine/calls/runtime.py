"""Binds the stages of one task to their components, and holds what their calls share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_batch.components.base import HOOKS, Call, Compute, Operation, StageContext
from airflow_batch.engine.calls import guards
from airflow_batch.engine.calls.caller import Caller
from airflow_batch.engine.calls.executors import Executor, ThreadExecutor, is_async
from airflow_batch.engine.calls.lifecycle import BoundCall, Lifecycle, hooks_named
from airflow_batch.engine.calls.lists import ListFactory
from airflow_batch.engine.calls.outages import CircuitBreaker, OutagePolicy
from airflow_batch.engine.calls.pacing import Pacer, Sharing
from airflow_batch.engine.observer import NO_STAND_INS, StandIns
from airflow_batch.engine.scope import Constants, Scope
from airflow_batch.engine.state.progress import Spending
from airflow_batch.expressions import literal, struct, variable
from airflow_batch.expressions.tree import path
from airflow_batch.pipeline.model import Stage

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class Runtime:
    """The bound stages of one task, with the executor, pacers and circuit breakers of their calls.

    All stages must be bound before `executor` or `lifecycle` is first used, since those depend on every call.
    """

    def __init__(
        self,
        folder: Path,
        lists: ListFactory | None = None,
        sharing: Sharing = Sharing(),  # noqa: B008
        event_loop: "AbstractEventLoop | None" = None,
        outages: OutagePolicy = OutagePolicy(),  # noqa: B008
        stand_ins: StandIns = NO_STAND_INS,
    ) -> None:
        self.stand_ins = stand_ins
        self.folder, self.lists = folder, lists or ListFactory()
        self.breakers: list[CircuitBreaker] = []
        self._outages = outages
        self._sharing, self._event_loop = sharing, event_loop
        self._calls: list[BoundCall] = []
        self._pacers: dict[str, Pacer] = {}

    def bind(self, stage: Stage, scope: Scope, **further: Any) -> Operation:
        """Sets up a stage's component. `further` are fields of its `StageContext`."""
        bind = self.stand_ins.of(stage).bind or stage.component.bind
        if isinstance(operation := bind(self.context(stage, scope, **further)), Call):
            self._calls.append((stage, operation))
        return operation

    def bind_single(self, stage: Stage, scope: Scope, **further: Any) -> Call:
        """Sets up a stage that is in no loop, as a call whose argument is bound."""
        if isinstance(operation := self.bind(stage, scope, **further), Compute):
            tree = operation.tree

            def compute(attempt: dict[str, Any]) -> Any:
                return self.lists.evaluated(scope.with_roots(attempt=literal(attempt)).evaluate(tree))

            operation = Call(compute, path("attempt"))
        call = self.guarded(stage, operation, scope)
        assert isinstance(call, Call)
        return call

    def guarded(self, stage: Stage, operation: Operation, scope: Scope) -> Operation:
        """The operation with its roots supplied, and with the stage's `expect` and `cost`."""
        checked = stage if self.stand_ins.of(stage).is_checked else replace(stage, guards=None)
        return guards.bound(checked, operation, scope, self.lists.evaluated)

    def context(self, stage: Stage, scope: Scope, **further: Any) -> StageContext:
        fields = self.stand_ins.of(stage).fields
        trees, members = {**stage.trees, **fields}, stage.argument.members
        # A field that the component fills in itself stays in the argument as it is written.
        members |= {key: tree for key, tree in fields.items() if members.get(key) is stage.trees.get(key)}
        return StageContext(
            stage_id=stage.id,
            folder=stage.folder or self.folder,
            placement=stage.placement,
            config=stage.spec.config,
            trees=trees,
            argument=struct(members) if fields else stage.argument,
            new_list=self.lists.new_list,
            pace=partial(self.pace, stage),
            expects=bool(stage.spec.expect),
            check=guards.check_part,
            charge=guards.charge,
            constants=Constants(trees, scope.with_roots(attempt=variable("attempt"))),
            timeout=stage.spec.timeout,
            traits=stage.traits,
            **further,
        )

    def caller(self, stage: Stage, call: Call) -> Caller:
        breaker = None
        if self._outages.timeout and stage.traits.waits:
            self.breakers.append(breaker := CircuitBreaker(stage, self._outages, self.executor.sleep))
        retry = stage.retry
        if retry and not self.stand_ins.of(stage).is_paced:
            retry = replace(retry, delay=0, max_delay=0)
        return Caller(stage, call, retry, self._pacer(stage), self.executor, breaker)

    async def pace(self, stage: Stage, is_new: bool = True) -> None:
        await self._pacer(stage).turn(is_new)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Brackets the task's calls with the handlers' hooks, and then gives back its parts of rates and budgets."""
        try:
            with self.lifecycle.opened():
                yield
        finally:
            for pacer in list(self._pacers.values()):
                pacer.close()

    @property
    def spending(self) -> dict[str, Spending]:
        """What each stage that has a budget has spent, by its id."""
        return {stage_id: pacer.budget.spending for stage_id, pacer in list(self._pacers.items()) if pacer.budget}

    @property
    def refusal(self) -> str | None:
        """Why a budget has stopped the task's loop, if one has."""
        return next(filter(None, (pacer.budget.refusal for pacer in self._pacers.values() if pacer.budget)), None)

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
        """Whether a value may be a stored list, either already or as the result of a later call."""
        return self.lists.has_long_lists or bool(self._calls)

    def _pacer(self, stage: Stage) -> Pacer:
        if stage.id not in self._pacers:
            rate = self._sharing.rate(stage) if self.stand_ins.of(stage).is_paced else None
            pacer = Pacer(rate, self._sharing.budget(stage), self.executor)
            self._pacers.setdefault(stage.id, pacer)
        return self._pacers[stage.id]
