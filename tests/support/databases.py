"""Marks that choose the drivers on which a test's `db` fixture runs."""

import pytest


def on(*drivers):
    return pytest.mark.parametrize("db", drivers, indirect=True)


ON_POSTGRES = on("psycopg", "psycopg2")
ON_MYSQL = on("mysqlclient", "mysql-connector-python")
ON_EACH_DATABASE = on("sqlite", "psycopg", "mysqlclient")
