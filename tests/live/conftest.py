import socket
import sys
import threading

import pytest

from tests.support.airflow import PYTHON, TestAirflow


@pytest.fixture(scope="session")
def metrics():
    """A StatsD server. Calling it gives the lines that it has received."""
    server, lines = socket.socket(type=socket.SOCK_DGRAM), []
    server.bind(("127.0.0.1", 0))

    def listen():
        while True:
            lines.append(server.recv(4096).decode())

    def received():
        return list(lines)

    threading.Thread(target=listen, daemon=True).start()
    received.port = server.getsockname()[1]
    return received


@pytest.fixture(scope="session")
def airflow(tmp_path_factory, metrics):
    statsd = {"ON": "true", "HOST": "127.0.0.1", "PORT": str(metrics.port), "INFLUXDB_ENABLED": "true"}
    env = {f"AIRFLOW__METRICS__STATSD_{name}": value for name, value in statsd.items()}
    if sys.executable != PYTHON:  # The environments of other versions have no StatsD client.
        env = {}
    with TestAirflow(tmp_path_factory.mktemp("airflow"), env) as running:
        yield running
