"""Values of every type survive each pair of source and sink, as far as the sink can hold them."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_batch.values import decode, exact_number
from tests.support.postgres import Postgres
from tests.support.running import run, stage

PLACES = ["postgres", "sqlite", "parquet", "csv", "jsonl"]
TEXTS = ["a", "007", "né ☃", 'a "b", c', "two\nlines", "back\\slash", "\\N", "1.50", "2026-01-31"]
START = datetime(1960, 1, 1)
TYPES = {
    "whole": (pa.int64(), "integer", lambda random: random.randrange(-(2**63), 2**63) >> random.randrange(64)),
    "price": (pa.decimal128(12, 2), "number", lambda random: Decimal(random.randrange(-(10**8), 10**8)) / 100),
    "long": (pa.decimal128(28, 9), "number", lambda random: Decimal(random.randrange(-(10**27), 10**27)) / 10**9),
    "measure": (pa.float64(), "number", lambda random: random.uniform(-1, 1) * 10 ** random.randrange(-5, 12)),
    "flag": (pa.bool_(), "boolean", lambda random: random.random() < 0.5),
    "text": (pa.string(), "string", lambda random: random.choice(TEXTS)),
    "day": (pa.date32(), "date", lambda random: date.min + timedelta(random.randrange(3_652_059))),
    "local": (pa.timestamp("us"), "date", lambda random: START + timedelta(microseconds=random.randrange(10**16))),
    "zoned": (pa.timestamp("us", "UTC"), "date", lambda random: TYPES["local"][2](random).replace(tzinfo=UTC)),
}


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIRFLOW_CONN_DB", server.connection())
        yield server


def copy(name, rows, place):
    """Two stages, which put the rows in a place and read them from there as `stages.NAME.output`."""
    if place in ("postgres", "sqlite"):
        database = {"conn_id": "db"} if place == "postgres" else {"sqlite": "db.sqlite"}
        write = stage(f"to-{name}", "write_table", {"data": rows, "table": name, "mode": "replace", **database})
        read = "sql", {"query": f"SELECT * FROM {name} ORDER BY n", **database}
    else:
        write = stage(f"to-{name}", "write_file", {"data": rows, "path": f"{name}.{place}"})
        columns = {"n": "integer"} | {column: declared for column, (_, declared, _) in TYPES.items()}
        read = "read_file", {"path": f"{name}.{place}"} | ({"columns": columns} if place == "csv" else {})
    return [write, stage(name, *read, depends_on=[write["id"]])]


def as_json(value):
    if isinstance(value, date):
        return value.isoformat()
    return exact_number(value) if isinstance(value, Decimal) else value


@pytest.mark.slow
@pytest.mark.parametrize("source", PLACES)
def test_values_survive(source, postgres, tmp_path):
    random = Random(source)
    rows = [
        {"n": n} | {name: make(random) if random.random() < 0.9 else None for name, (_, _, make) in TYPES.items()}
        for n in range(200)
    ]
    schema = pa.schema({"n": pa.int64()} | {name: kind for name, (kind, _, _) in TYPES.items()})
    pq.write_table(pa.Table.from_pylist(rows, schema), tmp_path / "first.parquet")
    stages = [
        stage("first", "read_file", {"path": "first.parquet"}),
        *copy("source", "{{stages.first.output}}", source),
    ]
    for sink in PLACES:
        stages += copy(f"in_{sink}", "{{stages.source.output[?n >= 0]}}", sink)
    result = {sink: f"{{{{to_string(stages.in_{sink}.output)}}}}" for sink in PLACES}

    expected = [{name: as_json(value) for name, value in row.items()} for row in rows]
    for sink, text in run({"stages": stages, "result": result}, tmp_path).items():
        found = decode(text)
        if "sqlite" in (source, sink):  # It has no type for long decimals, so they are text there.
            found = [row | {"long": exact_number(row["long"])} if type(row["long"]) is str else row for row in found]
        assert found == expected, sink
    if source in ("postgres", "parquet"):
        copied = pq.read_schema(tmp_path / "in_parquet.parquet")
        # A table that `write_table` creates holds floats as `numeric`, which keeps their values but not their type.
        names = [name for name in schema.names if (source, name) != ("postgres", "measure")]
        assert [copied.field(name).type for name in names] == [schema.field(name).type for name in names]
