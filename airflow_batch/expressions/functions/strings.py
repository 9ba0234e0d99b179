"""Functions of text."""

import hashlib
import sys
from base64 import b64decode, b64encode
from typing import Any

from airflow_batch.expressions.errors import ExpressionLimitError, InvalidTypeError, InvalidValueError, described
from airflow_batch.expressions.functions.declaration import declare, function, whole_number
from airflow_batch.values import to_text

MAX_TEXT = 256_000_000
"""The most characters in a text that a function makes."""

declare("lower(text: string) -> string", "The text in lower case.", ("lower('ÅB')", "åb"), inline="{}.lower()")
declare("upper(text: string) -> string", "The text in upper case.", ("upper('åb')", "ÅB"), inline="{}.upper()")
declare(
    "starts_with(text: string, prefix: string) -> boolean",
    "Whether the text starts with the prefix.",
    ("starts_with('SKU-7', 'SKU')", True),
    inline="{}.startswith({})",
)
declare(
    "ends_with(text: string, suffix: string) -> boolean",
    "Whether the text ends with the suffix.",
    ("ends_with('a.csv', '.json')", False),
    inline="{}.endswith({})",
)


def _too_long(name: str) -> ExpressionLimitError:
    return ExpressionLimitError(f"{name}() would make a text of more than {MAX_TEXT:,} characters.")


@function("trim(text: string, characters?: string) -> string", ("trim(' a b ')", "a b"), ("trim('007', '0')", "7"))
def trim(text: str, characters: str = "") -> str:
    """The text without white space, or without any of these characters, at either end."""
    return text.strip(characters or None)


@function(
    "split(text: string, separator: string, count?: number) -> array",
    ("split('a,b,c', ',')", ["a", "b", "c"]),
    ("split('a,b,c', ',', 1)", ["a", "b,c"]),
    ("split('abc', '')", ["a", "b", "c"]),
)
def split(text: str, separator: str, count: float | None = None) -> list[str]:
    """The pieces between separators, cut at most `count` times. An empty separator cuts between characters."""
    cuts = len(text) if count is None else whole_number(count, "split(): count", 0, sys.maxsize)
    if separator:
        return text.split(separator, cuts)
    return [*text[:cuts], text[cuts:]] if cuts < len(text) else list(text)


@function(
    "replace(text: string, old: string, new: string, count?: number) -> string",
    ("replace('a.b.c', '.', '-')", "a-b-c"),
    ("replace('a.b.c', '.', '', 1)", "ab.c"),
)
def replace(text: str, old: str, new: str, count: float | None = None) -> str:
    """The text with `new` in place of each `old`, or of the first `count`."""
    times = len(text) + 1 if count is None else whole_number(count, "replace(): count", 0, sys.maxsize)
    growth = len(new) - len(old)
    if len(text) + times * growth > MAX_TEXT and len(text) + min(times, text.count(old)) * growth > MAX_TEXT:
        raise _too_long("replace")
    return text.replace(old, new, times)


@function("concat(...pieces: string | number | boolean) -> string", ("concat('order-', 7)", "order-7"))
def concat(*pieces: Any) -> str:
    """The pieces as one text."""
    try:
        text = "".join(pieces)
    except TypeError:
        text = "".join(map(to_text, pieces))
    if len(text) > MAX_TEXT:
        raise _too_long("concat")
    return text


@function("join(separator: string, texts: array[string]) -> string", ("join(', ', ['a', 'b'])", "a, b"))
def join(separator: str, texts: list[Any]) -> str:
    """The texts as one, with the separator between them."""
    try:
        if len(separator) * len(texts) <= MAX_TEXT and len(text := separator.join(texts)) <= MAX_TEXT:
            return text
    except TypeError:
        culprit = next(text for text in texts if type(text) is not str)
        raise InvalidTypeError(f"join() needs strings, but got {described(culprit)}.") from None
    raise _too_long("join")


@function(
    "sha256(text: string) -> string",
    ("sha256('abc')[:16]", "ba7816bf8f01cfea"),
)
def sha256(text: str) -> str:
    """The SHA-256 digest of the text's UTF-8 bytes, as 64 hexadecimal digits."""
    return hashlib.sha256(text.encode()).hexdigest()


@function("to_base64(text: string) -> string", ("to_base64('né')", "bsOp"))
def to_base64(text: str) -> str:
    """The text's UTF-8 bytes in standard Base64."""
    if len(data := text.encode()) > MAX_TEXT // 4 * 3:
        raise _too_long("to_base64")
    return b64encode(data).decode()


@function("from_base64(text: string) -> string", ("from_base64('bsOp')", "né"), ("from_base64('Pz8_Pg')", "???>"))
def from_base64(text: str) -> str:
    """The UTF-8 text that Base64 spells, in the standard or the URL-safe alphabet. Padding is optional."""
    digits = "".join(text.split()).rstrip("=")
    try:
        return b64decode(digits + "=" * (-len(digits) % 4), altchars="-_", validate=True).decode()
    except UnicodeDecodeError:
        raise InvalidValueError(f"from_base64(): {described(text)} spells bytes that are not UTF-8 text.") from None
    except ValueError:
        raise InvalidValueError(f"from_base64(): {described(text)} is not Base64.") from None
