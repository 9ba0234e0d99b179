"""What flows between stages: JSON values, in which a list that may be too long for memory is a `LazyList`.

A number is an `int`, a `float` that stands for its shortest spelling, or a `Decimal` where a float would lose digits.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context, ContextVar
from decimal import HAVE_CONTEXTVAR, Decimal, InvalidOperation
from itertools import accumulate, chain, islice
from typing import Any, Literal

import msgspec

from airflow_batch.columns import Columns
from airflow_batch.errors import BatchError, LimitError
from airflow_batch.settings import MB, settings

MAX_NESTING = 200
"""How deeply arrays and objects may nest in a record, an input or a pipeline file."""
TOO_DEEP = f"is nested more than {MAX_NESTING} levels deep"
MAX_DIGITS = 4000
"""The most digits of a number, on either side of its point. Python refuses to write an integer much longer."""

Number = int | float | Decimal
NUMBERS = frozenset({int, float, Decimal})
_INTEGER_LIMIT = 10**MAX_DIGITS


class LazyList(ABC):
    """An immutable list that is read a block at a time, as often as needed."""

    columns: Columns | None = None
    """Its records' columns, if its source had any and the records are as they came."""
    _held: list[Any] | None = None

    @abstractmethod
    def blocks(self) -> Iterator[list[Any]]:
        """The items in order, in small lists, which the caller must not change."""

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.blocks())

    def __len__(self) -> int:
        return sum(map(len, self.blocks()))

    def __bool__(self) -> bool:
        return any(self.blocks())

    def between(self, start: int, stop: int) -> Iterator[list[Any]]:
        """The blocks of the items from `start` up to `stop`."""
        for block in self.blocks():
            if stop <= 0:
                return
            if start < len(block):
                yield block[max(start, 0) : stop]
            start -= len(block)
            stop -= len(block)

    def lines(self) -> Iterator[bytes]:
        """The items as JSON Lines, in pieces that end with a line."""
        return map(encode_lines, self.blocks())

    def exceeds(self, size: int) -> bool:
        """Whether the items take more than `size` bytes of JSON."""
        return any(so_far > size for so_far in accumulate(map(len, self.lines())))

    def held(self, holder: str, alternative: str = "") -> list[Any]:
        """All the items at once, for `holder`, which cannot stream. They are loaded once and then kept."""
        if self._held is None:
            limit = settings().max_list_mb
            if self.exceeds(limit * MB):
                raise LimitError(
                    f"{holder} must hold a whole list in memory, and this one is larger than {limit} MB. "
                    f"{alternative or 'Filter it, or select fewer fields, first'}; or raise [batch] max_list_mb. "
                    "See docs/expressions.md."
                )
            self._held = list(self)
        return self._held

    def precomputed(self, key: str) -> Any:
        """What the pushdown `key` made of this list while it was written, or None (see `expressions.pushdown`)."""
        return None


def blocks_of(items: list[Any] | LazyList, size: int = 512) -> Iterator[list[Any]]:
    """The blocks of either kind of list."""
    if isinstance(items, LazyList):
        return items.blocks()
    return (items[start : start + size] for start in range(0, len(items), size))


def _expand(value: Any) -> list[Any]:
    if isinstance(value, LazyList):
        return value.held("Putting a list inside a record or a text")
    raise TypeError(f"JSON cannot hold a value of type {type(value).__name__}")


def exact_number(number: str | Decimal) -> Number:
    """The `int`, `float` or `Decimal` that holds all of a number's digits.

    Raises `ValueError` for a text that is no number, for NaN and infinity, and for more than `MAX_DIGITS` digits.
    """
    if isinstance(number, str):
        if "." not in number and "e" not in number and "E" not in number and len(number) <= MAX_DIGITS:
            return int(number)
        return _fractional(number)
    if not number.is_finite():
        raise ValueError(f"{number} is not a finite number")
    text = str(number)
    return _fractional(text) if "." in text and "E" not in text else _narrowed(number)


def _fractional(text: str) -> Number:
    """A number that is written with a point or an exponent."""
    number = float(text)
    if (len(text) <= 16 and "." in text and 1e-300 < abs(number) < 1e300) or repr(number) == text:
        return number  # A float holds any 15 digits.
    try:
        exact = Decimal(text)
    except InvalidOperation:
        raise ValueError("the number is out of range") from None
    if math.isinf(number) and "e" in text.lower():
        raise ValueError("the number is out of range")
    return number if as_decimal(number) == exact else _narrowed(exact)


def _narrowed(exact: Decimal) -> Number:
    exponent = int(exact.as_tuple().exponent)
    if exact and (exact.adjusted() >= MAX_DIGITS or exponent < -MAX_DIGITS):
        raise ValueError(f"a number may have at most {MAX_DIGITS:,} digits on either side of its point")
    if exponent >= 0:
        return int(exact)
    return number if as_decimal(number := float(exact)) == exact else exact


def as_decimal(number: Number) -> Decimal:
    """The number as it is written."""
    return Decimal(repr(number)) if isinstance(number, float) else Decimal(number)


class Encoder:
    """Writes JSON in which a `Decimal` is a number with all its digits, and without an exponent.

    The msgspec that Airflow pins has no hook for a `Decimal`, and searching all output for one would slow every list
    down. But writing one consults the `decimal` context, which Python creates on first use and keeps in a context
    variable. So each call runs in an empty `Context`, and has met no `Decimal` if that is still empty afterwards.
    """

    def __init__(self, enc_hook: Callable[[Any], Any] | None = None, order: Literal["sorted"] | None = None) -> None:
        encoder = msgspec.json.Encoder(enc_hook=enc_hook, order=order, decimal_format="number")
        self._encode, self._encode_lines = encoder.encode, encoder.encode_lines

    def encode(self, value: Any) -> bytes:
        json = (context := _new_context()).run(self._encode, value)
        return _without_exponents(json) if context else json

    def encode_lines(self, items: Iterable[Any]) -> bytes:
        return self.encode_block(items)[0]

    def encode_value(self, value: Any) -> tuple[bytes, bool]:
        """The value's JSON, and whether floats hold all its numbers."""
        json = (context := _new_context()).run(self._encode, value)
        return (_without_exponents(json), False) if context else (json, True)

    def encode_block(self, items: Iterable[Any]) -> tuple[bytes, bool]:
        """The items as JSON Lines, and whether floats hold all their numbers."""
        lines = (context := _new_context()).run(self._encode_lines, items)
        return (_without_exponents(lines), False) if context else (lines, True)


def _used_context() -> Context:
    """Stands in for an empty one on a Python whose `decimal` does not use context variables."""
    (context := Context()).run(ContextVar[bool]("used").set, True)
    return context


_new_context: Callable[[], Context] = Context if HAVE_CONTEXTVAR else _used_context
_TEXT_OR_ODD_DECIMAL = re.compile(rb'"(?:[^"\\]++|\\.)*+"|((?<![\d.])[\d.]++E[-+]\d+|s?NaN|-?Infinity)')


def _without_exponents(json: bytes) -> bytes:
    """Rewrites the decimals that `str` has spelled with an exponent, and refuses those that are not finite."""

    def plain(found: re.Match[bytes]) -> bytes:
        if not found[1]:
            return found[0]
        if not (number := Decimal(found[1].decode())).is_finite():
            raise ValueError(f"{number} is not a finite number")
        return f"{number:f}".encode()

    is_doubtful = b"E-" in json or b"E+" in json or b"NaN" in json or b"Infinity" in json
    return _TEXT_OR_ODD_DECIMAL.sub(plain, json) if is_doubtful else json


_encoder = Encoder(_expand)
encode, encode_lines, encode_block = _encoder.encode, _encoder.encode_lines, _encoder.encode_block


FLOAT_DECODER = msgspec.json.Decoder()
"""Rounds long numbers to floats. It is the faster one, for JSON that is known to have none."""
EXACT_DECODER = msgspec.json.Decoder(float_hook=_fractional)
_NUMBER_SHAPES = bytes.maketrans(b"123456789.E", b"0000000000e")


def may_have_long_numbers(json: bytes) -> bool:
    """False if floats are sure to hold all the digits: no number has over 15 of them, or is as small as 1e-100."""
    shapes = json.translate(_NUMBER_SHAPES)
    # For short patterns, `rfind` is about three times as fast as `in`.
    return shapes.rfind(b"0000000000000000") >= 0 or shapes.rfind(b"e-000") >= 0


def floats_suffice(json: bytes) -> bool:
    """Whether to use `FLOAT_DECODER`. The other calls Python for each float, which costs nothing if there is none."""
    return b"." in json and not may_have_long_numbers(json)


def decode(json: bytes | str | msgspec.Raw) -> Any:
    """The value of a JSON text, with all the digits of its numbers."""
    if isinstance(json, bytes) and len(json) > 200 and floats_suffice(json):  # A short text is not worth the search.
        return FLOAT_DECODER.decode(json)
    return EXACT_DECODER.decode(json)


def decode_lines(lines: bytes) -> list[Any]:
    return (FLOAT_DECODER if floats_suffice(lines) else EXACT_DECODER).decode_lines(lines)


def lines_decoder(kind: Any) -> Callable[[bytes], list[Any]]:
    """A `decode_lines` for a msgspec type, such as a `TypedDict` of only the fields that are needed, each as `Any`."""
    exact, fast = msgspec.json.Decoder(kind, float_hook=_fractional), msgspec.json.Decoder(kind)
    return lambda lines: (fast if floats_suffice(lines) else exact).decode_lines(lines)


def indented(json: bytes) -> bytes:
    return msgspec.json.format(json, indent=2)


def to_text(value: Any) -> str:
    """A value as it appears inside longer text: a string as it is, anything else as compact JSON."""
    return value if type(value) is str else encode(value).decode()


def preview(value: Any, width: int = 120) -> str:
    """The start of a value's JSON, for messages."""
    if isinstance(value, LazyList | list):
        value = list(islice(value, width))
    text = _abridging_encoder.encode(value).decode()
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _abridge(value: Any) -> Any:
    return list(islice(value, 50)) if isinstance(value, LazyList) else repr(value)


_abridging_encoder = Encoder(_abridge)


def kind_of(value: Any) -> str:
    """The JSON name of a value's type."""
    return "array" if isinstance(value, LazyList) else _KINDS.get(type(value), type(value).__name__)


_KINDS: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    Decimal: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class NotJSONError(BatchError):
    """Code outside the engine produced a value that JSON cannot hold."""

    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(problem, path)

    def __str__(self) -> str:
        problem, path = self.args
        return f"JSON cannot hold {problem}" + (f" (at {path.removeprefix('.')})" if path else "")


def copy_json(value: Any, depth: int = MAX_NESTING) -> Any:
    """A private, plain copy of `value`. Whatever would not come back from JSON as it went in is refused."""
    kind = type(value)
    if kind is str:
        return value if value.isascii() else _encodable(value)
    if kind is bool or value is None:
        return value
    if kind is int:
        if abs(value) < _INTEGER_LIMIT:
            return value
        raise NotJSONError(f"an integer of more than {MAX_DIGITS:,} digits")
    if kind is float:
        if math.isfinite(value):
            return value
        raise NotJSONError(f"the number {value}".replace("nan", "NaN"))
    if kind is dict or kind is list:
        if depth == 0:
            raise LimitError(f"The value {TOO_DEEP}.")
        copy = value.copy()
        for key, member in value.items() if kind is dict else enumerate(value):
            if kind is dict and not (type(key) is str and key.isascii()):
                _check_key(key)
            if not (member.isascii() if type(member) is str else type(member) is int and member.bit_length() < 64):
                try:
                    copy[key] = copy_json(member, depth - 1)
                except NotJSONError as error:
                    step = f".{key}" if kind is dict else f"[{key}]"
                    raise NotJSONError(error.args[0], step + error.args[1]) from None
        return copy
    if isinstance(value, LazyList):
        return value
    if isinstance(value, Decimal):
        try:
            return exact_number(value)
        except ValueError:
            raise NotJSONError(f"the number {value:.6}") from None
    for base, plain in _PLAIN_FORMS:
        if isinstance(value, base):
            return copy_json(plain(value), depth)
    raise NotJSONError(f"a value of type {kind.__name__}")


_PLAIN_FORMS: list[tuple[Any, Any]] = [
    (dict, dict),
    (list | tuple, list),
    (str, str.__str__),
    (int, int),
    (float, float),
]


def _check_key(key: Any) -> None:
    if not isinstance(key, str):
        raise NotJSONError(f"the key {key!r}, which is not a string")
    _encodable(key)


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise NotJSONError("text with half of a surrogate pair") from None
    return text
