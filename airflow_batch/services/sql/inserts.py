"""Recognises an INSERT of one row, which a bulk stage can turn into one INSERT of a whole group."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from airflow_batch.services.sql.statement import Slot, Statement

Span = tuple[int, int]

_HEAD = re.compile(
    r"\s*(?:insert|replace)\b[^():]*?(?:\((?P<columns>[^():]*)\)[^():]*?)?\b(?P<verb>values?)\s*\(", re.I
)
_TAIL = re.compile(r"\s*($|(as\s+\w+\s+)?on\s+(conflict|duplicate)\b)", re.I)
_ASSIGNED = re.compile(r'(?:\b(?:set|update)\s|,)\s*([\w$]+|"+)\s*=\s*$', re.I)
_ASSIGNMENT_END = re.compile(r"\s*(,|where\b|$)", re.I)


@dataclass(frozen=True)
class Insert:
    """`INSERT INTO t (a, b) VALUES (:a, :b)`, perhaps with a clause for conflicts."""

    statement: Statement
    columns: list[str]
    """As they are written, quotes included. Empty if the statement names none."""
    verb: int
    """Where the word VALUES starts."""
    row: Span
    """What is within the row's brackets."""
    items: list[Span]

    @classmethod
    def of(cls, statement: Statement) -> Self | None:
        code = statement.code[: statement.end]
        if not (head := _HEAD.match(code)) or not (items := list(_items(code, head.end()))):
            return None
        if not _TAIL.match(code, items[-1][1] + 1):
            return None
        names = _items(code, head.start("columns")) if head["columns"] else ()
        columns = [statement.query[slice(*trimmed(code, name))] for name in names]
        return cls(statement, columns, head.start("verb"), (head.end(), items[-1][1]), items)

    @property
    def slots(self) -> list[Slot]:
        return self.statement.slots_within(*self.row)

    def slot_at(self, position: int) -> Slot | None:
        """The parameter that is all of the row's item at this position."""
        span = trimmed(self.statement.code, self.items[position])
        return next((slot for slot in self.slots if (slot.start, slot.end) == span), None)

    def tail_for_many(self, proposed: str) -> str | None:
        """What follows the row, with `%` doubled, if it can serve many rows at once.

        `name = :name` becomes the row's own value, for which `proposed` is the database's spelling, as in `VALUES({})`.
        """
        statement, start = self.statement, self.row[1] + 1
        # A subquery would not see the group's earlier rows, as it does when they are sent one by one.
        if not statement.only_writes or re.search(r"(?i)\bselect\b", statement.code):
            return None
        inserted = {
            (column, slot.name)
            for position, column in enumerate(self.columns[: len(self.items)])
            if (slot := self.slot_at(position))
        }
        spellings = {}
        for slot in statement.slots_within(start, statement.end):
            assigned = _ASSIGNED.search(statement.code, start, slot.start)
            column = statement.query[slice(*assigned.span(1))] if assigned else ""
            if (column, slot.name) not in inserted or not _ASSIGNMENT_END.match(
                statement.code, slot.end, statement.end
            ):
                return None
            spellings[slot] = percent_escaped(proposed.format(column))
        return statement.render(spellings.__getitem__, percent_escaped, start, statement.end)


def percent_escaped(text: str) -> str:
    """For drivers whose placeholder is `%s`."""
    return text.replace("%", "%%")


def trimmed(code: str, span: Span) -> Span:
    text = code[slice(*span)]
    return span[1] - len(text.lstrip()), span[0] + len(text.rstrip())


def _items(code: str, start: int) -> Iterator[Span]:
    """The parts between the commas of the bracket that has opened just before `start`."""
    depth = 0
    for mark in re.compile(r"[][(),]").finditer(code, start):
        if depth == 0 and mark[0] in ",)":
            yield start, mark.start()
            if mark[0] == ")":
                return
            start = mark.end()
        else:
            depth += (mark[0] in "([") - (mark[0] in ")]")
