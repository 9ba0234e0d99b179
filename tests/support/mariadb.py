"""A real MariaDB on loopback, in a temporary folder.

with MariaDB() as mariadb:  # Skips the test where the server or Airflow's mysql provider is not installed.
    mariadb.execute("CREATE TABLE t (id int)")
    monkeypatch.setenv("AIRFLOW_CONN_DB", mariadb.connection())
"""

import getpass
import json
import os
import secrets
import shutil
import subprocess
import tempfile
import time
from contextlib import closing, suppress
from importlib.metadata import distributions
from pathlib import Path

import pytest

from dev.local_airflow import free_port

_SMALL = ["--innodb-log-file-size=8M", "--innodb-buffer-pool-size=32M", "--innodb-flush-log-at-trx-commit=0"]


class MariaDB:
    """It has a zone other than UTC, which shows any time that is converted wrongly. `tls` gives it a certificate."""

    def __init__(self, zone="+03:00", tls=False):
        self._zone, self._has_tls = zone, tls
        self.password = f"{secrets.token_hex(6)} {secrets.token_hex(6)}"  # A URL would turn the space into a plus.

    def __enter__(self):
        self._server = shutil.which("mariadbd", path=f"{os.environ['PATH']}:/usr/sbin")
        if not (self._server and any(distributions(name="apache-airflow-providers-mysql"))):
            pytest.skip("MariaDB or Airflow's mysql provider is not installed")
        self._driver = pytest.importorskip("MySQLdb")
        self._folder = Path(tempfile.mkdtemp(prefix="airflow-batch-mariadb-"))
        self._options = ["--no-defaults", f"--datadir={self._folder}/data", f"--user={getpass.getuser()}", *_SMALL]
        subprocess.run(["mariadb-install-db", *self._options, "--skip-test-db"], check=True, capture_output=True)
        (self._folder / "init.sql").write_text(
            "CREATE DATABASE IF NOT EXISTS batch CHARACTER SET utf8mb4;\n"
            f"CREATE USER IF NOT EXISTS batch@'127.0.0.1' IDENTIFIED BY '{self.password}';\n"
            "GRANT ALL ON batch.* TO batch@'127.0.0.1';\n"
        )
        self.port = free_port()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        files = {"socket": "socket", "pid-file": "pid", "log-error": "log", "init-file": "init.sql"}
        options = [f"--{option}={self._folder / name}" for option, name in files.items()]
        options += [
            f"--port={self.port}",
            "--bind-address=127.0.0.1",
            "--skip-name-resolve",
        ]
        if self._has_tls:
            request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -keyout key.pem -out cert.pem"
            subprocess.run(["openssl", *request.split()], cwd=self._folder, check=True, capture_output=True)
            options += [f"--ssl-cert={self._folder}/cert.pem", f"--ssl-key={self._folder}/key.pem"]
        # The server knows a named zone only as its system's.
        options += [f"--default-time-zone={self._zone}"] * (":" in self._zone)
        self._process = subprocess.Popen(
            [self._server, *self._options, *options], stderr=subprocess.DEVNULL, env=os.environ | {"TZ": self._zone}
        )
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(self._driver.OperationalError):
                self.execute("SELECT 1")
                return
            time.sleep(0.05)
        self.stop()
        raise RuntimeError(f"MariaDB did not start: {(self._folder / 'log').read_text()}")

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def connection(self, **fields):
        """The value for an AIRFLOW_CONN_* variable."""
        place = {"conn_type": "mysql", "host": "127.0.0.1", "port": self.port, "schema": "batch"}
        return json.dumps({**place, "login": "batch", "password": self.password, **fields})

    def administer(self, query):
        """Runs a statement that needs more rights than the connection's user has."""
        with closing(
            self._driver.connect(unix_socket=str(self._folder / "socket"), user=getpass.getuser())
        ) as connection:
            connection.query(query)

    def connect(self, **options):
        place = {"host": "127.0.0.1", "port": self.port, "database": "batch"}
        return self._driver.connect(**place, user="batch", password=self.password, **options)

    def execute(self, query):
        """Runs and commits a statement, and returns its rows as tuples."""
        with closing(self.connect(autocommit=True)) as connection, connection.cursor() as cursor:
            cursor.execute(query)
            return list(cursor.fetchall())
