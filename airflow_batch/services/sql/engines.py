"""Opens a SQLAlchemy engine whose connections come from an Airflow hook, so that every login of the hook's works."""

import copy
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import URL, Engine, QueuePool, create_engine, make_url
from sqlalchemy.dialects import registry

from airflow_batch.services.sql.dialects import Dialect, dialect_named
from airflow_batch.services.sql.dialects.duckdb import Session
from airflow_batch.services.sql.dialects.odbc import product_of
from airflow_batch.services.sql.dialects.sqlite import LOCK_PATIENCE, SQLite, prepare_sqlite

if TYPE_CHECKING:
    from airflow.providers.common.sql.hooks.sql import DbApiHook

_POOL: dict[str, Any] = {"poolclass": QueuePool, "max_overflow": 0, "pool_timeout": None, "hide_parameters": True}
_SCHEMES = {
    "psycopg": "postgresql+psycopg",
    "psycopg2": "postgresql+psycopg2",
    "MySQLdb": "mysql+mysqldb",
    "mysql": "mysql+mysqlconnector",
    "pymysql": "mysql+pymysql",
    "pymssql": "mssql+pymssql",
    "oracledb": "oracle+oracledb",
    "trino": "trino",
    "_duckdb": "duckdb+airflow_batch",
    "pyodbc": "odbc+airflow_batch",
    "airflow.providers.clickhousedb": "clickhousedb",
}
"""SQLAlchemy's name for each driver's package. A hook's URL does not always name the driver that the hook uses."""


for _name in ("duckdb", "odbc"):
    registry.register(f"{_name}.airflow_batch", f"airflow_batch.services.sql.dialects.{_name}", "SQLAlchemyDialect")


class Opened(NamedTuple):
    engine: Engine
    dialect: Dialect


def open_sqlite(url: URL) -> Opened:
    if url.query and url.database:  # Extras such as mode=ro count only in SQLite's own kind of URI.
        url = url.set(database=Path(url.database).resolve().as_uri()).update_query_dict({"uri": "true"})
    prepare_sqlite()
    # SQLite has one writer at a time, and a queue for one connection is fairer than its polling for the lock.
    arguments = {"check_same_thread": False, "isolation_level": None, "timeout": LOCK_PATIENCE}
    return Opened(create_engine(url, pool_size=1, connect_args=arguments, **_POOL), SQLite())


def open_engine(hook: "DbApiHook", size: int) -> Opened:
    """An engine with a pool of at most `size` connections. It connects at once, to learn which driver the hook uses."""
    described = hook.connection
    if described.conn_type == "sqlite":  # It has no login, and the hook's connections cannot pass between threads.
        return open_sqlite(make_url(hook.get_uri()))
    if described.conn_type == "postgres" and isinstance(query := described.extra_dejson.get("sqlalchemy_query"), dict):
        described.extra = json.dumps(query | described.extra_dejson)  # It may hold sslmode, and get_conn ignores it.

    def connect() -> Any:
        # Hooks keep their latest connection in an attribute, where two threads could get the same one.
        return copy.copy(hook).get_conn()

    def next_connection() -> Any:
        return unused.pop() if unused else adopted(connect())

    def adopted(connection: Any) -> Any:
        try:
            dialect.adopt(connection, engine.dialect, described.extra_dejson)
        except BaseException:
            connection.close()
            raise
        return Session(connection) if driver == "_duckdb" else connection

    first = connect()
    driver, options = _package(type(first).__module__), {**_POOL, "pool_size": size, "pool_pre_ping": True}
    if driver in _SCHEMES and not (driver == "pyodbc" and _has_odbc_dialect(hook, first)):
        url = make_url(f"{_SCHEMES[driver]}://")
    else:
        engine = hook.get_sqlalchemy_engine(dict(options))  # Hooks add to what they are given.
        if _package(engine.dialect.loaded_dbapi.__name__) != driver:
            # SQLAlchemy has no dialect for the hook's own driver, as with Redshift's. Only the URL can serve then.
            first.close()
            return Opened(engine, dialect_named(engine.dialect.name))
        url = engine.url
    dialect = dialect_named(url.get_dialect().name)
    engine = create_engine(url, creator=next_connection, **options, **dialect.engine_options(driver))
    unused = [adopted(first)]
    return Opened(engine, dialect)


def _has_odbc_dialect(hook: "DbApiHook", connection: Any) -> bool:
    """Whether the hook's URL is right. Unless it is told otherwise, it takes every database for SQL Server."""
    return "sqlalchemy_scheme" in hook.connection_extra_lower or "SQL Server" in product_of(connection)


def _package(module: str) -> str:
    """The package of a driver's module, or the provider that wraps a driver in a class of its own."""
    return ".".join(module.split(".")[: 3 if module.startswith("airflow.providers.") else 1])
