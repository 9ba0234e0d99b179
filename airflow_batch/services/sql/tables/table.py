"""A table in any database that SQLAlchemy knows."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import date, datetime, time
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy import Connection
from sqlalchemy.exc import NoSuchTableError, SAWarning
from sqlalchemy.sql.elements import quoted_name
from sqlalchemy.types import TypeEngine

from airflow_batch.services.sql.dialects import dialect_named
from airflow_batch.services.sql.tables.data import Profile, TableError
from airflow_batch.services.sql.tables.fitting import Kind, TableColumn

Block = Sequence[Sequence[Any]]
"""Some rows, as the values of each column."""

KEY_LENGTH = 255
"""The characters of a text in a primary key, where the database needs a limit."""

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
_PARSERS: dict[Kind, Callable[[str], Any]] = {
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "timestamp": datetime.fromisoformat,
    "timestamptz": datetime.fromisoformat,
}


class _Untyped(sa.types.UserDefinedType[Any]):
    cache_ok = True


def untyped(value: Any) -> sa.ColumnElement[Any]:
    """A parameter that SQLAlchemy does not cast to the type which its Python class suggests."""
    return sa.type_coerce(value, _Untyped())


class Table:
    """It lasts for one transaction, in which `lock` comes first, then any DDL, then `prepare`, then `write`."""

    ignores_case: ClassVar[bool] = False
    """Whether `Name` and `name` are one column."""
    needs_unique_key: ClassVar[bool] = False
    """Warehouses do not enforce keys, so tables there often declare none."""

    def __init__(self, connection: Connection, name: str) -> None:
        self.connection, self.full_name = connection, name
        schema, dot, bare = name.partition(".")
        self.schema: str | None = _as_given(schema) if dot else None
        self.name: str = _as_given(bare if dot else name)
        self.quoted = ".".join(self.quote(part) for part in (self.schema, self.name) if part is not None)
        self.columns: list[TableColumn] = []
        """Those that are written."""
        self.key: list[TableColumn] = []
        """Empty unless a row with the same key is to be updated."""
        self._updates_apart = True

    @property
    def has_transactions(self) -> bool:
        return dialect_named(self.connection.dialect.name).has_transactions

    @property
    def has_savepoints(self) -> bool:
        return type(self) is not Table or self.connection.dialect.name in ("mssql", "oracle", "db2", "ibm_db_sa")

    def lock(self) -> None:
        """Makes another load of this table wait, where the two could spoil each other."""

    def existing_columns(self) -> list[TableColumn] | None:
        """None if there is no such table."""
        with warnings.catch_warnings(action="ignore", category=SAWarning):  # It warns of each type that it lacks.
            inspector = sa.inspect(self.connection)
            try:
                found = inspector.get_columns(self.name, self.schema)
            except NoSuchTableError:
                return None
        described = []
        for each in found:
            column = self.described(self._stored_name(each["name"]), each["type"])
            is_filled = each["nullable"] or any(each.get(key) for key in ("default", "identity", "computed"))
            is_required = not (is_filled or each.get("autoincrement") is True)
            described.append(TableColumn(column.name, column.kind, column.limit, column.member, is_required))
        return described

    def described(self, name: str, stored: TypeEngine[Any]) -> TableColumn:
        kind: Kind = next((kind for base, kind in _KINDS if isinstance(stored, base)), "other")
        if kind in ("timestamp", "time") and getattr(stored, "timezone", False):
            kind = "timestamptz" if kind == "timestamp" else "other"
        attribute = {"text": "length", "decimal": "scale"}.get(kind, "precision")
        return TableColumn(name, kind, getattr(stored, attribute, None))

    def create(self, profiles: dict[str, Profile], key: Sequence[str]) -> None:
        parts = [
            self._definition(name, profile, key) + (" NOT NULL" if name in key else "")
            for name, profile in profiles.items()
        ]
        if key:
            parts.append(f"PRIMARY KEY ({', '.join(map(self.quote, key))})")
        self.execute(f"CREATE TABLE {self.quoted} ({', '.join(parts)})")

    def add_column(self, name: str, profile: Profile) -> None:
        verb = "ADD" if self.connection.dialect.name in ("mssql", "oracle") else "ADD COLUMN"
        self.execute(f"ALTER TABLE {self.quoted} {verb} {self._definition(name, profile, ())}")

    def type_for(self, profile: Profile, key_columns: int) -> str:
        """A new column's type. `key_columns` is the width of the primary key, or 0 if the column is no part of it."""
        column = profile.column
        scale = column.scale if column.precision else max(min(38 - profile.whole_digits, 18), profile.places)
        types: dict[str | None, TypeEngine[Any]] = {
            "integer": sa.BigInteger(),
            "number": sa.Double(),
            "decimal": sa.Numeric(column.precision or 38, scale),
            "boolean": sa.Boolean(),
            "date": sa.Date(),
            "time": sa.Time(),
            "timestamp": sa.DateTime(),
            "timestamptz": sa.DateTime(timezone=True),
            "binary": sa.LargeBinary(),
        }
        text = sa.Unicode(KEY_LENGTH) if key_columns else sa.UnicodeText()
        return types.get(column.type, text).compile(self.connection.dialect)

    def unique_keys(self) -> list[set[str]]:
        """The columns of each unique index that covers all rows."""
        with warnings.catch_warnings(action="ignore", category=SAWarning):
            inspector, place = sa.inspect(self.connection), (self.name, self.schema)
            keys = [inspector.get_pk_constraint(*place)["constrained_columns"]]
            keys += [each["column_names"] for each in inspector.get_unique_constraints(*place)]
            keys += [
                [name or "" for name in index["column_names"]]
                for index in inspector.get_indexes(*place)
                if index["unique"] and not any(option.endswith("_where") for option in index.get("dialect_options", ()))
            ]
        return [set(key) for key in keys if key]

    def dependents(self) -> list[str]:
        """The other tables whose rows are deleted or changed along with this one's."""
        return []

    def empty(self) -> None:
        # TRUNCATE would commit on some databases, and on PostgreSQL would show an older snapshot an empty table.
        self.execute(f"DELETE FROM {self.quoted}")

    def prepare(self, columns: list[TableColumn], key: list[TableColumn], others: list[TableColumn]) -> None:
        """`others` are the table's columns that are not written."""
        self.columns, self.key = columns, key
        # A database's own upsert checks NOT NULL before it looks for the key, so it could not update such a table.
        self._updates_apart = bool(key) and any(column.is_required for column in others)
        if key and self.needs_unique_key and {column.name for column in key} not in self.unique_keys():
            names = ", ".join(self.quote(column.name) for column in key)
            raise TableError(
                f"An upsert needs a primary key or a unique index on exactly ({names}), and {self.full_name} has none. "
                "Add one, or change `key`."
            )

    def write(self, blocks: Iterator[Block]) -> None:
        for block in blocks:
            self._write_portably(block)

    def holds_any(self, block: Block) -> bool:
        """Whether any of these rows is in the table, as far as its texts and integers tell."""
        table = self.clause()
        rows = [
            sa.and_(
                sa.true(),
                *(
                    table.c[column.name] == untyped(value)
                    for column, value in zip(self.columns, row, strict=True)
                    if column.kind in ("text", "integer", "sqlite_number") and value is not None
                ),
            )
            for row in zip(*block, strict=True)
        ]
        found = self.connection.execute(sa.select(sa.literal(1)).select_from(table).where(sa.or_(*rows)).limit(1))
        return found.first() is not None

    def quote(self, name: str) -> str:
        preparer = self.connection.dialect.identifier_preparer
        closing = preparer.final_quote
        return f"{preparer.initial_quote}{name.replace(closing, closing * 2)}{closing}"

    def clause(self) -> sa.TableClause:
        return sa.table(self.name, *(sa.column(_as_given(each.name)) for each in self.columns), schema=self.schema)

    def listed(self, columns: Sequence[TableColumn]) -> str:
        return ", ".join(self.quote(column.name) for column in columns)

    def execute(self, statement: str) -> sa.CursorResult[Any]:
        """Runs a statement that has no parameters, whatever its names hold."""
        return self.connection.exec_driver_sql(statement, execution_options={"no_parameters": True})

    @property
    def updated(self) -> list[TableColumn]:
        return [column for column in self.columns if column not in self.key]

    def _write_portably(self, block: Block) -> None:
        """An upsert inserts the keys that are missing and then updates every row, so the last record of a key wins."""
        table = self.clause()
        values: dict[TableColumn, sa.BindParameter[Any]] = {
            column: sa.bindparam(f"value_{number}") for number, column in enumerate(self.columns)
        }
        names = [value.key for value in values.values()]
        rows = [dict(zip(names, row, strict=True)) for row in zip(*map(self._bound, self.columns, block), strict=True)]
        if not self.key:
            self.connection.execute(table.insert().values({column.name: values[column] for column in values}), rows)
            return
        # A parameter of its own for each use, since a database may infer another type for each.
        matches = [table.c[column.name] == sa.bindparam(f"key_{values[column].key}") for column in self.key]
        for row in rows:
            row |= {f"key_{values[column].key}": row[values[column].key] for column in self.key}
        missing = sa.select(*values.values()).where(~sa.exists().where(*matches))
        self.connection.execute(table.insert().from_select(list(table.c), missing), rows)
        if changes := {column.name: values[column] for column in self.updated}:
            self.connection.execute(table.update().where(*matches).values(changes), rows)

    def _bound(self, column: TableColumn, values: Sequence[Any]) -> Sequence[Any]:
        """Not every database reads a date from ISO 8601 text."""
        if type(self) is Table and (parse := _PARSERS.get(column.kind)):
            return [value and parse(value) for value in values]
        return values

    def _definition(self, name: str, profile: Profile, key: Sequence[str]) -> str:
        return f"{self.quote(name)} {self.type_for(profile, len(key) if name in key else 0)}"

    def _stored_name(self, reflected: str) -> str:
        """SQLAlchemy reports in lower case the names that Oracle and Snowflake store in upper case."""
        dialect: Any = self.connection.dialect
        return str(dialect.denormalize_name(reflected)) if dialect.requires_name_normalize else reflected


def _as_given(name: str) -> quoted_name:
    return quoted_name(name, quote=True)
