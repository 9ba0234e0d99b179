"""Amazon SQS. A message is held by its visibility timeout, and acknowledged by being deleted."""

import math
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from airflow_batch.services.queues.broker import Broker, Delivery, Message, QueueConnectionError, QueueError

LONGEST_HOLD = 12 * 3600
_BATCH = 10
"""The most messages that any request takes."""
_LONGEST_POLL = 20
_THREADS = 8
"""Below the 10 connections that botocore keeps."""
_PEEK_HOLD = 30


class Sqs(Broker):
    hook = "airflow.providers.amazon.aws.hooks.sqs:SqsHook"
    package = "apache-airflow-providers-amazon"

    @contextmanager
    def connected(self, hook: Any) -> Iterator[None]:
        with closing(hook(aws_conn_id=self.conn_id).get_conn()) as self._client:
            self._url = self._client.get_queue_url(QueueName=self.queue)["QueueUrl"]
            yield

    def kind_of(self, error: Exception) -> type[QueueError] | None:
        from botocore import exceptions

        if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
            return QueueConnectionError
        return QueueError if isinstance(error, exceptions.ClientError | exceptions.BotoCoreError) else None

    def receive(self, limit: int, wait: float) -> Iterator[Message]:
        deadline, hold = time.monotonic() + wait, math.ceil(self.hold)
        while not (messages := self._poll(min(limit, _BATCH), hold, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                return
        # A FIFO queue gives no more of a group while some of it are held, so its order holds among threads too.
        with ThreadPoolExecutor(_THREADS) as pool:
            ids: set[str] = set()
            while True:
                yield from messages
                before = len(ids)
                ids.update(each.id for each in messages)  # SQS may deliver one twice.
                if (taken := len(ids)) == before:
                    return
                # Requests cost money, so they overlap only once the queue has shown itself to be long.
                wanted = min(limit - taken, _BATCH * min(1 + taken // 100, _THREADS))
                counts = [min(_BATCH, wanted - start) for start in range(0, wanted, _BATCH)]
                messages = [each for some in pool.map(partial(self._poll, hold=hold), counts) for each in some]

    def peek(self, limit: int) -> Generator[Message, None, None]:
        """SQS shows no message without delivering it, so each is given back at once."""
        messages: list[Message] = []
        try:
            while len(messages) < limit and (some := self._poll(min(limit - len(messages), _BATCH), _PEEK_HOLD)):
                messages += some
        finally:
            self.acknowledge([], [Delivery(each.id, each.receipt) for each in messages])
        yield from messages

    def acknowledge(self, done: Sequence[Delivery], returned: Sequence[Delivery]) -> Collection[str]:
        refused = self._in_batches(self._client.delete_message_batch, done)
        # One that cannot be given back is no longer held, or will be delivered again once its hold has ended.
        self._in_batches(self._client.change_message_visibility_batch, returned, VisibilityTimeout=0)
        return refused

    def _poll(self, count: int, hold: int, wait: float = 0) -> list[Message]:
        answer = self._client.receive_message(
            QueueUrl=self._url,
            MaxNumberOfMessages=count,
            VisibilityTimeout=hold,
            # With no wait at all, SQS asks only some of its servers, and may find none of a few messages.
            WaitTimeSeconds=min(max(math.ceil(wait), 1), _LONGEST_POLL),
            AttributeNames=["All"],
            MessageAttributeNames=["All"],
        )
        return list(map(_message, answer.get("Messages", ())))

    def _in_batches(self, request: Any, deliveries: Sequence[Delivery], **further: Any) -> list[str]:
        """Returns the ids of those that failed: a batch succeeds as a request even if all of its entries fail."""
        failed: list[str] = []
        # One at a time, since moto, on which people try their pipelines, loses deletes that overlap.
        for start in range(0, len(deliveries), _BATCH):
            batch = deliveries[start : start + _BATCH]
            entries = [{"Id": str(n), "ReceiptHandle": each.receipt, **further} for n, each in enumerate(batch)]
            failed += (batch[int(x["Id"])].id for x in request(QueueUrl=self._url, Entries=entries).get("Failed", ()))
        return failed


def _message(given: dict[str, Any]) -> Message:
    system, own = given.get("Attributes", {}), given.get("MessageAttributes", {})
    attributes = {
        "group": system.get("MessageGroupId"),
        "headers": {name: each.get("StringValue") for name, each in own.items()},
        "deliveries": int(system.get("ApproximateReceiveCount", 1)),
    }
    return Message(given["MessageId"], given["Body"].encode(), attributes, given["ReceiptHandle"])
