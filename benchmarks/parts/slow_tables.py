"""The cases of `tables` that take minutes: dlt from dictionaries, and ten times the rows."""

from collections.abc import Iterator

from benchmarks.harness import Bench, BenchError, Measure, Row, call, faster, row
from benchmarks.parts.tables import ROWS, Loading, fill_table, our_extract, our_upsert, postgres_server, sales_csv

_MOST_MB = 600


def dicts(bench: Bench) -> Iterator[Row]:
    source, postgres = sales_csv(bench, count := bench.size(ROWS)), bench.server(postgres_server)
    peer = Loading(call("peers.tables:dlt_from_dicts", source, postgres.url()), postgres)
    us, them = bench.race(our_upsert(source, postgres), peer, repeat=1)
    yield faster(f"Upsert {count:,} CSV rows into PostgreSQL", us, "dlt's merge, from dicts", them, 8)


def growth(bench: Bench) -> Iterator[Row]:
    postgres, count = bench.server(postgres_server), bench.size(ROWS)
    upserts, extracts = [], []
    for rows in (count, 10 * count):
        source = sales_csv(bench, rows)
        upserts.append(our_upsert(source, postgres).run(bench.folder(), bench.verbose))
        fill_table(source, postgres)
        extracts.append(our_extract(postgres).run(bench.folder(), bench.verbose))
        if {upserts[-1].answer[0][0], extracts[-1].answer[0][0]} != {rows}:
            raise BenchError(f"Not all of the {rows:,} rows arrived.")
    yield _growth("Upsert into PostgreSQL", count, *upserts)
    yield _growth("PostgreSQL to Parquet", count, *extracts)


def _growth(title: str, count: int, small: Measure, large: Measure) -> Row:
    met = large.seconds <= 13 * small.seconds and max(small.mb or 0, large.mb or 0) < _MOST_MB
    target = f"at most 13x the time, under {_MOST_MB} MB"
    return row(f"{title}, {10 * count:,} rows", large, f"Itself, on {count:,}", small, target, met)


CASES = {"dicts": dicts, "growth": growth}
