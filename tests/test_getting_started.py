"""What a newcomer does first: `make run`, and installing the package."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import psutil
import pytest

from dev.local_airflow import free_port

ROOT = Path(__file__).parents[1]


def demo(port, state):
    env = os.environ | {"PORT": str(port), "STATE": str(state)}
    command = [sys.executable, "-m", "dev.demo"]
    return subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_a_busy_port_gets_a_clear_message(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        process = demo(port, tmp_path)
        output, _ = process.communicate(timeout=60)

    assert process.returncode == 1
    assert f"Port {port} is in use" in output
    assert f"make run PORT={port + 1}" in output


@pytest.mark.slow
def test_it_runs_the_tutorial_on_loopback_and_stops_all_that_it_started(tmp_path):
    process, output = demo(port := free_port(), tmp_path), ""
    try:
        for line in process.stdout:
            output += line
            if "Ctrl-C" in line:
                break
        assert "8 items, 4 of high value\n  total 2502, high-value total 2196, average 312.75" in output
        started = psutil.Process(process.pid).children(recursive=True)
        sockets = [each for child in started if child.is_running() for each in child.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        assert httpx.get(f"http://127.0.0.1:{port}/api/v2/dags", trust_env=False).status_code == 401
    finally:
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)

    assert process.returncode == 0
    assert [child for child in started if child.is_running() and child.status() != psutil.STATUS_ZOMBIE] == []


def test_the_wheel_holds_the_whole_package_and_the_manual_and_nothing_else(tmp_path):
    shutil.copytree(ROOT / "airflow_batch", tmp_path / "airflow_batch", ignore=shutil.ignore_patterns("__pycache__"))
    expected = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    expected |= {f"airflow_batch/docs/{page.name}" for page in (ROOT / "docs").glob("*.md")}
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, tmp_path)

    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, capture_output=True, check=True)

    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(installed := tmp_path / "installed")

    command = [sys.executable, "-c", "from airflow_batch.cli import main; main()", "docs"]
    listing = subprocess.run(command, cwd=installed, capture_output=True, text=True, check=True).stdout
    assert "State across runs" in listing
    assert str(installed / "airflow_batch" / "docs") in listing
