"""Real brokers on loopback, each seen through its own client: moto's SQS, Redis, and librdkafka's mock cluster."""

import json
import uuid
from contextlib import contextmanager

from tests.support.s3 import KEYS, REGION, s3_environment


class _Queue:
    def __init__(self):
        self.name = f"queue-{uuid.uuid4().hex[:12]}"

    def config(self, **further):
        return {"queue": f"{self.scheme}://{self.name}", "conn_id": "broker", **further}

    def send(self, *bodies):
        self.send_bytes([each if isinstance(each, bytes) else json.dumps(each).encode() for each in bodies])


class SqsQueue(_Queue):
    scheme = "sqs"

    def __init__(self, endpoint, name=None, **attributes):
        import boto3

        super().__init__()
        self.name = name or self.name
        self.environment = s3_environment(endpoint, "broker")
        self.client = boto3.client("sqs", endpoint_url=endpoint, region_name=REGION, **KEYS)
        self.url = self.client.create_queue(QueueName=self.name, Attributes=attributes)["QueueUrl"]

    def send_bytes(self, bodies):
        for start in range(0, len(bodies), 10):
            entries = [{"Id": str(n), "MessageBody": x.decode()} for n, x in enumerate(bodies[start : start + 10])]
            self.client.send_message_batch(QueueUrl=self.url, Entries=entries)

    def attribute(self, name):
        return self.client.get_queue_attributes(QueueUrl=self.url, AttributeNames=[name])["Attributes"][name]

    def held(self):
        return int(self.attribute("ApproximateNumberOfMessagesNotVisible"))

    def left(self):
        """How many messages have not been acknowledged."""
        return int(self.attribute("ApproximateNumberOfMessages")) + self.held()


class RedisQueue(_Queue):
    scheme = "redis"

    def __init__(self, url, group="test"):
        import redis

        super().__init__()
        self.environment, self.client, self.group = {"AIRFLOW_CONN_BROKER": url}, redis.from_url(url), group

    def send_bytes(self, bodies):
        with self.client.pipeline(transaction=False) as pipeline:
            for body in bodies:
                pipeline.xadd(self.name, {"data": body})
            pipeline.execute()

    def left(self):
        for group in self.client.xinfo_groups(self.name):
            if group["name"] == self.group.encode():
                return group["pending"] + len(self.client.xrange(self.name, b"(" + group["last-delivered-id"]))
        return self.client.xlen(self.name)


@contextmanager
def kafka_cluster():
    """Yields its address. The cluster lives in the client that has asked for it."""
    from confluent_kafka import Producer

    host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    [broker] = host.list_topics(timeout=60).brokers.values()
    yield f"{broker.host}:{broker.port}"
    del host


class KafkaQueue(_Queue):
    scheme, partitions = "kafka", 4
    """The mock cluster gives each new topic so many."""

    def __init__(self, address, group="test"):
        from confluent_kafka import Producer

        super().__init__()
        self.settings, self.group, self.sent = {"bootstrap.servers": address}, group, 0
        self.environment = {"AIRFLOW_CONN_BROKER": json.dumps({"conn_type": "kafka", "extra": self.settings})}
        self.producer = Producer({**self.settings, "queue.buffering.max.messages": 0, "log_level": 0})
        self.producer.list_topics(self.name, timeout=60)

    def send_bytes(self, bodies, partitions=1):
        for body in bodies:
            self.producer.produce(self.name, body, partition=self.sent % partitions)
            self.sent += 1
        assert not self.producer.flush(60)

    @contextmanager
    def consumer(self):
        from confluent_kafka import Consumer

        consumer = Consumer({**self.settings, "group.id": self.group, "enable.auto.commit": False})
        try:
            yield consumer
        finally:
            consumer.close()

    def left(self):
        from confluent_kafka import TopicPartition

        with self.consumer() as consumer:
            partitions = [TopicPartition(self.name, number) for number in range(self.partitions)]
            return self.sent - sum(max(each.offset, 0) for each in consumer.committed(partitions, timeout=60))
