"""An S3 server on loopback."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.request import ProxyHandler, Request, build_opener

from benchmarks.harness import Bench


@contextmanager
def bucket(bench: Bench) -> Iterator[dict[str, str]]:
    """The environment in which s3://bench is a bucket on loopback."""
    from moto.server import ThreadedMotoServer

    from tests.support.s3 import s3_environment

    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        build_opener(ProxyHandler({})).open(Request(f"{endpoint}/bench", method="PUT")).close()
        environment: dict[str, str] = s3_environment(endpoint, "aws_default")  # type: ignore[no-untyped-call]
        yield environment
    finally:
        server.stop()
