"""Looks through a stored list as bytes, and decodes only the lines that are wanted."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from airflow_batch.lists.stored import StoredList
from airflow_batch.values import decode, decode_lines, encode, encode_lines

_NEVER_ESCAPED = re.compile(r"[\w .@-]*", re.ASCII)
_STRING_OR_SPACE = re.compile(r'("(?:[^"\\]|\\.)*"?)|\s+')
_SPACED_COLON = re.compile(r'"\s*:\s*')


class Needle:
    """Text to look for in JSON, in any letter case. It may be part of a string, or JSON itself, such as `"id":7`."""

    def __init__(self, text: str) -> None:
        self._text = text.casefold()
        escaped = encode(self._text)[1:-1]
        self._forms = {escaped} if "\n" in text else {escaped, self._text.encode()}
        if _SPACED_COLON.search(text):  # JSON is stored without spaces. The text may begin within a field's name.
            compact = (_STRING_OR_SPACE.sub(r"\1", self._text), _SPACED_COLON.sub('":', self._text))
            self._forms |= {each.encode() for each in compact if "\n" not in each}
        self._is_plain = bool(_NEVER_ESCAPED.fullmatch(text))

    def lines_in(self, lines: bytes) -> list[int]:
        """The numbers, from 0, of the JSON Lines that hold the text."""
        # A reader stores its source's own JSON, whose writer may have escaped more than we do, or added spaces.
        if not self._is_plain and (b"\\" in lines or '"' in self._text):
            lines = encode_lines(decode_lines(lines))
        lines = lines.lower() if lines.isascii() else lines.decode().casefold().encode()
        found: set[int] = set()
        for form in self._forms:
            number = start = 0
            while (at := lines.find(form, start)) >= 0:
                found.add(number := number + lines.count(b"\n", start, at))
                number, start = number + 1, lines.index(b"\n", at) + 1
        return sorted(found)


def pieces_from(items: StoredList, start: int) -> Iterator[tuple[int, int, bytes]]:
    """The list's JSON Lines in pieces, each with its first position and its last, from the piece that holds `start`."""
    position = 0
    for segment in items.segments:
        if position + segment.count <= start:
            position += segment.count
            continue
        for lines in StoredList(items.store, [segment]).lines():
            first, position = position, position + lines.count(b"\n")
            if position > start:
                yield first, position - 1, lines


def values_at(items: StoredList, positions: Iterable[int]) -> dict[int, Any]:
    """By position. Only the segments that hold one are opened, and each is read only up to its last."""
    wanted, found, offset = sorted(positions, reverse=True), {}, 0
    for segment in items.segments:
        end = offset + segment.count
        if wanted and wanted[-1] < end:
            for first, last, lines in pieces_from(StoredList(items.store, [segment]), wanted[-1] - offset):
                split = lines.split(b"\n") if wanted[-1] - offset <= last else []
                while wanted and wanted[-1] - offset <= last:
                    position = wanted.pop()
                    found[position] = decode(split[position - offset - first])
                if not wanted or wanted[-1] >= end:
                    break
        offset = end
    return found
