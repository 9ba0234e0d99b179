"""A queue on a running Airflow, in both task layouts."""

import json

import pytest

from tests.support.brokers import RedisQueue
from tests.support.redis import redis_server
from tests.support.running import loop, stage, transform

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("tasks", ["one", "per_stage"])
def test_messages_go_back_when_the_run_fails_and_are_acknowledged_when_it_succeeds(tasks, airflow):
    with redis_server() as url:
        queue, name, port = RedisQueue(url), f"queue-{tasks}", int(url.rpartition(":")[2].partition("/")[0])
        login = {"host": "127.0.0.1", "port": port, "password": url.split(":")[2].partition("@")[0]}
        airflow.request("POST", "/connections", json={"connection_id": name, "conn_type": "redis", **login})
        take = stage("take", "read_queue", queue.config(conn_id=name, group=queue.group))
        config = {"items": "{{stages.take.output}}", "max_failed_records": "{{input.allowed}}", "items_per_task": 9}
        pipeline = {"tasks": tasks, "stages": [take, *loop(transform("share", "12 / body"), **config)]}
        (draft := airflow.dags / f".{name}").write_text(json.dumps(pipeline))
        draft.rename(airflow.dags / f"{name}.pipeline.json")
        airflow.parse()
        queue.send(3, 0, 4)

        assert (airflow.trigger(name, {"allowed": 0}).wait(timeout=600), queue.left()) == ("failed", 3)
        assert (second := airflow.trigger(name, {"allowed": 1})).wait(timeout=600) == "success", second.log()
        assert (second.xcom(), queue.left()) == ([4, 3], 1)
