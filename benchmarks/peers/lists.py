"""Sorting and joining files of JSON Lines, in plain Python and in DuckDB, and the files that they work on."""

import json
from operator import itemgetter
from pathlib import Path
from typing import Any

from benchmarks.peers.formats import read, write

_SHAPES = {
    # Two in three of the sales' customers are among a third as many customers.
    "sales": """
        SELECT i AS number, 'C' || lpad((hash(i) % ($count // 2))::TEXT, 8, '0') AS customer,
            'S' || lpad((hash(-i) % 1000)::TEXT, 4, '0') AS shop, (hash(i, 1) % 200000 * 2 + 1) / 8 AS price,
            (hash(i, 2) % 10)::INTEGER AS quantity
        FROM range($count) AS numbers(i)
    """,
    "customers": """
        SELECT 'C' || lpad((i * 7919 % $count)::TEXT, 8, '0') AS customer, 'Customer ' || i AS name,
            ['Köln', 'Lyon', 'Leeds', 'Austin', 'Osaka'][1 + i % 5] AS city
        FROM range($count) AS numbers(i)
    """,
}


def connect() -> Any:
    import duckdb

    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    connection.execute("SET enable_progress_bar = false")
    return connection


def generated(folder: Path, shape: str, count: int) -> Path:
    """A file that is kept for the next run. Python would take minutes to make the largest."""
    path = folder / f"{count}-{shape}.jsonl"
    if not path.exists():
        draft = path.with_name(f"draft-{path.name}")
        connect().execute(f"COPY ({_SHAPES[shape]}) TO $path (FORMAT json)", {"count": count, "path": str(draft)})
        draft.rename(path)
    return path


def sort_with_json(sales: str) -> int:
    return write(sorted(read(sales), key=itemgetter("price")), "out/result.jsonl")


def join_with_json(sales: str, customers: str) -> int:
    table = {customer["customer"]: customer for customer in read(customers)}
    count = 0
    with open("out/result.jsonl", "w") as file:
        for sale in read(sales):
            sale["buyer"] = table.get(sale["customer"])
            file.write(json.dumps(sale) + "\n")
            count += 1
    return count


def _to_file(query: str, **paths: str) -> int:
    return int(connect().execute(f"COPY ({query}) TO 'out/result.jsonl' (FORMAT json)", paths).fetchone()[0])


def sort_with_duckdb(sales: str) -> int:
    return _to_file("FROM read_ndjson($sales) ORDER BY price, number", sales=sales)


def join_with_duckdb(sales: str, customers: str) -> int:
    query = """
        SELECT sale.*, CASE WHEN buyer.customer IS NOT NULL THEN buyer END AS buyer
        FROM read_ndjson($sales) AS sale LEFT JOIN read_ndjson($customers) AS buyer ON sale.customer = buyer.customer
        ORDER BY number
    """
    return _to_file(query, sales=sales, customers=customers)


def answer(query: str, sales: str, customers: str) -> list[Any]:
    """One row of DuckDB's, against which a result that is too large to compare whole is checked."""
    connection = connect()
    connection.read_json(sales).create_view("sales")
    connection.read_json(customers).create_view("customers")
    return list(connection.execute(query).fetchone())
