"""What the tables of the databases that have MERGE share."""

from collections.abc import Iterator
from typing import ClassVar

from airflow_batch.services.sql.tables.fitting import TableColumn
from airflow_batch.services.sql.tables.staging import NEW, Block
from airflow_batch.services.sql.tables.table import TargetTable


class MergingTable(TargetTable):
    """A table whose upsert is one MERGE from a staging table for each batch."""

    merge_end: ClassVar[str] = ""

    @property
    def can_stage(self) -> bool:
        return True

    def prepare_upsert(self, others: list[TableColumn]) -> None:
        super().prepare_upsert(others)
        self._rows = self.stage(self.columns, is_numbered=True) if self.can_stage else None

    def upsert(self, blocks: Iterator[Block]) -> None:
        if not self._rows:
            super().upsert(blocks)
            return
        self._rows.refill(blocks)
        changes = self.assigning({column: self.new(column) for column in self.updated})
        same_key = " AND ".join(f"airflow_batch_old.{self.quote(each.name)} = {self.new(each)}" for each in self.key)
        self.execute(
            f"MERGE INTO {self.quoted} airflow_batch_old USING {self._rows.latest} {NEW} ON ({same_key})"
            + (changes and f" WHEN MATCHED THEN UPDATE SET {changes}")
            + f" WHEN NOT MATCHED THEN INSERT ({self.listed(self.columns)}) VALUES ({self.listed(self.columns, NEW)})"
            + self.merge_end
        )
