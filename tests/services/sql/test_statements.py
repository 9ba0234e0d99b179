import pytest

from airflow_batch.components.base import Placement
from airflow_batch.components.builtin.sql import Sql
from airflow_batch.services.sql.dialects import dialect_named
from airflow_batch.services.sql.statement import Statement


@pytest.mark.parametrize(
    ("dialect", "query"),
    [
        ("mysql", r"SELECT 'it\'s :a', :b"),
        ("mysql", "SELECT 1 # don't :a\n, x#it's\n, 1--:b"),
        ("mssql", "SELECT [it's :a], :b FROM #temporary"),
        ("sqlite", "SELECT [it's], :b, 'x'"),
        ("oracle", "SELECT q'[it's :a]', nq'!it's!', :b, q'<it's>' FROM dual"),
        ("postgresql", r"SELECT 'C:\', :b, E'it\'s :a', x[1:n], $f$ :c $f$, 1+/* it's */2"),
        ("postgresql", "SELECT 1 # 2, ARRAY [:b], now() AT TIME ZONE ':a'"),
    ],
)
def test_quotations_and_comments_end_where_the_database_ends_them(dialect, query):
    assert Statement(query, dialect_named(dialect).syntax).names == ["b"]
    assert list(Sql.problems({"conn_id": "db", "query": query, "params": {"b": 1}}, Placement())) == []


@pytest.mark.parametrize(
    ("query", "is_refused"),
    [
        ("DELETE FROM a; DELETE FROM b", True),
        ("SELECT CASE WHEN a THEN 1 END; SELECT CASE WHEN b THEN 1 END", True),
        ("# don't\nDELETE FROM a;\nDELETE FROM b;", True),
        ("BEGIN; DELETE FROM a; END;", True),
        ("CREATE TRIGGER x AFTER INSERT ON a BEGIN DELETE FROM b; END; DROP TABLE b", True),
        ("DELETE FROM a WHERE b = ';';; /* done; */ -- really;", False),
        ("CREATE TRIGGER x AFTER INSERT ON a BEGIN DELETE FROM b; DELETE FROM c; END;", False),
        ("CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; SELECT 2; END", False),
        ("DO $$ BEGIN PERFORM 1; PERFORM 2; END $$", False),
        ("BEGIN NOT ATOMIC DELETE FROM a; DELETE FROM b; END", False),
        ("DECLARE n number; BEGIN n := 1; END;", False),
    ],
)
def test_validation_refuses_two_statements(query, is_refused):
    problems = [message for _, message in Sql.problems({"conn_id": "db", "query": query}, Placement())]
    assert ["more than one statement" in message for message in problems] == [True] * is_refused


@pytest.mark.parametrize(
    ("query", "effects"),
    [
        ("SELECT * FROM t FOR UPDATE", False),
        ("(SELECT 'delete') UNION (SELECT replace(a, 'b', 'c') FROM t)", False),
        ("WITH c AS (SELECT t.update, insert(a, 1, 1, b) FROM t) SELECT * FROM c", False),
        ("# don't write\nSELECT 1", False),
        ("SHOW TABLES", False),
        ("WITH gone AS (DELETE FROM t RETURNING *) SELECT * FROM gone", True),
        ("WITH c AS (SELECT 1) REPLACE INTO t SELECT * FROM c", True),
        ("SELECT * INTO copy FROM t", True),
        ("SELECT nextval('numbers')", True),
        ("EXPLAIN ANALYZE DELETE FROM t", True),
        ("CALL tidy()", True),
        ("TRUNCATE t", True),
    ],
)
def test_only_a_plain_read_has_no_effects(query, effects):
    traits = Sql.traits({"query": query})
    assert (traits.effects, traits.idempotent) == (effects, not effects)
