"""Reads an Airflow HTTP connection: where it leads, and how to log in there."""

import re
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import quote_plus, unquote, urlsplit

import msgspec

from airflow_batch.connections import ConnectionSetupError, connection
from airflow_batch.durations import seconds
from airflow_batch.services.http.errors import HttpRequestError
from airflow_batch.services.http.messages import header_lines
from airflow_batch.services.http.oauth import Tokens, basic_login
from airflow_batch.services.http.routes import Route, environment_bundle, tls_trusting
from airflow_batch.services.http.urls import Url, is_absolute
from airflow_batch.services.masking import concealed
from airflow_batch.services.secrets import Secrets, is_credential, is_sensitive
from airflow_batch.values import decode

if TYPE_CHECKING:
    from airflow.sdk import Connection

TIMEOUT = 30.0
MAX_REDIRECTS = 10

# As for Airflow's HttpHook, every extra that is not a setting is a header.
_HOOK_SETTINGS = {"stream", "timeout", "allow_redirects", "max_redirects", "trust_env", "check_response", "srv_lookup"}
_ROUTE_SETTINGS = {"verify", "verify_ssl", "cert", "proxy", "proxies"}
_OAUTH_SETTINGS = {"token_url", "client_id", "client_secret", "client_auth", "scope", "audience", "resource"}
_PLAIN_PATH = re.compile(r"((api|rest|v?[0-9.]{1,5})(/|$))*", re.I)
_WORDS = re.compile(r"[a-z]+([-_.][a-z]+)*")


@dataclass(frozen=True)
class Endpoint:
    """By default, that of a stage without a connection."""

    conn_id: str | None = None
    base: Url | None = field(default=None, repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    route: Route = field(default_factory=Route, repr=False)
    tokens: Tokens | None = None
    fixed_secrets: Secrets = field(default_factory=Secrets)
    timeout: float = TIMEOUT
    """For a stage that states none."""
    follows_redirects: bool = True
    max_redirects: int = MAX_REDIRECTS

    @classmethod
    def of(cls, conn_id: str | None) -> Self:
        if conn_id is None:
            return cls(fixed_secrets=Secrets(*concealed()))
        found = connection(conn_id)
        try:
            return cls._read(conn_id, found)
        except (HttpRequestError, ValueError, OSError) as error:
            cause = Secrets(found.password).mask_message(str(error))
            raise ConnectionSetupError(f"The connection {conn_id!r} cannot be used for HTTP. {cause}") from None

    @classmethod
    def _read(cls, conn_id: str, found: "Connection") -> Self:
        base, extra = _base(found), _extra(found)
        route = _route(extra)
        oauth = _OAUTH_SETTINGS if "token_url" in extra else set()
        given = {name: extra[name] for name in extra.keys() - _HOOK_SETTINGS - _ROUTE_SETTINGS - oauth}
        nested = given.pop("headers") if isinstance(given.get("headers"), dict) else {}
        headers = header_lines(given | nested)
        if found.login and not oauth:
            headers.setdefault("authorization", basic_login(found.login, found.password or ""))
        elif found.password and not oauth:
            headers = header_lines({"authorization": f"Bearer {found.password}"}) | headers
        secrets = _secrets(found, base, headers, route, has_oauth=bool(oauth))
        return cls(
            conn_id,
            base,
            headers,
            route,
            _tokens(found, extra, base, secrets) if oauth else None,
            secrets,
            _timeout(extra.get("timeout")),
            _flag(extra, "allow_redirects"),
            _max_redirects(extra.get("max_redirects")),
        )

    @property
    def secrets(self) -> Secrets:
        return self.tokens.secrets if self.tokens else self.fixed_secrets

    def locate(self, url: str) -> Url:
        """The stage's `url`, which with a connection must be on its origin."""
        if self.base is None:
            return Url.parse(url)
        if not is_absolute(url):
            base = str(self.base)
            return Url.parse(base + url if url[:1] in ("", "?") else f"{base.rstrip('/')}/{url.lstrip('/')}")
        located = Url.parse(url)
        if located.origin != self.base.origin:
            raise HttpRequestError(
                f"The url is on {located.origin}, but the connection is for {self.base.origin}, "
                "and its login goes nowhere else. Leave out conn_id to call another host."
            )
        return located


def _base(found: "Connection") -> Url:
    if not found.host:
        raise ValueError("It has no host.")
    # Schema is the scheme in Airflow's form. In a connection that was written as a URI, it is the path.
    scheme, path = (found.schema or "").lower(), ""
    if scheme not in ("http", "https"):
        scheme, path = "https" if found.conn_type == "https" or found.port == 443 else "http", found.schema or ""
    parts = urlsplit(found.host if is_absolute(found.host) else f"{scheme}://{found.host}")
    if parts.query:
        raise ValueError("Its host has a query. Put that in the stage's params.")
    port = f":{found.port}" if found.port and parts.port is None else ""
    origin = Url.parse(f"{parts.scheme}://{parts.netloc}{port}").origin  # Its errors must not quote the path.
    return Url.parse(f"{origin}{parts.path}{path and '/'}{path}")


def _secrets(found: "Connection", base: Url, headers: dict[str, str], route: Route, *, has_oauth: bool) -> Secrets:
    def values(is_wanted: Callable[[str], bool]) -> list[str]:
        wanted = [value for name, value in headers.items() if is_wanted(name)]
        return [*wanted, *(value.partition(" ")[2] for value in wanted)]

    # Some services take their key as a login without a password.
    logins = [found.password or (None if has_oauth else found.login), *values(is_credential)]
    path = base.path.strip("/")
    parts = [unquote(part) for part in path.split("/") if len(part) >= 8 and not _WORDS.fullmatch(part)]
    # Without a login, the path may be the login, as a webhook's is. With one, it rather holds an account's id.
    if not (has_oauth or any(logins)):
        logins += parts
    proxy_passwords = (unquote(urlsplit(proxy).password or "") for proxy in route.proxies.values())
    paths = [] if _PLAIN_PATH.fullmatch(path) else [path, unquote(path), *parts]
    return Secrets(*logins, *proxy_passwords, *concealed(), suspected=[*values(is_sensitive), *paths])


def _extra(found: "Connection") -> dict[str, Any]:
    """`extra_dejson` takes broken JSON for none, which would send requests without their login."""
    try:
        extra = decode(found.extra or "{}")
    except msgspec.DecodeError:
        extra = None
    if not isinstance(extra, dict):
        raise ValueError("Its extra is not a JSON object.")
    return extra


def _flag(extra: dict[str, Any], name: str) -> bool:
    """True by default. In a connection that was written as a URI, it is text."""
    if (text := str(extra.get(name)).lower()) not in ("true", "false", "1", "0", "none"):
        raise ValueError(f"Its `{name}` must be true or false, not {extra[name]!r}.")
    return text not in ("false", "0")


def _timeout(given: Any) -> float:
    """HttpHook also takes a pair: the times to connect and to read."""
    if given is None:
        return TIMEOUT
    with suppress(ValueError):
        if (total := sum(map(seconds, given if isinstance(given, list) else [given]))) > 0:
            return total
    raise ValueError(f"Its `timeout` must be a number of seconds above 0, not {given!r}.")


def _max_redirects(given: Any) -> int:
    if given is not None and not str(given).isdecimal():
        raise ValueError(f"Its `max_redirects` must be a whole number, not {given!r}.")
    return MAX_REDIRECTS if given is None else int(given)


def _route(extra: dict[str, Any]) -> Route:
    proxies = extra.get("proxies") or extra.get("proxy") or {}
    if isinstance(proxies, str):
        proxies = {"http": proxies, "https": proxies}
    trusts_environment = _flag(extra, "trust_env")
    verify, cert = str(extra.get("verify", extra.get("verify_ssl", True))), extra.get("cert")
    if verify.lower() == "true":
        if not cert:
            return Route(None, proxies, trusts_environment)
        tls = tls_trusting(environment_bundle() if trusts_environment else None)
    elif verify.lower() == "false":
        tls = tls_trusting(None)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    elif verify and Path(verify).exists():
        tls = tls_trusting(verify)
    else:
        raise ValueError(f"Its `verify` must be true, false, or a file or folder of certificates, not {verify!r}.")
    if cert:
        tls.load_cert_chain(*([cert] if isinstance(cert, str) else cert))
    return Route(tls, proxies, trusts_environment)


def _tokens(found: "Connection", extra: dict[str, Any], base: Url, secrets: Secrets) -> Tokens:
    client, secret = found.login or extra.get("client_id"), found.password or extra.get("client_secret")
    if not client or not secret:
        raise ValueError("With a token_url, its login must be the client id and its password the client secret.")
    fields = {name: extra.get(name) for name in ("scope", "audience", "resource")}
    if isinstance(fields["scope"], list):
        fields["scope"] = " ".join(fields["scope"])
    login = basic_login(quote_plus(client), quote_plus(secret))  # Encoded first, as RFC 6749 asks.
    url, secrets = base.follow(extra["token_url"]), secrets.plus(secret, login.removeprefix("Basic "))
    match extra.get("client_auth", "basic"):
        case "basic":
            return Tokens(url, {"authorization": login}, fields, secrets)
        case "body":
            return Tokens(url, {}, {"client_id": client, "client_secret": secret, **fields}, secrets)
    raise ValueError('Its client_auth must be "basic" or "body".')
