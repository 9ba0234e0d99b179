"""Finds a path that is written without its braces, and so would be taken for plain text."""

import re
from collections.abc import Iterator
from typing import Any

from airflow_batch.expressions.references import Path

_UNBRACED = re.compile(r"\s*(?:\$?\{\s*|\$\.)?(?P<path>(?P<names>\w+(?:\.[\w-]+){1,9})(?:\[\S{0,200})?)\s*\}?\s*")


def unbraced(written: Any) -> Iterator[tuple[str, Path]]:
    """The texts that are nothing but a path, bare or in another tool's brackets, and the names on each."""
    if isinstance(written, dict):
        for member in written.values():
            yield from unbraced(member)
    elif isinstance(written, str) and (match := _UNBRACED.fullmatch(written)):
        yield match["path"].rstrip("}"), tuple(match["names"].split("."))
