"""One `operator` stage in one task: what its records share, and how they are stopped."""

import asyncio
import re
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import ExitStack, nullcontext
from contextvars import copy_context
from functools import partial
from typing import Any

from airflow.sdk import DAG, BaseOperator

from airflow_batch.services.operators.arguments import keywords_for, parameters_of
from airflow_batch.services.operators.checks import needs_airflow
from airflow_batch.services.operators.compat import build_beside, set_current_context
from airflow_batch.services.operators.context import CurrentContext, RecordContext, run_context, task_context
from airflow_batch.services.operators.dag_runs import run_id_for
from airflow_batch.services.operators.errors import UnsupportedError, classified
from airflow_batch.services.operators.execution import KILL_SECONDS, Execution
from airflow_batch.services.operators.hooks import AwsHooks, Connections
from airflow_batch.services.operators.logs import StageLog
from airflow_batch.services.threads import DaemonThreads

_THREADS_OF_WAITERS = 32
"""Thousands of records may wait at once, but each thread on which they begin or resume would make its own client."""


class OperatorStage:
    """Runs one stage's operator for each record. `prepare` and `clean` are its lifecycle hooks."""

    def __init__(self, kind: type[BaseOperator], stage_id: str, *, in_loop: bool) -> None:
        self._kind, self._name = kind, re.sub(r"[^A-Za-z0-9_-]", "_", stage_id)[:100]
        self._real = task_context()
        self._real_ti = self._real.get("ti")
        if self._real_ti is None and needs_airflow(kind):
            raise UnsupportedError(f"{kind.__name__} needs Airflow, and cannot run on the command line.")
        self._dag: DAG = self._real["dag"] if self._real else DAG("airflow_batch")
        # A DAG often names its connections in its defaults. The others are for tasks.
        defaults = self._dag.default_args
        self._defaults = {name: value for name, value in defaults.items() if name in parameters_of(kind)}
        self._shared: dict[str, Any] | None = None
        self._log, self._connections, self._hooks = StageLog(stage_id, in_loop=in_loop), Connections(), AwsHooks()
        self._threads, self._few_threads = DaemonThreads(), asyncio.Semaphore(_THREADS_OF_WAITERS)
        self._running: set[Execution] = set()
        self._exits = ExitStack()

    def prepare(self) -> None:
        self._exits.enter_context(set_current_context(CurrentContext(self._real)))  # type: ignore[arg-type]

    def clean(self) -> None:
        """Stops the operators that are still running, which some are if the task was told to stop."""
        wait([self._threads.submit(each.kill) for each in list(self._running)], KILL_SECONDS)
        self._threads.close()
        self._exits.close()

    async def run(self, args: Mapping[str, Any], key: str, run: Mapping[str, Any]) -> Any:
        """The output of the operator with these `args`, or `SKIPPED`. The `key` is the same when it runs again."""
        if self._shared is None:
            self._shared = run_context(self._real, self._dag, run)
        on_thread = partial(self._on_thread, is_brief=bool(args.get("deferrable") or args.get("mode") == "reschedule"))
        build = partial(self._build, args, key, self._shared)
        self._running.add(execution := Execution(build, on_thread, self._hooks, run_id_for(self._name, key)))
        try:
            with self._log.of_record(), self._connections.in_use():
                try:
                    return await execution.run()
                except Exception as error:
                    raise classified(error)  # noqa: B904
                except asyncio.CancelledError:  # By the stage's timeout, or by a signal. A retry must not overlap it.
                    await asyncio.wait([asyncio.ensure_future(self._on_thread(execution.kill))], timeout=KILL_SECONDS)
                    raise
        finally:
            self._running.discard(execution)

    def _build(self, args: Mapping[str, Any], key: str, shared: Mapping[str, Any]) -> RecordContext:
        keywords = keywords_for(self._kind, {**self._defaults, **args})
        keywords["task_id"] = f"{keywords.get('task_id', self._name)}-{key[:16]}"
        return RecordContext(shared, build_beside(self._dag, self._kind, keywords), key, self._real_ti)

    async def _on_thread(self, function: Callable[[], Any], *, is_brief: bool = False) -> Any:
        async with self._few_threads if is_brief else nullcontext():
            return await asyncio.wrap_future(self._threads.submit(partial(copy_context().run, function)))
