"""MySQL and MariaDB."""

import copy
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import chain
from typing import TYPE_CHECKING, Any

import msgspec
from sqlalchemy import Connection, bindparam, text
from sqlalchemy.exc import DBAPIError

from airflow_batch import dates
from airflow_batch.columns import Column
from airflow_batch.services.sql.dialects.base import Dialect, Group, Plan, cursor_of, milliseconds_until
from airflow_batch.services.sql.dialects.mysql_drivers import keep_invalid_dates, require_tls
from airflow_batch.services.sql.dialects.mysql_zone import SessionZone
from airflow_batch.services.sql.errors import (
    SqlConflictError,
    SqlConstraintError,
    SqlError,
    SqlTimeoutError,
    SqlUnavailableError,
    SqlValueError,
)
from airflow_batch.services.sql.inserts import Insert, percent_escaped
from airflow_batch.services.sql.lexing import MYSQL
from airflow_batch.services.sql.results import Field
from airflow_batch.services.sql.statement import Slot, Statement, scalar
from airflow_batch.values import decode, encode

if TYPE_CHECKING:
    from airflow_batch.services.sql.tables.table import TargetTable

_CODES: dict[type[SqlError], tuple[int, ...]] = {
    SqlConflictError: (1020, 1213),
    SqlTimeoutError: (1205, 1969, 3024, 3572),
    SqlUnavailableError: (1021, 1036, 1040, 1047, 1053, 1114, 1203, 1290, 1792, 1836, 1927, 2006, 2013, 4031),
    SqlConstraintError: (1048, 1062, 1364, 1451, 1452, 3819, 4025),
    SqlValueError: (1264, 1265, 1292, 1365, 1366, 1367, 1406, 1411, 1525, 1644, 3140),
}
_INCOMPLETE_ROLLBACK = 1196
_STATEMENT_BYTES = 1024 * 1024
"""The values in one statement. Escaping may double them, and the least `max_allowed_packet` in use is 4 MB."""

# The protocol's codes for the types of a result's columns, and its flag for a number without a sign.
_TIMESTAMP, _TIME, _BIT, _JSON, _DECIMAL, _BLOBS, _UNSIGNED = 7, 11, 16, 245, 246, range(249, 253), 32
_COLUMNS = {10: Column("date"), 12: Column("timestamp")}
_COLUMNS |= dict.fromkeys((1, 2, 3, 8, 9, 13), Column("integer")) | dict.fromkeys((4, 5), Column("number"))

_NAMED = "table_name IN :names AND ({0} = database() OR {0} IN :names)"
_COMPARISON = r"(?:<=>|<>|!=|<=|>=|[=<>])"
_COLUMN_BEFORE = re.compile(rf'([\w$]+|"+)\s*(?:{_COMPARISON}|\s(?:not\s+)?between(?:\s+\S+\s+and)?|(?<=\s))\s*$', re.I)
_COLUMN_AFTER = re.compile(rf'\s*{_COMPARISON}\s*(?:[\w$"]+\.)*([\w$]+|"+)')
_CAST_TO_TIME = re.compile(r"\s+as\s+date(time)?\b", re.I)


class MySQL(Dialect):
    syntax = MYSQL
    has_savepoints = True

    def engine_options(self, driver: str) -> dict[str, Any]:
        # mysql-connector has no escape for "%s", which date_format() uses for the seconds.
        return {"paramstyle": "pyformat"} if driver == "mysql" else {}

    def adopt(self, connection: Any, sqlalchemy_dialect: Any, extras: Mapping[str, Any]) -> None:
        require_tls(connection, extras)
        if sqlalchemy_dialect.driver == "mysqlconnector":
            # SQLAlchemy buffers its results, since this driver by default cannot close a cursor that has rows left.
            connection.can_consume_results = sqlalchemy_dialect.supports_server_side_cursors = True
        else:  # The connection's `cursor` extra may ask for rows as dictionaries.
            connection.cursorclass = sqlalchemy_dialect.loaded_dbapi.cursors.Cursor
        keep_invalid_dates(connection, sqlalchemy_dialect.driver)

    def table(self, connection: Connection, name: str) -> "TargetTable":
        from airflow_batch.services.sql.tables.mysql import MySQLTable

        return MySQLTable(connection, self, name)

    def begin(self, connection: Connection, *, writes: bool, deadline: float) -> None:
        if deadline < math.inf:
            limit = milliseconds_until(deadline)
            setting = (
                f"max_statement_time = {limit / 1000}" if is_mariadb(connection) else f"max_execution_time = {limit}"
            )
            connection.exec_driver_sql(f"SET SESSION {setting}")

    def mark_start(self, connection: Connection) -> None:
        connection.exec_driver_sql("SAVEPOINT airflow_batch")

    def undo(self, connection: Connection, error: SqlError) -> bool:
        try:
            connection.exec_driver_sql("ROLLBACK TO SAVEPOINT airflow_batch")
        except DBAPIError:
            # Either a deadlock has rolled everything back, or a procedure or DDL has committed.
            if connection.invalidated:
                raise
            return isinstance(error, SqlConflictError)
        return all(code != _INCOMPLETE_ROLLBACK for _, code, _ in connection.exec_driver_sql("SHOW WARNINGS"))

    def plan(self, connection: Connection, statement: Statement) -> Plan:
        return _Plan(connection, statement)

    def classify(self, error: BaseException) -> type[SqlError]:
        code = error.args[0] if error.args else None
        return next((kind for kind, codes in _CODES.items() if code in codes), None) or super().classify(error)


class _Plan(Plan):
    """The drivers' own `executemany` rewrites a statement by a pattern that spoils any `%` after the row."""

    def __init__(self, connection: Connection, statement: Statement) -> None:
        if (
            statement.slots
            and connection.dialect.driver == "mysqlconnector"
            and re.search(r"%\(.+?\)[a-z]", statement.query)
        ):
            raise SqlError("mysql-connector takes a text such as %(name)s for a placeholder. Give it as a parameter.")
        # Any word may name a table, and one that does not costs nothing.
        names = {*re.findall(r"[\w$]+", statement.code), *re.findall(r"`([^`]+)`", statement.query)}
        is_undoable = statement.writes and not tables_without_transactions(connection, names)
        insert = Insert.of(statement)
        tail = insert and is_undoable and insert.tail_for_many("VALUES({})")
        if statement.slots:
            statement = _with_times_converted(statement, insert, _time_columns(connection, names))
        # It must be asked now, as the connection is busy while rows arrive.
        self._zone = None if statement.only_writes else SessionZone.of(connection)
        super().__init__(statement, is_undoable=is_undoable)
        self.can_execute_many = False
        aliases = {alias.lower() for alias in re.findall(r"(?i)\bas\s+`?([\w$]+)", statement.query)}
        self._json_columns = set() if statement.only_writes else json_columns(connection, names) - aliases
        self._parts: tuple[str, str, str] | None = None
        if insert and isinstance(tail, str) and not any(slot.expands for slot in statement.slots):
            start, end = insert.row
            self._row_slots = statement.slots_within(start, end)
            row = statement.render(lambda _: "%s", percent_escaped, start - 1, end + 1)
            if connection.dialect.driver != "mysqlconnector" or "%s" not in statement.query:
                self._parts = percent_escaped(statement.query[: start - 1]), row, tail

    def insert_many(self, connection: Connection, group: Group) -> bool:
        if not (self._parts and self._row_slots):
            return False
        columns = self.statement.values_of_group(self._row_slots, group)
        converted = [list(map(slot.convert, values)) for slot, values in zip(self._row_slots, columns, strict=True)]
        insert_rows(connection, *self._parts, list(zip(*converted, strict=True)))
        return True

    def fields(self, cursor: Any) -> Sequence[Field]:
        flags = getattr(cursor, "description_flags", None) or [_UNSIGNED] * len(cursor.description)
        return list(map(self._field, cursor.description, flags))

    def _field(self, description: Sequence[Any], flags: int) -> Field:
        name, code, _, _, length, scale, *_ = description
        if code == _DECIMAL:  # The length counts the point and the sign.
            return Field(Column("decimal", length and length - bool(scale) - (not flags & _UNSIGNED), scale))
        if code == _JSON or (code in _BLOBS and name.lower() in self._json_columns):
            return Field(Column("json"), _parsed_json)
        if code == _BIT:
            return Field(Column("integer"), lambda bits: int.from_bytes(bits) if type(bits) is bytes else bits)
        if code == _TIMESTAMP and self._zone:
            return Field(Column("timestamptz"), self._zone.read)
        if code == _TIME:
            return Field(None, _clock)
        return Field(_COLUMNS.get(code), None if code in _COLUMNS else _joined_set)


def is_mariadb(connection: Connection) -> bool:
    return getattr(connection.dialect, "is_mariadb", False)


def insert_rows(connection: Connection, head: str, row: str, tail: str, rows: Sequence[tuple[Any, ...]]) -> None:
    """Sends the rows in as few statements as the server's limit allows. The three texts have each `%` doubled."""
    with closing(cursor_of(connection)) as cursor:
        for part in _within_limit(rows):
            statement = head + ",".join([row] * len(part)) + tail
            if connection.dialect.driver == "mysqlconnector":
                statement = statement.replace("%%", "%")
            cursor.execute(statement, tuple(chain.from_iterable(part)))


def _within_limit(rows: Sequence[tuple[Any, ...]]) -> Iterator[Sequence[tuple[Any, ...]]]:
    if len(rows) == 1 or len(encode(rows)) <= _STATEMENT_BYTES:
        yield rows
    else:
        yield from _within_limit(rows[: len(rows) // 2])
        yield from _within_limit(rows[len(rows) // 2 :])


def tables_without_transactions(connection: Connection, names: set[str]) -> list[str]:
    """Those of the named tables that a rollback leaves as they are, such as MyISAM's."""
    query = (
        "SELECT table_name FROM information_schema.tables JOIN information_schema.engines USING (engine) "
        f"WHERE transactions = 'NO' AND {_NAMED.format('table_schema')}"
    )
    return [name for (name,) in _catalog(connection, query, names)]


def json_columns(connection: Connection, names: set[str]) -> set[str]:
    """The JSON columns of the named tables on MariaDB, where JSON is only text with a check. They are in lower case."""
    if not is_mariadb(connection):
        return set()
    query = f"SELECT check_clause FROM information_schema.check_constraints WHERE {_NAMED.format('constraint_schema')}"
    checks = (re.fullmatch(r"json_valid\(`(.*)`\)", clause) for (clause,) in _catalog(connection, query, names))
    return {check[1].replace("``", "`").lower() for check in checks if check}


def _time_columns(connection: Connection, names: set[str]) -> dict[str, str]:
    query = f"SELECT column_name, data_type FROM information_schema.columns WHERE {_NAMED.format('table_schema')}"
    found = [(name.lower(), kind) for name, kind in _catalog(connection, query, names)]
    others = {name for name, kind in found if kind not in ("date", "datetime", "timestamp")}
    return {name: kind for name, kind in found if name not in others}


def _catalog(connection: Connection, query: str, names: set[str]) -> Sequence[Any]:
    return connection.execute(text(query).bindparams(bindparam("names", sorted(names), expanding=True))).all()


def _with_times_converted(statement: Statement, insert: Insert | None, time_columns: dict[str, str]) -> Statement:
    """The server refuses a time's zone, or drops it. A value that meets no column of times stays as it is."""
    inserted = (
        {insert.slot_at(at): name for at, name in enumerate(insert.columns[: len(insert.items)])} if insert else {}
    )
    code, slots = statement.code, []
    for slot in statement.slots:
        beside = _COLUMN_BEFORE.search(code, max(slot.start - 200, 0), slot.start)
        names = [inserted.get(slot, "")]
        names += [
            statement.query[slice(*each.span(1))] for each in (beside, _COLUMN_AFTER.match(code, slot.end)) if each
        ]
        kinds = {time_columns.get(name.strip("`").lower()) for name in names} - {None}
        if kinds == {"timestamp"} and not slot.expands:
            # It is an instant, which the server expects in the session's zone.
            slots.append(Slot(slot.name, slot.start, slot.start, "COALESCE(FROM_UNIXTIME({}), ", _unix_time))
            slots.append(slot._replace(template="{})"))
        elif kinds or _CAST_TO_TIME.match(code, slot.end):
            slots.append(slot._replace(convert=_each_in_utc(slot.convert)))
        else:
            slots.append(slot)
    converted = copy.copy(statement)
    converted.slots = slots
    return converted


def zoned_time(value: Any) -> datetime | None:
    with suppress(ValueError):
        if type(value) is str and isinstance(moment := dates.read_iso(value), datetime) and moment.tzinfo:
            return moment
    return None


def _unix_time(value: Any) -> Decimal | None:
    if not (moment := zoned_time(value)):
        return None
    return Decimal((moment - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)).scaleb(-6)


def _in_utc(value: Any) -> Any:
    """A time that has a zone as UTC without one. Any other value is bound as ever."""
    moment = zoned_time(value)
    return moment.astimezone(UTC).replace(tzinfo=None).isoformat() if moment else scalar(value)


def _each_in_utc(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return _in_utc if convert is scalar else lambda members: list(map(_in_utc, convert(members)))


def _clock(length: timedelta) -> Any:
    """A TIME is mostly a time of day, but may be any duration up to 838 hours."""
    if length.days == 0:
        return (datetime.min + length).time()
    hours, rest = divmod(abs(length), timedelta(hours=1))
    return f"{'-' * (length.days < 0)}{hours:02}{(datetime.min + rest).time().isoformat()[2:]}"


def _parsed_json(value: Any) -> Any:
    with suppress(msgspec.DecodeError):
        return decode(value)
    return value


def _joined_set(value: Any) -> Any:
    """Only mysql-connector splits a SET."""
    return ",".join(sorted(value)) if type(value) is set else value
