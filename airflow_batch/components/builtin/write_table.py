"""The `write_table` component."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from airflow_batch.components.base import ConfigError, Items, ListWriter, Placement, Report, StageContext, Traits
from airflow_batch.components.database import DatabaseComponent
from airflow_batch.expressions import has_template
from airflow_batch.formats.options import ColumnType
from airflow_batch.stats import Counts

if TYPE_CHECKING:
    from airflow_batch.services.sql.tables.load import Load
    from airflow_batch.services.sql.tables.sender import Refusal

_NEEDS_KEY = "needs `key`: the columns by which a row is found."


class WriteTable(DatabaseComponent):
    """Loads a list of records into a table, in one transaction and by the database's fastest way.

    The output is `{table, count}`, and with `delete_missing` also has `deleted`. A missing table is created, with types
    that suit all the records. A row that the database refuses, or that has a value which it would cut to fit, fails
    alone and is in `stages.ID.failures`. If more rows fail than is allowed, nothing is loaded.
    """

    allowed: ClassVar[Literal["outside_loops"]] = "outside_loops"
    reports: ClassVar[tuple[str, ...]] = ("output", "stats", "failures")
    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {
                "id": "load",
                "component": "write_table",
                "config": {"data": "{{ input.orders }}", "sqlite": "shop.db", "table": "orders", "key": ["id"]},
            }
        ],
        "input": {"orders": [{"id": 1, "total": 20}, {"id": 2, "total": 35.5}]},
        "result": {"table": "orders", "count": 2},
    }

    data: Items
    """A list of objects. A key that a record lacks is null."""
    table: str = Field(min_length=1)
    """The table, or `schema.table`. Names are quoted, and find an existing one in any letter case."""
    key: list[str] | str = Field(default_factory=list)
    """The column or columns that identify a row. They are the primary key of a table that is created."""
    mode: Literal["append", "upsert", "replace", "scd2"] | None = None
    """By default `upsert` with a `key`, where the last record of a key wins, and `append` without. An append adds no
    row twice in one run. Readers see a replaced table old or new, never between. `scd2` keeps each version of a row,
    with `valid_from` and `valid_to`."""
    delete_missing: bool = False
    """Also deletes the rows whose key is not among the records, or with `scd2` closes them. Nothing is deleted if this
    or an earlier stage has left out a failed record."""
    max_removed_percent: Annotated[float, Field(ge=0, le=100)] | None = None
    """The stage fails, and changes nothing, if it would remove a greater share of the table's rows, and more than 10.
    By default 50 for `delete_missing`, and no limit for `replace`. Only 100 lets either leave the table empty."""
    columns: list[str] | dict[str, ColumnType] | None = None
    """The keys to write, in order, with or without their types. By default all, in order of first appearance."""
    new_columns: Literal["add", "ignore", "fail"] = "add"
    """What to do with a key for which an existing table has no column."""
    max_failed_records: Annotated[int, Field(ge=-1)] = 0
    """The stage fails, and loads nothing, once more rows than this fail; -1 is no limit."""

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        yield from super().problems(config, placement)
        yield from _contradictions(config)
        removes = config.get("delete_missing") or config.get("mode") == "replace" or has_template(config.get("mode"))
        if "max_removed_percent" in config and not removes:
            yield "max_removed_percent", 'It limits `delete_missing` or the mode "replace", and this stage has neither.'
        columns, key = config.get("columns"), config.get("key", [])
        if isinstance(columns, list | dict) and not has_template([columns, key]):
            for name in (name for name in _listed(key) if isinstance(name, str) and name not in columns):
                yield "columns", f"`columns` lists all that is written, so it must have the key {name!r} too."

    @classmethod
    def traits(cls, config: Mapping[str, Any]) -> Traits:
        # Even an append is idempotent, since it keeps a log of what it has added in this run.
        mode = config.get("mode") or ("upsert" if config.get("key") else "append")
        return Traits(effects=True, idempotent=True, waits=True, appends=mode == "append" or has_template(mode))

    @classmethod
    def whole_lists(cls, config: Mapping[str, Any]) -> dict[str, str]:
        setting = "delete_missing" if config.get("delete_missing") else config.get("mode") == "replace" and "replace"
        return {"data": setting} if setting and config.get("max_removed_percent") != 100 else {}

    def run(self, context: StageContext) -> Report:
        from airflow_batch.services.sql.database import Database

        started, total, load = time.monotonic(), len(self.data), self.load(context)
        with closing(Database(self.database(context), timeout=context.timeout)) as database:
            failures, deleted = load.run(database)
        failed = failures.finish()
        counts = Counts(total - len(failed), len(failed))
        output = {"table": self.table, "count": counts.succeeded} | (
            {"deleted": deleted} if self.delete_missing else {}
        )
        return Report(output, counts.stats(total, time.monotonic() - started), failed)

    def load(self, context: StageContext) -> "Load[ListWriter]":
        from airflow_batch.services.sql.tables.append_log import AppendLog
        from airflow_batch.services.sql.tables.data import Data
        from airflow_batch.services.sql.tables.load import Load

        for _, message in _contradictions(dict(self)):  # Templates may have hidden them until now.
            raise ConfigError(message)
        key, state, total = list(dict.fromkeys(_listed(self.key))), context.state, len(self.data)
        mode = self.mode or ("upsert" if key else "append")
        return Load(
            data=Data(self.data, dict.fromkeys(self.columns) if isinstance(self.columns, list) else self.columns),
            table=self.table,
            key=key,
            mode=mode,
            new_columns=self.new_columns,
            max_refused=math.inf if self.max_failed_records < 0 else self.max_failed_records,
            delete_missing=self.delete_missing,
            max_removed_percent=self.max_removed_percent,
            left_out=context.left_out,
            as_of=datetime.fromisoformat(context.as_of) if context.as_of else datetime.now(UTC),
            append_log=AppendLog(state.store, state.folder, self.table, key) if state and mode == "append" else None,
            new_list=context.new_list,
            failure=lambda refusal: _failure(refusal, context.stage_id),
            progress=lambda done: context.progress(done, total),
        )


def _contradictions(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    mode, deletes = config.get("mode"), config.get("delete_missing") is True
    if mode in ("upsert", "scd2") and not config.get("key"):
        yield "mode", f"{'An upsert' if mode == 'upsert' else 'The mode scd2'} {_NEEDS_KEY}"
    elif deletes and not config.get("key"):
        yield "delete_missing", f"`delete_missing` {_NEEDS_KEY}"
    if deletes and mode in ("append", "replace"):
        yield "delete_missing", f'`delete_missing` goes with the modes "upsert" and "scd2", and not with "{mode}".'


def _listed(key: Any) -> list[Any]:
    return key if isinstance(key, list) else [key]


def _failure(refusal: "Refusal", stage_id: str) -> dict[str, Any]:
    kind, message = type(refusal.error).__name__, str(refusal.error)
    return {"index": refusal.index, "item": refusal.record, "stage": stage_id, "type": kind, "message": message}
