"""The databases whose queries need little beyond SQLAlchemy's own dialect."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sqlalchemy import Connection

from airflow_batch.services.sql.dialects.base import Dialect
from airflow_batch.services.sql.lexing import ORACLE, SQL_SERVER, Syntax

if TYPE_CHECKING:
    from airflow_batch.services.sql.tables.table import TargetTable


class SqlServer(Dialect):
    syntax = SQL_SERVER
    has_savepoints = True

    def table(self, connection: Connection, name: str) -> "TargetTable":
        from airflow_batch.services.sql.tables.sql_server import SqlServerTable

        return SqlServerTable(connection, self, name)


class Oracle(Dialect):
    syntax = ORACLE
    has_savepoints = True

    def table(self, connection: Connection, name: str) -> "TargetTable":
        from airflow_batch.services.sql.tables.oracle import OracleTable

        return OracleTable(connection, self, name)


class Snowflake(Dialect):
    syntax = Syntax(backslash_escapes=True)

    def adopt(self, connection: Any, sqlalchemy_dialect: Any, extras: Mapping[str, Any]) -> None:
        connection.autocommit(False)  # The hook leaves it on, and a rollback would then undo nothing.

    def table(self, connection: Connection, name: str) -> "TargetTable":
        from airflow_batch.services.sql.tables.snowflake import SnowflakeTable

        return SnowflakeTable(connection, self, name)


class ClickHouse(Dialect):
    syntax = Syntax(backslash_escapes=True, hash_comments=True)
    has_transactions = False

    def table(self, connection: Connection, name: str) -> "TargetTable":
        from airflow_batch.services.sql.tables.clickhouse import ClickHouseTable

        return ClickHouseTable(connection, self, name)


class Db2(Dialect):
    has_savepoints = True


class BigQuery(Dialect):
    syntax = Syntax(backslash_escapes=True, hash_comments=True)
    has_transactions = False


class Hive(Dialect):
    """Also Databricks and Impala."""

    syntax = Syntax(backslash_escapes=True)
    has_transactions = False


class Presto(Dialect):
    """Also Trino and Athena."""

    has_transactions = False
