"""Stages that run once per group of records."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from airflow_batch.components.base import UNCHANGED, Report
from airflow_batch.engine.calls.caller import Caller
from airflow_batch.engine.calls.outages import WaitingLoop
from airflow_batch.engine.loop.blocks import Before, Errors, RecordBlock
from airflow_batch.engine.loop.tracking import NOT_RECALLED, TrackedRecord
from airflow_batch.errors import TASK_ERRORS, TRANSIENT_ERRORS, BatchError, ExpectationError, LimitError, OutageError
from airflow_batch.expressions import is_true
from airflow_batch.pipeline.model import Stage
from airflow_batch.values import LazyList, encode, kind_of, preview, to_text

OverGroup = Callable[[list[Any], tuple[Any, ...]], Any]
"""Evaluates a template or expression for a group's values, within the enclosing loops."""


class WaitingRecord:
    """A record that has left its block's cursor behind, to wait for a bulk stage."""

    __slots__ = (
        "argument",
        "before",
        "block",
        "carried",
        "errors",
        "joins",
        "output",
        "position",
        "size",
        "tracked",
        "value",
    )

    def __init__(self, block: RecordBlock, position: int, value: Any, carried: tuple[Any, ...], before: Before) -> None:
        self.block, self.position, self.value, self.carried = block, position, value, carried
        self.before = before
        self.errors: Errors = ()
        self.joins = False
        """False for a record that the stage skips, and that waits only to keep its place in the order."""
        self.size = 0
        self.argument: Any = None
        self.output: Any = None
        self.tracked: TrackedRecord | None = None


Fail = Callable[[WaitingRecord, str, Exception], None]


class BulkResultsError(BatchError):
    """`bulk.results` did not give one value for each record."""


class RejectedError(BatchError):
    """`bulk.error` found an error in a record's result."""


class BulkStage:
    def __init__(
        self,
        stage: Stage,
        caller: Caller,
        argument: OverGroup | None,
        results: OverGroup | None,
        error: OverGroup | None,
        *,
        follows_nested: bool | None = None,
    ) -> None:
        """`follows_nested` is None unless the records' earlier results may be recalled (see `tracking`)."""
        self._follows_nested = follows_nested
        bulk = stage.spec.bulk
        assert bulk is not None
        self.size, self.max_bytes = bulk.size, bulk.max_bytes
        self._id, self._caller, self._argument, self._results, self._error = stage.id, caller, argument, results, error
        self._into, self._has_effects = stage.spec.into, stage.traits.effects
        self._isolates = stage.component.isolates if bulk.isolate is None else bulk.isolate

    def measure(self, value: Any) -> int:
        """What a value adds to its group's JSON array."""
        size = len(encode(value)) + 1
        if self.max_bytes and size >= self.max_bytes:
            raise LimitError(f"The record takes {size + 1:,} bytes, more than bulk.max_bytes ({self.max_bytes:,}).")
        return size

    async def run(self, records: list[WaitingRecord], loop: WaitingLoop, outer: tuple[Any, ...], fail: Fail) -> None:
        """Gives each record its new value or its error, after which it no longer `joins`."""
        if self._follows_nested is None:
            await self._send(records, loop, outer, fail)
            return
        unsent = [(record, [record.value] if self._follows_nested else None) for record in records]
        try:
            if unsent := [(record, argument) for record, argument in unsent if not self._recall(record, argument)]:
                await self._send([record for record, _ in unsent], loop, outer, fail)
        finally:
            for record, argument in unsent:
                if record.tracked and not record.joins:
                    record.tracked.keep(self._id, argument, [record.value, record.output])

    def _recall(self, record: WaitingRecord, argument: Any) -> bool:
        if record.tracked is None or (recalled := record.tracked.recall(self._id, argument)) is NOT_RECALLED:
            return False
        (record.value, record.output), record.joins = recalled, False
        return True

    async def _send(self, records: list[WaitingRecord], loop: WaitingLoop, outer: tuple[Any, ...], fail: Fail) -> None:
        while len(records) > 1 and self._caller.breaker and self._caller.breaker.loses_probes:
            await self._send(records[:1], loop, outer, fail)
            records = records[1:]
        values = [record.value for record in records]
        called = False
        try:
            argument = self._argument(values, outer) if self._argument else [record.argument for record in records]
            output = await self._caller.attempts(argument, loop, records=values)
            called = True
            if isinstance(output, Report):
                output = output.output
            elif output is UNCHANGED:
                output = None
            results = self._results and _one_each(self._results(values, outer), output, len(values))
        except (OutageError, *TASK_ERRORS):
            raise
        except Exception as error:
            # After a call that worked, or one whose fate is unknown, calling again could repeat its effects.
            called = called or (isinstance(error, ExpectationError) and self._has_effects)
            had_effects = called or isinstance(error, TRANSIENT_ERRORS) or getattr(error, "partly_applied", False)
            if self._isolates and len(records) > 1 and not had_effects:
                await self._send(records[: len(records) // 2], loop, outer, fail)
                await self._send(records[len(records) // 2 :], loop, outer, fail)
            else:
                for record in records:
                    await self._caller.failed(record.value, error)
                    fail(record, self._id, error)
                    record.joins = False
            return

        error_in = self._error and self._error(values, outer)
        for position, record in enumerate(records):
            record.output, record.joins = output, False
            if results or self._caller.reports_outcomes:
                try:
                    await self._accept(record, results[position] if results else output, error_in)
                except Exception as error:
                    fail(record, self._id, error)

    async def _accept(self, record: WaitingRecord, result: Any, error_in: Callable[[Any], Any] | None) -> None:
        if error_in and (message := error_in(result)) is not None:
            await self._caller.failed(record.value, error := RejectedError(_rejection(message, result)))
            raise error
        await self._caller.succeeded(record.value, result)
        if self._results:
            record.value = result if self._into is None else {**record.value, self._into: result}


def _rejection(message: Any, result: Any) -> str:
    if message is True:
        return f"bulk.error is true for {preview(result, 200)}"
    if not is_true(message):
        return f"bulk.error is {preview(message)}, and only null lets a record pass. End it with `|| null`."
    return to_text(message)


def _one_each(results_in: Callable[[Any], Any], output: Any, count: int) -> list[Any]:
    if not isinstance(results := results_in(output), list | LazyList):
        shown = {"body": output["body"]} if type(output) is dict and "body" in output else output
        raise BulkResultsError(
            f"bulk.results must be a list with a value for each record, but is {kind_of(results)}. "
            f"It is an expression over the stage's output, which holds {preview(shown, 200)}"
        )
    if len(results) != count:
        raise BulkResultsError(f"bulk.results has {len(results)} values for a group of {count} records.")
    return list(results)


class Groups:
    """The records at one bulk stage: those that gather, the groups that are `ready`, and those that have `passed`."""

    def __init__(self, stage: BulkStage, *, keeps_order: bool) -> None:
        self.stage = stage
        self.gathering: list[WaitingRecord] = []
        self.ready: deque[list[WaitingRecord]] = deque()
        self.passed: deque[WaitingRecord] = deque()
        self._keeps_order = keeps_order
        self._members = self._bytes = 0
        self._lock = threading.RLock()

    def add(self, record: WaitingRecord) -> bool:
        """Whether there is now work further on, which goes first."""
        with self._lock:
            if not record.joins and not (self._keeps_order and self.gathering):
                self.passed.append(record)
                return True
            if self.stage.max_bytes and self._bytes + record.size >= self.stage.max_bytes:
                self.seal()
            self.gathering.append(record)
            self._members += record.joins
            self._bytes += record.size
            if self._members == self.stage.size:
                self.seal()
            return bool(self.ready)

    def seal(self) -> None:
        with self._lock:
            self.ready.append(self.gathering)
            self.gathering, self._members, self._bytes = [], 0, 0

    def take_passed(self) -> Iterator[WaitingRecord]:
        while True:
            try:
                record = self.passed.popleft()
            except IndexError:  # Other workers take from it too.
                return
            yield record
