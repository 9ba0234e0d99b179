"""Values of every type survive each pair of source and sink, as far as the two can hold them."""

import base64
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import product
from random import Random
from uuid import UUID

import pyarrow.parquet
import pytest

from airflow_batch.values import decode, decode_lines, exact_number, to_text
from tests.support.databases import on
from tests.support.running import loop, run, stage

TYPES = {
    "id": "int",
    "text": "text",
    "whole": "bigint",
    "real": "float8",
    "price": "numeric(16, 2)",
    "long": "numeric(38, 18)",
    "flag": "boolean",
    "day": "date",
    "clock": "time",
    "wall": "timestamp",
    "instant": "timestamptz",
    "length": "interval",
    "bytes": "bytea",
    "uuid": "uuid",
    "doc": "jsonb",
}
PLACES = ["postgres", "mysql", "sqlite", "parquet", "csv", "jsonl"]


def records(seed):
    random = Random(seed)

    def moment():
        return datetime(1, 1, 1) + timedelta(random.randrange(365_000, 3_652_000), 0, random.randrange(86_400 * 10**6))

    def record(number):
        return {
            "id": number,
            "text": "<" + "".join(random.choices([*"a é😀,;'\"\\\t\n%:", "\\N", "null"], k=5)) + ">",
            "whole": random.choice([2**63 - 1, -(2**63), 0, random.randrange(10**12)]),
            "real": random.choice([0.1, 2.5e-30, random.random(), random.uniform(-1e9, 1e9)]),
            "price": random.choice([12345678901234.56, exact_number(Decimal(random.randrange(10**16)).scaleb(-2))]),
            "long": exact_number(f"{random.randrange(-(10**19), 10**19)}.{random.randrange(10**17):017}1"),
            "flag": random.random() < 0.5,
            "day": moment().date().isoformat(),
            "clock": moment().time().isoformat(),
            "wall": moment().isoformat(),
            "instant": moment().replace(tzinfo=UTC).isoformat(),
            "length": random.choice(["P1M", "PT-1H-30M", "P1Y2M-3DT4H5M6.000007S", "PT0S"]),
            "bytes": base64.b64encode(b"\0" + random.randbytes(5)).decode(),
            "uuid": str(UUID(int=random.getrandbits(128))),
            "doc": {"a": [random.randrange(9), None, Decimal("0.12345678901234567890123")], "b": "\n"},
        }

    return [*map(record, range(12)), dict.fromkeys(TYPES) | {"id": 12}]


def writing(place, name, data):
    if place in ("parquet", "csv", "jsonl"):
        options = {"escape_formulas": False} if place == "csv" else {}
        return "write_file", {"path": f"{name}.{place}", "data": data, **options}
    return "write_table", {"table": name, "data": data, "mode": "replace", **database(place)}


def reading(place, name):
    if place in ("parquet", "csv", "jsonl"):
        return "read_file", {"path": f"{name}.{place}"}
    return "sql", {
        "query": f"SELECT * FROM {name} ORDER BY id + 0" if place != "postgres" else f"TABLE {name}",
        **database(place),
    }


def database(place):
    return {"sqlite": "test.db"} if place == "sqlite" else {"conn_id": place}


def copy(folder, *places):
    """Copies the table `origin` to each place in turn, and returns what the last one holds."""
    stages = [stage("read-0", *reading("postgres", "origin"))]
    for step, place in enumerate(places, 1):
        name = f"copy_{step}"
        stages.append(stage(f"write-{step}", *writing(place, name, f"{{{{stages.read-{step - 1}.output}}}}")))
        stages.append(stage(f"read-{step}", *reading(place, name), depends_on=[f"write-{step}"]))
    stages.append(stage("save", *writing("jsonl", "result", f"{{{{stages.read-{len(places)}.output}}}}")))
    run({"stages": stages}, folder)
    return decode_lines((folder / "result.jsonl").read_bytes())


def restored(name, value, places):
    """The value that a place which lacks the column's type has kept in another form."""
    if value is None or (value == "" and "csv" in places):
        return None
    if name == "flag" and {"sqlite", "mysql", "csv"} & places:
        value = {"true": 1, "false": 0, "1": 1, "0": 0}[to_text(value)]
    elif type(value) is str and name in ("id", "whole", "real", "price", "long", "doc") and {"sqlite", "csv"} & places:
        value = decode(value)
    elif name == "instant" and "mysql" in places and not value.endswith("+00:00"):
        value += "+00:00"
    return value


def differences(found, expected):
    pairs = zip(sorted(found, key=lambda row: row["id"]), expected, strict=True)
    return {name: (row[name], right[name]) for row, right in pairs for name in TYPES if row[name] != right[name]}


@pytest.fixture
def origin(db, postgres, connect):
    connect(postgres.connection(), "postgres")
    db(f"CREATE TABLE origin ({', '.join(f'{name} {kind}' for name, kind in TYPES.items())})")

    def fill(seed):
        rows = records(seed)
        db("DELETE FROM origin")
        db.stage(f"INSERT INTO origin VALUES ({', '.join(f':{name}' for name in TYPES)})", bulk=True)(
            [row | {"bytes": row["bytes"] and rf"\x{base64.b64decode(row['bytes']).hex()}"} for row in rows]
        )
        return rows

    return fill


@on("psycopg")
@pytest.mark.parametrize(
    "places",
    [
        pytest.param(pair, marks=[pytest.mark.slow] * (pair[0] != "postgres" or "mysql" in pair))
        for pair in product(PLACES, PLACES)
    ],
    ids="-".join,
)
def test_values_survive(db, origin, places, tmp_path, request, connect):
    if "mysql" in places:
        (mariadb := request.getfixturevalue("mariadb")).execute("CREATE OR REPLACE DATABASE batch")
        connect(mariadb.connection(), "mysql")
    expected = origin("".join(places))
    found = [{name: restored(name, value, {*places}) for name, value in row.items()} for row in copy(tmp_path, *places)]
    assert differences(found, expected) == {}


@on("psycopg", "psycopg2")
def test_types_survive(db, origin, tmp_path):
    expected = origin(1)
    assert differences(copy(tmp_path, "postgres", "parquet", "postgres"), expected) == {}
    described = "SELECT format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = :t::regclass AND attnum > 0"
    before, direct, through_parquet = (
        dict(zip(TYPES, (row["format_type"] for row in db(f"{described} ORDER BY attnum", t=name)), strict=True))
        for name in ("origin", "copy_1", "copy_3")
    )
    assert direct == before | {"id": "bigint", "real": "numeric"}
    kept = ["price", "long", "flag", "day", "clock", "wall", "instant", "bytes"]
    assert [through_parquet[name] for name in kept] == [before[name] for name in kept]
    [row] = pyarrow.parquet.read_table(tmp_path / "copy_2.parquet").slice(0, 1).to_pylist()
    assert [type(row[name]) for name in kept] == [Decimal, Decimal, bool, date, time, datetime, datetime, bytes]


@on("psycopg", "psycopg2")
@pytest.mark.parametrize("keys", [{}, {"bulk": {"size": 5}}])
def test_values_survive_a_loop_of_inserts(db, origin, tmp_path, keys):
    expected = origin(2)
    db("CREATE TABLE copied (LIKE origin)")
    query = f"INSERT INTO copied VALUES ({', '.join(f':{name}' for name in TYPES)})"
    query = query.replace(":bytes", "decode(:bytes, 'base64')")
    insert = stage("insert", "sql", {"conn_id": "test", "query": query, "params": "{{record.value}}"}, **keys)
    run(
        {"stages": [stage("read", *reading("postgres", "origin")), *loop(insert, items="{{stages.read.output}}")]},
        tmp_path,
    )
    assert differences(db("SELECT * FROM copied"), expected) == {}
