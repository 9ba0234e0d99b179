"""A table in any database that SQLAlchemy knows."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import date, datetime, time
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy import Connection
from sqlalchemy.exc import NoSuchTableError, SAWarning
from sqlalchemy.sql.elements import quoted_name
from sqlalchemy.types import TypeEngine

from airflow_batch.services.sql.dialects import Dialect
from airflow_batch.services.sql.tables.data import Profile, TableError
from airflow_batch.services.sql.tables.fitting import Kind, TableColumn
from airflow_batch.services.sql.tables.staging import NEW, Block, Staging
from airflow_batch.values import as_decimal

KEY_LENGTH = 255
"""The characters of a text in a primary key, where the database needs a limit."""
INFERRED = "Type inferred by airflow-batch"
"""The comment by which a later load knows a column that it may widen. Tables hold it, so it must not change."""

_KINDS: list[tuple[Any, Kind]] = [
    (sa.Enum, "other"),
    (sa.String, "text"),
    (sa.Integer, "integer"),
    (sa.Float, "double"),
    (sa.Numeric, "decimal"),
    (sa.Boolean, "boolean"),
    (sa.Uuid, "uuid"),
    (sa.DateTime, "timestamp"),
    (sa.Date, "date"),
    (sa.Time, "time"),
    ((sa.LargeBinary, sa.BINARY, sa.VARBINARY), "binary"),
    (sa.JSON, "json"),
]
_SQLALCHEMY_TYPES: dict[str | None, TypeEngine[Any]] = {
    "integer": sa.BigInteger(),
    "number": sa.Double(),
    "boolean": sa.Boolean(),
    "date": sa.Date(),
    "time": sa.Time(),
    "timestamp": sa.DateTime(),
    "timestamptz": sa.DateTime(timezone=True),
    "binary": sa.LargeBinary(),
}

Binders = Mapping[Kind, Callable[[Any], Any]]


class TargetTable:
    """The table of one load, for one transaction: `lock` and `find`, any DDL, `prepare`, the rows, and `finish`.

    Its statements are standard SQL where there is a standard. A subclass has what its database spells otherwise.
    """

    ignores_case: ClassVar[bool] = False
    """Whether `Name` and `name` cannot both be columns."""
    needs_unique_key: ClassVar[bool] = False
    """Warehouses do not enforce keys, so tables there often declare none."""
    types: ClassVar[Mapping[str | None, str]] = {}
    """The type of a new column, by its logical type. SQLAlchemy chooses those that are not here."""
    widened_type: ClassVar[str | None] = None
    """What a column of whole numbers becomes when it must hold decimals. None if it cannot be changed."""
    binders: ClassVar[Binders] = {
        "decimal": as_decimal,
        "date": date.fromisoformat,
        "time": time.fromisoformat,
        "timestamp": datetime.fromisoformat,
        "timestamptz": datetime.fromisoformat,
    }
    """What makes a parameter of a value, since not every database reads ISO 8601 or takes a float's digits."""
    adding_a_column: ClassVar[str] = "ADD COLUMN"
    locking_read: ClassVar[str] = ""
    """What makes a SELECT wait for other loads of the table, where `lock` does not."""

    def __init__(self, connection: Connection, dialect: Dialect, name: str) -> None:
        self.connection, self.dialect, self.full_name = connection, dialect, name
        schema, dot, bare = name.partition(".")
        self.schema: str | None = schema if dot else None
        self.name = bare if dot else name
        self.columns: list[TableColumn] = []
        """Those that are written."""
        self.key: list[TableColumn] = []
        self._stagings: list[Staging] = []

    # What the table is like

    @property
    def has_transactions(self) -> bool:
        return self.dialect.has_transactions

    def lock(self) -> None:
        """Makes another load of this table wait, where the two could spoil each other."""

    def find(self) -> list[TableColumn] | None:
        """The table's columns, or None if there is no such table, even in another letter case."""
        self.find_schema()
        if (columns := self.existing_columns()) is not None:
            return columns
        if name := match_name(self.name, self.table_names()):
            self.name = name
            return self.existing_columns()
        return None

    def find_schema(self) -> str | None:
        if self.schema is not None:
            self.schema = match_name(self.schema, self.schema_names()) or self.schema
        return self.schema

    def schema_names(self) -> list[str]:
        return list(map(self._stored_name, sa.inspect(self.connection).get_schema_names()))

    def table_names(self) -> list[str]:
        inspector, schema = sa.inspect(self.connection), self._place[1]
        if self.schema is not None and self.schema not in self.schema_names():
            return []
        return list(map(self._stored_name, inspector.get_table_names(schema) + inspector.get_view_names(schema)))

    def existing_columns(self) -> list[TableColumn] | None:
        """None if there is no table of this very name."""
        with self._inspecting() as inspector:
            try:
                found = inspector.get_columns(*self._place)
            except NoSuchTableError:
                return None
        return [self.reflected(each) for each in found] or None

    def reflected(self, found: Mapping[str, Any]) -> TableColumn:
        """What SQLAlchemy's inspector says of a column."""
        column = self.described(self._stored_name(found["name"]), found["type"])
        is_filled = any(found.get(key) for key in ("nullable", "default", "identity", "computed"))
        return replace(
            column,
            is_required=not (is_filled or found.get("autoincrement") is True),
            is_generated=column.is_generated or "computed" in found,
            is_identity=bool((found.get("identity") or {}).get("always")),
            can_widen=found.get("comment") == INFERRED and isinstance(found["type"], sa.BigInteger),
        )

    def described(self, name: str, stored: TypeEngine[Any]) -> TableColumn:
        kind: Kind = next((kind for base, kind in _KINDS if isinstance(stored, base)), "other")
        if kind in ("timestamp", "time") and getattr(stored, "timezone", False):
            kind = "timestamptz" if kind == "timestamp" else "other"
        attribute = {"text": "length", "decimal": "scale"}.get(kind, "precision")
        return TableColumn(name, kind, getattr(stored, attribute, None))

    def unique_keys(self) -> list[set[str]]:
        """The columns of each unique index that covers all rows."""
        with self._inspecting() as inspector:
            keys = [inspector.get_pk_constraint(*self._place)["constrained_columns"]]
            with suppress(NotImplementedError):  # SQL Server's are among its indexes.
                keys += [each["column_names"] for each in inspector.get_unique_constraints(*self._place)]
            keys += [
                [name or "" for name in index["column_names"]]
                for index in inspector.get_indexes(*self._place)
                if index["unique"] and not any(option.endswith("_where") for option in index.get("dialect_options", ()))
            ]
        return [set(map(self._stored_name, key)) for key in keys if key]

    def dependents(self) -> list[str]:
        """The other tables whose rows are deleted or changed along with this one's."""
        return []

    def count(self, condition: str = "1 = 1") -> int:
        return int(self.execute(f"SELECT count(*) FROM {self.quoted} WHERE {condition}").scalar_one())

    def holds_any(self, block: Block) -> bool:
        """Whether any of these rows is in the table, as far as its texts and integers tell."""
        telling = [at for at, column in enumerate(self.columns) if column.kind in ("text", "integer", "sqlite_number")]
        for row in zip(*block, strict=True):
            values = {self.columns[at]: row[at] for at in telling if row[at] is not None}
            if self._has_row(list(values), list(values.values())):
                return True
        return False

    # DDL

    def create(self, profiles: dict[str, Profile], key: Sequence[str]) -> None:
        parts = [self.definition(name, profile, key) for name, profile in profiles.items()]
        self.execute(f"CREATE TABLE {self.quoted} {self.layout(parts, ', '.join(map(self.quote, key)))}")
        for name, profile in profiles.items():
            self._mark_if_inferred(name, profile)

    def layout(self, definitions: list[str], key: str) -> str:
        """What follows the name in CREATE TABLE."""
        return f"({', '.join([*definitions, f'PRIMARY KEY ({key})'] if key else definitions)})"

    def add_column(self, name: str, profile: Profile) -> None:
        self.execute(f"ALTER TABLE {self.quoted} {self.adding_a_column} {self.definition(name, profile, ())}")
        self._mark_if_inferred(name, profile)

    def definition(self, name: str, profile: Profile, key: Sequence[str]) -> str:
        if name in key:
            return f"{self.quote(name)} {self.type_for(profile, len(key))} NOT NULL"
        return f"{self.quote(name)} {self.type_for(profile, 0)}"

    def type_for(self, profile: Profile, key_columns: int) -> str:
        """A new column's type. `key_columns` is the width of the primary key, or 0 if the column is no part of it."""
        column = profile.column
        if column.type in self.types:
            return self.types[column.type]
        if column.type == "decimal":
            scale = column.scale if column.precision else max(min(38 - profile.whole_digits, 18), profile.places)
            return f"DECIMAL({column.precision or 38}, {scale or 0})"
        if known := _SQLALCHEMY_TYPES.get(column.type):
            return known.compile(self.connection.dialect)
        return self.text_type(is_key=bool(key_columns))

    def text_type(self, *, is_key: bool) -> str:
        return (sa.Unicode(KEY_LENGTH) if is_key else sa.UnicodeText()).compile(self.connection.dialect)

    def mark(self, name: str) -> None:
        """Gives a new column the comment `INFERRED`."""
        self.execute(f"COMMENT ON COLUMN {self.quoted}.{self.quote(name)} IS '{INFERRED}'")

    def widen(self, column: TableColumn) -> None:
        self.execute(f"ALTER TABLE {self.quoted} ALTER {self.quote(column.name)} SET DATA TYPE {self.widened_type}")

    # Rows

    def prepare(self, columns: list[TableColumn], key: list[TableColumn]) -> None:
        self.columns, self.key = columns, key

    def prepare_upsert(self, others: list[TableColumn]) -> None:
        """`others` are the table's columns that are not written."""
        # A database's own upsert checks NOT NULL before it looks for the key, so it could not update such a table.
        self._updates_apart = any(column.is_required for column in others)
        if self.needs_unique_key and {column.name for column in self.key} not in self.unique_keys():
            raise TableError(
                f"An upsert needs a primary key or a unique index on exactly ({self.listed(self.key)}), and "
                f"{self.full_name} has none. Add one, or change `key`."
            )

    def append(self, blocks: Iterator[Block]) -> None:
        self.insert(self.quoted, self.columns, blocks)

    def insert(self, table: str, columns: Sequence[TableColumn], blocks: Iterable[Block], tail: str = "") -> None:
        """Adds rows to this table or a staging table. `tail` is a clause for conflicts."""
        values = ", ".join(map(self.parameter, columns, names := _parameter_names(columns)))
        statement = sa.text(f"{_escaped(self.inserting(table, columns))} VALUES ({values}){_escaped(tail)}")
        for block in blocks:
            rows = zip(*map(self.bound, columns, block), strict=True)
            self.connection.execute(statement, [dict(zip(names, row, strict=True)) for row in rows]).close()

    def upsert(self, blocks: Iterator[Block]) -> None:
        """Looks each row up, and then updates or inserts it, which any database can do."""
        update = f"UPDATE {_escaped(self.quoted)} SET {self._equations(self.updated, ', ')} WHERE "
        statement = sa.text(update + self._equations(self.key, " AND ", start=len(self.updated)))
        for block in blocks:
            for row in zip(*block, strict=True):
                values = dict(zip(self.columns, row, strict=True))
                if not self._has_row(self.key, [values[column] for column in self.key], self.locking_read):
                    self.insert(self.quoted, self.columns, [[[value] for value in row]])
                elif self.updated:
                    columns = [*self.updated, *self.key]
                    self.connection.execute(statement, self._parameters(columns, map(values.get, columns))).close()

    def empty(self) -> None:
        # TRUNCATE would commit on some databases, and on PostgreSQL would show an older snapshot an empty table.
        self.execute(f"DELETE FROM {self.quoted}")

    def finish(self) -> None:
        """Ends a load whose rows are all in."""
        for staging in self._stagings:
            self.drop_staging(staging)

    def bound(self, column: TableColumn, values: Sequence[Any]) -> Sequence[Any]:
        bind = self.binders.get(column.kind)
        return [value if value is None else bind(value) for value in values] if bind else values

    def parameter(self, column: TableColumn, name: str) -> str:
        return f":{name}"

    def inserting(self, table: str, columns: Sequence[TableColumn]) -> str:
        return f"INSERT INTO {table} ({self.listed(columns)})"

    # Comparing staged rows with the table's

    def stage(self, columns: Sequence[TableColumn], *, is_numbered: bool = False) -> Staging:
        """A new staging table. On some databases making one commits, so all are made before any row is changed."""
        self._stagings.append(staging := Staging(self, columns, is_numbered=is_numbered))
        return staging

    def create_staging(self, name: str, staging: Staging) -> str:
        """Creates a temporary table with the columns of `staging.model`, and returns how statements name it."""
        self.execute(f"CREATE TEMPORARY TABLE {name} AS {staging.model}")
        return name

    def clear_staging(self, staging: Staging) -> None:
        self.execute(f"DELETE FROM {staging.name}")

    def drop_staging(self, staging: Staging) -> None:
        self.execute(f"DROP TABLE {staging.name}")

    def update_staged(self, rows: str, assignments: Mapping[TableColumn, str], condition: str) -> None:
        """Updates the rows whose keys are among the staged `rows`. The condition knows the staged row as `NEW`."""
        self.execute(
            f"UPDATE {self.quoted} SET {self.assigning(assignments)} FROM {rows} {NEW} "
            f"WHERE {self.same_key()} AND {condition}"
        )

    def delete_staged(self, staging: Staging, condition: str) -> None:
        self.execute(f"DELETE FROM {self.quoted} WHERE {condition} AND {self.is_staged(staging)}")

    def is_staged(self, staging: Staging) -> str:
        """The condition that a row's key is in a staging table. It is never null."""
        return f"EXISTS (SELECT 1 FROM {staging.name} {NEW} WHERE {self.same_key()})"

    def unmatched(self, rows: str, condition: str = "1 = 1", also: str = "") -> str:
        """A SELECT of those `rows` for whose key no row of the table meets the condition. `also` adds columns."""
        return (
            f"SELECT {self.listed(self.columns, NEW)}{also} FROM {rows} {NEW} LEFT JOIN {self.quoted} "
            f"ON {self.same_key()} AND {condition} WHERE {self.own(self.key[0])} IS NULL"
        )

    def same_key(self) -> str:
        return " AND ".join(f"{self.own(column)} = {self.new(column)}" for column in self.key)

    def same_values(self) -> str:
        """The condition that a row holds just what the staged one does. Unlike a key, "a" is then never "A"."""
        compared = [column for column in self.columns if column not in self.key]
        return " AND ".join(self.same(each, self.own(each), self.new(each)) for each in compared) or "1 = 1"

    def same(self, column: TableColumn, old: str, new: str) -> str:
        return f"({old} = {new} OR ({old} IS NULL AND {new} IS NULL))"

    def time_literal(self, column: TableColumn, moment: date) -> str:
        """A date or a time that suits the column as it is."""
        return f"'{moment.isoformat()}'"

    # Spelling

    @property
    def quoted(self) -> str:
        return ".".join(self.quote(part) for part in (self.schema, self.name) if part is not None)

    @property
    def updated(self) -> list[TableColumn]:
        """The columns that an upsert sets in a row which is already there."""
        return [column for column in self.columns if column not in self.key and not column.is_identity]

    @property
    def on_conflict(self) -> str:
        """The clause that makes an upsert of an INSERT, as PostgreSQL and SQLite have it."""
        changes = self.assigning({column: f"excluded.{self.quote(column.name)}" for column in self.updated})
        return f" ON CONFLICT ({self.listed(self.key)}) DO {f'UPDATE SET {changes}' if changes else 'NOTHING'}"

    def quote(self, name: str) -> str:
        preparer = self.connection.dialect.identifier_preparer
        closing = preparer.final_quote
        return f"{preparer.initial_quote}{name.replace(closing, closing * 2)}{closing}"

    def own(self, column: TableColumn) -> str:
        return f"{self.quoted}.{self.quote(column.name)}"

    def new(self, column: TableColumn) -> str:
        return f"{NEW}.{self.quote(column.name)}"

    def listed(self, columns: Sequence[TableColumn], of: str = "") -> str:
        return ", ".join(f"{of}{'.' * bool(of)}{self.quote(column.name)}" for column in columns)

    def assigning(self, assignments: Mapping[TableColumn, str]) -> str:
        return ", ".join(f"{self.quote(column.name)} = {value}" for column, value in assignments.items())

    def execute(self, statement: str) -> sa.CursorResult[Any]:
        """Runs a statement that has no parameters, whatever its names hold."""
        return self.connection.exec_driver_sql(statement, execution_options={"no_parameters": True})

    def _has_row(self, columns: Sequence[TableColumn], values: Iterable[Any], locking: str = "") -> bool:
        query = f"SELECT count(*) FROM {_escaped(self.quoted)} WHERE {self._equations(columns, ' AND ') or '1 = 1'}"
        return bool(self.connection.scalar(sa.text(query + locking), self._parameters(columns, values)))

    def _equations(self, columns: Sequence[TableColumn], separator: str, start: int = 0) -> str:
        names = _parameter_names(columns, start)
        return separator.join(
            f"{_escaped(self.quote(column.name))} = {self.parameter(column, name)}"
            for column, name in zip(columns, names, strict=True)
        )

    def _parameters(self, columns: Sequence[TableColumn], values: Iterable[Any]) -> dict[str, Any]:
        named = zip(_parameter_names(columns), columns, values, strict=True)
        return {name: self.bound(column, [value])[0] for name, column, value in named}

    def _mark_if_inferred(self, name: str, profile: Profile) -> None:
        if self.widened_type and profile.may_widen:
            self.mark(name)

    @property
    def _place(self) -> tuple[str, str | None]:
        """The name and the schema, such that SQLAlchemy leaves their letter case alone."""
        return quoted_name(self.name, quote=True), self.schema and quoted_name(self.schema, quote=True)

    @contextmanager
    def _inspecting(self) -> Iterator[sa.Inspector]:
        with warnings.catch_warnings(action="ignore", category=SAWarning):  # It warns of each type that it lacks.
            yield sa.inspect(self.connection)

    def _stored_name(self, reflected: str) -> str:
        """SQLAlchemy reports in lower case the names that Oracle and Snowflake store in upper case."""
        dialect: Any = self.connection.dialect
        return str(dialect.denormalize_name(reflected) if dialect.requires_name_normalize else reflected)


def match_name(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that is `name`, or else is so but for its letter case."""
    alike = sorted({other for other in names if other.lower() == name.lower()})
    if len(alike) > 1 and name not in alike:
        raise TableError(f"{name!r} may stand for {alike[0]!r} or for {alike[1]!r}. Write it just as one of them.")
    return name if name in alike else next(iter(alike), None)


def _parameter_names(columns: Sequence[TableColumn], start: int = 0) -> list[str]:
    return [f"value_{start + number}" for number in range(len(columns))]


def _escaped(sql: str) -> str:
    """SQLAlchemy's `text` takes any colon that is not escaped for a parameter."""
    return sql.replace(":", "\\:")
