"""A CSV file into PostgreSQL, and PostgreSQL into Parquet, as whole processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from benchmarks import data
from benchmarks.harness import Bench, BenchError, Command, Measure, Row, call, faster, ours, row
from benchmarks.peers.tables import NAMES, SCHEMA, TABLE, UPSERT
from benchmarks.pipelines import Json, loop, reading, stage

ROWS = 1_000_000
_NAME = f"{SCHEMA}.{TABLE}"
_DDL = f"""CREATE TABLE {_NAME} (id bigint PRIMARY KEY, customer text, shop text, country text, price numeric(12, 2),
    quantity bigint, paid boolean, sold_at timestamptz)"""
_TYPES = {"id": "integer", "price": "number", "quantity": "integer", "paid": "boolean", "sold_at": "date"}
_COLUMNS = {name: _TYPES.get(name, "string") for name in NAMES}


@contextmanager
def postgres_server(bench: Bench) -> Iterator[Any]:
    from tests.support.postgres import Postgres, find_binaries

    if not find_binaries():  # type: ignore[no-untyped-call]
        raise BenchError("PostgreSQL is not installed.")
    with Postgres(durable=True) as postgres:  # type: ignore[no-untyped-call]
        yield postgres


def sales_csv(bench: Bench, count: int) -> Path:
    path = bench.cache / f"{count}-sales.csv"
    if not path.exists():
        start = datetime(2026, 1, 1, tzinfo=UTC)
        with (draft := path.with_name(f"draft-{path.name}")).open("w") as file:
            print(*NAMES, sep=",", file=file)
            for order in data.records("orders", count):
                number, customer, shop, country, price, quantity = order.values()
                paid, sold_at = str(quantity > 2).lower(), (start + timedelta(seconds=7 * number)).isoformat()
                print(number, customer, shop, country, f"{price:.2f}", quantity, paid, sold_at, sep=",", file=file)
        draft.rename(path)
    return path


def changed_csv(source: Path) -> Path:
    """The file a day later: one row in a hundred has changed, and another is gone."""
    path = source.with_name(f"changed-{source.name}")
    if not path.exists():
        with source.open() as lines, (draft := path.with_name(f"draft-{path.name}")).open("w") as file:
            for number, line in enumerate(lines):
                if number % 100 != 2:
                    file.write(line.replace(",", ",new ", 1) if number % 100 == 1 else line)
        draft.rename(path)
    return path


@dataclass
class Loading:
    """A command that fills the table. Its answer is what the table then holds."""

    command: Command
    postgres: Any
    needs_table: bool = False
    before: Command | None = None
    """What has filled the table the day before. It is not timed."""
    keeps_history: bool = False

    def run(self, folder: Path, verbose: bool) -> Measure:
        self.postgres.execute(f"DROP SCHEMA IF EXISTS {SCHEMA}, {SCHEMA}_staging CASCADE; CREATE SCHEMA {SCHEMA}")
        if self.needs_table:
            self.postgres.execute(_DDL)
        if self.before:
            self.before.run(folder, verbose)
            self.postgres.execute(f"VACUUM ANALYZE {_NAME}")
        self.postgres.execute("CHECKPOINT")  # Or this run would pay for the writes of the one before.
        measure = self.command.run(folder, verbose)
        cells = ", ".join(NAMES).replace("price", "price::numeric(12, 2)")
        cells += ", valid_to IS NULL" * self.keeps_history
        digest = f"SELECT count(*), sum(hashtext(ROW({cells})::text)) FROM {_NAME}"
        return replace(measure, answer=self.postgres.execute(digest))


@dataclass
class Extracting:
    """A command that writes the table as Parquet. Its answer is the files' totals, and whether the types survived."""

    command: Command

    def run(self, folder: Path, verbose: bool) -> Measure:
        import polars as pl

        measure = self.command.run(folder, verbose)
        table = pl.scan_parquet([*folder.glob("*.parquet"), *folder.glob(f"dlt-files/{SCHEMA}/{TABLE}/*.parquet")])
        types = table.collect_schema()
        totals = table.select(pl.len(), pl.sum("id", "price", "paid"), pl.max("customer"), pl.max("sold_at").dt.epoch())
        return replace(measure, answer=[totals.collect().row(0), types["price"].is_decimal()])


def _ours(pipeline: Json, postgres: Any, **options: Any) -> Command:
    return ours(pipeline, env={"AIRFLOW_CONN_DB": postgres.connection()}, **options)


def our_upsert(source: Path, postgres: Any, **config: Any) -> Loading:
    load = stage("load", "write_table", data="{{stages.read.output}}", conn_id="db", table=_NAME, key=["id"], **config)
    return Loading(
        _ours(reading(load, result="{{stages.load.output}}", columns=_COLUMNS), postgres, source=source), postgres
    )


def our_extract(postgres: Any) -> Extracting:
    read = stage("read", "sql", conn_id="db", query=f"SELECT * FROM {_NAME}")
    write = stage("write", "write_file", data="{{stages.read.output}}", path=f"{TABLE}.parquet")
    return Extracting(_ours({"stages": [read, write]}, postgres))


def fill_table(source: Path, postgres: Any) -> None:
    import psycopg

    postgres.execute(f"DROP SCHEMA IF EXISTS {SCHEMA} CASCADE; CREATE SCHEMA {SCHEMA}; {_DDL}")
    statement = f"COPY {_NAME} FROM STDIN (FORMAT csv, HEADER)"
    with (
        psycopg.connect(postgres.url()) as connection,
        connection.cursor().copy(statement) as copy,
        source.open("rb") as file,
    ):
        while piece := file.read(1 << 20):
            copy.write(piece)
    postgres.execute(f"VACUUM ANALYZE {_NAME}")


def upsert(bench: Bench) -> Iterator[Row]:
    source, postgres = sales_csv(bench, count := bench.size(ROWS)), bench.server(postgres_server)
    peer = Loading(call("peers.tables:dlt_from_arrow", source, postgres.url()), postgres)
    us, them = bench.race(our_upsert(source, postgres), peer, repeat=2)
    yield faster(f"Upsert {count:,} CSV rows into PostgreSQL", us, "dlt's merge, from Arrow", them, 2)


def _reloads(bench: Bench, peers: list[str], **config: Any) -> list[Measure]:
    """Our time and each peer's for the second day's file."""
    first, postgres = sales_csv(bench, bench.size(ROWS)), bench.server(postgres_server)
    # With less, PostgreSQL runs the NOT IN of dlt's scd2 once for each row, and takes hours.
    postgres.execute("ALTER DATABASE postgres SET work_mem = '256MB'")
    days = [
        [our_upsert(source, postgres, delete_missing=True, **config).command]
        + [call(f"peers.tables:{peer}", source, postgres.url()) for peer in peers]
        for source in (first, changed_csv(first))
    ]
    loads = [
        Loading(then, postgres, before=before, keeps_history="mode" in config)
        for before, then in zip(*days, strict=True)
    ]
    try:
        return bench.race(*loads, repeat=1)
    finally:
        postgres.execute("ALTER DATABASE postgres RESET work_mem")


def mirror(bench: Bench) -> Iterator[Row]:
    us, merge, replacing = _reloads(bench, ["dlt_mirror", "dlt_replace"])
    case = f"Mirror {bench.size(ROWS):,} CSV rows in PostgreSQL, 1% changed and 1% gone"
    yield faster(case, us, "dlt's merge, from Arrow", merge, 2)
    yield row(case, us, "dlt's replace, into a table without an index", replacing, "none", True)


def scd2(bench: Bench) -> Iterator[Row]:
    us, them = _reloads(bench, ["dlt_scd2"], mode="scd2")
    case = f"Keep the history of {bench.size(ROWS):,} CSV rows in PostgreSQL, 1% changed and 1% gone"
    yield faster(case, us, "dlt's scd2, from Arrow", them, 2)


def bulk_sql(bench: Bench) -> Iterator[Row]:
    source, postgres = sales_csv(bench, count := bench.size(ROWS)), bench.server(postgres_server)
    store = stage("store", "sql", conn_id="db", query=UPSERT, params="{{record.value}}") | {"bulk": {"size": 1000}}
    pipeline = reading(*loop(store), result="{{stages.work.stats.succeeded}}", columns=_COLUMNS)
    command = _ours(pipeline, postgres, source=source)
    peer = call("peers.tables:psycopg_executemany", source, postgres.url())
    us, them = bench.race(*(Loading(each, postgres, needs_table=True) for each in (command, peer)), repeat=1)
    yield faster(f"Upsert {count:,} CSV rows by bulk sql", us, "psycopg's executemany", them, 2)


def extract(bench: Bench) -> Iterator[Row]:
    fill_table(sales_csv(bench, count := bench.size(ROWS)), postgres := bench.server(postgres_server))
    peers = [call("peers.tables:dlt_to_parquet", postgres.url(), backend) for backend in ("pyarrow", "connectorx")]
    peers.append(call("peers.tables:connectorx_to_parquet", postgres.url()))
    us, on_pyarrow, on_connectorx, connectorx = bench.race(our_extract(postgres), *map(Extracting, peers), repeat=2)
    case = f"{count:,} rows from PostgreSQL to Parquet, with their types"
    yield faster(case, us, "dlt on pyarrow", on_pyarrow, 1.5)
    yield row(case, us, "dlt on ConnectorX", on_connectorx, "none", True)
    yield row(
        case,
        us,
        "ConnectorX, all in memory",
        connectorx,
        "at most 1.5x the time",
        us.seconds <= 1.5 * connectorx.seconds,
    )


CASES = {"upsert": upsert, "mirror": mirror, "scd2": scd2, "bulk": bulk_sql, "extract": extract}
