"""Builds URLs in which values stay values."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qs, quote, unquote, unquote_plus, urlencode, urljoin, urlsplit

from airflow_batch.services.http.errors import HttpRequestError
from airflow_batch.values import LazyList, preview, to_text

_DEFAULT_PORTS = {"http": 80, "https": 443}
_ABSOLUTE = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]*://")
_ILLEGAL = re.compile(r"[^A-Za-z0-9_.~!$&'()*+,;=:@/?\[\]%-]+|%(?![0-9A-Fa-f]{2})")
_HOST = re.compile(r"[a-z0-9_.:-]+")


def join_url(pieces: list[tuple[Any, bool]]) -> str:
    """The text of a `url` template. Its values are percent-encoded, but for one at the start, which is the base."""
    url = ""
    starts = []
    for piece, is_value in pieces:
        if is_value and piece is None:
            raise HttpRequestError(f"A value in the url is null{f', after {url!r}' if url else ''}.")
        if is_value and url:
            starts.append(len(url))
            url += quote(to_text(piece), safe="")
        elif is_value and piece == "":
            raise HttpRequestError("The value at the start of the url is empty.")
        else:
            url += to_text(piece)
    path = url.partition("?")[0].partition("#")[0]
    for start in starts:
        # Encoding does not help these: servers read /users/%2E%2E as /, and /users/ as all the users.
        if start <= len(path):
            segment = path[path.rfind("/", 0, start) + 1 :].partition("/")[0]
            if unquote(segment) in ("", ".", ".."):
                raise HttpRequestError(
                    f"A value in the url, after {url[:start]!r}, is {segment!r}, which would address something else."
                )
    return url


def is_absolute(url: str) -> bool:
    return _ABSOLUTE.match(url) is not None


def form_fields(fields: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The names and values of a query or a form. A list repeats its name, and null is left out."""
    return [
        (name, value)
        for name, given in fields.items()
        for value in (given if isinstance(given, list | LazyList) else [given])
        if value is not None
    ]


def bracketed(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A form's fields, with what is nested under names such as `items[0][id]`. A list of plain values stays one."""
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        members = value if isinstance(value, list | LazyList) else [value]
        is_nested = any(isinstance(member, dict | list | LazyList) for member in members)
        flat |= _leaves(name, value) if is_nested else [(name, value)]
    return flat


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list | LazyList):
        yield name, value
        return
    for key, member in value.items() if isinstance(value, dict) else enumerate(value):
        if key == "" or not {"[", "]"}.isdisjoint(str(key)):
            raise HttpRequestError(f"In a form, the key {key!r} within {name} would be read as another field.")
        yield from _leaves(f"{name}[{key}]", member)


def form(params: Mapping[str, Any]) -> str:
    """A query string."""
    return urlencode([(name, to_text(value)) for name, value in form_fields(params)], quote_via=quote)


class Url(NamedTuple):
    """An encoded http(s) URL. What was encoded already is kept to the letter, as signed URLs need."""

    origin: str
    path: str
    query: str

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            parts = urlsplit(text.strip())
            return cls(_origin(parts.scheme, parts.netloc), _encoded(parts.path) or "/", _encoded(parts.query))
        except ValueError as error:
            shown = re.sub(r"(?<=//).*@", "", text).partition("?")[0]
            raise HttpRequestError(f"{preview(shown)} is not a usable URL: {error}.") from None

    def follow(self, reference: str) -> Self:
        """Where a link on this page leads."""
        return self.parse(reference if is_absolute(reference) else urljoin(self.text, reference))

    def with_params(self, params: Mapping[str, Any]) -> Self:
        """The URL with these parameters in place of any of the same names."""
        kept = [pair for pair in self.query.split("&") if unquote_plus(pair.partition("=")[0]) not in params]
        return self._replace(query="&".join(filter(None, [*kept, form(params)])))

    @property
    def params(self) -> dict[str, Any]:
        """Each is a text, or a list of them if its name is repeated."""
        found = parse_qs(self.query, keep_blank_values=True)
        return {name: values[0] if len(values) == 1 else values for name, values in found.items()}

    @property
    def text(self) -> str:
        return f"{self.origin}{self.path}?{self.query}" if self.query else self.origin + self.path

    def __str__(self) -> str:
        """For messages, so without the query, which may hold a key."""
        return self.origin + self.path


def _encoded(text: str) -> str:
    return _ILLEGAL.sub(lambda illegal: quote(illegal[0], errors="surrogateescape"), text)


@lru_cache(maxsize=256)
def _origin(scheme: str, authority: str) -> str:
    if scheme not in _DEFAULT_PORTS:
        raise ValueError("it must start with http:// or https://, unless a conn_id supplies the host")
    if "@" in authority:
        raise ValueError("a login belongs in a connection, not in the URL")
    parts = urlsplit(f"//{authority}")
    host = (parts.hostname or "").encode("idna").decode()
    if not _HOST.fullmatch(host):
        raise ValueError("it has no valid host")
    port = "" if parts.port in (None, _DEFAULT_PORTS[scheme]) else f":{parts.port}"
    return f"{scheme}://[{host}]{port}" if ":" in host else f"{scheme}://{host}{port}"
