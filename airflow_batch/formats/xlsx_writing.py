"""Writes an Excel workbook of one sheet, in constant memory."""

from datetime import date, datetime
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import xlsxwriter

from airflow_batch.formats.headers import MAX_COLUMNS
from airflow_batch.formats.options import WriteOptions
from airflow_batch.formats.records import UnwritableError, column_blocks, columns_of, known_columns
from airflow_batch.formats.records import settled_table as settled
from airflow_batch.values import to_text

__all__ = ["settled", "write"]

_MAX_ROWS, _MAX_TEXT, _MAX_EXACT = 1_048_576, 32_767, 10**15
_DATES = ("date", "timestamp")


def write(data: Any, stream: BinaryIO, options: WriteOptions) -> int:
    columns = columns_of(data, options)
    if len(columns) > MAX_COLUMNS:
        raise UnwritableError(f"A sheet holds {MAX_COLUMNS:,} columns, and the records have {len(columns):,}.")
    count, known = 0, {name: column.type for name, column in known_columns(data).items()}
    with TemporaryDirectory(prefix="airflow-batch-") as scratch:
        book = xlsxwriter.Workbook(stream, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True})
        sheet = _Sheet(book, list(columns), [(kind or known.get(name)) in _DATES for name, kind in columns.items()])
        for block in column_blocks(data, columns):
            if count + len(block[0]) >= _MAX_ROWS:
                raise UnwritableError(f"A sheet holds {_MAX_ROWS - 1:,} records. Write CSV or Parquet for more.")
            for row in zip(*block, strict=True):
                sheet.write_record(count, row)
                count += 1
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            raise error.args[0] from None  # A full disk, say, which another try may get past.
    return count


class _Sheet:
    """Writes text as text, so no cell is ever a formula, and as text too whatever a sheet would round or shift."""

    def __init__(self, book: Any, names: list[str], are_dates: list[bool]) -> None:
        self._sheet, self._names, self._are_dates = book.add_worksheet(), names, are_dates
        self._day, self._time = (book.add_format({"num_format": f"yyyy-mm-dd{clock}"}) for clock in ("", " hh:mm:ss"))
        for column, name in enumerate(names):
            self._write_text(0, column, name)

    def write_record(self, index: int, values: tuple[Any, ...]) -> None:
        row = index + 1
        for column, value in enumerate(values):
            kind = type(value)
            if value is None:
                continue
            if kind is bool:
                self._sheet.write_boolean(row, column, value)
            elif kind is float or (kind is int and abs(value) < _MAX_EXACT):
                self._sheet.write_number(row, column, _AllDigits(value) if kind is float else value)
            elif self._are_dates[column] and (moment := _sheet_time(value)):
                self._sheet.write_datetime(row, column, moment, self._time if "T" in value else self._day)
            else:
                self._write_text(row, column, to_text(value))

    def _write_text(self, row: int, column: int, text: str) -> None:
        if len(text) > _MAX_TEXT:
            raise UnwritableError(
                f"Record {row - 1}, column {self._names[column][:60]!r}: a cell holds at most {_MAX_TEXT:,} characters."
            )
        if text.startswith("<r>") and text.endswith("</r>"):  # The library would take this for its own XML.
            self._sheet.write_rich_string(row, column, text[0], text[1], text[2:])
        else:
            self._sheet.write_string(row, column, text)


def _sheet_time(iso: str) -> datetime | None:
    """The time, if a sheet can hold it: it has no zones, counts milliseconds, and miscounts days before March 1900."""
    try:
        moment = datetime.fromisoformat(iso)
    except ValueError:
        return None  # A database may have the date "infinity".
    fits = moment.tzinfo is None and moment.microsecond % 1000 == 0 and moment.date() >= date(1900, 3, 1)
    return moment if fits and len(iso) <= len("2026-01-31T12:00:00.000000") else None


class _AllDigits(float):
    """The library formats a number with 16 digits, and some floats need 17."""

    def __format__(self, specification: str) -> str:
        return repr(self).upper()
