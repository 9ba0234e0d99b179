"""OAuth 2.0 client credentials: one token, shared by all of a task's calls."""

import asyncio
import math
import re
import time
from base64 import b64encode
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from airflow_batch.services.http.errors import HttpError, HttpLoginError, HttpUnavailableError
from airflow_batch.services.http.messages import Request
from airflow_batch.services.http.routes import Route
from airflow_batch.services.http.transport import Transport
from airflow_batch.services.http.urls import Url
from airflow_batch.services.secrets import Secrets
from airflow_batch.values import decode

_RESPITE = 30
"""Seconds without a new login after one that did not help. Otherwise every record would try, and lock the account."""


def basic_login(login: str, password: str) -> str:
    return "Basic " + b64encode(f"{login}:{password}".encode()).decode()


class Tokens:
    def __init__(self, url: Url, headers: Mapping[str, str], fields: Mapping[str, Any], secrets: Secrets) -> None:
        self.secrets = self._lasting_secrets = secrets
        """The connection's, and the latest tokens."""
        self._url = url
        self._headers = {**headers, "accept": "application/json", "content-type": "application/x-www-form-urlencoded"}
        self._fields = {"grant_type": "client_credentials", **fields}
        self._tokens: deque[str] = deque(maxlen=8)
        self._refusal = ""
        self._good_until = self._trusted_until = -math.inf
        self._replacing = False
        self._lock = asyncio.Lock()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._good_until

    async def current(self, transport: Transport, route: Route, timeout: float) -> str:
        if self.is_due:
            async with self._lock:
                if self.is_due:
                    await self._log_in(transport, route, timeout)
        if self._refusal:
            raise HttpLoginError(self._refusal)
        return self._tokens[-1]

    def accepted(self, token: str) -> None:
        if token is self._tokens[-1]:
            self._trusted_until = -math.inf

    def rejected(self, token: str) -> bool:
        """Notes a 401, and says whether another token is worth trying."""
        if token is self._tokens[-1] and not self._refusal:
            if time.monotonic() < self._trusted_until:
                return False  # This one replaced a rejected one and has never worked, so expiry is not the cause.
            self._good_until, self._replacing = -math.inf, True
        return True

    async def _log_in(self, transport: Transport, route: Route, timeout: float) -> None:
        asked = time.monotonic()
        try:
            response = await transport.send(
                Request.of("POST", self._url, self._headers, self._fields, timeout), {}, route
            )
            if isinstance(status_error := response.error(self.secrets), HttpUnavailableError):
                raise status_error
        except HttpError as error:
            error.repeatable = True  # The record's own request has not been sent.
            raise
        token, lifetime = _grant(response.content) if response.status < 300 else (None, 0)
        if token is None:
            # An answer that we cannot read may still hold a token, so it is not quoted.
            cause = status_error if response.status >= 300 else f"{response.request} gave no usable access_token."
            self._refusal, self._good_until = f"The OAuth login failed: {cause}", time.monotonic() + _RESPITE
            return
        self._tokens.append(token)
        self.secrets = self._lasting_secrets.plus(*self._tokens, *(f"Bearer {each}" for each in self._tokens))
        self._refusal, self._good_until = "", asked + lifetime - min(lifetime / 10, 60)
        self._trusted_until = time.monotonic() + _RESPITE if self._replacing else -math.inf
        self._replacing = False


def _grant(content: bytes) -> tuple[str | None, float]:
    """The token, and its lifetime in seconds."""
    with suppress(msgspec.DecodeError, ValueError, TypeError, KeyError, RecursionError):
        grant = decode(content)
        if re.fullmatch(r"[ -~]+", grant["access_token"]):
            return grant["access_token"], float(grant.get("expires_in") or math.inf)
    return None, 0
