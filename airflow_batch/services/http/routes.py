"""How a server is reached: through which proxy, and trusting which certificates."""

import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from urllib.request import getproxies, proxy_bypass

from airflow_batch.connections import ConnectionSetupError


@dataclass(frozen=True)
class Route:
    own_tls: ssl.SSLContext | None = None
    proxies: Mapping[str, str] = field(default_factory=dict)
    """By scheme."""
    trusts_environment: bool = True
    """Whether the environment's proxy and certificates apply where the route has none."""

    def tls(self, origin: str) -> ssl.SSLContext | bool:
        if self.own_tls is None and self.trusts_environment and origin.startswith("https:"):
            bundle = environment_bundle()
            return _shared_tls(bundle) if bundle else True
        return self.own_tls or True

    def proxy(self, origin: str) -> str | None:
        own = self.proxies.get(origin.partition(":")[0])
        return own or (_environment_proxy(origin) if self.trusts_environment else None)


def environment_bundle() -> str | None:
    """The certificates that Airflow's HttpHook would trust in place of the system's."""
    return os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")


def tls_trusting(bundle: str | None) -> ssl.SSLContext:
    """`bundle` is a file or a folder of certificates, or None for the system's."""
    if bundle and Path(bundle).is_dir():
        return ssl.create_default_context(capath=bundle)
    return ssl.create_default_context(cafile=bundle)


@lru_cache(maxsize=4)
def _shared_tls(bundle: str) -> ssl.SSLContext:
    try:
        return tls_trusting(bundle)
    except OSError as error:
        raise ConnectionSetupError(
            f"No certificates can be read from {bundle}, which REQUESTS_CA_BUNDLE or CURL_CA_BUNDLE names: {error}"
        ) from None


@lru_cache(maxsize=256)
def _environment_proxy(origin: str) -> str | None:
    """aiohttp's own `trust_env` goes to a thread twice for each request, and sends the logins in ~/.netrc."""
    scheme, _, host = origin.partition("://")
    proxy = None if proxy_bypass(host) else getproxies().get(scheme)
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"
