"""What differs between psycopg 3 and psycopg2: adapting values, and COPY."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sqlalchemy import Connection

from airflow_batch.services.sql.dialects import postgres_types as types
from airflow_batch.values import decode

_CHUNK_BYTES = 32 * 1024
"""Small enough for its cells to stay in the CPU's cache."""


class Driver(ABC):
    def __init__(self, connection: Any) -> None:
        self._connection = connection

    @abstractmethod
    def set_up(self) -> None:
        """Undoes the extras that would get in the way, and makes numbers, JSON and intervals travel exactly."""

    @abstractmethod
    def with_literals(self, query: str, values: Mapping[str, Any]) -> str:
        """A query in which the driver has put each value, quoted, in the place of its `%(name)s`."""

    @abstractmethod
    def loader(self, type_code: int) -> Callable[[bytes], Any]:
        """What makes a Python value of the server's text for one of this type."""

    @abstractmethod
    def copy_out(self, statement: str, take: Callable[[bytes], None]) -> None:
        """Hands whole rows to `take`, many at a time."""

    @abstractmethod
    def copy_in(self, statement: str, pieces: Iterator[bytes]) -> None:
        """Sends each piece as it is made, so that the server works while the next one is."""


class Psycopg(Driver):
    def set_up(self) -> None:
        from psycopg.adapt import Dumper, Loader
        from psycopg.rows import tuple_row
        from psycopg.types.json import set_json_loads

        class FloatDumper(Dumper):
            """As a float8, a number would keep only 15 digits on its way into a numeric column."""

            oid = types.NUMERIC

            def dump(self, value: float) -> bytes:
                return repr(value).encode()

            def quote(self, value: float) -> bytes:
                return b"(%a)" % value

        class IntervalLoader(Loader):
            def load(self, data: Any) -> str:
                return types.read_interval(str(data, "ascii"))

        connection = self._connection
        connection.row_factory = tuple_row
        # A prepared statement belongs to a session. Behind a pooler, its name may stand for another client's.
        connection.prepare_threshold = None
        connection.adapters.register_dumper(float, FloatDumper)
        connection.adapters.register_loader(types.INTERVAL, IntervalLoader)
        set_json_loads(decode, connection)
        if connection.info.encoding != "utf-8":
            connection.execute("SET client_encoding TO UTF8")
            connection.commit()
        connection.autocommit = False

    def with_literals(self, query: str, values: Mapping[str, Any]) -> str:
        from psycopg import ClientCursor

        return ClientCursor(self._connection).mogrify(query, values)

    def loader(self, type_code: int) -> Callable[[bytes], Any]:
        from psycopg.adapt import Transformer
        from psycopg.pq import Format

        return Transformer(self._connection).get_loader(type_code, Format.TEXT).load

    def copy_out(self, statement: str, take: Callable[[bytes], None]) -> None:
        from psycopg import errors, pq

        libpq, chunk = self._connection.pgconn, bytearray()
        next_row = libpq.get_copy_data
        with self._connection.cursor() as cursor, cursor.copy(statement) as copy:
            # `read` can wait but is slow, so the rows that have arrived with each of its own are taken from libpq.
            while row := copy.read():
                size = len(row)
                while size > 0:
                    chunk += row
                    size, row = next_row(1)
                if size < 0:
                    result, *_ = iter(libpq.get_result, None)
                    if result.status != pq.ExecStatus.COMMAND_OK:
                        raise errors.error_from_result(result)
                    break
                if len(chunk) > _CHUNK_BYTES:
                    take(bytes(chunk))
                    chunk.clear()
        if chunk:
            take(bytes(chunk))

    def copy_in(self, statement: str, pieces: Iterator[bytes]) -> None:
        with self._connection.cursor() as cursor, cursor.copy(statement) as copy:
            for piece in pieces:
                copy.write(piece)


class Psycopg2(Driver):
    def set_up(self) -> None:
        from psycopg2 import extensions, extras

        connection = self._connection
        connection.cursor_factory = None
        connection.set_client_encoding("UTF8")
        one = extensions.new_type((types.INTERVAL,), "INTERVAL", lambda text, _: text and types.read_interval(text))
        for caster in (one, extensions.new_array_type((types.INTERVAL_ARRAY,), "INTERVAL[]", one)):
            extensions.register_type(caster, connection)
        extras.register_default_json(connection, loads=decode)
        extras.register_default_jsonb(connection, loads=decode)

    def with_literals(self, query: str, values: Mapping[str, Any]) -> str:
        return str(self._connection.cursor().mogrify(query, values), "utf-8")

    def loader(self, type_code: int) -> Callable[[bytes], Any]:
        cast = self._connection.cursor().cast
        return lambda text: cast(type_code, text.decode())

    def copy_out(self, statement: str, take: Callable[[bytes], None]) -> None:
        chunk, cancel = bytearray(), self._connection.cancel

        class Rows:
            def write(self, row: bytes) -> None:
                chunk.extend(row)
                if len(chunk) > _CHUNK_BYTES:
                    try:
                        take(bytes(chunk))
                    except BaseException:
                        cancel()  # Or the driver would wait for all the other rows.
                        raise
                    chunk.clear()

        with self._connection.cursor() as cursor:
            cursor.copy_expert(statement, Rows())
        if chunk:
            take(bytes(chunk))

    def copy_in(self, statement: str, pieces: Iterator[bytes]) -> None:
        failures: list[BaseException] = []

        class Pieces(io.RawIOBase):
            def read(self, size: int = -1) -> bytes:
                try:
                    return next(filter(None, pieces), b"")
                except BaseException as error:
                    failures.append(error)
                    raise

        try:
            with self._connection.cursor() as cursor:
                cursor.copy_expert(statement, Pieces())
        finally:
            if failures:  # The driver has turned it into a cancelled query.
                raise failures[0] from None


def driver_named(name: str) -> type[Driver] | None:
    drivers: dict[str, type[Driver]] = {"psycopg": Psycopg, "psycopg2": Psycopg2}
    return drivers.get(name)


def driver_of(connection: Connection) -> Driver:
    driver = driver_named(connection.dialect.driver)
    assert driver is not None
    return driver(connection.connection.driver_connection)
