"""The executor for loops with an async stage. It has a module of its own, since importing asyncio takes a while."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from airflow_batch.engine.calls.executors import Executor, Semaphore, is_async, timed_out

_T = TypeVar("_T")


class AsyncExecutor(Executor):
    """The loop has a thread of its own, or is the caller's. On the main thread it would swallow what signals raise."""

    def __init__(self, borrowed: asyncio.AbstractEventLoop | None = None) -> None:
        super().__init__()
        self._spawned: set[asyncio.Task[None]] = set()
        self._owned = borrowed is None
        self._loop = borrowed or asyncio.new_event_loop()
        if self._owned:
            threading.Thread(target=self._serve, daemon=True).start()

    def drive(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        running = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return running.result()
        finally:
            running.cancel()

    async def together(self, count: int, worker: Callable[[], Coroutine[Any, Any, None]]) -> None:
        running = [asyncio.create_task(worker()) for _ in range(count)]
        try:
            await asyncio.gather(*running)
        finally:
            for task in running:
                task.cancel()

    def spawn(self, worker: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._spawned.add(task := asyncio.create_task(worker()))  # The event loop holds its tasks only weakly.
        task.add_done_callback(self._spawned.discard)

    async def call(self, function: Callable[..., Any], *arguments: Any, timeout: float | None = None) -> Any:
        if is_async(function):
            answer = function(*arguments)
        else:
            answer = asyncio.wrap_future(self._threads.submit(partial(_call_for_future, function, arguments)))
        if timeout is None:
            return await answer
        try:
            async with asyncio.timeout(timeout) as limit:
                return await answer
        except TimeoutError:
            if limit.expired():
                raise timed_out(timeout) from None
            raise

    def sleep(self, seconds: float) -> Awaitable[None]:
        return asyncio.sleep(seconds)

    def semaphore(self) -> Semaphore:
        return asyncio.Semaphore(0)

    def close(self) -> None:
        super().close()
        if self._owned:
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()


def _call_for_future(function: Callable[..., _T], arguments: tuple[Any, ...]) -> _T:
    try:
        return function(*arguments)
    except StopIteration as error:  # An asyncio future refuses this one, and would never be done.
        raise RuntimeError("The call raised StopIteration") from error
