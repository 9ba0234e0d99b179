"""Finds the names in `retry.on` that are no error's, and so would never match."""

import builtins
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from importlib import import_module

from airflow_batch.errors import BatchError

_HOMES_OF_ERRORS = ("services.http.errors", "services.sql.errors", "formats.files")


def misspelt_errors(names: list[str], *, runs_user_code: bool) -> Iterator[tuple[int, str]]:
    """Each one's place, and a suggestion. We cannot know libraries' errors, so only a likely mistake counts."""
    ours, pythons = _our_errors(), {name for name, value in vars(builtins).items() if _is_error(value)}
    for place, name in enumerate(names):
        if name in ours or name in pythons or "." in name:
            continue
        known, cutoff = (pythons, 0.9) if runs_user_code else (ours | pythons, 0.8)
        if close := get_close_matches(name, sorted(known), n=1, cutoff=cutoff):
            yield place, f"Did you mean {close[0]!r}?"
        elif not runs_user_code and not name.endswith(("Error", "Exception")):
            yield place, 'Give the name of an error class, such as "ConnectionError".'


def _is_error(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


@cache
def _our_errors() -> frozenset[str]:
    for home in _HOMES_OF_ERRORS:
        import_module(f"airflow_batch.{home}")
    return frozenset(kind.__name__ for kind in _with_subclasses(BatchError))


def _with_subclasses(kind: type[BatchError]) -> list[type[BatchError]]:
    return [kind, *(each for subclass in kind.__subclasses__() for each in _with_subclasses(subclass))]
