"""Walks through a JSON text of any size, many members at a time.

Counting quotes and brackets finds where the last whole member in a window ends. That only proposes a cut: each run of
members is then decoded, and a wrong cut cannot decode.
"""

import codecs
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from airflow_batch.errors import BatchError, LimitError
from airflow_batch.formats import text
from airflow_batch.formats.files import FileError
from airflow_batch.formats.json_checks import TRAILING, reason_and_offset, syntax_flaw, unmatched, without_escapes
from airflow_batch.values import MAX_NESTING, TOO_DEEP, decode

_CLOSERS = {b"[": b"]", b"{": b"}"}
_RUNS: dict[bytes, msgspec.json.Decoder[Any]] = {
    b"[": msgspec.json.Decoder(list[msgspec.Raw]),
    b"{": msgspec.json.Decoder(dict[str, msgspec.Raw]),
}
_SPACE = re.compile(rb"[ \t\r\n]*")
_SCALAR = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[^"][^\s,:\]}]*+(?=.)', re.DOTALL)
_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|"[^"]*+")*+([\[\]{}])')
_BRACKET_OR_COMMA = re.compile(rb'(?:[^"\[\]{},]++|"[^"]*+")*+([\[\]{},])')


class Scanner:
    def __init__(self, path: str, blocks: Iterator[bytes]) -> None:
        self._path, self._blocks = path, blocks
        self._buffer = bytearray()
        self._line = 1
        if self.window(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
            self.take(len(codecs.BOM_UTF8))

    def window(self, size: int) -> bytes:
        """The next bytes, which are fewer than `size` only at the end."""
        while len(self._buffer) < size and (block := next(self._blocks, None)) is not None:
            self._buffer += block
        return bytes(self._buffer[:size])

    def take(self, size: int) -> None:
        self._line += self._buffer.count(b"\n", 0, size)
        del self._buffer[:size]

    def peek(self) -> bytes:
        """The next byte that is not white space, or none at the end."""
        while (first := self.window(1)) and first in b" \t\r\n":
            self.take(_SPACE.match(self._buffer).end())  # type: ignore[union-attr]
        return first

    def expect(self, choices: bytes) -> bytes:
        if not (found := self.peek()):
            raise self._cut_off()
        if found not in choices:
            raise self.flawed(f"is not valid JSON: expected {' or '.join(map(repr, choices.decode()))}")
        self.take(1)
        return found

    def members(self, opener: bytes) -> Iterator[None]:
        """Enters an array or object, and pauses at the start of a member until the caller has taken one or more."""
        self.expect(opener)
        if self.peek() == _CLOSERS[opener]:
            self.take(1)
            return
        while True:
            if self.peek() in (b",", b"]", b"}"):
                raise self.flawed("is not valid JSON: a comma has no value beside it")
            yield
            if self.expect(b"," + _CLOSERS[opener]) != b",":
                return

    def scalar(self) -> Any:
        """Takes a string, number, boolean or null."""
        self.peek()
        for window in self._growing_windows(b""):
            if found := _SCALAR.match(window):
                break
        assert found
        value = self.decode(b"", found[0])
        self.take(found.end())
        return value

    def run(self, window: bytes) -> bytes:
        """The whole members that a window starts with, which may be none."""
        unescaped = without_escapes(window)
        left = unmatched(unescaped)
        if left is None or left.count(b"[") > MAX_NESTING:
            raise self.too_deep()
        return window[: _closer(unescaped) if left.startswith(b"]") else _last_comma(unescaped, len(left))]

    def items(self) -> bytes:
        """At least one whole item of an array, however long it is."""
        for window in self._growing_windows(b"["):
            if end := self._first_end(window):
                break
        # A long item goes alone, since finding the last end in a window takes a step for each bracket beyond it.
        return (end < text.BLOCK_SIZE // 8 and self.run(window)) or window[:end]

    def _first_end(self, window: bytes) -> int:
        """Where the value that starts a window ends, or 0."""
        try:
            msgspec.json.decode(window, type=msgspec.Raw)
        except RecursionError:
            raise self.too_deep() from None
        except msgspec.DecodeError as error:
            reason, offset = reason_and_offset(error, len(window))
            return offset if reason == TRAILING else 0
        return 0

    def decode(self, opener: bytes, run: bytes) -> Any:
        """The members of a run, each still encoded; without `opener`, the value of a scalar."""
        document = opener + run + _CLOSERS.get(opener, b"")
        try:
            return _RUNS[opener].decode(document) if opener else decode(document)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            flaw, offset = syntax_flaw(document, error)
            raise self.flawed(flaw, offset - len(opener)) from None

    def flawed(self, flaw: str, offset: int = 0) -> BatchError:
        line = self._line + self._buffer.count(b"\n", 0, max(offset, 0))
        return FileError(f"{self._path}, line {line}: the text {flaw}.")

    def too_deep(self) -> BatchError:
        return LimitError(f"{self._path}: a value on or after line {self._line} {TOO_DEEP}.")

    def _cut_off(self) -> BatchError:
        return FileError(f"{self._path} is cut off: its JSON ends too soon.")

    def _growing_windows(self, opener: bytes) -> Iterator[bytes]:
        """Ever larger windows. If none of them satisfies the caller, fails with the reason."""
        size, limit = text.BLOCK_SIZE, text.max_record_size() + 1
        while True:
            yield (window := self.window(size))
            if len(window) < size or size >= limit:
                break
            size = min(size * 3, limit)
        try:
            msgspec.json.decode(opener + window, type=msgspec.Raw)
        except msgspec.DecodeError as error:
            # A stray quote or bracket also hides where a member ends.
            flaw, offset = syntax_flaw(opener + window, error)
            if offset < len(window) - len("false"):
                raise self.flawed(flaw, offset - len(opener)) from None
        raise self._cut_off() if len(window) < size else text.too_large(f"{self._path}, line {self._line}")


def _closer(unescaped: bytes) -> int:
    """Where the first closing bracket without a partner is."""
    position = depth = 0
    while depth >= 0 and (mark := _BRACKET.match(unescaped, position)):
        position = mark.end()
        depth += 1 if mark[1] in b"[{" else -1
    return position - 1


def _last_comma(unescaped: bytes, depth: int) -> int:
    """Where the last comma outside all brackets is, or 0, in a text that ends within `depth` of them."""
    backwards = unescaped[::-1]
    position = backwards.index(b'"') + 1 if unescaped.count(b'"') % 2 else 0
    while mark := (_BRACKET if depth else _BRACKET_OR_COMMA).match(backwards, position):
        position = mark.end()
        if mark[1] == b",":
            return len(unescaped) - position
        depth += -1 if mark[1] in b"[{" else 1
    return 0
