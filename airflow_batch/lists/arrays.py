"""Arrow arrays that stand for JSON values. Arrow's kernels spell them several times faster than Python could.

A *plain* array has one of these types, and its nulls are JSON's.

| Type | Its values in a record |
|---|---|
| null, bool, int64, string | The same. |
| float64, without NaN or infinity; decimal, with a scale from 0 to 6 | Numbers. |
| date32; timestamp in microseconds, in UTC or without a zone. The years are 1000 to 9999. | ISO 8601 text. |
| binary, which is `JSON` here | Any value, of which it holds the JSON text. |
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_batch.values import decode, encode, encode_lines

JSON = pa.binary()

_SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_NEEDS_NO_ESCAPE = bytes(set(range(0x20, 0x100)) - set(b'"\\'))
_NO_TEXT, _ZERO = pa.scalar(None, pa.string()), pa.scalar(0.0, pa.float64())
_DEEPEST = 20
"""Python takes over below so many levels of structs and lists, and knows the limit of nesting."""
_YEARS_1000_TO_9999 = (-30_610_224_000, 253_402_300_800)
"""In seconds since 1970."""
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def plain(array: Any, depth: int = 0) -> Any:
    """The plain array with the values of an array from outside, or None if only Python can tell what they are."""
    kind = array.type
    with suppress(pa.ArrowInvalid):  # Such as a text that is not UTF-8, a huge integer, or a time with nanoseconds.
        if pa.types.is_dictionary(kind):
            return plain(array.dictionary_decode())
        if pa.types.is_null(kind) or pa.types.is_boolean(kind) or (pa.types.is_decimal(kind) and 0 <= kind.scale <= 6):
            return array  # With a longer scale, a small decimal would be spelt with an exponent.
        if pa.types.is_integer(kind):
            return array.cast(pa.int64())
        if pa.types.is_float32(kind):  # By way of its shortest text, or 0.1 would be 0.10000000149.
            return plain(array.cast(pa.string()).cast(pa.float64()))
        if pa.types.is_float64(kind) and every(pc.is_finite(array)):
            return array
        if pa.types.is_string(kind) or pa.types.is_large_string(kind):
            if not content(array := array.cast(pa.string())).isascii():
                array.validate(full=True)  # Reading a file does not check that its text is UTF-8.
            return array
        if pa.types.is_date32(kind) and _has_plain_years(array.cast(pa.int32()), 1 / 86_400):
            return array
        is_moment = pa.types.is_timestamp(kind) and kind.tz in (None, "UTC", "+00:00")
        if is_moment and _has_plain_years(array.cast(pa.int64()), _PER_SECOND[kind.unit]):
            return array.cast(pa.timestamp("us", kind.tz and "UTC"))
        is_nested = pa.types.is_struct(kind) or pa.types.is_list(kind) or pa.types.is_large_list(kind)
        if is_nested and depth < _DEEPEST and (texts := _nested(array, depth + 1)) is not None:
            return pc.if_else(array.is_valid(), texts, _NO_TEXT).view(JSON)
    return None


def _nested(array: Any, depth: int) -> Any:
    """The JSON of each struct or list, as strings, or None if a member needs Python."""
    is_struct = pa.types.is_struct(array.type)
    members = [plain(member, depth) for member in (array.flatten() if is_struct else [array.flatten()])]
    if not (members and all(member is not None and is_spelt_as_in_python(member) for member in members)):
        return None
    if is_struct:
        names = [field.name for field in array.type]
        return json_objects(names, members) if len(set(names)) == len(names) else None
    ends = pc.cumulative_sum(array.value_lengths().fill_null(0).cast(pa.int32()))
    offsets = pa.concat_arrays([pa.array([0], pa.int32()), ends])
    lists = pa.ListArray.from_arrays(offsets, json_texts(members[0]).fill_null("null"))
    return joined("[", pc.binary_join(lists, text(",")), "]")


def json_objects(names: Sequence[str], columns: Sequence[Any], ending: str = "") -> Any:
    """For each row of these plain arrays, the JSON of the object that has these keys, and then the `ending`."""
    pieces, before = [], "{"
    for name, column in zip(names, columns, strict=True):
        texts, quote = (json_texts(column), "") if column.null_count else _unquoted_json(column)
        pieces += [text(f"{before}{encode(name).decode()}:{quote}"), texts]
        before = f"{quote},"
    pieces += [text(f"{before[:-1]}}}{ending}"), text("")]
    return pc.binary_join_element_wise(*pieces, null_handling="replace", null_replacement="null")


def uniform(values: Sequence[Any]) -> Any:
    """The array of JSON values that are all text, all floats, all booleans or all integers of 64 bits. Else None."""
    kinds = set(map(type, values)) - {type(None)}
    if not kinds:
        return pa.nulls(len(values))
    with suppress(OverflowError):
        if len(kinds) == 1 and (kind := _SCALARS.get(kinds.pop())):
            return pa.array(values, kind)
    return None


def array_of(values: Sequence[Any]) -> Any:
    """The plain array of any JSON values, whose `json_texts` are spelt as `values.encode` spells them."""
    array = uniform(values)
    return _encoded(values) if array is None or not is_spelt_as_in_python(array) else array


def is_spelt_as_in_python(array: Any) -> bool:
    """Arrow keeps the final zeros of a decimal, and gives an exponent to other floats than msgspec does."""
    if not pa.types.is_float64(array.type):
        return not pa.types.is_decimal(array.type)
    sizes = pc.abs(array)
    least, most = extremes(sizes)
    if least == 0:
        least = pc.min(sizes.filter(pc.not_equal(sizes, _ZERO))).as_py()
    return bool((least or 1) >= 1e-5 and (most or 1) < 1e10)


def values_of(array: Any) -> list[Any]:
    """The JSON values of a plain array."""
    kind = array.type
    if kind == JSON or pa.types.is_decimal(kind):
        values: list[Any] = decode(json_array(array))
    elif kind in (pa.int64(), pa.float64()) and len(array) and not array.null_count:
        # Older releases of pyarrow make an object of each value on the way to a list.
        numbers = memoryview(array.buffers()[1])[8 * array.offset : 8 * (array.offset + len(array))]
        values = numbers.cast("q" if kind == pa.int64() else "d").tolist()
    else:
        values = (texts_of(array) if pa.types.is_temporal(kind) else array).to_pylist()
    return values


def texts_of(array: Any) -> Any:
    """Each value of a plain array as text: a string as it is, and anything else as JSON. Nulls stay null."""
    kind = array.type
    if kind == JSON:
        return array.view(pa.string())
    if pa.types.is_timestamp(kind):  # As Python spells them: with six digits after the second, or with none.
        texts = pc.binary_replace_slice(array.cast(pa.timestamp("us")).cast(pa.string()), 10, 11, "T")
        texts = pc.replace_substring(texts, ".000000", "")
        return joined(texts, "+00:00") if kind.tz else texts
    texts = array.cast(pa.string())
    if pa.types.is_float64(kind) and some(is_whole := pc.equal(pc.floor(array), array)):
        # Arrow writes 5.0 as 5, which would come back as an integer.
        if b"e" in content(texts):
            is_whole = pc.and_not(is_whole, pc.match_substring(texts, "e"))
        return pc.replace_with_mask(texts, is_whole.fill_null(False), joined(texts.filter(is_whole), ".0"))
    return texts


def json_texts(array: Any) -> Any:
    """The JSON of each value of a plain array, as strings. Nulls stay null."""
    texts, quote = _unquoted_json(array)
    return joined(quote, texts, quote) if quote else texts


def _unquoted_json(array: Any) -> tuple[Any, str]:
    """Texts, and the quote, if any, that must be put around each to make it JSON."""
    is_text = pa.types.is_string(array.type)
    if is_text and content(array).translate(None, _NEEDS_NO_ESCAPE):
        return texts_of(_encoded(array.to_pylist())), ""
    return texts_of(array), '"' if is_text or pa.types.is_temporal(array.type) else ""


def json_array(array: Any) -> bytes:
    """The JSON of the list of a plain array's values."""
    return b"[%b]" % content(joined(json_texts(array).fill_null("null"), ","))[:-1]


def split(lines: bytes) -> Any:
    """The `JSON` array of JSON Lines."""
    return pc.split_pattern(pa.array([lines], JSON), b"\n").values[:-1]


def joined(*pieces: Any) -> Any:
    """For each row, its texts in these arrays and constants, one after another. It is null if one of them is."""
    return pc.binary_join_element_wise(*(text(each) if type(each) is str else each for each in (*pieces, "")))


def text(constant: str) -> Any:
    """A constant for a kernel. Left to work out its type, pyarrow would take far longer than most kernels do."""
    return pa.scalar(constant, pa.string())


def content(texts: Any) -> bytes:
    """The bytes of all the texts in an array of strings or JSON."""
    start, stop = bounds(texts)
    return texts.buffers()[2][start:stop].to_pybytes() if stop > start else b""


def bounds(texts: Any) -> tuple[int, int]:
    """Where the texts of an array of strings or JSON start and stop in its buffer."""
    if not len(texts):
        return 0, 0
    offsets = memoryview(texts.buffers()[1])[4 * texts.offset : 4 * (texts.offset + len(texts) + 1)].cast("i")
    return offsets[0], offsets[-1]


def every(flags: Any) -> bool:
    """Whether no flag is false. Nulls do not count."""
    return not flags.false_count


def some(flags: Any) -> bool:
    return bool(flags.true_count)


def extremes(array: Any) -> tuple[Any, Any]:
    """The least and the greatest value, which are None if there is none."""
    least, most = pc.min_max(array).as_py().values()
    return least, most


def _encoded(values: Sequence[Any]) -> Any:
    return split(encode_lines(values))


def _has_plain_years(counts: Any, per_second: float) -> bool:
    least, most = extremes(counts)
    return least is None or (_YEARS_1000_TO_9999[0] <= least / per_second <= most / per_second < _YEARS_1000_TO_9999[1])
