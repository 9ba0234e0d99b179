"""A real PgBouncer in transaction mode on loopback, before a `Postgres`. All its clients share one server session."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from dev.local_airflow import free_port


@contextmanager
def pgbouncer(postgres):
    """Yields its port."""
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("PgBouncer is not installed")
    user, port = "postgres" if os.geteuid() == 0 else None, free_port()  # It refuses to run as root.
    with tempfile.TemporaryDirectory(prefix="airflow-batch-pgbouncer-") as folder:
        Path(folder, "users").write_text(f'"batch" "{postgres.password}"\n')
        Path(folder, "config.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        if user:
            for path in (folder, *Path(folder).iterdir()):
                shutil.chown(path, user)
        process = subprocess.Popen([program, "--quiet", "config.ini"], cwd=folder, user=user)
        try:
            while process.poll() is None:
                with suppress(psycopg.OperationalError):
                    psycopg.connect(postgres.url(), port=port).close()
                    break
                time.sleep(0.05)
            yield port
        finally:
            process.terminate()
            process.wait()
