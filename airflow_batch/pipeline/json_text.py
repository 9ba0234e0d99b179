"""JSON that people wrote: read quickly when it is right, and explained when it is not."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from airflow_batch.pipeline.problems import Problems
from airflow_batch.schemas import Location
from airflow_batch.settings import MB
from airflow_batch.values import MAX_NESTING, decode, encode, exact_number

MAX_FILE_MB = 16
"""The size of a pipeline file or a test file."""
TOO_DEEP = f"Arrays and objects are nested more than {MAX_NESTING} levels deep."

_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|[][{},\n]|[^][{},:"\s]+')
_CAUSES = [  # What stands where parsing stopped, and what to say about it.
    (r"\Z", "The JSON ends too early.", "Is the file cut off, or a closing bracket missing?"),
    (r"//|/\*|#", "JSON has no comments.", "Remove it."),
    ("[\u201c\u201d\u201e\u2018\u2019\u00ab\u00bb]", "JSON does not allow curly quotes.", 'Use straight ones: ".'),
    (r"'", "JSON does not allow single quotes.", 'Use double ones: ".'),
    (r"(?i:true|false|none|null)\b(?<!true)(?<!false)(?<!null)", "JSON spells these true, false and null.", ""),
    (r"```", "This is a Markdown code fence.", "Remove it."),
    (r"\x00", "The file holds NUL characters, as UTF-16 does.", "Save it as UTF-8."),
    (r"(?<=0)\d", "A JSON number cannot start with 0.", "Remove the zero, or put the value in quotes."),
]
_PARSER_MESSAGES = [
    ("Invalid \\", "A backslash starts an escape that JSON does not have.", "Write \\\\ for a backslash."),
    ("Invalid control", "A string holds a line break, tab or control character.", "Close it, or write \\n or \\t."),
    ("Unterminated", "A string is never closed.", "Is the file cut off?"),
    ("Extra data", "More follows the end of the JSON value.", "The file must hold one value: check its brackets."),
    ("Expecting ','", "A comma or a closing bracket is missing before this.", ""),
    ("Expecting property", "A key in double quotes must come here.", ""),
]


def read_text(source: Path | BinaryIO, limit_mb: int, problems: Problems) -> str:
    try:
        with source.open("rb") if isinstance(source, Path) else source as file:
            data = bytearray()
            while len(data) <= limit_mb * MB and (piece := file.read(MB // 4)):
                data += piece
    except OSError as error:
        raise problems.fatal((), f"Cannot read the file: {error.strerror}.") from None
    if len(data) > limit_mb * MB:
        raise problems.fatal((), f"The file is larger than {limit_mb} MB.", "Read large data with a read_file stage.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise problems.fatal((), "The file's encoding is not UTF-8.", "Save it as UTF-8.", line=line) from None


def parse_json(text: str, problems: Problems) -> Any:
    """The value of `text`. Repeated keys and values that JSON does not have are problems, but leave it readable."""
    with suppress(ValueError, RecursionError):
        value = decode(text)
        # A repeated key is dropped together with its colon, which shows without a look at each object.
        no_repeats = text.count(":") == encode(value).count(b":") and not re.search(r"\\u003[aA]", text)
        if no_repeats and not is_too_deep(value):
            return value
    try:
        value = json.loads(text, parse_int=lambda digits: int(digits[:4000]), parse_float=_fraction)
    except json.JSONDecodeError as error:
        position, message, suggestion = _diagnose(text, error)
        raise problems.fatal((), message, suggestion, line=text.count("\n", 0, position) + 1) from None
    except RecursionError:
        value = None  # The scan below finds the place.
    _check_tokens(text, problems)
    return value


def _fraction(text: str) -> Any:
    with suppress(ValueError):
        return exact_number(text)
    return None  # `_check_tokens` reports a number that is out of range.


def is_too_deep(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_NESTING + 1):
        level = [
            member
            for container in level
            for member in (container.values() if isinstance(container, dict) else container)
            if type(member) is dict or type(member) is list
        ]
        if not level:
            return False
    return True


def _diagnose(text: str, error: json.JSONDecodeError) -> tuple[int, str, str]:
    position = error.pos
    before = text[:position].rstrip()
    if not text.strip():
        return 0, "The file is empty.", ""
    if "trailing comma" in error.msg or (before.endswith(",") and text.startswith(("]", "}"), position)):
        return len(before), "JSON does not allow a comma before a closing bracket.", "Remove it."
    for pattern, message, suggestion in _CAUSES:
        if re.compile(pattern).match(text, position):
            return min(position, len(text.rstrip())), message, suggestion
    if not (character := text[position]).isprintable() and not error.msg.startswith("Invalid"):
        return position, f"JSON does not allow the invisible character U+{ord(character):04X} here.", "Remove it."
    found = f"Found {text[position : position + 30].splitlines()[0]!r}."
    for start, message, suggestion in _PARSER_MESSAGES:
        if error.msg.startswith(start):
            return position, message, suggestion or found
    return position, f"Not valid JSON: {error.msg.lower()}.", found


def _check_tokens(text: str, problems: Problems) -> None:
    keys: list[dict[str | int, int]] = []  # For each open array or object, the lines of its keys so far.
    for location, token, line in scan(text):
        del keys[len(location) :]
        if location and isinstance(key := location[-1], str):
            if not _is_json(json.dumps(key)):
                raise problems.fatal((), "A key holds half of a surrogate pair.", line=line)
            if key in keys[-1]:
                problems.add(
                    location, f"The key {key!r} is repeated.", f"It is on line {keys[-1][key]} too.", line=line
                )
            keys[-1][key] = line
        if token in ("[", "{"):
            if len(location) == MAX_NESTING:
                raise problems.fatal(location[:4], TOO_DEEP, line=line)
            keys.append({})
        elif not _is_json(token):
            if token[0] == '"':
                raise problems.fatal(location, "The string holds half of a surrogate pair.", line=line)
            problems.add(location, f"JSON cannot hold the number {token[:30]}.", "Use null or a string.", line=line)


def _is_json(token: str) -> bool:
    try:
        decode(token)
    except (msgspec.DecodeError, UnicodeError):
        return False
    return True


def scan(text: str) -> Iterator[tuple[Location, str, int]]:
    """Each value's location, first token and line (its key's, if it has one). Broken JSON is read as far as may be."""
    steps: list[str | int] = []
    line, key_line, expects_key = 1, 0, False
    for match in _TOKEN.finditer(text):
        if (token := match[0]) == "\n":
            line += 1
        elif token in ("]", "}"):
            del steps[-1:]
            expects_key = False
        elif token == ",":
            if steps and isinstance(steps[-1], int):
                steps[-1] += 1
            else:
                expects_key = bool(steps)
        elif expects_key:
            with suppress(ValueError):
                steps[-1] = token[1:-1] if "\\" not in token else str(json.loads(token))
            key_line, expects_key = line, False
        else:
            yield tuple(steps), token, key_line or line
            key_line = 0
            if token in ("[", "{"):
                if len(steps) == MAX_NESTING:
                    return
                expects_key = token == "{"
                steps.append("" if expects_key else 0)


def find_lines(text: str, locations: Iterable[Location]) -> dict[Location, int]:
    """The line of each location or, for one that the text lacks, of the nearest thing around it."""
    around = {location: [location[:length] for length in range(len(location), -1, -1)] for location in locations}
    wanted = {location for candidates in around.values() for location in candidates}
    lines = {location: line for location, _, line in scan(text) if location in wanted} if wanted else {}
    return {
        location: next((lines[at] for at in candidates if at in lines), 1) for location, candidates in around.items()
    }
