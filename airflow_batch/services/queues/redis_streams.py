"""A Redis stream. A message is held as a pending entry of its consumer group, until XACK."""

import time
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import Any

from airflow_batch.services.queues.broker import Broker, Delivery, Message, QueueConnectionError, QueueError, text_of

_BATCH = 2000
_LONGEST_BLOCK = 1.0
"""In seconds. It stays below the client's own timeout."""
_RETURNED = "airflow-batch-returned"
"""The consumer that has the entries which were given back. Redis cannot take an entry off the pending list unread."""

_Entry = tuple[bytes, dict[bytes, bytes]]


class RedisStream(Broker):
    hook = "airflow.providers.redis.hooks.redis:RedisHook"
    package = "apache-airflow-providers-redis"

    @contextmanager
    def connected(self, hook: Any) -> Iterator[None]:
        with closing(hook(redis_conn_id=self.conn_id).get_conn()) as self._client:
            yield

    def kind_of(self, error: Exception) -> type[QueueError] | None:
        import redis

        if isinstance(error, redis.ConnectionError | redis.TimeoutError):
            return QueueError if isinstance(error, redis.AuthenticationError) else QueueConnectionError
        return QueueError if isinstance(error, redis.RedisError) else None

    def receive(self, limit: int, wait: float) -> Iterator[Message]:
        if self._last_delivered() is None:
            self._client.xgroup_create(self.queue, self.group, id="0", mkstream=True)
        self._give_back_all()  # What a process took just before it died is on no list but the broker's.
        deadline, left = time.monotonic() + wait, limit
        while True:
            for message in self._reclaimed(left):
                left -= 1
                yield message
            patience = min(deadline - time.monotonic(), _LONGEST_BLOCK) if left == limit else 0
            while left and (entries := self._new(min(left, _BATCH), patience)):
                yield from (_message(entry, 1) for entry in entries)
                left, patience = left - len(entries), 0
            if left < limit or time.monotonic() >= deadline:
                return

    def peek(self, limit: int) -> Generator[Message, None, None]:
        client, last = self._client, self._last_delivered()
        idle = client.xpending_range(self.queue, self.group, "-", "+", limit, idle=self._hold_ms) if last else []
        again = (
            _message(entry, each["times_delivered"] + 1)
            for each in idle
            for entry in client.xrange(self.queue, each["message_id"], each["message_id"])
        )
        new = client.xrange(self.queue, b"(" + last if last else "-", "+", limit)
        yield from islice(chain(again, (_message(entry, 1) for entry in new)), limit)

    def acknowledge(self, done: Sequence[Delivery], returned: Sequence[Delivery]) -> Collection[str]:
        if self._last_delivered() is not None:  # The group may have been deleted since.
            for start in range(0, len(done), _BATCH):
                self._client.xack(self.queue, self.group, *(each.id for each in done[start : start + _BATCH]))
            self._give_back_all()
        return ()

    @property
    def _hold_ms(self) -> int:
        return round(self.hold * 1000)

    def _last_delivered(self) -> bytes | None:
        """The id of the last entry that the group was given, or None if there is no such group."""
        groups = self._client.xinfo_groups(self.queue) if self._client.exists(self.queue) else []
        return next((each["last-delivered-id"] for each in groups if each["name"] == self.group.encode()), None)

    def _give_back_all(self) -> None:
        """Dates this consumer's entries to 1970, so that any consumer may claim them. That counts as no delivery."""
        while pending := self._client.xpending_range(self.queue, self.group, "-", "+", _BATCH, self.consumer):
            ids = [each["message_id"] for each in pending]
            self._client.xclaim(self.queue, self.group, _RETURNED, 0, ids, time=1, justid=True)

    def _reclaimed(self, limit: int) -> Iterator[Message]:
        """The entries that were given back, and those whose hold has ended."""
        client, cursor = self._client, b"0-0"
        while limit:
            count = min(limit, _BATCH)
            cursor, claimed, *_ = client.xautoclaim(self.queue, self.group, self.consumer, self._hold_ms, cursor, count)
            # Before Redis 7, an entry that has been trimmed from the stream comes back empty.
            if entries := [entry for entry in claimed if entry[0]]:
                first, last = entries[0][0], entries[-1][0]
                pending = client.xpending_range(self.queue, self.group, first, last, len(claimed), self.consumer)
                deliveries = {each["message_id"]: each["times_delivered"] for each in pending}
                yield from (_message(entry, deliveries.get(entry[0], 1)) for entry in entries)
                limit -= len(entries)
            if cursor == b"0-0":
                return

    def _new(self, count: int, wait: float) -> list[_Entry]:
        block = max(round(wait * 1000), 1) if wait > 0 else None  # To Redis, 0 is for ever.
        streams = self._client.xreadgroup(self.group, self.consumer, {self.queue: ">"}, count, block)
        entries: list[_Entry] = streams[0][1] if streams else []
        return entries


def _message(entry: _Entry, deliveries: int) -> Message:
    name, fields = entry
    body: Any = next(iter(fields.values())) if len(fields) == 1 else {text_of(k): text_of(v) for k, v in fields.items()}
    return Message(name.decode(), body, {"deliveries": deliveries})
