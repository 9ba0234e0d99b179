"""Notices when paging would end after one page only because `next` looks in the wrong place."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Any

from airflow_batch.services.http.links import next_link

Path = tuple[str, ...]

_NEXT = re.compile(r"(odata)?next(page|records)?(cursor|token|url|uri|link|offset|key|marker|number)?")
_MORE = re.compile(r"(has|is)?more(results|pages|items|records|data)?|hasnext(page)?|istruncated")
_LAST = re.compile(r"done|(is)?last(page)?")
_DEPTH = 6
"""How deeply a page's objects are searched. Lists hold the items, and are not searched at all."""


def sign_of_more(page: dict[str, Any], paths: Sequence[Path]) -> str | None:
    """If the page lacks one of these fields and plainly has more: a phrase that says both."""
    if not (missing := [path for path in paths if _lacks(page, path)]):
        return None
    return (sign := next(_signs(page, missing, paths), None)) and f"has no {'.'.join(missing[0])}, but {sign}"


def _lacks(page: dict[str, Any], path: Path) -> bool:
    """A null on the way is the server's word that there is nothing, so it is no lack."""
    if path[:1] == ("headers",):
        return len(path) > 1 and path[1].lower() not in page["headers"]
    value: Any = page
    for name in path if path[:1] == ("body",) else ():
        if value is None:
            return False
        if not isinstance(value, dict) or name not in value:
            return True
        value = value[name]
    return False


def _signs(page: dict[str, Any], missing: list[Path], read: Sequence[Path]) -> Iterator[str]:
    headers = {name: value for name, value in page["headers"].items() if name != "link"}
    fields = [field for field in _fields({"body": page["body"], "headers": headers}, ()) if field[0] not in read]
    for path, value in fields:
        name = _plain(path[-1])
        if value and (_NEXT.fullmatch(name) or any(_is_near(name, _plain(wanted[-1])) for wanted in missing)):
            yield f"it has {'.'.join(path)}"
    if next_link(page["headers"].get("link", "")) is not None:
        yield "its header Link, which is headers.link, names a next page"
    for path, value in fields:
        name = _plain(path[-1])
        if (value is True and _MORE.fullmatch(name)) or (value is False and _LAST.fullmatch(name)):
            yield f"its {'.'.join(path)} is {str(value).lower()}"


def _fields(members: dict[str, Any], above: Path) -> Iterator[tuple[Path, Any]]:
    for name, value in members.items():
        if isinstance(value, dict) and len(above) < _DEPTH:
            yield from _fields(value, (*above, name))
        elif above and not isinstance(value, dict | list):
            yield (*above, name), value


def _plain(name: str) -> str:
    return re.sub(r"^x-|[^a-z0-9]", "", name.lower())


def _is_near(name: str, wanted: str) -> bool:
    # A last page may well tell its own token, or the one before it, under a name that differs by little.
    if "next" in wanted and "next" not in name:
        return False
    return SequenceMatcher(None, name, wanted).ratio() >= 0.8
