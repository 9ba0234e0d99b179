"""JSON Lines. Good lines are checked and passed on as the bytes that they are."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO

import msgspec

from airflow_batch.formats.chunk import Chunk, Malformed
from airflow_batch.formats.files import File, FileError
from airflow_batch.formats.json_checks import has_small_numbers, hidden_flaw, outline, syntax_flaw
from airflow_batch.formats.options import Part, ReadOptions, WriteOptions
from airflow_batch.formats.records import lines_of, settled_json
from airflow_batch.formats.text import Lines, even_cuts, spans
from airflow_batch.lists.stored import StoredList
from airflow_batch.settings import MB
from airflow_batch.values import encode_lines

_raw = msgspec.json.Decoder(msgspec.Raw)


def plan(file: File, options: ReadOptions) -> list[tuple[int, Part]]:
    return spans(file, even_cuts(file, options.encoding))


def read(file: File, options: ReadOptions, part: Part) -> Iterator[Chunk]:
    lines = Lines(file, options.encoding, **part)
    for block in lines:
        if not (lines.passed or options.format) and block.lstrip().startswith(b"[") and _is_one_array(file, options):
            raise FileError(
                f"{file.path} holds one JSON array, not a record on each line. "
                "Give format: json to read its items, or jsonl if the array is one record."
            )
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if chunk := _all_at_once(block):
            yield chunk
            lines.passed += chunk.count
        else:
            yield _line_by_line(block, lines)
            lines.passed += block.count(b"\n")


def _is_one_array(file: File, options: ReadOptions) -> bool:
    """Whether the file is an array of objects on one line, or opens one as an indented document does."""
    filled = (line.strip() for block in Lines(file, options.encoding) for line in block.splitlines() if line.strip())
    first, *others = islice(filled, 2)
    return first == b"[" if others else re.match(rb"\[\s*\{", first) is not None


def _all_at_once(block: bytes) -> Chunk | None:
    """The block as it is, if each of its lines is one good value and nothing else."""
    if len(block) > MB:  # A long line of `1 1 1` would make millions of objects.
        return None
    try:
        values = _raw.decode_lines(block)
    except (msgspec.DecodeError, RecursionError):
        return None
    # The decoder takes any white space between values and within them, so the lines must be matched to the values.
    shape = outline(block)
    if len(values) != shape.count(b"\n") or encode_lines(values) != block:
        return None
    small_numbers = has_small_numbers(block)
    return None if hidden_flaw(block, shape, small_numbers) else Chunk(len(values), block, short_numbers=small_numbers)


def _line_by_line(block: bytes, lines: Lines) -> Chunk:
    rows = {ahead: text for ahead, line in enumerate(block.split(b"\n")) if (text := line.strip())}
    flaws: dict[int, str] = {}
    for ahead, text in rows.items():
        try:
            _raw.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            flaws[ahead] = syntax_flaw(text, error)[0]

    def good_lines() -> bytes:
        return b"\n".join([*(text for ahead, text in rows.items() if ahead not in flaws), b""])

    if hidden_flaw(good := good_lines(), outline(good)):
        for ahead, text in rows.items():
            if ahead not in flaws and (flaw := hidden_flaw(text + b"\n", outline(text))):
                flaws[ahead] = flaw
        good = good_lines()
    malformed = [
        Malformed(
            position,
            text.decode(errors="backslashreplace"),
            f"The line {flaws[ahead]}.",
            lines.file.path,
            lines.number(lines.passed + ahead),
        )
        for position, (ahead, text) in enumerate(rows.items())
        if ahead in flaws
    ]
    return Chunk(len(rows) - len(flaws), lines=good, malformed=malformed)


settled = settled_json


def write(data: Any, stream: BinaryIO, options: WriteOptions) -> int:
    if isinstance(data, StoredList) and not options.columns:
        data.copy_to(stream)
        return len(data)
    count = 0
    for lines in lines_of(data, options):
        stream.write(lines)
        count += lines.count(b"\n")
    return count
