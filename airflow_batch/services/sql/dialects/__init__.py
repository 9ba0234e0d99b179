"""What differs between databases: one `Dialect` for each, which also names the class that loads its tables."""

from airflow_batch.services.sql.dialects.base import Dialect
from airflow_batch.services.sql.dialects.duckdb import DuckDB
from airflow_batch.services.sql.dialects.mysql import MySQL
from airflow_batch.services.sql.dialects.odbc import Odbc
from airflow_batch.services.sql.dialects.others import (
    BigQuery,
    ClickHouse,
    Db2,
    Hive,
    Oracle,
    Presto,
    Snowflake,
    SqlServer,
)
from airflow_batch.services.sql.dialects.postgres import Postgres
from airflow_batch.services.sql.dialects.sqlite import SQLite

__all__ = ["Dialect", "dialect_named"]

_DIALECTS: dict[str, type[Dialect]] = {
    "awsathena": Presto,
    "bigquery": BigQuery,
    "clickhouse": ClickHouse,
    "clickhousedb": ClickHouse,
    "databricks": Hive,
    "db2": Db2,
    "duckdb": DuckDB,
    "hive": Hive,
    "ibm_db_sa": Db2,
    "impala": Hive,
    "mariadb": MySQL,
    "mssql": SqlServer,
    "mysql": MySQL,
    "odbc": Odbc,
    "oracle": Oracle,
    "postgresql": Postgres,
    "presto": Presto,
    "snowflake": Snowflake,
    "sqlite": SQLite,
    "trino": Presto,
}


def dialect_named(name: str) -> Dialect:
    """A new dialect for one of SQLAlchemy's names."""
    return _DIALECTS.get(name, Dialect)()
