"""Errors as text, for failures and logs."""

import logging
import re
import reprlib
import traceback
from pathlib import Path

import airflow_batch
from airflow_batch.errors import BatchError
from airflow_batch.services.masking import masked
from airflow_batch.values import MAX_NESTING, preview

log = logging.getLogger(__name__)

_LONGEST_MESSAGE = 2000
_MOST_LOGGED = 20
_PARTICULARS = re.compile(r"""\d+|"[^"]*"|'[^']*'""")
_PACKAGE = str(Path(airflow_batch.__file__).parent)
_CALL_USERS_CODE = (
    "builtin/python.py",
    "components/handlers.py",
    "components/base.py",
    "services/operators/execution.py",
    "calls/executors.py",
    "calls/async_executor.py",
    "calls/runtime.py",
    "<airflow-batch>",
)
"""What follows one of these in a traceback is a handler, or another package's component."""


def describe(error: BaseException) -> str:
    message = masked(" ".join(filter(None, [str(error) or type(error).__name__, *getattr(error, "__notes__", ())])))
    if len(message) > _LONGEST_MESSAGE:
        message = f"{message[:_LONGEST_MESSAGE]}..."
    return message.encode(errors="backslashreplace").decode()


def failure_of(stage_id: str, error: Exception) -> dict[str, str]:
    """One entry of a record's errors. It has a `log` if an operator or a hook wrote lines before it failed."""
    failure = {"stage": stage_id, "type": type(error).__name__, "message": describe(error)}
    return failure | {"log": lines} if (lines := _log_of(error)) else failure


def _log_of(error: BaseException) -> str:
    """A timeout is raised while the call's own cancellation is handled, which has the lines."""
    link: BaseException | None = error
    while link is not None and not hasattr(link, "held_log"):
        link = link.__context__
    return masked(getattr(link, "held_log", "")).encode(errors="backslashreplace").decode()


def shown(item: object) -> str:
    """The start of an item's JSON. `BatchProcessor` also takes items that have none."""
    try:
        return masked(preview(item))
    except (TypeError, ValueError, RecursionError):
        return reprlib.repr(item)


def explain(error: BaseException) -> str:
    """The error, and for one that the user's code raised, that part of the traceback."""
    if isinstance(error, BatchError):
        return masked(" ".join([str(error), *getattr(error, "__notes__", ())]))
    called = _users_frames(error)
    if isinstance(error, RecursionError) and not called:
        return f"A value is nested far more than the {MAX_NESTING} levels that are allowed."
    return f"{type(error).__name__}: {describe(error)}\n{''.join(traceback.format_list(called))}".rstrip()


def location_of(error: BaseException) -> str | None:
    """The file and line of the user's code where the error came from, which is not within a library that it called."""
    if isinstance(error, BatchError) or not (frames := _users_frames(error)):
        return None
    folder = str(Path(frames[0].filename).parent)
    frame = next(
        each
        for each in reversed(frames)
        if each.filename.startswith(folder) and (each is frames[0] or "site-packages" not in each.filename)
    )
    return f"{Path(frame.filename).name}, line {frame.lineno}"


def _users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = traceback.StackSummary.extract(traceback.walk_tb(error.__traceback__), lookup_lines=False)
    ours = [number for number, frame in enumerate(frames) if frame.filename.startswith((_PACKAGE, "<airflow-batch>"))]
    called = frames[ours[-1] + 1 :] if ours and frames[ours[-1]].filename.endswith(_CALL_USERS_CODE) else []
    return [frame for frame in called if "importlib" not in frame.filename]


class ErrorLog:
    """Logs each distinct error once, so that a million failures make a short log."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, type, str]] = set()

    def add(self, stage_id: str, error: Exception, index: int, item: object, noun: str = "Record") -> None:
        if len(self._seen) < _MOST_LOGGED:
            kind = (stage_id, type(error), _PARTICULARS.sub("", str(error)[:200]))
            if kind not in self._seen:
                self._seen.add(kind)
                text = "\nIts log:\n".join(filter(None, (explain(error), _log_of(error))))
                log.warning("%s %d (%s) failed in %r: %s", noun, index, shown(item), stage_id, text)
