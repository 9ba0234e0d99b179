"""Failed records, grouped by their error, so that a million of them can be shown in a few lines.

A group is one stage, one type of error and one shape of message. The shape is the message's words, with `#` for each
that is a number, an id or an address. Names and other plain words cannot be told from the reason like that, so where
many shapes differ only from some word on, they become one that ends in `…`. Either way, the groups do not depend on
how the records were cut into blocks and ranges.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from msgspec import Struct, structs

from airflow_batch.engine.messages import shown

ANY_WORDS = "…"
_MOST_ERROR_GROUPS = 50
_MOST_VARIANTS = 12
"""How many different words may follow the same start of a message, and each still have a group."""
_MOST_WORDS = 40
_WORD = re.compile(r"(?:HTTP|[Ss]tatus|answered) [1-5]\d\d\b|\w+(?:[-.,:/@+?=&%]+\w+)*")
_PARTICULAR = re.compile(r"[\d@/]")

_Tree = dict[str, "_Tree"]


class ErrorGroup(Struct):
    """The records that failed at one stage with one type of error and one shape of message, and the first of them."""

    stage: str
    type: str
    count: int
    index: int
    item: str
    message: str
    shape: str = ANY_WORDS
    """The words that the group's messages have in common. By default, any message belongs to it."""

    def __str__(self) -> str:
        various = " with various messages" if self.shape.endswith(ANY_WORDS) else ""
        first = f"first at record {self.index} ({self.item})"
        return f"{self.count:,} x {self.type} in {self.stage!r}{various}, {first}: {self.message}"


@lru_cache(256)
def shape_of(message: str) -> str:
    words = _WORD.findall(message)[:_MOST_WORDS]
    # Only an HTTP status has a space. Its number is the reason, so it stays.
    return " ".join([word if word.isalpha() or " " in word or not _PARTICULAR.search(word) else "#" for word in words])


def covers(shape: str, other: str) -> bool:
    """Whether every message of the `other` shape has this one too."""
    return shape == other or (shape.endswith(ANY_WORDS) and other.startswith(shape.removesuffix(ANY_WORDS)))


def grouped(failures: Iterable[dict[str, Any]]) -> list[ErrorGroup]:
    groups: dict[tuple[str, str, str], ErrorGroup] = {}
    for failure in failures:
        stage, kind, message = failure["stage"], failure["type"], failure["message"]
        if group := groups.get(key := (stage, kind, shape := shape_of(message))):
            group.count += 1
        else:
            place = f"{failure['path']}, line {failure['line']}: " if failure.get("line") else ""
            groups[key] = ErrorGroup(stage, kind, 1, failure["index"], shown(failure["item"]), place + message, shape)
    return list(groups.values())


def merged(groups: Iterable[ErrorGroup]) -> list[ErrorGroup]:
    """Joins groups that are given in input order. The commonest comes first."""
    groups = list(groups)
    trees: dict[tuple[str, str], _Tree] = {}
    for group in groups:
        tree = trees.setdefault((group.stage, group.type), {})
        for word in group.shape.split(" "):
            tree = tree.setdefault(word, {})

    joined: dict[tuple[str, str, str], ErrorGroup] = {}
    for group in groups:
        shape = _widened(group.shape, trees[group.stage, group.type])
        if earlier := joined.get(key := (group.stage, group.type, shape)):
            earlier.count += group.count
        else:
            joined[key] = structs.replace(group, shape=shape)
    return sorted(joined.values(), key=lambda group: -group.count)[:_MOST_ERROR_GROUPS]


def _widened(shape: str, tree: _Tree) -> str:
    """The shape, up to the first word that has too many variants in the tree of all shapes."""
    words = shape.split(" ")
    for position, word in enumerate(words):
        if ANY_WORDS in tree or len(tree) > _MOST_VARIANTS:
            return " ".join([*words[:position], ANY_WORDS])
        tree = tree[word]
    return shape
