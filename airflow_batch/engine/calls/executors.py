"""Where calls wait: on threads, or on an event loop.

The record loop, retries and hooks are each written once, as coroutines. On threads these never suspend, since
every wait in them blocks, so a single `send` runs them to their end.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import partial
from inspect import iscoroutinefunction
from queue import SimpleQueue
from typing import Any, Protocol, TypeVar

from airflow_batch.retries import blocking_sleep, run_blocking
from airflow_batch.services.threads import DaemonThreads

_T = TypeVar("_T")


def is_async(function: Callable[..., Any]) -> bool:
    return iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)


def timed_out(timeout: float) -> TimeoutError:
    return TimeoutError(f"No answer within the stage's timeout of {timeout:g} s.")


class Semaphore(Protocol):
    """A semaphore on which workers without work sleep."""

    async def acquire(self) -> object: ...

    def release(self) -> None: ...


class Executor(ABC):
    def __init__(self) -> None:
        self._threads = DaemonThreads()

    @abstractmethod
    def drive(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        """Runs a coroutine from plain code."""

    @abstractmethod
    async def together(self, count: int, worker: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs `count` copies of `worker` at once, until all have ended or one has failed."""

    @abstractmethod
    def spawn(self, worker: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Starts one more worker, from within a running one. It must handle its own errors."""

    @abstractmethod
    async def call(self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None) -> Any:
        """Calls a function that may wait. A sync one that times out cannot be stopped, and is left behind."""

    @abstractmethod
    def sleep(self, seconds: float) -> Awaitable[None]: ...

    @abstractmethod
    def semaphore(self) -> Semaphore: ...

    def close(self) -> None:
        self._threads.close()


class ThreadExecutor(Executor):
    """For stages that are all sync. One worker needs no thread at all."""

    def drive(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        return run_blocking(coroutine)

    async def together(self, count: int, worker: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if count == 1:
            return await worker()
        running = [self._threads.submit(lambda: self.drive(worker())) for _ in range(count)]
        for ended in wait(running, return_when=FIRST_EXCEPTION).done:
            ended.result()
        return None

    def spawn(self, worker: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._threads.submit(lambda: self.drive(worker()))

    async def call(self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None) -> Any:
        if timeout is None:
            return function(*arguments)
        if not wait([running := self._threads.submit(partial(function, *arguments))], timeout).done:
            raise timed_out(timeout)
        return running.result()

    def sleep(self, seconds: float) -> Awaitable[None]:
        return blocking_sleep(seconds)

    def semaphore(self) -> Semaphore:
        return _BlockingSemaphore()


class _BlockingSemaphore:
    def __init__(self) -> None:
        self._permits: SimpleQueue[None] = SimpleQueue()

    async def acquire(self) -> None:
        self._permits.get()

    def release(self) -> None:
        self._permits.put(None)
