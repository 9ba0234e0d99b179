"""The threads on which users' code waits."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

_T = TypeVar("_T")
_Job = tuple[Callable[[], Any], Future[Any]]


class DaemonThreads:
    """A pool that differs from the standard one in two ways that handlers need.

    A call that hangs does not keep the process alive, and calls made one after another share one thread.
    """

    def __init__(self) -> None:
        self._idle: list[SimpleQueue[_Job | None]] = []
        self._closed = False

    def submit(self, function: Callable[[], _T]) -> Future[_T]:
        try:
            jobs = self._idle.pop()
        except IndexError:
            jobs = SimpleQueue()
            threading.Thread(target=self._serve, args=(jobs,), daemon=True).start()
        future: Future[_T] = Future()
        future.set_running_or_notify_cancel()
        jobs.put((function, future))
        return future

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop().put(None)

    def _serve(self, jobs: "SimpleQueue[_Job | None]") -> None:
        while job := jobs.get():
            function, future = job
            try:
                report = partial(future.set_result, function())
            except BaseException as error:
                report = partial(future.set_exception, error)
            self._idle.append(jobs)
            report()
            if self._closed:  # A call that timed out has ended after the pool was closed.
                self.close()
