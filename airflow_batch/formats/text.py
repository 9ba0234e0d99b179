"""A text file as blocks of whole lines in UTF-8, from any offset. A line ends with LF, CRLF or CR."""

import codecs
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise

from airflow_batch.errors import LimitError
from airflow_batch.formats.compression import compression_of, decompressed
from airflow_batch.formats.files import File, FileError
from airflow_batch.settings import MB, settings

BLOCK_SIZE = 48 * 1024
"""Small enough that a block, and what is made of it, stay in the processor's cache."""
PIECE_SIZE = 8 * MB
MAX_PIECES = 2000

NOT_UTF8 = "is not UTF-8 text; give the file's encoding, such as cp1252 or utf-16"

_LINE_END = re.compile(rb"\r\n?|\n")


def max_record_size() -> int:
    return settings().max_record_mb * MB


def too_large(place: str, advice: str = "") -> LimitError:
    return LimitError(
        f"{place}: a record is larger than {settings().max_record_mb} MB. {advice}The limit is [batch] max_record_mb."
    )


def piece_size(total: int) -> int:
    return max(PIECE_SIZE, -(-total // MAX_PIECES))


def even_cuts(file: File, encoding: str) -> list[int]:
    """The offsets that would divide a file among tasks. It has none unless its text is its bytes."""
    if compression_of(file.path) or not is_utf8(encoding):
        return []
    size = piece_size(file.size)
    return list(range(size, file.size - size // 2, size))


def spans(file: File, cuts: list[int]) -> list[tuple[int, dict[str, int]]]:
    """The size and the bounds of each piece between the cuts."""
    if not cuts:
        return [(file.size, {})]
    return [(stop - start, {"start": start, "stop": stop}) for start, stop in pairwise([0, *cuts, file.size])]


def blocks(file: File, encoding: str = "utf-8", start: int = 0) -> Iterator[bytes]:
    with file.open() as stream:
        if start:
            stream.seek(start)
        content = decompressed(stream, file, BLOCK_SIZE)
        try:
            yield from content if is_utf8(encoding) else map(str.encode, codecs.iterdecode(content, encoding))
        except UnicodeError as error:
            raise FileError(f"{file.path} is not in the given encoding, {encoding}: {error}.") from None


def count_lines(data: bytes) -> int:
    return data.count(b"\n") + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


class Lines:
    """The lines that begin from `start` up to `stop`, so that adjacent spans share out every line exactly once."""

    def __init__(self, file: File, encoding: str, start: int = 0, stop: int | None = None) -> None:
        self.file, self._encoding, self._start, self._stop = file, encoding, start, stop
        self.offset = 0
        """Where the first of these lines begins, once it has been read."""
        self.passed = 0
        """How many of these lines the reader has dealt with. It keeps this count, having it at no cost."""

    def number(self, index: int) -> int:
        """The number in the file of one of these lines. Only now are the lines before them counted."""
        return _lines_before(self.file, self.offset) + index + 1

    def place(self, index: int | None = None) -> str:
        return f"{self.file.path}, line {self.number(self.passed if index is None else index)}"

    def __iter__(self) -> Iterator[bytes]:
        # The byte before `start` tells whether a line begins there.
        position = self.offset = max(self._start - 1, 0)
        for block in self._whole_lines(blocks(self.file, self._encoding, position)):
            begin = _next_line(block, self._start - position)
            end = len(block) if self._stop is None else _next_line(block, self._stop - position)
            if position == begin == 0 and block.startswith(codecs.BOM_UTF8):
                begin = len(codecs.BOM_UTF8)
            self.offset += begin
            if lines := block[begin:end]:
                yield lines if lines.endswith((b"\n", b"\r")) else lines + b"\n"
            position += len(block)
            if self._stop is not None and position >= self._stop:
                return

    def _whole_lines(self, content: Iterable[bytes]) -> Iterator[bytes]:
        held: list[bytes] = []
        size, limit = 0, max_record_size()
        for block in content:
            if size + len(block) > limit and size + _next_line(block, 1) > limit + len(b"\r\n"):
                raise too_large(self.place())
            # A final CR may be half of a CRLF.
            if end := block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1:
                yield b"".join([*held, block[:end]])
                held, size = [], 0
            held.append(block[end:])
            size += len(block) - end
        if size:
            yield b"".join(held)


def decoded(lines: Lines) -> Iterator[str]:
    """The text of the lines, which are counted as they pass."""
    for block in lines:
        try:
            yield block.decode()
        except UnicodeDecodeError as error:
            place = lines.place(lines.passed + count_lines(block[: error.start]))
            raise FileError(f"{place} {NOT_UTF8}.") from None
        lines.passed += count_lines(block)


def _next_line(block: bytes, offset: int) -> int:
    """Where the first line at or after `offset` begins."""
    if offset <= 0:
        return 0
    return found.end() if (found := _LINE_END.search(block, offset - 1)) else len(block)


def is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


@lru_cache(maxsize=16)
def _line_counts(file: File) -> dict[int, int]:
    """The counts so far, by offset, so that a task with bad rows in every piece still counts through a file once."""
    return {0: 0}


def _lines_before(file: File, offset: int) -> int:
    counts = _line_counts(file)
    if offset not in counts:
        position = max(known for known in list(counts) if known < offset)
        count, last = counts[position], b""
        for block in blocks(file, start=position):
            count += count_lines(block[: offset - position]) - (last + block[:1] == b"\r\n")
            position, last = position + len(block), block[-1:]
            if position >= offset:
                break
        counts[offset] = count
    return counts[offset]
