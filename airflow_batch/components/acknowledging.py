"""The contract of a source that acknowledges: it hands over records, and is later told which of them are done."""

import time
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import msgspec
from pydantic import Field

from airflow_batch.components.base import Component, ListWriter, Report, StageState, Traits
from airflow_batch.errors import BatchError, plural
from airflow_batch.services.queues.broker import Delivery, Message
from airflow_batch.stats import Counts
from airflow_batch.values import MAX_NESTING, copy_json, decode

__all__ = ["AcknowledgingSource", "Consumer", "Delivery", "Message", "MessageSource"]

_BODY_NESTING = MAX_NESTING - 1


@dataclass(frozen=True)
class Consumer:
    """What a source knows of the stage that it hands its records to."""

    pipeline: str
    stage_id: str
    folder: Path
    """Where relative paths start."""
    state: StageState
    """A folder of the work store that lasts from run to run, for this stage and this `resource`."""


class AcknowledgingSource(Component):
    """A source that must be told when its records are done. One run uses it at a time."""

    acknowledging_runner: ClassVar[str]
    """The `StageRunner` of a stage whose config `acknowledges`."""

    @classmethod
    def acknowledges(cls, config: Mapping[str, Any]) -> bool:
        """Whether a stage with this config, as written, has anything to let go of."""
        return True

    @abstractmethod
    def resource(self) -> str:
        """Names what is consumed. Any config with the same answer must be able to acknowledge this one's deliveries."""

    @abstractmethod
    def acknowledge(
        self, done: Sequence[Delivery], returned: Sequence[Delivery], consumer: Consumer
    ) -> Collection[str] | None:
        """Lets go of what is `done` for good, and has what is `returned` delivered again.

        It is called in another process than the one that received them, and again after a crash or an error, perhaps
        by a later run. It returns the ids of any that are done and that it could not let go of. Should one of those be
        delivered again, it is acknowledged then, and does not run.
        """


class MessageSource(AcknowledgingSource):
    """A source of messages. Its output is a list of `{id, body, attributes}`."""

    acknowledging_runner: ClassVar[str] = "airflow_batch.engine.stages.queue:QueueRunner"
    allowed: ClassVar[Literal["anywhere", "in_loops", "outside_loops"]] = "outside_loops"
    reports: ClassVar[tuple[str, ...]] = ("output", "stats", "failures")

    format: Literal["json", "text"] = "json"
    """How a body is read. One that is malformed is listed in `failures`, and is not acknowledged."""
    max_failed_records: int = Field(default=0, ge=-1)
    """The stage fails once more than this many bodies are malformed; -1 is no limit."""

    @classmethod
    def traits(cls, config: Mapping[str, Any]) -> Traits:
        return Traits(waits=True)

    @abstractmethod
    def receive(self, consumer: Consumer) -> Iterable[Message]:
        """Takes one batch, whose messages nobody else should get until `acknowledge` is called."""

    def peek(self, limit: int, consumer: Consumer) -> Iterable[Message]:
        """The first messages, for `try`. It must leave them in the source."""
        raise BatchError(
            f"{type(self).__name__} cannot show its messages without taking them. Give the stage a mock. "
            "See docs/queues.md."
        )

    def report_of(self, messages: Iterable[Message], stage_id: str, output: ListWriter, failures: ListWriter) -> Report:
        started, total, failed = time.monotonic(), 0, 0

        def records() -> Iterator[dict[str, Any]]:
            nonlocal total, failed
            for name, body, attributes, _ in messages:
                try:
                    yield {"id": name, "body": self._value_of(body), "attributes": attributes}
                except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, BatchError) as error:
                    text = body.decode(errors="backslashreplace") if isinstance(body, bytes) else repr(body)
                    failure = {"index": total, "item": text, "stage": stage_id, "type": "MalformedRecord", "id": name}
                    failures.extend([failure | {"message": f"The body cannot be read as {self.format}: {error}"}])
                    failed += 1
                total += 1

        output.extend(records())
        stats = Counts(total - failed, failed).stats(total, time.monotonic() - started)
        return Report(output.finish(), stats, failures.finish())

    def error_in(self, report: Report) -> str | None:
        """Why the stage has failed, if it has."""
        if not (report.failures and 0 <= self.max_failed_records < (count := len(report.failures))):
            return None
        first = (f"\n  {each['id']}: {each['message']}" for each, _ in zip(report.failures, range(5), strict=False))
        limit = f"max_failed_records is {self.max_failed_records}"
        return f"{count:,} malformed {plural('message', count)}, and {limit}:{''.join(first)}"

    def _value_of(self, body: Any) -> Any:
        if not isinstance(body, bytes):
            return copy_json(body, _BODY_NESTING)
        if self.format == "text":
            return body.decode()
        value = decode(body.removeprefix(b"\xef\xbb\xbf"))
        may_be_deep = len(body) > _BODY_NESTING and body.count(b"[") + body.count(b"{") > _BODY_NESTING
        return copy_json(value, _BODY_NESTING) if may_be_deep else value
