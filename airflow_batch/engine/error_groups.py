"""Failed records, grouped by their error, so that a million of them can be shown in a few lines."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct, structs

from airflow_batch.engine.messages import shown

_MOST_ERROR_GROUPS = 50


class ErrorGroup(Struct):
    """The records that failed at one stage with one type of error, and the first of them."""

    stage: str
    type: str
    count: int
    index: int
    item: str
    message: str

    def __str__(self) -> str:
        first = f"first at record {self.index} ({self.item})"
        return f"{self.count:,} x {self.type} in {self.stage!r}, {first}: {self.message}"


def grouped(failures: Iterable[dict[str, Any]]) -> list[ErrorGroup]:
    groups: dict[tuple[str, str], ErrorGroup] = {}
    for failure in failures:
        if group := groups.get(key := (failure["stage"], failure["type"])):
            group.count += 1
        else:
            place = f"{failure['path']}, line {failure['line']}: " if "line" in failure else ""
            groups[key] = ErrorGroup(*key, 1, failure["index"], shown(failure["item"]), place + failure["message"])
    return list(groups.values())


def merged(groups: Iterable[ErrorGroup]) -> list[ErrorGroup]:
    """Joins groups that are given in input order. The commonest comes first."""
    joined: dict[tuple[str, str], ErrorGroup] = {}
    for group in groups:
        earlier = joined.get(key := (group.stage, group.type))
        joined[key] = structs.replace(earlier, count=earlier.count + group.count) if earlier else group
    return sorted(joined.values(), key=lambda group: -group.count)[:_MOST_ERROR_GROUPS]
