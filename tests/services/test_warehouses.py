"""The databases that do not run here, and ClickHouse, which runs embedded. `make test-warehouses` has their packages.

SQL Server, Oracle and Snowflake get their real SQLAlchemy dialects, over a driver that only records what it is sent.
"""

import json
import re
from contextlib import contextmanager
from decimal import Decimal
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects import mssql, oracle

from airflow_batch.components.builtin.sql import Sql
from airflow_batch.errors import BatchError
from airflow_batch.services.sql import database
from airflow_batch.services.sql.dialects import dialect_named
from airflow_batch.services.sql.engines import Opened
from tests.services.direct import bind, table_writer


class Recorder:
    """A driver's module, connection and cursor in one. Its table is empty, and its times have three digits."""

    paramstyle, Error, rowcount, description = "named", LookupError, -1, None

    def __init__(self):
        self.statements, self.rows = [], []

    def execute(self, statement, parameters=None):
        self.statements.append(" ".join(re.sub(r"_[0-9a-f]{12}\b", "", statement).split()))
        is_query = statement.startswith("SELECT") and " INTO " not in statement
        self.description = [("a", None, None, None, None, None, None)] if is_query else None
        self._answer = 3 if "scale" in statement else 0 if "count(*)" in statement else None
        if statement.startswith("INSERT") and parameters:
            self.rows.append(list(parameters.values()))

    def executemany(self, statement, parameters):
        for each in parameters:
            self.execute(statement, each)

    def fetchone(self):
        answer, self._answer = self._answer, ...
        return None if answer is ... else (answer,)

    def cursor(self):
        return self

    def close(self):
        pass

    commit = rollback = close

    def sent(self, start):
        return [statement for statement in self.statements if statement.startswith(start)]


@pytest.fixture
def recorded(monkeypatch, tmp_path):
    """Loads a table that has these columns, as SQLAlchemy would reflect them. With none, it is created."""

    def load(dialect, columns, data, /, **config):
        recorder, name = Recorder(), dialect.name
        dialect.dbapi = recorder
        engine = sa.Engine(sa.StaticPool(lambda: recorder), dialect, sa.make_url(f"{name}://"))
        found = [{"name": name, "nullable": True, "type": kind} for name, kind in columns.items()]
        inspector = SimpleNamespace(
            get_columns=lambda *_: found,
            get_pk_constraint=lambda *_: {"constrained_columns": []},
            **dict.fromkeys(
                ("get_unique_constraints", "get_indexes", "get_table_names", "get_view_names"), lambda *_: []
            ),
        )
        monkeypatch.setattr(sa, "inspect", lambda _: inspector)
        monkeypatch.setattr(database, "open_sqlite", lambda _: Opened(engine, dialect_named(name)))
        config = {"conn_id": "", "sqlite": "unused", "table": "T", "key": "ID", "max_failed_records": -1, **config}
        recorder.failed = [failure["index"] for failure in table_writer(tmp_path)(data, **config).failures]
        return recorder

    return load


def sql_server():
    return mssql.base.MSDialect(paramstyle="named")


def oracle_database():
    return oracle.base.OracleDialect(paramstyle="named")


def times(*values):
    return [{"ID": number, "AT": f"2026-01-31T09:{value}"} for number, value in enumerate(values)]


@pytest.mark.parametrize(
    ("dialect", "kind", "fitting", "sent", "misfits"),
    [
        (sql_server, mssql.DATETIME(), "30:00.007", "30:00.007", ["30:00.001", "30:59.999", "30:00.0034"]),
        (sql_server, mssql.SMALLDATETIME(), "30", "30:00.000", ["30:29"]),
        (sql_server, mssql.DATETIME2(), "30:00.001", "30:00.001", ["30:00.0001"]),
        (sql_server, mssql.DATETIMEOFFSET(), "30:00+02:00", "30:00.000+02:00", []),
        (oracle_database, oracle.DATE(), "30:59", "30:59.000000", ["30:59.5"]),
        (oracle_database, oracle.TIMESTAMP(timezone=True), "30:00.25+02:00", "30:00.250000+02:00", ["30:00.0001"]),
    ],
)
def test_a_time_that_would_be_rounded_is_refused(recorded, dialect, kind, fitting, sent, misfits):
    load = recorded(dialect(), {"ID": sa.Integer(), "AT": kind}, times(fitting, *misfits))
    assert (load.rows, load.failed) == ([[0, f"2026-01-31T09:{sent}", 0]], list(range(1, len(misfits) + 1)))


@pytest.mark.parametrize(
    ("dialect", "expected"),
    [
        (sql_server, "[T] ([ID] BIGINT NOT NULL, [AT] DATETIME2(6), PRIMARY KEY ([ID]))"),
        (oracle_database, '"T" ("ID" NUMBER NOT NULL, "AT" TIMESTAMP(6), PRIMARY KEY ("ID"))'),
    ],
)
def test_a_new_column_keeps_microseconds(recorded, dialect, expected):
    load = recorded(dialect(), {}, times("30:00.000001"), columns={"ID": "integer", "AT": "datetime"})
    assert load.sent("CREATE TABLE") == [f"CREATE TABLE {expected}"]


def test_sql_server_merges_from_a_temporary_table(recorded):
    load = recorded(sql_server(), {"ID": sa.Integer(), "N": mssql.MONEY()}, [{"ID": 1, "N": 0.1}])
    assert load.rows == [[1, Decimal("0.1"), 0]]
    assert load.sent("SELECT * INTO #airflow_batch FROM (SELECT [ID], [N], 1000000000 AS [airflow_batch_position] ")
    [merge] = load.sent("MERGE INTO [T] airflow_batch_old USING (SELECT [ID], [N] FROM (SELECT [ID], [N], row_number()")
    assert merge.endswith("INSERT ([ID], [N]) VALUES (airflow_batch_new.[ID], airflow_batch_new.[N]);")


def test_oracle_keeps_history_without_a_commit(recorded):
    columns = {"id": oracle.NUMBER(), "n": oracle.NUMBER(6, 2), "valid_from": oracle.DATE(), "valid_to": oracle.DATE()}
    config = {"mode": "scd2", "delete_missing": True, "as_of": "2026-01-31T09:30:00.5+02:00"}
    load = recorded(oracle_database(), columns, [{"ID": 1, "n": 1.25}, {"ID": 2, "n": 1.255}], **config)
    assert (load.failed, len(load.sent("CREATE")), len(load.sent("CREATE PRIVATE TEMPORARY TABLE"))) == ([1], 3, 3)
    assert load.sent("UPDATE")[0] == (
        """UPDATE "T" SET "VALID_TO" = TO_TIMESTAMP('2026-01-31T07:30:00.000000', 'YYYY-MM-DD"T"HH24:MI:SS.FF6') """
        'WHERE EXISTS (SELECT 1 FROM ora$ptt_airflow_batch airflow_batch_new WHERE "T"."ID" = airflow_batch_new."ID" '
        'AND "T"."VALID_TO" IS NULL)'
    )


def test_oracle_upserts_a_clob_row_by_row(recorded):
    load = recorded(oracle_database(), {"id": oracle.NUMBER(), "text": oracle.CLOB()}, [{"ID": 1, "text": "a"}])
    assert load.statements == [
        "SAVEPOINT airflow_batch_rows",
        'SELECT count(*) FROM "T" WHERE "ID" = :value_0',
        'INSERT INTO "T" ("ID", "TEXT") VALUES (:value_0, :value_1)',
    ]


@pytest.mark.parametrize("config", [{}, {"mode": "replace", "max_removed_percent": 100}, {"mode": "scd2"}])
def test_snowflake_gets_inserts_that_its_driver_takes_and_no_ddl_after_a_change(recorded, config):
    snowflake = pytest.importorskip("snowflake.sqlalchemy")
    columns = {"id": sa.Numeric(38, 0)} | dict.fromkeys(("at", "valid_from", "valid_to"), snowflake.TIMESTAMP_TZ())
    load = recorded(snowflake.dialect(paramstyle="pyformat"), columns, times("30Z", "31+02:00"), **config)
    inserts = [statement for statement in load.statements if "%(" in statement]
    assert [(") VALUES (%(" in insert, "SELECT" in insert) for insert in inserts] == [(True, False)] * 2
    assert [row[1] for row in load.rows] == ["2026-01-31T09:30Z", "2026-01-31T09:31+02:00"]
    is_ddl = [each.startswith(("CREATE", "DROP")) for each in load.statements if not each.startswith("SELECT")]
    assert is_ddl == sorted(is_ddl, reverse=True)


@contextmanager
def statement(query):
    call = bind(Sql, config := {"conn_id": "test", "query": query})
    yield call.function(config)
    call.handler.clean()


def test_clickhouse(connect, tmp_path):
    def db(query):
        with statement(query) as rows:
            return rows

    pytest.importorskip("chdb")
    embedded = {"interface": "chdb", "path": str(tmp_path / "clickhouse")}
    connect(json.dumps({"conn_type": "clickhouse", "extra": {"client_kwargs": embedded}}))
    write, name = table_writer(tmp_path), "a `b` \\ 5%"
    first = {"id": "a", "price": 20, "at": "2026-01-31T09:30:00.250000+00:00", "paid": True, name: "é"}
    write([first, first | {"id": "b"}], key="id", columns={"at": "datetime", "id": "string"})
    write([first, first | {"id": "b"}], key="id")
    write([first | {"price": 1}, second := first | {"price": 19.99, "paid": None}], key="id", table="T")
    rows = db("SELECT * FROM t FINAL ORDER BY id")
    assert [row | {"at": row["at"][:26] + "+00:00"} for row in rows] == [second, first | {"id": "b"}]

    db("CREATE TABLE plain (id Int32) ENGINE = MergeTree ORDER BY id")
    for data, config, message in [
        ([first], {"mode": "append"}, "cannot roll back"),
        ([first], {"delete_missing": True}, "cannot roll back"),
        ([{"id": "a", "price": 1}], {}, "would lose its values of 'at'"),
        ([{"id": 1}], {"table": "plain"}, "needs a ReplacingMergeTree"),
    ]:
        with pytest.raises(BatchError, match=message):
            write(data, key="id", **config)
    with pytest.raises(BatchError, match="cannot undo"):
        db("INSERT INTO plain SELECT throwIf(number = 1) FROM numbers(2)")
