"""Opens a SQLAlchemy engine whose connections come from an Airflow hook, so that every login of the hook's works."""

import copy
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlalchemy import URL, Engine, QueuePool, create_engine, make_url

from airflow_batch.services.sql.dialects import dialect_named
from airflow_batch.services.sql.dialects.sqlite import LOCK_PATIENCE, prepare_sqlite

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
}
"""SQLAlchemy's name for each driver's package. A hook's URL does not always name the driver that the hook uses."""


def open_sqlite(url: URL) -> Engine:
    if url.query and url.database:  # Extras such as mode=ro count only in SQLite's own kind of URI.
        url = url.set(database=Path(url.database).resolve().as_uri()).update_query_dict({"uri": "true"})
    prepare_sqlite()
    # SQLite has one writer at a time, and a queue for one connection is fairer than its polling for the lock.
    arguments = {"check_same_thread": False, "isolation_level": None, "timeout": LOCK_PATIENCE}
    return create_engine(url, pool_size=1, connect_args=arguments, **_POOL)


def open_engine(hook: "DbApiHook", size: int) -> Engine:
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
        connection = unused.pop() if unused else connect()
        dialect_named(engine.dialect.name).adopt(connection, engine.dialect)
        return connection

    unused = [connect()]
    driver, options = _package(type(unused[0]).__module__), {**_POOL, "pool_size": size, "pool_pre_ping": True}
    if scheme := _SCHEMES.get(driver):
        options |= dialect_named(scheme.partition("+")[0]).engine_options(driver)
        engine = create_engine(f"{scheme}://", creator=next_connection, **options)
        return engine
    engine = hook.get_sqlalchemy_engine(options)
    if _package(engine.dialect.loaded_dbapi.__name__) == driver:
        engine = create_engine(engine.url, creator=next_connection, **options)
    else:  # SQLAlchemy has no dialect for the hook's own driver, as with Redshift's. Only the URL can serve then.
        unused.pop().close()
    return engine


def _package(module: str) -> str:
    return module.partition(".")[0]
