"""Consumers as they are written by hand, on each broker's own client. Each returns how many messages it has done."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from typing import Any

CALL_SECONDS = 0.02


async def call(message: Any) -> None:
    await asyncio.sleep(CALL_SECONDS)


def plain(broker: str, address: str, queue: str, count: str) -> dict[str, Any]:
    """One message at a time. It leaves out its start, which would weigh too much on so few."""
    started, done = 0.0, 0
    for _ in _BATCHES[broker](address, queue, int(count), 1):
        started = started or time.perf_counter()
        time.sleep(CALL_SECONDS)
        done += 1
    return {"seconds": time.perf_counter() - started, "answer": done}


def batched(broker: str, address: str, queue: str, count: str) -> int:
    return sum(map(len, _BATCHES[broker](address, queue, int(count), 1000)))


def _redis(address: str, queue: str, left: int, size: int) -> Iterator[list[Any]]:
    import redis

    client, group = redis.from_url(address), f"peer-{size}"
    client.xgroup_create(queue, group, id="0")
    while left:
        [(_, entries)] = client.xreadgroup(group, "peer", {queue: ">"}, min(size, left))
        yield [json.loads(fields[b"data"]) for _, fields in entries]
        client.xack(queue, group, *(name for name, _ in entries))
        left -= len(entries)


def _kafka(address: str, queue: str, left: int, size: int) -> Iterator[list[Any]]:
    from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

    client = Consumer({"bootstrap.servers": address, "group.id": f"peer-{size}", "enable.auto.commit": False})
    partitions = client.list_topics(queue).topics[queue].partitions
    client.assign([TopicPartition(queue, number, OFFSET_BEGINNING) for number in partitions])
    while left:
        if messages := client.consume(min(size, left), 1):
            yield [json.loads(each.value()) for each in messages]
            client.commit(asynchronous=False)
            left -= len(messages)
    client.close()


def _sqs(address: str, queue: str, left: int, size: int) -> Iterator[list[Any]]:
    import boto3

    client = boto3.client("sqs", endpoint_url=address, region_name="us-east-1")
    url = client.get_queue_url(QueueName=queue)["QueueUrl"]
    while left:
        messages = client.receive_message(QueueUrl=url, MaxNumberOfMessages=min(size, left, 10))["Messages"]
        yield [json.loads(each["Body"]) for each in messages]
        entries = [{"Id": str(n), "ReceiptHandle": each["ReceiptHandle"]} for n, each in enumerate(messages)]
        client.delete_message_batch(QueueUrl=url, Entries=entries)
        left -= len(messages)


_BATCHES: dict[str, Callable[[str, str, int, int], Iterator[list[Any]]]] = {
    "redis": _redis,
    "kafka": _kafka,
    "sqs": _sqs,
}
