"""Requests and responses, and their bodies as JSON values."""

import re
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import msgspec

from airflow_batch.errors import ServiceError
from airflow_batch.formats.files import File
from airflow_batch.services.http import media
from airflow_batch.services.http.download import Download
from airflow_batch.services.http.errors import (
    HttpRequestError,
    HttpResponseError,
    HttpStatusError,
    HttpUnavailableError,
)
from airflow_batch.services.http.multipart import Multipart
from airflow_batch.services.http.urls import Url, bracketed, form
from airflow_batch.services.http.waits import MAX_WAIT, stated_wait
from airflow_batch.services.secrets import Secrets
from airflow_batch.values import MAX_NESTING, copy_json, decode, encode, kind_of, to_text

_IDEMPOTENT = frozenset({"GET", "HEAD", "OPTIONS", "PUT", "DELETE"})
_PASSING = frozenset({408, 409, 423, 425})
"""The statuses below 500, besides 429, that describe the moment and not the request."""
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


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


class Receiver(Protocol):
    """What takes a response's body as it arrives, in place of memory."""

    download: Download

    def takes(self, response: "Response") -> bool: ...

    async def receive(self, response: "Response", chunks: AsyncIterator[bytes]) -> None: ...


@dataclass(slots=True)
class Request:
    method: str
    url: Url
    headers: dict[str, str]
    timeout: float
    body: Any = None
    content: bytes | Multipart | None = None
    """The body, and any files, as they are sent."""
    has_effects: bool | None = None
    """What the stage says, where that overrides what its method suggests."""
    download: Download | None = None
    receiver: Receiver | None = None
    on_lost_answer: Callable[[], None] | None = None
    """Called whenever the server may have answered the request without that answer arriving."""

    @classmethod
    def of(
        cls,
        method: str,
        url: Url,
        headers: Mapping[str, Any],
        body: Any,
        timeout: float,
        files: Sequence[tuple[str, File]] = (),
    ) -> Self:
        """The body is sent as JSON, unless there are files, or a Content-Type asks for a form or for text."""
        lines = header_lines(headers)
        return cls(method, url, lines, timeout, body, _content(lines, body, files))

    def with_body(self, body: Any) -> Self:
        lines = self.headers.copy()
        return replace(self, headers=lines, body=body, content=_content(lines, body, ()))

    @property
    def is_idempotent(self) -> bool:
        if self.headers.get("idempotency-key"):
            return True
        return self.method in _IDEMPOTENT if self.has_effects is None else not self.has_effects

    def mark_as_done(self, error: ServiceError) -> None:
        """Marks an error that came after this request was carried out, since a new call would send it again."""
        if not self.is_idempotent:
            error.repeatable = error.unreachable = False
            error.partly_applied = True

    def __str__(self) -> str:
        return f"{self.method} {self.url}"


def _content(lines: dict[str, str], body: Any, files: Sequence[tuple[str, File]]) -> bytes | Multipart | None:
    """Also puts its Content-Type among the header lines."""
    if body is None and not files:
        return None
    kind = lines.setdefault("content-type", "multipart/form-data" if files else "application/json").lower()
    is_multipart = kind.startswith("multipart/")
    if files and not is_multipart:
        raise HttpRequestError(f"Files are sent as multipart/form-data, but the Content-Type is {kind}. Leave it out.")
    if is_multipart and (files or not isinstance(body, str)):
        if not isinstance(body, dict | None):
            raise HttpRequestError(f"A multipart body must be an object of fields, but is {kind_of(body)}.")
        # APIs that take files read a JSON part beside them, and those that take plain forms do not.
        multipart = Multipart((body or {}) if files else bracketed(body or {}), files)
        lines["content-type"] = f"{kind.partition(';')[0]}; boundary={multipart.boundary}"
        return multipart
    if isinstance(body, dict) and kind.startswith("application/x-www-form-urlencoded"):
        body = form(bracketed(body))
    return body.encode() if isinstance(body, str) and not media.is_json(kind) else encode(body)


@dataclass(slots=True)
class Response:
    request: Request
    status: int
    reason: str
    headers: dict[str, str]
    content: bytes = b""
    is_received: bool = False
    """The body went to the request's `receiver`."""
    saved: dict[str, Any] | None = None
    """`{path, size}`, if the body went to a file."""
    is_invalid_text: bool = False
    """Set by `output`: the body claims to be text and is none, so it was given as base64."""

    @property
    def wait(self) -> float | None:
        """The seconds after which a refused request is welcome again, if the server says."""
        return stated_wait(self.status, self.headers) if self.status in (403, 429, 502, 503, 504) else None

    @property
    def pushes_back(self) -> bool:
        """Whether the server asks for fewer requests, with a wait that we are prepared for."""
        if self.status not in (403, 429, 503):
            return False
        return self.status == 429 if (wait := self.wait) is None else wait <= MAX_WAIT

    @property
    def is_repeatable(self) -> bool:
        """A 503 may come from a gateway that has passed the request on, so it does not prove that nothing happened."""
        return self.status == 429 or (self.status == 403 and self.wait is not None) or self.request.is_idempotent

    def output(self, secrets: Secrets) -> dict[str, Any]:
        """As expressions see it. `secrets` are kept out of errors, and out of bytes that base64 would disguise."""
        return {"status_code": self.status, "headers": self.headers, "body": self.saved or self._body(secrets)}

    def error(self, secrets: Secrets) -> HttpStatusError:
        """What is raised if the status is not an accepted one."""
        message, wait = f"{self.request} answered {self.status} {self.reason}".rstrip(), self.wait
        if self.status in (301, 302) and "location" in self.headers:
            target = self.headers["location"].partition("?")[0]
            message += f" (to {target}, which is not followed, since a redirected {self.request.method} loses its body)"
        error: HttpStatusError
        if wait is None and self.status not in (429, 502, 503, 504):
            error = HttpStatusError(message + self._excerpt(secrets))
            error.permanent = self.status in (501, 505) or (self.status < 500 and self.status not in _PASSING)
        elif wait is not None and wait > MAX_WAIT:
            error = HttpUnavailableError(f"{message}, and asks us to wait {wait:,.0f} s. We wait an hour at most.")
            error.attempts = 1
        else:
            error = HttpUnavailableError(message + self._excerpt(secrets))
            error.retry_after = wait
        error.repeatable = self.is_repeatable
        return error

    def _body(self, secrets: Secrets) -> Any:
        if not self.content:
            return None
        if media.is_json(kind := self.headers.get("content-type", "").lower()):
            return self._json(kind, secrets)
        if media.is_text(kind):
            with suppress(UnicodeError, LookupError):
                return media.text_of(self.content, kind)
            self.is_invalid_text = True
        return b64encode(secrets.mask_data(self.content.decode("latin-1")).encode("latin-1")).decode()

    def _json(self, kind: str, secrets: Secrets) -> Any:
        try:
            body = decode(media.text_of(self.content, kind))
        except (msgspec.DecodeError, UnicodeError, LookupError, RecursionError) as error:
            raise HttpResponseError(
                f"{self.request} answered {self.status}, but its body is not valid {kind} ({error})"
                f"{self._excerpt(secrets)}"
            ) from None
        return copy_json(body) if self.content.count(b"[") + self.content.count(b"{") > MAX_NESTING else body

    def _excerpt(self, secrets: Secrets) -> str:
        try:
            text = to_text(decode(self.content))  # Undoes whatever escapes might disguise a secret.
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            text = self.content.decode(errors="replace")
        return excerpt(text, secrets)


def excerpt(text: str, secrets: Secrets, width: int = 300) -> str:
    """The start of what a server said, on one line and after a colon, for the end of a message."""
    text = " ".join(_CONTROL.sub(" ", secrets.mask_message(text)[: width * 10]).split())
    return text and f": {text[:width]}{'...' * (len(text) > width)}"
