"""Finds a table's column for each key of the records, and makes or widens the columns that need it."""

from collections.abc import Mapping, Sequence
from typing import Literal

from airflow_batch.errors import did_you_mean, plural
from airflow_batch.services.sql.tables.data import Data, TableError
from airflow_batch.services.sql.tables.fitting import FractionError, MisfitError, TableColumn, fitter
from airflow_batch.services.sql.tables.table import TargetTable, match_name

NewColumns = Literal["add", "ignore", "fail"]


def matched(names: Sequence[str], existing: Sequence[TableColumn]) -> dict[str, TableColumn]:
    """The column of each name that has one, in whatever letter case."""
    columns, found = {column.name: column for column in existing}, dict[str, str]()
    for name in names:
        if (stored := name if name in columns else match_name(name, columns)) is not None:
            if stored in found:
                raise _two_for_one(found[stored], name)
            found[stored] = name
    return {name: columns[stored] for stored, name in found.items()}


def refuse_alike(table: TargetTable, names: Sequence[str]) -> None:
    first: dict[str, str] = {}
    for name in names if table.ignores_case else ():
        if first.setdefault(name.lower(), name) != name:
            raise _two_for_one(first[name.lower()], name)


def add_missing(
    table: TargetTable, existing: list[TableColumn], data: Data, key: Sequence[str], new_columns: NewColumns
) -> list[TableColumn]:
    """Deals with the keys for which the table has no column, and returns all the columns that it then has."""
    found = matched(data.names, existing)
    if not (missing := [name for name in data.names if name not in found]):
        return existing
    is_refused = new_columns == "fail" or (new_columns == "ignore" and not found)
    require(table, [name for name in missing if is_refused or name in key], existing)
    if new_columns == "ignore":
        return existing
    for name, profile in data.profiles(missing).items():
        table.add_column(name, profile)
    return table.existing_columns() or []


def require(table: TargetTable, names: Sequence[str], existing: Sequence[TableColumn], reason: str = "") -> None:
    found = matched(names, existing)
    if lacking := [name for name in names if name not in found]:
        hint = reason or did_you_mean(lacking[0], [column.name for column in existing])
        listed = f"{plural('column', len(lacking))} {', '.join(map(repr, lacking))}"
        raise TableError(f"{table.full_name} has no {listed}. {hint}".strip())


def too_narrow(data: Data, columns: Mapping[str, TableColumn]) -> list[TableColumn]:
    """Those of the columns that may be widened for which some record has a number that is not whole."""
    fitters = {name: fitter(column, data.column(name).type) for name, column in columns.items() if column.can_widen}
    found = []
    for block in data.blocks():
        for name, values in zip(list(fitters), data.columns_of(block, list(fitters), {}), strict=True):
            for value in () if fitters[name].passes(values) else filter(None, values):
                try:
                    fitters[name].fit(value)
                except FractionError:
                    found.append(columns[name])
                    del fitters[name]
                    break
                except MisfitError:
                    continue
        if not fitters:
            break
    return found


def _two_for_one(first: str, second: str) -> TableError:
    return TableError(f"The keys {first!r} and {second!r} would fill one column. Rename one of them.")
