"""Finds the `:name` parameters in a query, and what kind of statement it is."""

import re
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from airflow_batch.errors import did_you_mean
from airflow_batch.services.sql.errors import SqlError
from airflow_batch.services.sql.lexing import Syntax, lex, syntaxes_that_differ
from airflow_batch.values import LazyList, to_text

SEVERAL_STATEMENTS = "The query holds more than one statement. Give each a stage of its own."

_PARAMETER = re.compile(
    r"""
      \b(?P<among>(?P<negated>NOT\s+)?IN)\s*(?P<bracket>\(\s*)?:(?P<members>[^\W\d]\w*+)(?(bracket)\s*\))
    | (?<![:\w"')\]]):(?P<name>[^\W\d]\w*)
    """,
    re.I | re.X,
)
_BEFORE_ARRAY = re.compile(r"\b(ANY|ALL|SOME)\s*\(\s*$", re.I)
_ARRAY_CAST = re.compile(
    r'(\s*::\s*|\s+AS\s+)[\w."]+(\s+(precision|varying|with(out)? time zone))?(\([\d,\s]*\))?\[', re.I
)
_ROW_LOCK = re.compile(r"\bfor\s+(no\s+key\s+)?update\b")
# The last three may also be the names of columns or functions.
_WRITING_VERB = re.compile(r"(?<![:.\w])((update|delete)\b|(insert|merge|upsert)\b(?!\s*[(,])|replace\s+into\b)")
_SEQUENCE = re.compile(r"\b(nextval|setval|next\s+value\s+for)\b")


class Slot(NamedTuple):
    """One use of a parameter, and its place in the query."""

    name: str
    start: int
    end: int
    template: str
    """What takes that place, with `{}` for the placeholder."""
    convert: Callable[[Any], Any]
    expands: bool = False
    """Whether it becomes a placeholder for each member of its list."""


class Statement:
    def __init__(self, query: str, syntax: Syntax) -> None:
        self.query, self._has_arrays = query, syntax.array_parameters
        self.code, count, self._is_balanced = lex(query, syntax)
        self.is_script = count > 1
        self.end = len(self.code.rstrip("; \t\r\n"))
        """Where the statement ends, short of a semicolon and comments."""
        self.slots = [self._slot(found) for found in _PARAMETER.finditer(self.code)]

        code = _ROW_LOCK.sub("", self.code.lower())
        words = re.findall(r"(?<![:.\w])\w+", code) or [""]
        self.writes = words[0] in ("insert", "update", "delete", "merge", "upsert", "replace") or (
            words[0] == "with" and _WRITING_VERB.search(code) is not None
        )
        """Whether it changes rows and nothing else. DDL and procedures may commit on their own."""
        self.only_writes = self.writes and syntax.returning not in words
        self.selects = words[0] in ("select", "with", "values", "table") and not (self.writes or "into" in words)
        self.only_reads = (self.selects and not _SEQUENCE.search(code)) or words[0] in ("show", "describe", "desc")

    @classmethod
    def readings(cls, query: str) -> list["Statement"]:
        """What databases might make of a query, for when it is not yet known which of them will run it."""
        statements = [cls(query, syntax) for syntax in syntaxes_that_differ(query)]
        return [statement for statement in statements if statement._is_balanced] or statements

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(slot.name for slot in self.slots))

    def lacking(self, params: Mapping[str, Any]) -> str:
        """A message that names the parameters which have no value, if there are any."""
        if not (missing := [name for name in self.names if name not in params]):
            return ""
        hint = did_you_mean(missing[0], params.keys() - self.names)
        return f"The query uses {', '.join(f':{name}' for name in missing)}, which params does not give. {hint}".strip()

    def values(self, slots: Mapping[str, Slot], params: Mapping[str, Any]) -> dict[str, Any]:
        """What to bind for each of these slots."""
        try:
            return {key: slot.convert(params[slot.name]) for key, slot in slots.items()}
        except KeyError:
            raise SqlError(self.lacking(params)) from None

    def render(
        self, placeholder: Callable[[Slot], str], escape: Callable[[str], str], start: int = 0, end: int | None = None
    ) -> str:
        """The query, or a part of it, with placeholders for its parameters and the text between them escaped."""
        pieces, end = [], len(self.query) if end is None else end
        for slot in self.slots_within(start, end):
            pieces += [escape(self.query[start : slot.start]), slot.template.format(placeholder(slot))]
            start = slot.end
        return "".join([*pieces, escape(self.query[start:end])])

    def values_of_group(self, slots: Sequence[Slot], group: Sequence[Mapping[str, Any]]) -> list[list[Any]]:
        """The values of each slot for a group of records, not yet converted."""
        try:
            return [list(map(itemgetter(slot.name), group)) for slot in slots]
        except KeyError:
            raise SqlError(next(filter(None, map(self.lacking, group)))) from None

    def slots_within(self, start: int, end: int) -> list[Slot]:
        return [slot for slot in self.slots if start <= slot.start < end]

    def _slot(self, found: re.Match[str]) -> Slot:
        start, end = found.span()
        if name := found["name"]:
            before = self.code[max(start - 80, 0) : start]
            is_array = self._has_arrays and (_BEFORE_ARRAY.search(before) or _ARRAY_CAST.match(self.code, end))
            return Slot(name, start, end, "{}", _array if is_array else scalar)
        if self._has_arrays:  # An array has no limit on its length, and keeps its type when it is empty.
            template = " <> ALL({})" if found["negated"] else " = ANY({})"
            return Slot(found["members"], start, end, template, _array_of_members)
        return Slot(found["members"], start, end, found["among"] + " {}", _members, expands=True)


def scalar(value: Any) -> Any:
    """A value as it is bound: a list or an object as its JSON."""
    return to_text(value) if type(value) is not str and isinstance(value, dict | list | LazyList) else value


def array_literal(members: list[Any], *, nests: bool = False) -> str:
    """A PostgreSQL array. Bound as text, it takes on whatever type is needed. Unless it `nests`, lists are JSON."""

    def spelled(member: Any) -> str:
        if nests and type(member) is list:
            return array_literal(member, nests=True)
        return "NULL" if member is None else '"' + to_text(member).replace("\\", "\\\\").replace('"', '\\"') + '"'

    return "{" + ",".join(map(spelled, members)) + "}"


def _members(value: Any) -> list[Any]:
    if isinstance(value, LazyList):
        value = value.held("A list in a query's params")
    return [scalar(member) for member in value] if isinstance(value, list) else [scalar(value)]


def _array(value: Any) -> Any:
    return _array_of_members(value) if isinstance(value, list | LazyList) else scalar(value)


def _array_of_members(value: Any) -> str:
    return array_literal(_members(value))
