"""JSON from Arrow arrays. Arrow's kernels spell the common types, several times faster than Python could."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from airflow_batch.formats import foreign
from airflow_batch.formats.cells import with_further_digits
from airflow_batch.formats.json_checks import hidden_flaw, outline
from airflow_batch.values import decode, encode, encode_lines

_NEEDS_NO_ESCAPE = bytes(set(range(0x20, 0x100)) - set(b'"\\'))
_YEARS_1000_TO_9999 = (-30_610_224_000, 253_402_300_800)
"""In seconds since 1970."""
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_EPOCH = datetime(1970, 1, 1)

Convert = Callable[[Any], Any]


def json_texts(array: Any) -> Any:
    """An array of the JSON of each value, or None if some value needs `python_values`."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        return json_texts(array.dictionary_decode())
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or (pa.types.is_decimal(kind) and 0 <= kind.scale <= 6):
        return array.cast(pa.string())  # With a longer scale, a small decimal would get an exponent.
    if pa.types.is_float32(kind) or pa.types.is_float64(kind):
        return _floats(array)
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        array.validate(full=True)  # Reading a file does not check that its text is UTF-8.
        quoted = _joined('"', array.cast(pa.string()), '"')
        needs_escapes = len(_content(quoted).translate(None, _NEEDS_NO_ESCAPE)) > 2 * (len(array) - array.null_count)
        return None if needs_escapes else quoted
    if pa.types.is_date32(kind) and _has_plain_years(array.cast(pa.int32()), 1 / 86_400):
        return _joined('"', array.cast(pa.string()), '"')
    if pa.types.is_timestamp(kind) and kind.tz in (None, "UTC", "+00:00"):
        return _timestamps(array)
    return None


def encoded(values: Sequence[Any]) -> Any:
    """An array of the JSON of each of these JSON values."""
    return pa.array(encode_lines(values).split(b"\n")[:-1], pa.string())


def json_lines(names: Sequence[str], texts: Sequence[Any]) -> bytes:
    """JSON Lines of the objects that have these keys, from an array of JSON texts for each."""
    pieces: list[Any] = []
    for name, column in zip(names, texts, strict=True):
        pieces += [("," if pieces else "{") + encode(name).decode() + ":", column]
    return _content(pc.binary_join_element_wise(*pieces, "}\n", "", null_handling="replace", null_replacement="null"))


def _content(texts: Any) -> bytes:
    """The bytes of all the texts in an array that a kernel has just made, and that is therefore no slice."""
    size = pc.sum(pc.binary_length(texts)).as_py()
    return bytes(texts.buffers()[2][:size]) if size else b""


def _joined(*pieces: Any) -> Any:
    return pc.binary_join_element_wise(*pieces, "")


def _floats(array: Any) -> Any:
    if not pc.all(pc.is_finite(array), min_count=0).as_py():
        return None
    texts = array.cast(pa.string())
    if pc.any(is_whole := pc.equal(pc.floor(array), array)).as_py():
        # Arrow writes 5.0 as 5, which would come back as an integer.
        needs_point = pc.and_not(is_whole, pc.or_(pc.match_substring(texts, "e"), pc.match_substring(texts, ".")))
        return _joined(texts, pc.if_else(needs_point, ".0", ""))
    return texts


def _has_plain_years(counts: Any, per_second: float) -> bool:
    least, most = pc.min_max(counts).as_py().values()
    return least is None or (_YEARS_1000_TO_9999[0] <= least / per_second <= most / per_second < _YEARS_1000_TO_9999[1])


def _timestamps(array: Any) -> Any:
    """As Python spells them: with six digits after the second, or with none."""
    if not _has_plain_years(array.cast(pa.int64()), _PER_SECOND[array.type.unit]):
        return None
    try:
        texts = array.cast(pa.timestamp("us")).cast(pa.string())
    except pa.ArrowInvalid:
        return None  # Some of them have nanoseconds.
    texts = pc.replace_substring(pc.binary_replace_slice(texts, 10, 11, "T"), ".000000", "")
    return _joined('"', texts, '+00:00"' if array.type.tz else '"')


def python_values(array: Any) -> list[Any]:
    """What `foreign.to_json` takes. Raises `ValueError`, `OverflowError` or `KeyError` if a value has no such form."""
    plain_type, convert = _plain(array.type)
    values: list[Any] = (array.cast(plain_type) if convert else array).to_pylist(maps_as_pydicts="strict")
    return [value if value is None else convert(value) for value in values] if convert else values


def _plain(kind: Any) -> tuple[Any, Convert | None]:
    """For a type whose values Arrow would not give exactly: the type to cast it to, and what converts those values."""
    if pa.types.is_float32(kind):
        return pa.string(), float  # By way of its shortest text, or 0.1 would be 0.10000000149.
    if isinstance(kind, pa.JsonType):
        return kind.storage_type, _decoded
    if getattr(kind, "unit", None) == "ns":
        return pa.int64(), nanosecond_converter(kind)
    if pa.types.is_struct(kind):
        plain = {field.name: _plain(field.type) for field in kind}
        if converters := {name: convert for name, (_, convert) in plain.items() if convert}:
            return (
                pa.struct({name: member for name, (member, _) in plain.items()}),
                lambda value: value | {name: _unless_null(each, value[name]) for name, each in converters.items()},
            )
    elif pa.types.is_map(kind):
        (key_type, of_key), (item_type, of_item) = _plain(kind.key_type), _plain(kind.item_type)
        if of_key or of_item:
            return (
                pa.map_(key_type, item_type),
                lambda value: {_unless_null(of_key, key): _unless_null(of_item, item) for key, item in value.items()},
            )
    elif pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        member_type, of_member = _plain(kind.value_type)
        if of_member:
            return pa.large_list(member_type), lambda value: [_unless_null(of_member, member) for member in value]
    return kind, None


def _unless_null(convert: Convert | None, value: Any) -> Any:
    return value if value is None or convert is None else convert(value)


def _decoded(text: str) -> Any:
    line = text.encode().replace(b"\n", b" ") + b"\n"
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        raise ValueError("its text is not valid JSON") from None
    if flaw := hidden_flaw(line, outline(line)):
        raise ValueError(f"its JSON {flaw}")
    return decode(line)


def nanosecond_converter(kind: Any) -> Callable[[int], str]:
    """What spells a count of nanoseconds. Arrow would need pandas for that, as Python's times end at microseconds."""
    zone = pa.scalar(0, pa.timestamp("us", kind.tz)).as_py().tzinfo if getattr(kind, "tz", None) else None

    def spell(count: int) -> str:
        if pa.types.is_duration(kind):
            return foreign.interval(0, *(part if count >= 0 else -part for part in divmod(abs(count), 86_400 * 10**9)))
        microseconds, rest = divmod(count, 1000)
        moment = _EPOCH + timedelta(microseconds=microseconds)
        if zone:
            moment = moment.replace(tzinfo=UTC).astimezone(zone)
        value = moment.time() if pa.types.is_time(kind) else moment
        return with_further_digits(value, f"{rest:03}") if rest else value.isoformat()

    return spell
