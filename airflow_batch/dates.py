"""Reads and writes dates and times as text. Nothing here depends on the machine's time zone."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from operator import attrgetter
from typing import Any

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_DIRECTIVE = re.compile(r"%[-_0^#]*\d*[EO]?(.)", re.DOTALL)
_TIME_DIRECTIVES = frozenset("HIMSfXczZs")
_NUMBERS = {"Y": "year", "m": "month", "d": "day", "H": "hour", "M": "minute", "S": "second"}
_UTC_NAMES = ("UTC", "GMT", "UT", "Z")
_DAYS = {
    "year first": ("%Y %m %d", "%Y %b %d"),
    "day first": ("%d %m %Y",),
    "month first": ("%m %d %Y",),
    "month by name": ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"),
}
_CLOCKS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p")
_DAY_AND_CLOCK = re.compile(r"(.*?)(?:[ T](\d\d?:\d\d.*))?", re.DOTALL)
_ZONED = re.compile(
    r"(\d{4}-\d\d-\d\d)[Tt ](\d\d:\d\d)(?:(:\d\d)(?:[.,](\d+))?)? ?(?:[Zz]|([-+]\d\d(?::?\d\d){0,2}))", re.ASCII
)

zoned = _ZONED.fullmatch
"""Matches a text that is an ISO 8601 time with an offset or a Z."""


def read_iso(text: str) -> date | datetime:
    """An ISO 8601 date, or a time, which has a zone only if the text gives one. Raises `ValueError`."""
    return (date if len(text) <= len("2026-01-31") else datetime).fromisoformat(text)


def read_formatted(text: str, form: str) -> date | datetime:
    """A text in a strftime format, which gives a date if it has no time of day. Raises `ValueError`."""
    directives = _directives(form)
    try:
        if "s" in directives:
            return _read_epoch(text, form)
        moment = _read_with_zone_name(text, form) if "Z" in directives else datetime.strptime(text, form)
    except (OverflowError, re.error) as error:
        raise ValueError(str(error)) from None
    return moment.date() if _TIME_DIRECTIVES.isdisjoint(directives) else moment


def readings(text: str) -> dict[str, date | datetime]:
    """What a text in a common spelling other than ISO 8601 may mean, under each convention that can read it.

    The conventions are "year first", "day first", "month first" and "month by name".
    """
    day, clock = _DAY_AND_CLOCK.fullmatch(text).groups()  # type: ignore[union-attr]
    day = re.sub(r"[-/.,\s]+", " ", day)
    days = {convention: moment.date() for convention, forms in _DAYS.items() for moment in _matching(day, forms)}
    if not clock:
        return days
    clocks = [moment.time() for moment in _matching(clock.replace(" ", ""), _CLOCKS)]
    return {convention: datetime.combine(days[convention], clocks[0]) for convention in days if clocks}


def formatted(moment: datetime, form: str) -> str:
    """A time that has a zone, in a strftime format."""
    if (quick := _with_numbers(form)) and moment.year >= 1000:
        text: str = quick[0] % quick[1](moment)
        return text
    if "s" in _directives(form):
        # The C library would take the time for one in the machine's zone.
        form = _replaced(form, "s", str((moment - _EPOCH) // timedelta(seconds=1)))
    return moment.strftime(form)


def instant(text: str) -> str:
    """A text that sorts as the instant of a time with a zone does, to any number of digits. Other text is unchanged."""
    if not (match := zoned(text)):
        return text
    day, minute, second, fraction, offset = match.groups("")
    whole = f"{day}T{minute}{second or ':00'}"
    if offset and offset != "+00:00":
        try:
            whole = datetime.fromisoformat(whole + offset).astimezone(UTC).isoformat().removesuffix("+00:00")
        except (ValueError, OverflowError):
            return text
    return f"{whole}.{fraction}" if (fraction := fraction.rstrip("0")) else whole


@lru_cache(maxsize=256)
def _directives(form: str) -> frozenset[str]:
    return frozenset(_DIRECTIVE.findall(form))


@lru_cache(maxsize=256)
def _with_numbers(form: str) -> tuple[str, Callable[[datetime], Any]] | None:
    """If a format has only plain numbers: a template for `%`, which is several times as fast, and its arguments."""
    directives = re.findall("%(.?)", form)
    if not (directives and form.isprintable() and _NUMBERS.keys() >= set(directives)):
        return None
    return re.sub("%.", "%02d", form), attrgetter(*map(_NUMBERS.__getitem__, directives))


def _replaced(form: str, directive: str, text: str) -> str:
    return _DIRECTIVE.sub(lambda match: text if match[1] == directive else match[0], form)


def _matching(text: str, forms: Sequence[str]) -> Iterator[datetime]:
    for form in forms:
        with suppress(ValueError):
            yield datetime.strptime(text, form)


def _read_epoch(text: str, form: str) -> datetime:
    if form != "%s":
        raise ValueError("%s, the seconds since 1970, must be the whole format")
    if not re.fullmatch(r"-?[0-9]{1,20}(\.[0-9]{1,20})?", text):
        raise ValueError("it is not a number of seconds")
    return _EPOCH + timedelta(microseconds=int(Decimal(text) * 1_000_000))


def _read_with_zone_name(text: str, form: str) -> datetime:
    """Python's own %Z accepts the names of the machine's zone, and then ignores them."""
    for name in dict.fromkeys(re.findall(r"[A-Za-z]+", text[:200])):
        for moment in _matching(text, [_replaced(form, "Z", name)]):
            if moment.tzinfo:
                return moment
            if name.upper() in _UTC_NAMES:
                return moment.replace(tzinfo=UTC)
            raise ValueError(
                f"%Z reads only UTC and GMT, because a name such as {name} does not fix an offset. "
                "Replace the name by its offset, and read that with %z"
            )
    raise ValueError(f"time data {text!r} does not match format {form!r}")
