"""Paths that are built from templates, in which a value stays a name."""

import glob
import posixpath
import re
from typing import Any

from airflow_batch.errors import BatchError
from airflow_batch.values import kind_of, preview, to_text


class PathError(BatchError):
    """A value cannot stand where a path's template puts it."""


class Name:
    """A value that must stay within one name of a path, as an item's must. It may not add a folder, or leave one."""

    def __init__(self, value: Any) -> None:
        self.text = _text_of(value)


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", path) is not None


def join_path(pieces: list[tuple[Any, bool]]) -> str:
    """The path of these pieces of text and values. A value that starts it is its base, and may lead anywhere."""
    texts = [_text_of(piece) if is_value else piece for piece, is_value in pieces]
    path, start = "".join(texts), 0
    for text, (piece, is_value) in zip(texts, pieces, strict=True):
        stop = start + len(text)
        if isinstance(piece, Name):
            name = path[path.rfind("/", 0, start) + 1 : stop] + path[stop:].partition("/")[0]
            if "/" in text or name in ("", ".", ".."):
                raise PathError(
                    f"An item's value {text!r} would {'add' if '/' in text else 'leave'} a folder in {path!r}. "
                    "Give each folder a value of its own, or change the value, as with replace()."
                )
        if is_value and stop == 0 and path.startswith("/"):
            raise PathError(f"An empty value starts the path {path!r}, which would lead to the root folder.")
        if is_value and start > 0:
            # The value is judged with the text that shares its first and last names, as in `.{{value}}`.
            folder = path[: path.rfind("/", 0, start) + 1]
            below = path[len(folder) : stop] + path[stop:].partition("/")[0]
            if posixpath.normpath(f"./{below}").partition("/")[0] == "..":
                raise PathError(f"The value {text!r} climbs out of the folder {folder or '.'!r} in a path.")
        start = stop
    return path


def join_pattern(pieces: list[tuple[Any, bool]]) -> str:
    """The same for a glob, in which only the author's own text is a pattern, unless one value is all of it."""
    path = join_path(pieces)
    if sum(is_value or piece != "" for piece, is_value in pieces) == 1:
        return path
    return "".join(glob.escape(_text_of(piece)) if is_value else piece for piece, is_value in pieces)


def _text_of(value: Any) -> str:
    if isinstance(value, Name):
        return value.text
    if kind_of(value) in ("null", "array", "object"):
        raise PathError(f"A value in a path must be text or a number, but is {preview(value)}.")
    return to_text(value)
