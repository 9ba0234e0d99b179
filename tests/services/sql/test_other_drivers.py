"""DuckDB and ODBC, for which no SQLAlchemy dialect comes with the provider."""

from decimal import Decimal

import pytest

from airflow_batch.errors import BatchError
from airflow_batch.services.sql import errors
from tests.services.sql.test_round_trips import TYPES, records
from tests.support.databases import on, slow

pytestmark = on("duckdb", *slow("odbc-postgres", "odbc-sqlite"))


def test_statements_have_parameters_rows_and_transactions(db):
    db("CREATE TABLE t (id int PRIMARY KEY, name varchar(9))")
    insert = db.stage("INSERT INTO t VALUES (:id, :name)", bulk=True)
    assert insert([{"id": 1, "name": "é'%?"}, {"id": 2, "name": None}]) is db("DELETE FROM t WHERE id = 0")
    with pytest.raises(errors.SqlError) as caught:
        insert([{"id": 3, "name": "c"}, {"id": 1, "name": "twice"}])
    assert not caught.value.partly_applied
    assert db("SELECT * FROM t WHERE id IN :ids ORDER BY id", ids=[1, 3]) == [{"id": 1, "name": "é'%?"}]
    assert db("SELECT * FROM t WHERE id IN :ids", ids=[]) == []
    assert db('SELECT count(*) AS "Count" FROM t') == [{"Count": 2}]


def test_each_mode_loads(db, write):
    name = 'a "b" :c 5%'
    write([{"id": "a", name: 1.5}, {"id": "A", name: 2}, {"id": "a", name: 3}], key="id")
    write([{"id": "A", name: 4, "new": "x" * 9000}], key="id")
    for _ in range(2):
        write([{"id": "b"}], run="one")
    assert sorted(db.rows()) == [("A", 4, "x" * 9000), ("a", 3, None), ("b", None, None)]
    with pytest.raises(BatchError):
        write([{"id": "c"}, {"id": "c"}], mode="replace")
    assert len(db.rows()) == 3
    write([{"id": "c"}], mode="replace")
    assert db.rows() == [("c", None, None)]


def test_values_survive_or_are_refused(db, write):
    if db.driver == "odbc-sqlite":
        pytest.skip("SQLite has no such types")
    # ODBC has no way to read these back as they are.
    left_out = {"length"} if db.driver == "duckdb" else {"length", "instant", "clock", "flag", "doc", "uuid"}
    types = {name: kind.replace("jsonb", "json") for name, kind in TYPES.items() if name not in left_out}
    db(f"CREATE TABLE t ({', '.join(f'{name} {kind}' for name, kind in types.items())})")
    data = [{name: record[name] for name in types} for record in records(3)]
    misfits = [{"id": 20, "price": Decimal("1.005")}, {"id": 21.5}, {"id": 22, "day": "2026-01-01T09:00"}]
    assert len(write([*data, *misfits], key="id", max_failed_records=3).failures) == 3
    assert db("SELECT * FROM t ORDER BY id") == data
