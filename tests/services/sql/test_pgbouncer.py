"""Behind a pooler in transaction mode, whatever one client leaves in a session is the next one's."""

import pytest

from airflow_batch.services.sql import errors
from airflow_batch.services.sql.database import Database
from airflow_batch.services.sql.query import Query
from tests.services.direct import Collected
from tests.support.databases import on, slow
from tests.support.pgbouncer import pgbouncer

pytestmark = on("psycopg", *slow("psycopg2"))

LEFT_BEHIND = """SELECT (SELECT count(*) FROM pg_prepared_statements) AS statements,
    (SELECT count(*) FROM pg_cursors WHERE statement NOT LIKE '%pg_cursors%') AS cursors,
    (SELECT count(*) FROM pg_class WHERE relpersistence = 't') AS tables,
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory') AS locks,
    current_setting('statement_timeout') AS timeout, current_setting('jit') AS jit"""


@pytest.fixture(autouse=True)
def pooled(db, postgres, connect):
    with pgbouncer(postgres) as port:
        connect(postgres.connection(port=port))
        yield


def test_two_clients_never_run_each_others_statements(db):
    for table in "ab":
        db(f"CREATE TABLE {table} (id int)")
    first, second = (db.stage(f"INSERT INTO {table} VALUES (:id)") for table in "ab")
    for number in range(10):  # psycopg would prepare a statement once it has run five times.
        first(id=number)
        second(id=-number - 1)
    assert db.rows("SELECT count(*), min(id) FROM a") == [(10, 0)]
    assert db.rows("SELECT count(*), max(id) FROM b") == [(10, -1)]


def test_nothing_is_left_in_the_session(db, write):
    before = db.rows(LEFT_BEHIND)
    for last in (3, 2):
        data = [{"id": number, "n": last} for number in range(last)]
        write(data, key="id", delete_missing=True)
        write(data, key="id", table="history", mode="scd2", delete_missing=True)
    for query in ("INSERT INTO t VALUES (:id)", "UPDATE t SET n = 0 WHERE id = :id"):
        db.stage(query, bulk=True, timeout=60)([{"id": number} for number in range(10, 20)])
    with pytest.raises(errors.SqlTimeoutError):
        db.stage("SELECT pg_sleep(30)", timeout=0.3)()

    class Impatient(Collected):
        def extend(self, rows):
            raise InterruptedError

    database = Database("test")
    with pytest.raises(InterruptedError):  # The driver cancels the COPY.
        Query(database, "SELECT generate_series(1, 100000000)", has_effects=False).run(
            {}, Impatient(), expects_many=True
        )
    database.close()
    assert (len(db.ids()), db.rows(LEFT_BEHIND)) == (12, before)
