"""Paths that are built from templates, in which a value stays a name."""

import glob
import posixpath
import re
from typing import Any

from airflow_batch.errors import BatchError
from airflow_batch.values import kind_of, preview, to_text

NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
"""What stands for null in a folder such as `month=3`."""

_ESCAPED_BY_HIVE = re.compile(rf"""[\x00-\x1f\x7f"#%'*/:=?\\{{\[\]^]|^_(?={NULL_FOLDER[1:]}$)""")
"""The last case keeps a text that looks like null from being read as null."""


class PathError(BatchError):
    """A value cannot stand where a path's template puts it."""


class Name:
    """A value that must stay within one name of a path, as an item's must. It may not add a folder, or leave one."""

    def __init__(self, value: Any) -> None:
        self.value = value


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", path) is not None


def join_path(pieces: list[tuple[Any, bool]]) -> str:
    """The path of these pieces of text and values. A value that starts it is its base, and may lead anywhere."""
    texts = [
        _escaped(pieces, place) if _is_in_column_folder(pieces, place) else _text_of(piece)
        for place, (piece, _) in enumerate(pieces)
    ]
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


def _around(pieces: list[tuple[Any, bool]], place: int) -> tuple[str, str]:
    """The template before and after a piece, with `{}` for each value."""
    texts = ["{}" if is_value else piece for piece, is_value in pieces]
    return "".join(texts[:place]), "".join(texts[place + 1 :])


def _is_in_column_folder(pieces: list[tuple[Any, bool]], place: int) -> bool:
    """Whether a piece is an item's value in a folder of the form `name=value`, which readers take for a column."""
    if not isinstance(pieces[place][0], Name):
        return False
    before, after = _around(pieces, place)
    return "=" in before.rpartition("/")[2][1:] and "/" in after


def _escaped(pieces: list[tuple[Any, bool]], place: int) -> str:
    name, (before, after) = pieces[place][0], _around(pieces, place)
    if name.value is None and before.endswith("=") and after.startswith("/"):
        return NULL_FOLDER
    return _ESCAPED_BY_HIVE.sub(lambda found: f"%{ord(found[0]):02X}", _text_of(name))


def _text_of(value: Any) -> str:
    if isinstance(value, Name):
        value = value.value
    if kind_of(value) in ("null", "array", "object"):
        raise PathError(f"A value in a path must be text or a number, but is {preview(value)}.")
    return to_text(value)
