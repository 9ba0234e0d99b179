"""A PostgreSQL table, which is loaded by COPY."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlalchemy.types import TypeEngine

from airflow_batch.services.sql.dialects.postgres_copy import copy_text
from airflow_batch.services.sql.dialects.postgres_drivers import driver_of
from airflow_batch.services.sql.tables.data import Profile, TableError
from airflow_batch.services.sql.tables.fitting import TableColumn
from airflow_batch.services.sql.tables.staging import NEW, Block, Staging
from airflow_batch.services.sql.tables.table import TargetTable
from airflow_batch.values import to_text

log = logging.getLogger(__name__)

_NAME_BYTES = 63
_FACTS = """
    SELECT relkind IN ('r', 'p') AND NOT (relhasrules OR row_security_active(oid)) AS takes_copy,
        relhasrules OR EXISTS (
            SELECT FROM pg_trigger WHERE NOT tgisinternal
            AND (tgrelid = pg_class.oid OR tgrelid IN (SELECT relid FROM pg_partition_tree(pg_class.oid)))
        ) AS has_triggers,
        CASE WHEN has_database_privilege(current_database(), 'TEMP') THEN 'pg_temp'
            WHEN has_schema_privilege(relnamespace, 'CREATE') THEN relnamespace::regnamespace::text
        END AS staging_schema
    FROM pg_class WHERE oid = to_regclass(:table)
"""
_SEQUENCES = """
    SELECT attname AS name, seqrelid::regclass::text AS sequence, seqmax AS most,
        has_sequence_privilege(seqrelid, 'UPDATE') AND has_column_privilege(attrelid, attnum, 'SELECT') AS may_set,
        CASE WHEN has_sequence_privilege(seqrelid, 'SELECT, USAGE') THEN pg_sequence_last_value(seqrelid) END AS last
    FROM pg_attribute JOIN pg_sequence ON seqincrement > 0 AND seqrelid IN (
        SELECT refobjid FROM pg_depend JOIN pg_attrdef ON classid = 'pg_attrdef'::regclass AND objid = pg_attrdef.oid
        WHERE adrelid = attrelid AND adnum = attnum AND pg_get_expr(adbin, adrelid) ~ '^nextval[(].*regclass[)]$'
        UNION SELECT objid FROM pg_depend WHERE refobjid = attrelid AND refobjsubid = attnum AND deptype = 'i'
    )
    WHERE attrelid = to_regclass(:table) AND (atthasdef OR attidentity <> '')
"""


class PostgresTable(TargetTable):
    needs_unique_key = True
    types: ClassVar[Mapping[str | None, str]] = {
        "integer": "bigint",
        "number": "numeric",
        "decimal": "numeric",
        "binary": "bytea",
        "json": "jsonb",
        **{name: name for name in ("boolean", "date", "time", "timestamp", "timestamptz", "interval", "uuid")},
    }
    widened_type = "numeric"

    _rows: Staging | None = None
    _has_rows: bool | None = None
    """Whether an upsert may find its key in the table. None until the first batch."""

    def quote(self, name: str) -> str:
        if len(name.encode()) > _NAME_BYTES:
            raise TableError(f"PostgreSQL would cut the name {name!r} to {_NAME_BYTES} bytes. Choose a shorter one.")
        return super().quote(name)

    def lock(self) -> None:
        # Two loads would otherwise both create the table, or each replace the old rows and keep the other's.
        lock = "SELECT pg_advisory_xact_lock(hashtext('airflow_batch'), hashtext(:name))"
        self.connection.execute(sa.text(lock), {"name": self.name.lower()})

    def described(self, name: str, stored: TypeEngine[Any]) -> TableColumn:
        if isinstance(stored, postgresql.DOMAIN):
            return self.described(name, stored.data_type)
        if isinstance(stored, sa.ARRAY):
            return TableColumn(name, "array", member=self.described(name, stored.item_type))
        if isinstance(stored, postgresql.MONEY):
            return TableColumn(name, "decimal", 2)
        return TableColumn(name, "single") if isinstance(stored, sa.REAL) else super().described(name, stored)

    def type_for(self, profile: Profile, key_columns: int) -> str:
        column = profile.column
        if column.type == "decimal" and column.precision:
            return f"numeric({column.precision}, {column.scale or 0})"
        return self.types.get(column.type, "text")

    def dependents(self) -> list[str]:
        query = (
            "SELECT conrelid::regclass::text FROM pg_constraint "
            "WHERE confrelid = to_regclass(:table) AND conrelid <> confrelid AND confdeltype IN ('c', 'n', 'd')"
        )
        return list(self.connection.scalars(sa.text(query), {"table": self.quoted}))

    def prepare(self, columns: list[TableColumn], key: list[TableColumn]) -> None:
        super().prepare(columns, key)
        self.execute("SET LOCAL jit = off")  # Compiling a statement would take longer than running it for a batch.
        if columns and self._facts.staging_schema and (key or not self._facts.takes_copy):
            self._rows = self.stage(columns, is_numbered=True)

    def append(self, blocks: Iterator[Block]) -> None:
        if self._facts.takes_copy or not self._rows:
            super().append(blocks)
        else:
            self._rows.refill(blocks)
            self.execute(f"{self.inserting(self.quoted, self.columns)} {self._rows.in_order}")

    def insert(self, table: str, columns: Sequence[TableColumn], blocks: Iterable[Block], tail: str = "") -> None:
        # COPY cannot write to a view, passes over rules, and is refused under row-level security.
        if tail or (table == self.quoted and not self._facts.takes_copy):
            super().insert(table, columns, blocks, tail)
        else:
            statement = f"COPY {table} ({self.listed(columns)}) FROM STDIN"
            driver_of(self.connection).copy_in(statement, map(copy_text, blocks))

    def upsert(self, blocks: Iterator[Block]) -> None:
        if self._has_rows is None:
            self._has_rows = self.execute(f"SELECT 1 FROM {self.quoted} LIMIT 1").first() is not None
        if self._facts.takes_copy and not self._has_rows:
            # Into an empty table, an upsert is a plain COPY for as long as no key comes twice.
            self._has_rows = True  # If this fails, the load tries the same rows again.
            self.append(blocks)
            self._has_rows = False
        elif self._rows:
            self._rows.refill(blocks)
            self._merge(self._rows)
        elif self._updates_apart:
            super().upsert(blocks)
        else:
            self.insert(self.quoted, self.columns, blocks, self.on_conflict)

    def finish(self) -> None:
        super().finish()
        written = {column.name for column in self.columns if column.kind in ("integer", "decimal")}
        for each in self.connection.execute(sa.text(_SEQUENCES), {"table": self.quoted}).all():
            if each.name in written:
                self._continue_sequence(each)

    def bound(self, column: TableColumn, values: Sequence[Any]) -> Sequence[Any]:
        """As text, like the cells of COPY, so that the server reads each value as its column's type."""
        return [value if value is None or type(value) is bytes else to_text(value) for value in values]

    def inserting(self, table: str, columns: Sequence[TableColumn]) -> str:
        return f"{super().inserting(table, columns)} OVERRIDING SYSTEM VALUE"

    def create_staging(self, name: str, staging: Staging) -> str:
        """Without the TEMP privilege it is an ordinary table, which nobody sees, as it is dropped before the commit."""
        if not (schema := self._facts.staging_schema):
            raise TableError(
                f"To compare the records with {self.full_name}, the connection's user needs the TEMP privilege on the "
                "database, or CREATE on the table's schema."
            )
        kind = "TEMPORARY" if schema == "pg_temp" else "UNLOGGED"
        self.execute(f"CREATE {kind} TABLE {schema}.{name} AS {staging.model}")
        return f"{schema}.{name}"

    def clear_staging(self, staging: Staging) -> None:
        self.execute(f"TRUNCATE {staging.name}")

    def same(self, column: TableColumn, old: str, new: str) -> str:
        # Some types have no equality, and that of citext or of a collation may pass over letter case.
        casts = {"json": "::jsonb", **dict.fromkeys(("text", "array", "other"), '::text COLLATE "C"')}
        cast = casts.get(column.kind, "")
        return f"{old}{cast} IS NOT DISTINCT FROM {new}{cast}"

    @cached_property
    def _facts(self) -> Any:
        return self.connection.execute(sa.text(_FACTS), {"table": self.quoted}).one()

    def _merge(self, rows: Staging) -> None:
        insert = self.inserting(self.quoted, self.columns)
        # Rewriting a row as it is costs several times as much as comparing it, and only a trigger could tell.
        old, new = (f"ROW({self.listed(self.updated, of)})" for of in (self.quoted, NEW))
        is_unchanged = "false" if self._facts.has_triggers else f"record_image_eq({old}, {new})"
        if not self._updates_apart:
            self.execute(f"{insert} {self.unmatched(rows.latest, is_unchanged)}{self.on_conflict}")
            return
        if self.updated:
            changes = {column: self.new(column) for column in self.updated}
            self.update_staged(rows.latest, changes, f"NOT {is_unchanged}")
        self.execute(f"{insert} {self.unmatched(rows.latest)}")

    def _continue_sequence(self, found: Any) -> None:
        """Moves a column's sequence past the ids that were loaded, or the application's next insert would collide."""
        if not found.may_set:
            log.warning(
                "Ids were loaded into %s, but this user may not move its sequence past them. Grant UPDATE on %s.",
                self.full_name,
                found.sequence,
            )
            return
        column = self.quote(found.name)
        highest = self.execute(f"SELECT max({column}) FROM {self.quoted} WHERE {column} <= {found.most}").scalar()
        if highest is not None and (found.last is None or highest > found.last):
            # With nextval, it cannot be set back behind what the application has drawn meanwhile.
            move = "SELECT setval(id, greatest(:id, nextval(id))) FROM to_regclass(:name) AS id"
            self.connection.execute(sa.text(move), {"name": found.sequence, "id": int(highest)})
