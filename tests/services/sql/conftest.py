"""`db` is an empty database behind the connection "test", once for each driver."""

import json
from importlib.metadata import distributions

import pytest

from airflow_batch.components.builtin.sql import Sql
from tests.services.direct import bind, table_writer
from tests.support.databases import CONNECTOR
from tests.support.mariadb import MariaDB
from tests.support.postgres import Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as postgres:
        yield postgres


@pytest.fixture(scope="session")
def mariadb():
    with MariaDB() as mariadb:
        yield mariadb


class Db:
    def __init__(self, driver):
        self.driver, self.calls = driver, []
        self.is_postgres, self.is_mysql = driver.startswith("psycopg"), driver.startswith("mysql")

    def stage(self, query, **context):
        """A function of `params`, or with `bulk` of a list of them."""
        config = {"conn_id": "test", "query": query}
        self.calls.append(call := bind(Sql, config, **context))
        if call.per_record:
            return lambda group: call.function([{**config, "params": params} for params in group])
        return lambda **params: call.function({**config, "params": params})

    def __call__(self, query, **params):
        """Runs a query in which names are in double quotes, whatever the database."""
        try:
            return self.stage(query.replace('"', "`") if self.is_mysql and "'" not in query else query)(**params)
        finally:
            self.calls.pop().handler.clean()

    def rows(self, query="SELECT * FROM t ORDER BY 1"):
        return [tuple(row.values()) for row in self(query)]

    def ids(self):
        return [row["id"] for row in self("SELECT id FROM t ORDER BY id")]


def odbc_connection(driver, request, tmp_path, monkeypatch):
    name = {"odbc-postgres": "PostgreSQL Unicode", "odbc-sqlite": "SQLite3"}[driver]
    if name not in pytest.importorskip("pyodbc", exc_type=ImportError).drivers():
        pytest.skip(f"The ODBC driver {name} is not installed")
    monkeypatch.setenv("AIRFLOW__PROVIDERS_ODBC__ALLOW_DRIVER_IN_EXTRA", "true")
    fields = {"conn_type": "odbc", "extra": {"driver": name}}
    if driver == "odbc-sqlite":
        return json.dumps({**fields, "schema": str(tmp_path / "test.db")})
    (postgres := request.getfixturevalue("postgres")).execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return postgres.connection(**fields)


@pytest.fixture(params=["sqlite", "psycopg", "psycopg2", "mysqlclient", CONNECTOR])
def db(request, connect, tmp_path, monkeypatch):
    db = Db(request.param)
    if db.is_postgres:
        postgres = request.getfixturevalue("postgres")
        postgres.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        connect(postgres.connection())
        monkeypatch.setattr("airflow.providers.postgres.hooks.postgres.USE_PSYCOPG3", db.driver == "psycopg")
    elif db.is_mysql:
        mariadb = request.getfixturevalue("mariadb")
        mariadb.execute("CREATE OR REPLACE DATABASE batch CHARACTER SET utf8mb4")
        connect(mariadb.connection(extra={"client": db.driver}))
    elif db.driver == "duckdb":
        if not any(distributions(name="apache-airflow-providers-duckdb")):
            pytest.skip("Airflow's duckdb provider is not installed")
        connect(json.dumps({"conn_type": "duckdb", "host": str(tmp_path / "test.duckdb")}))
    elif db.driver.startswith("odbc"):
        connect(odbc_connection(db.driver, request, tmp_path, monkeypatch))
    else:
        connect(f"sqlite:///{tmp_path}/test.db")
    yield db
    for call in db.calls:
        call.handler.clean()


@pytest.fixture
def write(db, tmp_path):
    return table_writer(tmp_path)
