"""Child processes, for ranges that run side by side and for code that may kill its process."""

import logging
import os
import pickle
import signal
import sys
import threading
import traceback
from collections import Counter, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from airflow_batch.errors import BatchError, Interrupted, StoreError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_TRIES = 3
_REQUEST, _RESULT, _ERROR = range(3)

_to_parent: "Connection | None" = None
_asking = threading.Lock()


class CrashError(BatchError):
    """A process died: of a signal, of `os._exit`, or for lack of memory."""


def call_in_parent(function: Callable[..., _T], *arguments: Any) -> _T:
    """Makes a call on the main thread of the first process, as Airflow's SDK requires. All must be picklable."""
    if _to_parent is None:
        return function(*arguments)
    with _asking:
        _to_parent.send((_REQUEST, (function, arguments)))
        return _unpacked(*_to_parent.recv())  # type: ignore[no-any-return]


def call_in_child(function: Callable[[], _T]) -> _T:
    """The function's result or error, from a forked process. Raises `CrashError` if that process dies."""
    worker = _Worker(lambda number: function(), [])
    try:
        worker.run(0)
        while (answer := worker.receive()) is None:
            pass
    except BaseException:
        worker.stop()
        raise
    worker.close()
    return _unpacked(*answer)  # type: ignore[no-any-return]


def run_on_workers(
    run_one: Callable[[int], object],
    count: int,
    at_once: int,
    watching: Callable[[], AbstractContextManager[object]],
    *,
    isolated: bool = False,
) -> None:
    """Calls `run_one` with each number up to `count`. One whose process dies is tried again; an error ends them all.

    With one at a time, the calls are made in this process, unless they must be `isolated`.
    """
    if (at_once <= 1 and not isolated) or not hasattr(os, "fork"):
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
            worker = worker or _Worker(run_one, list(workers.values()))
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
                try:
                    if (answer := (worker := workers[pipe]).receive()) is None:
                        continue
                except CrashError as crash:
                    del workers[pipe]
                    tries[worker.number] += 1
                    if tries[worker.number] == _TRIES:
                        errors.append(StoreError(f"The process of range {worker.number} died {_TRIES} times."))
                    log.warning("The worker of range %d died. %s", worker.number, crash)
                    waiting.appendleft(worker.number)
                    assign(None)
                    continue
                try:
                    _unpacked(*answer)
                except Exception as error:
                    errors.append(error)
                assign(workers.pop(pipe))
    if errors:
        raise errors[0]


def _stop(workers: dict[Any, "_Worker"]) -> None:
    for worker in workers.values():
        worker.terminate()
    for worker in workers.values():
        worker.close()


class _Worker:
    """A forked process, which starts at once and has the run, its pipeline and all imports without being told.

    `multiprocessing.Process` will not do, since a Celery worker's processes may not have children of that kind.
    """

    def __init__(self, run_one: Callable[[int], object], others: list["_Worker"]) -> None:
        from multiprocessing.connection import Pipe

        self.pipe, theirs = Pipe()
        alive, self._alive = os.pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        self._pid: int | None = os.fork()
        if self._pid == 0:
            for worker in (*others, self):
                worker.pipe.close()
                os.close(worker._alive)
            _serve(run_one, theirs, alive)
        theirs.close()
        os.close(alive)
        self.number = 0

    def run(self, number: int) -> None:
        self.number = number
        with suppress(ConnectionError):  # It has died, as waiting for its answer will show.
            self.pipe.send(number)

    def receive(self) -> tuple[int, Any] | None:
        """The answer to `run`, or None if the worker only had a call for this process to make."""
        try:
            kind, content = self.pipe.recv()
            if kind == _REQUEST:
                self.pipe.send(_packed(lambda: call_in_parent(content[0], *content[1])))
                return None
        except (EOFError, ConnectionError):
            raise CrashError(_cause_of_death(self.close())) from None
        if kind == _ERROR and isinstance(content[0], MemoryError):
            self.close()
            raise CrashError("The process ran out of memory.")
        return kind, content

    def terminate(self) -> None:
        """Tells it to commit what it has done, and to end."""
        if self._pid:
            os.kill(self._pid, signal.SIGTERM)

    def stop(self) -> None:
        self.terminate()
        self.close()

    def close(self) -> int:
        """Waits for its end, and returns its exit status."""
        if (pid := self._pid) is None:
            return 0
        self.pipe.close()
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        self._pid = None
        os.close(self._alive)
        return status


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"The process exited with status {status}."
    name = signal.Signals(-status).name if -status in signal.valid_signals() else f"signal {-status}"
    return f"The process was killed by {name}" + (", perhaps for lack of memory." if name == "SIGKILL" else ".")


def _packed(function: Callable[[], object]) -> tuple[int, Any]:
    try:
        return _RESULT, function()
    except Exception as error:
        # Pickling drops an error's cause, by which a task decides whether a retry may help.
        cause = error.__cause__ and (BatchError if isinstance(error.__cause__, BatchError) else RuntimeError)(
            str(error.__cause__)
        )
        try:
            return _ERROR, (pickle.loads(pickle.dumps(error)), cause)
        except Exception:
            return _ERROR, (RuntimeError("".join(traceback.format_exception(error))), cause)


def _unpacked(kind: int, content: Any) -> Any:
    if kind == _ERROR:
        raise content[0] from content[1]
    return content


def _serve(run_one: Callable[[int], object], pipe: "Connection", parent_alive: int) -> NoReturn:
    global _to_parent, _asking
    _to_parent, _asking, status = pipe, threading.Lock(), 0
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches all processes; the parent passes it on, once.
        signal.signal(signal.SIGTERM, Interrupted.raise_on_signal)
        threading.Thread(target=_end_with_parent, args=(parent_alive,), daemon=True).start()
        while True:
            number = pipe.recv()
            pipe.send(_packed(lambda: run_one(number)))  # noqa: B023
    except (EOFError, ConnectionError, Interrupted):
        pass
    except BaseException:
        traceback.print_exc()
        status = 1
    finally:
        with suppress(BaseException):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _end_with_parent(parent_alive: int) -> None:
    """Were the parent killed, its workers would otherwise go on unseen, beside those of the resumed run."""
    os.read(parent_alive, 1)
    os.kill(os.getpid(), signal.SIGTERM)
