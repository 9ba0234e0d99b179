"""The fields that records get from their file's path: the path itself, and the columns that its folders name."""

import glob
import re
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from airflow_batch.columns import Column
from airflow_batch.formats import findings
from airflow_batch.formats.cells import CellError, Cells
from airflow_batch.formats.chunk import Chunk
from airflow_batch.formats.files import FileError
from airflow_batch.formats.options import ReadOptions, declared_column
from airflow_batch.formats.paths import NULL_FOLDER
from airflow_batch.values import decode_lines, encode, encode_lines, preview

_EMPTY_OBJECT = re.compile(rb"\{\s*\}\n")


def folder_columns(path: str, pattern: str) -> dict[str, str]:
    """The name and the escaped text of each folder such as `month=3` that a wildcard of the pattern has matched."""
    spelt_out = set(pattern.split("/"))
    matched = (name for name in path.split("/")[:-1] if spelt_out.isdisjoint((name, glob.escape(name))))
    pairs = (name.partition("=") for name in matched)
    return {unquote(name): text for name, sign, text in pairs if name and sign}


class PathFields:
    """Adds the fields to one file's records. A record's own value wins over that of a folder."""

    def __init__(self, path: str, path_as: str | None, folders: dict[str, str], options: ReadOptions) -> None:
        self._path, self._path_as = path, path_as
        self._values: dict[str, Any] = {}
        self._columns: dict[str, Column] = {}
        for name, escaped in folders.items():
            kind, text = (options.columns or {}).get(name), unquote(escaped)
            cells = Cells(kind or "string", options.decimal, options.date_format)
            try:
                is_null = escaped == NULL_FOLDER or text in (options.null_values or ())
                self._values[name] = None if is_null else cells.convert(text) if kind else text
            except CellError as error:
                raise FileError(f"{path}: in the folder that gives the column {name!r}, {error}.") from None
            self._columns[name] = cells.column or declared_column(cells.kind)
        if path_as:
            self._values[path_as], self._columns[path_as] = path, Column("string")
        self._keys = list(map(encode, self._values))
        self._ending = b"," + encode(self._values)[1:] + b"\n"

    @property
    def findings(self) -> findings.Findings:
        return findings.of_columns(self._columns, tentative=self._columns) if self._columns else {}

    def added_to(self, chunk: Chunk) -> Chunk:
        if not (self._values and chunk.count):
            return chunk
        if (batch := chunk.batch) is not None:
            if self._path_as in batch.names:
                raise self._taken()
            if not self._values.keys().isdisjoint(batch.names):
                batch = batch.respelt()
            for name in [name for name in self._values if name not in batch.names]:
                batch = batch.with_constant(name, self._values[name])
            return replace(chunk, batch=batch)
        lines, chunk = chunk.lines, replace(chunk, short_numbers=False)  # A folder's name may be a long number.
        may_have_a_key = any(key in lines or (not key.isascii() and b"\\u" in lines) for key in self._keys)
        if may_have_a_key or lines.count(b"}\n") != chunk.count or _EMPTY_OBJECT.search(lines):
            return replace(chunk, lines=encode_lines(list(map(self._extended, decode_lines(lines)))))
        return replace(chunk, lines=lines.replace(b"}\n", self._ending))

    def _extended(self, record: Any) -> Any:
        if type(record) is not dict:
            if self._path_as:
                raise FileError(f"path_as adds a key to objects, but {self._path} has the record {preview(record)}.")
            return record
        if self._path_as in record:
            raise self._taken()
        return record | {name: value for name, value in self._values.items() if name not in record}

    def _taken(self) -> FileError:
        return FileError(f"{self._path} has a field {self._path_as!r} of its own. Give path_as another name.")
