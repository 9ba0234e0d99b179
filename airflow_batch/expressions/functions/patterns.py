"""Functions of regular expressions. They use the `regex` package because, unlike `re`, it can be interrupted."""

import re
from functools import lru_cache
from typing import Any

from airflow_batch.expressions.errors import ExpressionLimitError, InvalidValueError, described
from airflow_batch.expressions.functions.declaration import FUNCTIONS, function
from airflow_batch.expressions.tree import Tree, literal

MAX_SECONDS = 30.0
"""How long one search may take in a stage without a `timeout`."""
_QUICK_STEPS, _SHORT_PATTERN = 1_000_000, 200
_WITHOUT_NESTED_REPEATS = re.compile(
    r"(?:[^\\(){]|\\[^0-9A-Za-z]|\\[bBdDsSwWnrt]|\{\d{1,3}(?:,\d{0,3})?\}|\((?:\?:|\?P<\w+>|(?![?*]))|\)(?![*+{]))*"
)
"""Matches a pattern that repeats no group, and has no flags, look-arounds or references."""


def with_time_limit(tree: Tree, seconds: float | None) -> Tree:
    """`tree`, in which each search for a regular expression fails after so many seconds."""
    if not (seconds and tree.children):
        return tree
    children = [with_time_limit(child, seconds) for child in tree.children]
    if tree.kind == "call" and (called := FUNCTIONS[tree.value]).timed:
        children[len(called.parameters) :] = [literal(seconds)]
    return tree.over(children)


@function(
    "matches(text: string, regex: string) -> boolean",
    ("matches('ab12', '[0-9]+$')", True),
    ("matches('ab12', '^[0-9]+$')", False),
    timed=True,
)
def matches(text: str, regex: str, seconds: float = MAX_SECONDS) -> bool:
    """Whether a regular expression, in Python's syntax, matches anywhere in the text."""
    return _search("matches", text, regex, seconds) is not None


@function(
    "extract(text: string, regex: string) -> string | object | null",
    ("extract('order 17', '([0-9]+)')", "17"),
    ("extract('DE-17', '(?P<country>[A-Z]+)-(?P<number>[0-9]+)')", {"country": "DE", "number": "17"}),
    ("extract('none', '([0-9]+)')", None),
    timed=True,
)
def extract(text: str, regex: str, seconds: float = MAX_SECONDS) -> Any:
    """The first match's named groups as an object, or else its first group, or else all of it. Null if none matches."""
    if (match := _search("extract", text, regex, seconds)) is None:
        return None
    return match.groupdict() or match[1 if match.re.groups else 0]


def _search(name: str, text: str, regex: str, seconds: float) -> Any:
    pattern, quick_length = _pattern(name, regex)
    if len(text) < quick_length:  # Watching the clock would take longer than the search.
        return pattern.search(text)
    try:
        # `concurrent` lets other threads run meanwhile, such as the one that reports progress.
        return pattern.search(text, concurrent=True, timeout=seconds)
    except TimeoutError:
        # As a TimeoutError it would count as transient, and be tried again.
        raise ExpressionLimitError(
            f"{name}() timed out after {seconds:g} s on {described(text)}. Nested repeats, such as (a+)+, take "
            "exponential time on a text that nearly matches. The stage's timeout sets this limit."
        ) from None


def _quick_length(pattern: str) -> int:
    """A search of a text below this length takes milliseconds at worst, as each choice is tried at each place."""
    if len(pattern) > _SHORT_PATTERN or not _WITHOUT_NESTED_REPEATS.fullmatch(pattern):
        return 0
    choices = len(re.findall(r"[*+{|]|(?<!\()\?", pattern))
    return int(_QUICK_STEPS ** (1 / (choices + 1)))


@lru_cache(maxsize=512)
def _pattern(name: str, text: str) -> tuple[Any, int]:
    """The compiled pattern, and its `_quick_length`."""
    import regex

    try:
        return regex.compile(text, regex.VERSION0), _quick_length(text)
    except (regex.error, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise InvalidValueError(f"{name}(): {described(text)} is not a regular expression: {error}.") from None
