"""A temporary table with some of a target table's columns, so that the database compares values as it stores them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from airflow_batch.services.sql.tables.fitting import TableColumn

if TYPE_CHECKING:
    from airflow_batch.services.sql.tables.table import TargetTable

Block = Sequence[Sequence[Any]]
"""Some rows, as the values of each column."""

NEW = "airflow_batch_new"
"""What statements call a staged row."""

_POSITION = TableColumn("airflow_batch_position", "integer")


class Staging:
    def __init__(self, table: "TargetTable", columns: Sequence[TableColumn], *, is_numbered: bool) -> None:
        """If it `is_numbered`, each row also has its position, by which the last one of a key is known."""
        self._table, self.columns, self._is_numbered = table, list(columns), is_numbered
        # Each database has its own cast to an integer, but all make such a column of a literal.
        self.selected = table.listed(columns) + f", 1000000000 AS {table.quote(_POSITION.name)}" * is_numbered
        self.model = f"SELECT {self.selected} FROM {table.quoted} WHERE 1 = 0"
        """A query that has its columns, and no rows."""
        self.name = table.create_staging(f"airflow_batch_{os.urandom(6).hex()}", self)

    def add(self, blocks: Iterable[Block]) -> None:
        if self._is_numbered:
            self._table.insert(self.name, [*self.columns, _POSITION], _numbered(blocks))
        else:
            self._table.insert(self.name, self.columns, blocks)

    def refill(self, blocks: Iterable[Block]) -> None:
        self._table.clear_staging(self)
        self.add(blocks)

    @property
    def latest(self) -> str:
        """A subquery with the last row of each key."""
        table, columns = self._table, self._table.listed(self.columns)
        rank = f"row_number() OVER (PARTITION BY {table.listed(table.key)} ORDER BY {table.quote(_POSITION.name)} DESC)"
        ranked = f"SELECT {columns}, {rank} AS airflow_batch_rank FROM {self.name}"
        return f"(SELECT {columns} FROM ({ranked}) airflow_batch_ranked WHERE airflow_batch_rank = 1)"

    @property
    def in_order(self) -> str:
        """A query of all its rows, as they were added."""
        table = self._table
        return f"SELECT {table.listed(self.columns)} FROM {self.name} ORDER BY {table.quote(_POSITION.name)}"


def _numbered(blocks: Iterable[Block]) -> Iterator[Block]:
    end = 0
    for block in blocks:
        yield [*block, list(range(end, end := end + len(block[0])))]
