"""The secret inputs and Variables that this process has read, which it keeps out of its messages and logs."""

import json
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from airflow_batch.services.secrets import MASK, Secrets

_SHORTEST_START = 4
_ELLIPSIS = "..."


class _Concealed:
    def __init__(self) -> None:
        self.texts: list[str] = []
        self.secrets = Secrets()
        self.spellings: list[str] = []
        """Each secret as it is, and as JSON and Python quote it, longest first."""


_concealed = _Concealed()


def conceal(value: Any) -> None:
    """From now on, each text and number within this value is masked."""
    if not (new := [text for text in texts_in(value) if text.strip() and text not in _concealed.texts]):
        return
    if not _concealed.texts:
        _mask_log_records()
    _concealed.texts += new
    quoted = (each[1:-1] for text in _concealed.texts for each in (repr(text), json.dumps(text, ensure_ascii=False)))
    spellings = {*_concealed.texts, *quoted}
    _concealed.secrets = Secrets(*spellings)
    _concealed.spellings = sorted(spellings, key=len, reverse=True)


def concealed() -> list[str]:
    return _concealed.texts


def masked(message: str) -> str:
    if not _concealed.texts:
        return message
    *cut, last = _concealed.secrets.mask_message(message).split(_ELLIPSIS)
    return _ELLIPSIS.join([*map(_without_last_start, cut), last])


@contextmanager
def masked_output() -> Iterator[None]:
    """Masks what this process, and any that it forks, prints to `sys.stdout` and `sys.stderr`."""
    streams: list[Any] = [_MaskedStream(sys.stdout), _MaskedStream(sys.stderr)]
    with redirect_stdout(streams[0]), redirect_stderr(streams[1]):
        yield


class _MaskedStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._stream.write(masked(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self._stream.writelines(map(masked, lines))


def _without_last_start(text: str) -> str:
    """A preview may have ended in the middle of a secret."""
    for secret in _concealed.spellings:
        position = text.find(secret[:_SHORTEST_START]) if len(secret) > _SHORTEST_START else -1
        while position >= 0:
            if secret.startswith(text[position:]):
                return text[:position] + MASK
            position = text.find(secret[:_SHORTEST_START], position + 1)
    return text


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from texts_in(member)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _mask_log_records() -> None:
    """A filter sees only its own logger's or handler's records, and the users' code brings loggers of its own."""
    make_record = logging.getLogRecordFactory()

    def make_masked(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        try:
            message = record.getMessage()
        except Exception:  # A format that does not fit its arguments, which `logging` reports in its own way.
            return record
        if (hidden := masked(message)) != message:
            record.msg, record.args = hidden, ()
        return record

    logging.setLogRecordFactory(make_masked)
