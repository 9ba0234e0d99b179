"""Loading a CSV file into PostgreSQL and reading the table into Parquet, with the tools that people use for that."""

import csv
import os
import re
from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

SCHEMA, TABLE = "bench", "sales"
NAMES = ("id", "customer", "shop", "country", "price", "quantity", "paid", "sold_at")
VALIDITY = ["valid_from", "valid_to"]
UPSERT = (
    f"INSERT INTO {SCHEMA}.{TABLE} ({', '.join(NAMES)}) VALUES ({', '.join(f':{name}' for name in NAMES)}) "
    f"ON CONFLICT (id) DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in NAMES[1:])}"
)


def _dlt() -> Any:
    os.environ |= {"RUNTIME__DLTHUB_TELEMETRY": "false", "DLT_DATA_DIR": str(Path.cwd() / "dlt")}
    import dlt

    return dlt


def _merge(rows: Iterator[Any], url: str, **options: Any) -> None:
    dlt = _dlt()
    pipeline = dlt.pipeline("bench", destination=dlt.destinations.postgres(url), dataset_name=SCHEMA)
    pipeline.run(rows, table_name=TABLE, **{"write_disposition": "merge", "primary_key": "id", **options})


def _batches(source: str) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.csv

    types = pyarrow.csv.ConvertOptions(column_types={"price": pa.decimal128(12, 2)})
    yield from pyarrow.csv.open_csv(source, pyarrow.csv.ReadOptions(block_size=8 << 20), convert_options=types)


def dlt_from_arrow(source: str, url: str) -> None:
    _merge(_batches(source), url, loader_file_format="csv")


def dlt_mirror(source: str, url: str) -> None:
    """dlt's merge deletes the rows that are absent if they share a `merge_key` with those that it loads."""
    import pyarrow as pa

    batches = (batch.append_column("part", pa.repeat(0, len(batch))) for batch in _batches(source))
    _merge(_dlt().resource(batches, name=TABLE, merge_key="part"), url, loader_file_format="csv")


def dlt_replace(source: str, url: str) -> None:
    """Writes every row anew, in one transaction, into a table that has no index."""
    os.environ["DESTINATION__REPLACE_STRATEGY"] = "insert-from-staging"
    _merge(_batches(source), url, write_disposition="replace", loader_file_format="csv")


def dlt_scd2(source: str, url: str) -> None:
    """For Arrow, dlt leaves the hash of each row to its user. Polars makes it faster than dlt's own helper does."""
    import polars as pl

    def hashed(batch: Any) -> Any:
        return batch.append_column("row_hash", pl.DataFrame(batch).hash_rows().reinterpret(signed=True).to_arrow())

    strategy = {"strategy": "scd2", "row_version_column_name": "row_hash", "validity_column_names": VALIDITY}
    disposition = {"disposition": "merge", **strategy}
    batches = (hashed(batch) for batch in _batches(source))
    _merge(batches, url, write_disposition=disposition, primary_key=None, loader_file_format="csv")


def _typed(source: str) -> Iterator[dict[str, Any]]:
    with Path(source).open(newline="") as file:
        for row in csv.DictReader(file):
            yield row | {
                "id": int(row["id"]),
                "price": Decimal(row["price"]),
                "quantity": int(row["quantity"]),
                "paid": row["paid"] == "true",
                "sold_at": datetime.fromisoformat(row["sold_at"]),
            }


def dlt_from_dicts(source: str, url: str) -> None:
    _merge(_typed(source), url)


def psycopg_executemany(source: str, url: str) -> None:
    import psycopg

    with psycopg.connect(url) as connection:
        connection.cursor().executemany(re.sub(r":(\w+)", r"%(\1)s", UPSERT), _typed(source))


def dlt_to_parquet(url: str, backend: str) -> None:
    dlt = _dlt()
    from dlt.sources.sql_database import sql_table

    url = url.replace("postgresql:", "postgresql+psycopg2:") if backend == "pyarrow" else url
    folder = dlt.destinations.filesystem(str(Path.cwd() / "dlt-files"))
    table = sql_table(url, TABLE, SCHEMA, backend=backend)
    dlt.pipeline("bench", destination=folder, dataset_name=SCHEMA).run(table, loader_file_format="parquet")


def connectorx_to_parquet(url: str) -> None:
    import connectorx
    import pyarrow.parquet

    table = connectorx.read_sql(url, f"SELECT * FROM {SCHEMA}.{TABLE}", return_type="arrow")
    pyarrow.parquet.write_table(table, f"{TABLE}.parquet")
