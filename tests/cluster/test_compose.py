"""The files in docker/, as far as they can be checked without a Docker engine."""

import os
import re
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from cryptography.fernet import Fernet

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "docker" / "Dockerfile").read_text()
AIRFLOW_SERVICES = ("setup", "api-server", "scheduler", "dag-processor", "worker")
SECRETS = ("ADMIN_PASSWORD", "POSTGRES_PASSWORD", "REDIS_PASSWORD", "API_SECRET_KEY", "JWT_SECRET", "FERNET_KEY")


def fresh_copy(root):
    folder = shutil.copytree(ROOT / "docker", root / "docker", ignore=shutil.ignore_patterns(".env"))
    make_env(folder)
    return folder


def make_env(folder):
    subprocess.run([folder / "make-env"], check=True, capture_output=True)


def secrets_in(folder):
    values = dict(line.split("=", 1) for line in (folder / ".env").read_text().splitlines())
    return {name: values[name] for name in SECRETS}


def compose_config(folder, **env):
    if shutil.which("docker-compose") is None:
        pytest.skip("docker-compose is not installed")
    env["PATH"] = os.environ["PATH"]
    return subprocess.run(["docker-compose", "config"], cwd=folder, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return fresh_copy(tmp_path_factory.mktemp("checkout"))


@pytest.fixture(scope="module")
def services(folder):
    done = compose_config(folder)
    assert done.returncode == 0, done.stderr
    return yaml.safe_load(done.stdout)["services"]


def test_secrets_are_random_private_and_made_once(folder, tmp_path):
    secrets = secrets_in(folder)
    assert len({*secrets.values(), *secrets_in(fresh_copy(tmp_path)).values()}) == 2 * len(SECRETS)
    assert min(map(len, secrets.values())) >= 32
    Fernet(secrets["FERNET_KEY"])
    assert (folder / ".env").stat().st_mode & 0o777 == 0o600
    make_env(folder)
    assert secrets_in(folder) == secrets


def test_secrets_reach_neither_git_nor_the_image():
    assert ".env" in (ROOT / "docker" / ".gitignore").read_text().split()
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    admitted = {rule[1:] for rule in rules if rule.startswith("!")}
    assert admitted == {"README.md", "airflow_batch", "docs/*.md", "pyproject.toml", "setup.py"}


@pytest.mark.parametrize("name", SECRETS)
def test_compose_refuses_to_start_without_a_secret(folder, name):
    done = compose_config(folder, **{name: ""})
    assert done.returncode != 0
    assert "make-env" in done.stderr


def test_no_secret_is_fixed(folder, services):
    used = {services["redis"]["command"][-1]}
    for service in services.values():
        for name, value in service["environment"].items():
            used.update([value] if re.search("PASSWORD|SECRET|_KEY|_AUTH$", name) else re.findall(r":(\w*)@", value))
    assert used == set(secrets_in(folder).values())


def test_only_the_api_server_is_published_and_on_loopback(services):
    published = {name: service["ports"] for name, service in services.items() if "ports" in service}
    assert list(published) == ["api-server"]
    assert all("127.0.0.1" in str(port) for port in published["api-server"])
    assert not any("network_mode" in service for service in services.values())


@pytest.mark.parametrize("name", AIRFLOW_SERVICES)
def test_services_share_the_dags_and_a_work_store_that_they_own(folder, services, name):
    service = services[name]
    # Compose 1 prints a mount as text, and later ones as an object.
    mounts = (
        each.split(":") if isinstance(each, str) else (each["source"], each["target"]) for each in service["volumes"]
    )
    sources = {target: source for source, target, *_ in mounts}
    store = service["environment"]["AIRFLOW__BATCH__WORK_STORE"]
    assert sources[store] == "work-store"
    assert sources["/opt/airflow/dags"] == str(folder.parent / "dags")
    assert f'mkdir --mode=0700 "{store.replace("/opt/airflow", "${AIRFLOW_HOME}")}"' in DOCKERFILE
    assert "user" not in service


def test_workers_can_be_scaled(services):
    assert services["worker"]["environment"]["AIRFLOW__CORE__EXECUTOR"] == "CeleryExecutor"
    assert services["worker"]["deploy"]["replicas"] == 2
    assert not {"container_name", "hostname", "ports"} & set(services["worker"])


def test_the_image_has_the_airflow_that_is_tested():
    assert f"FROM apache/airflow:{version('apache-airflow')}-" in DOCKERFILE
