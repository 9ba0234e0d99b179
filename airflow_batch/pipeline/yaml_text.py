"""YAML that people wrote, read as the JSON value that it stands for.

The values are built from the parser's events, since ruamel.yaml's own loader goes beyond YAML 1.2's core schema (it
makes dates), keeps no lines, and puts no bound on what aliases expand to.
"""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from airflow_batch.expressions import ExpressionError
from airflow_batch.expressions.syntax import read_template
from airflow_batch.pipeline.json_text import MAX_FILE_MB, TOO_DEEP
from airflow_batch.pipeline.problems import CannotContinueError, Problems
from airflow_batch.pipeline.yaml_parser import parse_events
from airflow_batch.schemas import Location
from airflow_batch.settings import MB
from airflow_batch.values import MAX_NESTING, exact_number

MAX_YAML_MB = 1
"""The parser is far slower than JSON's, and the DAG processor reads each file again and again."""

_CORE_TAG = "tag:yaml.org,2002:"
_WORDS = {
    spelling: value
    for word, value in (("null", None), ("true", True), ("false", False), ("~", None), ("", None))
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?[0-9]+|0o[0-7]+|0x[0-9a-fA-F]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_TAGGED_TYPES = {"null": "NoneType", "bool": "bool", "int": "int", "float": "int float Decimal"}
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'""")
_QUOTE_THE_TEMPLATE = "YAML reads {{ as the start of an object.", 'Put the whole value in quotes: "{{ ... }}".'
_NO_BREAK_SPACE = re.compile(r"(^|^-|:)\xa0")
"""Where one looks like indentation or a separator. Text that is copied from a web page has them."""
_USE_PLAIN_SPACES = "YAML takes a no-break space for text.", "Replace it with an ordinary one."
_QUOTE_IT = "If it is text or an expression, put the whole value in quotes."


@dataclass
class _Node:
    value: Any
    line: int
    size: int
    """About how many bytes of JSON it stands for, with its aliases written out."""
    depth: int = 0
    members: dict[str | int, "_Node"] = field(default_factory=dict)
    lines: dict[str | int, int] = field(default_factory=dict)
    """Where each member's key stands, which an alias's target does not tell."""
    text: str | None = None
    """A scalar as written. That is its value as a key, since JSON's keys are text."""


class YamlDocument:
    def __init__(self, text: str, problems: Problems) -> None:
        self._text, self._problems = text, problems
        self._anchors: dict[str, _Node] = {}
        if len(text) > MAX_YAML_MB * MB:
            message = f"A YAML file may have {MAX_YAML_MB} MB."
            raise problems.fatal((), message, "Write it as JSON, or read large data with a read_file stage.", line=1)
        self._events = parse_events(text)
        try:
            self._root = self._only_document()
        except MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            message = f"YAML does not allow the character U+{error.character:04X}."
            suggestion = "Remove it." if error.character else "Save the file as UTF-8."
            raise problems.fatal((), message, suggestion, line=line) from None
        except (AssertionError, ValueError, OverflowError) as error:  # A version or an escape that does not exist.
            raise problems.fatal((), f"Not valid YAML: {error}.", line=1) from None
        self.value = self._root.value

    def line_of(self, location: Location) -> int:
        """The line of a location or, for one that the text lacks, of the nearest thing around it."""
        node, line = self._root, self._root.line
        for step in location:
            if step not in node.members:
                break
            node, line = node.members[step], node.lines[step]
        return line

    def is_empty(self, location: Location) -> bool:
        """Whether nothing is written at a location, not even `null` or a pair of quotes."""
        node = self._root
        for step in location:
            node = node.members[step]
        return node.value is None and node.text == ""

    def _only_document(self) -> _Node:
        starts = (event for event in self._events if isinstance(event, events.NodeEvent))
        documents = (node for event in starts if (node := self._node(event, ())).text != "")
        if (root := next(documents, None)) is None:
            raise self._problems.fatal((), "The file is empty.", line=1)
        if (second := next(documents, None)) is not None:
            raise self._problems.fatal((), "A second YAML document starts here.", "Keep one.", line=second.line)
        return root

    def _node(self, event: Any, at: Location) -> _Node:
        line = event.start_mark.line + 1
        if isinstance(event, events.AliasEvent):
            if (node := self._anchors.get(event.anchor)) is None:
                message = f"*{event.anchor} names no anchor that is complete by here."
                raise self._problems.fatal(at, message, _QUOTE_IT, line=line)
        else:
            self._anchors.pop(event.anchor, None)
            if isinstance(event, events.ScalarEvent):
                node = _Node(self._scalar(event, at), line, len(event.value) + 3, text=event.value)
            elif len(at) == MAX_NESTING:
                raise self._problems.fatal(at[:4], TOO_DEEP, line=line)
            else:
                node = self._collection(event, at)
            if event.anchor:
                self._anchors[event.anchor] = node
        if len(at) + node.depth > MAX_NESTING:
            raise self._problems.fatal(at[:4], TOO_DEEP, line=line)
        return node

    def _collection(self, start: Any, at: Location) -> _Node:
        is_mapping = isinstance(start, events.MappingStartEvent)
        node, merged = _Node(None, start.start_mark.line + 1, 2, 1), list[_Node]()
        if start.tag not in (None, _CORE_TAG + ("map" if is_mapping else "seq")):
            raise self._unknown_tag(start, at)
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            line = event.start_mark.line + 1
            step = self._key(event, at) if is_mapping else len(node.members)
            member = self._node(next(self._events) if is_mapping else event, (*at, step))
            node.size += member.size + len(str(step)) * is_mapping
            node.depth = max(node.depth, member.depth + 1)
            if node.size > MAX_FILE_MB * MB:
                message = f"With its aliases written out, the file is larger than {MAX_FILE_MB} MB."
                raise self._problems.fatal((), message, line=line)
            if step == "<<" and not event.style:
                merged += member.members.values() if isinstance(member.value, list) else [member]
                continue
            if step in node.members:
                suggestion = f"It is on line {node.lines[step]} too."
                self._problems.add((*at, step), f"The key {step!r} is repeated.", suggestion, line=line)
            node.members[step], node.lines[step] = member, line
        for source in merged:
            if not isinstance(source.value, dict):
                raise self._problems.fatal(at, "<< takes an object, or a list of them.", line=node.line)
            node.members, node.lines = source.members | node.members, source.lines | node.lines
        values = {step: member.value for step, member in node.members.items()}
        node.value = values if is_mapping else list(values.values())
        return node

    def _key(self, event: Any, at: Location) -> str:
        line = event.start_mark.line + 1
        if isinstance(event, events.MappingStartEvent) and event.flow_style:
            raise self._problems.fatal(at, *_QUOTE_THE_TEMPLATE, line=line)
        if isinstance(event, events.CollectionStartEvent) or (key := self._node(event, at).text) is None:
            raise self._problems.fatal(at, "A key must be text.", _QUOTE_IT, line=line)
        return key

    def _scalar(self, event: Any, at: Location) -> Any:
        line = event.start_mark.line + 1
        try:
            # JSON's escapes, which are YAML's too, spell some characters as two halves.
            event.value = text = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise self._problems.fatal(at, "The string holds half of a surrogate pair.", line=line) from None
        if event.style in ("|", ">") and event.tag is None and _is_one_template(text.strip()):
            return text.strip()  # With the block's last line break, its value would be turned into text.
        if event.tag == f"{_CORE_TAG}str" or (event.style and event.tag is None):
            return text
        if _NO_BREAK_SPACE.search(text):
            raise self._problems.fatal(at, *_USE_PLAIN_SPACES, line=line)
        try:
            value = _resolved(text)
        except (ValueError, ArithmeticError):
            self._problems.add(at, f"JSON cannot hold the number {text[:30]}.", "Use null or a string.", line=line)
            return 0
        if event.tag and type(value).__name__ not in _TAGGED_TYPES.get(event.tag.removeprefix(_CORE_TAG), "").split():
            raise self._unknown_tag(event, at)
        return value

    def _unknown_tag(self, event: Any, at: Location) -> CannotContinueError:
        message = f"YAML reads {event.tag.replace(_CORE_TAG, '!!')} as a tag, which this value cannot have."
        return self._problems.fatal(at, message, _QUOTE_IT, line=event.start_mark.line + 1)

    def _syntax_error(self, error: MarkedYAMLError) -> CannotContinueError:
        mark, lines = error.problem_mark, self._text.rstrip().split("\n")
        if "end of stream" in str(error.problem) or "simple key" in str(error.context):
            mark = error.context_mark or mark  # Where the quotation or the key began, not where its end was missed.
        number = min(mark.line + 1, len(lines))
        message, suggestion = f"Not valid YAML: {error.problem}.", f"Check the indentation. {_QUOTE_IT}"
        if "\\t" in str(error.problem):
            message, suggestion = "YAML does not allow a tab here.", "Use spaces."
        elif lines[number - 1].startswith("```"):
            message, suggestion = "This is a Markdown code fence.", "Remove it."
        elif odd := [each for each, text in enumerate(lines[:number], 1) if _NO_BREAK_SPACE.search(text.lstrip(" "))]:
            number, (message, suggestion) = odd[-1], _USE_PLAIN_SPACES
        elif "escape" in str(error.problem):
            suggestion = "Write \\\\ for a backslash, or use single quotes."
        elif "{{" in _QUOTED.sub("", lines[number - 1]):
            message, suggestion = _QUOTE_THE_TEMPLATE
        return self._problems.fatal((), message, suggestion, line=number)


def _is_one_template(text: str) -> bool:
    try:
        return text.startswith("{{") and read_template(text, 0)[1] == len(text)
    except ExpressionError:  # It is reported where the field is parsed.
        return False


def _resolved(text: str) -> Any:
    """What the core schema makes of a scalar without quotes."""
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text, 0 if text.startswith(("0o", "0x")) else 10)
    if _NOT_FINITE.fullmatch(text) or (_FLOAT.fullmatch(text) and math.isinf(float(text))):
        raise ValueError(text)
    return exact_number(text) if _FLOAT.fullmatch(text) else text


def yaml_name(text: str) -> Any:
    """The top-level `name`. A file keeps its DAG, and so its history, while the rest of it is broken."""
    for part in (text, *re.findall(r"^name:.*", text, re.MULTILINE)[:1]) if "name" in text else ():
        with suppress(CannotContinueError):
            value = YamlDocument(part, Problems("")).value
            return value.get("name") if isinstance(value, dict) else None
    return None
