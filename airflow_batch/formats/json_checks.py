"""Checks JSON text without building its values.

Decoding into `msgspec.Raw` checks the syntax at a quarter of the cost. What that lets through is looked for here.
"""

import re

import msgspec

from airflow_batch.formats.text import NOT_UTF8
from airflow_batch.values import MAX_NESTING, TOO_DEEP, decode_lines

TRAILING = "trailing characters"
_TOO_LARGE = "holds a number that is too large or too long"


def _all_but(kept: bytes) -> bytes:
    return bytes(set(range(256)) - set(kept))


_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_OPENING, _NOT_STRUCTURE = _all_but(b"[{\n"), _all_but(b'[]{}"')
_ZEROS = bytes.maketrans(b"123456789.+-E", b"000000000000e")
_LONG_EXPONENT = re.compile(rb"0e000++[\s,\]}]")


def outline(lines: bytes) -> bytes:
    """Only the line feeds, and a `[` for each opening bracket."""
    return lines.translate(_SQUARE, _NOT_OPENING)


def has_small_numbers(lines: bytes) -> bool:
    """If true, no number has over 15 digits or three in its exponent, so all are in range and floats hold them."""
    shapes = lines.translate(_ZEROS)
    return shapes.rfind(b"0" * 16) < 0 and shapes.rfind(b"0e000") < 0


def hidden_flaw(lines: bytes, their_outline: bytes, small_numbers: bool = False) -> str | None:
    """What is wrong with JSON Lines whose syntax is right, if anything. See `has_small_numbers`."""
    if b"[" * (MAX_NESTING + 1) in their_outline and unmatched(without_escapes(lines)) is None:
        return TOO_DEEP
    try:
        if not lines.isascii():
            lines.decode()
        # Only a number with hundreds of digits, or with three in its exponent, can be out of range.
        shapes = b"" if small_numbers else lines.translate(_ZEROS)
        # Text is full of the letter e, so `rfind` rules out an exponent several times as fast as the pattern does.
        if b"0" * 200 in shapes or (shapes.rfind(b"0e000") >= 0 and _LONG_EXPONENT.search(shapes)):
            decode_lines(lines)
    except UnicodeDecodeError:
        return NOT_UTF8
    except msgspec.DecodeError:
        return _TOO_LARGE
    return None


def without_escapes(text: bytes) -> bytes:
    """Text of the same length in which every quote begins or ends a string."""
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text


def unmatched(unescaped: bytes) -> bytes | None:
    """The brackets outside strings that have no partner, all made square; None if pairs nest past the limit."""
    marks = unescaped.translate(_SQUARE, _NOT_STRUCTURE).replace(b'""', b"")
    brackets = re.sub(rb'"[^"]*+"?', b"", marks)
    for _ in range(MAX_NESTING):
        if b"[]" not in brackets:
            break
        brackets = brackets.replace(b"[]", b"")
    return None if b"[]" in brackets else brackets


def reason_and_offset(error: Exception, size: int) -> tuple[str, int]:
    """What msgspec says of a text of this size. It places trailing characters one byte late."""
    found = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", str(error))
    return (found[1], int(found[2]) - (found[1] == TRAILING)) if found else ("it ends too soon", size)


def syntax_flaw(text: bytes, error: Exception) -> tuple[str, int]:
    """Why `text` could not be decoded, and at which offset."""
    if isinstance(error, RecursionError):
        return TOO_DEEP, 0
    if isinstance(error, UnicodeDecodeError) or "UTF-8" in str(error):
        return NOT_UTF8, 0
    if isinstance(error, msgspec.ValidationError):
        return _TOO_LARGE, 0
    reason, offset = reason_and_offset(error, len(text))
    if b"\0" in text[:4] or text.startswith((b"\xff\xfe", b"\xfe\xff")):
        return NOT_UTF8, 0
    if word := re.match(rb"NaN|-?Infinity", text[offset : offset + 9]):
        return f"holds {word[0].decode()}, which JSON does not allow", offset
    if "surrogate" in reason or re.search(
        rb"\\u[dD][89abAB]..$", text[max(offset - 12, 0) : offset].rpartition(b'"')[0]
    ):
        return "holds half of a surrogate pair, which is not text", offset
    near = text[offset : offset + 20].partition(b"\n")[0].decode(errors="replace")
    return f"is not valid JSON: {reason}" + (f", at {near!r}" if near else ""), offset
