"""What each piece of a source reports of its columns, and what follows from the reports of all the pieces.

Findings are merged by key, and the first value of a key wins. So a thousand files that are alike leave one entry.
"""

from collections.abc import Collection, Iterator, Mapping
from hashlib import sha256
from typing import Any

import msgspec

from airflow_batch.columns import Column, Columns, LogicalType
from airflow_batch.formats.files import FileError
from airflow_batch.values import decode, encode, preview

Findings = Mapping[str, Any]

POINT, COMMA = "point", "comma"
TRUSTED_POINT = "trusted point"
"""A number such as 1.250, whose point was taken for the decimal mark though it might group thousands."""
CURRENCY = "currency "
"""Followed by a currency's sign, it names the convention of the amounts that have that sign."""
NO_TABLE: Findings = {"no table": True}
"""The finding of a file whose records may have any keys."""

_RIVALS = {
    (POINT, COMMA): 'whose decimal marks differ. Give decimal, as "." or ","',
    ("day first", "month first"): "whose days and months are in different orders. Give date_format",
}
_TWO_CURRENCIES = "which are in different currencies. To keep their signs, declare the column a string"
_NUMERIC = ("integer", "decimal", "number")


class _Entry(msgspec.Struct, array_like=True, omit_defaults=True):
    """A column in few bytes, since each piece stores all of its columns."""

    name: str
    type: LogicalType | None = "string"
    precision: int | None = None
    scale: int | None = None
    is_tentative: bool = False


def of_columns(columns: Columns, tentative: Collection[str] = ()) -> Findings:
    """The type of a `tentative` column counts only if no other finding has that column."""
    entries = [_Entry(name, each.type, each.precision, each.scale, name in tentative) for name, each in columns.items()]
    json = encode(entries)
    return {f"columns {sha256(json).hexdigest()[:16]}": decode(json)}


def of_conventions(path: str, name: str, conventions: Mapping[str, str], is_whole_file: bool) -> Findings:
    """`conventions` has the first cell of a piece's column that showed each of them."""
    entries = {convention: [path, name, convention, text[:100]] for convention, text in conventions.items()}
    if not is_whole_file or rival_cells(conventions):
        return {f"convention {encode(entry[:3]).decode()}": entry for entry in entries.values()}
    # A whole file that agrees with itself matters only to the numbers that other files leave in doubt, and to
    # their amounts, which may be in another currency.
    wanted = (COMMA,) if POINT in entries else (COMMA, TRUSTED_POINT)
    found = {f"convention {convention}": entries[convention] for convention in wanted if convention in entries}
    return found | {f"convention {currency} {name}": entries[currency] for currency in _currencies(conventions)}


def columns_in(findings: Findings) -> Columns | None:
    """The columns of all the files, in order of first appearance. None unless every file is a table."""
    if not NO_TABLE.keys().isdisjoint(findings):
        return None
    columns: dict[str, Column] = {}
    certain: set[str] = set()
    for entries in _entries(findings, "columns"):
        for entry in msgspec.convert(entries, list[_Entry]):
            name, column = entry.name, Column(entry.type, entry.precision, entry.scale)
            if entry.is_tentative:
                columns.setdefault(name, column)
            else:
                columns[name] = common_type(columns[name], column) if name in certain else column
                certain.add(name)
    return columns or None


def common_type(one: Column, other: Column) -> Column:
    """The type that holds the values of both, which is unknown if there is none."""
    if one == other:
        return one
    kinds = {one.type, other.type}
    if kinds.issubset(_NUMERIC):
        return Column(max(kinds, key=_NUMERIC.index))
    if len(kinds) == 1 or kinds == {"date", "timestamp"}:
        precision = max(one.precision or 6, other.precision or 6)
        return Column(other.type if one.type == "date" else one.type, precision if precision > 6 else None)
    return Column()


def rival_cells(conventions: Mapping[str, str]) -> tuple[str, str] | None:
    """If a column shows two conventions that exclude each other: a cell of each, and what to tell the user."""
    for rivals, advice in (*_RIVALS.items(), (_currencies(conventions)[:2], _TWO_CURRENCIES)):
        if len(rivals) == 2 and all(rival in conventions for rival in rivals):
            return " and ".join(preview(conventions[rival], 60) for rival in rivals), advice
    return None


def conflict_in(findings: Findings) -> FileError | None:
    """Why the cells cannot be trusted, though each of them could be read."""
    columns: dict[tuple[str, str], dict[str, str]] = {}
    for path, name, convention, text in _entries(findings, "convention"):
        columns.setdefault((path, name), {}).setdefault(convention, text)
    ordered = sorted(columns.items())
    for (path, name), seen in ordered:
        if rivals := rival_cells(seen):
            return FileError(f"{path}: the column {name!r} has both {', '.join(rivals)}.")
    amounts: dict[str, tuple[str, str, str]] = {}
    for (path, name), seen in ordered:
        for currency in _currencies(seen):
            first_currency, first_path, first = amounts.setdefault(name, (currency, path, seen[currency]))
            if currency != first_currency:
                return FileError(
                    f"The column {name!r} has {preview(first, 60)} in {first_path} and {preview(seen[currency], 60)} "
                    f"in {path}, {_TWO_CURRENCIES}."
                )
    commas = [(*place, seen[COMMA]) for place, seen in ordered if COMMA in seen]
    for (path, name), seen in ordered if commas else ():
        if TRUSTED_POINT in seen and POINT not in seen:
            other_path, other_name, comma = commas[0]
            other = f"the column {other_name!r}" + (f" of {other_path}" if other_path != path else "")
            return FileError(
                f"{path}: the point of {preview(seen[TRUSTED_POINT])} in the column {name!r} may group thousands, "
                f"since {'it also' if (other_path, other_name) == (path, name) else other} has {preview(comma, 60)}. "
                'Give decimal, as "." or ",".'
            )
    return None


def _currencies(conventions: Mapping[str, str]) -> list[str]:
    return [convention for convention in conventions if convention.startswith(CURRENCY)]


def _entries(findings: Findings, topic: str) -> Iterator[Any]:
    return (value for key, value in findings.items() if key.startswith(f"{topic} "))
