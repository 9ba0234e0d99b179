"""Marks that choose the drivers on which a test's `db` fixture runs."""

import pytest


def on(*drivers):
    return pytest.mark.parametrize("db", drivers, indirect=True)


ON_POSTGRES = on("psycopg", "psycopg2")
CONNECTOR = pytest.param("mysql-connector-python", marks=pytest.mark.slow)
ON_MYSQL = on("mysqlclient", CONNECTOR)
ON_EACH_DATABASE = on("sqlite", "psycopg", "mysqlclient")


def slow(*drivers):
    return [pytest.param(driver, marks=pytest.mark.slow) for driver in drivers]


ON_EVERY_KIND = on("sqlite", "psycopg", *slow("mysqlclient", "duckdb", "odbc-postgres", "odbc-sqlite"))
"""Each class of table that runs here and can roll back."""
