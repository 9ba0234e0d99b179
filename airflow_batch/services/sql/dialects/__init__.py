"""What differs between databases, one module for each."""

from functools import cache

from airflow_batch.services.sql.dialects.base import Dialect
from airflow_batch.services.sql.dialects.mysql import MySQL
from airflow_batch.services.sql.dialects.postgres import Postgres
from airflow_batch.services.sql.dialects.sqlite import SQLite

__all__ = ["Dialect", "dialect_named"]


@cache
def dialect_named(name: str) -> Dialect:
    """The dialect for one of SQLAlchemy's names."""
    name = "mysql" if name == "mariadb" else name
    return {"postgresql": Postgres, "mysql": MySQL, "sqlite": SQLite}.get(name, Dialect)(name)
