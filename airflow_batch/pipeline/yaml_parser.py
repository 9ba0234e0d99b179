"""ruamel.yaml's parser, mended in two places where it refuses what YAML allows and editors write."""

import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.reader import Reader
from ruamel.yaml.scanner import Scanner

_TAB = re.compile(r"(^[ \t]*+(?=[^\r\n#])|\\\t)|\t", re.MULTILINE)
"""The group holds the tabs that cannot pass for spaces: those that indent, and one that is escaped."""


def parse_events(text: str) -> Iterator[Any]:
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _Scanner
    if "\t" in text:
        yaml.Reader = _reader_with_tabs(text)
    events: Iterator[Any] = yaml.parse(text)
    return events


def _reader_with_tabs(text: str) -> type[Reader]:
    """YAML lets a tab separate things wherever a space may, but the scanner knows only spaces.

    It finds its way with `peek` and takes text with `prefix`, so a tab within a value stays one.
    """
    spaced = _TAB.sub(lambda found: " " if found[1] is None else found[1], text) + "\0"

    class SpacedReader(Reader):
        def peek(self, index: int = 0) -> str:
            return spaced[self.index + index]

    return SpacedReader


class _Scanner(Scanner):
    def scan_block_scalar_indentation(self) -> tuple[list[str], int, Any]:
        """A block's leading blank lines, and its indentation, which is that of its first line with text."""
        breaks, end = list[str](), self.reader.get_mark()
        while True:
            while self.reader.prefix(1) == " ":
                self.reader.forward()
            if not (line_break := self.scan_line_break()):
                return breaks, self.reader.column, end
            breaks.append(line_break)
            end = self.reader.get_mark()
