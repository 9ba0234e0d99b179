"""Requests and responses, and their bodies as JSON values."""

import re
import time
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Self

import msgspec

from airflow_batch.services.http.errors import (
    HttpRequestError,
    HttpResponseError,
    HttpStatusError,
    HttpUnavailableError,
)
from airflow_batch.services.http.urls import Url, form
from airflow_batch.services.secrets import Secrets
from airflow_batch.values import MAX_NESTING, copy_json, decode, encode, to_text

MAX_RETRY_AFTER = 3600
"""The longest `Retry-After` that is waited out, in seconds."""

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "PUT", "DELETE"})
_PASSING = frozenset({408, 409, 423, 425, 429})
"""The statuses below 500 that describe the moment, and not the request."""
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_CHARSET = re.compile(r'charset="?([\w-]+)')
_JSON = re.compile(r"[^;]*[/+]json\s*(;|$)")
_TEXT = re.compile(r"^$|^text/|charset=|[/+]xml|json|yaml|csv|javascript|urlencoded")


def header_lines(headers: Mapping[str, Any]) -> dict[str, str]:
    """Headers as they are sent: by lower-case name, so that they merge, and without those that are null."""
    lines = {}
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name) or name.lower() in ("content-length", "transfer-encoding"):
            raise HttpRequestError(f"A header named {name!r} cannot be set.")
        if value is not None:
            lines[name.lower()] = text = to_text(value).strip(" \t")
            if _CONTROL.search(text):
                raise HttpRequestError(f"The value of the header {name} holds a line break or a control character.")
    return lines


@dataclass(slots=True)
class Request:
    method: str
    url: Url
    headers: dict[str, str]
    body: bytes | None
    timeout: float
    has_effects: bool = True
    """False if the stage says that it only reads, whatever its method."""

    @classmethod
    def of(cls, method: str, url: Url, headers: Mapping[str, Any], body: Any, timeout: float) -> Self:
        """The body is sent as JSON, unless a Content-Type among the headers asks for a form or for text."""
        lines = header_lines(headers)
        if body is None:
            return cls(method, url, lines, None, timeout)
        kind = lines.setdefault("content-type", "application/json").lower()
        if isinstance(body, dict) and kind.startswith("application/x-www-form-urlencoded"):
            body = form(body)
        data = body.encode() if isinstance(body, str) and not _JSON.match(kind) else encode(body)
        return cls(method, url, lines, data, timeout)

    @property
    def is_idempotent(self) -> bool:
        return self.method in _IDEMPOTENT or not self.has_effects or bool(self.headers.get("idempotency-key"))

    def __str__(self) -> str:
        return f"{self.method} {self.url}"


@dataclass(slots=True)
class Response:
    request: Request
    status: int
    reason: str
    headers: dict[str, str]
    content: bytes

    def output(self, secrets: Secrets) -> dict[str, Any]:
        """As expressions see it. `secrets` are kept out of errors, and out of bytes that base64 would disguise."""
        kind = self.headers.get("content-type", "").lower()
        body: Any
        try:
            if not self.content:
                body = None
            elif _JSON.match(kind):
                body = decode(self._text(kind))
                if self.content.count(b"[") + self.content.count(b"{") > MAX_NESTING:
                    body = copy_json(body)
            elif _TEXT.search(kind):
                body = self._text(kind)
            else:
                body = b64encode(secrets.mask_data(self.content.decode("latin-1")).encode("latin-1")).decode()
        except (msgspec.DecodeError, UnicodeError, LookupError, RecursionError) as error:
            raise HttpResponseError(
                f"{self.request} answered {self.status}, but its body is not valid {kind or 'text'} ({error})"
                f"{self._excerpt(secrets)}"
            ) from None
        return {"status_code": self.status, "headers": self.headers, "body": body}

    def error(self, secrets: Secrets) -> HttpStatusError:
        """What is raised if the status is not an accepted one."""
        message = f"{self.request} answered {self.status} {self.reason}".rstrip()
        if self.status in (301, 302) and "location" in self.headers:
            target = self.headers["location"].partition("?")[0]
            message += f" (to {target}, which is not followed, since a redirected {self.request.method} loses its body)"
        error: HttpStatusError
        if self.status not in (429, 502, 503, 504):
            error = HttpStatusError(message + self._excerpt(secrets))
            error.permanent = self.status in (501, 505) or (self.status < 500 and self.status not in _PASSING)
        elif (wait := self._retry_after()) is not None and wait > MAX_RETRY_AFTER:
            error = HttpUnavailableError(f"{message}, and asks us to wait {wait:,.0f} s. We wait an hour at most.")
            error.attempts = 1
        else:
            error = HttpUnavailableError(message + self._excerpt(secrets))
            error.retry_after = wait
        error.repeatable = self.status == 429 or self.request.is_idempotent
        return error

    def _text(self, kind: str) -> str:
        charset = _CHARSET.search(kind)
        return self.content.decode(charset[1] if charset else "utf-8").removeprefix("\ufeff")

    def _excerpt(self, secrets: Secrets, width: int = 300) -> str:
        try:
            text = to_text(decode(self.content))  # Undoes whatever escapes might disguise a secret.
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            text = self.content.decode(errors="replace")
        text = " ".join(_CONTROL.sub(" ", secrets.mask_message(text)[: width * 10]).split())
        return text and f": {text[:width]}{'...' * (len(text) > width)}"

    def _retry_after(self) -> float | None:
        text = self.headers.get("retry-after", "")
        if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
            return float(text)
        if (until := _timestamp(text)) is None:
            return None
        # The server's own clock, where it tells it, since ours may differ.
        return max(until - (_timestamp(self.headers.get("date", "")) or time.time()), 0.0)


def _timestamp(http_date: str) -> float | None:
    try:
        return mktime_tz(parts) if (parts := parsedate_tz(http_date)) else None
    except (ValueError, OverflowError):
        return None
