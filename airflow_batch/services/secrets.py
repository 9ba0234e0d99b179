"""Keeps a connection's secrets out of what a server sends back.

A message loses nothing by a mask too many, so whatever may be a secret is masked there. Data does, so only a
credential is masked in it, and only one that cannot have come there by chance.
"""

import html
import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, quote_plus

from airflow_batch.values import encode

MASK = "***"
_WORD_LENGTH = 8
"""In a message, a shorter secret is masked only as a whole word. Otherwise "a" would leave nothing to read."""

_SENSITIVE_NAME = re.compile(r"auth|key|token|secret|pass|cookie|session|credential|signature|bearer|jwt", re.I)
_CREDENTIAL_NAME = re.compile(
    r"(auth|authori[sz]ation|authentication|token|secret|pass(word|phrase)?|cookie|session|credentials?|signature"
    r"|bearer|jwt|(^|^x|api|app|application|access|admin|auth|client|consumer|developer|functions|licen[cs]e|master"
    r"|private|secret|service|session|subscription)[-_]?key)$",
    re.I,
)


def is_sensitive(name: str) -> bool:
    """Whether a header of this name may hold a secret."""
    return _SENSITIVE_NAME.search(name) is not None


def is_credential(name: str) -> bool:
    """Whether a header of this name holds a login, as `X-Api-Key` does and `X-Partition-Key` does not."""
    return _CREDENTIAL_NAME.search(name) is not None


def is_distinctive(secret: str) -> bool:
    """Whether a secret is too long to occur in data by chance, as a password such as "production" might."""
    return len(secret) >= (12 if re.search(r"\d", secret) and re.search(r"[^\W\d_]", secret) else 16)


class Secrets:
    """Some secrets, in each spelling in which a server might repeat them.

    `suspected` are texts that may be secrets, and may as well be data. They are masked in messages alone.
    """

    def __init__(self, *credentials: str | None, suspected: Iterable[str] = ()) -> None:
        self._credentials = [secret for secret in credentials if secret]
        self._suspected = [secret for secret in suspected if secret]
        secrets = self._credentials + self._suspected
        self._in_messages = _spellings(secret for secret in secrets if len(secret) >= _WORD_LENGTH)
        short = _spellings(secret for secret in secrets if len(secret) < _WORD_LENGTH)
        self._words = [re.compile(rf"(?<!\w){re.escape(text)}(?!\w)") for text in short]
        self._in_data = _spellings(filter(is_distinctive, self._credentials))
        self._in_json = [encode(text)[1:-1] for text in self._in_data]

    def plus(self, *credentials: str | None) -> "Secrets":
        return Secrets(*self._credentials, *credentials, suspected=self._suspected)

    def are_in(self, text: str) -> bool:
        """Whether the text holds any credential that is longer than a short word."""
        long = (secret for secret in self._credentials if len(secret) >= _WORD_LENGTH)
        return any(spelling in text for spelling in _spellings(long))

    def mask_message(self, message: str) -> str:
        """Mask a message before shortening it, or the start of a secret may remain."""
        message = _masked(message, self._in_messages)
        for word in self._words:
            message = word.sub(MASK, message)
        return message

    def mask_data(self, value: Any) -> Any:
        """A JSON value without the credentials: the very same object if it holds none."""
        if not self._in_json:
            return value
        text = encode(value)
        return _masked(value, self._in_data) if any(secret in text for secret in self._in_json) else value


def _masked(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {_masked(key, secrets): _masked(member, secrets) for key, member in value.items()}
    if isinstance(value, list):
        return [_masked(member, secrets) for member in value]
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, MASK)
    return value


def _spellings(secrets: Iterable[str]) -> list[str]:
    """The longest come first, so that none is left half masked by another that it contains."""
    found = set()
    for secret in secrets:
        escaped = json.dumps(secret)[1:-1]
        found |= {secret, escaped, escaped.replace("/", "\\/"), html.escape(secret)}
        found |= {quote(secret), quote(secret, safe=""), quote_plus(secret)}
    return sorted(found, key=len, reverse=True)
