"""A value of any size as a file, streamed."""

import codecs
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from itertools import chain
from typing import Any, Literal

from fastapi.responses import StreamingResponse

from airflow_batch.engine.error_groups import ANY_WORDS
from airflow_batch.engine.search.failures import Failures
from airflow_batch.formats import csv_writing
from airflow_batch.formats.options import WriteOptions
from airflow_batch.formats.records import lines_of
from airflow_batch.lists.streaming import json_pieces
from airflow_batch.ui.tables import FailureTable, Table

Format = Literal["json", "jsonl", "csv"]
_MEDIA_TYPES = {"json": "application/json", "jsonl": "application/jsonl", "csv": "text/csv"}


def download(value: Any, name: str, format: Format, table: type[Table] = Table) -> StreamingResponse:
    if format == "csv":
        rows = table(value)
        # Without the byte-order mark, Excel would read the file in the machine's legacy encoding.
        pieces = chain([codecs.BOM_UTF8], _csv(rows, rows.column_names()))
    else:
        rest = json_pieces(value) if format == "json" else lines_of(value, WriteOptions("jsonl"))
        pieces = chain([next(rest, b"")], rest)  # What goes wrong at once can still be answered with an error.
    stem = re.sub(r"[^\w-]+", "_", name, flags=re.ASCII)[:200]
    headers = {"Content-Disposition": f'attachment; filename="{stem}.{format}"'}
    return StreamingResponse(pieces, media_type=_MEDIA_TYPES[format], headers=headers)


def download_failures(failures: Failures, name: str, format: Format) -> StreamingResponse:
    """Each group's file has a name of its own."""
    parts = [name, failures.stage, failures.type]
    if failures.shape != ANY_WORDS:
        words = re.findall(r"[A-Za-z]+", failures.shape)[:5]
        parts += ["_".join(words), sha256(failures.shape.encode()).hexdigest()[:4]]
    return download(failures, "-".join(filter(None, parts)), format, FailureTable)


def _csv(records: Any, columns: dict[str, None]) -> Iterator[bytes]:
    """The writer wants a stream to push to. A pipe holds it to the reader's pace, and stops it if the reader leaves."""
    reading, writing = os.pipe()

    def write() -> None:
        with os.fdopen(writing, "wb") as stream:
            csv_writing.write(records, stream, WriteOptions("csv", columns, is_settled=True))

    with ThreadPoolExecutor(1) as pool, os.fdopen(reading, "rb") as pipe:
        written = pool.submit(write)
        yield from iter(pipe.read1, b"")
        written.result()
