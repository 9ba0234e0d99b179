"""Loads into the tables that people have: with names in another case, sequences, generated columns and policies."""

import pytest

from airflow_batch.errors import BatchError
from tests.support.databases import ON_EVERY_KIND, on, slow

POSTGRES = on("psycopg", *slow("psycopg2"))


def failed(report):
    return [failure["index"] for failure in report.failures]


@ON_EVERY_KIND
def test_a_name_in_another_letter_case_finds_its_column_and_table(db, write):
    db("CREATE TABLE t (id int PRIMARY KEY, email varchar(9))")
    write([{"ID": 1, "Email": "a"}], table="T", key="ID")
    schema = "Public" if db.is_postgres or db.driver == "odbc-postgres" else "Batch" if db.is_mysql else "MAIN"
    write([{"Id": 2, "EMAIL": "b"}], table=f"{schema}.T" if db.driver != "odbc-sqlite" else "T")
    assert db("SELECT * FROM t ORDER BY id") == [{"id": 1, "email": "a"}, {"id": 2, "email": "b"}]
    with pytest.raises(BatchError, match="'email' and 'Email' would fill one column"):
        write([{"id": 3, "email": "c", "Email": "d"}])


@on("psycopg")
def test_an_exact_name_wins_and_a_doubtful_one_is_refused(db, write):
    write([{"name": 1, "Name": 2}])
    write([{"Name": 3}])
    assert db.rows() == [(1, 2), (None, 3)]
    with pytest.raises(BatchError, match="'NAME' may stand for 'Name' or for 'name'"):
        write([{"NAME": 4}])


@on("psycopg", *slow("mysqlclient", "duckdb"))
@pytest.mark.parametrize("key", [[], ["id"]])
def test_the_applications_next_id_lies_above_those_loaded(db, write, key):
    kinds = ["serial"]
    if db.is_postgres:
        kinds += ["int GENERATED ALWAYS AS IDENTITY", "int DEFAULT nextval('ids')"]
    elif not db.is_mysql:
        kinds = ["int DEFAULT nextval('ids')"]
    for number, kind in enumerate(kinds):
        db("CREATE SEQUENCE IF NOT EXISTS ids")
        db(f"CREATE TABLE t{number} (id {kind} PRIMARY KEY, n int)")
        for loaded in (7, 3):
            write([{"id": loaded, "n": 0}], table=f"t{number}", key=key)
            db(f"INSERT INTO t{number} (n) VALUES (1)")
        *ids, last = (id for (id,) in db.rows(f"SELECT id FROM t{number} ORDER BY id"))
        assert (ids, last > 8) == ([3, 7, 8], True)


@on("sqlite", "psycopg", *slow("mysqlclient", "duckdb"))
def test_a_generated_column_is_left_out(db, write):
    storage = "VIRTUAL" if db.driver == "duckdb" else "STORED"
    db(f"CREATE TABLE t (id int PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (n * 2) {storage})")
    write([{"id": 1, "n": 1, "twice": 0}])
    write([{"id": 1, "n": 2, "twice": 0}, {"id": 2, "n": 3, "twice": 0}], key="id")
    assert db.rows() == [(1, 2, 4), (2, 3, 6)]
    with pytest.raises(BatchError, match="computes 'twice' itself"):
        write([{"id": 1, "twice": 0}], key="twice")


@POSTGRES
@pytest.mark.parametrize("required", ["", "NOT NULL"])
def test_an_identity_is_given_only_to_a_new_row(db, write, required):
    db(f"CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY, code text UNIQUE, n int, owner text {required})")
    write([{"id": 5, "code": "a", "n": 1, "owner": "me"}], key="code")
    write([{"id": 6, "code": "a", "n": 2}], key="code")
    assert db.rows() == [(5, "a", 2, "me")]


@pytest.fixture
def restricted(db, postgres, connect):
    """Has the connection log in as a user who may change the rows of the tables so far, and has no TEMP privilege."""

    def log_in(*grants):
        postgres.execute(
            f"CREATE USER loader PASSWORD '{postgres.password}'; REVOKE TEMP ON DATABASE postgres FROM PUBLIC;"
            "GRANT USAGE ON SCHEMA public TO loader; GRANT ALL ON ALL TABLES IN SCHEMA public TO loader;"
            + "".join(f"GRANT {grant} TO loader;" for grant in grants)
        )
        connect(postgres.connection(login="loader"))

    yield log_in
    postgres.execute("DROP OWNED BY loader; DROP USER loader; GRANT TEMP ON DATABASE postgres TO PUBLIC")


@POSTGRES
@pytest.mark.parametrize("grants", [(), ("TEMP ON DATABASE postgres",), ("CREATE ON SCHEMA public",)])
def test_row_level_security_and_a_user_without_temp(db, write, restricted, postgres, grants):
    db("CREATE TABLE t (id serial PRIMARY KEY, team text, doc jsonb, tags text[], paid boolean, data bytea)")
    write([{"id": 1, "team": "theirs"}])
    db("ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    db("CREATE POLICY own ON t USING (team = 'ours')")
    restricted(*grants)
    rest = {"doc": {"a": 1.5}, "tags": ["x"], "paid": True, "data": "AAE="}
    data = [{"id": id, "team": team, **rest} for id, team in enumerate(["ours", "ours", "theirs", "ours"])]
    assert failed(write(data[2:], max_failed_records=1)) == [0]
    assert failed(write(data, key="id", max_failed_records=2)) == [1, 2]
    assert db("SELECT * FROM t ORDER BY id") == [data[0], data[3]]
    if grants:
        assert write(data[:1], key="id", delete_missing=True).output["deleted"] == 1
        assert postgres.execute("SELECT id FROM t ORDER BY id") == [(0,), (1,)]
    else:
        with pytest.raises(BatchError, match="needs the TEMP privilege"):
            write(data[:1], key="id", delete_missing=True)
    assert postgres.execute("SELECT count(*) FROM pg_class WHERE relname LIKE 'airflow_batch%'") == [(0,)]


@on("psycopg")
def test_an_unchanged_row_is_rewritten_only_if_a_trigger_could_tell(db, write):
    def versions():
        write([{"id": 1, "n": 1}, {"id": 2, "n": len(seen)}], key="id")
        seen.append(db.rows("SELECT xmin::text FROM t ORDER BY id"))

    seen = []
    versions(), versions()
    db("CREATE FUNCTION same() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NEW; END $$")
    db("CREATE TRIGGER touch BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION same()")
    versions()
    assert [[old == new for old, new in zip(*pair, strict=True)] for pair in (seen[:2], seen[1:])] == [
        [True, False],
        [False, False],
    ]


@on("sqlite", "psycopg", *slow("mysqlclient", "duckdb"))
@pytest.mark.parametrize("key", [[], ["id"]])
def test_an_inferred_column_is_widened_for_decimals(db, write, key):
    write([{"id": 0, "price": 2**62 + 1}], key=key)
    write([{"id": 1, "price": 20, "tax": 2}], key=key)
    # The first decimal comes after a batch has been sent, and one of its rows has failed.
    data = [
        "text",
        *({"id": id, "price": 1, "tax": 1} for id in range(3, 2003)),
        {"id": 2, "price": 19.99, "tax": "0.5"},
    ]
    assert failed(write(data, key=key, max_failed_records=1, blocks_per_batch=1)) == [0]
    rows = db.rows()
    assert (rows[:3], len(rows)) == ([(0, 2**62 + 1, None), (1, 20, 2), (2, 19.99, 0.5)], 2003)


@on("psycopg", *slow("mysqlclient", "duckdb"))
def test_the_users_own_columns_never_change(db, write):
    write([{"declared": 1, "altered": 1}], columns={"declared": "integer"})
    write([{"altered": 1}])
    db("ALTER TABLE t ADD COLUMN own bigint")
    db("ALTER TABLE t MODIFY altered int" if db.is_mysql else "ALTER TABLE t ALTER altered TYPE int")
    data = [{name: 1.5} for name in ("declared", "altered", "own")]
    assert failed(write(data, max_failed_records=3)) == [0, 1, 2]


@on("psycopg")
def test_a_column_that_cannot_be_widened_says_why(db, write):
    write([{"price": 20}])
    db("CREATE VIEW prices AS SELECT price FROM t")
    with pytest.raises(BatchError, match=r"'price' of t .* must now hold decimals, but .* used by a view"):
        write([{"price": 19.99}])
