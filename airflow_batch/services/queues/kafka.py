"""A Kafka topic.

A group has one offset for each partition, so it cannot acknowledge a message that lies behind a failed one. The offset
is committed up to the first message that is not done, and the work store has what is known beyond that.

Partitions are assigned and not subscribed to. No consumer lives from the stage to the run's end, so a member of the
group would only set off rebalances, and lose the right to commit in one.
"""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from types import SimpleNamespace
from typing import Any

from msgspec import Struct

from airflow_batch.services.queues.broker import Broker, Delivery, Message, QueueConnectionError, QueueError, text_of

_BATCH = 2000
_TIMEOUT = 30.0
_POLL_SECONDS = 0.05
_WORTH_A_SEEK = 5000
_NO_OFFSET = -1
_SETTINGS = {"enable.auto.commit": False, "enable.partition.eof": True, "auto.offset.reset": "earliest"}
"""What this module relies on, whatever the connection says."""
_DEFAULTS = {"fetch.wait.max.ms": 50, "fetch.queue.backoff.ms": 10}
"""With the client's own values, it would idle for up to a second between two fetches."""


class _Position(Struct):
    """How far the group has come in one partition."""

    committed: list[int]
    """The offsets for which this holds: two while a commit is under way. At any other, someone has moved the group."""
    next: int
    """Every message before this offset is done, unless it is `open`."""
    open: list[int]

    def wanted_from(self, offset: int) -> int:
        """The first offset from this one on whose message is not done."""
        place = bisect_left(self.open, offset)
        return self.open[place] if place < len(self.open) else max(offset, self.next)


class Kafka(Broker):
    hook = "airflow.providers.apache.kafka.hooks.consume:KafkaConsumerHook"
    package = "apache-airflow-providers-apache-kafka"

    @contextmanager
    def connected(self, hook: Any) -> Iterator[None]:
        # The hook takes its whole config from the connection, and by default prints errors to standard output.
        made = hook([self.queue], self.conn_id)
        self._last_error: Any = None
        config = _DEFAULTS | made.get_connection(self.conn_id).extra_dejson | _SETTINGS
        config |= {"group.id": self.group, "error_cb": lambda error: setattr(self, "_last_error", error)}
        made.get_connection = lambda conn_id: SimpleNamespace(extra_dejson=config)
        with closing(made.get_conn) as self._client:
            yield

    def kind_of(self, error: Exception) -> type[QueueError] | None:
        from confluent_kafka import KafkaError, KafkaException

        if not isinstance(error, KafkaException):
            return None
        lost = (KafkaError._TRANSPORT, KafkaError._TIMED_OUT, KafkaError._ALL_BROKERS_DOWN, KafkaError._WAIT_COORD)
        return QueueConnectionError if error.args[0].code() in lost or error.args[0].retriable() else QueueError

    def receive(self, limit: int, wait: float) -> Iterator[Message]:
        positions = self._positions()
        yield from self._read(positions, limit, wait)
        self._save(positions)

    def peek(self, limit: int) -> Generator[Message, None, None]:
        yield from self._read(self._positions(), limit, 0)

    def acknowledge(self, done: Sequence[Delivery], returned: Sequence[Delivery]) -> Collection[str]:
        from confluent_kafka import KafkaError, KafkaException, TopicPartition

        if not done:
            return ()
        positions, finished, failed = self._positions(), _by_partition(done), _by_partition(returned)
        offsets = {}
        for number in (finished.keys() | failed.keys()) & positions.keys():
            position, ended, left = positions[number], finished[number], failed[number]
            position.open = sorted({*position.open, *(x for x in left if x >= position.next)} - ended)
            position.next = max(position.next, max(chain(ended, left)) + 1)
            offsets[number] = position.wanted_from(0)
            position.committed.append(offsets[number])
        self._save(positions)
        try:
            wanted = [TopicPartition(self.queue, *each) for each in offsets.items()]
            _checked(self._client.commit(offsets=wanted, asynchronous=False) if wanted else [])
        except KafkaException as error:
            if error.args[0].code() in (KafkaError.UNKNOWN_MEMBER_ID, KafkaError.REBALANCE_IN_PROGRESS):
                raise QueueError(
                    f"The group {self.group!r} has other consumers, so Kafka refuses its offsets from this one. Stop "
                    "them, and give each pipeline a group of its own. See docs/queues.md."
                ) from None
            raise
        for number, offset in offsets.items():
            positions[number].committed = [offset]
        self._save(positions)
        return ()

    def _positions(self) -> dict[int, _Position]:
        from confluent_kafka import TopicPartition

        topic = self._client.list_topics(self.queue, timeout=_TIMEOUT).topics[self.queue]
        _checked([topic])
        partitions = [TopicPartition(self.queue, number) for number in topic.partitions]
        stored = self.store.load(f"{self.folder}/positions.json", dict[int, _Position]) or {}
        positions = {}
        for each in _checked(self._client.committed(partitions, timeout=_TIMEOUT)):
            offset, known = max(each.offset, _NO_OFFSET), stored.get(each.partition)
            known = known if known and offset in known.committed else _Position([], max(offset, 0), [])
            positions[each.partition] = _Position([offset], known.next, known.open)
        return positions

    def _save(self, positions: dict[int, _Position]) -> None:
        self.store.save(f"{self.folder}/positions.json", positions, durable=True)

    def _read(self, positions: dict[int, _Position], limit: int, wait: float) -> Iterator[Message]:
        """Reads to the end of each partition. Open offsets whose messages have expired leave the `positions`."""
        from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException, TopicPartition

        client, left, unfinished = self._client, limit, set(positions)
        wanted = {number: position.wanted_from(0) for number, position in positions.items()}
        client.assign([TopicPartition(self.queue, number, at or OFFSET_BEGINNING) for number, at in wanted.items()])
        sought = dict(wanted)
        deadline, heard_at = time.monotonic() + wait, time.monotonic()
        while left and (unfinished or (left == limit and time.monotonic() < deadline)):
            behind, messages = {}, client.consume(min(left, _BATCH), _POLL_SECONDS)
            heard_at = time.monotonic() if messages else heard_at
            for message in messages:
                number, offset, error = message.partition(), message.offset(), message.error()
                if error and error.code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(error)
                position = positions[number]
                if offset > wanted[number]:
                    del position.open[bisect_left(position.open, wanted[number]) : bisect_left(position.open, offset)]
                    wanted[number] = position.wanted_from(offset)
                if error and offset < position.next:
                    raise QueueError(
                        f"Partition {number} of {self.queue!r} ends at offset {offset}, but the group {self.group!r} "
                        f"has read it up to {position.next}. If the topic was made anew, use another group. "
                        "See docs/queues.md."
                    )
                if error:
                    unfinished.discard(number)
                elif offset == wanted[number]:
                    left -= 1
                    wanted[number] = offset + 1 if offset >= position.next else position.wanted_from(offset + 1)
                    yield _message(message, number, offset)
                else:
                    behind[number] = offset
            for number in (each for each, offset in behind.items() if wanted[each] - offset > _WORTH_A_SEEK):
                if sought.get(number) != wanted[number]:
                    client.seek(TopicPartition(self.queue, number, wanted[number]))
                    sought[number] = wanted[number]
            if unfinished and time.monotonic() > heard_at + _TIMEOUT:
                if left < limit:  # The partitions that do answer are not held up.
                    return
                raise QueueConnectionError(f"Partitions of {self.queue!r} do not answer: {self._last_error}")


def _checked(answers: list[Any]) -> list[Any]:
    """A request succeeds even if it has failed for some of its partitions."""
    from confluent_kafka import KafkaException

    if error := next((each.error for each in answers if each.error), None):
        raise KafkaException(error)
    return answers


def _by_partition(deliveries: Sequence[Delivery]) -> dict[int, set[int]]:
    offsets = defaultdict(list)
    for each in deliveries:
        number, _, offset = each.id.partition("-")
        offsets[number].append(offset)
    return defaultdict(set, {int(number): set(map(int, texts)) for number, texts in offsets.items()})


def _message(given: Any, number: int, offset: int) -> Message:
    key, headers = given.key(), given.headers()
    attributes = {
        "partition": number,
        "offset": offset,
        "key": None if key is None else text_of(key),
        "headers": {name: None if value is None else text_of(value) for name, value in headers} if headers else {},
    }
    return Message(f"{number}-{offset}", given.value(), attributes)
