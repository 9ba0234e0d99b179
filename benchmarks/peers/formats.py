"""Each file format, read and written with the usual library, and streamed where that library can."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

Record = dict[str, Any]
_NUMBERS = {"value": int, "number": int, "quantity": int, "price": float}
_GZIP_LEVEL = 4  # As `write_file` has it. The default of 9 is much slower.


def convert(source: str, target: str) -> int:
    return write(read(source), target)


def convert_feed(source: str, target: str) -> int:
    return write(_orders_in_feed(source), target)


def _orders_in_feed(path: str) -> Iterator[Record]:
    from lxml import etree

    for _, order in etree.iterparse(path, tag="order"):
        price = order.find("price")
        yield {
            "@number": order.get("number"),
            **{name: order.findtext(name) for name in ("customer", "shop", "country", "quantity")},
            "price": {"@currency": price.get("currency"), "#text": price.text},
            "tag": [tag.text for tag in order.iterchildren("tag")],
        }
        order.clear()
        while order.getprevious() is not None:
            del order.getparent()[0]


def read(path: str, loads: Callable[[str], Any] = json.loads) -> Iterator[Record]:
    if path.endswith(".parquet"):
        from pyarrow.parquet import ParquetFile

        for batch in ParquetFile(path).iter_batches(10_000):
            yield from batch.to_pylist()
    elif path.endswith(".xlsx"):
        from python_calamine import CalamineWorkbook

        rows = CalamineWorkbook.from_path(path).get_sheet_by_index(0).iter_rows()
        header = [str(name) for name in next(rows)]
        yield from _typed((dict(zip(header, row, strict=True)) for row in rows), header)
    else:
        with _open(path, "rt") as file:
            if path.endswith((".csv", ".tsv")):
                reader = csv.DictReader(file, delimiter=_delimiter(path))
                yield from _typed(reader, reader.fieldnames or [])
            elif path.endswith(".json"):
                yield from loads(file.read())
            else:
                yield from map(loads, file)


def write(records: Iterable[Record], path: str) -> int:
    """Returns how many there were."""
    if path.endswith(".parquet"):
        return _write_parquet(iter(records), path)
    if path.endswith(".xlsx"):
        return _write_xlsx(iter(records), path)
    count = 0
    with _open(path, "wt") as file:
        if path.endswith((".csv", ".tsv")):
            writer = csv.writer(file, delimiter=_delimiter(path))
            for record in records:
                if not count:
                    writer.writerow(record)
                writer.writerow(record.values())
                count += 1
        elif path.endswith(".json"):
            file.write("[")
            for batch in _batches(iter(records)):
                file.write((",\n" if count else "") + json.dumps(batch)[1:-1])
                count += len(batch)
            file.write("]\n")
        else:
            for record in records:
                file.write(json.dumps(record) + "\n")
                count += 1
    return count


def _write_parquet(records: Iterator[Record], path: str) -> int:
    from pyarrow import Table, parquet

    tables, count = map(Table.from_pylist, _batches(records)), 0
    first = next(tables)
    with parquet.ParquetWriter(path, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)
            count += len(table)
    return count


def _write_xlsx(records: Iterator[Record], path: str) -> int:
    from xlsxwriter import Workbook

    first, count = next(records), 0
    with Workbook(path, {"constant_memory": True, "strings_to_formulas": False, "strings_to_urls": False}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, first)
        for count, record in enumerate(chain([first], records), 1):
            sheet.write_row(count, 0, record.values())
    return count


def _open(path: str, mode: str) -> IO[str]:
    if path.endswith(".gz"):
        import gzip

        return gzip.open(path, mode, compresslevel=_GZIP_LEVEL, encoding="utf-8")  # type: ignore[return-value]
    if path.endswith(".zst"):
        import zstandard

        return zstandard.open(path, mode, encoding="utf-8")  # type: ignore[no-any-return]
    return open(path, mode, encoding="utf-8", newline="" if path.endswith("sv") else None)


def _delimiter(path: str) -> str:
    return "\t" if path.endswith(".tsv") else ","


def _typed(rows: Iterable[Record], names: Iterable[Any]) -> Iterator[Record]:
    numbers = [(name, _NUMBERS[name]) for name in names if name in _NUMBERS]
    for row in rows:
        for name, kind in numbers:
            row[name] = kind(row[name])
        yield row


def _batches(records: Iterator[Record]) -> Iterator[list[Record]]:
    while batch := list(islice(records, 50_000)):
        yield batch
