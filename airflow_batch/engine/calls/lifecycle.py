"""The lifecycle hooks of the handlers in one task."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from airflow_batch.components.base import Call
from airflow_batch.engine.calls.executors import Executor, ThreadExecutor
from airflow_batch.pipeline.model import Stage

log = logging.getLogger(__name__)

_A_YEAR = 365 * 86400

BoundCall = tuple[Stage, Call]


def hooks_named(name: str, calls: Iterable[BoundCall]) -> Iterator[tuple[Stage, Callable[..., Any]]]:
    return ((stage, hook) for stage, call in calls if (hook := getattr(call.handler, name, None)))


class Lifecycle:
    def __init__(self, calls: list[BoundCall], executor: Executor) -> None:
        self._calls, self._executor = calls, executor
        self.pauses = any(hooks_named("on_batch_pause", calls))
        """Whether a handler may hold work back until a batch ends, which a checkpoint must not count as done."""
        self.buffers_to_the_end = any(
            hasattr(call.handler, "on_batch_end") and not hasattr(call.handler, "on_batch_pause") for _, call in calls
        )
        """Whether a handler may hold work back and is told of no pause, so that only its end makes a checkpoint."""
        self.is_tied_to_thread = isinstance(executor, ThreadExecutor) and any(hooks_named("prepare", calls))
        """Whether a handler may have opened something, such as a SQLite file, that only its own thread can use."""

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Brackets the task's records with the handlers' `prepare` and `clean`, and then closes the executor."""
        prepared: list[BoundCall] = []
        try:
            for call in self._calls:
                prepared.append(call)
                self._run_hooks("prepare", [call])
            yield
        finally:
            for call in reversed(prepared):
                try:
                    self._run_hooks("clean", [call])
                except Exception as error:  # The work is done, or another error matters more.
                    log.warning("Stage %r: clean raised %s: %s", call[0].id, type(error).__name__, error)
            self._executor.close()

    def end_batch(self, *, last: bool) -> None:
        self._run_hooks("on_batch_end" if last else "on_batch_pause", reversed(self._calls))

    def _run_hooks(self, name: str, calls: Iterable[BoundCall]) -> None:
        for stage, hook in hooks_named(name, calls):
            # Under a timeout, calls run on a thread apart, and what `prepare` opens may be tied to its thread.
            on_call_thread = _A_YEAR if stage.spec.timeout else None
            try:
                self._executor.drive(self._executor.call(hook, timeout=on_call_thread))
            except Exception as error:
                error.add_note(f"In {name} of stage {stage.id!r}.")
                raise
