"""An S3 server on loopback."""

import json
import logging
import uuid
from dataclasses import dataclass
from typing import Any

import pytest

KEYS = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}
REGION = "us-east-1"


@dataclass(frozen=True)
class Bucket:
    name: str
    conn_id: str
    client: Any
    """A boto3 client, for looking at the bucket without going through the product."""

    def url(self, key=""):
        return f"s3://{self.name}/{key}"

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def listing(self):
        return [each["Key"] for each in self.client.list_objects_v2(Bucket=self.name).get("Contents", [])]


def s3_environment(endpoint, conn_id):
    """What a process needs to reach the server, and nothing else, by `conn_id` or by default."""
    connection = {
        "conn_type": "aws",
        "login": KEYS["aws_access_key_id"],
        "password": KEYS["aws_secret_access_key"],
        "extra": {"endpoint_url": endpoint, "region_name": REGION},
    }
    return {
        f"AIRFLOW_CONN_{conn_id.upper()}": json.dumps(connection),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "NO_PROXY": "127.0.0.1",
        **{name.upper(): key for name, key in KEYS.items()},
    }


@pytest.fixture(scope="session")
def s3_endpoint():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    """A new, empty bucket, whose connection is in the environment."""
    import boto3

    # A connection's file system is kept for a while, so each server has an id of its own.
    conn_id = f"s3_{s3_endpoint.rpartition(':')[2]}"
    for name, value in s3_environment(s3_endpoint, conn_id).items():
        monkeypatch.setenv(name, value)
    client = boto3.client("s3", endpoint_url=s3_endpoint, region_name=REGION, **KEYS)
    bucket = Bucket(f"bucket-{uuid.uuid4().hex[:12]}", conn_id, client)
    client.create_bucket(Bucket=bucket.name)
    return bucket
