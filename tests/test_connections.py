import json
import os
import subprocess
import sys

import pytest

from airflow_batch import connections
from airflow_batch.connections import ConnectionSetupError, connection, filesystem, sql_hook, variable
from airflow_batch.engine.variables import is_sensitive
from tests.support.http_server import HttpServer


@pytest.fixture
def s3(monkeypatch):
    """A connection whose endpoint is on loopback."""
    monkeypatch.setattr(connections, "_file_systems", {})
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with HttpServer() as server:
        fields = {"conn_type": "aws", "login": "dummy-key", "password": "dummy-secret"}
        monkeypatch.setenv("AIRFLOW_CONN_LAKE", json.dumps({**fields, "extra": {"endpoint_url": server.url}}))
        yield


def in_new_process(script, tmp_path, **environment):
    environment |= {**os.environ, "AIRFLOW_HOME": str(tmp_path / "home")}
    done = subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_outside_airflow_nothing_is_printed_reconfigured_or_left_behind(tmp_path):
    script = """if True:
        import logging, os, sys
        logging.basicConfig(level=logging.DEBUG)
        handlers = list(logging.root.handlers)
        from airflow_batch.connections import sql_hook
        assert "airflow" not in sys.modules
        print(sql_hook("db").get_sqlalchemy_engine().dialect.name)
        assert (logging.root.handlers, logging.root.level) == (handlers, logging.DEBUG)
        assert "_AIRFLOW__AS_LIBRARY" not in os.environ
    """
    assert in_new_process(script, tmp_path, AIRFLOW_CONN_DB="sqlite://") == "sqlite\n"
    assert list(tmp_path.iterdir()) == []


def test_outside_airflow_a_handler_can_use_airflow_after_we_have(tmp_path):
    script = """if True:
        import os, sys
        from airflow_batch.connections import connection, variable
        assert (variable("region"), variable("absent"), "airflow" in sys.modules) == ("eu", None, False)
        connection("db")
        from airflow.sdk import ObjectStoragePath
        ObjectStoragePath(f"file://{os.getcwd()}/a").copy(f"file://{os.getcwd()}/b")
    """
    (tmp_path / "a").write_text("text")
    assert in_new_process(script, tmp_path, AIRFLOW_CONN_DB="sqlite://", AIRFLOW_VAR_REGION="eu") == ""
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "text", "b": "text"}


def test_variables(monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_REGION", "eu")
    monkeypatch.setenv("AIRFLOW__CORE__SENSITIVE_VAR_CONN_NAMES", "pin, salt")
    assert [is_sensitive(name) for name in ("region", "Stripe-API-Key", "hash_salt")] == [False, True, True]
    assert (variable("region"), variable("absent")) == ("eu", None)


def test_a_file_system_is_kept_until_its_connection_changes(s3, monkeypatch):
    fetched = []
    monkeypatch.setattr(connections, "connection", lambda conn_id: fetched.append(conn_id) or connection(conn_id))
    first = filesystem("s3://bucket/a", "lake")[0]
    assert (filesystem("s3://lake@other/b")[0] is first, fetched) == (True, ["lake"])
    monkeypatch.setattr(connections, "RECHECK_SECONDS", -1)
    assert filesystem("s3://bucket/a", "lake")[0] is first
    monkeypatch.setenv("AIRFLOW_CONN_LAKE", os.environ["AIRFLOW_CONN_LAKE"].replace("dummy-key", "new-key"))
    assert filesystem("s3://bucket/a", "lake")[0].session._credentials.access_key == "new-key"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("", "There is no connection 'db'.*AIRFLOW_CONN_DB"),
        ('{"password": "hush"', "AIRFLOW_CONN_DB is neither"),
        ("unheard-of://me:hush@host", "Install the Airflow provider"),
        ("aws://", "not a SQL database"),
    ],
)
def test_an_unusable_database_connection(monkeypatch, value, message):
    monkeypatch.setenv("AIRFLOW_CONN_DB", value)
    with pytest.raises(ConnectionSetupError, match=message) as caught:
        sql_hook("db")
    assert "hush" not in str(caught.value)


def test_a_connection_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_API", "http://me@host:81")
    assert (connection("api").login, connection("api").port) == ("me", 81)


def test_local_paths(tmp_path):
    (tmp_path / "a").write_text("text")
    for url in (f"{tmp_path}/a", f"file://{tmp_path}/a"):
        fs, path = filesystem(url, None)
        assert fs.cat_file(path) == b"text"


@pytest.mark.parametrize(("url", "conn_id"), [("s3://bucket/a?#b", "lake"), ("s3://lake@bucket/a?#b", None)])
def test_an_object_store(s3, url, conn_id):
    fs, path = filesystem(url, conn_id)
    fs.dircache["bucket"] = []
    assert (path, "s3" in fs.protocol, "bucket" in fs.dircache) == ("bucket/a?#b", True, False)


@pytest.mark.parametrize(
    ("url", "conn_id", "message"),
    [
        ("s3://bucket/key", "absent", "no connection 'absent'"),
        ("s3://absent@bucket/key", None, "no connection 'absent'"),
        ("unheard-of://bucket/key", None, "provider opens unheard-of://"),
    ],
)
def test_an_object_store_never_falls_back(s3, url, conn_id, message):
    with pytest.raises(ConnectionSetupError, match=message):
        filesystem(url, conn_id)
