"""What all brokers have in common."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from airflow_batch.connections import ConnectionSetupError, connection
from airflow_batch.errors import BatchError, ServiceError
from airflow_batch.store import Store

BROKERS = {
    "sqs": "airflow_batch.services.queues.sqs:Sqs",
    "redis": "airflow_batch.services.queues.redis_streams:RedisStream",
    "kafka": "airflow_batch.services.queues.kafka:Kafka",
}


class Delivery(NamedTuple):
    """One message or file that a source has handed over."""

    id: str
    """The same each time that it is delivered, and different for any other."""
    receipt: Any = None
    """JSON that the source needs in order to let go of it."""


class Message(NamedTuple):
    id: str
    body: Any
    """Bytes, which are read as the stage's `format` says, or else a JSON value."""
    attributes: dict[str, Any]
    receipt: Any = None


class QueueError(ServiceError):
    """A broker has refused a request."""


class QueueConnectionError(QueueError, ConnectionError):
    """A broker could not be reached, or dropped the connection. Every request to one can be made twice."""

    repeatable = True
    attempts = 3


@dataclass
class Broker(ABC):
    """A connection to one queue, for the length of a `with opened()` block."""

    hook: ClassVar[str]
    """The provider's hook, as `module:name`."""
    package: ClassVar[str]

    queue: str
    conn_id: str
    group: str
    consumer: str
    """Tells this stage from the group's other consumers."""
    hold: float
    store: Store
    folder: str
    """Where in the `store` the broker may keep what later runs need."""

    @contextmanager
    def opened(self) -> Iterator[None]:
        connection(self.conn_id)  # Without this check, the AWS hook would go on with the machine's own credentials.
        try:
            hook = pkgutil.resolve_name(self.hook)
        except ImportError as error:
            raise ConnectionSetupError(f"To read this queue, install {self.package}. ({error})") from None
        try:
            with self.connected(hook):
                yield
        except BatchError:
            raise
        except Exception as error:
            if (kind := self.kind_of(error)) is None:
                raise
            raise kind(f"The broker of {self.queue!r} has failed: {str(error).rstrip('.')}.") from None

    @abstractmethod
    @contextmanager
    def connected(self, hook: Any) -> Iterator[None]:
        """Opens the client, given the hook's class, and closes it."""

    @abstractmethod
    def kind_of(self, error: Exception) -> type[QueueError] | None:
        """What an error of the client is to us. None for any other error."""

    @abstractmethod
    def receive(self, limit: int, wait: float) -> Iterator[Message]:
        """Takes up to `limit` messages, and waits up to `wait` seconds for the first."""

    @abstractmethod
    def peek(self, limit: int) -> Generator[Message, None, None]:
        """The next messages, which stay in the queue for anyone."""

    @abstractmethod
    def acknowledge(self, done: Sequence[Delivery], returned: Sequence[Delivery]) -> Collection[str]:
        """As `AcknowledgingSource.acknowledge`."""


def text_of(data: bytes) -> str:
    """For names and attributes, which a broker does not promise to be text."""
    return data.decode(errors="backslashreplace")
