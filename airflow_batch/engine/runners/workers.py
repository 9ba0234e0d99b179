"""The local runner's processes: one for each range that is running, as under Airflow's LocalExecutor."""

import logging
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import TYPE_CHECKING, Any

from airflow_batch.errors import Interrupted, StoreError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from multiprocessing.process import BaseProcess

log = logging.getLogger(__name__)

_TRIES = 3


def run_on_workers(
    run_one: Callable[[int], object], count: int, at_once: int, watching: Callable[[], AbstractContextManager[object]]
) -> None:
    """Calls `run_one` with each number up to `count`. One whose process dies is tried again; an error ends them all."""
    if at_once <= 1 or not hasattr(os, "fork"):
        with watching():
            for number in range(count):
                run_one(number)
        return

    from multiprocessing.connection import wait

    waiting, tries = deque(range(count)), Counter[int]()
    workers: dict[Any, _Worker] = {}
    errors: list[BaseException] = []

    def assign(worker: "_Worker | None") -> None:
        if waiting and not errors:
            worker = worker or _Worker(run_one, list(workers))
            worker.run(waiting.popleft())
            workers[worker.pipe] = worker
        elif worker:
            worker.close()

    with ExitStack() as stack:
        stack.callback(_stop, workers)
        for _ in range(at_once):
            assign(None)
        stack.enter_context(watching())  # Only now, as it may start a thread, and threads and forks do not mix.
        while workers:
            for pipe in wait(list(workers)):
                worker = workers.pop(pipe)
                try:
                    errors += filter(None, [worker.pipe.recv()])
                except (EOFError, ConnectionError):
                    worker.close()
                    tries[worker.number] += 1
                    if tries[worker.number] == _TRIES:
                        errors.append(StoreError(f"The process of range {worker.number} died {_TRIES} times."))
                    log.warning("The process of range %d died.", worker.number)
                    waiting.appendleft(worker.number)
                    assign(None)
                else:
                    assign(worker)
    if errors:
        raise errors[0]


def _stop(workers: dict[Any, "_Worker"]) -> None:
    for worker in workers.values():
        worker.process.terminate()  # It commits what it has done.
    for worker in workers.values():
        worker.close()


class _Worker:
    """Forked, so that it starts at once and has the run, its pipeline and all imports without being told."""

    def __init__(self, run_one: Callable[[int], object], other_pipes: list["Connection"]) -> None:
        import multiprocessing

        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process: BaseProcess = context.Process(target=_serve, args=(run_one, theirs, [*other_pipes, self.pipe]))
        self.process.start()
        theirs.close()
        self.number = 0

    def run(self, number: int) -> None:
        self.number = number
        with suppress(ConnectionError):  # It has died, as waiting for its answer will show.
            self.pipe.send(number)

    def close(self) -> None:
        self.pipe.close()
        self.process.join()


def _serve(run_one: Callable[[int], object], pipe: "Connection", parents_pipes: list["Connection"]) -> None:
    for inherited in parents_pipes:
        inherited.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches all processes; the parent passes it on, once.
    signal.signal(signal.SIGTERM, Interrupted.raise_on_signal)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        while True:
            number = pipe.recv()
            try:
                run_one(number)
            except Exception as error:
                pipe.send(error)
            else:
                pipe.send(None)
    except (EOFError, ConnectionError, Interrupted):
        return


def _end_with_parent() -> None:
    """Were the runner killed, its workers would otherwise go on unseen, beside those of the resumed run."""
    import multiprocessing

    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
