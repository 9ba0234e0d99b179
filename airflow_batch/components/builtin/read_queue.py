"""The `read_queue` component."""

import pkgutil
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, Field, model_validator

from airflow_batch.components.acknowledging import Consumer, Delivery, Message, MessageSource
from airflow_batch.components.base import Duration
from airflow_batch.services.queues.broker import BROKERS, Broker
from airflow_batch.services.queues.sqs import LONGEST_HOLD

MOST_MESSAGES = 1_000_000
"""The id and the receipt of each message of a batch are held in memory."""


def _queue_url(url: str) -> str:
    scheme, _, name = url.partition("://")
    if scheme not in BROKERS or not name:
        raise ValueError(f"must be sqs://NAME, redis://STREAM or kafka://TOPIC, but is {url!r}")
    return url


def _at_least_a_second(hold: float) -> float:
    if hold < 1:
        raise ValueError("must be at least a second")
    return hold


class ReadQueue(MessageSource):
    """Takes a batch of messages from SQS, a Redis stream or Kafka, and acknowledges them once the run has succeeded.

    The output is a list of `{id, body, attributes}`, which is empty if the queue is. A message goes back to the queue
    if a record that came from it has failed, and all do if the run fails.
    """

    example: ClassVar[dict[str, Any]] = {
        "stages": [
            {"id": "orders", "component": "read_queue", "config": {"queue": "sqs://orders", "conn_id": "aws"}},
            {
                "id": "load",
                "component": "write_table",
                "config": {"data": "{{ stages.orders.output[*].body }}", "conn_id": "shop", "table": "orders"},
            },
        ],
    }

    queue: Annotated[str, AfterValidator(_queue_url)]
    """`sqs://NAME`, `redis://STREAM` or `kafka://TOPIC`."""
    conn_id: str = Field(min_length=1)
    """The Airflow connection of the broker, whose provider must be installed."""
    group: str | None = Field(default=None, min_length=1)
    """Redis and Kafka: the consumer group, by default the pipeline's name. A new one starts at the oldest message."""
    max_messages: int = Field(default=10_000, ge=1, le=MOST_MESSAGES)
    """The most messages that one run takes."""
    wait: Duration = 0
    """How long to wait for a first message."""
    hold: Annotated[Duration, AfterValidator(_at_least_a_second)] = 3600
    """SQS and Redis: how long others do not get the messages. It should be longer than a run takes."""

    @model_validator(mode="after")
    def _hold_is_allowed(self) -> Self:
        if self.queue.startswith("sqs://") and self.hold > LONGEST_HOLD:
            raise ValueError("hold is at most 12h for SQS")
        return self

    def resource(self) -> str:
        return f"{self.queue} {self.conn_id} {self.group or ''}"

    def receive(self, consumer: Consumer) -> Iterator[Message]:
        with (broker := self._broker(consumer)).opened():
            yield from broker.receive(self.max_messages, self.wait)

    def peek(self, limit: int, consumer: Consumer) -> Iterator[Message]:
        with (broker := self._broker(consumer)).opened():
            yield from broker.peek(min(limit, self.max_messages))

    def acknowledge(
        self, done: Sequence[Delivery], returned: Sequence[Delivery], consumer: Consumer
    ) -> Collection[str]:
        with (broker := self._broker(consumer)).opened():
            return broker.acknowledge(done, returned)

    def _broker(self, consumer: Consumer) -> Broker:
        scheme, _, name = self.queue.partition("://")
        kind: type[Broker] = pkgutil.resolve_name(BROKERS[scheme])
        group, member = self.group or consumer.pipeline, f"{consumer.pipeline}.{consumer.stage_id}"
        return kind(name, self.conn_id, group, member, self.hold, consumer.state.store, consumer.state.folder)
