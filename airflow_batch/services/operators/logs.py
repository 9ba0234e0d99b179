"""Each record's own log. An operator writes half a dozen lines, which for every record would bury the task's log."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import structlog

from airflow_batch.services.operators.compat import redacted

log = logging.getLogger(__name__)

_LAST_LINES = 20
_LONGEST_LINE = 500
_MOST_WARNINGS = 20
_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "msg": logging.INFO, "warning": logging.WARNING}
_OWN_KEYS = ("event", "positional_args", "exc_info", "logger_name", "stacklevel")

_held: ContextVar["tuple[StageLog, deque[str]] | None"] = ContextVar("held", default=None)


class StageLog:
    """What one stage's operator or hook logs in this task.

    Outside a loop, each line goes to the task's log. In a loop, a failed record's last lines go with its error, as
    `held_log`. The task's log gets only the lines of the first record that does not fail, and the first few warnings.
    """

    def __init__(self, stage_id: str, *, in_loop: bool) -> None:
        self._stage_id, self._in_loop = stage_id, in_loop
        self._has_example = False
        self._warnings: set[str] = set()
        _intercept()

    @contextmanager
    def of_record(self) -> Iterator[None]:
        lines: deque[str] = deque(maxlen=_LAST_LINES)
        token = _held.set((self, lines))
        try:
            yield
        except BaseException as error:
            with suppress(AttributeError):  # The error is frozen.
                error.held_log = _text(lines)  # type: ignore[attr-defined]
            raise
        finally:
            _held.reset(token)
        if lines and not self._has_example:
            self._has_example = True
            log.info("Stage %r shows the log of only one record that did not fail:\n%s", self._stage_id, _text(lines))

    def take(self, lines: deque[str], level: int, message: str) -> None:
        if not self._in_loop:
            log.log(level, "%s", redacted(message))
            return
        lines.append(message)
        if level >= logging.WARNING and len(self._warnings) < _MOST_WARNINGS and message not in self._warnings:
            self._warnings.add(message)
            log.warning("Stage %r: %s", self._stage_id, redacted(message)[:_LONGEST_LINE])


def _text(lines: deque[str]) -> str:
    return "\n".join(redacted(message)[:_LONGEST_LINE] for message in list(lines))


def _intercept() -> None:
    """Airflow logs through structlog, and client libraries through `logging`. Other lines pass both untouched."""
    processors = structlog.get_config()["processors"]
    if _take_event not in processors:
        processors.insert(0, _take_event)  # In place, since the loggers that exist already hold this very list.
    for handler in logging.getLogger().handlers:
        handler.addFilter(_take_record)
    if not (ssh := logging.getLogger("paramiko.transport")).level:
        ssh.setLevel(logging.WARNING)  # It reports each login from a thread of its own, which is no record's.


def _take_event(logger: Any, method: str, event: dict[str, Any]) -> dict[str, Any]:
    if (held := _held.get()) is None:
        return event
    if (level := _LEVELS.get(method, logging.ERROR)) > logging.DEBUG:
        message = str(event.get("event"))
        if arguments := event.get("positional_args"):
            with suppress(TypeError, ValueError):
                message %= arguments[0] if len(arguments) == 1 and "%(" in message else arguments
        details = "".join(f" {key}={value}" for key, value in event.items() if key not in _OWN_KEYS)
        held[0].take(held[1], level, message + details)
    raise structlog.DropEvent


def _take_record(record: logging.LogRecord) -> bool:
    if (held := _held.get()) is None or record.name == __name__:
        return True
    with suppress(TypeError, ValueError):
        held[0].take(held[1], record.levelno, record.getMessage())
    return False
