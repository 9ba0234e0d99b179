"""The mode scd2, in which a table keeps each version of a row, with the times between which it held."""

from collections.abc import Iterator
from datetime import UTC, date, datetime

from airflow_batch.services.sql.tables.data import TableError
from airflow_batch.services.sql.tables.fitting import TableColumn
from airflow_batch.services.sql.tables.staging import Block
from airflow_batch.services.sql.tables.table import TargetTable

VALID_FROM, VALID_TO = "valid_from", "valid_to"

_HOLD_TIMES = ("timestamptz", "timestamp", "date", "text", "sqlite_number", "other")


class History:
    """Writes the versions of one point in time.

    A key has at most one version that begins at that time. If it comes again, later in the list or in a redrive, that
    version is corrected, and so the table ends up as if only the last record of each key had been loaded.
    """

    def __init__(self, table: TargetTable, start: TableColumn, end: TableColumn, as_of: datetime) -> None:
        self._table, self._start, self._end = table, start, end
        self._begins, self._ends = (table.time_literal(each, _as_held(each, as_of)) for each in (start, end))
        self.is_current = f"{table.own(end)} IS NULL"
        self._is_new = f"{table.own(start)} = {self._begins}"
        if any(key <= {column.name for column in table.key} for key in table.unique_keys()):
            raise TableError(
                f"{table.full_name} has a unique index on ({table.listed(table.key)}), so it cannot hold two versions "
                f"of a row. Add {VALID_FROM} to that index, or load a new table. See docs/databases.md."
            )
        self._rows, self._changes = table.stage(table.columns, is_numbered=True), table.stage(table.columns)
        self._refuse_if_older(as_of)

    def write(self, blocks: Iterator[Block]) -> None:
        table, changes = self._table, self._changes
        self._rows.refill(blocks)
        table.clear_staging(changes)
        differing = table.unmatched(self._rows.latest, f"{self.is_current} AND {table.same_values()}")
        table.execute(f"{table.inserting(changes.name, table.columns)} {differing}")
        table.delete_staged(changes, self._is_new)
        table.update_staged(changes.name, {self._end: self._ends}, self.is_current)
        # A version that was closed at this very time goes on if the record has come back to it.
        is_back = f"{table.own(self._end)} = {self._ends} AND {table.same_values()}"
        table.update_staged(changes.name, {self._end: "NULL"}, is_back)
        head = table.inserting(table.quoted, [*table.columns, self._start, self._end])
        opened = table.unmatched(changes.name, self.is_current, also=f", {self._begins}, NULL")
        table.execute(f"{head} {opened}")

    def close(self, condition: str) -> None:
        """Ends the versions that meet the condition. One that began at this very time never held."""
        table = self._table
        table.execute(f"DELETE FROM {table.quoted} WHERE {self._is_new} AND {condition}")
        table.execute(f"UPDATE {table.quoted} SET {table.assigning({self._end: self._ends})} WHERE {condition}")

    def _refuse_if_older(self, as_of: datetime) -> None:
        table, start, end = self._table, self._table.own(self._start), self._table.own(self._end)
        later = f"FROM {table.quoted} WHERE {start} > {self._begins} OR {end} > {self._ends}"
        if newest := table.execute(f"SELECT max(coalesce({end}, {start})) {later}{table.locking_read}").scalar():
            raise TableError(
                f"This run stands for {as_of.isoformat()}, but {table.full_name} already has history up to {newest}. "
                f"Nothing was changed, since history is only added to at its end. A current row has a null {VALID_TO}. "
                "See docs/databases.md."
            )


def _as_held(column: TableColumn, moment: datetime) -> date:
    """The time in UTC, cut to what the column keeps, so that it is found there again."""
    if column.kind not in _HOLD_TIMES:
        raise TableError(f"The mode scd2 needs the column {column.name!r} to hold dates or times.")
    moment = moment.astimezone(UTC)
    if column.kind == "date":
        return moment.date()
    if column.kind not in ("timestamp", "timestamptz"):
        return moment
    digits = 0 if column.tick else min(6 if column.limit is None else column.limit, 6)
    return moment.replace(
        second=0 if column.tick == 60 else moment.second,
        microsecond=moment.microsecond - moment.microsecond % 10 ** (6 - digits),
        tzinfo=UTC if column.kind == "timestamptz" else None,
    )
