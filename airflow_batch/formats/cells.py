"""Reads cells as the types that their columns declare. What has two readings is never guessed."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec

from airflow_batch import dates
from airflow_batch.columns import Column
from airflow_batch.formats.findings import COMMA, CURRENCY, POINT, TRUSTED_POINT, common_type
from airflow_batch.formats.foreign import to_json
from airflow_batch.formats.options import TEMPORAL, ColumnType, declared_column
from airflow_batch.values import (
    EXACT_DECODER,
    MAX_DIGITS,
    NUMBERS,
    Number,
    as_decimal,
    exact_number,
    may_have_long_numbers,
    preview,
    to_text,
)


class CellError(ValueError):
    """A cell is not of its column's type. `advice` names the option of `read_file` that would help."""

    def __init__(self, value: Any, problem: str, advice: str = "") -> None:
        self.problem = f"{preview(value, 60)} {problem}"
        super().__init__(f"{self.problem}: {advice}" if advice else self.problem)


_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)
_OFTEN_NULL = ("na", "n/a", "#n/a", "nan", "none", "nil", "-", "\\n")
_JSON_ARRAYS: dict[str, msgspec.json.Decoder[Any]] = {
    "integer": msgspec.json.Decoder(list[int | None]),
    "number": msgspec.json.Decoder(list[int | float | None]),
}


def _number_pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    """Digits may be grouped in threes, or as in India: 12,34,567."""
    group = f"[{grouping} '\u2019\u00a0\u202f]"
    whole = rf"\d*|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"
    return re.compile(rf"([-+]?)(?=[{decimal}]?\d)({whole})(?:[{decimal}](\d*))?([eE][-+]?\d{{1,3}})?", re.ASCII)


_NUMBERS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_ACCOUNTING_NEGATIVE = re.compile(r"\( *(.+?) *\)|(.+?) ?-")
_NO_CENTS = re.compile(r"(?<=\d[.,])[-\u2013\u2014]+$")
"""Prices are written as 49,- in much of Europe, where that dash is no minus."""
CURRENCY_SIGN = "[A-Z]{0,3}[$£¥฿\u20a0-\u20c0\uffe5]"
_CURRENCY = (
    f"{CURRENCY_SIGN}|kr\\.?|zł|Kč|AED|AUD|BRL|CAD|CHF|CNY|CZK|DKK|EUR|GBP|HKD|HUF|IDR|ILS|INR|JPY|KRW"
    "|MXN|MYR|NOK|NZD|PHP|PLN|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|ZAR"
)
_AMOUNTS = (
    re.compile(rf"([-+(]?)\s*({_CURRENCY})\s*(.+)"),
    re.compile(rf"(.*?\S)\s{{0,3}}({_CURRENCY})([-)]?)"),
)
"""Each finds what stands before the currency, the currency, and what stands after it."""
_THOUSANDS_OR_NOT = re.compile(r"[.,]\d{3}(?!\d)")
_SURE_POINT = re.compile(r"\.(?!\d{3}(?!\d))|(?<![0-9])0\.|\d{4}\.")
_WHOLE_SECONDS = re.compile(r"(\d{4}-\d\d-\d\d)[T ]((?:[01]\d|2[0-3]):\d\d:\d\d)(Z|\+\d\d:[0-5]\d|)", re.ASCII)
_BEYOND_MICROSECONDS = re.compile(r":\d\d[.,]\d{6}(\d*[1-9])")
_NUMERIC_DATE = re.compile(r"\d\d?([-/. ]+)\d\d?([-/. ]+)(\d{4}|\d\d)(?:([ T]+)\d\d?:\d\d(:\d\d)?( ?[AaPp][Mm])?)?")


class Cells:
    """Converts the cells of one column, and notes the conventions that they show.

    With `trusts_point`, the number 1.234 is a little more than one even if `decimal` is not given. Without
    `reads_currency`, `$5` is no number, which is for callers that cannot see whether a column keeps to one currency.
    """

    def __init__(
        self,
        kind: ColumnType,
        decimal: str | None = None,
        date_format: str | None = None,
        trusts_point: bool = True,
        reads_currency: bool = True,
    ) -> None:
        self.kind, self._decimal, self._date_format = kind, decimal, date_format
        self._reads_currency = reads_currency
        self._trusts_point = trusts_point and kind == "number"  # Among integers, 1.000 may well be a thousand.
        self.conventions: dict[str, str] = {}
        """The first cell that showed each decimal mark, each currency, or each order of day and month."""
        self.column = None if kind in TEMPORAL else declared_column(kind)
        """The type of the values so far. A column of dates or times has none until it has shown a value."""
        parsers: dict[str, Callable[[str], Any]] = {
            "integer": self._integer,
            "number": self._number,
            "boolean": _boolean,
            "date": self._date,
            "datetime": self._date,
            "string": str,
        }
        # A column often repeats few values, dates and flags above all.
        self._parse = lru_cache(4096)(_or_null(parsers[kind]))

    def convert(self, value: Any) -> Any:
        """One cell, which may be text or a value from a spreadsheet, a Parquet file or a record."""
        if value is None:
            return None
        if self.kind == "string":
            return to_text(to_json(value)).strip() or None
        if type(value) is str:
            return self._parse(value)
        if self.kind in TEMPORAL and isinstance(value, date):
            return self._iso(value)
        if self.kind in _JSON_ARRAYS and type(value) in NUMBERS:
            number = to_json(value)
            return number if self.kind == "number" else _whole(as_decimal(number), number)
        return self._parse(to_text(to_json(value)))

    def convert_all(self, texts: Sequence[str]) -> Sequence[Any]:
        """A column of text, converted as `convert` would but far faster. Raises `CellError` if any cell is bad."""
        if self.kind == "string":
            stripped = list(map(str.strip, texts))
            return stripped if all(stripped) else [text or None for text in stripped]
        if self.kind in _JSON_ARRAYS:
            joined = "\n".join(texts if all(texts) else [text or "null" for text in texts])
            if self._is_json_but_for_commas(joined):
                json = f"[{joined.replace(',', '.')}]".replace("\n", ",").encode()
                with suppress(msgspec.DecodeError):
                    numbers: list[Any] = _JSON_ARRAYS[self.kind].decode(json)
                    if len(numbers) == len(texts):
                        return EXACT_DECODER.decode(json) if may_have_long_numbers(json) else numbers
        return list(map(self._parse, texts))

    def _is_json_but_for_commas(self, joined: str) -> bool:
        """Whether every point or comma in these numbers is surely a decimal mark, and one that is noted already."""
        if self._decimal:
            return (",", ".")[self._decimal == ","] not in joined
        seen = self.conventions
        if "," in joined and COMMA not in seen:
            return False
        if "." in joined and POINT not in seen and (TRUSTED_POINT not in seen or _SURE_POINT.search(joined)):
            return False
        in_doubt = "," in joined or not self._trusts_point
        return not (in_doubt and _THOUSANDS_OR_NOT.search(joined))

    def _spelling(self, text: str) -> str:
        """The number as Python spells it."""
        if len(text) > MAX_DIGITS:
            raise CellError(text, "is too long for a number")
        plain, currency = _without_currency(text.replace("\u2212", "-"))
        if currency and not self._reads_currency:
            raise CellError(text, "is not a number, as it has a currency")
        if negative := _ACCOUNTING_NEGATIVE.fullmatch(plain):
            plain = f"-{negative[1] or negative[2]}"
        found = {
            mark: _respelled(match) for mark in self._decimal or ".," if (match := _NUMBERS[mark].fullmatch(plain))
        }
        readings = list(dict.fromkeys(found.values()))
        if not readings:
            if text.lower() in _OFTEN_NULL:
                raise CellError(text, "is not a number", "if it stands for no value, list it in null_values")
            raise CellError(text, "is not a number" + (f" with decimal {self._decimal!r}" if self._decimal else ""))
        if len(readings) > 1:
            if currency or not (self._trusts_point and "." in text):  # Few prices have three decimal places.
                raise CellError(text, f"may be {' or '.join(readings)}", 'give decimal, as "." or ","')
            self.conventions.setdefault(TRUSTED_POINT, text)
        elif len(found) == 1 and not self._decimal:
            self.conventions.setdefault(POINT if "." in found else COMMA, text)
        if currency:
            self.conventions.setdefault(CURRENCY + currency, text)
        return readings[0]

    def _number(self, text: str) -> Number:
        spelling = self._spelling(text)
        try:
            return exact_number(spelling)
        except ValueError:
            raise CellError(text, "is too large a number") from None

    def _integer(self, text: str) -> int:
        return _whole(as_decimal(self._number(text)), text)

    def _date(self, text: str) -> str:
        if form := self._date_format:
            with suppress(ValueError):
                return self._iso(dates.read_formatted(text, form))
        elif (found := _WHOLE_SECONDS.fullmatch(text)) and self.column == (_ZONED if found[3] else _LOCAL):
            # Timestamps rarely repeat, so no cache helps them, and spelling one anew takes most of a row's time.
            try:
                datetime.fromisoformat(text)
            except ValueError:
                pass
            else:
                return f"{found[1]}T{found[2]}{'+00:00' if found[3] == 'Z' else found[3]}"
        # ISO 8601 is understood beside any format that it cannot be mistaken for.
        if not (form and form.startswith("%Y")):
            with suppress(ValueError):
                further = _BEYOND_MICROSECONDS.search(text)
                return self._iso(dates.read_iso(text), further[1] if further else "")
        if form:
            raise CellError(text, f"does not match the date_format {form}")
        readings = dates.readings(text)
        moments = sorted(set(readings.values()))
        if len(moments) > 1:
            raise CellError(text, f"may be {moments[0].isoformat()} or {moments[1].isoformat()}", _date_advice(text))
        if not moments:
            raise CellError(text, "is not a date in a known form", _date_advice(text))
        if len(readings) == 1:
            self.conventions.setdefault(next(iter(readings)), text)
        return self._iso(moments[0])

    def _iso(self, moment: date, further_digits: str = "") -> str:
        """Python's times end at microseconds, so the digits beyond those are put into the text."""
        if self.kind == "datetime" and not isinstance(moment, datetime):
            moment = datetime.combine(moment, time())
        text, column = moment.isoformat(), _DAY
        if isinstance(moment, datetime):
            column = Column("timestamptz" if moment.tzinfo else "timestamp", 9 if further_digits else None)
            if further_digits:
                text = with_further_digits(moment, further_digits)
        if column != self.column:
            self.column = common_type(self.column or column, column)
        return text


_DAY, _LOCAL, _ZONED = Column("date"), Column("timestamp"), Column("timestamptz")


def with_further_digits(moment: Any, digits: str) -> str:
    """A time or timestamp in ISO 8601, with these digits after its microseconds."""
    text: str = moment.isoformat(timespec="microseconds")
    end = text.index(".") + len(".000000")
    return text[:end] + digits.ljust(3, "0") + text[end:]


def _date_advice(text: str) -> str:
    if re.fullmatch(r"\d{5}(?:[.,]\d+)?", text):
        return "it looks like a spreadsheet's serial number, so format the column as dates there and save it again"
    if re.fullmatch(r"\d{9,10}(?:\.\d+)?", text):
        return "if it counts the seconds since 1970, give date_format as %s"
    if not (found := _NUMERIC_DATE.fullmatch(text)):
        return "give date_format, in the notation of strftime"
    first, second, year, gap, seconds, noon = found.groups("")
    clock = gap and f"{gap}{'%I' if noon else '%H'}:%M{seconds and ':%S'}{noon and noon[:-2] + '%p'}"
    rest = f"{second}{'%Y' if len(year) == 4 else '%y'}{clock}"
    return f'give date_format, as "%d{first}%m{rest}" or "%m{first}%d{rest}"'


def _or_null(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: None if (bare := text.strip()).lower() in ("", "null") else parse(bare)


def _without_currency(text: str) -> tuple[str, str | None]:
    """The number in an amount, and its currency if it has one."""
    for pattern in _AMOUNTS:
        if found := pattern.fullmatch(text):
            number = found[1] + found[3]
            # A spreadsheet's accounting format shows zero as a dash.
            return "0" if number == "-" else _NO_CENTS.sub("00", number), found[2]
    return _NO_CENTS.sub("00", text), None


def _respelled(number: re.Match[str]) -> str:
    sign, whole, fraction, exponent = number.groups("")
    return sign + (re.sub(r"\D", "", whole) or "0") + (fraction and f".{fraction}") + exponent


def _whole(number: Decimal, cell: Any) -> int:
    if number != number.to_integral_value():
        raise CellError(cell, "is not a whole number")
    return int(number)


def _boolean(text: str) -> bool:
    if (value := _BOOLEANS.get(text.lower())) is None:
        raise CellError(text, "is not true or false")
    return value
