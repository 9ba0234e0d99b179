"""Outside a loop, a result is read by COPY. It must be what a cursor gives."""

from decimal import Decimal

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from airflow_batch.columns import Column
from airflow_batch.services.sql import errors
from airflow_batch.services.sql.database import Database
from airflow_batch.services.sql.query import Query
from airflow_batch.values import encode
from tests.services.direct import Collected
from tests.support.databases import ON_POSTGRES

pytestmark = ON_POSTGRES


class Lines(Collected):
    """Takes rows only in the two forms that COPY gives."""

    batches = 0

    def extend(self, batch):
        self.batches += 1
        self += batch.records(None)

    def add_lines(self, lines, count):
        before = len(self)
        Collected.add_lines(found := Collected(), lines, count)
        self += found
        assert len(self) == before + count


@pytest.fixture
def read(db):
    database = Database("test")

    def both_ways(text, /, **params):
        query = Query(database, text, has_effects=False)
        columns = query.run(params, copied := Lines(), expects_many=True)
        assert query.run(params, fetched := Collected()) == columns
        assert encode(copied) == encode(fetched)
        return copied, columns

    yield both_ways
    database.close()


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata", "America/New_York"])
def test_every_type(read, postgres, connect, zone):
    postgres.execute(f"ALTER DATABASE postgres SET TimeZone = '{zone}'")
    cells = {
        "12345678901234.56::numeric(16, 2)": (12345678901234.56, Column("decimal", 16, 2)),
        "10 / 3.0": (Decimal("3.3333333333333333"), Column("decimal")),
        "-2::float8": (-2.0, Column("number")),
        "1e-7::real": (1e-7, Column("number")),
        "9223372036854775807": (2**63 - 1, Column("integer")),
        "true": (True, Column("boolean")),
        "date '0001-01-31'": ("0001-01-31", Column("date")),
        "time '09:30:00.5'": ("09:30:00.500000", Column("time")),
        "timestamp '9999-12-31 09:30:00.12345'": ("9999-12-31T09:30:00.123450", Column("timestamp")),
        "interval '1 month'": ("P1M", Column("interval")),
        "interval '-1 year 3 days -01:30:00.5'": ("P-1Y3DT-1H-30M-0.5S", Column("interval")),
        "ARRAY[interval '1 month', null]": (["P1M", None], Column()),
        "'hi'::bytea": ("aGk=", Column("binary")),
        '\'{"a":\n[0.12345678901234567890123, "\\t"]}\'::json': (
            {"a": [Decimal("0.12345678901234567890123"), "\t"]},
            Column("json"),
        ),
        "ARRAY['a\"b', null]": (['a"b', None], Column()),
        "'10.0.0.1'::inet": ("10.0.0.1", Column()),
    }
    zoned = ["timestamptz '2026-01-31 09:30:00.25Z'", "timestamptz '1880-01-01 00:00Z'", "timestamptz '2026-07-01Z'"]
    select = ", ".join(
        f'CASE WHEN n = 1 THEN {cell} END AS "{number}%"" "' for number, cell in enumerate([*cells, *zoned])
    )
    try:
        (values, nulls), _ = read(f"SELECT {select} FROM generate_series(1, 2) n; -- Both.")
        _, columns = read(f"SELECT {', '.join(f'{cell} AS c{number}' for number, cell in enumerate(cells))} LIMIT 0")
    finally:
        postgres.execute("ALTER DATABASE postgres RESET TimeZone")
    assert list(zip(values.values(), columns.values(), strict=False)) == list(cells.values())
    assert set(nulls.values()) == {None}


def test_any_text(read):
    @settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.sampled_from([*'\\"N:v%\t\n\r\v\b\f\x01\x7fé😀', "\\N", "%s"])).map("".join))
    @example('":"\\N"')
    def check(text):
        rows, _ = read("SELECT :a::text AS a, ARRAY[:a::text] AS b, null::text AS c, 1 -:n AS d", a=text, n=-0.5)
        assert rows == [{"a": text, "b": [text], "c": None, "d": 1.5}]

    check()


def test_many_rows_and_an_error_among_them(read):
    rows, _ = read("SELECT n, repeat('x', n % 200) AS text FROM generate_series(1, 6000) n")
    assert rows == [{"n": n, "text": "x" * (n % 200)} for n in range(1, 6001)]
    for last in (1, 6000):
        with pytest.raises(errors.SqlValueError, match="division by zero"):
            read("SELECT 1 / (n - :last) AS a FROM generate_series(1, 6000) n", last=last)
    with pytest.raises(errors.SqlError, match="NaN, which is in the column 'a'"):
        read("SELECT 'NaN'::numeric AS a FROM generate_series(1, 100000)")
    assert read("SELECT 1 AS a")[0] == [{"a": 1}]


def test_a_large_result_comes_as_arrow_columns_with_the_same_values(read):
    texts = ["\\N", "", 'a\\n\\\\\t\n\r\v\b\f"é😀', None, "\ufeff"]
    query = """SELECT (:texts::text[])[n % 4 + 1] AS text, repeat('x', 9000) AS padding, nullif(n, 3) AS n,
        n / 8.0::float8 AS double, (n / 7.0)::real AS single, (n / 3.0)::numeric(16, 2) AS price, n / 3.0 AS long,
        n % 2 = 0 AS flag, md5(n::text)::uuid AS id,
        CASE WHEN n = 400 THEN date '0001-01-01' ELSE '2026-01-01' END AS day,
        timestamp '2026-01-01' + n * interval '0.25 s' AS wall, timestamptz '2026-01-01Z' + n * interval '0.5 s' AS at
        FROM generate_series(1, 600) n"""
    rows, _ = read(query, texts=texts)
    assert (len(rows), rows.batches, {row["text"] for row in rows}) == (600, 4, {*texts[:4]})
    assert read("SELECT :text || repeat('x', 9000) AS text FROM generate_series(1, 300)", text=texts[4])[0].batches == 0
