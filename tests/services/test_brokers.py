"""`read_queue` on real brokers. What is the same for any source of messages is in tests/engine/test_queues.py."""

import json
import sys

import pytest

from airflow_batch.components.builtin.read_queue import ReadQueue
from airflow_batch.errors import BatchError
from tests.engine.rig import Killed, Tasks
from tests.support.brokers import KafkaQueue, RedisQueue, SqsQueue, kafka_cluster
from tests.support.redis import redis_server
from tests.support.running import CommandLine, lay_out, loop, python, redrive, run, stage

MESSAGES = "{{stages.take.output}}"
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def redis_url():
    with redis_server() as url:
        yield url


@pytest.fixture(scope="module")
def kafka_address():
    with kafka_cluster() as address:
        yield address


@pytest.fixture
def new_queue(request, monkeypatch):
    def new(scheme, **options):
        kinds = {"sqs": (SqsQueue, "s3_endpoint"), "redis": (RedisQueue, "redis_url")}
        kind, server = kinds.get(scheme, (KafkaQueue, "kafka_address"))
        queue = kind(request.getfixturevalue(server), **options)
        for name, value in queue.environment.items():
            monkeypatch.setenv(name, value)
        return queue

    return new


@pytest.fixture(params=["redis", pytest.param("kafka", marks=slow), pytest.param("sqs", marks=slow)])
def queue(request, new_queue):
    return new_queue(request.param)


class Service:
    def __init__(self, queue, *refused, **config):
        self.calls, self.refused, self.fatal = [], set(refused), None
        self.take = stage("take", "read_queue", queue.config(**config))

    def call(self, message):
        if message["body"] == self.fatal:
            self.fatal = None
            raise Killed
        if message["body"] in self.refused:
            raise ValueError("refused")
        self.calls.append(message["body"])

    def pipeline(self, **config):
        config = {"max_failed_records": -1, "fail_if_all_fail": False, "block_size": 1, **config}
        each = loop(python("call", self.call), items=MESSAGES, **config)
        return {"stages": [self.take, *each], "result": MESSAGES}


def bodies(messages):
    return sorted(each["body"] for each in messages)


def test_only_the_failed_messages_come_back(queue, tmp_path):
    queue.send(*range(12))
    service = Service(queue, 3, 7)

    assert bodies(run(service.pipeline(), tmp_path, run_id="first")) == list(range(12))
    service.refused = {7}
    queue.send(12)
    second = run(service.pipeline(), tmp_path, run_id="second")

    assert bodies(second) == [3, 7, 12]
    assert {each["attributes"].get("deliveries", 2) for each in second if each["body"] < 12} == {2}
    service.refused = set()
    redrive(service.pipeline(), tmp_path, run_id="second")
    assert (sorted(service.calls), queue.left()) == (list(range(13)), 0)


@pytest.mark.parametrize(("moment", "per_task"), [("before", 1), ("during", 9), ("after", 1), ("loop", 9)])
def test_a_kill_loses_no_message_and_repeats_none(queue, moment, per_task, tmp_path, monkeypatch):
    queue.send(*range(4))
    service, acknowledge = Service(queue, max_messages=4), ReadQueue.acknowledge

    def doomed(self, done, returned, consumer):
        acknowledge(self, done[: {"before": 0, "during": 2, "after": 4}[moment]], [], consumer)
        raise Killed

    service.fatal = 2 if moment == "loop" else None
    tasks = Tasks(pipeline := service.pipeline(items_per_task=per_task), tmp_path)
    tasks.single("take")
    with monkeypatch.context() as patch:
        patch.setattr(ReadQueue, "acknowledge", doomed)
        with pytest.raises(Killed):
            tasks.whole() and tasks.finish()
    queue.send(4)
    service.take["config"]["max_messages"] = 5

    again = run(pipeline, tmp_path, run_id="next")

    assert bodies(again) == (list(range(5)) if moment == "loop" else [4])
    assert (sorted(service.calls), queue.left()) == (list(range(5)), 0)


def test_a_malformed_body_fails_the_run_or_stays_behind(queue, tmp_path):
    queue.send(1, b"{oops", 2)
    with pytest.raises(BatchError, match="1 malformed message, and max_failed_records is 0"):
        run(Service(queue).pipeline(), tmp_path, run_id="strict")
    assert queue.left() == 3

    assert bodies(run(Service(queue, max_failed_records=1).pipeline(), tmp_path, run_id="lenient")) == [1, 2]
    assert bodies(run(Service(queue, format="text").pipeline(), tmp_path, run_id="text")) == ["{oops"]
    assert queue.left() == 0


@slow
@pytest.mark.parametrize("scheme", ["kafka", "sqs"])
def test_try_leaves_the_messages_for_the_run(scheme, new_queue, tmp_path):
    (queue := new_queue(scheme)).send("first", "second", "third")
    lay_out(pipeline := {"stages": [stage("take", "read_queue", queue.config())]}, tmp_path)
    command = CommandLine(tmp_path)
    command.environment |= queue.environment

    out, _ = command("try", "test.pipeline.json", "--limit", "2")

    assert ("first" in out, "third" in out, queue.left()) == (True, False, 3)
    assert bodies(run(pipeline, tmp_path)) == ["first", "second", "third"]


def test_an_empty_queue_is_an_empty_list(queue, tmp_path):
    assert run(Service(queue, wait=0.1).pipeline(), tmp_path) == []


def test_redis_holds_entries_from_other_consumers_and_reads_several_fields(new_queue, tmp_path):
    queue = new_queue("redis")
    queue.client.xadd(queue.name, {"sku": "007", "count": "2"})
    tasks = Tasks(pipeline := {"stages": [stage("take", "read_queue", queue.config(hold="1m"))]}, tmp_path)
    [message] = tasks.single("take").member("output", tasks.run().store)
    (other := tmp_path / "other").mkdir()
    pipeline["stages"][0]["id"] = "rival"

    assert (message["body"], run(pipeline, other)) == ({"sku": "007", "count": "2"}, [])
    queue.client.xclaim(queue.name, "test", "test.take", 0, [message["id"]], idle=61_000, justid=True)
    assert [each["id"] for each in run(pipeline, other)] == [message["id"]]


@slow
def test_kafka_goes_on_past_a_failed_offset_until_the_group_is_moved(new_queue, tmp_path):
    from confluent_kafka import TopicPartition

    queue = new_queue("kafka")
    queue.send(*range(12_010))
    service = Service(queue, 1, max_messages=6001)
    pipeline = service.pipeline(block_size="auto") | {"result": "{{length(stages.take.output)}}"}

    assert [run(pipeline, tmp_path, run_id=name) for name in "abcd"] == [6001, 6001, 10, 1]
    assert (len(service.calls), queue.left()) == (12_009, 12_009)
    with queue.consumer() as consumer:
        consumer.commit(offsets=[TopicPartition(queue.name, 0, 12_000)], asynchronous=False)
    assert (run(pipeline, tmp_path, run_id="replay"), queue.left()) == (10, 0)


@slow
def test_a_fifo_queue_keeps_the_order_of_each_group(new_queue, tmp_path):
    queue = new_queue("sqs", name="orders.fifo", FifoQueue="true", ContentBasedDeduplication="true")
    for body in ("a1", "b1", "a2", "b2", "a3"):
        queue.client.send_message(QueueUrl=queue.url, MessageBody=json.dumps(body), MessageGroupId=body[0])
    service = Service(queue, "a2")
    pipeline = service.pipeline(parallel=True, ordered_by="attributes.group")

    run(pipeline, tmp_path, run_id="first")
    assert (sorted(service.calls), queue.left(), queue.held()) == (["a1", "b1", "b2"], 2, 0)
    service.refused = set()
    run(pipeline, tmp_path, run_id="second")
    assert service.calls[3:] == ["a2", "a3"]


@slow
def test_a_message_that_sqs_would_not_delete_does_not_run_again(new_queue, tmp_path, monkeypatch):
    queue, acknowledge = new_queue("sqs"), ReadQueue.acknowledge
    queue.send(1, 2)
    service = Service(queue)

    def with_a_stale_receipt(self, done, returned, consumer):
        return acknowledge(self, [done[0]._replace(receipt="stale"), done[1]], [done[0]], consumer)

    with monkeypatch.context() as patch:
        patch.setattr(ReadQueue, "acknowledge", with_a_stale_receipt)
        run(service.pipeline(), tmp_path, run_id="first")

    assert queue.left() == 1
    assert (run(service.pipeline(), tmp_path, run_id="second"), sorted(service.calls), queue.left()) == ([], [1, 2], 0)


def test_a_missing_provider_or_connection_is_named(new_queue, tmp_path, monkeypatch):
    queue = new_queue("redis")
    monkeypatch.setitem(sys.modules, "airflow.providers.redis.hooks.redis", None)
    with pytest.raises(BatchError, match="install apache-airflow-providers-redis"):
        run(Service(queue).pipeline(), tmp_path)
    with pytest.raises(BatchError, match="There is no connection 'absent'"):
        run(Service(queue, conn_id="absent").pipeline(), tmp_path)
