"""The record loop for plain Python: no file, no work store and no Airflow."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from inspect import iscoroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from airflow_batch.components.builtin.foreach import FAILURE_LIMITS, ForEach
from airflow_batch.components.builtin.python import InMemoryPython
from airflow_batch.engine.calls.outages import OutagePolicy
from airflow_batch.engine.calls.runtime import Runtime
from airflow_batch.engine.error_groups import grouped, merged
from airflow_batch.engine.loop.blocks import RecordBlock
from airflow_batch.engine.loop.body import Body
from airflow_batch.engine.loop.driver import Feed, drive_loop
from airflow_batch.engine.loop.limits import FailureLimit, LoopFailedError
from airflow_batch.engine.loop.nested import compile_loop, with_checked_keys
from airflow_batch.engine.loop.ordering import KeyOrder
from airflow_batch.engine.loop.record_loop import RecordLoop
from airflow_batch.engine.scope import Scope
from airflow_batch.errors import BatchError, BudgetError, OutageError
from airflow_batch.pipeline import Stage, build_pipeline
from airflow_batch.pipeline.shorthand import loop_document
from airflow_batch.pipeline.spec import SharedRate
from airflow_batch.stats import FAILED, FILTERED, PENDING, SUCCEEDED, Counts

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

Status = Literal["succeeded", "failed", "filtered", "unprocessed"]
_STATUSES: dict[int, Status] = {SUCCEEDED: "succeeded", FAILED: "failed", FILTERED: "filtered", PENDING: "unprocessed"}


class RecordOutcome(NamedTuple):
    item: Any
    status: Status
    result: Any
    error: Exception | None


class BatchResult(Sequence[RecordOutcome]):
    """Every record's outcome, in input order."""

    def __init__(
        self, block: RecordBlock, errors: dict[int, Exception], elapsed: float, spent: dict[str, float]
    ) -> None:
        self._block, self._errors = block, errors
        self.stats = Counts.of(block.marks).stats(len(block.items), elapsed) | ({"spent": spent} if spent else {})
        self.successes = block.successes(0, len(block.items))
        """What the handler returned for each record that succeeded."""
        self.failures = block.failures(0, len(block.items))
        """`{index, item, stage, type, message}` for each record that failed."""

    @cached_property
    def outcomes(self) -> list[RecordOutcome]:
        block = self._block
        errors = map(self._errors.get, range(len(block.items)))
        return list(map(RecordOutcome, block.items, map(_STATUSES.__getitem__, block.marks), block.results, errors))

    def __len__(self) -> int:
        return len(self._block.items)

    def __getitem__(self, index: Any) -> Any:
        return self.outcomes[index]

    def __iter__(self) -> Iterator[RecordOutcome]:
        return iter(self.outcomes)

    def __repr__(self) -> str:
        return f"<BatchResult: {Counts.of(self._block.marks)}>"


class BatchFailedError(LoopFailedError):
    """More records failed than were allowed to, or the budget was spent. `result` holds all that was done."""

    result: BatchResult


class BatchProcessor:
    """Calls a handler for each record, so that one bad record fails alone.

    >>> result = BatchProcessor().register([1, 0, 4], lambda number: 12 // number).process()
    >>> result.successes, [failure["index"] for failure in result.failures]
    ([12, 3], [1])
    """

    _batch: "_Batch | None" = None

    def register(self, records: Iterable[Any], handler: Callable[..., Any] | object, **options: Any) -> Self:
        """Sets the batch to process next.

        `handler` is a function, sync or async, or a class or object with `process` and any lifecycle hooks. `options`
        are a foreach's settings, and `retry`, `timeout`, `rate_limit`, `expect`, `budget`, `bulk` or `init` for the
        handler's stage.
        """
        if FAILURE_LIMITS.isdisjoint(options):
            options["break_on_error"] = False
        loop = build_pipeline(loop_document("batch", handler, None, options), Path("BatchProcessor")).stages["batch"]
        stages = tuple(replace(stage, component=InMemoryPython) for stage in loop.loop_stages)
        self._batch = _Batch(list(records), replace(loop, loop_stages=stages))
        return self

    def process(self) -> BatchResult:
        """Raises `BatchFailedError` if all records fail, or more than the options allow."""
        return self._registered().run(None)

    async def process_async(self) -> BatchResult:
        """As `process`, with an async handler running on the caller's event loop."""
        import asyncio

        batch = replace(self._registered())
        try:
            return await asyncio.to_thread(batch.run, asyncio.get_running_loop())
        finally:
            batch.cancel()

    def _registered(self) -> "_Batch":
        if self._batch is None:
            raise BatchError("There is nothing to process: call register(records, handler) first.")
        return self._batch


@dataclass
class _Batch:
    records: list[Any]
    stage: Stage
    _loop: RecordLoop | None = None

    def run(self, event_loop: "AbstractEventLoop | None") -> BatchResult:
        started, total = time.monotonic(), len(self.records)
        config = ForEach.parse(Scope().evaluate(self.stage.argument))
        if config.remember:
            raise BatchError("BatchProcessor stores nothing, so it cannot remember. Use a pipeline file for that.")
        if any(isinstance(each.spec.rate_limit, SharedRate) for each in self.stage.loop_stages):
            raise BatchError(
                "BatchProcessor has no work store, so it cannot share a rate. Use a pipeline file for that."
            )
        limit, sink = FailureLimit.of(config, total), _Outcomes(self.records)
        outages = OutagePolicy(
            config.outage_timeout,
            lambda: SUCCEEDED in sink.whole.marks or any(SUCCEEDED in block.marks for block in list(loop.window)),
        )
        runtime = Runtime(Path.cwd(), event_loop=event_loop, outages=outages)
        body = Body(self.stage, Scope(), runtime, config.max_parallel if config.parallel else 1)
        ordered_by = config.formula("ordered_by")
        loop = self._loop = RecordLoop(
            compile_loop(body),
            sink,
            stop=total,
            allowed_failures=limit.allowed,
            variables={},
            key_prefix="",
            order=KeyOrder(ordered_by) if ordered_by else None,
        )
        feed, outage = Feed(with_checked_keys(self.records, config.formula("key"))), None
        try:
            with runtime.opened():
                drive_loop(loop, feed, config.block_size)
        except OutageError as error:
            outage = error
        for block in loop.window:  # These hold the outcomes that follow an unprocessed record.
            sink.take(block, block.taken, len(block.marks))
        spent = {stage_id: each.spent for stage_id, each in runtime.spending.items()}
        result = BatchResult(sink.whole, sink.errors, time.monotonic() - started, spent)
        if result.successes and iscoroutine(result.successes[0]):
            raise BatchError("The handler returned a coroutine, which nothing awaits. Define it with `async def`.")
        groups = merged(grouped(result.failures))
        cause = outage or (BudgetError(runtime.refusal) if runtime.refusal else None)
        if reason := cause or limit.error_for("batch", Counts.of(sink.whole.marks), total, groups):
            failure = BatchFailedError(str(reason))
            failure.result = result
            raise failure from cause or sink.errors[min(sink.errors)]
        return result

    def cancel(self) -> None:
        if self._loop:
            self._loop.allow(-1)


class _Outcomes:
    def __init__(self, records: list[Any]) -> None:
        self.whole = RecordBlock(0, records)
        self.errors: dict[int, Exception] = {}

    def take(self, block: RecordBlock, first: int, last: int) -> None:
        place = slice(block.start + first, block.start + last)
        self.whole.marks[place], self.whole.results[place] = block.marks[first:last], block.results[first:last]
        self.whole.errors.update({block.start + position: error for position, error in list(block.errors.items())})

    def saw(self, stage_id: str, error: Exception, block: RecordBlock, position: int) -> None:
        self.errors.setdefault(block.start + position, error)

    def commit(self, window: list[RecordBlock], variables: dict[str, Any]) -> None:
        """Nothing is stored."""
