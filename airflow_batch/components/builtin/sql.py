"""The `sql` component."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from airflow_batch.components.base import (
    UNCHANGED,
    Call,
    Operation,
    Placement,
    StageContext,
    Traits,
    Verbatim,
)
from airflow_batch.components.database import DatabaseComponent
from airflow_batch.services.sql.errors import SqlError

# Two braces also open PostgreSQL's nested arrays, as in '{{1,2},{3,4}}'.
_TEMPLATE = re.compile(r"\{\{++(?![^{}]*\}+\s*,\s*\{|[-\d\s,.]*\}\})")


class Sql(DatabaseComponent):
    """Runs a SQL statement on any database that has an Airflow `common.sql` hook.

    The output is the list of rows, each an object by column name, however many there are. A statement that has no
    rows leaves `record.value` alone. Each call is one transaction.

    With `bulk`, `params` is evaluated for each record and the group is one transaction. If it fails, it is rolled
    back and split, so that only the records at fault fail. The output, if the statement has rows, is each record's one
    row, or null where it has none.
    """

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
        yield from super().problems(config, placement)
        if not isinstance(query, str):
            return
        if _TEMPLATE.search(query):
            yield "query", 'A query cannot hold a template. Write :name there, and "params": {"name": "{{ ... }}"}.'
            return
        from airflow_batch.services.sql.statement import SEVERAL_STATEMENTS, Statement

        # Which database will run it is not known yet, so a mistake counts only if it is one for each of them.
        readings = Statement.readings(query)
        if all(statement.is_script for statement in readings):
            yield "query", SEVERAL_STATEMENTS
        if not isinstance(params, dict):
            return
        if all(lacking := [statement.lacking(params) for statement in readings]):
            yield "params" if "params" in config else "query", lacking[0]
        for name in params:
            is_used = any(name in statement.names for statement in readings)
            if not is_used and re.search(rf"'%?:{re.escape(name)}%?'", query):
                yield "query", f"Inside quotes, :{name} is only text. Leave them out to bind the parameter."

    @classmethod
    def traits(cls, config: Mapping[str, Any]) -> Traits:
        from airflow_batch.services.sql.statement import Statement

        only_reads = all(statement.only_reads for statement in Statement.readings(config["query"]))
        return Traits(effects=not only_reads, idempotent=only_reads, waits=True)

    @classmethod
    def bind(cls, context: StageContext) -> Operation:
        from airflow_batch.services.sql.query import Queries

        queries = Queries(
            context.config["query"], context.concurrency, context.timeout, has_effects=context.traits.effects
        )
        if isinstance(conn_id := context.constants.get("conn_id"), str):
            queries.on(conn_id)

        def run(argument: Mapping[str, Any]) -> Any:
            config, rows = cls.parse(argument), context.new_list()
            query = queries.on(config.database(context))
            columns = query.run(config.params, rows, expects_many=not context.placement.in_loop)
            return UNCHANGED if columns is None else rows.finish(columns)

        is_one_database = all(
            name not in context.config or isinstance(context.constants.get(name), str) for name in ("conn_id", "sqlite")
        )

        def run_group(arguments: list[Mapping[str, Any]]) -> Any:
            database = (first := cls.parse(arguments[0])).database(context)
            group = [argument.get("params", {}) for argument in arguments]
            # Parsing every record's config would slow a bulk load down.
            if not (is_one_database and set(map(type, group)) == {dict}):
                named = (first.conn_id, first.sqlite)
                for argument, params in zip(arguments, group, strict=True):
                    is_alike = (argument.get("conn_id", ""), argument.get("sqlite", "")) == named
                    if not (is_alike and type(params) is dict) and cls.parse(argument).database(context) != database:
                        raise SqlError("A bulk group is one transaction, so its records must have the same database.")
            return queries.on(database).run_group(group) or UNCHANGED

        bulk = context.placement.bulk
        return Call(run_group if bulk else run, context.argument, handler=queries, per_record=bulk)
