import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from airflow_batch.components.base import (
    UNCHANGED,
    Call,
    Component,
    Joined,
    Operation,
    Placement,
    StageContext,
    Traits,
    Verbatim,
)
from airflow_batch.formats.paths import is_url, join_path
from airflow_batch.services.sql.errors import SqlError
from airflow_batch.services.sql.statement import Statement

# Two braces also open PostgreSQL's nested arrays, as in '{{1,2},{3,4}}'.
_TEMPLATE = re.compile(r"\{\{++(?![^{}]*\}+\s*,\s*\{|[-\d\s,.]*\}\})")


class Sql(Component):
    """Runs a SQL statement on any database that has an Airflow `common.sql` hook.

    The output is the list of rows, each an object by column name, however many there are. A statement that has no
    rows leaves `record.value` alone. Each call is one transaction.

    With `bulk`, `params` is evaluated for each record and the group is one transaction. If it fails, it is rolled
    back and split, so that only the records at fault fail. The output, if the statement has rows, is each record's one
    row, or null where it has none.
    """

    conn_id: str = ""
    """The Airflow connection of the database."""
    sqlite: Annotated[str, Joined(join_path)] = ""
    """Instead of `conn_id`: the path of a local SQLite file, which is made if need be."""
    query: Annotated[str, Verbatim()] = Field(min_length=1)
    """One statement, with `:name` wherever a value goes. It is never a template."""
    params: dict[str, Any] = Field(default_factory=dict)
    """The value of each `:name`. A list fills `IN :name`; elsewhere, lists and objects are bound as JSON text."""

    isolates: ClassVar[bool] = True
    bulk_per_record: ClassVar[bool] = True
    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {
                "id": "orders",
                "component": "sql",
                "config": {
                    "conn_id": "shop",
                    "query": "SELECT id, total FROM orders WHERE total >= :least AND country IN :countries",
                    "params": {"least": "{{ input.least }}", "countries": ["DE", "FR"]},
                },
            }
        ],
        "input": {"least": 100},
    }

    @classmethod
    def problems(cls, config: Mapping[str, Any], placement: Placement) -> Iterator[tuple[str, str]]:
        query, params = config.get("query"), config.get("params", {})
        if bool(config.get("conn_id")) == bool(config.get("sqlite")):
            yield "sqlite" if "sqlite" in config else "conn_id", "Name the database by `conn_id`, or else by `sqlite`."
        if not isinstance(query, str):
            return
        if _TEMPLATE.search(query):
            yield "query", 'A query cannot hold a template. Write :name there, and "params": {"name": "{{ ... }}"}.'
        elif isinstance(params, dict) and "\\" not in query:  # Where a quotation with one ends depends on the database.
            statement = Statement(query)
            if lacking := statement.lacking(params):
                yield "params" if "params" in config else "query", lacking
            for name in params:
                if name not in statement.names and re.search(rf"'%?:{re.escape(name)}%?'", query):
                    yield "query", f"Inside quotes, :{name} is only text. Leave them out to bind the parameter."

    @classmethod
    def traits(cls, config: Mapping[str, Any]) -> Traits:
        only_reads = Statement(config["query"]).only_reads
        return Traits(effects=not only_reads, idempotent=only_reads, waits=True)

    @classmethod
    def bind(cls, context: StageContext) -> Operation:
        from airflow_batch.services.sql.database import Databases

        databases = Databases(context.config["query"], context.concurrency, context.timeout)
        if isinstance(conn_id := context.constants.get("conn_id"), str):
            databases.get(conn_id)

        def run(argument: Mapping[str, Any]) -> Any:
            config, rows = cls.parse(argument), context.new_list()
            return (
                rows.finish() if databases.get(config._database(context)).run(config.params, rows.extend) else UNCHANGED
            )

        def run_group(arguments: list[Mapping[str, Any]]) -> Any:
            database = (first := cls.parse(arguments[0]))._database(context)
            group = [argument.get("params", {}) for argument in arguments]
            for argument, params in zip(arguments, group, strict=True):
                # Parsing every record's config would slow a bulk load down.
                is_alike = (argument.get("conn_id", ""), argument.get("sqlite", "")) == (first.conn_id, first.sqlite)
                if not (is_alike and type(params) is dict) and cls.parse(argument)._database(context) != database:
                    raise SqlError("A bulk group is one transaction, so its records must have the same database.")
            return databases.get(database).run_group(group) or UNCHANGED

        bulk = context.placement.bulk
        return Call(run_group if bulk else run, context.argument, handler=databases, per_record=bulk)

    def _database(self, context: StageContext) -> str | Path:
        if is_url(self.sqlite):
            raise SqlError(f"A SQLite file must be local, which {self.sqlite} is not.")
        return _beside(context.folder, self.sqlite) if self.sqlite else self.conn_id


_beside = lru_cache(Path.joinpath)
