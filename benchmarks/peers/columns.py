"""Everyday jobs on tables in Polars and DuckDB, and the tables that they work on."""

from pathlib import Path
from typing import Any

from benchmarks.peers.lists import connect

_ORDER = """
    i AS number, 'C' || lpad((hash(i) % ($count // 2))::TEXT, 8, '0') AS customer,
    'S' || lpad((hash(-i) % 1000)::TEXT, 4, '0') AS shop,
    ['de', 'fr', 'gb', 'us', 'jp', 'br', 'in', 'ca', 'es', 'se'][1 + (hash(i, 3) % 10)::INTEGER] AS country,
    (hash(i, 1) % 200000 * 2 + 1) / 8 AS price, (hash(i, 2) % 10)::BIGINT AS quantity,
    DATE '2026-01-01' + (hash(i, 4) % 365)::INTEGER AS day
"""
_ORDERS = f"SELECT {_ORDER} FROM range($count) AS numbers(i)"
_FURTHER = ", ".join(f"(hash(number, {n}) % 1000)::BIGINT AS field_{n}" for n in range(93))
_SHAPES = {
    "orders": _ORDERS,
    "narrow": f"SELECT country, quantity FROM ({_ORDERS})",
    "wide": f"SELECT *, {_FURTHER} FROM ({_ORDERS})",
    "nulls": f"""
        SELECT * REPLACE (if(number % 3 = 0, NULL, shop) AS shop, if(number % 4 = 0, NULL, price) AS price)
        FROM ({_ORDERS})
    """,
    "text": f"""SELECT *, repeat(md5(customer) || ', "said" é ', 20) AS remark FROM ({_ORDERS})""",
    "decimals": f"SELECT * REPLACE (price::DECIMAL(18, 3) AS price) FROM ({_ORDERS})",
    "nested": f"SELECT *, [quantity, number] AS sizes, {{'shop': shop, 'units': quantity}} AS origin FROM ({_ORDERS})",
    "flawed": f"SELECT * REPLACE (if(number % 1000 = 999, 'many', quantity::TEXT) AS quantity) FROM ({_ORDERS})",
    "customers": """
        SELECT 'C' || lpad((i * 7919 % $count)::TEXT, 8, '0') AS customer, 'Customer ' || i AS name
        FROM range($count) AS numbers(i)
    """,
    "people": """
        SELECT '  Person Number' || i || ' ' AS name,
            'Person.' || i || '@Shop' || hash(i) % 1000 || '.example' AS email,
            'order ' || hash(i, 1) % 1000000 || ' of today' AS note,
            strftime(TIMESTAMP '2026-01-01' + to_seconds(hash(i, 2) % 31536000), '%Y-%m-%dT%H:%M:%SZ') AS at
        FROM range($count) AS numbers(i)
    """,
}


def generated(folder: Path, name: str, count: int) -> Path:
    """A file whose name is a shape and a format, such as `orders.csv`. It is kept for the next run."""
    shape, _, extension = name.partition(".")
    path = folder / f"table-{count}-{name}"
    if not path.exists():
        draft = path.with_name(f"draft-{path.name}")
        copy = f"COPY ({_SHAPES[shape]}) TO $path (FORMAT {extension.replace('jsonl', 'json')})"
        connect().execute(copy, {"count": count, "path": str(draft)})
        draft.rename(path)
    return path


def digest(path: Path) -> list[int]:
    """The number of a file's rows, and a checksum of their values and their order."""
    numbered = "SELECT row_number() OVER () AS place, source AS cells FROM query_table($path) AS source"
    query = f"SELECT count(*), bit_xor(hash(place, cells::TEXT)) FROM ({numbered})"
    return list(connect().execute(query, {"path": str(path)}).fetchone())


def _scan(source: str) -> Any:
    import polars as pl

    if source.endswith(".parquet"):
        return pl.scan_parquet(source)
    types = {"price": pl.Float64, "quantity": pl.Int64, "day": pl.Date}
    frame = pl.scan_csv(source, schema_overrides=types, ignore_errors="flawed" in source)
    return frame.drop_nulls("quantity") if "flawed" in source else frame


def _sink(frame: Any, name: str) -> None:
    {"csv": frame.sink_csv, "parquet": frame.sink_parquet, "jsonl": frame.sink_ndjson}[name.partition(".")[2]](
        f"out/{name}"
    )


def convert(source: str, name: str) -> None:
    _sink(_scan(source), name)


def select(source: str, name: str) -> None:
    import polars as pl

    _sink(_scan(source).filter(pl.col("country").is_in(["de", "fr", "gb"]) & (pl.col("quantity") >= 5)), name)


def sums(source: str, name: str) -> None:
    import polars as pl

    _sink(_scan(source).group_by("shop", maintain_order=True).agg(orders=pl.len(), revenue=pl.sum("price")), name)


def totals(source: str, name: str) -> None:
    import polars as pl

    _sink(_scan(source).with_columns(total=pl.col("price") * pl.col("quantity")), name)


def texts(source: str, name: str) -> None:
    import polars as pl

    tidy = pl.scan_ndjson(source).select(
        name=pl.col("name").str.strip_chars().str.to_lowercase(),
        domain=pl.col("email").str.split("@").list.get(1),
        order=pl.col("note").str.extract("([0-9]+)"),
        month=pl.col("at").str.to_datetime("%Y-%m-%dT%H:%M:%SZ").dt.strftime("%m/%Y"),
    )
    _sink(tidy, name)


def sort(source: str, name: str) -> None:
    connect().execute(f"COPY (FROM read_parquet($source) ORDER BY price, number) TO 'out/{name}'", {"source": source})


def join(source: str, name: str, customers: str) -> None:
    query = """
        SELECT sale.*, CASE WHEN buyer.customer IS NOT NULL THEN buyer END AS buyer
        FROM read_parquet($source) AS sale LEFT JOIN read_parquet($customers) AS buyer USING (customer) ORDER BY number
    """
    connect().execute(f"COPY ({query}) TO 'out/{name}'", {"source": source, "customers": customers})
