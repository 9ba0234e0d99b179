"""JSON: the items of one array, which may be anywhere in a document of any size."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, BinaryIO

import msgspec

from airflow_batch.formats import text
from airflow_batch.formats.chunk import Chunk
from airflow_batch.formats.files import File, FileError
from airflow_batch.formats.json_checks import hidden_flaw, outline
from airflow_batch.formats.json_scanner import Scanner
from airflow_batch.formats.options import Part, ReadOptions, WriteOptions
from airflow_batch.formats.records import lines_of, settled_json
from airflow_batch.lists.streaming import json_pieces
from airflow_batch.values import MAX_NESTING, LazyList, encode_lines


def plan(file: File, options: ReadOptions) -> list[tuple[int, Part]]:
    return [(file.size, {})]


def read(file: File, options: ReadOptions, part: Part) -> Iterator[Chunk]:
    scanner = Scanner(file.path, text.blocks(file, options.encoding))
    if not scanner.peek():
        raise FileError(f"{file.path} is empty, which JSON cannot be.")
    if options.pointer == "" and scanner.peek() != b"[":
        yield _one_record(scanner, file.path)
        return
    steps = [step.replace("~1", "/").replace("~0", "~") for step in (options.pointer or "").split("/")[1:]]
    search = _Search(scanner, file.path, options.pointer or "")
    yield from search.walk(steps)
    if scanner.peek():
        raise scanner.flawed("goes on after the JSON document; for one document on each line, give format: jsonl")
    if not search.found:
        raise FileError(f"{file.path} has nothing at the pointer {options.pointer}.")


class _Search:
    """Passes through a whole document, so that one that is cut off is noticed, and reads the array at the pointer."""

    def __init__(self, scanner: Scanner, path: str, pointer: str) -> None:
        self._scanner, self._path, self._pointer = scanner, path, pointer
        self.found = False

    def walk(self, steps: list[str] | None, depth: int = 0) -> Iterator[Chunk]:
        """Takes one value, within which `steps` lead to the array. None: the array is elsewhere."""
        scanner, opener = self._scanner, self._scanner.peek()
        if depth > MAX_NESTING:
            raise scanner.too_deep()
        if steps == []:
            yield from self._records()
        elif opener in (b"[", b"{"):
            yield from self._walk_members(opener, steps, depth)
        else:
            scanner.scalar()

    def _walk_members(self, opener: bytes, steps: list[str] | None, depth: int) -> Iterator[Chunk]:
        scanner = self._scanner
        wanted, rest = (steps[0], steps[1:]) if steps else (None, None)
        index, is_near = 0, False
        for _ in scanner.members(opener):
            if not is_near and (run := scanner.run(scanner.window(text.BLOCK_SIZE))):
                members = scanner.decode(opener, run)
                names = members if opener == b"{" else map(str, range(index, index + len(members)))
                if not (is_near := wanted is not None and wanted in names):
                    scanner.take(len(run))
                    index += len(members)
                    continue
            name = self._key() if opener == b"{" else str(index)
            index, is_near = index + 1, is_near and name != wanted
            yield from self.walk(rest if name == wanted else None, depth + 1)

    def _key(self) -> Any:
        if self._scanner.peek() not in (b'"', b""):
            raise self._scanner.flawed("is not valid JSON: a key must be a string")
        key = self._scanner.scalar()
        self._scanner.expect(b":")
        return key

    def _records(self) -> Iterator[Chunk]:
        scanner = self._scanner
        if self.found:
            raise scanner.flawed(f"has a second value at the pointer {self._pointer}")
        if scanner.peek() not in (b"[", b""):
            raise self._no_array()
        self.found = True
        for _ in scanner.members(b"["):
            run = scanner.items()
            yield _chunk(scanner, run)
            scanner.take(len(run))

    def _no_array(self) -> FileError:
        head = self._scanner.window(text.BLOCK_SIZE)
        if not re.match(rb'\{(?!\0)|["\d-]|true|false|null', head):
            self._scanner.decode(b"", head)
        key = re.search(rb'"(\w+)"\s*:\s*\[', head)
        advice = f"Give the pointer to its records, such as {self._pointer}/{key[1].decode() if key else 'data'}"
        if self._pointer:
            return FileError(f"{self._path} has no array at the pointer {self._pointer}. {advice}.")
        return FileError(
            f'{self._path} is not a JSON array. {advice}; or pointer "" if the file is one record; '
            "or format: jsonl if each line is."
        )


def _one_record(scanner: Scanner, path: str) -> Chunk:
    if len(document := scanner.window(text.max_record_size() + 1)) > text.max_record_size():
        raise text.too_large(path)
    scanner.run(document)  # Refuses deep nesting before the decoder meets it.
    scanner.decode(b"", document)
    return _chunk(scanner, document)


def _chunk(scanner: Scanner, run: bytes) -> Chunk:
    items = originals = scanner.decode(b"[", run)
    if b"\n" in run or b"\r" in run:
        items = scanner.decode(b"[", msgspec.json.format(b"[%b]" % run, indent=-1)[1:-1])
    lines = encode_lines(items)
    if hidden_flaw(lines, outline(lines)):
        for item in map(bytes, originals):
            if flaw := hidden_flaw(item + b"\n", outline(item.replace(b"\n", b""))):
                raise scanner.flawed(flaw, run.find(item))
    return Chunk(len(items), lines=lines)


settled = settled_json


def write(data: Any, stream: BinaryIO, options: WriteOptions) -> int:
    if not (isinstance(data, LazyList) or options.columns):
        for piece in chain(json_pieces(data), [b"\n"]):
            stream.write(piece)
        return len(data) if isinstance(data, list) else 1
    # The same text as above, but counted on the way: the length of a lazy list may cost a pass of its own.
    count = 0
    stream.write(b"[")
    for lines in lines_of(data, options):
        stream.write((b"," if count else b"") + lines[:-1].replace(b"\n", b","))
        count += lines.count(b"\n")
    stream.write(b"]\n")
    return count
