r"""Converts between JSON and the text of PostgreSQL's COPY, many rows at a time.

That text has a line for each row, a tab between its cells, and \N for null. Its escapes are nearly those of JSON, so
most cells go from one to the other as they are. The others are mended a column at a time, in one joined text.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from types import NoneType
from typing import TYPE_CHECKING, Any

from airflow_batch.formats.foreign import to_json
from airflow_batch.services.sql.dialects import postgres_types as types
from airflow_batch.services.sql.dialects.postgres_drivers import Driver
from airflow_batch.services.sql.results import RecordSink, distinct_names, unreadable
from airflow_batch.settings import MB
from airflow_batch.values import NotJSONError, decode, encode, to_text

if TYPE_CHECKING:
    from airflow_batch.services.sql.dialects.postgres_arrow import BatchReader

_LARGE_RESULT = 2 * MB
"""A smaller one is read before pyarrow would have been imported."""
_NULL = rb"\N"
_CONTROL_CHARACTERS = bytes(set(range(32)) - set(b"\t\n"))
_NOT_JSON = re.compile(rb"\\\\|\\v|[\x00-\x08\x0b-\x1f]")
_SHORT_FRACTION = re.compile(rb"\.\d{1,5}+(?!\d)")
_WHOLE_HOURS = re.compile(rb"(?<=:\d\d)((?:\.\d+)?[-+]\d\d)\t")
_WHOLE_NUMBER = re.compile(rb"\t-?\d++(?=\t)")


class RowEncoder:
    """Makes JSON Lines of a result's rows, with the same values as a cursor would give."""

    def __init__(self, names: Sequence[str], type_codes: Sequence[int], driver: Driver) -> None:
        self._names = names
        self._menders: list[tuple[int, Callable[[list[bytes]], list[bytes]]]] = []
        members = []
        for position, (name, code) in enumerate(zip(names, type_codes, strict=True)):
            is_quoted, mend = _FORMS.get(code, (False, None))
            if code not in _FORMS:
                self._menders.append((position, partial(_through_driver, driver.loader(code))))
            elif mend:
                self._menders.append((position, partial(_joined, mend)))
            members.append(encode(name).replace(b"%", b"%%") + (b':"%s"' if is_quoted else b":%s"))
        self._line = b"{" + b",".join(members) + b"}\n"

    def lines(self, rows: bytes) -> tuple[bytes, int]:
        """The JSON Lines, and how many they are."""
        has_escapes, width = b"\\" in rows, len(self._names)
        if (has_escapes and rb"\v" in rows) or len(rows.translate(None, _CONTROL_CHARACTERS)) < len(rows):
            rows = _NOT_JSON.sub(_as_json_escape, rows)
        cells = rows[:-1].replace(b'"', rb"\"").replace(b"\n", b"\t").split(b"\t")
        for position, mend in self._menders:
            try:
                cells[position::width] = mend(cells[position::width])
            except NotJSONError as error:
                raise unreadable(self._names[position], error) from None
        count = len(cells) // width
        lines = self._line * count % tuple(cells)
        if has_escapes:  # A backslash of the text's own is doubled, so neither of these can be within a text.
            lines = lines.replace(rb'"\N"', b"null").replace(rb":\N", b":null")
        return lines, count


class ResultCopier:
    """Hands the rows of a COPY to a sink: those of a large result as Arrow columns, and any others as JSON Lines."""

    def __init__(self, descriptions: Sequence[Any], driver: Driver, sink: RecordSink, *, is_in_utc: bool) -> None:
        names = distinct_names(description.name for description in descriptions)
        self._encoder = RowEncoder(names, [description.type_code for description in descriptions], driver)
        self._descriptions, self._sink, self._is_in_utc = descriptions, sink, is_in_utc
        self._reader: BatchReader | None = None
        self._chunks: list[bytes] = []
        self._size = 0

    def add(self, rows: bytes) -> None:
        self._chunks.append(rows)
        self._size += len(rows)
        if not self._reader and self._size > _LARGE_RESULT:
            from airflow_batch.services.sql.dialects.postgres_arrow import BatchReader

            self._reader = BatchReader(self._descriptions, is_in_utc=self._is_in_utc)
        if self._reader and self._size > MB:
            self.flush()

    def flush(self) -> None:
        if self._reader and self._chunks and (batch := self._reader.read(b"".join(self._chunks))):
            self._sink.extend(batch)
        else:
            for rows in self._chunks:
                self._sink.add_lines(*self._encoder.lines(rows))
        self._chunks, self._size = [], 0


def _as_json_escape(found: re.Match[bytes]) -> bytes:
    return found[0] if found[0] == rb"\\" else rb"\u%04x" % (ord("\v") if found[0] == rb"\v" else ord(found[0]))


def _joined(mend: Callable[[bytes], bytes], cells: list[bytes]) -> list[bytes]:
    """`mend` sees a tab before and after each cell, and returns the same object if nothing needs mending."""
    mended = mend(text := b"\t".join([b"", *cells, b""]))
    return cells if mended is text else mended[1:-1].split(b"\t")


def _through_driver(load: Callable[[bytes], Any], cells: list[bytes]) -> list[bytes]:
    def text_of(cell: bytes) -> bytes:
        return decode(b'"%s"' % cell).encode() if b"\\" in cell else cell

    return [b"null" if cell == _NULL else encode(to_json(load(text_of(cell)))) for cell in cells]


def _booleans(text: bytes) -> bytes:
    return text.replace(b"t", b"true").replace(b"f", b"false")


def _numbers(text: bytes) -> bytes:
    for word in (b"NaN", b"Infinity"):
        if word in text:
            raise NotJSONError(f"the number {word.decode()}")
    return text


def _floats(text: bytes) -> bytes:
    return _WHOLE_NUMBER.sub(lambda found: found[0] + b".0", _numbers(text))


def _dates(text: bytes) -> bytes:
    if b"BC" in text:
        raise NotJSONError("a date before the year 1")
    return text


def _times(text: bytes) -> bytes:
    """As `isoformat` has them: with a T, and with six digits after the second or none."""
    return _SHORT_FRACTION.sub(lambda found: found[0].ljust(7, b"0"), _dates(text).replace(b" ", b"T"))


def _zoned_times(text: bytes) -> bytes:
    text = _times(text)
    if text.count(b"+00\t") == text.count(b"T"):
        return text.replace(b"+00\t", b"+00:00\t")
    return _WHOLE_HOURS.sub(lambda found: found[1] + b":00\t", text)


_FORMS: dict[int, tuple[bool, Callable[[bytes], bytes] | None]] = {
    **dict.fromkeys((*types.TEXTS, types.UUID), (True, None)),
    **dict.fromkeys(types.INTEGERS, (False, None)),
    **dict.fromkeys(types.FLOATS, (False, _floats)),
    types.NUMERIC: (False, _numbers),
    types.BOOLEAN: (False, _booleans),
    types.DATE: (True, _dates),
    types.TIME: (True, _times),
    types.TIMESTAMP: (True, _times),
    types.TIMESTAMPTZ: (True, _zoned_times),
}
"""For each type that needs no help from the driver: whether it is a text in JSON, and what mends its cells."""


def copy_text(columns: Sequence[Sequence[Any]]) -> bytes:
    """The rows that these columns of JSON values and bytes make."""
    return "\n".join([*map("\t".join, zip(*map(_cells, columns), strict=True)), ""]).encode()


def _cells(values: Sequence[Any]) -> Sequence[str]:
    kinds = set(map(type, values))
    if kinds.isdisjoint({str, bytes}):
        return encode(values)[1:-1].decode().replace("null", r"\N").split(",")
    if kinds <= {str, NoneType} and _escaped(joined := "".join(filter(None, values))) is joined:
        return [r"\N" if value is None else value for value in values] if NoneType in kinds else values
    return [
        r"\N" if value is None else rf"\\x{value.hex()}" if type(value) is bytes else _escaped(to_text(value))
        for value in values
    ]


def _escaped(text: str) -> str:
    """The very same object if nothing in it needs an escape."""
    if "\\" in text or "\t" in text or "\n" in text or "\r" in text:
        return text.replace("\\", r"\\").replace("\t", r"\t").replace("\n", r"\n").replace("\r", r"\r")
    return text
