"""Removes the rows whose keys are not among the records."""

from airflow_batch.removals import check_removals
from airflow_batch.services.sql.tables.history import History
from airflow_batch.services.sql.tables.table import TargetTable

DEFAULT_MAX_PERCENT = 50


class MissingRows:
    """In a table that keeps `history`, the rows are the current versions, and removing one closes it."""

    def __init__(self, table: TargetTable, history: History | None) -> None:
        self._table, self._history = table, history
        self._is_current = history.is_current if history else "1 = 1"
        self.total = table.count(self._is_current)
        self.keys = table.stage(table.key)
        """Must be given all the records' keys before `remove` is called."""

    def remove(self, records: int, max_percent: float | None) -> int:
        """Returns how many were removed."""
        table = self._table
        is_missing = f"{self._is_current} AND NOT ({table.is_staged(self.keys)})"
        removed, limit = table.count(is_missing), DEFAULT_MAX_PERCENT if max_percent is None else max_percent
        check_rows_removed(table, removed, self.total, records, limit)
        if removed and self._history:
            self._history.close(is_missing)
        elif removed:
            table.execute(f"DELETE FROM {table.quoted} WHERE {is_missing}")
        return removed


def check_rows_removed(table: TargetTable, removed: int, total: int, left: int, max_percent: float | None) -> None:
    check_removals(removed, total, left, max_percent, what=f"rows of {table.full_name}", setting="max_removed_percent")
